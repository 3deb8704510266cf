"""Show whether memory stays flat over many steps, whether or not the caller waits for them."""

import argparse

import harness
from workloads import WORKLOADS, training_step


def measure(name, steps, waits):
    """Peak memory after 1%, 10%, 50% and all of the steps, in a process of its own."""
    import jax

    import placement as pl

    executor = WORKLOADS[name].bind(pl, WORKLOADS[name].values())
    step = training_step(executor) if waits else executor.forward_backward
    peaks, arrays, done = [], [], 0
    for percent in (1, 10, 50, 100):
        while done < steps * percent / 100:
            step()
            done += 1
        peaks.append(f"{harness.peak_mebibytes():.1f}")
        arrays.append(len(jax.live_arrays()))
    pl.nd.waitall()
    return ["waits" if waits else "never waits", *peaks, f"{arrays[0]}, then {arrays[-1]}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=harness.count, default=10_000)
    parser.add_argument("--workload", choices=WORKLOADS, default="small-mlp")
    options = parser.parse_args()
    rows = [
        harness.in_new_process(measure, options.workload, options.steps, waits)
        for waits in (True, False)
    ]
    harness.print_table(
        f"Peak resident memory in MiB, over {options.steps} steps of {options.workload}",
        ["The caller", "After 1%", "10%", "50%", "100%", "Live arrays"],
        rows,
    )


if __name__ == "__main__":
    main()
