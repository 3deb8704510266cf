"""A decoder in the shape of Llama, in plain JAX, and its training step."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

import placement as pl

OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-4))


class Transformer(NamedTuple):
    """Its layers are divided evenly between the groups `stage0`, `stage1`, ..."""

    stages: int
    layers: int
    width: int
    hidden: int
    heads: int
    shared_heads: int
    words: int
    dtype: str = "float32"

    def shapes(self):
        """The parameters and the optimiser's state, as `jax.ShapeDtypeStruct`s."""
        width, hidden, narrow = (
            self.width,
            self.hidden,
            self.width // self.heads * self.shared_heads,
        )
        layer = {
            "before_attention": (width,),
            "query": (width, width),
            "key": (width, narrow),
            "value": (width, narrow),
            "out": (width, width),
            "before_mlp": (width,),
            "gate": (width, hidden),
            "up": (width, hidden),
            "down": (hidden, width),
        }
        shapes = {
            "embed": (self.words, width),
            "layers": [layer] * self.layers,
            "norm": (width,),
            "unembed": (width, self.words),
        }
        params = jax.tree.map(
            lambda shape: jax.ShapeDtypeStruct(shape, self.dtype),
            shapes,
            is_leaf=lambda node: isinstance(node, tuple),
        )
        return params, jax.eval_shape(OPTIMIZER.init, params)

    def loss(self, params, tokens, labels):
        with pl.AttrScope(ctx_group="stage0"):
            x = params["embed"][tokens]
        for index, layer in enumerate(params["layers"]):
            with pl.AttrScope(ctx_group=f"stage{index * self.stages // self.layers}"):
                x = self._layer(layer, x)
        with pl.AttrScope(ctx_group=f"stage{self.stages - 1}"):
            logits = _normalised(x, params["norm"]) @ params["unembed"]
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def step(self, params, state, tokens, labels):
        loss, gradients = jax.value_and_grad(self.loss)(params, tokens, labels)
        updates, state = OPTIMIZER.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, loss

    def _layer(self, p, x):
        h, heads = _normalised(x, p["before_attention"]), (-1, self.width // self.heads)
        parts = [(h @ p[name]).reshape(*x.shape[:2], *heads) for name in ("query", "key", "value")]
        x += jax.nn.dot_product_attention(*parts, is_causal=True).reshape(x.shape) @ p["out"]
        h = _normalised(x, p["before_mlp"])
        return x + (jax.nn.silu(h @ p["gate"]) * (h @ p["up"])) @ p["down"]


def _normalised(x, scale):
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-6) * (1 + scale)
