"""Recomputation changes no gradient, state or transfer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings

import placement as pl
from placement import sym
from placement.compiler.plan import Copy, Run
from placement.cost.transfers import tally
from placement.ir.evaluate import evaluate
from placement.options import RECOMPUTE_NAMES, SCHEDULE_NAMES
from tests import random_graphs
from tests.compiler.remat.nets import TWO, bound, chain, dense, recomputed
from tests.mxnet.executor.test_random_graphs import assert_close
from tests.transfers import assert_reported, logged_transfers


def interpreted(plan):
    """The plan's outputs on fixed inputs, a primitive at a time, so that little is compiled."""
    generator, known = np.random.default_rng(0), {}
    for port in plan.inputs:
        shape, dtype, _ = port.value.type
        low, high = (0, 1000) if dtype == np.uint32 else (-1, 1)
        known[port.value] = generator.uniform(low, high, shape).astype(dtype)
    for each in plan.instructions:
        inputs = [known[value] for value in each.inputs]
        if isinstance(each, Run):
            known.update(zip(each.outputs, evaluate(each.segment.graph, *inputs), strict=True))
        elif isinstance(each, Copy):
            known.update(zip(each.outputs, inputs, strict=True))
    return [np.asarray(known[port.value]) for port in plan.outputs]


@pytest.mark.filterwarnings("ignore:The batch is split")
@pytest.mark.parametrize("schedule", [None, *SCHEDULE_NAMES])
@settings(max_examples=5)
@given(
    model=random_graphs.models({**random_graphs.ROW_WISE, "dropout": 1, "norm": 1}, max_steps=16),
    groups=random_graphs.group_maps(),
)
def test_random_graphs(schedule, model, groups):
    shapes = {name: array.shape for name, array in model.arrays(rows=6)[0].items()}
    pipeline = {"microbatches": 3, "schedule": schedule} if schedule else {}

    def plan(policy):
        options = pl.Options(recompute=policy, **pipeline)
        executor = model.symbol().simple_bind(
            pl.cpu(0), group2ctx=groups, options=options, **shapes
        )
        return executor._model.main_program().plan()

    plain = plan(None)
    expected = interpreted(plain)
    for saving in map(plan, RECOMPUTE_NAMES):
        assert set(tally(saving.step)) == set(tally(plain.step))
        assert_close(interpreted(saving), expected)


def stateful(x, name):
    x = dense(x, name)
    if name == 0:
        x = sym.Dropout(sym.softmax(sym.BatchNorm(x, fix_gamma=False, name="norm")), p=0.3)
    return x


def results(executor, apart):
    pl.random.seed(3)
    if apart:
        executor.forward(is_train=True)
        executor.backward()
    else:
        executor.forward_backward()
    gradients = [array for array in executor.grad_arrays if array is not None]
    return jax.tree.map(np.asarray, (executor.outputs, gradients, executor.aux_arrays))


@pytest.mark.filterwarnings("ignore:The batch is split")
@pytest.mark.parametrize(
    ("policy", "apart", "pipeline"),
    [
        ("sqrt", True, {}),
        ("stage", False, {"microbatches": 2, "schedule": "zero_bubble"}),
    ],
)
def test_statistics_are_updated_once_and_masks_drawn_once(policy, apart, pipeline):
    """PyTorch's issue 96136: checkpointing updated BatchNorm's running statistics twice."""
    net = chain(5, stateful, split=4)
    plain, saving = (bound(net, TWO, (8, 32), recompute=r, **pipeline) for r in (None, policy))
    assert "norm" in recomputed(saving._model.main_program().plan())
    with logged_transfers() as logged:
        actual = results(saving, apart)
    assert_reported(plain.report().to_dict(), logged, first=True)
    assert_close(actual, results(plain, apart))


@pytest.mark.parametrize("policy", ["sqrt", "stage"])
def test_a_pipelined_function_with_a_loop_has_jaxs_gradients(policy):
    def loss(params, x):
        for group, (first, stacked) in zip("ab", params, strict=True):
            with pl.AttrScope(ctx_group=group):
                x = jnp.sin(x @ first)
                x = x + jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, stacked)[0]
        return jnp.square(x).mean()

    def draw(*shape):
        return generator.normal(0, 0.4, shape).astype(np.float32)

    generator = np.random.default_rng(0)
    arguments = [(draw(8, 8), draw(3, 8, 8)) for _ in "ab"], draw(12, 8)
    step = pl.value_and_grad(loss, TWO, options=pl.Options(microbatches=3, recompute=policy))
    assert "A step (forward, backward and recompute)" in str(step.report(*arguments))
    assert_close(step(*arguments), jax.jit(jax.value_and_grad(loss))(*arguments))
