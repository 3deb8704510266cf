"""A scan's gradients are added to their totals a layer at a time."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import placement as pl
from tests.function.checks import numbers

LAYERS, WIDTH = 16, 128
PLACES = {
    "one": pl.cpu(0),
    "data": pl.Mesh([pl.cpu(0), pl.cpu(1)], data=2),
    "sharded": pl.Mesh([pl.cpu(i) for i in range(4)], fsdp=2, model=2),
}


def loss(params, x):
    return jnp.square(jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, params)[0]).mean()


@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
def test_the_gradient_is_that_of_the_whole_batch(place):
    params, x = numbers(3, 4, 4) / 2, numbers(12, 4)
    placed = pl.value_and_grad(loss, ctx=place, options=pl.Options(microbatches=3))
    np.testing.assert_allclose(placed(params, x)[1], jax.grad(loss)(params, x), atol=1e-6)


@pytest.mark.parametrize("place", [PLACES["one"], PLACES["data"]], ids=["one", "data"])
def test_xla_holds_no_second_stack_of_gradients(place):
    params, x = (jax.ShapeDtypeStruct(s, "float32") for s in [(LAYERS, WIDTH, WIDTH), (6, WIDTH)])
    placed = pl.value_and_grad(loss, ctx=place, options=pl.Options(microbatches=3))
    plan = placed.report(params, x).compiled()._forecast.plan
    scratch = [run.scratch for run in plan.step if getattr(run, "task", None) and run.outputs]
    assert 0 < max(scratch) < 4 * params.size / 2
