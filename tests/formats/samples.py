"""The model behind the sample files, and how they were written.

The samples stand for files in users' hands, so they are never written again. A new version of a
format gets a new sample beside the old: `python -m tests.formats.samples FOLDER` writes a set.
"""

import contextlib
import json
import sys
from pathlib import Path

import numpy as np

import placement as pl
from placement.cli.main import main

SHAPES = {"data": (8, 3)}
TRAINING = {"optimizer": "adam", "optimizer_params": {"learning_rate": 0.1}}


def model():
    with pl.AttrScope(ctx_group="front"):
        net = pl.sym.FullyConnected(pl.sym.var("data"), num_hidden=4, no_bias=True, name="fc1")
        net = pl.sym.BatchNorm(net, fix_gamma=False, name="norm")
    with pl.AttrScope(ctx_group="back"):
        net = pl.sym.FullyConnected(net, num_hidden=2, name="fc2")
        return pl.sym.SoftmaxOutput(net, name="softmax")


def batches():
    x = np.sin(np.arange(48.0) ** 2).reshape(16, 3)
    return pl.io.NDArrayIter(x, (x[:, 0] > 0).astype(np.float32), batch_size=8)


def arrays():
    types = ("float16", "float32", "float64", "int8", "uint8", "int32", "int64")
    return {name: np.arange(6).reshape(2, 3).astype(name) for name in types}


def report(topology):
    gpus = {"front": pl.gpu(0), "back": pl.gpu(1)}
    return pl.cost_report(model(), SHAPES, group2ctx=gpus, topology=topology).to_dict()


def compare(symbol_file):
    """Print the comparison of two placements."""
    common = "--shape data=8,3 --format json --map front=gpu:0"
    cases = "--case --map back=gpu:0 --case --map back=gpu:1"
    assert main(["compare", str(symbol_file), *common.split(), *cases.split()]) == 0


def write(folder):
    """Epoch 1 is a checkpoint to resume from, and epoch 2 is where the unbroken run went next."""
    module = pl.mod.Module(model(), group2ctxs={"front": pl.cpu(0), "back": pl.cpu(1)})
    module.fit(batches(), initializer=pl.init.Xavier(), num_epoch=1, **TRAINING)
    module.save_checkpoint(str(folder / "run"), 1, save_optimizer_states=True)
    module.fit(batches(), begin_epoch=1, num_epoch=2, **TRAINING)
    module.save_checkpoint(str(folder / "run"), 2)
    for name in ("arrays.params", "arrays.safetensors"):
        pl.nd.save(folder / name, {key: pl.nd.array(x, dtype=key) for key, x in arrays().items()})
    pl.Topology.preset("v100-nvlink").save(folder / "topology.toml")
    (folder / "report.json").write_text(json.dumps(report("v100-nvlink"), indent=2) + "\n")
    with open(folder / "comparison.json", "w") as file, contextlib.redirect_stdout(file):
        compare(folder / "run-symbol.json")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
