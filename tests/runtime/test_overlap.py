"""Copies between the CPU and a GPU, for which a second CPU client stands in."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import placement as pl
from placement.compiler.plan import Copy, Run
from placement.runtime import runner
from tests.compiler.batch.helpers import assert_close, group

GROUPS = {"table": pl.cpu(0), "front": pl.gpu(0), "back": pl.gpu(1)}
pytestmark = pytest.mark.usefixtures("second_client")


def loss(params, words):
    with group("table"):
        x = params["table"][words]
    for name in ("front", "back"):
        with group(name):
            x = jnp.tanh(x @ params[name])
    return x.mean()


def step(params, words):
    return jax.tree.map(lambda w, g: w - g, params, jax.grad(loss)(params, words))


def arguments():
    generator = np.random.default_rng(0)
    params = {name: generator.normal(size=(4, 4)).astype("f") for name in GROUPS}
    return params, generator.integers(4, size=8, dtype=np.int32)


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b", "zero_bubble"])
def test_the_answer_is_the_same(schedule):
    options = pl.Options(microbatches=4, schedule=schedule)
    params, words = arguments()
    placed = pl.jit(step, GROUPS, options=options, donate_argnums=0)
    assert_close(placed(placed(params, words), words), step(step(params, words), words))


def test_other_work_is_dispatched_while_a_copy_waits(monkeypatch):
    """Each copy from the CPU is held back until a GPU has been given the other branch."""
    launched, make = threading.Event(), runner.Runner._action

    def watched(self, index, instruction, results):
        action = make(self, index, instruction, results)

        def act(frame):
            if isinstance(instruction, Copy) and instruction.source == pl.cpu(0):
                assert launched.wait(60), "The copy held up dispatch."
            action(frame)
            if isinstance(instruction, Run) and instruction.device == pl.gpu(1):
                launched.set()

        return act

    def branches(x, y):
        with group("table"):
            x = jnp.sin(x)
        with group("front"):
            x = jnp.cos(x)
        with group("back"):
            return x, jnp.tanh(y)

    monkeypatch.setattr(runner.Runner, "_action", watched)
    x = np.ones(4, "f")
    assert_close(pl.jit(branches, GROUPS)(x, x), branches(x, x))
    assert launched.is_set()
