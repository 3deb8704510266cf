"""Time the report of a training step of a 70-billion-parameter transformer on eight GPUs."""

import argparse
import time

import harness
import jax
from transformer import Transformer

import placement as pl


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=harness.count, default=80)
    parser.add_argument("--show", action="store_true", help="print the report too")
    options = parser.parse_args()
    model = Transformer(8, options.layers, 8192, 28672, 64, 8, 128256, "bfloat16")
    group2ctx = {f"stage{stage}": pl.gpu(stage) for stage in range(model.stages)}
    params, state = model.shapes()
    tokens = jax.ShapeDtypeStruct((1, 4096), "int32")

    start, start_of_work = time.perf_counter(), time.process_time()
    step = pl.jit(model.step, group2ctx, donate_argnums=(0, 1))
    text = str(step.report(params, state, tokens, tokens))
    seconds, work = time.perf_counter() - start, time.process_time() - start_of_work

    if options.show:
        print(text)
    billions = sum(leaf.size for leaf in jax.tree.leaves(params)) / 1e9
    harness.print_table(
        "Tracing, planning and writing out the report, with AdamW and clipping.",
        ["Layers", "Parameters, billions", "Time, s", "CPU time, s", "Peak memory, MiB"],
        [
            [
                model.layers,
                *(f"{n:.1f}" for n in (billions, seconds, work, harness.peak_mebibytes())),
            ]
        ],
    )


if __name__ == "__main__":
    main()
