"""Flax Linen, Flax NNX and Equinox models, trained as they are."""

import contextlib
import functools
import math

import equinox as eqx
import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

import placement as pl
from tests.function.checks import GROUPS, assert_same, group, homes, routes
from tests.libraries import nnx_or_skip
from tests.transfers import assert_reported, logged_transfers

BATCH, LENGTH, WORDS, WIDTH, HIDDEN = 2, 3, 11, 8, 16
ACTIVATION, EMBEDDING = (BATCH, LENGTH, WIDTH), (WORDS, WIDTH)
OPTIMIZER = optax.chain(optax.clip_by_global_norm(0.5), optax.adamw(0.01, eps=1e-4))


def untagged(name):
    return contextlib.nullcontext()


def language_model(scope, embed, first, second, norm, unembed, tokens):
    """Each library's model: two blocks, and one embedding at both ends."""
    with scope("a"):
        x = first(embed(tokens))
    with scope("b"):
        return unembed(norm(second(x)))


def linen_model(scope):
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x):
            return x + nn.Dense(WIDTH)(nn.relu(nn.Dense(HIDDEN)(nn.LayerNorm()(x))))

    class Model(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            embed = nn.Embed(WORDS, WIDTH, name="embed")
            layers = Block(name="first"), Block(name="second"), nn.LayerNorm(name="norm")
            return language_model(scope, embed, *layers, embed.attend, tokens)

    return Model().init(jax.random.key(0), np.zeros((1, 1), np.int32)), Model().apply


def nnx_model(scope):
    nnx = nnx_or_skip()

    class Block(nnx.Module):
        def __init__(self, rngs):
            self.scale = nnx.LayerNorm(WIDTH, rngs=rngs)
            self.up = nnx.Linear(WIDTH, HIDDEN, rngs=rngs)
            self.down = nnx.Linear(HIDDEN, WIDTH, rngs=rngs)

        def __call__(self, x):
            return x + self.down(nnx.relu(self.up(self.scale(x))))

    class Model(nnx.Module):
        def __init__(self, rngs):
            self.embed = nnx.Embed(WORDS, WIDTH, rngs=rngs)
            self.first, self.second = Block(rngs), Block(rngs)
            self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)

        def __call__(self, tokens):
            layers = self.embed, self.first, self.second, self.norm, self.embed.attend
            return language_model(scope, *layers, tokens)

    structure, params = nnx.split(Model(nnx.Rngs(0)))
    return params, lambda params, tokens: nnx.merge(structure, params)(tokens)


def equinox_model(scope):
    class Block(eqx.Module):
        scale: eqx.nn.LayerNorm
        mlp: eqx.nn.MLP

        def __call__(self, x):
            return x + self.mlp(self.scale(x))

    class Model(eqx.Module):
        embed: eqx.nn.Embedding
        first: Block
        second: Block
        norm: eqx.nn.LayerNorm

        def __call__(self, token):
            layers = self.embed, self.first, self.second, self.norm
            return language_model(scope, *layers, lambda x: self.embed.weight @ x, token)

    key, *keys = jax.random.split(jax.random.key(0), 3)
    blocks = [
        Block(eqx.nn.LayerNorm(WIDTH), eqx.nn.MLP(WIDTH, WIDTH, HIDDEN, 1, key=k)) for k in keys
    ]
    model = Model(eqx.nn.Embedding(WORDS, WIDTH, key=key), *blocks, eqx.nn.LayerNorm(WIDTH))
    params, rest = eqx.partition(model, eqx.is_array)
    return params, lambda params, tokens: jax.vmap(jax.vmap(eqx.combine(params, rest)))(tokens)


def training(build, scope):
    """The first parameters and optimiser state, filled from NumPy, and the step."""
    made = []
    shapes = jax.eval_shape(lambda: (made.extend(build(scope)), made[0])[1])
    rng = np.random.default_rng(0)
    params = jax.tree.map(lambda s: rng.normal(0, 0.5, s.shape).astype(s.dtype), shapes)
    state = jax.tree.map(
        lambda s: np.zeros(s.shape, s.dtype), jax.eval_shape(OPTIMIZER.init, params)
    )

    def loss(params, tokens, labels):
        logits = made[1](params, tokens)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def step(params, state, tokens, labels):
        value, gradients = jax.value_and_grad(loss)(params, tokens, labels)
        updates, state = OPTIMIZER.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, value

    return params, state, step


def twenty_steps(step, params, state):
    losses = []
    for tokens in np.random.default_rng(1).integers(WORDS, size=(20, BATCH, LENGTH)):
        with logged_transfers() as logged:
            params, state, loss = step(params, state, tokens, (tokens + 1) % WORDS)
        losses.append(loss)
    return params, state, losses, logged


@functools.cache
def reference(build):
    params, state, step = training(build, untagged)
    return twenty_steps(jax.jit(step), params, state)


@pytest.mark.parametrize("outside", [False, True], ids=["scopes", "patterns"])
@pytest.mark.parametrize("build", [linen_model, nnx_model, equinox_model])
def test_training_matches_jax_and_moves_only_what_it_must(build, outside):
    params, state, step = training(build, untagged if outside else group)
    tags = {"embed": "a", "first": "a", "second": "b", "norm": "b"} if outside else None
    placed = pl.jit(step, GROUPS, tags=tags, donate_argnums=(0, 1))
    tokens = np.zeros((BATCH, LENGTH), np.int32)
    report = placed.report(params, state, tokens, tokens).to_dict()
    *results, logged = twenty_steps(placed, params, state)

    assert_reported(report, logged)
    tensors = [route for route in routes(report["transfers"]) if route[2]]
    crossing = [(1, 2, ACTIVATION), (2, 1, ACTIVATION)]
    # From outside, the output layer is known only as a reader of the embedding, so it goes there.
    tied = crossing if outside else [(1, 2, EMBEDDING), (2, 1, EMBEDDING)]
    assert tensors == sorted(crossing + tied)
    assert len(report["transfers"]) < 12
    assert_same(jax.tree.leaves(results), jax.tree.leaves(reference(build)[:3]), 1e-4)

    params, (_, (adam, *_)), _ = results
    assert homes(params) == homes(adam.mu) == homes(adam.nu)
    held = [report["devices"][f"cpu({n})"]["parameter_bytes"] for n in (1, 2)]
    assert held[0] - held[1] == 4 * (math.prod(EMBEDDING) - 2 * WIDTH)
