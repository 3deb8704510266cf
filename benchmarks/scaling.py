"""Show how loading, shape inference and the report grow with the number of operators."""

import argparse
import gc
import tempfile
import tracemalloc

import harness
from workloads import Mlp

import placement as pl


def tasks(operators, folder):
    """What is measured, on an MLP with this many operators, half on each of two GPUs."""
    model, path = Mlp(width=16, batch=4, layers=operators // 2), f"{folder}/{operators}-symbol.json"
    net = model.loss(pl)
    net.save(path)
    groups = {"front": pl.gpu(0), "back": pl.gpu(1)}
    return {
        "load": lambda: pl.sym.load(path),
        "infer_shape": lambda: net.infer_shape(**model.fed),
        "cost_report": lambda: str(pl.cost_report(net, model.fed, group2ctx=groups)),
    }


def seconds(task):
    gc.collect()
    return harness.timed(task)


def mebibytes(task):
    """The peak of what Python and NumPy allocate. Tracing is slow, so this run is not timed."""
    tracemalloc.start()
    task()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak / 2**20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--operators", type=harness.count, nargs=2, default=(2000, 20_000))
    parser.add_argument("--rounds", type=harness.count, default=1)
    options = parser.parse_args()

    rows = []
    with tempfile.TemporaryDirectory() as folder:
        small, large = (tasks(operators, folder) for operators in options.operators)
        for name in small:
            small[name]()  # Each distinct operator is traced once, whatever the size.
            pair = {"small": small[name], "large": large[name]}
            times = harness.take_turns(pair, options.rounds, seconds)
            less, more = map(mebibytes, pair.values())
            memory = [f"{figure:.1f}" for figure in (less, more, more / less)]
            growth = harness.ratio(times["large"], times["small"])
            rows.append([name, *map(harness.milliseconds, times.values()), growth, *memory])
    few, many = options.operators
    harness.print_table(
        f"{few} against {many} operators: linear growth is {many / few:g}",
        ["Task", f"{few}, ms", f"{many}, ms", "Growth", f"{few}, MiB", f"{many}, MiB", "Growth"],
        rows,
    )


if __name__ == "__main__":
    main()
