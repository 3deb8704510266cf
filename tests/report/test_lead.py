"""A report's first lines, and what its collectives are called."""

import jax
import jax.numpy as jnp
import pytest

import placement as pl
from placement.report.causes import causes
from tests.cost.machines import ACTIVATION, chain, machine, report

GPUS = [pl.gpu(number) for number in range(16)]
LAYERS = {name: jax.ShapeDtypeStruct((8, 512, 512), "float32") for name in ("up", "down")}
ARGUMENTS = {"layers": LAYERS}, jax.ShapeDtypeStruct((16, 512), "bfloat16")


def loss(params, x):
    def layer(x, p):
        return jnp.tanh(x @ p["up"].astype(x.dtype)) @ p["down"].astype(x.dtype), None

    return jax.lax.scan(layer, x, params["layers"])[0].astype("float32").sum()


def stacked(microbatches=1, **axes):
    meshes = {f"s{n}": pl.Mesh(GPUS[4 * n : 4 * n + 4], **axes) for n in range(4)}
    options = pl.Options(microbatches=microbatches)
    placed = pl.value_and_grad(loss, meshes, tags={"layers": list(meshes)}, options=options)
    return placed.report(*ARGUMENTS)


def test_time_fit_and_what_dominates_come_first_and_then_the_findings(monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    topology = machine(link={"bandwidth": ACTIVATION / 4}, memory_bytes=2**20)
    lines = [line.strip() for line in str(report(chain(0, 1, 1, 1), topology)).splitlines()]
    assert lines[0] == "A forward pass takes 8.00 s on 2 devices, and fits in memory"
    assert lines[1] == (
        "Time on gpu(1), the busiest: 50% waiting for copies, 38% computing, "
        "12% waiting for other devices."
    )
    assert lines[2].startswith("Memory on gpu(1), the fullest:")
    assert "of 1.00 MiB usable" in lines[2] and lines[2].endswith("of it parameters.")
    assert lines[3].endswith("(MFU). gpu(0) alone would take 4.00 s.")
    assert lines[5:7] == ["", "Findings"]


def test_no_fit_is_claimed_for_devices_of_unknown_size():
    assert str(report(chain(0), machine())).startswith("A forward pass takes 1.00 s on gpu(0)\n")


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: stacked(2, fsdp=2, model=2), "in collectives over 'model'"),
        (lambda: stacked(fsdp=4), "in collectives over 'fsdp'"),
        (lambda: report(chain(0, 1), machine({"run_seconds": 5})), "waiting for dispatch"),
        (
            lambda: pl.jit(loss, ctx=GPUS[0], options=pl.Options(offload="parameters")).report(
                *ARGUMENTS
            ),
            "waiting for the host's memory",
        ),
        (
            lambda: pl.value_and_grad(loss, ctx=GPUS[:4]).report(*ARGUMENTS),
            "waiting for all-reduces",
        ),
    ],
)
def test_the_causes_add_up_to_the_step(make, expected):
    forecast = make()._forecast
    for device in forecast.plan.devices:
        assert sum(causes(forecast, device).values()) == pytest.approx(forecast.step_seconds)
    assert causes(forecast, GPUS[0])[expected] > 0


@pytest.mark.parametrize("microbatches", [1, 2])
def test_collectives_in_a_scan_name_each_stages_own_weights(microbatches):
    given = stacked(microbatches, fsdp=4)
    rows = given.to_dict()["collectives"]
    assert all(row["tensor"] for row in rows)
    wanted = ("all_gather", "forward"), ("reduce_scatter", "backward")
    rows = [row for row in rows if (row["kind"], row["phase"]) in wanted and row["tensor"] != "x"]
    assert {(row["group"], row["kind"], row["tensor"]) for row in rows} == {
        (f"s{n}", kind, f"params/layers/{name}[{2 * n}:{2 * n + 2}]")
        for n in range(4)
        for kind in ("all_gather", "reduce_scatter")
        for name in LAYERS
    }
    assert "params/layers/up[0:8]" in str(given) and "Mesh(" not in str(given)
