"""Offloading in executors and modules."""

import numpy as np
import pytest

import placement as pl
from benchmarks.live_memory import Meter
from placement.options import OFFLOAD_NAMES
from tests.function.checks import numbers

WIDTH, LAYERS = 256, 6  # A weight is large enough to be updated in place.
WEIGHT = 4 * WIDTH * WIDTH
BATCH = pl.io.DataBatch([numbers(4, WIDTH)], [numbers(4, WIDTH, seed=1)])


def module(**options):
    net = pl.sym.Variable("data")
    for number in range(LAYERS):
        net = pl.sym.FullyConnected(net, num_hidden=WIDTH, no_bias=True, name=f"fc{number}")
    net = pl.sym.LinearRegressionOutput(net, name="softmax")
    made = pl.mod.Module(net, options=pl.Options(**options))
    made.bind([("data", (4, WIDTH))], [("softmax_label", (4, WIDTH))])
    pl.random.seed(0)
    made.init_params(pl.init.Xavier())
    made.init_optimizer(optimizer_params={"learning_rate": 0.01, "momentum": 0.9})
    return made


def step(made):
    made.forward_backward(BATCH)
    made.update()


def predictions(made):
    made.forward(BATCH, is_train=False)
    return made.get_outputs()[0].asnumpy()


def test_a_module_trains_saves_and_resumes_within_its_limit(tmp_path):
    plain, limit = module(), 5 * WEIGHT
    for _ in range(3):
        step(plain)
    expected, meter = predictions(plain), Meter()
    ours = module(offload=OFFLOAD_NAMES, memory_limit=limit)
    assert meter.peak(lambda: step(ours))["cpu(0)"] <= limit
    ours.save_checkpoint(str(tmp_path / "run"), 1, save_optimizer_states=True)
    resumed = module(offload=OFFLOAD_NAMES, memory_limit=limit)
    resumed.load_params(str(tmp_path / "run-0001.params"))
    resumed.load_optimizer_states(str(tmp_path / "run-0001.states"))
    step(resumed)
    np.testing.assert_allclose(predictions(resumed), expected, 1e-4, 1e-5)


def test_predicting_leaves_room_for_what_training_holds():
    limit, meter = 9 * WEIGHT, Meter()
    made = module(offload=OFFLOAD_NAMES, memory_limit=limit)
    step(made)
    assert meter.peak(lambda: predictions(made))["cpu(0)"] <= limit


@pytest.mark.parametrize("request_", ["write", "add"])
def test_an_offloaded_array_works_as_any_other(request_):
    net = pl.sym.MakeLoss(pl.sym.FullyConnected(pl.sym.var("x"), num_hidden=2, name="fc"))
    options = pl.Options(offload="parameters")
    executor = net.simple_bind(pl.cpu(0), request_, x=(1, 3), options=options)
    weight, gradient = executor.arg_dict["fc_weight"], executor.grad_dict["fc_weight"]
    executor.arg_dict["x"][:] = 2
    weight[:] = 1
    weight[0] += 1
    executor.forward(is_train=True)
    executor.backward()
    pl.optimizer.get_updater(pl.optimizer.SGD(learning_rate=0.5, momentum=0.9))(0, gradient, weight)
    assert (weight + pl.nd.ones((2, 3))).asnumpy().tolist() == [[2] * 3, [1] * 3]
    arrays = weight, gradient, weight.copyto(pl.cpu(0)), executor.grad_dict["x"]
    kinds = [array.asjax().sharding.memory_kind for array in arrays]
    assert kinds == ["pinned_host", "pinned_host", "device", "device"]
