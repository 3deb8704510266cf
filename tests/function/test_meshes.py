"""Functions on meshes: JAX's and Flax's annotations, and the arguments that come and go."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.lax import with_sharding_constraint as constrain

import placement as pl
from tests.compiler.batch.helpers import assert_close, cpus, findings, group, message
from tests.compiler.sharding.test_meshes import meshes, mlp, mlp_arguments, specs
from tests.libraries import nnx_or_skip

TWO = pl.Options(microbatches=2)


def theirs(kind=jax.sharding.AxisType.Auto, first=0, **axes):
    """A mesh of the user's own."""
    devices = np.array(jax.devices()[first : first + np.prod(list(axes.values()))])
    return jax.sharding.Mesh(devices.reshape(*axes.values()), tuple(axes), (kind,) * len(axes))


def annotated(layer):
    """`mlp`, with `layer(x, up, down)` for each layer's own work."""

    def loss(params, x):
        for stage, (up, down) in enumerate(params):
            with group(f"s{stage}"):
                x = x + layer(x, up, down)
        return jnp.square(x).mean()

    return loss


@functools.cache
def expected(stages):
    return jax.jit(jax.value_and_grad(mlp))(*mlp_arguments(stages))


def kinds(report, **wanted):
    rows = report.to_dict()["collectives"]
    return {(r["kind"], *r["axes"]) for r in rows if wanted.items() <= r.items()}


def hidden_as(sharding):
    return annotated(lambda x, up, down: constrain(jnp.tanh(x @ up), sharding) @ down)


UNLIKE = {"s0": pl.Mesh(cpus(0, 1, 2, 3), data=2, wide=2), "s1": pl.Mesh(cpus(4, 5), wide=2)}


@pytest.mark.parametrize("is_bare", [True, False])
def test_a_constraint_holds_on_each_stages_mesh(is_bare):
    spec = P("data", "wide")
    loss = hidden_as(spec if is_bare else jax.NamedSharding(theirs(wide=4, data=2), spec))
    placed = pl.value_and_grad(loss, UNLIKE, options=TWO)
    for stage in ("s0", "s1"):
        report = placed.report(*mlp_arguments(2))
        assert ("all_reduce", "wide") in kinds(report, group=stage, phase="forward")
    assert_close(placed(*mlp_arguments(2)), expected(2))


def test_constraints_in_loops_and_branches_and_of_an_inner_function():
    def layer(x, up, down):
        def hidden(x):
            return constrain(jnp.tanh(x @ up), P(P.UNCONSTRAINED, "wide")) @ down

        def turn(_, x):
            return None, jax.lax.cond(down.sum() < 99, jax.checkpoint(hidden), jnp.zeros_like, x)

        once = jax.lax.while_loop(
            lambda c: c.sum() < 1, lambda c: constrain(c + 1, P("wide")), jnp.zeros(4)
        )
        return jax.lax.scan(turn, None, x[None])[1][0] * once

    inner = pl.value_and_grad(annotated(layer), meshes(1, data=2, wide=2))
    placed = pl.jit(lambda params, x: inner(params, x))
    assert ("all_reduce", "wide") in kinds(placed.report(*mlp_arguments(1)), phase="forward")
    assert_close(placed(*mlp_arguments(1)), expected(1))


def test_off_a_mesh_a_constraint_does_nothing():
    group2ctx, loss = {"s0": pl.cpu(7), "s1": cpus(5, 6)}, hidden_as(P("data", "wide"))
    plain = pl.value_and_grad(mlp, group2ctx).report(*mlp_arguments(2)).to_dict()
    with jax.set_mesh(theirs(data=2, wide=2)):
        placed = pl.value_and_grad(loss, group2ctx)
        report, result = placed.report(*mlp_arguments(2)).to_dict(), placed(*mlp_arguments(2))
    assert_close(result, expected(2))
    assert (report["totals"], report["devices"]) == (plain["totals"], plain["devices"])


def test_with_no_placement_a_function_runs_on_the_mesh_that_is_set():
    mesh = theirs(first=2, data=2)
    with jax.set_mesh(mesh):
        result = pl.jit(lambda x: constrain(2 * x, P(None, "data")))(np.ones((2, 2), "f"))
    assert result.sharding == jax.NamedSharding(mesh, P(None, "data"))


def test_explicit_axes():
    def layer(x, up, down):
        hidden = jax.sharding.reshard(jnp.tanh(x @ up), P("data", "wide"))
        rows = down.at[jnp.arange(16)].get(out_sharding=P("wide", None))
        zeros = jnp.zeros(x.shape, out_sharding=P("data"))
        return zeros + jnp.dot(hidden, rows, out_sharding=P("data", None))

    placed, (params, x) = pl.value_and_grad(annotated(layer), UNLIKE, options=TWO), mlp_arguments(2)
    with jax.set_mesh(theirs(jax.sharding.AxisType.Explicit, data=2, wide=4)):
        x = jax.device_put(x, P("data"))
        params = jax.device_put(params, [(P(None, "wide"), P("wide"))] * 2)
        value, gradients = placed(params, x)
    assert_close((value, gradients), expected(2))
    assert specs(gradients) == [(P(None, "wide"), P("wide", None))] * 2


def test_an_arguments_own_sharding_wins_and_ours_cause_no_trace():
    traces, mesh = [], theirs(first=4, fsdp=2, model=2)
    placed = pl.value_and_grad(lambda *a: traces.append(1) or mlp(*a), meshes(1, fsdp=2, model=2))
    [(up, down)], x = mlp_arguments(1)
    ours = placed.place([(up, down)], x)
    placed(placed(*ours)[1], x)
    assert len(traces) == 1
    rows = jax.NamedSharding(mesh, P("model"))
    own = [(jax.device_put(up, rows), down)]
    value, gradients = placed(own, x)
    assert_close((value, gradients), expected(1))
    assert specs(gradients)[0][0] == P("model", None) != specs(placed(*ours)[1])[0][0]
    shape = jax.ShapeDtypeStruct(up.shape, up.dtype, sharding=rows)
    assert specs(placed.place([(shape, down)], x)[0]) == specs(placed(gradients, x)[1])
    assert len(traces) == 2


def test_an_argument_on_other_axes_is_resharded_with_a_finding():
    [(up, down)], x = mlp_arguments(1)
    up = jax.device_put(up, jax.NamedSharding(theirs(rows=2), P("rows")))
    placed = pl.value_and_grad(mlp, meshes(1, model=2))
    assert "params/0/0" in message(placed.report([(up, down)], x), "resharded_argument")
    assert specs(placed.place([(up, down)], x)[0])[0][0] == P(None, "model")


def by_hand(mesh=None, inside=lambda x: x):
    """Megatron's layer, as a `shard_map`."""

    @jax.shard_map(
        mesh=mesh, in_specs=(P("data"), P(None, "model"), P("model")), out_specs=P("data")
    )
    def layer(x, up, down):
        return jax.lax.psum(jnp.tanh(inside(x) @ up) @ down, "model")

    return layer


def test_a_shard_map_runs_on_each_stages_mesh_in_micro_batches():
    loss = annotated(by_hand(theirs(data=2, model=2)))
    placed = pl.value_and_grad(loss, meshes(2, data=2, model=2), options=TWO)
    estimate = placed.report(*mlp_arguments(2))
    value, gradients = placed(*mlp_arguments(2))
    assert_close((value, gradients), expected(2))
    assert specs(gradients) == [(P(None, "model"), P("model", None))] * 2
    assert not {"joined_batch", "forced_reshard"} & set(findings(estimate))
    for report in (estimate, placed.report(*mlp_arguments(2))):
        rows = report.to_dict()["collectives"]
        forward = [
            r
            for r in rows
            if (r["group"], r["phase"], r["kind"]) == ("s0", "forward", "all_reduce")
        ]
        assert [(r["axes"], r["bytes"]) for r in forward] == [(["model"], 4 * 2 * (2 * 4 * 4))]


def test_a_shard_map_in_a_scan_stays_split():
    def loss(params, x):
        x, _ = jax.lax.scan(lambda x, layer: (x + by_hand()(x, *layer), None), x, params)
        return jnp.square(x).mean()

    params, x = mlp_arguments(2)
    stacked = tuple(map(np.stack, zip(*params, strict=True)))
    placed = pl.value_and_grad(loss, ctx=meshes(1, data=2, model=2)["s0"], options=TWO)
    assert not {"joined_batch", "forced_reshard"} & set(findings(placed.report(stacked, x)))
    value, gradients = placed(stacked, x)
    assert_close((value, list(zip(*map(np.asarray, gradients), strict=True))), expected(2))


@pytest.mark.parametrize(
    "inside",
    [
        lambda x: x + jax.lax.axis_index("data"),
        lambda x: x + jax.random.normal(jax.random.key(0), x.shape),
        lambda x: x * jnp.arange(len(x))[:, None],
        lambda x: x - x.mean(0),
        lambda x: jax.lax.ppermute(x, "data", [(0, 1), (1, 0)]),
    ],
)
def test_a_shard_map_that_tells_its_shards_apart_gets_the_whole_batch(inside):
    loss = annotated(by_hand(theirs(data=2, model=2), inside))
    placed = pl.value_and_grad(loss, meshes(1, data=2, model=2), options=TWO)
    assert "joined_batch" in findings(placed.report(*mlp_arguments(1)))


@pytest.mark.parametrize("place", [pl.cpu(5), cpus(5, 6, 7), pl.Mesh(cpus(4, 5, 6, 7), b=2, a=2)])
def test_a_shard_maps_collectives_give_the_same_anywhere(place):
    @jax.shard_map(
        mesh=theirs(a=2, b=2, c=1), in_specs=P(("b", "a"), "c"), out_specs=P("a", ("b", "c"))
    )
    def mixed(x):
        x = jax.lax.all_gather(x * (1 + jax.lax.axis_index("b")), "a", axis=1, tiled=True)
        x = jax.lax.all_to_all(jax.lax.ppermute(x, "b", [(0, 1), (1, 0)]), "a", 1, 0, tiled=True)
        return jax.lax.psum_scatter(x, "b", tiled=True) + jax.lax.psum(x[0], ("a", "c"))

    x = mlp_arguments(1)[1]
    assert_close(pl.jit(mixed, ctx=place)(x), jax.jit(mixed)(x))


def test_experts_are_sharded_over_an_axis():
    def loss(params, x):
        gates = jax.nn.softmax(x @ params["router"])
        gates = jnp.where(gates >= jax.lax.top_k(gates, 2)[0][:, 1:], gates, 0)
        hidden = jnp.tanh(jnp.einsum("bd,edf->ebf", x, params["up"]))
        return jnp.square(jnp.einsum("ebf,efd,be->bd", hidden, params["down"], gates)).mean()

    draw = functools.partial(np.random.default_rng(0).standard_normal, dtype="f")
    params, x = (
        {"router": draw((6, 4)), "up": draw((4, 6, 8)), "down": draw((4, 8, 6))},
        draw((8, 6)),
    )
    options = pl.Options(shardings={"up": P("expert")})
    placed = pl.value_and_grad(
        loss, ctx=pl.Mesh(cpus(0, 1, 2, 3), data=2, expert=2), options=options
    )
    value, gradients = placed(params, x)
    assert_close((value, gradients), jax.jit(jax.value_and_grad(loss))(params, x))
    assert specs(gradients)["up"] == specs(gradients)["down"] == P("expert", None, None)


def test_linens_logical_axes():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            init = nn.with_logical_partitioning(nn.initializers.lecun_normal(), ("embed", "mlp"))
            x = nn.with_logical_constraint(nn.Dense(8, kernel_init=init)(x), ("batch", "mlp"))
            init = nn.with_partitioning(nn.initializers.lecun_normal(), (None, "data"))
            return jnp.square(nn.Dense(4, kernel_init=init)(x)).mean()

    x, placed = mlp_arguments(1)[1], pl.value_and_grad(Model().apply, ctx=UNLIKE["s0"])
    with nn.logical_axis_rules([("batch", "data"), ("mlp", "wide")]):
        (params,) = placed.initialize(lambda: (Model().init(jax.random.key(0), x),), x)
        result = placed(params, x)
    kernels = [each["kernel"].value for each in params["params"].values()]
    assert specs(kernels) == [P(None, "wide"), P(None, "data")]
    plain = jax.jit(Model().init)(jax.random.key(0), x)
    assert_close(
        *map(jax.tree.leaves, (result, jax.jit(jax.value_and_grad(Model().apply))(plain, x)))
    )


def test_nnxs_metadata():
    nnx = nnx_or_skip()

    def make():
        init = nnx.with_partitioning(nnx.initializers.lecun_normal(), ("wide", None))
        return (nnx.Linear(4, 8, kernel_init=init, rngs=nnx.Rngs(0)),)

    def step(model, x):
        gradients = nnx.grad(lambda model: jnp.square(model(x)).mean())(model)
        model.kernel[...] -= gradients["kernel"][...]

    x, placed = mlp_arguments(1)[1], pl.jit(step, ctx=UNLIKE["s0"])
    (model,) = placed.initialize(make, x)
    before = np.asarray(model.kernel[...])
    placed(model, x)
    assert model.kernel[...].sharding.spec == P("wide", None)
    assert_close(model.kernel[...], before - 2 * x.T @ (x @ before) / 64)


def test_a_short_spec_is_each_layers_and_spares_what_else_its_pattern_matches():
    def step(params, state, x):
        def loss(params):
            return jax.lax.scan(lambda x, up: (x @ up, None), x, params["up"])[0].sum()

        up = jax.grad(loss)(params)["up"]
        state = {"up": {"mean": state["up"]["mean"] + up, "count": state["up"]["count"] + 1}}
        return {"up": params["up"] - state["up"]["mean"] / state["up"]["count"]}, state

    up, options = (
        jax.ShapeDtypeStruct((2, 4, 4), "f"),
        pl.Options(shardings={"up": P("model", "fsdp")}),
    )
    arguments = {"up": up}, {"up": {"mean": up, "count": np.float32(0)}}, np.ones((8, 4), "f")
    for tags in ({"up": "s0"}, {"up": ["s0", "s1"]}):
        placed = pl.jit(step, meshes(2, fsdp=2, model=2), options=options, tags=tags)
        params, state, _ = placed.place(*arguments)
        for stack in (params["up"], state["up"]["mean"]):
            assert {*specs(getattr(stack, "shares", [stack]))} == {P(None, "model", "fsdp")}


def test_what_does_not_divide_is_named():
    placed = pl.value_and_grad(hidden_as(P(None, "wide")), meshes(1, data=2, wide=3))
    report = placed.report(*mlp_arguments(1, rows=7))
    assert "float32[7,16] with P(None, 'wide')" in message(report, "stays_whole")
    assert "7 rows, which the 2 shards" in message(report, "uneven_batch")
    even = pl.value_and_grad(hidden_as(P(None, "wide")), UNLIKE).report(*mlp_arguments(2))
    assert not {"stays_whole", "uneven_batch"} & set(findings(even))


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: hidden_as(P(None, None, "model")), r"at test_meshes.py:\d+ .* at most one entry"),
        (lambda: hidden_as(P("modle")), "axes are 'data', 'model'.*modle"),
        (
            lambda: hidden_as(jax.NamedSharding(theirs(modle=2), P("modle"))),
            r"test_meshes.py:\d+ gives '.*tanh.*Did you mean 'model'",
        ),
        (lambda: annotated(by_hand(theirs(data=2, model=4))), "4 shards along 'model'.* model=4"),
    ],
)
def test_wrong_annotations_are_named(make, problem):
    with pytest.raises(pl.PlacementError, match=problem):
        pl.jit(make(), meshes(1, data=2, model=2)).report(*mlp_arguments(1))
