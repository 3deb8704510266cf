"""Models that are bigger than the device: run under a quarter of their size, and 70B on one H100.

    python benchmarks/offload.py              # both; the second needs the `cuda` extra, but no GPU
    python benchmarks/offload.py --only quarter

The first counts JAX's live arrays in the device's own memory at every launch, and adds XLA's
scratch. The second compiles for an H100, and its times are simulated.
"""

import argparse
import functools
import time

import jax
import numpy as np
from harness import print_table
from live_memory import Meter

import placement as pl
from placement.cost.topology import device_in, host_route
from placement.models import decoder
from placement.models.config import from_hugging_face
from placement.models.generation import generate
from placement.models.training import ADAMW, training_step
from placement.options import OFFLOAD_NAMES

MIB, GIB = 2**20, 2**30


def llama(layers, width, hidden, heads, shared_heads, words):
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": hidden}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": shared_heads}
    return from_hugging_face({"model_type": "llama", "vocab_size": words, **sizes})


def nbytes(tree):
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def largest_difference(ours, theirs):
    pairs = zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True)
    return max(np.abs(np.asarray(a, float) - np.asarray(b, float)).max() for a, b in pairs)


def quarter(config, trains):
    """A row for generating, or for training with AdamW, under a quarter of the weights' size."""
    weights = nbytes(decoder.shapes(config))
    kinds = OFFLOAD_NAMES if trains else ("parameters",)
    options = pl.Options(offload=kinds, memory_limit=weights // 4)
    tokens = np.random.default_rng(0).integers(config.words, size=(2, 32), dtype=np.int32)

    def create():
        params = decoder.init(config, jax.random.key(0))
        return (params, ADAMW.init(params))[: 1 + trains]

    function = training_step(config) if trains else functools.partial(generate, config, count=8)
    batch = [tokens] * (1 + trains)
    placed = pl.jit(function, options=options, donate_argnums=(0, 1) if trains else ())
    meter = Meter()
    held = placed.initialize(create, *batch)
    start, results = jax.tree.map(np.array, held), []

    def step():
        nonlocal held
        results[:] = [jax.block_until_ready(placed(*held, *batch))]
        held = results[0][:2] if trains else held

    peak = meter.peak(step)["cpu(0)"]
    report = placed.report(*held, *batch).to_dict()
    plain = jax.jit(function)
    expected = plain(*start, *batch)
    expected = plain(*expected[:2], *batch) if trains else expected
    sizes = [weights, options.memory_limit, peak, report["devices"]["cpu(0)"]["peak_bytes"]]
    sizes += [report["offload"]["host_peak_bytes"], report["totals"]["host_gpu_bytes"]]
    error = largest_difference(results[0], expected)
    return ["AdamW" if trains else "generate", *(f"{n / MIB:.2f}" for n in sizes), f"{error:.0e}"]


def seventy_billion(name, rows, length, limit):
    """A row for reading `length` tokens in each of `rows`. One token follows a cache of 1,024."""
    config = llama(80, 8192, 28672, 64, 8, 128_256).but(dtype="bfloat16")
    params = decoder.shapes(config, "bfloat16")
    tokens = jax.ShapeDtypeStruct((rows, length), "int32")
    if length == 1:
        cache = jax.eval_shape(lambda: decoder.empty_cache(config, rows, 1024))
        arguments, donated = (params, cache, tokens, jax.ShapeDtypeStruct((), "int32")), 1
        function = functools.partial(decoder.extend, config)
    else:
        arguments, donated = (params, tokens), ()

        def function(params, tokens):
            return decoder.forward(config.but(attention="cudnn"), params, tokens).argmax(-1)

    def report(**options):
        placed = pl.jit(function, None, pl.gpu(0), pl.Options(**options), donate_argnums=donated)
        return placed.report(*arguments).on(topology)

    topology = pl.Topology.preset("h100-nvlink")
    limit = limit and device_in(topology, pl.gpu(0)).memory_bytes
    began = time.process_time()
    planned = report(offload="parameters", memory_limit=limit or None)
    planning = time.process_time() - began
    found, resident = planned.compiled().to_dict(), report().step_seconds
    moved = found["totals"]["host_gpu_bytes"]
    link = moved / host_route(topology, pl.gpu(0), True).link.bandwidth
    sizes = (limit, found["devices"]["gpu(0)"]["peak_bytes"], moved)
    times = (resident, link, found["step_seconds"])
    return [
        name,
        *(f"{n / GIB:.1f}" if n else "none" for n in sizes),
        *(f"{seconds:.3f}" for seconds in times),
        f"{found['step_seconds'] / max(resident, link):.3f}",
        f"{planning:.1f}",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=["quarter", "70b"])
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--width", type=int, default=256)
    options = parser.parse_args()
    pl.cpu(0)
    if options.only != "70b":
        config = llama(options.layers, options.width, 4 * options.width, 4, 4, 1024)
        columns = ["Step", "Weights, MiB", "Limit", "Measured peak", "Reported", "On the host"]
        rows = [quarter(config, trains) for trains in (False, True)]
        title = f"{options.layers} layers of width {options.width}, JAX {jax.__version__}"
        print_table(title, [*columns, "Moved", "Difference from jax.jit"], rows)
    if options.only != "quarter":
        cases = [("4 x 8,192 tokens", 4, 8192), ("a token for 8 texts", 8, 1)]
        rows = [seventy_billion(*case, limit) for case in cases for limit in (True, False)]
        columns = ["Step", "Limit, GiB", "Compiled peak", "Fetched", "Resident, s", "Link"]
        columns += ["Offloaded", "Over the larger", "Planning, s"]
        print_table("Llama 3 70B in bfloat16 on one H100, simulated", columns, rows)


if __name__ == "__main__":
    main()
