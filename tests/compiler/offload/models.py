"""A stack of dense layers, in the forms that people write it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

from tests.function.checks import numbers
from tests.transfers import assert_reported, logged_transfers

LAYERS, WIDTH = 8, 32
LAYER = 4 * WIDTH * WIDTH
STACK, X = {"w": numbers(LAYERS, WIDTH, WIDTH) / 8}, numbers(4, WIDTH)
LIST = [{"w": w} for w in STACK["w"]]
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.1, momentum=0.9))


def layer(x, p):
    return x + jnp.tanh(x @ p["w"])


def scanned(params, x, layer=layer):
    return jax.lax.scan(lambda x, p: (layer(x, p), None), x, params)[0]


def listed(params, x):
    return functools.reduce(layer, params, x)


def training(forward):
    def step(params, state, x):
        gradients = jax.grad(lambda params: jnp.sin(forward(params, x)).mean())(params)
        updates, state = OPTIMIZER.update(gradients, state)
        return optax.apply_updates(params, updates), state

    return step


def state_of(params):
    return jax.tree.map(np.asarray, OPTIMIZER.init(params))


def memories(tree):
    """The memory kinds that a tree's arrays have."""
    shares = (share for leaf in jax.tree.leaves(tree) for share in getattr(leaf, "shares", [leaf]))
    return {share.sharding.memory_kind for share in shares}


def assert_close(found, expected, tolerance=1e-5):
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(np.asarray(a), b, tolerance, tolerance),
        found,
        expected,
    )


def run(placed, function, *arguments):
    """The placed arguments, the results and the report of a call that moves what it reports."""
    given = placed.place(*arguments)
    with logged_transfers() as logged:
        results = jax.block_until_ready(placed(*given))
    assert_close(results, jax.jit(function)(*jax.tree.map(np.asarray, arguments)))
    assert_reported(report := placed.report(*given).to_dict(), logged, first=True)
    return given, results, report
