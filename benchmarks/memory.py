"""Measure what schedules, recomputation and memory limits do to memory, and what "sqrt" costs.

Activation memory is the measured peak, less the arguments and states. It so includes the gradients
that exist by then, which understates what recomputation saves.
"""

import harness
import numpy as np
from live_memory import Meter
from workloads import training_step

import placement as pl

MIB = 2**20


def dense(x, width):
    return pl.sym.tanh(pl.sym.FullyConnected(x, num_hidden=width))


def convolution(x, filters):
    x = pl.sym.Convolution(x, num_filter=filters, kernel=(3, 3), pad=(1, 1))
    return pl.sym.relu(pl.sym.BatchNorm(x, fix_gamma=False))


def bind(layer, depth, shape, devices=1, **options):
    """`depth` layers, in equal runs on so many devices, with a loss for each row."""
    x = pl.sym.Variable("data")
    for number in range(depth):
        with pl.AttrScope(ctx_group=str(number * devices // depth)):
            x = layer(x, shape[1])
    with pl.AttrScope(ctx_group=str(devices - 1)):
        net = pl.sym.MakeLoss(pl.sym.mean(pl.sym.square(x), axis=0, exclude=True))
    executor = net.simple_bind(
        pl.cpu(0),
        {name: "write" for name in net.list_arguments() if name != "data"},
        group2ctx={str(number): pl.cpu(number) for number in range(devices)},
        options=pl.Options(**options),
        data=shape,
    )
    generator = np.random.default_rng(0)
    for array in executor.arg_arrays:
        array[:] = (generator.standard_normal(array.shape) / shape[1] ** 0.5).astype(np.float32)
    return executor


def measure(*model, **options):
    """On the first device: the measured peak and its activations, and the report's figures."""
    meter = Meter()
    executor = bind(*model, **options)
    peak = meter.peak(executor.forward_backward)["cpu(0)"]
    arrays = [*executor.arg_arrays, *executor.aux_arrays]
    fixed = sum(4 * array.size for array in arrays if array.context == pl.cpu(0))
    return peak, peak - fixed, executor.report().to_dict()["devices"]["cpu(0)"]


def schedules(options):
    counts, rows = (2, 4, 8, 16), []
    for schedule in ("gpipe", "1f1b", "zero_bubble"):
        runs = (
            measure(dense, 16, (1024 * m, 64), 2, microbatches=m, schedule=schedule) for m in counts
        )
        rows.append([schedule, *(f"{activations / MIB:.2f}" for _, activations, _ in runs)])
    harness.print_table(
        "Activation memory in MiB on the first of two stages of 8 layers, 1,024 rows a micro-batch",
        ["Schedule", *(f"m = {m}" for m in counts)],
        rows,
    )


def sqrt(options):
    model, policies = (dense, 64, (2048, 128)), (None, "sqrt")
    measured = {policy: measure(*model, recompute=policy) for policy in policies}
    rows = [
        [policy, f"{size / MIB:.1f}", f"{measured[None][1] / size:.2f}", f"{load['flops']:.3g}"]
        for policy, (_, size, load) in measured.items()
    ]
    columns = ["recompute", "Activations, MiB", "Times less", "FLOPs"]
    if not options.untimed:
        steps = {policy: training_step(bind(*model, recompute=policy)) for policy in policies}
        times = harness.compare(steps, options)
        columns += ["Step, ms", "Times as long"]
        for row, each in zip(rows, times.values(), strict=True):
            row += [harness.milliseconds(each), harness.ratio(each, times[None])]
    harness.print_table("64 dense layers of 128, with 2,048 rows", columns, rows)


def limits(options):
    rows = []
    for name, model, settings in (
        ("32 dense layers", (dense, 32, (4096, 64)), {}),
        ("16 convolutions", (convolution, 16, (16, 16, 32, 32)), {}),
        ("2 stages, m = 4", (dense, 32, (8192, 64), 2), {"microbatches": 4}),
    ):
        free, _, plain = measure(*model, **settings)
        for limit in (None, *(int(share * free) for share in (0.9, 0.75, 0.6))):
            try:
                peak, _, load = measure(*model, memory_limit=limit, **settings)
            except pl.PlacementError:
                rows.append([name, f"{limit / MIB:.2f}", "refused", "", ""])
                continue
            sizes = (f"{n / MIB:.2f}" if n else "none" for n in (limit, peak, load["peak_bytes"]))
            rows.append([name, *sizes, f"{load['flops'] / plain['flops'] - 1:.0%}"])
    harness.print_table(
        "The first device's peak under a limit, in MiB",
        ["Model", "memory_limit", "Measured", "Reported", "More FLOPs"],
        rows,
    )


def main():
    parts = {part.__name__: part for part in (schedules, sqrt, limits)}
    parser = harness.parser(__doc__, seconds=0.5)
    parser.add_argument("--only", choices=parts, help="one table, and not all three")
    parser.add_argument("--untimed", action="store_true", help="for a busy machine")
    options = parser.parse_args()
    for name in [options.only] if options.only else parts:
        parts[name](options)


if __name__ == "__main__":
    main()
