"""Fit the presets' achieved rates to published kernel and collective times.

    python benchmarks/rates.py KERNELS.csv COLLECTIVES.csv

It prints the figures for `placement.cost.presets.ACHIEVED`, and the errors that are left. No
end-to-end run is looked at. docs/timing.md names the sources and the columns.
"""

import argparse
import csv
import functools
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

import placement as pl
from placement.compiler.sharding.local import Collective, ring_bytes
from placement.cost.collectives import Fabric
from placement.cost.presets import ACHIEVED, Achieved, preset_tables
from placement.cost.simulation import copy_seconds
from placement.cost.topology import from_tables
from placement.ir.precision import EXACT
from placement.ir.timing import Kernel, work

PRESETS = {
    "A100": "a100-nvlink",
    "A100-80GB": "a100-nvlink",
    "A100-SXM-80GB": "a100-nvlink",
    "A100-PCIe-40GB": "a100-40gb-pcie",
    "A100-PCIe-80GB": "a100-pcie",
    "H100": "h100-nvlink",
    "H100-SXM-80GB": "h100-nvlink",
    "V100-PCIe-32GB": "v100-pcie",
}
PRODUCTS = {
    "matmul": "dot_general",
    "conv2d_forward": "conv_general_dilated",
    "flash_attention_causal_forward": "dot_product_attention_fwd_wrapper",
}
# These products' weights were not random, so they drew less power and kept a higher clock.
UNLIKE_TRAINING = {("aiconfigurator", "matmul")}
FIRST_GUESSES = {"efficiency": 0.7, "seconds": 1e-5, "flops": 1e8}
# A step's time is in its long kernels, so one that is shorter than this counts for less.
LONG_SECONDS, LEAST_WEIGHT = 1e-3, 0.02


class Sample(NamedTuple):
    """A measured time, and how to predict it from a topology."""

    kind: str
    source: str
    preset: str
    predict: Callable[[pl.Topology], float]
    seconds: float


def kernel_sample(row):
    """The files' float32 products are without TF32. A norm makes an unknown number of passes."""
    if row["op"] in ("layernorm", "rmsnorm", "softmax"):
        return None
    if (row["source"], row["op"]) in UNLIKE_TRAINING:
        return None
    dtype = EXACT if row["dtype"] == "float32" else row["dtype"]
    products = int(row["flops"]) if row["op"] in PRODUCTS else 0
    kernel = Kernel(PRODUCTS.get(row["op"], row["op"]), dtype, products, 0, int(row["bytes"] or 0))
    kind = f"{row['op']}, {row['dtype']}" if products else "element-wise"
    return kind, lambda topology: work(kernel, topology.devices["gpu"]).seconds


def collective_sample(row):
    """None for a machine that is unlike the presets, or whose network is not known."""
    count, each, size = int(row["gpus"]), int(row["gpus_per_node"]), int(row["bytes"])
    is_known = row["link"] == "NVSwitch + network" and row["gpu"].startswith("H100")
    if row["link"] != "NVSwitch" and not is_known:
        return None
    gpus = [pl.gpu(rank % each, process=rank // each) for rank in range(count)]
    if row["op"] == "send_recv":
        return f"copy, {row['link']}", lambda topology: copy_seconds(topology, *gpus, size)
    kind, mesh = row["op"].replace("alltoall", "all_to_all"), pl.Mesh(gpus, data=count)
    collective = Collective(kind, ("data",), "", 1, ring_bytes(kind, size, count))
    return kind, lambda topology: Fabric(topology).seconds(collective, mesh)


def read(path, sample):
    """The samples in a file, but for those of GPUs that have no preset."""
    with open(path, newline="", encoding="utf-8-sig") as file:
        rows = [row for row in csv.DictReader(file) if row["gpu"] in PRESETS]
    return [
        Sample(made[0], row["source"], PRESETS[row["gpu"]], made[1], float(row["seconds"]))
        for row in rows
        if (made := sample(row))
    ]


def errors(samples, achieved):
    """The logarithm of each predicted time over the measured one, which was of a burst."""
    topology = functools.cache(
        lambda name: from_tables(preset_tables(name, achieved=achieved, is_steady=False))
    )
    return np.log([each.predict(topology(each.preset)) / each.seconds for each in samples])


def fit(samples):
    """Each source's measurements of one kind on one GPU have the same weight together."""
    sizes = np.clip([each.seconds / LONG_SECONDS for each in samples], LEAST_WEIGHT, 1)
    totals = Counter()
    for each, size in zip(samples, sizes, strict=True):
        totals[each[:3]] += size
    weights = np.sqrt(sizes / [totals[each[:3]] for each in samples])

    def residuals(logs):
        return weights * errors(samples, Achieved(*np.exp(logs).tolist()))

    most = [0 if name.endswith("efficiency") else np.inf for name in Achieved._fields]
    start = [FIRST_GUESSES[name.rpartition("_")[2]] for name in Achieved._fields]
    found = least_squares(residuals, np.log(start), bounds=(-20, most), ftol=1e-5)
    return Achieved(*(float(f"{value:.3g}") for value in np.exp(found.x)))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kernels", help="a CSV file of kernel times")
    parser.add_argument("collectives", help="a CSV file of collectives' times")
    arguments = parser.parse_args()
    samples = read(arguments.kernels, kernel_sample)
    samples += read(arguments.collectives, collective_sample)
    achieved = fit(samples)
    print(achieved, "as in the presets" if achieved == ACHIEVED else "NOT as in the presets")
    by_kind = defaultdict(list)
    for each, error in zip(samples, np.expm1(errors(samples, achieved)), strict=True):
        by_kind[each.kind].append((abs(error), each.seconds >= LONG_SECONDS / 10))
    print("\n| Kind | Times | Median error | Of those over 0.1 ms |\n|---|---|---|---|")
    for kind, pairs in sorted(by_kind.items()):
        every, long = [error for error, _ in pairs], [error for error, is_long in pairs if is_long]
        print(f"| {kind} | {len(every)} | {np.median(every):.0%} | {np.median(long):.0%} |")


if __name__ == "__main__":
    main()
