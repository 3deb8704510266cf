"""Offloading under a limit: what is kept, how well copies are hidden, and what a device holds."""

import functools

import jax
import numpy as np
import pytest

import placement as pl
from benchmarks.live_memory import Meter
from placement.cost.topology import host_route
from placement.errors import MemoryLimitError
from placement.function.jit import trace_of
from placement.models import decoder
from placement.models.config import Config
from placement.models.generation import generate
from placement.models.training import ADAMW, training_step
from placement.options import OFFLOAD_NAMES
from tests.compiler.offload.models import OPTIMIZER, assert_close, scanned, training
from tests.function.checks import group

MIB = 2**20
SMALL = Config(20, 32, 32, 1, 1, 32, 32, gated=False)
H100 = pl.Topology.preset("h100-nvlink")


def planned(function, *arguments, **options):
    placed = pl.jit(function, ctx=pl.gpu(0), options=pl.Options(**options))
    return placed.report(*arguments).on(H100).to_dict()


def stack(layers=16, rows=64):
    """Weights of 128 MiB a layer, and a batch."""
    weights = jax.ShapeDtypeStruct((layers, 8192, 8192), "bfloat16")
    return {"w": weights}, jax.ShapeDtypeStruct((rows, 8192), "bfloat16")


def gradient(params, x):
    return jax.grad(lambda params: scanned(params, x).astype("float32").mean())(params)


@pytest.mark.parametrize("trains", [False, True])
def test_the_decoder_runs_in_a_quarter_of_its_weights(trains):
    rng = np.random.default_rng(0)
    params = jax.tree.map(lambda s: rng.normal(0, 0.1, s.shape).astype("f"), decoder.shapes(SMALL))
    limit = sum(leaf.nbytes for leaf in jax.tree.leaves(params)) // 4
    tokens = rng.integers(SMALL.words, size=(1, 4), dtype=np.int32)
    if trains:
        state = jax.tree.map(
            lambda s: np.zeros(s.shape, s.dtype), jax.eval_shape(ADAMW.init, params)
        )
        function, arguments = training_step(SMALL), (params, state, tokens, tokens)
    else:
        function, arguments = functools.partial(generate, SMALL, count=3), (params, tokens)
    placed = pl.jit(function, options=pl.Options(offload=OFFLOAD_NAMES, memory_limit=limit))
    expected, meter = jax.device_get(jax.jit(function)(*arguments)), Meter()
    given = placed.place(*arguments)
    peak = meter.peak(lambda: placed(*given))["cpu(0)"]
    assert (
        limit / 2
        < peak
        <= placed.report(*given).to_dict()["devices"]["cpu(0)"]["peak_bytes"]
        <= limit
    )
    assert_close(placed(*given), expected, 1e-4)


def test_what_fits_is_kept():
    fetched = [
        planned(scanned, *stack(), offload="parameters", memory_limit=f"{size}MiB")
        for size in (400, 1040, 2100)
    ]
    # Two layers' room goes to overlapping.
    assert [each["totals"]["host_gpu_bytes"] // (128 * MIB) for each in fetched] == [15, 10, 0]


@pytest.mark.parametrize("rows", [64, 32768])
def test_a_step_takes_the_longer_of_computing_and_fetching(rows):
    resident = planned(scanned, *stack(64, rows))["step_seconds"]
    report = planned(scanned, *stack(64, rows), offload="parameters", memory_limit="3GiB")
    link = report["totals"]["host_gpu_bytes"] / host_route(H100, pl.gpu(0), True).link.bandwidth
    assert (link > resident) == (rows == 64)
    assert report["step_seconds"] == pytest.approx(max(link, resident), rel=0.1)
    idle = report["step_seconds"] * report["devices"]["gpu(0)"]["idle_share"]
    assert report["offload"]["wait_seconds"] == pytest.approx(
        idle, abs=0.03 * report["step_seconds"]
    )


def test_a_fetched_weight_serves_every_micro_batch():
    options = {"offload": "parameters", "memory_limit": "2GiB", "microbatches": 8}
    report = planned(gradient, *stack(rows=512), **options)
    # At most once for each pass, and each gradient is stored once.
    assert 0 < report["offload"]["fetched_bytes"] <= 2 * 16 * 128 * MIB
    assert report["offload"]["stored_bytes"] <= 16 * 128 * MIB


@pytest.mark.parametrize("microbatches", [1, 4])
@pytest.mark.parametrize("trains", [False, True])
def test_no_cast_of_a_weight_or_a_gradient_goes_to_the_host(trains, microbatches):
    def forward(params, x):
        narrow = jax.tree.map(lambda w: w.astype("bfloat16"), params)
        return scanned(narrow, x, lambda x, p: jax.numpy.tanh(x @ p["u"]) @ p["v"])

    def backward(params, x):
        return jax.grad(lambda params: forward(params, x).astype("float32").mean())(params)

    params = dict.fromkeys("uv", jax.ShapeDtypeStruct((4, 8192, 8192), "float32"))
    function = backward if trains else forward
    report = planned(function, params, stack()[1], offload="parameters", microbatches=microbatches)
    assert report["offload"]["stored_bytes"] == trains * 2048 * MIB


def test_a_quantised_weight_is_fetched_as_it_is_stored():
    def forward(params, x):
        for weight, scale in params:
            x = x @ (weight.astype(x.dtype) * scale)
        return x

    layer = jax.ShapeDtypeStruct((8192, 8192), "int8"), jax.ShapeDtypeStruct((8192,), "bfloat16")
    report = planned(forward, [layer] * 4, stack()[1], offload="parameters")
    assert report["totals"]["host_gpu_bytes"] == 4 * (64 * MIB + 2 * 8192)


def test_replicas_fetch_and_store_their_optimiser_s_state_once():
    params, x = stack(4)
    state = jax.eval_shape(OPTIMIZER.init, params)
    options = pl.Options(offload="optimizer")
    placed = pl.jit(training(scanned), ctx=[pl.gpu(0), pl.gpu(1)], options=options)
    moved = placed.report(params, state, x).to_dict()["offload"]
    assert moved["fetched_bytes"] == moved["stored_bytes"] == 2 * 4 * 128 * MIB


def test_replicas_fit_in_less_than_their_gradients():
    options = pl.Options(offload="parameters", memory_limit="1GiB")
    placed = pl.jit(gradient, ctx=[pl.gpu(0), pl.gpu(1)], options=options)
    devices = placed.report(*stack(8)).to_dict()["devices"]
    assert max(device["peak_bytes"] for device in devices.values()) <= 1024 * MIB


def test_the_gradients_of_a_cpu_s_weights_are_streamed_too():
    def loss(params, x):
        with group("gpu"):
            return scanned(params, x).astype("float32").mean()

    options = pl.Options(memory_limit={pl.gpu(0): "1GiB"}, microbatches=2)
    devices = {"gpu": pl.gpu(0), "host": pl.cpu(0)}
    placed = pl.value_and_grad(loss, devices, options=options, tags={"params": "host"})
    assert placed.report(*stack(8)).to_dict()["devices"]["gpu(0)"]["peak_bytes"] <= 1024 * MIB


def test_recomputing_is_chosen_where_it_is_faster_than_fetching():
    def thin(params, x):
        def layer(x, p):
            return jax.numpy.sin(jax.numpy.sin(jax.numpy.sin(x @ p["w"])))

        return jax.grad(lambda params: scanned(params, x, layer).mean())(params)

    params = {"w": jax.ShapeDtypeStruct((8, 64, 64), "float32")}
    x = jax.ShapeDtypeStruct((2**18, 64), "float32")  # 64 MiB.
    roomy, tight = (
        planned(thin, params, x, offload="activations", memory_limit=f"{size}MiB")
        for size in (1200, 640)
    )
    assert roomy["totals"]["host_gpu_bytes"] == 0 < tight["totals"]["host_gpu_bytes"]
    assert tight["step_seconds"] < planned(thin, params, x, offload="activations")["step_seconds"]


def test_the_segments_do_not_grow_with_the_layers():
    def segments(layers):
        params, x = stack(layers)
        placed = pl.jit(training(scanned), ctx=pl.gpu(0), options=pl.Options(offload=OFFLOAD_NAMES))
        state = jax.eval_shape(OPTIMIZER.init, params)
        return len(trace_of(placed, (params, state, x)).program.plan().segments)

    assert segments(48) <= segments(12) + 2


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"memory_limit": "1GiB"}, r"would fit with Options\(offload=\('parameters',\)\)"),
        ({"memory_limit": "100MiB"}, "Offloading to the host's memory would not be enough"),
        ({"memory_limit": "100MiB", "offload": "parameters"}, "All that can be is offloaded"),
    ],
)
def test_a_refusal_says_whether_offloading_would_do(options, advice):
    with pytest.raises(MemoryLimitError, match=advice):
        planned(scanned, *stack(), **options)


def test_a_refusal_names_a_stack_that_cannot_be_streamed():
    def forward(params, x):
        return jax.lax.fori_loop(0, 16, lambda number, x: x @ params["w"][number], x)

    with pytest.raises(MemoryLimitError, match=r"slice.* reads 2\.00 GiB at once, 'params/w'"):
        planned(forward, *stack(), offload="parameters", memory_limit="1GiB")


def test_every_form_of_the_report_shows_the_host():
    options = pl.Options(offload="parameters")
    report = pl.jit(scanned, ctx=pl.gpu(0), options=options).report(*stack())
    for shown in (" ".join(str(report).split()), report.to_html()):
        assert "A step fetches 2.00 GiB" in shown
        assert "The host holds at most 2.00 GiB" in shown
    assert {(row["src"], row["dst"]) for row in report.to_dict()["transfers"]} == {
        ("host", "gpu(0)")
    }
    assert "host -> gpu(0)" in {
        each["args"].get("name") for each in report.to_trace()["traceEvents"]
    }
