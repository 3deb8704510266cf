"""A function's arrays on meshes: how they are made, moved, saved and given up."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from jax import P

import placement as pl
from placement.models import decoder
from placement.models.config import read_config
from tests.compiler.batch.helpers import assert_close, cpus
from tests.compiler.sharding.test_meshes import bytes_by_device, meshes, mlp, mlp_arguments, specs
from tests.libraries import nnx_or_skip
from tests.models.test_decoder import RECORDED, model
from tests.models.test_placed import held, load_watched
from tests.transfers import logged_transfers

X = mlp_arguments(1)[1]
OPTIMIZER = optax.MultiSteps(optax.sgd(0.1, momentum=0.9), 2)
LAYOUTS = {
    "two meshes": (meshes(2, fsdp=2), ["s0", "s1"]),
    "uneven": ({"s0": pl.Mesh(cpus(4, 5), model=2), "s1": pl.cpu(6)}, {"s0": 3, "s1": 1}),
    "one mesh": (meshes(1, fsdp=2, model=2), "s0"),
    "devices": ({"s0": pl.cpu(1), "s1": pl.cpu(2)}, ["s0", "s1"]),
}


def create():
    up, down = jax.random.normal(jax.random.key(0), (2, 4, 4, 16)) / 4
    params = {"layers": {"up": up, "down": down.mT}}
    return params, OPTIMIZER.init(params)


def step(params, state, x, key):
    def loss(params):
        def layer(x, own):
            hidden = jnp.tanh(x @ own[0]["up"])
            return x + (hidden * jax.random.bernoulli(own[1], 0.8, hidden.shape)) @ own[0][
                "down"
            ], None

        return jnp.square(
            jax.lax.scan(layer, x, (params["layers"], jax.random.split(key, 4)))[0]
        ).mean()

    updates, state = OPTIMIZER.update(jax.grad(loss)(params), state, params)
    return optax.apply_updates(params, updates), state


@functools.cache
def placed(layout):
    group2ctx, stages = LAYOUTS[layout]
    return pl.jit(step, group2ctx, tags={"layers": stages}, donate_argnums=(0, 1))


@functools.cache
def start():
    return jax.tree.map(np.asarray, jax.jit(create)())


def arrays(tree):
    return [a for leaf in jax.tree.leaves(tree) for a in getattr(leaf, "shares", [leaf])]


def buffers(tree):
    shards = (shard for array in arrays(tree) if array.ndim for shard in array.addressable_shards)
    return {shard.data.unsafe_buffer_pointer() for shard in shards}


def on_host(tree):
    return jax.tree.map(np.asarray, tree)


def test_a_stack_is_made_in_its_shards_and_updated_in_place():
    function, key, before = placed("two meshes"), jax.random.key(1), jax.live_arrays()
    made = function.initialize(create, X, key)
    old = set(map(id, before))
    live = held(a for a in jax.live_arrays() if id(a) not in old and a.ndim > 1)
    assert live == dict.fromkeys(range(4), 3 * 2 * (4 * 4 * 16 * 4) // 4)
    expected, plain = start(), jax.jit(step)
    for _ in range(2):
        given, places = made, buffers(made)
        made, expected = function(*given, X, key), plain(*expected, X, key)
        assert all(array.is_deleted() for array in arrays(given) if array.ndim)
        assert buffers(made) == places
    assert_close(on_host(made), expected)
    assert len(function._callers) == 1


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("two meshes", "uneven"),
        ("uneven", "one mesh"),
        ("one mesh", "devices"),
        ("devices", "two meshes"),
    ],
)
def test_a_stack_moves_to_another_placement_directly_or_through_orbax(old, new, tmp_path):
    rest, function = (start()[1], X, jax.random.key(0)), placed(new)
    saved, fresh = (each.place(start()[0], *rest)[0] for each in (placed(old), function))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", saved)
        checkpointer.wait_until_finished()
        like = function.place(jax.eval_shape(create)[0], *rest)[0]
        restored = checkpointer.restore(tmp_path / "run", like)
    for given in (saved, restored):
        moved = function.place(given, *rest)[0]
        assert [a.sharding for a in arrays(moved)] == [a.sharding for a in arrays(fresh)]
        assert_close(on_host(moved), start()[0])


def test_an_array_on_another_mesh_moves_shard_to_shard():
    [(up, down)], x = mlp_arguments(1)
    theirs = jax.make_mesh((4,), ("rows",), devices=jax.devices()[4:])
    up = jax.device_put(up, jax.NamedSharding(theirs, P("rows")))
    function = pl.value_and_grad(mlp, meshes(1, model=2))
    with logged_transfers() as logged:
        [(moved, _)], _ = function.place([(up, down)], x)
    assert sorted((each.dst, each.shape) for each in logged) == [
        (f"cpu({device})", (1, 8)) for device in (0, 1) for _ in range(4)
    ]
    np.testing.assert_array_equal(moved, up)


def test_arithmetic_keeps_shares_on_their_meshes():
    up = placed("two meshes").place(*start(), X, jax.random.key(0))[0]["layers"]["up"]
    result = up * jnp.arange(16.0) + up * jnp.float32(2) - jnp.ones((4, 1, 1))
    assert bytes_by_device(result) == bytes_by_device(up)
    assert_close(
        np.asarray(result), start()[0]["layers"]["up"] * (np.arange(16, dtype="f") + 2) - 1
    )


def test_a_checkpoint_is_loaded_straight_to_its_shards(monkeypatch):
    config, (_, expected, tokens) = read_config(RECORDED / "llama"), model("llama")
    tags = decoder.tags({"s0": 1, "s1": 2})
    function = pl.jit(
        functools.partial(decoder.forward, config), meshes(2, fsdp=2, model=2), tags=tags
    )
    like, _ = function.place(decoder.shapes(config), tokens)
    params, final = load_watched(RECORDED / "llama", config, like, monkeypatch, copies=True)
    assert_close(on_host(params), expected)
    report = function.report(params, tokens).to_dict()
    assert {f"cpu({i})": n for i, n in final.items()} == {
        name: device["parameter_bytes"] for name, device in report["devices"].items()
    }


def test_closed_over_arrays_are_sharded_from_wherever_they_are():
    function, (params, x) = pl.value_and_grad(mlp, meshes(1, fsdp=2)), mlp_arguments(1)
    [(up, down)], stack = (
        function.place(params, x)[0],
        placed("two meshes").place(*start(), X, jax.random.key(0))[0]["layers"],
    )

    def forward(x, up, down, stack):
        x = jax.lax.with_sharding_constraint(jnp.tanh(x @ up) @ down, P(None, "model"))
        return jax.lax.scan(lambda x, own: (x @ own["up"] @ own["down"], None), x, stack)[0]

    result = pl.jit(lambda x: forward(x, up, down, stack), ctx=pl.Mesh(cpus(2, 3), model=2))(x)
    with jax.set_mesh(jax.sharding.Mesh(jax.devices()[:1], "model")):
        assert_close(result, jax.jit(forward)(x, *params[0], start()[0]["layers"]))


def test_typed_keys_are_sharded_with_the_batch_and_returned():
    def noisy(x, keys):
        x = x + jax.vmap(lambda key: jax.random.normal(key, (4,)))(keys)
        with pl.AttrScope(ctx_group="s1"):
            return x * 2, jax.vmap(jax.random.fold_in, (0, None))(keys, 1)

    function = pl.jit(
        noisy, meshes(2, data=2), meshes(1, data=2)["s0"], batch_axes={"x": 0, "keys": 0}
    )
    ours = plain = X, jax.random.split(jax.random.key(0), 8)
    for _ in range(2):
        ours, plain = function(*ours), jax.jit(noisy)(*plain)
    assert_close((ours[0], jax.random.key_data(ours[1])), (plain[0], jax.random.key_data(plain[1])))
    assert len(function._callers) == 1


def test_an_nnx_model_and_its_optimizer_train_on_a_mesh():
    nnx = nnx_or_skip()

    def make():
        rngs = nnx.Rngs(0)
        net = nnx.Sequential(
            nnx.Linear(4, 16, rngs=rngs), nnx.Dropout(0.2, rngs=rngs), nnx.Linear(16, 4, rngs=rngs)
        )
        return net, nnx.Optimizer(net, optax.sgd(0.1, momentum=0.9), wrt=nnx.Param)

    def train(net, optimizer, x):
        optimizer.update(net, nnx.grad(lambda net: jnp.square(net(x)).mean())(net))

    function, plain = pl.jit(train, ctx=meshes(1, fsdp=2, model=2)["s0"]), nnx.jit(train)
    ours, expected = function.initialize(make, X), nnx.jit(make)()
    for _ in range(2):
        function(*ours, X), plain(*expected, X)
    assert_close(*(jax.tree.leaves(nnx.state(net, nnx.Param)) for net, _ in (ours, expected)))
    assert specs(ours[0].layers[0].kernel[...]) == P("fsdp", "model")


def test_a_memory_limit_holds_for_each_device_of_a_mesh():
    def deep(params, x):
        for up, down in params:
            x = x + jnp.tanh(jnp.tanh(x @ up) @ down)
        return jnp.square(x).mean()

    def function(**options):
        return pl.value_and_grad(
            deep, ctx=meshes(1, data=2, model=2)["s0"], options=pl.Options(**options)
        )

    def peak(report):
        return max(device["peak_bytes"] for device in report.to_dict()["devices"].values())

    arguments = mlp_arguments(8, rows=512)
    limit = int(0.8 * peak(function().report(*arguments)))
    limited = function(memory_limit=limit)
    assert_close(limited(*arguments), jax.jit(jax.value_and_grad(deep))(*arguments))
    report = limited.report(*arguments)
    assert peak(report) <= limit
    assert report.to_dict()["basis"] == "compiled"
    with pytest.raises(pl.PlacementError, match=r"cpu\(3\) is short by"):
        function(memory_limit={pl.cpu(3): 1000}).report(*arguments)
