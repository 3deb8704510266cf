"""Groups on meshes: the answer, each device's share, the copies and the collectives."""

import pickle
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P

import placement as pl
from placement.models import decoder
from placement.models.config import Config
from placement.models.training import training_step
from tests.compiler.batch.helpers import assert_close, cpus, findings, group, message
from tests.transfers import assert_reported, logged_transfers

TINY = Config(4, 16, 32, 4, 2, 4, 24, rotary=(1.0, 0.1), dropout=0.25)
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-2, eps=1e-3))
TOKENS = np.random.default_rng(0).integers(0, 24, (8, 7), np.int32)


def meshes(count, kind=pl.cpu, **axes):
    """A `group2ctx` with a mesh of these axes for each of `count` stages."""
    size = int(np.prod(list(axes.values())))
    devices = [[kind(stage * size + i) for i in range(size)] for stage in range(count)]
    return {f"s{stage}": pl.Mesh(own, **axes) for stage, own in enumerate(devices)}


def placed_step(config, group2ctx, **options):
    tags, step = decoder.tags(list(group2ctx)), training_step(config, OPTIMIZER)
    return pl.jit(step, group2ctx, options=pl.Options(**options), tags=tags, donate_argnums=(0, 1))


def report_of(config, group2ctx, rows, length, **options):
    params, tokens = decoder.shapes(config), jax.ShapeDtypeStruct((rows, length), "int32")
    state = jax.eval_shape(OPTIMIZER.init, params)
    return placed_step(config, group2ctx, **options).report(params, state, tokens, tokens)


def start():
    params = decoder.init(TINY, jax.random.key(0))
    return params, OPTIMIZER.init(params)


def trained(step, params, state):
    losses = []
    for number in range(20):
        params, state, loss = step(
            params, state, TOKENS[:, :-1], TOKENS[:, 1:], jax.random.key(number)
        )
        losses.append(float(loss))
    return params, state, losses


@pytest.fixture(scope="module")
def expected():
    params, _, losses = trained(jax.jit(training_step(TINY, OPTIMIZER)), *jax.jit(start)())
    return jax.tree.map(np.asarray, params), losses


def bytes_by_device(tree):
    held = Counter()
    for leaf in jax.tree.leaves(tree):
        for share in getattr(leaf, "shares", [leaf]):
            held.update(
                {str(pl.Context(s.device)): s.data.nbytes for s in share.addressable_shards}
            )
    return held


@pytest.mark.parametrize(
    ("group2ctx", "options"),
    [
        (meshes(2, data=2, model=2), {"microbatches": 2, "shard_optimizer": True}),
        (meshes(2, fsdp=2, model=2), {"microbatches": 2, "schedule": "zero_bubble"}),
        (meshes(1, fsdp=8), {}),
    ],
)
def test_the_decoder_trains_as_under_one_jit(group2ctx, options, expected):
    step, batch = placed_step(TINY, group2ctx, **options), (TOKENS[:, :-1], TOKENS[:, 1:])
    params, state, losses = trained(step, *step.initialize(start, *batch, jax.random.key(0)))
    np.testing.assert_allclose(losses, expected[1], rtol=1e-4)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-4), params, expected[0])

    arguments = step.place(params, state, *batch, jax.random.key(0))
    report = step.report(*arguments).to_dict()
    held = bytes_by_device(params)
    assert held == {name: each["parameter_bytes"] for name, each in report["devices"].items()}
    assert max(held.values()) < 0.4 * sum(leaf.nbytes for leaf in jax.tree.leaves(params))
    with logged_transfers() as logged:
        step(*arguments)
    assert_reported(report, logged)
    assert report["basis"] == "compiled"


def mlp(params, x):
    for stage, (up, down) in enumerate(params):
        with group(f"s{stage}"):
            x = x + jnp.tanh(x @ up) @ down
    return jnp.square(x).mean()


def mlp_arguments(stages, rows=8):
    generator = np.random.default_rng(0)
    params = [
        (generator.normal(size=(4, 16)), generator.normal(size=(16, 4))) for _ in range(stages)
    ]
    return jax.tree.map(lambda a: a.astype("f") / 2, (params, generator.normal(size=(rows, 4))))


@pytest.mark.parametrize(
    ("places", "rows", "count"),
    [
        ([pl.Mesh(cpus(0, 1, 2, 3), data=2, model=2), pl.Mesh(cpus(4, 5), fsdp=2)], 8, 2),
        ([pl.cpu(0), pl.Mesh(cpus(1, 2, 3, 4), fsdp=2, model=2), cpus(5, 6)], 8, 1),
        ([cpus(0, 1), pl.Mesh(cpus(1, 2), data=2), pl.Mesh(cpus(2, 1), model=2)], 12, 3),
        ([pl.Mesh(cpus(0, 1, 2), data=3), pl.Mesh(cpus(3, 4), data=2)], 7, 2),
    ],
)
def test_meshes_devices_and_replicas_mix(places, rows, count):
    group2ctx = {f"s{stage}": place for stage, place in enumerate(places)}
    placed = pl.value_and_grad(mlp, group2ctx, options=pl.Options(microbatches=count))
    arguments = mlp_arguments(len(places), rows)
    given = placed.place(*arguments)
    with logged_transfers() as logged:
        value, gradients = placed(*given)
    assert_close((value, gradients), jax.jit(jax.value_and_grad(mlp))(*arguments))
    assert_reported(placed.report(*given).to_dict(), logged, first=True)
    assert jax.tree.all(jax.tree.map(lambda g, w: g.sharding == w.sharding, gradients, given[0]))


def collective_kinds(report):
    return {row["kind"] for row in report.to_dict()["collectives"]}


def specs(arrays):
    return jax.tree.map(lambda array: array.sharding.spec, arrays)


def test_an_mlp_is_split_by_columns_and_then_by_rows():
    (params, x) = pl.value_and_grad(mlp, meshes(1, fsdp=2, model=2)).place(*mlp_arguments(1))
    assert specs((params, x)) == ([(P("fsdp", "model"), P("model", "fsdp"))], P("fsdp", None))


def test_an_annotation_wins_and_its_neighbours_follow():
    options = pl.Options(shardings={"params/0/0": P(None, "expert")})
    placed, arguments = (
        pl.value_and_grad(mlp, meshes(1, expert=4), options=options),
        mlp_arguments(1),
    )
    assert specs(placed.place(*arguments)[0]) == [(P(None, "expert"), P("expert", None))]
    assert_close(placed(*arguments), jax.jit(jax.value_and_grad(mlp))(*arguments))


def moved(report, axis, **wanted):
    rows = report.to_dict()["collectives"]
    return sum(r["bytes"] for r in rows if axis in r["axes"] and wanted.items() <= r.items())


WIDE = Config(2, 512, 2048, 8, 4, 64, 1024, rotary=(1.0,) * 32)


@pytest.mark.parametrize(
    ("kind", "attention"), [(pl.gpu, "xla"), (pl.gpu, "cudnn"), (pl.cpu, "xla")]
)
def test_a_layer_moves_no_more_than_megatrons(kind, attention):
    config = WIDE.but(attention=attention, dtype="bfloat16")
    one, two = (report_of(config.but(layers=n), meshes(1, kind, model=4), 2, 256) for n in (2, 3))
    # Four all-reduces of the activations, and with a split sequence, those of the norms' scales.
    megatron = 4 * 2 * 3 * (2 * 256 * 512 * 2)
    assert 0 <= moved(two, "model") - moved(one, "model") - megatron <= 2 * 2 * 3 * (512 * 4)
    assert (moved(two, "model", kind="reduce_scatter") > 0) == (kind is pl.gpu)
    assert not {"stays_whole", "forced_reshard"} & set(findings(two))


@pytest.mark.parametrize("rows", [2, 4096])
def test_a_table_of_positions_does_not_draw_the_model_axis_to_the_sequence(rows):
    config = WIDE.but(positions=64, rotary=(), attention="cudnn", dtype="bfloat16")
    report = report_of(config, meshes(1, pl.gpu, model=4), rows, 64).to_dict()
    whole = sum(leaf.size * 4 for leaf in jax.tree.leaves(decoder.shapes(config)))
    assert report["devices"]["gpu(0)"]["peak_bytes_by_kind"]["parameters"] < 0.3 * whole


def test_a_convolutions_window_does_not_draw_the_model_axis():
    def loss(params, images):
        patches = jax.lax.conv(images, params["patches"], (8, 8), "VALID")
        tokens = patches.reshape(8, 64, 16).swapaxes(1, 2)
        return (tokens + jnp.tanh(tokens @ params["up"]) @ params["down"]).mean()

    shapes = {"patches": (64, 3, 8, 8), "up": (64, 256), "down": (256, 64)}
    params = {name: jax.ShapeDtypeStruct(shape, "float32") for name, shape in shapes.items()}
    args = params, jax.ShapeDtypeStruct((8, 3, 32, 32), "float32")
    placed, _ = pl.value_and_grad(loss, ctx=pl.Mesh(cpus(0, 1), model=2)).place(*args)
    assert placed["patches"].sharding.shard_shape(shapes["patches"])[2:] == (8, 8)
    assert placed["up"].sharding.shard_shape(shapes["up"]) == (64, 128)


def test_fsdp_gathers_a_statistic_and_leaves_the_batch_where_it_is():
    def loss(scale, x):
        hidden = jnp.tanh(x * scale)
        return jnp.tanh((hidden - hidden.mean(0)) * (scale / hidden.std(0))).mean()

    x, placed = np.ones((1024, 16), "f"), pl.value_and_grad(loss, ctx=pl.Mesh(cpus(0, 1), fsdp=2))
    report = placed.report(x[0], x)
    assert collective_kinds(report) == {"all_gather", "all_reduce"}
    assert report.to_dict()["totals"]["collective_bytes"] < x.nbytes / 32


def test_a_depthwise_kernels_gradient_is_made_where_its_channels_are():
    def loss(params, images):
        def one(image):
            wide = jax.lax.conv(image[None], params["up"], (1, 1), "SAME")
            wide = jax.lax.conv_general_dilated(
                wide, params["each"], (1, 1), "SAME", feature_group_count=8
            )
            return jax.lax.conv(jnp.tanh(wide), params["down"], (1, 1), "SAME")[0] + image

        return jnp.square(jax.vmap(one)(images)).mean()

    draw = np.random.default_rng(0)
    shapes = {"up": (8, 2, 1, 1), "each": (8, 1, 3, 3), "down": (2, 8, 1, 1)}
    params = {name: draw.normal(size=shape).astype("f") for name, shape in shapes.items()}
    images = draw.normal(size=(4, 2, 5, 5)).astype("f")
    placed = pl.value_and_grad(loss, ctx=pl.Mesh(cpus(0, 1), model=2))
    assert collective_kinds(placed.report(params, images)) == {"all_reduce"}
    assert_close(placed(params, images), jax.jit(jax.value_and_grad(loss))(params, images))


@pytest.mark.parametrize(
    ("channels", "groups", "rows", "axes", "count"),
    [
        (4, 4, 2, {"fsdp": 2, "model": 2}, 1),
        (4, 2, 4, {"data": 2, "other": 2}, 1),
        (3, 3, 2, {"data": 2, "other": 2}, 1),
        (4, 4, 8, {"data": 2, "fsdp": 2, "other": 2}, 2),
        (3, 3, 8, {"data": 2, "other": 2}, 2),
    ],
)
def test_a_grouped_kernels_gradient_is_right_when_an_axis_of_the_mesh_is_idle(
    channels, groups, rows, axes, count
):
    def loss(kernel, images):
        made = jax.lax.conv_general_dilated(
            images, kernel, (1,), "SAME", feature_group_count=groups
        )
        return jnp.tanh(made).mean()

    draw = np.random.default_rng(0)
    kernel = draw.normal(size=(channels, channels // groups, 3)).astype("f")
    images = draw.normal(size=(rows, channels, 5)).astype("f")
    options = pl.Options(microbatches=count, shardings={"kernel": P(None, None, None)})
    placed = pl.value_and_grad(loss, ctx=meshes(1, **axes)["s0"], options=options)
    assert_close(placed(kernel, images), jax.jit(jax.value_and_grad(loss))(kernel, images))


def test_narrow_layers_that_read_one_activation_keep_their_shards_in_the_backward_pass():
    def loss(params, x):
        x = x * params["scale"]
        return jnp.square(x + ((x @ params["k"]) * (x @ params["v"])) @ params["out"]).mean()

    shapes = {"scale": (64,), "k": (64, 16), "v": (64, 16), "out": (16, 64)}
    params = {name: np.ones(shape, "f") for name, shape in shapes.items()}
    options = pl.Options(shardings={"k": P(None, "model")})
    placed = pl.value_and_grad(loss, ctx=pl.Mesh(cpus(0, 1), model=2), options=options)
    assert collective_kinds(placed.report(params, np.ones((256, 64), "f"))) == {"all_reduce"}


def test_factored_optimizer_state_follows_its_weights_shards():
    optimizer = optax.adafactor(0.1, min_dim_size_to_factor=2)

    def step(state, params, x):
        gradients = jax.grad(lambda params: jnp.tanh(x @ params["w"]).mean())(params)
        updates, state = optimizer.update(gradients, state, params)
        return state, optax.apply_updates(params, updates)

    params = {"w": np.ones((8, 16), "f")}
    args = jax.eval_shape(optimizer.init, params), params, np.ones((4, 8), "f")
    placed = pl.jit(step, ctx=pl.Mesh(cpus(0, 1), fsdp=2))
    state, params, _ = specs(placed.place(*args))
    assert params["w"] == P(None, "fsdp")
    assert (state[0].v_row["w"], state[0].v_col["w"]) == (P(None), P("fsdp"))
    assert "stays_whole" not in findings(placed.report(*args))


def test_gradients_are_reduced_over_data_once_a_step():
    few, many = (report_of(WIDE, meshes(2, pl.gpu, data=4), 32, 16, microbatches=m) for m in (2, 8))
    size = sum(leaf.size * 4 for leaf in jax.tree.leaves(decoder.shapes(WIDE)))
    for report in (few, many):
        assert moved(report, "data", kind="all_reduce", phase="backward") == 2 * 3 * size


def test_a_sharded_optimizer_has_a_share_of_the_state_on_each_device():
    def state(**options):
        report = report_of(WIDE, meshes(1, pl.gpu, data=4), 4, 16, **options).to_dict()
        return report["devices"]["gpu(3)"]["peak_bytes_by_kind"]["optimizer_state"]

    assert state(shard_optimizer=True) - 4 == (state() - 4) // 4  # Adam's count is not an array.


def test_no_shard_crosses_twice_between_meshes():
    report = pl.jit(mlp, meshes(2, pl.gpu, data=2, model=2)).report(*mlp_arguments(2)).to_dict()
    routes = [(row["src"], row["dst"], row["bytes"]) for row in report["transfers"]]
    assert sorted(routes) == [(f"gpu({i})", f"gpu({4 + i})", 8 * 4 * 4 // 4) for i in range(4)]


def test_what_does_not_divide_stays_whole_and_is_named():
    report = report_of(WIDE, meshes(1, pl.gpu, model=8), 2, 16)
    assert "params/layers/attention/key" in message(report, "stays_whole")


def test_a_model_axis_that_crosses_hosts_and_a_forced_gather_are_findings():
    apart = pl.Mesh([pl.gpu(0), pl.gpu(0, process=1)], model=2)
    assert "model_axis_crosses_hosts" in findings(
        pl.jit(mlp, {"s0": apart}).report(*mlp_arguments(1))
    )

    def ranked(params, x):
        return jnp.sort(x @ params["up"]) @ params["down"]

    (((up, down),), x), mesh = mlp_arguments(1), meshes(1, pl.gpu, model=2)["s0"]
    options = pl.Options(shardings={"up": P(None, "model")})
    report = pl.jit(ranked, ctx=mesh, options=options).report({"up": up, "down": down}, x)
    assert "over 'model'" in message(report, "forced_reshard")


def test_the_text_the_page_and_the_trace_show_meshes():
    gpus = [pl.gpu(number) for number in range(8)]
    places = [pl.Mesh(gpus[:4], fsdp=2, model=2), gpus[3:5], pl.Mesh(gpus[2:], model=2, data=3)]
    group2ctx = {f"s{stage}": place for stage, place in enumerate(places)}
    report = pl.value_and_grad(mlp, group2ctx).report(*mlp_arguments(3, 12))
    figures = report.to_dict()
    assert figures["basis"] == "estimated"
    assert figures["totals"]["bytes"] == sum(
        row["bytes"] for row in (*figures["transfers"], *figures["collectives"])
    )
    assert "Collectives, estimated" in str(report)
    assert "Collectives in meshes, estimated" in report.to_html()
    assert str(places[0]) in str(report.to_trace())


def test_mfu_is_the_models_flops_over_the_peak_and_leaves_out_recomputation():
    def product(w, x):
        return (x @ w).sum()

    square = jax.ShapeDtypeStruct((4096, 4096), "bfloat16")
    mesh = meshes(1, pl.gpu, data=2)["s0"]
    reports = [
        pl.value_and_grad(wrap(lambda w, x: product(w, jnp.sin(x @ w))), ctx=mesh).report(
            square, square
        )
        for wrap in (lambda function: function, jax.checkpoint)
    ]
    for report in reports:
        flops = report.on("a100-nvlink").to_dict()["mfu"] * report.on("a100-nvlink").step_seconds
        assert flops * 2 * 312e12 == pytest.approx(5 * 2 * 4096**3, rel=0.01)


def test_the_compiled_collectives_are_those_of_the_hlo_with_loops_counted():
    def loop(params, x):
        return jax.lax.scan(lambda x, _: (jnp.tanh(x @ params[0]) @ params[1], None), x, length=5)[
            0
        ]

    placed, ((params,), x) = pl.jit(loop, ctx=meshes(1, data=2, model=4)["s0"]), mlp_arguments(1)
    estimated = placed.report(params, x).to_dict()["collectives"]
    placed(params, x)
    (row,) = placed.report(params, x).to_dict()["collectives"]
    # Eight devices each receive 2 * 3/4 of their 4 x 4 numbers, in each of five turns.
    assert (row["kind"], row["axes"], row["count"], row["bytes"]) == (
        "all_reduce",
        ["model"],
        5,
        3840,
    )
    assert [row] == estimated


def test_a_mesh_is_a_value_and_jaxs_own_will_do():
    mesh = pl.Mesh(cpus(0, 1, 2, 3), data=2, model=2)
    assert pickle.loads(pickle.dumps(mesh)) == mesh != pl.Mesh(cpus(0, 1, 2, 3), model=2, data=2)
    theirs = jax.sharding.Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("data", "model"))
    reports = [pl.jit(mlp, {"s0": m}).report(*mlp_arguments(1)).to_dict() for m in (mesh, theirs)]
    assert reports[0] == reports[1]


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: pl.Mesh(cpus(0, 1, 2), data=2), "3 devices has data=2.* multiply to 3"),
        (lambda: pl.Mesh(cpus(0, 0), data=2), r"names cpu\(0\) twice"),
        (lambda: pl.Mesh([pl.cpu(0), pl.gpu(0)], data=2), "expected one type"),
        (lambda: pl.Mesh(cpus(0, 1), data=2.0), "'data' is 2.0; expected a whole number"),
        (lambda: pl.Options(shardings={"up": "model"}), "maps 'up' to 'model'; expected"),
        (lambda: {"shardings": {"0/0": P("modle")}}, "'params/0/0'.*Did you mean 'model'"),
        (
            lambda: {"shardings": {"0/0": P(None, None, "model")}},
            r"'params/0/0'.*shape is \(4, 16\)",
        ),
        (lambda: {"shardings": {"up": P("model")}}, "'up' in shardings matches no"),
        (lambda: {"shard_optimizer": True}, "no group is on such a mesh"),
    ],
)
def test_wrong_input_is_named(make, problem):
    with pytest.raises(pl.PlacementError, match=problem):
        pl.jit(mlp, meshes(1, model=2), options=pl.Options(**make())).report(*mlp_arguments(1))


@pytest.mark.parametrize("axes", [{"data": 4}, {"fsdp": 2, "model": 2}], ids=str)
def test_micro_batches_are_dealt_and_joined_without_gathering_the_batch(axes):
    def forward(w, x):
        return jnp.tanh(x @ w)

    w, x = np.eye(16, dtype="f"), np.arange(32 * 16, dtype="f").reshape(32, 16) / 512
    mesh = pl.Mesh([pl.cpu(number) for number in range(4)], **axes)
    placed = pl.jit(forward, ctx=mesh, options=pl.Options(microbatches=2), roles={"w": "frozen"})
    estimated = placed.report(w, x).to_dict()
    np.testing.assert_allclose(placed(w, x), forward(w, x), atol=1e-6)
    for report in estimated, placed.report(w, x).to_dict():
        kinds = {each["kind"] for each in report["collectives"] if each["tensor"] != "w"}
        assert kinds - {"all_reduce"} == {"all_to_all"}
        assert "forced_reshard" not in {each["kind"] for each in report["findings"]}


def test_arrays_are_initialised_on_a_mesh_that_lacks_the_axes_of_a_later_one():
    meshes = {
        "a": pl.Mesh([pl.cpu(0), pl.cpu(1)], data=2),
        "b": pl.Mesh([pl.cpu(2), pl.cpu(3)], model=2),
    }
    with pl.AttrScope(ctx_group="a"):
        bias = pl.sym.var("fc_bias")
    with pl.AttrScope(ctx_group="b"):
        net = pl.sym.FullyConnected(pl.sym.var("data"), bias=bias, num_hidden=64, name="fc")
    settings = {"group2ctxs": meshes, "fixed_param_names": ["fc_weight"]}
    settings["options"] = pl.Options(shardings={"fc_weight": jax.P("model", None)})
    module = pl.mod.Module(pl.sym.MakeLoss(net), label_names=None, **settings)
    module.bind([("data", (4, 8))])
    module.init_params(pl.init.One())
    module.init_optimizer(optimizer_params={"learning_rate": 1, "momentum": 0.5})
    module.forward_backward(pl.io.DataBatch([np.ones((4, 8), "f")]))
    module.update()
    assert (module.get_params()[0]["fc_bias"].asnumpy() == -1).all()
