"""The presets' machines, and the rates that products of each format get on them."""

import jax
import jax.numpy as jnp
import pytest

import placement as pl
from placement.cli import probes
from placement.compiler.plan import Run
from placement.compiler.sharding.local import Collective
from placement.cost.collectives import Fabric
from placement.cost.kernels import kernels
from placement.cost.presets import ACHIEVED, preset_tables
from placement.cost.topology import host_of, route

H100 = pl.Topology.preset("h100-nvlink")
SIDE = 16384


def test_the_ninth_gpu_is_on_the_next_host():
    devices = pl.cpu(9), pl.gpu(7), pl.gpu(8), pl.gpu(0, process=1), pl.gpu(16)
    assert [host_of(H100, each) for each in devices] == [0, 0, 1, 1, 2]
    assert route(H100, pl.gpu(7), pl.gpu(8)).link is H100.network
    assert route(H100, pl.gpu(8), pl.gpu(15)).link is H100.links["gpu", "gpu"]


@pytest.mark.parametrize(("preset", "adapters"), [("h100-nvlink", 8), ("h100-pcie", 1)])
def test_a_gpu_has_its_own_adapter_where_the_machine_has_one(preset, adapters):
    topology = pl.Topology.preset(preset)
    assert len({route(topology, pl.gpu(i), pl.gpu(i + 8)).channels for i in range(8)}) == adapters


def test_a_ring_leaves_a_host_by_the_adapters_of_all_its_members():
    def rate(axis, **axes):
        gather = Collective("all_gather", (axis,), "", 1, 1e14)
        return 1e14 / Fabric(H100).seconds(gather, pl.Mesh([*map(pl.gpu, range(16))], **axes))

    assert rate("data", data=2, model=8) == pytest.approx(H100.network.bandwidth, rel=0.01)
    assert rate("data", data=4, model=4) == pytest.approx(2 * H100.network.bandwidth, rel=0.01)
    inside = H100.links["gpu", "gpu"].bandwidth
    assert rate("model", data=2, model=8) == pytest.approx(inside, rel=0.01)


@pytest.mark.parametrize(("gib", "fits"), [(59, True), (61, False)])
def test_jax_has_three_quarters_of_a_card(gib, fits):
    report = pl.jit(lambda x: x[0, 0], ctx=pl.gpu(0)).report(
        jax.ShapeDtypeStruct((gib, 2**28), "f4")
    )
    assert ("out_of_memory" not in str(report.to_dict()["findings"])) == fits


@pytest.mark.parametrize(
    ("preset", "dtype", "precision", "peak", "passes"),
    [
        ("a100-nvlink", "bfloat16", "highest", 312, 1),
        ("a100-nvlink", "float32", None, 156, 1),
        ("a100-nvlink", "float32", "high", 156, 1),
        ("a100-nvlink", "float32", "highest", 19.5, 1),
        ("a100-nvlink", "float32", "F32_F32_F32", 19.5, 1),
        ("a100-nvlink", "float32", "BF16_BF16_F32_X3", 312, 3),
        ("a100-nvlink", "int8", None, 624, 1),
        ("a100-nvlink", "float8_e4m3fn", None, 312, 1),
        ("h100-nvlink", "float8_e4m3fn", None, 1979, 1),
        ("t4-pcie", "bfloat16", None, 8.1, 1),
    ],
)
def test_a_product_nears_the_peak_of_its_format(preset, dtype, precision, peak, passes):
    x = jax.ShapeDtypeStruct((SIDE, SIDE), dtype)
    with jax.default_matmul_precision(precision):
        report = pl.jit(lambda a, b: a @ b, ctx=pl.gpu(0)).report(x, x).on(preset).to_dict()
    share = 2 * SIDE**3 / report["step_seconds"] / (peak * 1e12)
    gpu = pl.Topology.preset(preset).devices["gpu"]
    efficiency = gpu.plain_efficiency if peak < 20 else gpu.product_efficiency
    assert share * passes == pytest.approx(efficiency, rel=0.05)
    assert report["mfu"] == pytest.approx(share)


@pytest.mark.parametrize(("device", "share"), [(pl.gpu, 0.5), (pl.cpu, 1)])
def test_four_bit_elements_are_packed_on_gpus(device, share):
    def widened(x):
        with pl.AttrScope(ctx_group="far"):
            return x.astype("float32").sum()

    def function(x):
        with pl.AttrScope(ctx_group="near"):
            x = jnp.flip(x)
        return widened(x)

    placed = pl.jit(function, {"near": device(0), "far": device(1)})
    made = placed.report(jax.ShapeDtypeStruct((4096,), "int4"))
    report, events = made.to_dict(), made.to_trace()["traceEvents"]
    assert max(event.get("args", {}).get("bytes", 0) for event in events) == 4096 * share
    assert report["totals"]["bytes"] == 4096 * share
    assert report["devices"][str(device(0))]["peak_bytes"] == 2 * 4096 * share


def test_a_probe_is_timed_in_its_own_format(monkeypatch):
    monkeypatch.setattr(probes, "_TURN_SECONDS", 0)
    usual = probes.Probe(probes._dense(4), (2, 4), 1, [pl.cpu(0)])
    samples = probes.measure(
        [usual._replace(precision="highest"), usual._replace(dtype="bfloat16")]
    )
    graphs = (run.segment.graph for each in samples for run in each.plan.step if type(run) is Run)
    formats = [kernel.dtype for graph in graphs for kernel in kernels(graph) if kernel.products]
    assert formats == ["float32_highest", "bfloat16"]


def test_four_bit_elements_are_packed_in_collectives():
    def collective_bytes(dtype):
        mesh = pl.Mesh([pl.gpu(0), pl.gpu(1)], fsdp=2)
        options = pl.Options(shardings={"x": jax.P("fsdp")})
        placed = pl.jit(lambda x: jnp.flip(x), ctx=mesh, options=options)
        return placed.report(jax.ShapeDtypeStruct((4096,), dtype)).to_dict()["totals"]["bytes"]

    assert 0 < collective_bytes("int4") == collective_bytes("int8") / 2


def test_the_rates_that_are_fitted_reach_the_tables_unrounded():
    nudged = ACHIEVED._replace(product_efficiency=0.5 + 1e-9, attention_efficiency=1e-9)
    gpu = preset_tables("a100-pcie", achieved=nudged, is_steady=False)["devices"]["gpu"]
    assert (gpu["product_efficiency"], gpu["attention_efficiency"]) == (0.5 + 1e-9, 1e-9)
