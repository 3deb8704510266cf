"""Under a zero-bubble schedule, a stack's weight gradients are put off as a list's are."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import placement as pl
from placement.compiler.plan import Run
from tests.function.checks import numbers

GPUS = {f"s{n}": pl.gpu(n) for n in range(4)}


def layer(x, p):
    for _ in range(3):
        x = jnp.tanh(x @ p["w"] + p["b"])
    return x, None


def loss(params, x, layer=layer):
    return jnp.square(jax.lax.scan(layer, x, params)[0]).mean()


def report(schedule, loss=loss, **options):
    params = {"w": (8, 4096, 4096), "b": (8, 4096)}
    params = {name: jax.ShapeDtypeStruct(shape, "float32") for name, shape in params.items()}
    options = pl.Options(microbatches=8, schedule=schedule, **options)
    placed = pl.value_and_grad(loss, GPUS, options=options, tags={"params": list(GPUS)})
    return placed.report(params, jax.ShapeDtypeStruct((1 << 16, 4096), "float32")).on("a100-nvlink")


def stages_that_put_off(report):
    runs = (each for each in report._forecast.plan.step if isinstance(each, Run) and each.task)
    scans = (run for run in runs if any(node.bodies for node in run.segment.graph.nodes))
    return {run.task.stage for run in scans if run.task.kind == "W"}


def test_the_bubble_shrinks_and_no_product_is_repeated():
    plain, split = report("1f1b"), report("zero_bubble")
    assert stages_that_put_off(split) == {0, 1, 2, 3}
    # With F = B = W, the steps are 3 * 8 + 9 and 3 * 8 + 3 of those.
    assert split.step_seconds / plain.step_seconds == pytest.approx(27 / 33, abs=0.06)
    flops = [each.to_dict()["devices"]["gpu(2)"]["flops"] for each in (split, plain)]
    assert flops[0] == pytest.approx(flops[1], rel=1e-3)


def test_a_scan_that_recomputes_its_layers_stays_whole():
    def lean(params, x):
        return loss(params, x, jax.checkpoint(layer))

    # Nothing waits for the first stage's backward pass, so all of that is put off.
    assert stages_that_put_off(report("zero_bubble", lean)) == {0}
    assert stages_that_put_off(report("zero_bubble", recompute="sqrt")) == {0}


@pytest.mark.parametrize(
    ("schedule", "axes"), [("zbv", {}), ("zero_bubble", {"fsdp": 2}), ("zbv", {"data": 2})]
)
def test_the_gradient_is_the_same(schedule, axes):
    first, second = (
        pl.Mesh([pl.cpu(2 * n), pl.cpu(2 * n + 1)], **axes) if axes else pl.cpu(n) for n in (0, 1)
    )
    places = dict(zip("abcd", (first, second, second, first), strict=True))
    params, x = {"w": numbers(8, 4, 4) / 2, "b": numbers(8, 4)}, numbers(12, 4)
    options = pl.Options(microbatches=3, schedule=schedule)
    placed = pl.value_and_grad(loss, places, options=options, tags={"params": list(places)})
    assert len(stages_that_put_off(placed.report(params, x))) > 1
    for name, expected in jax.grad(loss)(params, x).items():
        np.testing.assert_allclose(placed(params, x)[1][name], expected, atol=1e-6)
