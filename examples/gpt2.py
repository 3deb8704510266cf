"""GPT-2 in plain JAX over four devices: generate text, fine-tune, and print what a step costs.

The first and the last device share the embedding. Needs the `examples` extra.

python examples/gpt2.py [MODEL] [--prompt TEXT] [--tokens N] [--steps N]
placement report examples/gpt2.py:example
"""

import argparse
import functools
import json
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from safetensors import safe_open

import placement as pl

STAGES = 4
GROUP2CTX = {f"stage{stage}": pl.cpu(stage) for stage in range(STAGES)}
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-4))
LESSON = "Each block of this model lives on one of four devices, and only activations travel."


class Config(NamedTuple):
    """The sizes in a model's config.json. The defaults are those of the smallest GPT-2."""

    n_layer: int = 12
    n_head: int = 12
    n_embd: int = 768
    n_positions: int = 1024
    vocab_size: int = 50257
    layer_norm_epsilon: float = 1e-5


def parameter_shapes(config):
    """The parameters, nested as their names are in the checkpoint."""
    width = config.n_embd

    def weight(*shape):
        return {"weight": jax.ShapeDtypeStruct(shape, jnp.float32)}

    def layer(*shape):
        return {**weight(*shape), "bias": jax.ShapeDtypeStruct(shape[-1:], jnp.float32)}

    block = {
        "ln_1": layer(width),
        "attn": {"c_attn": layer(width, 3 * width), "c_proj": layer(width, width)},
        "ln_2": layer(width),
        "mlp": {"c_fc": layer(width, 4 * width), "c_proj": layer(4 * width, width)},
    }
    return {
        "wte": weight(config.vocab_size, width),
        "wpe": weight(config.n_positions, width),
        "h": [block] * config.n_layer,
        "ln_f": layer(width),
    }


def forward(config, params, tokens):
    """The logits of the token after each of `tokens`."""

    def linear(p, x):
        return x @ p["weight"] + p["bias"]

    def norm(p, x):
        scale = jax.lax.rsqrt(x.var(-1, keepdims=True) + config.layer_norm_epsilon)
        return (x - x.mean(-1, keepdims=True)) * scale * p["weight"] + p["bias"]

    def attention(p, x):
        heads = linear(p["c_attn"], x).reshape(*x.shape[:2], 3, config.n_head, -1)
        mixed = jax.nn.dot_product_attention(*jnp.unstack(heads, axis=2), is_causal=True)
        return linear(p["c_proj"], mixed.reshape(x.shape))

    def mlp(p, x):
        return linear(p["c_proj"], jax.nn.gelu(linear(p["c_fc"], x)))

    with pl.AttrScope(ctx_group="stage0"):
        x = params["wte"]["weight"][tokens] + params["wpe"]["weight"][: tokens.shape[1]]
    for index, block in enumerate(params["h"]):
        with pl.AttrScope(ctx_group=f"stage{index * STAGES // config.n_layer}"):
            x += attention(block["attn"], norm(block["ln_1"], x))
            x += mlp(block["mlp"], norm(block["ln_2"], x))
    with pl.AttrScope(ctx_group=f"stage{STAGES - 1}"):
        return jnp.einsum("btd,vd->btv", norm(params["ln_f"], x), params["wte"]["weight"])


def training_step(config):
    def loss(params, tokens, labels):
        logits = forward(config, params, tokens)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    @pl.jit(group2ctx=GROUP2CTX, donate_argnames=("params", "state"))
    def step(params, state, tokens, labels):
        value, gradients = jax.value_and_grad(loss)(params, tokens, labels)
        updates, state = OPTIMIZER.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, value

    return step


def example():
    """A training step and its arguments, for `placement report`. Nothing is downloaded."""
    params, tokens = parameter_shapes(Config()), jax.ShapeDtypeStruct((8, 1024), jnp.int32)
    return training_step(Config()), (params, jax.eval_shape(OPTIMIZER.init, params), tokens, tokens)


def fetch(model):
    """The folder of a model, downloaded from Hugging Face unless it is a folder already."""
    if Path(model).is_dir():
        return Path(model)
    from huggingface_hub import snapshot_download

    files = ["config.json", "tokenizer.json", "model.safetensors"]
    return Path(snapshot_download(model, allow_patterns=files))


def load(folder):
    """The sizes and the parameters. Each tensor goes from the file straight to its own device."""
    given = json.loads((folder / "config.json").read_text())
    config = Config(**{name: given[name] for name in Config._fields if name in given})
    model = pl.jit(functools.partial(forward, config), GROUP2CTX)
    places, _ = model.place(parameter_shapes(config), jax.ShapeDtypeStruct((1, 1), jnp.int32))
    with safe_open(folder / "model.safetensors", "numpy") as file:
        stored = {name.removeprefix("transformer."): name for name in file.keys()}  # noqa: SIM118

        def read(path, place):
            tensor = file.get_tensor(stored[jax.tree_util.keystr(path, simple=True, separator=".")])
            return jax.device_put(tensor.astype(place.dtype, copy=False), place.sharding)

        return config, jax.tree.map_with_path(read, places)


def generate(config, params, prompt, count):
    """The prompt and the `count` likeliest tokens after it. One length means one compilation."""

    @pl.jit(group2ctx=GROUP2CTX)
    def next_token(params, tokens, position):
        return forward(config, params, tokens)[0, position - 1].argmax()

    tokens = np.array([prompt + [0] * count], np.int32)
    for position in range(len(prompt), tokens.size):
        tokens[0, position] = next_token(params, tokens, position)
    return tokens[0].tolist()


def main(argv=None):
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", nargs="?", default="openai-community/gpt2", help="or a folder")
    parser.add_argument("--prompt", default="A model that is too large for one device")
    parser.add_argument("--tokens", type=int, default=20, help="how many to generate")
    parser.add_argument("--steps", type=int, default=5, help="how many steps to fine-tune for")
    arguments = parser.parse_args(argv)

    folder = fetch(arguments.model)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    config, params = load(folder)
    prompt = tokenizer.encode(arguments.prompt).ids
    if not 0 < len(prompt) <= len(prompt) + arguments.tokens <= config.n_positions:
        parser.error(f"expected a prompt, and at most {config.n_positions} tokens in all")
    print(tokenizer.decode(generate(config, params, prompt, arguments.tokens)), end="\n\n")

    lesson = np.array([tokenizer.encode(LESSON).ids], np.int32)
    batch = lesson[:, :-1], lesson[:, 1:]
    step = training_step(config)
    # Each of the optimiser's moments is created beside its parameter.
    params, state = step.initialize(lambda: (params, OPTIMIZER.init(params)), *batch)
    for number in range(arguments.steps):
        params, state, loss = step(params, state, *batch)
        print(f"step {number}: loss {loss:.3f}")
    print()
    print(step.report(params, state, *batch))


if __name__ == "__main__":
    main()
