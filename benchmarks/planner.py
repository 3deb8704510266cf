"""Plan large decoders with `auto_place`, and set its layouts beside those of published runs.

    python benchmarks/planner.py [--runs RUNS.json] [--compiled]

No GPU is needed. Times are this process's CPU seconds, tracing included, at the default time limit.
"""

import argparse
import json
import time
from pathlib import Path

import harness
import jax
import published

import placement as pl
from placement.models import decoder
from placement.models.config import Config
from placement.models.steps import abstract_step
from placement.models.training import ADAMW, with_master_weights

GIB, LENGTH = 2**30, 4096
# Llama 3's layers, width, MLP and heads; then the GPUs, and the sequences in a step.
MODELS = {
    "8B": ((32, 4096, 14336, 32), 8, 32),
    "70B": ((80, 8192, 28672, 64), 64, 128),
    "405B": ((126, 16384, 53248, 128), 1024, 1024),
}


def config_of(name):
    sizes = MODELS[name][0]
    return Config(*sizes, shared_heads=8, head_width=128, words=128256, rotary=(1.0,) * 64)


def as_a_list(config, batch):
    """The same step, with a Python list of layers and no scan."""
    config = config.but(dtype="bfloat16", attention="cudnn", lean=True)
    optimizer = with_master_weights(ADAMW)

    def loss(params, tokens, labels):
        x = params["embed"]["words"][tokens]
        for layer in params["layers"]:
            x += decoder._attention(config, layer["attention"], x, None, 0)[0]
            x += decoder._mlp(config, layer["mlp"], x)
        scores = jax.nn.log_softmax(decoder._head(config, params, x))
        return -jax.numpy.take_along_axis(scores, labels[..., None], -1).mean()

    def step(params, state, tokens, labels):
        value, gradients = jax.value_and_grad(loss)(params, tokens, labels)
        updates, state = optimizer.update(gradients, state, params)
        return jax.tree.map(lambda p, u: (p + u).astype(p.dtype), params, updates), state, value

    params = decoder.shapes(config, config.dtype)
    layer = jax.tree.map(lambda leaf: leaf.update(shape=leaf.shape[1:]), params["layers"])
    params["layers"] = [layer] * config.layers
    tokens = jax.ShapeDtypeStruct((batch, LENGTH), "int32")
    arguments = params, jax.eval_shape(optimizer.init, params), tokens, tokens
    return pl.jit(step, donate_argnums=(0, 1)), arguments


def peak(report):
    return max(device["peak_bytes"] for device in report.to_dict()["devices"].values())


def planned(name, is_list, compiles):
    config, (_, count, batch) = config_of(name), MODELS[name]
    step, args = as_a_list(config, batch) if is_list else abstract_step(config, batch, LENGTH)
    gpus, start = [pl.gpu(number) for number in range(count)], time.process_time()
    best = pl.auto_place(step, args=args, devices=gpus, topology="h100-nvlink")
    seconds, choice = time.process_time() - start, best.alternatives[0]
    compiled = f"{peak(best.report.compiled()) / GIB:.1f}" if compiles else ""
    return [
        *(name + ", as a list" * is_list, str(count), f"{seconds:.0f}", choice.layout),
        *(f"{choice.step_seconds:.2f}", f"{best.lower_bound_seconds:.2f}", f"{choice.mfu:.0%}"),
        *(f"{choice.peak_bytes / GIB:.1f}", compiled),
    ]


def against_experts(row):
    """The row's own model and recomputation, in as much memory as its GPUs or its layout have."""
    theirs, topology = published.report_of(row), published.topology_of(row)
    hosts = topology.host.gpus
    gpus = [pl.gpu(rank % hosts, process=rank // hosts) for rank in range(row["gpus"])]
    limit = max(peak(theirs), topology.devices["gpu"].memory_bytes)
    function, args = published.step_of(row)
    with published.precision_of(row):
        best = pl.auto_place(
            function,
            args=args,
            devices=gpus,
            topology=topology,
            options=pl.Options(memory_limit=limit),
            max_microbatches=max(64, row["microbatches"]),
        )
    ratio = best.report.step_seconds / theirs.step_seconds
    layout = f"dp={row['dp']} tp={row['tp']} pp={row['pp']}"
    return [row["id"], str(row["gpus"]), layout, best.alternatives[0].layout, f"{ratio:.3f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=Path, help="a JSON list of runs, as published.py takes")
    parser.add_argument("--every", type=harness.count, default=4, help="take one run in so many")
    parser.add_argument("--compiled", action="store_true", help="compile the 70B for its peak")
    options = parser.parse_args()
    if options.runs:
        rows = [row for row in json.loads(options.runs.read_bytes()) if row["gpus"] >= 8]
        table = [against_experts(row) for row in rows[:: options.every]]
        columns = ["Run", "GPUs", "Theirs", "Ours", "Simulated step, ours over theirs"]
        harness.print_table("Against the experts' layouts", columns, table)
        print(f"No slower in {sum(float(each[-1]) <= 1 for each in table)} of {len(table)}.")
        return
    cases = [*((name, False) for name in MODELS), ("8B", True)]
    harness.print_table(
        f"Training on H100s, {LENGTH} tokens a sequence",
        [
            "Model",
            "GPUs",
            "Search, s",
            "Layout",
            "Step, s",
            "Bound",
            "MFU",
            "Peak, GiB",
            "Compiled",
        ],
        [planned(*case, options.compiled and case[0] == "70B") for case in cases],
    )


if __name__ == "__main__":
    main()
