"""A spread stack as the user holds it, and the libraries' own scans."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import placement as pl
from placement.errors import GraphError, PlacementWarning
from placement.function.shares import Shares
from tests.function.checks import GROUPS, assert_same, check, numbers, routes
from tests.libraries import nnx_or_skip
from tests.transfers import logged_transfers

OPTIMIZER, X = optax.sgd(0.1, momentum=0.9), numbers(4, 3)
# The groups, the shares, and the device of each share with its number of layers.
LAYOUTS = {
    "even": (GROUPS, ["a", "b"], [(1, 2), (2, 2)]),
    "uneven": (GROUPS, {"c": 1, "a": 3}, [(3, 1), (1, 3)]),
    "interleaved": (GROUPS | {"c": pl.cpu(1)}, ["a", "b", "c"], [(1, 2), (2, 1), (1, 1)]),
    "replicas": (
        {"a": [pl.cpu(1), pl.cpu(2)], "b": [pl.cpu(3), pl.cpu(4)]},
        ["a", "b"],
        [(1, 2), (3, 2)],
    ),
}


def step(params, state, x):
    def loss(params):
        return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, params["layers"])[0].mean()

    updates, state = OPTIMIZER.update(jax.grad(loss)(params), state)
    return optax.apply_updates(params, updates), state


def create():
    params = {"layers": jax.random.normal(jax.random.key(0), (4, 3, 3))}
    return params, OPTIMIZER.init(params)


def placed(layout):
    group2ctx, stages, _ = LAYOUTS[layout]
    return pl.jit(step, group2ctx, tags={"layers": stages}, donate_argnums=(0, 1))


def assert_held(tree, layout):
    for leaf in jax.tree.leaves(tree):
        assert isinstance(leaf, jax.Array if layout == "even" else Shares)
        shares = (
            leaf.shares if isinstance(leaf, Shares) else [s.data for s in leaf.addressable_shards]
        )
        assert [(share.device.id, len(share)) for share in shares] == LAYOUTS[layout][2]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_stack_is_made_trained_and_donated_where_it_lives(layout):
    function = placed(layout)
    with logged_transfers() as logged:
        first = function.initialize(create, X)
    assert [each for each in logged if len(each.shape) > 1] == []
    assert_held(first, layout)
    assert_same(first, create())
    second = function(*first, X)
    assert_held(second, layout)
    assert_same(function(*second, X), step(*step(*create(), X), X))
    with pytest.raises(GraphError, match=r"params/layers\[0:.* was donated"):
        function(*first, X)


@pytest.mark.parametrize(("old", "new"), [("even", "uneven"), ("interleaved", "even")])
def test_a_stack_moves_to_another_placement_directly_or_through_orbax(old, new, tmp_path):
    saved, function = placed(old).place(*create(), X)[:2], placed(new)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", saved)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(
            tmp_path / "run", function.place(*jax.eval_shape(create), X)[:2]
        )
    for given in (saved, restored):
        assert_held(moved := function.place(*given, X)[:2], new)
        assert_same(moved, create())


@pytest.mark.parametrize("layout", ["even", "uneven"])
def test_state_is_made_beside_a_stack_that_exists_already(layout):
    function = placed(layout)
    params = function.place(*create(), X)[0]
    with logged_transfers() as logged:
        made = function.initialize(lambda: (params, OPTIMIZER.init(params)), X)
    assert logged == []
    assert_held(made, layout)
    assert_same(made, create())


def test_arithmetic_keeps_the_shares_and_anything_else_warns():
    stack, whole = placed("uneven").place(*create(), X)[0]["layers"], create()[0]["layers"]
    result = 1 - 0.5 * stack * stack + np.asarray(whole) / 2 + (stack + whole[0])
    assert_held(result, "uneven")
    assert_same(result, 1 - 0.5 * whole * whole + whole / 2 + (whole + whole[0]))
    with pytest.warns(PlacementWarning, match=r"0:1 on cpu\(3\), 1:4 on cpu\(1\)"):
        assert_same(jnp.tanh(stack), jnp.tanh(whole))
    assert_same(pl.jit(jnp.sum, ctx=pl.cpu(5))(stack), whole.sum())


def linen():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return jnp.tanh(nn.Dense(3)(x)), None

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            stack = nn.scan(
                nn.remat(Block), variable_axes={"params": 0}, split_rngs={"params": True}, length=4
            )
            return stack(name="layers")(x, None)[0]

    return Model().apply, Model().init(jax.random.key(0), X)


def flax_nnx():
    nnx = nnx_or_skip()
    layers = nnx.vmap(lambda key: nnx.Linear(3, 3, rngs=nnx.Rngs(key)))(
        jax.random.split(jax.random.key(0), 4)
    )
    structure, state = nnx.split(layers)
    run = nnx.scan(lambda x, layer: jnp.tanh(layer(x)), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
    return lambda params, x: run(x, nnx.merge(structure, params["layers"])), {"layers": state}


def equinox():
    layers = eqx.filter_vmap(lambda key: eqx.nn.Linear(3, 3, key=key))(
        jax.random.split(jax.random.key(0), 4)
    )

    def run(params, x):
        return jax.lax.scan(lambda x, f: (jnp.tanh(jax.vmap(f)(x)), None), x, params["layers"])[0]

    return run, {"layers": layers}


@pytest.mark.parametrize("library", [linen, flax_nnx, equinox])
def test_a_librarys_scan_is_spread(library):
    model, params = library()
    gradient = jax.grad(lambda params, x: jnp.square(model(params, x)).sum())
    transfers = check(gradient, params, X, tags={"layers": ["a", "b"]})
    assert routes(transfers) == [(1, 2, X.shape), (2, 1, X.shape)]
