"""The space that `auto_place` searches, held against enumeration and against `jax.jit`."""

import itertools
import json
import pickle
import random
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import placement as pl
from placement.auto.search import Search
from placement.cli.main import main
from placement.devices import as_place, members
from placement.models import decoder
from placement.models.config import Config
from placement.models.steps import abstract_step
from placement.models.training import training_step

Shape = jax.ShapeDtypeStruct
LLAMA = Config(8, 4096, 14336, 32, 8, 128, 32000, rotary=(1.0,) * 64)
TINY = Config(2, 32, 64, 4, 2, 8, 64, rotary=(1.0,) * 4)


def gpus(count):
    return [pl.gpu(number) for number in range(count)]


def loss(params, x):
    for w in params:
        x = jnp.tanh(x @ w)
    return x.astype("float32").mean()


def layers(widths, batch, dtype="bfloat16"):
    weights = [Shape(shape, dtype) for shape in itertools.pairwise(widths)]
    return weights, Shape((batch, widths[0]), dtype)


def planned(args, devices, topology="a100-pcie", **settings):
    settings = {"time_limit": 2, **settings}
    step = pl.value_and_grad(loss)
    return pl.auto_place(step, args=args, devices=devices, topology=topology, **settings)


def places(best):
    return [as_place(each, "A place") for each in dict.fromkeys(best.group2ctx.values())]


def peak(report):
    return max(device["peak_bytes"] for device in report.to_dict()["devices"].values())


def every_layout(count, devices):
    """Any cuts, with one mesh for all stages, and any micro-batches and plain schedule."""
    for sizes in itertools.product((1, 2, 4), repeat=3):
        axes = {k: n for k, n in zip(("data", "fsdp", "model"), sizes, strict=True) if n > 1}
        width = int(np.prod(sizes))
        for stages in range(1, min(count, len(devices) // width) + 1):
            own = [devices[stage * width :][:width] for stage in range(stages)]
            groups = {f"s{n}": pl.Mesh(d, **axes) if axes else d[0] for n, d in enumerate(own)}
            for cuts, parts in itertools.product(
                itertools.combinations(range(1, count), stages - 1), (1, 2, 4)
            ):
                tags = {f"params/{n}": f"s{sum(cut <= n for cut in cuts)}" for n in range(count)}
                for schedule in ("1f1b", "gpipe", "zero_bubble")[: 3 if cuts and parts > 1 else 1]:
                    options = pl.Options(microbatches=parts, schedule=schedule)
                    yield pl.value_and_grad(loss, groups, groups["s0"], options, tags=tags)


@pytest.mark.parametrize("seed", range(4))
def test_on_a_small_problem_it_finds_the_best_of_all_and_none_beats_the_bound(seed):
    draw = random.Random(seed)
    args = layers([draw.choice([512, 2048, 8192]) for _ in range(4)], draw.choice([64, 8192]))
    devices, topology = gpus(2 + seed % 3), draw.choice(["a100-pcie", "h100-nvlink"])
    best = planned(args, devices, topology, max_microbatches=4, time_limit=5)
    least = min(each.report(*args).on(topology).step_seconds for each in every_layout(3, devices))
    assert best.report.step_seconds <= least * (1 + 1e-9)
    assert least / 3 < best.lower_bound_seconds <= best.report.step_seconds


def test_a_model_that_fits_one_device_is_no_slower_than_on_replicas():
    args = layers([4096] * 5, 1 << 18)
    best = planned(args, gpus(8), "h100-nvlink", time_limit=1)
    replicas = pl.value_and_grad(loss, ctx=gpus(8)).report(*args).on("h100-nvlink")
    assert best.report.step_seconds <= replicas.step_seconds


def test_a_batch_that_no_mesh_divides_goes_to_replicas():
    best = planned(layers([64, 4096, 4096], 1_000_003), gpus(4), "h100-nvlink", max_microbatches=1)
    assert best.ctx == best.group2ctx["stage0"] == tuple(gpus(4))


def test_the_bound_counts_memory_traffic():
    x = Shape((1 << 14, 1 << 14), "float32")
    best = pl.auto_place(jnp.negative, args=(x,), devices=gpus(2), topology="h100-nvlink")
    bandwidth = pl.Topology.preset("h100-nvlink").devices["gpu"].memory_bandwidth
    assert 2 * 4 * x.size / bandwidth / 2 <= best.lower_bound_seconds <= best.report.step_seconds


@pytest.fixture(scope="module")
def llama():
    return abstract_step(LLAMA, 256, 512)


@pytest.fixture(scope="module")
def over_ethernet(llama):
    step, args = llama
    return pl.auto_place(step, args=args, devices=gpus(16), topology="a100-pcie", time_limit=4)


def test_a_stack_is_cut_where_hosts_are_far_apart(over_ethernet):
    shares = over_ethernet.tags["params/layers"]
    assert sum(shares.values()) == LLAMA.layers
    assert len(places(over_ethernet)) > 1
    for place in places(over_ethernet):
        assert len({device.device_id // 8 for device in members(place)}) == 1


def test_the_printed_code_is_the_same_placement(llama, over_ethernet):
    step, args = llama
    names = {}
    exec(str(over_ethernet).partition("# To use this one")[2].partition("\n")[2], names)
    pasted = pl.jit(step.__wrapped__, donate_argnums=(0, 1), **names["placed"])
    for function in (pasted, over_ethernet.function):
        again = function.report(*args).on("a100-pcie")
        assert again.step_seconds == over_ethernet.report.step_seconds
        assert peak(again) == peak(over_ethernet.report)


def test_the_code_for_one_stage_names_its_mesh_once():
    step, args = abstract_step(LLAMA.but(layers=2), 8, 4096)
    settings = {"options": pl.Options(memory_limit="16GiB"), "max_microbatches": 1, "time_limit": 1}
    best = pl.auto_place(step, args=args, devices=gpus(4), topology="h100-nvlink", **settings)
    assert best.code.count("Mesh(") == 1
    assert "memory_limit='16GiB'" in best.code
    exec(best.code, names := {})
    pasted = pl.jit(step.__wrapped__, donate_argnums=(0, 1), **names["placed"])
    assert pasted.report(*args).on("h100-nvlink").step_seconds == best.report.step_seconds


def test_the_runners_up_have_their_figures_and_reasons(over_ethernet):
    choice, *others = over_ethernet.alternatives
    figures = over_ethernet.report.to_dict()
    assert choice[1:] == (
        *(figures["step_seconds"], pytest.approx(figures["mfu"]), peak(over_ethernet.report)),
        *(True, "the choice"),
    )
    assert len({each.layout for each in others}) == len(others) >= 3
    assert all(each.step_seconds >= choice.step_seconds for each in others if each.is_planned)
    assert "the choice" in str(over_ethernet)


def test_a_layout_that_is_too_large_is_listed_with_its_peak(llama):
    step, args = llama
    limit = pl.Options(memory_limit="12GiB")
    settings = {"topology": "h100-nvlink", "options": limit, "time_limit": 2}
    best = pl.auto_place(step, args=args, devices=gpus(8), **settings)
    assert peak(best.report) <= 12 << 30
    too_large = [each for each in best.alternatives if each.verdict.startswith("does not fit:")]
    assert too_large
    assert all(each.peak_bytes > 12 << 30 and each.step_seconds is None for each in too_large)


@pytest.mark.parametrize(
    "given",
    [
        {"schedule": "1f1b"},
        {"schedule": "gpipe", "microbatches": 3},
        {"microbatches": 1},
        {"recompute": "sqrt"},
        {"shardings": {"params/0": jax.P(None, "model")}},
    ],
    ids=str,
)
def test_what_is_given_is_kept_even_if_it_is_the_default(given):
    args, options = layers([8192] * 5, 4096), pl.Options(**given)
    best = planned(args, gpus(2), options=pickle.loads(pickle.dumps(options)), time_limit=1)
    assert all(getattr(best.options, name) == getattr(options, name) for name in given)


def test_the_optimiser_is_sharded_unless_that_is_ruled_out():
    def step(params, state, x):
        updates, state = optax.adam(0.1).update(jax.grad(loss)(params, x), state)
        return optax.apply_updates(params, updates), state

    params, x = layers([4096] * 2, 4096, "float32")
    args, mesh = (params, jax.eval_shape(optax.adam(0.1).init, params), x), pl.Mesh(gpus(4), data=4)
    tagged = pl.jit(step, {"all": mesh}, tags={"params": "all"})

    def chosen(**given):
        settings = {"group2ctx": {"all": mesh}, "options": pl.Options(**given), "time_limit": 1}
        best = pl.auto_place(tagged, args=args, devices=gpus(4), topology="h100-nvlink", **settings)
        return best.options.shard_optimizer

    assert (chosen(), chosen(shard_optimizer=False)) == (True, False)


def test_what_is_not_given_is_chosen():
    options = pickle.loads(pickle.dumps(pl.Options(memory_limit="40GiB")))
    best = planned(layers([8192] * 5, 4096), gpus(2), options=options, time_limit=1)
    assert best.options.schedule != "1f1b"
    assert best.options.microbatches > 1


def test_a_group_can_be_pinned_to_a_mesh():
    def tagged(params, x):
        with pl.AttrScope(ctx_group="front"):
            x = jnp.tanh(x @ params[0])
        return loss(params[1:], x)

    mesh, args = pl.Mesh(gpus(4)[2:], model=2), layers([4096] * 6, 8192)
    best = pl.auto_place(
        pl.value_and_grad(tagged),
        args=args,
        devices=gpus(4),
        group2ctx={"front": mesh},
        time_limit=1,
    )
    assert best.group2ctx["front"] == mesh
    assert {device for place in places(best) for device in members(place)} == set(gpus(4))


def test_unlike_devices_share_no_mesh_and_the_faster_take_more(tmp_path):
    pl.Topology.preset("a100-nvlink").save(path := tmp_path / "mixed.toml")
    slow = "flops = { float32 = 8e13, bfloat16 = 1.6e14 }\n"
    path.write_text(path.read_text() + "".join(f'[devices."gpu({n})"]\n{slow}' for n in (0, 1)))
    best = planned(layers([4096] * 13, 1 << 16), gpus(4), path)
    assert all(len({device.device_id // 2 for device in members(p)}) == 1 for p in places(best))
    flops = [each["flops"] for each in best.report.to_dict()["devices"].values()]
    assert len(flops) == 4
    assert max(flops[:2]) < min(flops[2:])


def test_an_annotated_model_gets_meshes_with_its_axes():
    def annotated(params, x):
        return loss(params, jax.lax.with_sharding_constraint(x, jax.P("data", "wide")))

    args = layers([1024] * 3, 1 << 14)
    mesh = pl.Mesh(gpus(2), data=2, wide=1)
    best = pl.auto_place(
        pl.value_and_grad(annotated, ctx=mesh), args=args, devices=gpus(4), time_limit=1
    )
    assert all({"data", "wide"} <= set(place.shape) for place in places(best))
    assert best.function.report(*args).step_seconds == best.report.step_seconds


def test_when_nothing_fits_it_names_the_fewest_devices_that_would():
    args, limit = layers([1024] * 13, 8, "float32"), pl.Options(memory_limit="20MiB")
    with pytest.raises(pl.PlacementError, match=r"No placement that fits") as refused:
        planned(args, gpus(2), options=limit)
    count = int(re.search(r"(\d+) such devices would be enough", str(refused.value))[1])
    assert peak(planned(args, gpus(count), options=limit).report) <= 20 << 20
    with pytest.raises(pl.PlacementError, match=f"{count} such devices"):
        planned(args, gpus(count - 1), options=limit)


def test_when_no_number_of_devices_would_do_it_says_so():
    with pytest.raises(pl.PlacementError, match="More such devices would not help"):
        planned(layers([1021, 1019], 1), gpus(2), options=pl.Options(memory_limit="1MiB"))


def test_it_offloads_only_where_that_is_allowed_and_needed():
    args = layers([2048] * 17, 8)

    def best(limit, **more):
        return planned(args, gpus(1), options=pl.Options(memory_limit=limit, **more))

    with pytest.raises(pl.PlacementError, match="No placement that fits"):
        best("64MiB")
    short, roomy = (best(limit, offload="parameters") for limit in ("64MiB", "1GiB"))
    assert peak(short.report) <= 64 << 20
    assert short.report.to_dict()["totals"]["host_gpu_bytes"] > 0
    assert roomy.report.to_dict()["totals"]["host_gpu_bytes"] == 0


def test_quantised_weights_keep_the_limit_once_compiled():
    def forward(layers, x):
        for layer in layers:
            x = jnp.tanh(x @ (layer["codes"].astype("float32") * layer["scale"]))
        return x

    draw = np.random.default_rng(0)
    codes = draw.integers(-100, 100, (12, 256, 256), "int8")
    args = [{"codes": c, "scale": np.full(256, 1e-3, "f")} for c in codes], np.ones((4, 256), "f")
    options = pl.Options(memory_limit="1.25MiB")
    best = pl.auto_place(forward, args=args, devices=[pl.cpu(0)], options=options, time_limit=1)
    np.testing.assert_allclose(best.function(*args), jax.jit(forward)(*args), atol=1e-5)
    assert peak(best.report.compiled()) <= 1.25 * 2**20


def test_the_work_follows_the_time_limit_and_progress_is_told(llama, monkeypatch):
    searches, told, run = [], [], Search.run

    def spied(search):
        search.progress = lambda *state: told.append(state)
        searches.append(search)
        run(search)

    monkeypatch.setattr(Search, "run", spied)
    step, args = llama
    for limit in (1.5, 3):
        told.clear()
        best = pl.auto_place(
            step, args=args, devices=gpus(64), topology="h100-nvlink", time_limit=limit
        )
        assert searches[-1].effort.spent <= 1.1
        assert [done for done, _ in told] == sorted(done for done, _ in told)
        assert told[-1][1] == best.report.step_seconds
    assert len(searches[0].trials) < len(searches[1].trials)


def cpus_as_gpus(tmp_path, link):
    """Eight CPU devices, said to be slow and to have cores of their own, so that spreading pays."""
    path = tmp_path / "slow.toml"
    path.write_text(
        "format = 1\n[devices.cpu]\nflops = { float32 = 1e7 }\nmemory_bandwidth = 1e10\n"
        f'[[links]]\nbetween = ["cpu", "cpu"]\nbandwidth = {link}\n'
    )
    return path


@pytest.mark.parametrize(("link", "batch", "stages"), [(1e10, 16, 1), (1e5, 16, 2), (1e9, 2, 1)])
def test_a_planned_layout_runs_on_eight_devices_and_equals_jit(tmp_path, link, batch, stages):
    optimizer = optax.sgd(0.1, momentum=0.9)
    step, params = training_step(TINY, optimizer), decoder.init(TINY, jax.random.key(0))
    tokens = np.random.default_rng(0).integers(0, TINY.words, (2, batch, 8), "int32")
    args = (params, optimizer.init(params), *tokens)
    devices, topology = [pl.cpu(i) for i in range(8)], cpus_as_gpus(tmp_path, link)
    best = pl.auto_place(step, args=args, devices=devices, topology=topology, time_limit=2)
    assert len(places(best)) >= stages
    assert sum(len(members(place)) for place in places(best)) >= 4
    ours, theirs = best.function(*args), jax.jit(step)(*args)
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-6)


def test_a_function_with_parts_of_its_own_is_planned_and_runs(tmp_path):
    def centred(params, x):
        return loss(params, pl.per_part(lambda rows: 2 * rows)(x))

    draw = np.random.default_rng(0)
    args = [draw.normal(size=(16, 16)).astype("f")] * 2, draw.normal(size=(8, 16)).astype("f")
    devices, topology = [pl.cpu(0), pl.cpu(1)], cpus_as_gpus(tmp_path, 1e6)
    step = jax.value_and_grad(centred)
    best = pl.auto_place(step, args=args, devices=devices, topology=topology, time_limit=1)
    expected = jax.value_and_grad(loss)(args[0], 2 * args[1])
    for a, b in zip(*map(jax.tree.leaves, (best.function(*args), expected)), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-6)


def test_the_command_plans_a_configuration_as_report_then_reports_it(tmp_path, capsys):
    keys = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8}
    keys |= {"model_type": "llama", "num_hidden_layers": 4, "vocab_size": 8192}
    (tmp_path / "config.json").write_text(json.dumps(keys))
    shared = [
        str(tmp_path),
        "--batch=32",
        "--length=2048",
        "--topology=h100-nvlink",
        "--format=json",
    ]
    assert main(["plan", *shared, "--devices=gpu:0-7", "--time-limit=1", "--microbatches=1"]) == 0
    chosen = json.loads(capsys.readouterr().out)
    (place,) = chosen["placement"]["group2ctx"].values()
    more = ["--shard-optimizer"] * bool(chosen["options"]["shard_optimizer"])
    more += [f"--recompute={policy}" for policy in [chosen["options"]["recompute"]] if policy]
    assert main(["report", *shared, f"--ctx={place}", *more]) == 0
    assert json.loads(capsys.readouterr().out)["step_seconds"] == chosen["step_seconds"]
    assert chosen["placement"]["alternatives"][0]["verdict"] == "the choice"
