"""Time a two-stage pipeline in two processes, with a core each, against one process on one core."""

import argparse
import json
import os
import statistics
import subprocess
import sys

import harness
import jax

import placement as pl

ONE, ONE_IN_PARTS, TWO = "One core, whole batch", "One core, micro-batches", "Two processes"


def model(layers, width):
    net = pl.sym.Variable("data")
    for layer in range(layers):
        with pl.AttrScope(ctx_group=f"stage{2 * layer // layers}"):
            net = pl.sym.FullyConnected(
                net, num_hidden=width, no_bias=True, name=f"fc{layer}"
            ).tanh()
    with pl.AttrScope(ctx_group="stage1"):
        return pl.sym.MakeLoss(net.square().sum(axis=1))


def member(options):
    """One process of a contender. It prints its figures as a line of JSON."""
    jax.distributed.initialize()
    net = model(options.layers, options.width)
    weights = [name for name in net.list_arguments() if name != "data"]
    exe = net.simple_bind(
        pl.cpu(0),
        group2ctx={"stage0": pl.cpu(0), "stage1": pl.cpu(0, process=jax.process_count() - 1)},
        grad_req=dict.fromkeys(weights, "write"),
        options=pl.Options(microbatches=1 if options.member == ONE else options.microbatches),
        data=(options.rows * options.microbatches, options.width),
    )
    for array in exe.arg_arrays:
        pl.nd.random.normal(scale=options.width**-0.5, out=array)

    def step():
        exe.forward_backward()
        for name in weights:
            exe.grad_dict[name].wait_to_read()
        pl.fetch([])  # A step is over when it is over in every process.

    step()
    seconds = statistics.median(harness.timed(step) for _ in range(options.steps))
    figures = {"seconds": seconds, "mebibytes": harness.peak_mebibytes()}
    if options.member == TWO:
        report = exe.report() if options.topology is None else exe.report().on(options.topology)
        figures["predicted"] = report.timed().to_dict()["step_seconds"]
    print("figures", json.dumps(figures))


def measure(name):
    """The figures of each process of a contender."""
    count = 2 if name == TWO else 1
    cores = sorted(os.sched_getaffinity(0))[:count]
    launch = [sys.executable, "-m", "placement", "launch", "-n", str(count)]
    printed = subprocess.run(
        [*launch, __file__, *sys.argv[1:], "--member", name],
        stdout=subprocess.PIPE,
        text=True,
        check=True,
        preexec_fn=lambda: os.sched_setaffinity(0, cores),
    ).stdout
    lines = sorted(line for line in printed.splitlines() if "] figures " in line)
    return [json.loads(line.partition("figures")[2]) for line in lines]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default, meaning in (
        ("layers", 12, "matrix products, half of them in each stage"),
        ("width", 1024, "the size of each matrix"),
        ("rows", 256, "the rows of a micro-batch"),
        ("microbatches", 16, "the micro-batches of a step"),
        ("steps", 3, "timed steps in each turn"),
        ("rounds", 3, "turns for each contender"),
    ):
        parser.add_argument(f"--{name}", type=harness.count, default=default, help=meaning)
    parser.add_argument("--topology", help="a preset or a file, for the prediction")
    parser.add_argument("--member", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.member:
        member(options)
        return
    if harness.cores() < 2 or options.layers < 2 or not hasattr(os, "sched_setaffinity"):
        parser.error("this needs two layers, two cores, and a system that can assign cores")

    names = (ONE, ONE_IN_PARTS, TWO)
    turns = harness.take_turns({name: name for name in names}, options.rounds, measure)
    times = {name: [turn[0]["seconds"] for turn in turns[name]] for name in names}
    rows = []
    for name in names:
        peaks = [max(each["mebibytes"] for each in own) for own in zip(*turns[name], strict=True)]
        memory = " and ".join(f"{peak:.0f}" for peak in peaks)
        slower = harness.ratio(times[name], times[TWO])
        rows.append([name, harness.milliseconds(times[name]), slower, memory])
    harness.print_table(
        f"{options.layers} layers of {options.width}, "
        f"{options.microbatches} micro-batches of {options.rows}",
        ["Contender", "Step, ms", "Time over that of two", "Peak of each process, MiB"],
        rows,
    )
    predicted = [turn[0]["predicted"] for turn in turns[TWO]]
    print(f"Predicted over measured, for two processes: {harness.ratio(predicted, times[TWO])}")


if __name__ == "__main__":
    main()
