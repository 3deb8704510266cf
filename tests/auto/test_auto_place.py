import itertools
import json
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import placement as pl
from placement import sym
from placement.cli.main import main
from placement.devices import as_place, members

GPUS = [pl.gpu(i) for i in range(4)]
QUICK = {"time_limit": 2.0}


def chain(widths, tags=None):
    x = sym.Variable("data")
    for layer, width in enumerate(widths):
        with pl.AttrScope(**({"ctx_group": tags[layer]} if tags and tags[layer] else {})):
            x = sym.tanh(
                sym.FullyConnected(x, num_hidden=width, name=f"fc{layer}"), name=f"a{layer}"
            )
    return sym.MakeLoss(sym.sum(x))


def seconds(report):
    return report.to_dict()["step_seconds"]


def peaks(report):
    return [device["peak_bytes"] for device in report.to_dict()["devices"].values()]


def used(best):
    return {d for place in best.group2ctx.values() for d in members(as_place(place, "A place"))}


def test_a_heavy_chain_is_spread_and_the_result_is_ordinary_tags():
    net, shapes = chain([4096] * 8), {"data": (8192, 4096)}
    best = pl.auto_place(net, shapes, devices=GPUS, topology="a100-nvlink", **QUICK)
    figures = best.report.to_dict()
    assert used(best) == set(GPUS)
    assert best.ctx == GPUS[0]
    assert best.lower_bound_seconds <= figures["step_seconds"]
    assert figures["step_seconds"] < figures["single_device_seconds"] / 2
    saved = sym.load_json(best.symbol.tojson())
    again = pl.cost_report(
        saved, shapes, group2ctx=best.group2ctx, options=best.options, topology="a100-nvlink"
    )
    assert again.to_dict() == figures
    assert not any("ctx_group" in attributes for attributes in net.attr_dict().values())


def test_it_beats_equal_layer_counts_and_repeats_from_its_seed(monkeypatch):
    net, shapes = chain([8192, 8192, 512, 512, 512, 512, 512, 512]), {"data": (4096, 8192)}
    best = pl.auto_place(net, shapes, devices=GPUS[:2], seed=3, **QUICK)
    monkeypatch.setattr(time, "monotonic", itertools.count(step=3600.0).__next__)  # A slow machine.
    again = pl.auto_place(net, shapes, devices=GPUS[:2], seed=3, **QUICK)
    assert best.symbol.tojson() == again.symbol.tojson()
    assert (best.group2ctx, best.options) == (again.group2ctx, again.options)
    halves = {"stage0": GPUS[0], "stage1": GPUS[1]}
    equal = pl.cost_report(
        net.cut("a3"), shapes, ctx=GPUS[0], group2ctx=halves, options=best.options
    )
    assert seconds(best.report) < seconds(equal)


def test_a_pipeline_is_cut_where_the_best_of_all_cuts_is():
    widths = [4096, 4096, 4096, 2048, 4096, 4096, 1024, 4096, 4096]
    net, shapes = chain(widths), {"data": (8192, 4096)}
    options = pl.Options(microbatches=3, schedule="gpipe")
    best = pl.auto_place(net, shapes, devices=GPUS[:3], options=options, **QUICK)
    groups = {f"stage{number}": GPUS[number] for number in range(3)}
    every = [
        seconds(pl.cost_report(net.cut(*cuts), shapes, group2ctx=groups, options=options))
        for cuts in itertools.combinations([f"a{layer}" for layer in range(len(widths) - 1)], 2)
    ]
    assert seconds(best.report) <= min(every) * 1.01


def test_inference_on_one_example_stays_on_one_device():
    best = pl.auto_place(
        chain([1024] * 8), {"data": (1, 1024)}, devices=GPUS, grad_req="null", **QUICK
    )
    assert len(used(best)) == 1
    assert best.report.to_dict()["totals"]["bytes"] == 0


def test_activations_count_towards_memory():
    net, limit = chain([64] * 16), 2 << 20
    options = pl.Options(memory_limit=limit)
    small, large = (
        pl.auto_place(net, {"data": (batch, 64)}, devices=GPUS, options=options, **QUICK)
        for batch in (8, 2048)
    )
    assert (small.options.recompute, small.options.microbatches) == (None, 1)
    assert max(peaks(pl.cost_report(net, {"data": (2048, 64)}))) > limit
    assert max(peaks(large.report)) <= limit


def test_optimiser_state_counts_towards_memory():
    net, shapes, adam = chain([512] * 8), {"data": (2, 512)}, optax.adam(1e-3)
    settings = {"options": pl.Options(memory_limit="28MiB"), **QUICK}
    assert max(peaks(pl.auto_place(net, shapes, devices=GPUS[:1], **settings).report)) <= 28 << 20
    with pytest.raises(pl.PlacementError, match="No placement that fits"):
        pl.auto_place(net, shapes, devices=GPUS[:1], optimizer=adam, **settings)
    best = pl.auto_place(net, shapes, devices=GPUS, optimizer=adam, **settings)
    assert max(peaks(best.report)) <= 28 << 20


def test_when_nothing_fits_it_says_which_device_is_short():
    options = pl.Options(memory_limit="1MiB")
    with pytest.raises(pl.PlacementError, match=r"No placement that fits.*gpu\(\d\)"):
        pl.auto_place(
            chain([1024] * 2), {"data": (2, 1024)}, devices=GPUS, options=options, **QUICK
        )


def test_groups_stay_together_and_pinned_ones_stay_put():
    net = chain([4096] * 4, tags=["ends", None, None, "ends"])
    best = pl.auto_place(
        net, {"data": (4096, 4096)}, devices=GPUS, group2ctx={"ends": GPUS[2]}, **QUICK
    )
    tags = {name: each["ctx_group"] for name, each in best.symbol.attr_dict().items()}
    assert tags["fc0"] == tags["fc3"] == tags["fc3_weight"] == "ends"
    assert best.group2ctx["ends"] == GPUS[2]


def test_a_pinned_last_layer_shares_its_device_with_as_much_as_balances():
    net = chain([4096] * 6, tags=[None] * 5 + ["head"])
    shapes, pins = {"data": (8192, 4096)}, {"head": GPUS[0]}
    best = pl.auto_place(
        net, shapes, devices=GPUS[:2], group2ctx=pins, topology="a100-nvlink", **QUICK
    )
    assert best.group2ctx[best.symbol.attr_dict()["fc5"]["ctx_group"]] == GPUS[0]
    halves, groups = chain([4096] * 6).cut("a2"), {"stage0": GPUS[1], "stage1": GPUS[0]}
    for count in (2, 4, 8):
        options = pl.Options(microbatches=count, schedule="zero_bubble")
        by_hand = pl.cost_report(
            halves, shapes, group2ctx=groups, options=options, topology="a100-nvlink"
        )
        assert seconds(best.report) <= seconds(by_hand)


def test_it_can_just_map_the_models_own_groups():
    net = chain([4096] * 4, tags="abcd")
    best = pl.auto_place(
        net,
        {"data": (8192, 4096)},
        devices=GPUS[:2],
        groups_only=True,
        topology="a100-nvlink",
        **QUICK,
    )
    assert best.symbol.tojson() == net.tojson()
    assert sorted(best.group2ctx) == list("abcd")
    assert used(best) == set(GPUS[:2])


def test_a_slow_device_is_left_out():
    best = pl.auto_place(
        chain([2048] * 4), {"data": (512, 2048)}, devices=[pl.cpu(0), pl.gpu(0)], **QUICK
    )
    assert set(best.group2ctx.values()) == {pl.gpu(0)}


def test_devices_beyond_what_the_model_can_use_change_nothing():
    net, shapes = chain([8] * 2), {"data": (4, 8)}
    few, many = (
        pl.auto_place(net, shapes, devices=[pl.gpu(i) for i in range(count)], time_limit=0.5)
        for count in (8, 3000)
    )
    assert (many.group2ctx, many.options) == (few.group2ctx, few.options)


def loss(params, x):
    h = params["embed"][x]
    for layer in params["layers"]:
        h = jnp.tanh(h @ layer["w"] + layer["b"])
    return jnp.mean((h @ params["embed"].T) ** 2)


def parameters(width, make):
    layers = [{"w": make((width, width)), "b": make((width,))} for _ in range(6)]
    return {"embed": make((16, width)), "layers": layers}


def test_a_function_with_a_tied_weight_is_pipelined():
    params = parameters(4096, lambda shape: jax.ShapeDtypeStruct(shape, "float32"))
    args = (params, jax.ShapeDtypeStruct((8192,), "int32"))
    best = pl.auto_place(
        pl.value_and_grad(loss), args=args, devices=GPUS[:3], topology="a100-nvlink", **QUICK
    )
    figures = best.report.to_dict()
    assert figures["step_seconds"] < 0.7 * figures["single_device_seconds"]
    by_hand = pl.value_and_grad(loss, best.group2ctx, best.ctx, best.options, tags=best.tags)
    assert by_hand.report(*args).on("a100-nvlink").to_dict() == figures


def test_a_function_that_must_be_split_to_fit_runs_and_agrees():
    random = np.random.default_rng(0)
    params = parameters(128, lambda shape: random.normal(0, 0.1, shape).astype("float32"))
    x = np.arange(4, dtype="int32")
    best = pl.auto_place(
        jax.value_and_grad(loss),
        args=(params, x),
        devices=[pl.cpu(0), pl.cpu(1)],
        options=pl.Options(memory_limit="700KiB"),
        **QUICK,
    )
    assert len(used(best)) == 2
    actual, expected = best.function(params, x), jax.jit(jax.value_and_grad(loss))(params, x)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"devices": []}, "expected a list"),
        ({"devices": [GPUS[0], GPUS[0]]}, "twice"),
        ({"group2ctx": {"frnt": GPUS[0]}}, "Did you mean 'front'"),
        ({"group2ctx": {"front": pl.gpu(7)}}, r"gpu\(7\); expected one of"),
        ({"time_limit": 0}, "time_limit is 0"),
        ({"max_microbatches": True}, "max_microbatches is True"),
        ({"seed": -1, "devices": GPUS[:1]}, "seed is -1"),
        ({"args": ()}, "args is for JAX functions"),
        ({"optimizer": "adamm"}, "Did you mean 'adam'"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(pl.PlacementError, match=message):
        pl.auto_place(chain([4], ["front"]), {"data": (2, 4)}, **{"devices": GPUS, **arguments})


def test_the_command_writes_a_symbol_that_reports_the_same(tmp_path, capsys):
    chain([4096] * 4).save(tmp_path / "net-symbol.json")
    shared = ["--shape", "data=4096,4096", "--format", "json", "--topology", "a100-nvlink"]
    placed = str(tmp_path / "placed-symbol.json")
    search = ["--devices", "gpu:0-1", "--memory", "16GiB", "--time-limit", "2", "-o", placed]
    assert main(["plan", str(tmp_path / "net"), *shared, *search]) == 0
    planned = json.loads(capsys.readouterr().out)
    maps = [
        f"--map={group}={device}" for group, device in planned["placement"]["group2ctx"].items()
    ]
    chosen = [f"--{name}={planned['options'][name]}" for name in ("microbatches", "schedule")]
    assert main(["report", placed, *shared, *maps, *chosen]) == 0
    reported = json.loads(capsys.readouterr().out)
    assert reported["totals"] == planned["totals"]
    assert planned["totals"]["bytes"] > 0
    assert reported["step_seconds"] == planned["step_seconds"]
    assert main(["plan", placed, *shared[:2], *search[:6]]) == 0
    assert "group2ctx={'stage0': " in capsys.readouterr().out


def test_the_slow_link_between_hosts_is_crossed_at_the_narrow_layer():
    devices = [pl.gpu(i, process=p) for i in range(2) for p in range(2)]
    net = chain([8192, 8192, 8192, 8192, 64, 8192, 8192, 8192, 8192])
    best = pl.auto_place(
        net, {"data": (16384, 8192)}, devices=devices, topology="a100-nvlink", **QUICK
    )
    figures = best.report.to_dict()
    assert {device.process for device in used(best)} == {0, 1}
    assert figures["totals"]["between_hosts_bytes"] < 4 * 16384 * 64 * 4
