"""What to run on a machine with a GPU: the answers, and predicted beside measured time and memory.

    python benchmarks/on_gpu.py
    PLACEMENT_GPUS_ON_CPU=1 python benchmarks/on_gpu.py   # The same, small, with no GPU.

It calibrates, and then takes a decoder's gradient under several placements and with one `jax.jit`.
Each has a process of its own, since a GPU's record of its peak cannot be reset. The exit status is
1 if an answer differs.
"""

import argparse
import functools
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
from harness import in_new_process, milliseconds, print_table, turn
from live_memory import Meter

import placement as pl
from placement.cli.probes import calibrate
from placement.devices import device_of
from placement.models import decoder
from placement.models.config import Config

# A GPU multiplies float32 as TF32, which has ten bits, and a CPU does not.
TOLERANCE = 0.02
# A configuration, and the rows and the length of a batch. The larger fits in a card of 16 GB.
LARGE = Config(4, 1024, 2816, 16, 4, 64, 16_384, positions=512), (8, 512)
SMALL = Config(2, 64, 128, 4, 2, 16, 256, positions=32), (8, 32)
# The GPUs of each placement, the places of the embedding and of each half, and its options.
PLACEMENTS = {
    "one GPU": (1, lambda: [pl.gpu(0)] * 3, {}),
    "offloaded": (1, lambda: [pl.gpu(0)] * 3, {"offload": ("parameters", "activations")}),
    "table on the CPU": (1, lambda: [pl.cpu(0), pl.gpu(0), pl.gpu(0)], {"microbatches": 2}),
    "pipeline": (2, lambda: [pl.gpu(0), pl.gpu(0), pl.gpu(1)], {"microbatches": 4}),
    "fsdp mesh": (2, lambda: [pl.Mesh([pl.gpu(0), pl.gpu(1)], fsdp=2)] * 3, {}),
}


def look_around():
    """The kind of `gpu(0)`, and whether there is a second."""
    kind = device_of(pl.gpu(0)).device_kind
    try:
        device_of(pl.gpu(1))
    except pl.PlacementError:
        return kind, 1
    return kind, 2


def save_calibration(path):
    topology, error = calibrate()
    topology.save(path)
    return error


def measure(name, topology, seconds):
    """A row of the table, and whether the answer is that of `jax.jit`."""
    _, places, chosen = PLACEMENTS[name]
    group2ctx, gpu = dict(zip(("table", "front", "back"), places(), strict=True)), pl.gpu(0)
    device = device_of(gpu)
    config, batch = SMALL if device.platform == "cpu" else LARGE
    loss = functools.partial(decoder.loss, config)
    generator = np.random.default_rng(0)
    tokens = generator.integers(config.words, size=(2, *batch), dtype=np.int32)
    params = jax.tree.map(
        lambda each: (each.ndim < 2) + 0.02 * generator.standard_normal(each.shape, np.float32),
        decoder.shapes(config),
    )
    tags = {**decoder.tags(["front", "back"]), "embed": "table"}
    options = pl.Options(**chosen)
    placed = pl.value_and_grad(loss, group2ctx, tags=tags, options=options)
    estimate = placed.report(params, *tokens).on(topology).to_dict()

    meter, given = Meter(), placed.place(params, *tokens)

    def step():
        return jax.block_until_ready(placed(*given))

    ours = turn(step, seconds)
    compiled = placed.report(*given).to_dict()
    peak = (device.memory_stats() or {}).get("peak_bytes_in_use")
    if peak is None and not isinstance(group2ctx["front"], pl.Mesh):
        peak = meter.peak(step)[str(gpu)]
    found = jax.tree.map(np.asarray, step())

    plain = jax.jit(jax.value_and_grad(loss))
    whole = jax.device_put((params, *tokens), device)
    theirs = turn(lambda: jax.block_until_ready(plain(*whole)), seconds)
    pairs = zip(*map(jax.tree.leaves, (found, jax.device_get(plain(*whole)))), strict=True)
    error = np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs])

    times = (milliseconds([each]) for each in (estimate["step_seconds"], ours, theirs))
    peaks = [*(each["devices"][str(gpu)]["peak_bytes"] for each in (estimate, compiled)), peak]
    sizes = (f"{each / 2**20:,.1f}" if each else "unknown" for each in peaks)
    return [name, f"{error:.1e}", *times, *sizes], bool(error <= TOLERANCE)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--topology", help="a preset or a file, to use without calibrating")
    parser.add_argument("--seconds", type=float, default=2.0, help="for timing each step")
    options = parser.parse_args()
    try:
        kind, gpus = in_new_process(look_around)
        with tempfile.TemporaryDirectory() as folder:
            topology = options.topology or Path(folder, "calibrated.toml")
            if not options.topology:
                print(f"Calibrating on {kind}...", flush=True)
                print(
                    f"The fit's median error is {in_new_process(save_calibration, topology):.0%}."
                )
            names = [name for name, (needs, *_) in PLACEMENTS.items() if needs <= gpus]
            results = [in_new_process(measure, name, topology, options.seconds) for name in names]
    except pl.PlacementError as error:
        sys.exit(str(error))
    columns = ["Placement", "Error", "Predicted, ms", "Measured", "jax.jit"]
    columns += ["Estimated peak, MiB", "Compiled", "Measured"]
    print_table(f"JAX {jax.__version__} on {kind}", columns, [row for row, _ in results])
    if wrong := [row[0] for row, is_right in results if not is_right]:
        sys.exit(f"The answer differs from that of jax.jit under: {', '.join(wrong)}.")


if __name__ == "__main__":
    main()
