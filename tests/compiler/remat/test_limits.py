"""Memory limits are met or refused, and the report's peak is what JAX holds."""

import dataclasses
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import placement as pl
from benchmarks.live_memory import Meter
from placement.cost.fitting import recomputing
from placement.errors import MemoryLimitError
from tests.compiler.remat.nets import LAYER, ONE, SHAPE, TWO, WIDTH, bound, chain, loads


def planned(net, groups=ONE, shape=SHAPE, grad_req=None, **options):
    settings = {"group2ctx": groups, "grad_req": grad_req, "options": pl.Options(**options)}
    return pl.cost_report(net, {"data": shape}, **settings)


@pytest.mark.parametrize(
    ("given", "size"),
    [(1000, 1000), (16e9, 16 * 10**9), ("16GiB", 2**34), ("1.5 MB", 1_500_000), ("512", 512)],
)
def test_sizes(given, size):
    assert pl.Options(memory_limit=given) == pl.Options(memory_limit=size)
    assert pl.Options(memory_limit=given).memory_limit == size


@pytest.mark.parametrize(
    "given",
    [0, -1, 0.9, True, float("inf"), float("nan"), "16G", "16Gb", "", [1], {}, {pl.cpu(0): "x"}],
)
def test_bad_sizes(given):
    with pytest.raises(pl.PlacementError, match="memory_limit"):
        pl.Options(memory_limit=given)


def test_limits_by_device_are_hashable_and_show_in_the_report():
    limits = {pl.cpu(1): "1GiB", "cpu:0": 2**31, pl.gpu(0): 1}
    options = pl.Options(memory_limit=limits)
    assert {options} == {dataclasses.replace(options)}
    report = json.loads(json.dumps(planned(chain(2), TWO, memory_limit=limits).to_dict()))
    assert report["options"]["memory_limit"] == {"cpu(0)": 2**31, "cpu(1)": 2**30, "gpu(0)": 1}
    assert pl.Options(**report["options"]) == options
    assert "unused_limit" in [finding["kind"] for finding in report["findings"]]
    with pytest.raises(pl.PlacementError, match=r"names gpu\(0\), but the model is on cpu\(0\)"):
        planned(chain(2), memory_limit={pl.gpu(0): "1GiB"})


def test_a_tighter_limit_recomputes_more_and_a_loose_one_nothing(monkeypatch):
    net = chain(32)
    plain = loads(planned(net))["cpu(0)"]
    replans, finish = [], recomputing.finish
    monkeypatch.setattr(recomputing, "finish", lambda *given: replans.append(1) or finish(*given))
    flops = []
    for saved in (0, 4, 10, 16):
        replans.clear()
        limit = plain["peak_bytes"] - saved * LAYER
        report = planned(net, memory_limit=limit)
        assert 0 < len(replans) <= 7
        load = loads(report)["cpu(0)"]
        assert limit - 2 * LAYER < load["peak_bytes"] <= limit
        flops.append(load["flops"])
    assert plain["flops"] == flops[0] < flops[1] < flops[2] < flops[3]


@pytest.mark.parametrize("pipeline", [{}, {"microbatches": 4, "schedule": "gpipe"}])
def test_only_the_device_that_is_short_recomputes(pipeline):
    net = chain(32, split=24)
    plain = loads(planned(net, TWO, **pipeline))
    fitted = loads(planned(net, TWO, memory_limit=20 * LAYER, **pipeline))
    assert fitted["cpu(0)"]["peak_bytes"] <= 20 * LAYER < plain["cpu(0)"]["peak_bytes"]
    assert fitted["cpu(1)"]["flops"] == plain["cpu(1)"]["flops"]


def test_the_plan_changes_with_the_batch_until_a_device_is_short():
    """Accelerate's issue 608: a map made from the weights alone ran out of memory at batch 8."""
    net, limits = chain(32), {pl.cpu(0): "1GiB", pl.cpu(1): 16 * LAYER}

    def flops_a_row(rows):
        return (
            loads(planned(net, TWO, (rows, WIDTH), memory_limit=limits))["cpu(1)"]["flops"] / rows
        )

    assert flops_a_row(1024) > 1.05 * flops_a_row(256)
    with pytest.raises(MemoryLimitError) as error:
        flops_a_row(4096)
    pattern = r"cpu\(1\) is short by .* MiB: .*\(([0-9,]+) bytes\).* It holds activations"
    needed = int(re.match(pattern, str(error.value))[1].replace(",", ""))
    assert "cpu(0)" not in str(error.value)
    planned(net, TWO, (4096, WIDTH), memory_limit={pl.cpu(1): needed})


def test_inference_is_checked_too():
    with pytest.raises(MemoryLimitError, match=r"cpu\(0\) is short"):
        planned(chain(4), grad_req="null", memory_limit=LAYER)


def test_bind_refuses():
    with pytest.raises(MemoryLimitError, match=r"cpu\(0\) is short by"):
        bound(chain(2), memory_limit="100KiB")


def assert_measured(peaks, report, limit=None):
    for device, load in loads(report).items():
        assert load["peak_bytes"] == pytest.approx(peaks[device], rel=0.02)
        assert load["peak_bytes"] == sum(load["peak_bytes_by_kind"].values())
        assert limit is None or peaks[device] <= limit


@pytest.mark.parametrize("scratch", [0, 5 * LAYER])
def test_compiling_corrects_a_wrong_estimate(monkeypatch, scratch):
    monkeypatch.setattr("placement.cost.memory.temporary_bytes", lambda graph: scratch)
    meter, limit = Meter(), 18 * LAYER
    executor = bound(chain(16), memory_limit=limit)
    peaks = meter.peak(executor.forward_backward)
    assert_measured(peaks, executor.report(), limit)
    assert peaks["cpu(0)"] > limit - 2 * LAYER


def test_a_pipeline_holds_what_the_report_says_whatever_the_number_of_microbatches():
    activations = []
    for m in (3, 6):
        meter = Meter()
        executor = bound(chain(4), TWO, (1024 * m, WIDTH), microbatches=m)
        peaks = meter.peak(executor.forward_backward)
        assert_measured(peaks, executor.report())
        activations.append(peaks["cpu(0)"] - m * LAYER)
    assert activations[1] == pytest.approx(activations[0], rel=0.01)


def test_a_modules_update_is_counted():
    meter = Meter()
    module = pl.mod.Module(chain(2), label_names=[], group2ctxs=TWO)
    module.bind([("data", (2, 512))])
    module.init_params()
    module.init_optimizer(optimizer="adam")
    batch = pl.io.DataBatch([pl.nd.ones((2, 512))])
    peaks = meter.peak(lambda: (module.forward_backward(batch), module.update()))
    load = loads(module.report())["cpu(0)"]
    assert load["peak_bytes"] == pytest.approx(peaks["cpu(0)"], rel=0.02)
    assert load["peak_bytes_by_kind"]["optimizer_state"] >= 2 * load["parameter_bytes"]


def layers(params, x):
    for weight in params:
        x = jnp.tanh(x @ weight)
    return x


def weights(count):
    return [np.eye(WIDTH, dtype=np.float32) for _ in range(count)]


def test_a_function_with_an_optimiser_keeps_to_its_limit():
    optimizer, limit = optax.sgd(0.1, momentum=0.9), 14 * LAYER

    @pl.jit(options=pl.Options(memory_limit=limit), donate_argnums=(0, 1))
    def step(params, state, x):
        updates, state = optimizer.update(jax.grad(lambda p: layers(p, x).sum())(params), state)
        return optax.apply_updates(params, updates), state

    meter = Meter()
    *carried, x = step.place(weights(16), optimizer.init(weights(16)), np.ones(SHAPE, np.float32))

    def train():
        carried[:] = step(*carried, x)

    assert_measured(meter.peak(train), step.report(*carried, x), limit)


def test_jax_checkpoint_saves_memory():
    def peak(block):
        def loss(params, x):
            for start in range(0, 16, 4):
                x = block(params[start : start + 4], x)
            return x.sum()

        meter, step = Meter(), pl.value_and_grad(loss)
        arguments = step.place(weights(16), np.ones(SHAPE, np.float32))
        return meter.peak(lambda: step(*arguments))["cpu(0)"]

    assert peak(jax.checkpoint(layers)) < 0.65 * peak(layers)


@pytest.mark.parametrize(
    ("rows", "limit", "advice"),
    [
        (1 << 20, "8MiB", r"more microbatches \(at most 16,384\)"),
        (64, "8KiB", r"more devices\. Offloading"),
    ],
)
def test_a_refusal_is_short_and_its_advice_applies(rows, limit, advice):
    mesh = pl.Mesh([pl.gpu(number) for number in range(64)], data=64)
    net = pl.sym.MakeLoss(pl.sym.FullyConnected(pl.sym.var("data"), num_hidden=256).tanh())
    with pytest.raises(MemoryLimitError, match=advice) as refused:
        pl.cost_report(net, {"data": (rows, 256)}, ctx=mesh, options=pl.Options(memory_limit=limit))
    assert str(refused.value).count("is short by") == 4
    assert "short too: 60 of them" in str(refused.value)


@pytest.mark.parametrize("offload", [(), "activations"])
def test_a_replica_that_gets_no_rows_is_within_any_limit(offload):
    with pl.AttrScope(ctx_group="net"):
        net = pl.sym.MakeLoss(pl.sym.tanh(pl.sym.var("data")))
    options = pl.Options(memory_limit="1MiB", offload=offload)
    places = {"net": [pl.gpu(number) for number in range(3)]}
    report = pl.cost_report(net, {"data": (2, 8)}, group2ctx=places, options=options)
    assert len(report.to_dict()["devices"]) == 2
