"""The decoder, in plain JAX. Its layers are stacked under `layers`, and run by one `lax.scan`.

The work before and after them is in the name scopes `embed` and `head`, for `tags` to match.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from placement.errors import BadValueError
from placement.models.config import Config

Tree: TypeAlias = dict[str, Any]

_ACTIVATIONS: Mapping[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "relu": jax.nn.relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": jax.nn.gelu,
}
_MASKED = np.float32(-1e30)
_KEPT = {"full": None, "dots": jax.checkpoint_policies.dots_with_no_batch_dims_saveable}


def init(config: Config, key: jax.Array, dtype: Any = jnp.float32) -> Tree:
    """Random parameters. A projection's shape is (inputs, outputs)."""
    width, hidden = config.width, config.hidden
    wide, narrow = (count * config.head_width for count in (config.heads, config.shared_heads))

    def drawn(key: jax.Array, /, **shapes: tuple[int, int]) -> Tree:
        made = {}
        for name, own in zip(shapes, jax.random.split(key, len(shapes)), strict=True):
            made[name] = 0.02 * jax.random.normal(own, shapes[name], dtype)
            if name in config.biases:
                made[f"{name}_bias"] = jnp.zeros(shapes[name][1], dtype)
        return made

    def norm() -> Tree:
        bias = {"norm_bias": jnp.zeros(width, dtype)} if config.norm == "layer" else {}
        return {"norm": jnp.ones(width, dtype), **bias}

    def layer(key: jax.Array) -> Tree:
        first, second = jax.random.split(key)
        shapes = {"query": (width, wide), "key": (width, narrow), "value": (width, narrow)}
        attention = drawn(first, **shapes, out=(wide, width))
        for name in ("query_norm", "key_norm") if config.head_norm else ():
            attention[name] = jnp.ones(config.head_width, dtype)
        gate = {"gate": (width, hidden)} if config.gated else {}
        mlp = drawn(second, **gate, up=(width, hidden), down=(hidden, width))
        return {"attention": attention | norm(), "mlp": mlp | norm()}

    first, middle, last = jax.random.split(key, 3)
    learned = {"positions": (config.positions, width)} if config.positions else {}
    return {
        "embed": drawn(first, words=(config.words, width), **learned),
        "layers": jax.vmap(layer)(jax.random.split(middle, config.layers)),
        "head": norm() | ({} if config.tied else drawn(last, words=(config.words, width))),
    }


def shapes(config: Config, dtype: Any = jnp.float32) -> Tree:
    """The parameters as `jax.ShapeDtypeStruct`s. No device is needed."""
    made: Tree = jax.eval_shape(lambda: init(config, jax.random.key(0), dtype))
    return made


def tags(groups: Sequence[str] | Mapping[str, int]) -> dict[str, Any]:
    """The `tags` that spread the layers over these groups, with the rest on the first and last."""
    names = list(groups)
    return {"layers": groups, "embed": names[0], "head": names[-1]}


def empty_cache(config: Config, batch: int, length: int) -> Tree:
    """Room for every layer's keys and values at `length` positions."""
    _check_length(config, length)
    shape = (config.layers, batch, length, config.shared_heads, config.head_width)
    return {name: jnp.zeros(shape, config.dtype) for name in ("keys", "values")}


def forward(config: Config, params: Tree, tokens: jax.Array, key: Any = None) -> jax.Array:
    """The logits of the token after each of `tokens`. A `key` turns dropout on."""
    return _head(config, params, _features(config, params, tokens, key, None, 0)[0])


def extend(
    config: Config, params: Tree, cache: Tree, tokens: jax.Array, start: Any
) -> tuple[Tree, jax.Array]:
    """Read `tokens`, the first at position `start`. Gives the new cache and the next's logits."""
    x, cache = _features(config, params, tokens, None, cache, start)
    return cache, _head(config, params, x[:, -1])


def loss(
    config: Config, params: Tree, tokens: jax.Array, labels: jax.Array, key: Any = None
) -> jax.Array:
    """The mean cross-entropy of `labels`, which are the tokens that should follow."""
    logits = forward(config, params, tokens, key)
    with jax.named_scope("head"):
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], -1).mean()


def _features(
    config: Config, params: Tree, tokens: jax.Array, key: Any, cache: Tree | None, start: Any
) -> tuple[jax.Array, Any]:
    _check_length(config, tokens.shape[1])

    def dropout(x: jax.Array, site: Any) -> jax.Array:
        if key is None or not config.dropout:
            return x
        kept = jax.random.bernoulli(jax.random.fold_in(key, site), 1 - config.dropout, x.shape)
        return jnp.where(kept, x / (1 - config.dropout), 0)

    def layer(x: jax.Array, own: tuple[Tree, Tree | None, jax.Array]) -> tuple[jax.Array, Any]:
        p, cache, number = own
        mixed, cache = _attention(config, p["attention"], x, cache, start)
        x += dropout(mixed, 2 * number + 1)
        return x + dropout(_mlp(config, p["mlp"], x), 2 * number + 2), cache

    with jax.named_scope("embed"):
        x = params["embed"]["words"][tokens]
        if config.positions:
            x += jax.lax.dynamic_slice_in_dim(params["embed"]["positions"], start, tokens.shape[1])
        x = dropout(x.astype(config.dtype), 0)
    if config.remat in _KEPT:
        layer = jax.checkpoint(layer, prevent_cse=False, policy=_KEPT[config.remat])
    return jax.lax.scan(layer, x, (params["layers"], cache, jnp.arange(config.layers)))


def _attention(
    config: Config, p: Tree, x: jax.Array, cache: Tree | None, start: Any
) -> tuple[jax.Array, Tree | None]:
    h, positions = _norm(config, p, "norm", x), start + jnp.arange(x.shape[1])

    def heads(name: str) -> jax.Array:
        y = _linear(p, name, h).reshape(*x.shape[:2], -1, config.head_width)
        if name != "value" and config.head_norm:
            y = _norm(config, p, f"{name}_norm", y)
        return _rotated(config, y, positions) if name != "value" and config.rotary else y

    queries, keys, values = map(heads, ("query", "key", "value"))
    attend: Callable[..., jax.Array]
    attend = functools.partial(jax.nn.dot_product_attention, implementation=config.attention)
    if cache is None and config.attention == "xla":
        # A mask would be spread over the batch and the heads, and kept so for the whole scan.
        back = positions[:, None] - positions
        seen = (back >= 0 if config.causal or config.window else True) & (
            back < (config.window or 2**30)
        )
        attend = functools.partial(_lean_attention, config) if config.lean else attend
        attend = functools.partial(attend, bias=jnp.where(seen, 0, _MASKED))
    elif cache is None:
        window = (config.window - 1, 0) if config.window else None
        attend = functools.partial(attend, is_causal=config.causal, local_window_size=window)
    else:
        keys = jax.lax.dynamic_update_slice_in_dim(cache["keys"], keys, start, 1)
        values = jax.lax.dynamic_update_slice_in_dim(cache["values"], values, start, 1)
        cache, back = (
            {"keys": keys, "values": values},
            positions[:, None] - jnp.arange(keys.shape[1]),
        )
        attend = functools.partial(attend, mask=(back >= 0) & (back < (config.window or 2**30)))
    if config.remat == "attention":
        attend = jax.checkpoint(attend)
    return _linear(p, "out", attend(queries, keys, values).reshape(*x.shape[:2], -1)), cache


def _lean_attention(
    config: Config, queries: jax.Array, keys: jax.Array, values: jax.Array, bias: jax.Array
) -> jax.Array:
    """JAX's has its scores and their gradients in float32. Here only the softmax is."""

    def softmax(scores: jax.Array) -> jax.Array:
        wide = scores.astype(jnp.float32) * config.head_width**-0.5 + bias
        return jax.nn.softmax(wide).astype(scores.dtype)

    queries = queries.reshape(*keys.shape[:3], -1, config.head_width)
    weights = _leanly(config, softmax)(jnp.einsum("btkgh,bskh->bkgts", queries, keys))
    return jnp.einsum("bkgts,bskh->btkgh", weights, values)


def _mlp(config: Config, p: Tree, x: jax.Array) -> jax.Array:
    x, activation = _norm(config, p, "norm", x), _ACTIVATIONS[config.activation]
    up = _linear(p, "up", x)
    if config.gated:
        hidden = _leanly(config, lambda gate, up: activation(gate) * up)(_linear(p, "gate", x), up)
    else:
        hidden = _leanly(config, activation)(up)
    return _linear(p, "down", hidden)


def _head(config: Config, params: Tree, x: jax.Array) -> jax.Array:
    with jax.named_scope("head"):
        words = params["embed" if config.tied else "head"]["words"].astype(x.dtype)
        x = _norm(config, params["head"], "norm", x)
        return (_lean_logits if config.lean else _logits)(x, words)


def _logits(x: jax.Array, words: jax.Array, dtype: Any = jnp.float32) -> jax.Array:
    return jnp.einsum("...d,vd->...v", x, words, preferred_element_type=dtype)


def _logits_backward(given: tuple[jax.Array, jax.Array], gradient: jax.Array) -> Any:
    """A float32 gradient would make both of the products float32 ones, at half the rate."""
    dtype = given[0].dtype
    return jax.vjp(functools.partial(_logits, dtype=dtype), *given)[1](gradient.astype(dtype))


_lean_logits = jax.custom_vjp(lambda x, words: _logits(x, words))
_lean_logits.defvjp(lambda *given: (_logits(*given), given), _logits_backward)


def _linear(p: Tree, name: str, x: jax.Array) -> jax.Array:
    return _biased(p, name, x @ p[name].astype(x.dtype))


def _norm(config: Config, p: Tree, name: str, x: jax.Array) -> jax.Array:
    def scaled(x: jax.Array, scale: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        if config.norm == "layer":
            wide -= wide.mean(-1, keepdims=True)
        wide *= jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + config.epsilon)
        return wide.astype(x.dtype) * scale.astype(x.dtype)

    return _biased(p, name, _leanly(config, scaled)(x, p[name]))


def _leanly(config: Config, function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    if not config.lean or config.remat in _KEPT:  # Those keep even less.
        return function
    return jax.checkpoint(function, prevent_cse=False, policy=jax.checkpoint_policies.dots_saveable)


def _biased(p: Tree, name: str, x: jax.Array) -> jax.Array:
    return x + p[f"{name}_bias"].astype(x.dtype) if f"{name}_bias" in p else x


def _rotated(config: Config, x: jax.Array, positions: jax.Array) -> jax.Array:
    angles = positions[:, None, None] * np.array(config.rotary, np.float32)
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    first, second = jnp.split(x, 2, -1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def _check_length(config: Config, length: int) -> None:
    if 0 < config.positions < length:
        raise BadValueError(
            f"The text has {length} tokens, but the model knows {config.positions} positions."
        )
