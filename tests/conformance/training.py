"""Record training.npz by running MXNet 1.9.1 on the CPU: `python tests/conformance/training.py`.

Each recording is a function of the package, so the tests run the very same code on ours.
"""

import functools
import json
import os
from pathlib import Path

import numpy as np

FILE = Path(__file__).with_suffix(".npz")
STEPS, BATCH = 20, 10

# A clip that bites and a decay that matters, so that their order shows.
_COMMON = {"learning_rate": 0.05, "wd": 0.1, "clip_gradient": 0.08}
OPTIMIZERS = {
    "sgd": ("sgd", {"learning_rate": 0.3}),
    "sgd_momentum": ("sgd", {"momentum": 0.9, **_COMMON}),
    "nag": ("nag", {"momentum": 0.8, **_COMMON}),
    "adam": ("adam", {"epsilon": 1e-3, **_COMMON}),
    "rmsprop": ("rmsprop", {"epsilon": 1e-3, "clip_weights": 0.9, **_COMMON}),
    "rmsprop_centered": ("rmsprop", {"centered": True, "gamma2": 0.5, "epsilon": 1e-3, **_COMMON}),
    "adagrad": ("adagrad", {"eps": 1e-3, **_COMMON}),
    "adadelta": ("adadelta", {"rho": 0.8, "epsilon": 1e-3, "wd": 0.01, "clip_gradient": 0.08}),
}


def network(mx):
    with mx.AttrScope(ctx_group="front"):
        weight = mx.sym.Variable("fc1_weight", lr_mult=0.5, wd_mult=2)
        net = mx.sym.FullyConnected(mx.sym.Variable("data"), weight, num_hidden=5, name="fc1")
        net = mx.sym.Activation(net, act_type="tanh")
    with mx.AttrScope(ctx_group="back"):
        bias = mx.sym.Variable("fc2_bias", lr_mult=2, wd_mult=0.5)
        net = mx.sym.FullyConnected(net, bias=bias, num_hidden=3, name="fc2")
        return mx.sym.SoftmaxOutput(net, name="softmax")


def _problem(mx):
    rng = np.random.RandomState(0)
    shapes = {"fc1_weight": (5, 4), "fc1_bias": (5,), "fc2_weight": (3, 5), "fc2_bias": (3,)}
    start = {name: mx.nd.array(rng.uniform(-0.7, 0.7, shape)) for name, shape in shapes.items()}
    rows = STEPS * BATCH // 2 - 3  # Two epochs, each with a padded batch.
    return start, mx.io.NDArrayIter(rng.normal(size=(rows, 4)), rng.randint(3, size=rows), BATCH)


def _settings(mx, case):
    name, settings = OPTIMIZERS[case]
    schedule = None if case == "sgd" else mx.lr_scheduler.MultiFactorScheduler([6, 13], 0.5)
    return name, {**settings, "lr_scheduler": schedule}


def fitted(case, mx, **placement):
    """The parameters after 20 steps of `fit`, and what `score` and `predict` then give."""
    start, data = _problem(mx)
    name, settings = _settings(mx, case)
    placement = placement or {"group2ctxs": {"front": mx.cpu(1), "back": mx.cpu(2)}}
    module = mx.mod.Module(network(mx), **placement)
    module.fit(data, optimizer=name, optimizer_params=settings, arg_params=start, num_epoch=2)
    results = {name: array.asnumpy() for name, array in module.get_params()[0].items()}
    results["score"] = [value for _, value in module.score(data, ["acc", "ce"])]
    return {**results, "predicted": module.predict(data).asnumpy()}


def updated(case, mx):
    """Two arrays after 20 calls each of an updater, with the rate set by hand half way."""
    rng = np.random.RandomState(1)
    name, settings = OPTIMIZERS[case]
    names = {0: "fc_weight", 1: "fc_bias"}
    optimizer = mx.optimizer.create(name, param_idx2name=names, rescale_grad=0.1, **settings)
    updater = mx.optimizer.get_updater(optimizer)
    weights = [mx.nd.array(rng.uniform(-1, 1, (2, 3)), mx.cpu(1)) for _ in names]
    for step in range(STEPS):
        if step == 10:
            optimizer.lr /= 2
        for index, weight in enumerate(weights):
            updater(index, mx.nd.array(rng.normal(size=(2, 3)), mx.cpu(1)), weight)
    return {"weights": [weight.asnumpy() for weight in weights]}


def schedules(mx):
    kinds, warm = mx.lr_scheduler, {"base_lr": 0.5, "warmup_steps": 4, "warmup_begin_lr": 0.1}
    made = {
        "factor": kinds.FactorScheduler(3, 0.5, 0.001),
        "factor_warm": kinds.FactorScheduler(5, 0.9, **warm),
        "multi": kinds.MultiFactorScheduler([2, 9], 0.1, warmup_mode="constant", **warm),
        "poly": kinds.PolyScheduler(20, pwr=3, final_lr=0.01, **warm),
        "cosine": kinds.CosineScheduler(20, final_lr=0.01, **warm),
    }
    return {name: [schedule(n) for n in range(1, 26)] for name, schedule in made.items()}


def metrics(mx):
    rng = np.random.RandomState(2)
    classes = [(rng.randint(4, size=n), rng.dirichlet(np.ones(4), n)) for n in (6, 9)]
    numbers = [(rng.normal(size=n), rng.normal(size=(n, 1))) for n in (6, 9)]
    pixels = [(rng.randint(3, size=(2, 5)), rng.uniform(size=(2, 3, 5)))]
    kinds, results = mx.metric, {}
    for case, metric, batches in (
        ("classes", ["acc", "ce", kinds.TopKAccuracy(2), "loss"], classes),
        ("perplexity", [kinds.Perplexity(None), kinds.Perplexity(2, name="ignoring")], classes),
        ("numbers", ["mse", "rmse", "mae"], numbers),
        ("pixels", "acc", pixels),
    ):
        metric = kinds.create(metric)
        for label, output in batches:
            metric.update([mx.nd.array(label)], [mx.nd.array(output)])
        results.update({f"{case} {name}": value for name, value in metric.get_name_value()})
    return results


def batches(mx):
    results = {}
    for handle in ("pad", "discard", "roll_over"):
        data = {"b": np.arange(7), "a": np.arange(14).reshape(7, 2)}
        iterator = mx.io.NDArrayIter(data, -np.arange(7), 3, last_batch_handle=handle)
        seen = []
        for _ in range(3):
            seen += [[each.asnumpy().ravel() for each in (*b.data, *b.label)] for b in iterator]
            iterator.reset()
        results[handle] = [np.concatenate(arrays) for arrays in seen]
    return results


def cells(mx):
    """A stack of every cell: the names in its graph, and its outputs for set weights."""
    with mx.name.NameManager():
        stack = mx.rnn.SequentialRNNCell()
        for cell in (mx.rnn.LSTMCell(3), mx.rnn.GRUCell(4), mx.rnn.RNNCell(2, "relu")):
            stack.add(cell)
        outputs, states = stack.unroll(2, mx.sym.Variable("data"), merge_outputs=True)
    net = mx.sym.Group([outputs, *states])
    executor = net.simple_bind(mx.cpu(0), grad_req="null", data=(5, 2, 3))
    rng = np.random.RandomState(3)
    for array in executor.arg_arrays:
        array[:] = rng.uniform(-1, 1, array.shape)
    results = {f"output {n}": each.asnumpy() for n, each in enumerate(executor.forward())}
    # MXNet numbers the nodes of arithmetic from counters that outlive a NameManager.
    names = [name for name in net.get_internals().list_outputs() if not name.startswith("_")]
    declared = json.loads(net.attr_dict()["lstm_i2h_bias"]["__init__"])
    return {**results, "names": names, "init": json.dumps(declared)}


RECORDINGS = {
    **{f"fit {case}": functools.partial(fitted, case) for case in OPTIMIZERS},
    **{f"updater {case}": functools.partial(updated, case) for case in OPTIMIZERS},
    **{function.__name__: function for function in (schedules, metrics, batches, cells)},
}


def main():
    os.environ.update(OMP_NUM_THREADS="1", MXNET_MKLDNN_ENABLED="0")
    import mxnet

    arrays = {
        f"{name}/{key}": np.asarray(value)
        for name, recording in RECORDINGS.items()
        for key, value in recording(mxnet).items()
    }
    np.savez_compressed(FILE, **arrays)


if __name__ == "__main__":
    main()
