"""Time an epoch of `Module.fit` on a matrix factorisation, under placement and MXNet 1.9.1.

Both run the same script from the same parameters: the tables are on one device, and the dense
part is on a second or is replicated over two.
"""

import contextlib
import importlib
import logging
import shutil
import sys
import warnings

import harness
import numpy as np
from versus_mxnet import TOLERANCE, mxnet_python, thread_counts

USERS, ITEMS, FACTORS, HIDDEN, BATCH, BATCHES = 6040, 3706, 64, 64, 1000, 50


def recommender(mx):
    sides = []
    for name, count in (("user", USERS), ("item", ITEMS)):
        with mx.AttrScope(ctx_group="tables"):
            ids = mx.sym.Variable(name)
            rows = mx.sym.Embedding(ids, input_dim=count, output_dim=FACTORS, name=f"{name}_table")
        with mx.AttrScope(ctx_group="dense"):
            rows = mx.sym.Activation(rows, act_type="relu")
            sides.append(mx.sym.FullyConnected(rows, num_hidden=HIDDEN, name=f"{name}_dense"))
    with mx.AttrScope(ctx_group="dense"):
        product = mx.sym.sum(sides[0] * sides[1], axis=1)
        return mx.sym.LinearRegressionOutput(product, mx.sym.Variable("score"))


class Trainer:
    """A worker: one module under one package."""

    def load(self, package, replicas):
        mx = importlib.import_module(package)
        rng, rows = np.random.RandomState(0), BATCH * BATCHES
        data = {"user": rng.randint(USERS, size=rows), "item": rng.randint(ITEMS, size=rows)}
        scores = 1 + data["user"] % 3 + data["item"] % 3
        self.data = mx.io.NDArrayIter(data, {"score": scores}, BATCH)
        dense = [mx.cpu(1 + number) for number in range(replicas)]
        groups = {"tables": mx.cpu(0), "dense": dense}
        net = recommender(mx)
        self.module = mx.mod.Module(net, list(data), ["score"], context=dense, group2ctxs=groups)
        self.module.bind(self.data.provide_data, self.data.provide_label)
        shapes = net.infer_shape(user=(BATCH,), item=(BATCH,), score=(BATCH,))[0]
        start = {
            name: mx.nd.array(rng.normal(scale=0.1, size=shape))
            for name, shape in zip(net.list_arguments(), shapes, strict=True)
            if name not in (*data, "score")
        }
        self.module.set_params(start, {})
        self.module.init_optimizer(optimizer_params={"learning_rate": 0.02, "momentum": 0.9})
        self.metric, self.wait = mx.metric.MSE(), mx.nd.waitall
        # Neither logs its epochs, and MXNet's fit does not warn that all this is done already.
        logging.basicConfig(level=logging.ERROR)
        warnings.filterwarnings("ignore", "Parameters already initialized")

    def epoch(self):
        """Train for an epoch, and give its mean squared error."""
        self.module.fit(self.data, eval_metric=self.metric, num_epoch=1)
        self.wait()
        return float(self.metric.get()[1])

    def turn(self, seconds):
        return harness.turn(self.epoch, seconds)


def measure(replicas, python, options):
    """One row of the table. Only one worker is ever busy."""
    errors = {}
    with contextlib.ExitStack() as stack:

        def start(interpreter, package, **environment):
            command = [interpreter, __file__, "--serve"]
            worker = stack.enter_context(harness.Worker(command, **environment))
            worker.call("load", package, replicas)
            errors[package] = worker.call("epoch")
            return worker

        def turn(worker):
            return worker.call("turn", options.seconds)

        ours = start(sys.executable, "placement")
        trials = {n: start(python, "mxnet", OMP_NUM_THREADS=str(n)) for n in thread_counts()}
        if not abs(errors["placement"] / errors["mxnet"] - 1) <= TOLERANCE:
            raise SystemExit(f"The first epoch's errors differ: {errors}.")
        tried = harness.take_turns(trials, min(3, options.rounds), turn)
        threads = min(tried, key=lambda n: np.median(tried[n]))
        times = harness.take_turns({"ours": ours, "mxnet": trials[threads]}, options.rounds, turn)
    speedup = harness.ratio(times["mxnet"], times["ours"])
    return [replicas, *map(harness.milliseconds, times.values()), threads, speedup]


def main():
    parser = harness.parser(__doc__, rounds=7, seconds=0.5)
    parser.add_argument("--mxnet-python", metavar="PATH", help="an interpreter that has MXNet")
    options = parser.parse_args()
    if options.mxnet_python is not None and not shutil.which(options.mxnet_python):
        parser.error(f"--mxnet-python: {options.mxnet_python!r} is not a program")
    python = options.mxnet_python or mxnet_python()
    harness.print_table(
        f"An epoch of {BATCHES} batches of {BATCH}, on {harness.cores()} cores: medians of "
        f"{options.rounds} rounds, with the range",
        ["Replicas", "Ours, ms", "MXNet, ms", "MXNet's threads", "MXNet / ours"],
        [measure(replicas, python, options) for replicas in (1, 2)],
    )


if __name__ == "__main__":
    if sys.argv[1:] == ["--serve"]:
        harness.serve(Trainer())
    else:
        main()
