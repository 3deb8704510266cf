"""Predict other people's runs of transformers on GPUs, and print the errors by source.

    python benchmarks/published.py RUNS.json [--json] [--rows] [--match PATTERN]

Each row is built from its configuration alone, as the reference decoder on meshes, and reported on
a preset. No GPU is needed. docs/timing.md has the keys of a row, and what is assumed for a null.
"""

import argparse
import dataclasses
import functools
import json
import math
import re
import statistics
import sys
import time
from collections import defaultdict
from pathlib import Path

import jax
import optax

import placement as pl
from placement.cost.presets import ACHIEVED
from placement.models import decoder
from placement.models.config import ATTENTION, MLP, Config
from placement.models.training import ADAMW, training_step, with_master_weights
from placement.util.system import collector_paused
from placement.util.text import printable

GIB = 2**30
ACTIVATIONS = {"gpt": "gelu_tanh", "opt": "relu", "bert": "gelu", "llama": "silu"}
WATTS = {"v100": 300, "a100": 400, "h100": 700, "h200": 700, "b200": 1000}
# The first pattern that is found in a row's words decides.
REMATS = {"^none": "none", "^full": "full", "attention|^selective$": "attention", "": "dots"}
SCHEDULES = {
    "zb-?v": "zbv",
    "zb|zero": "zero_bubble",
    "interleaved": "interleaved",
    "gpipe|afab": "gpipe",
    "": "1f1b",
}
# Layers are taken to be spread evenly, unless that is this much slower than the best spread.
IMBALANCE = 1.1


def chosen(patterns, words):
    return next(value for pattern, value in patterns.items() if re.search(pattern, words.lower()))


def config_of(row):
    if row["family"] not in ACTIVATIONS:
        raise ValueError(f"its family is {row['family']!r}; expected one of {list(ACTIVATIONS)}")
    is_llama, head_width = row["family"] == "llama", row["hidden"] // row["heads"]
    is_fused = row.get("flash_attention") and row["dtype"] != "float32"
    return Config(
        layers=row["layers"],
        width=row["hidden"],
        hidden=row["ffn"],
        heads=row["heads"],
        shared_heads=row.get("kv_heads") or row["heads"],
        head_width=head_width,
        words=math.ceil(row["vocab"] / row["tp"]) * row["tp"],
        positions=0 if is_llama else row["seq"],
        rotary=(1.0,) * (head_width // 2) if is_llama else (),
        gated=bool(row.get("gated_ffn", is_llama)),
        activation=ACTIVATIONS[row["family"]],
        norm="rms" if is_llama else "layer",
        biases=frozenset() if is_llama else ATTENTION | MLP,
        causal=row["family"] != "bert",
        tied=bool(row.get("tied_embeddings")),
        dtype=row["dtype"],
        attention="cudnn" if is_fused else "xla",
        remat=chosen(REMATS, row.get("recompute") or "none"),
        lean=True,
    )


def topology_of(row):
    """The GPU's preset, with whatever the row says of its memory, its hosts and their network."""
    name = row["gpu"].lower()
    card = re.sub(r"^(nvidia|tesla) | ", "", re.split(r"-| \(", name)[0])
    size = "-40gb" if (card, row.get("gpu_memory_gb")) == ("a100", 40) else ""
    has_nvlink = "sxm" in name or ("pcie" not in name and row.get("intra_node") == "NVLink")
    topology = pl.Topology.preset(f"{card}{size}-{'nvlink' if has_nvlink else 'pcie'}")
    gpu, host, network = topology.devices["gpu"], topology.host, topology.network
    if stated := re.search(r"([\d.]+) tb/s", name):
        bandwidth = float(stated[1]) * 1e12 * ACHIEVED.memory_efficiency
        gpu = dataclasses.replace(gpu, memory_bandwidth=bandwidth)
    if stated := re.search(r"(\d+) w\b", name):  # Power goes as the cube of the clock.
        clock = min(1, int(stated[1]) / WATTS[card]) ** (1 / 3)
        gpu = dataclasses.replace(gpu, flops={key: clock * peak for key, peak in gpu.flops.items()})
    gpus = row.get("gpus_per_node") or host.gpus
    host = dataclasses.replace(host, gpus=gpus, adapters=min(gpus, host.adapters))
    if gbits := row.get("inter_node_gbit_per_node"):
        bandwidth = gbits * 1e9 / 8 / host.adapters * ACHIEVED.link_efficiency
        network = dataclasses.replace(network, bandwidth=bandwidth)
    devices = {**topology.devices, "gpu": gpu}
    return dataclasses.replace(topology, devices=devices, host=host, network=network)


def axes_of(row):
    """`model` splits the sequence too. An axis of another name splits only what it is told to."""
    sharded = (row.get("shard_group") or row["dp"]) if row.get("zero_stage") == 3 else 1
    layers = "model" if row.get("sequence_parallel") else "tensor"
    sizes = {"data": row["dp"] // sharded, "fsdp": sharded, layers: row["tp"]}
    return {axis: size for axis, size in sizes.items() if size > 1}


def shardings_of(axes):
    """Megatron's, over `tensor`. The other weights follow those that they share dimensions with."""
    if "tensor" not in axes:
        return None
    fsdp = "fsdp" if "fsdp" in axes else None
    return dict.fromkeys(("attention/out", "mlp/down", "words"), jax.P("tensor", fsdp))


def places_of(row, gpus_per_host):
    """Each stage's GPU or mesh. Layers' shards are on neighbouring ranks, and stages furthest."""
    axes, count = axes_of(row), row["dp"] * row["tp"]
    for stage in range(row["pp"]):
        ranks = range(stage * count, (stage + 1) * count)
        gpus = [pl.gpu(rank % gpus_per_host, process=rank // gpus_per_host) for rank in ranks]
        yield pl.Mesh(gpus, **axes) if axes else gpus[0]


def dealt(count, among):
    return [count // among + (number < count % among) for number in range(among)]


def layers_by_stage(row, config):
    """As stated, or else evenly, but for a last stage that its head would make far the slowest."""
    stages, even = row["pp"], dealt(config.layers, row["pp"])
    if stated := row.get("stage_balance"):
        return json.loads(stated) if isinstance(stated, str) else stated
    if stages == 1:
        return even
    attention = 2 * (config.heads + config.shared_heads) * config.head_width + row["seq"]
    head = config.words / (attention + (2 + config.gated) * config.hidden)

    def slowest(counts):
        return max(*counts[:-1], counts[-1] + head)

    spreads = ([*dealt(config.layers - last, stages - 1), last] for last in range(even[-1] + 1))
    best = min(spreads, key=slowest)
    return best if slowest(even) > IMBALANCE * slowest(best) else even


def layout_of(row, config, places, schedule):
    """`group2ctx` and `tags`. Chunks go round the stages, or there and back for a V."""
    stages = len(places)
    chunks = 1 if stages == 1 else 2 if schedule == "zbv" else row.get("interleave") or 1
    shares = [dealt(count, chunks) for count in layers_by_stage(row, config)]
    shares[0].reverse()  # The chunk with the embedding is the short one, as is that with the head.
    group2ctx, counts = {}, {}
    for chunk in range(chunks):
        for stage in range(stages)[:: -1 if schedule == "zbv" and chunk else 1]:
            group = f"s{len(group2ctx)}"
            group2ctx[group], counts[group] = places[stage], shares[stage][chunk]
    tags = decoder.tags(counts) | {"layers": {group: n for group, n in counts.items() if n}}
    return group2ctx, tags


def step_of(row, **placement):
    """What the row timed, placed so, and its arguments."""
    config, place = config_of(row), functools.partial(pl.jit, **placement)
    params = decoder.shapes(config, config.dtype)
    tokens = jax.ShapeDtypeStruct((row["global_batch"], row["seq"]), "int32")
    if row["timed"] == "forward":
        return place(functools.partial(decoder.forward, config)), (params, tokens)
    if row["timed"] == "forward_backward":
        loss = functools.partial(decoder.loss, config)
        return place(jax.value_and_grad(loss)), (params, tokens, tokens)
    optimizer = optax.sgd(1e-4) if row.get("optimizer") == "sgd" else ADAMW
    optimizer = optimizer if config.dtype == "float32" else with_master_weights(optimizer)
    function = place(training_step(config, optimizer), donate_argnums=(0, 1))
    return function, (params, jax.eval_shape(optimizer.init, params), tokens, tokens)


def precision_of(row):
    is_exact = row["dtype"] == "float32" and row.get("tf32") is False
    return jax.default_matmul_precision("highest" if is_exact else None)


def report_of(row):
    config, topology = config_of(row), topology_of(row)
    places = list(places_of(row, topology.host.gpus))
    is_interleaved = (row.get("interleave") or 1) > 1
    schedule = chosen(SCHEDULES, row.get("schedule") or "interleaved" * is_interleaved)
    group2ctx, tags = layout_of(row, config, places, schedule)
    options = pl.Options(
        microbatches=row["microbatches"],
        schedule=schedule,
        shardings=shardings_of(axes_of(row)),
        shard_optimizer=row["timed"] == "step"
        and row["dp"] > 1
        and row.get("zero_stage") in (1, 2),
    )
    function, arguments = step_of(
        row, group2ctx=group2ctx, ctx=places[0], options=options, tags=tags
    )
    with precision_of(row):
        return function.report(*arguments).on(topology)


@collector_paused()
def predict(row):
    """A row that cannot be built has no figures, and says why on the standard error."""
    try:
        report = report_of(row).to_dict()
    except (pl.PlacementError, ValueError, KeyError, TypeError, NotImplementedError) as error:
        print(f"Cannot build {row.get('id')!r}: {error!r}", file=sys.stderr)
        return {"id": row.get("id"), "step_seconds": None, "peak_bytes": None}
    peak = max(device["peak_bytes"] for device in report["devices"].values())
    return {"id": row.get("id"), "step_seconds": report["step_seconds"], "peak_bytes": peak}


def errors_of(row, prediction):
    """The relative errors, ours and the rival's, of whatever was measured."""
    peak = prediction["peak_bytes"]
    figures = {
        "time": (prediction["step_seconds"] or math.inf, row.get("step_seconds")),
        "rival time": (row.get("rival_step_seconds"), row.get("step_seconds")),
        "memory": (peak / GIB if peak else math.inf, row.get("peak_memory_gib")),
        "rival memory": (row.get("rival_peak_memory_gib"), row.get("peak_memory_gib")),
    }
    return {key: told / seen - 1 for key, (told, seen) in figures.items() if told and seen}


def summary(name, errors):
    """A line of the table, for some rows' errors."""

    def cell(key, statistic=statistics.median):
        sizes = [abs(each[key]) for each in errors if key in each]
        return f"{statistic(sizes):.1%}" if sizes else ""

    cells = (
        *(name, str(len(errors)), cell("time"), cell("time", statistics.mean)),
        cell("time", lambda sizes: statistics.mean(size <= 0.3 for size in sizes)),
        *(cell("rival time", statistics.mean), cell("memory"), cell("rival memory")),
    )
    return f"| {' | '.join(cells)} |"


def contests(rows, predictions):
    """A table's lines: in each contest, what the layout that is predicted fastest really took."""
    entries, losses = defaultdict(list), []
    for row, prediction in zip(rows, predictions, strict=True):
        if row.get("contest") and row.get("step_seconds"):
            predicted = prediction["step_seconds"] or math.inf
            entries[str(row["contest"])].append(
                (predicted, row["step_seconds"], str(row.get("id")))
            )
    if entries:
        yield (
            "\n| Contest | Runs | Predicted fastest | Slower than the fastest |\n"
            + "|---" * 4
            + "|"
        )
    for name, own in entries.items():
        # A tie, as between rows that cannot be built, goes to the slower.
        _, measured, winner = min(own, key=lambda entry: (entry[0], -entry[1]))
        losses.append(measured / min(entry[1] for entry in own) - 1)
        yield printable(f"| {name} | {len(own)} | {winner} | {losses[-1]:.1%} |")
    if entries:
        yield f"| Mean | | | {statistics.mean(losses):.1%} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("runs", type=Path, help="a JSON list of runs")
    parser.add_argument("--json", action="store_true", help="print only the predictions")
    parser.add_argument("--rows", action="store_true", help="print each row's errors too")
    parser.add_argument("--match", default="", help="only the rows with this pattern in their id")
    arguments = parser.parse_args()
    try:
        rows = json.loads(arguments.runs.read_bytes())
        rows = [row for row in rows if re.search(arguments.match, str(row.get("id")))]
    except (OSError, ValueError, TypeError, AttributeError, re.error) as error:
        parser.error(f"cannot read a list of runs from {str(arguments.runs)!r}: {error}")
    if arguments.json:
        print(json.dumps([predict(row) for row in rows], indent=1))
        return
    by_source, predictions = defaultdict(list), []
    for row in rows:
        start = time.process_time()
        predictions.append(predict(row))
        errors = errors_of(row, predictions[-1])
        by_source[printable(str(row.get("source")))].append(errors)
        if arguments.rows:
            said = ", ".join(f"{key} {error:+.1%}" for key, error in errors.items())
            print(f"{row.get('id')!r}: {said} ({time.process_time() - start:.0f} s)", flush=True)
    print(
        "| Source | Runs | Time, median | Mean | Within 30% | Rival's mean | Memory, median "
        "| Rival's median |\n" + "|---" * 8 + "|"
    )
    for source, errors in by_source.items():
        print(summary(source, errors))
    print(summary("All", [each for errors in by_source.values() for each in errors]))
    for line in contests(rows, predictions):
        print(line)


if __name__ == "__main__":
    main()
