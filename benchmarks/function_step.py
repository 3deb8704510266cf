"""Time a transformer's training step over two devices against one `jax.jit` on one device."""

import harness
import jax
import numpy as np
from transformer import Transformer

import placement as pl


def stepper(step, params, state, *batch):
    """A function that takes one more step and waits for it."""

    def advance():
        nonlocal params, state
        params, state, _ = jax.block_until_ready(step(params, state, *batch))

    return advance


def main():
    parser = harness.parser(__doc__, seconds=1.0)
    for name, default in (("layers", 4), ("width", 256), ("batch", 8), ("length", 128)):
        parser.add_argument(f"--{name}", type=harness.count, default=default)
    options = parser.parse_args()
    group2ctx = {"stage0": pl.cpu(0), "stage1": pl.cpu(1)}
    model = Transformer(2, options.layers, options.width, 4 * options.width, 4, 4, 1024)

    rng = np.random.default_rng(0)
    params, state = model.shapes()
    params = jax.tree.map(lambda s: rng.normal(0, 0.02, s.shape).astype(s.dtype), params)
    state = jax.tree.map(lambda s: np.zeros(s.shape, s.dtype), state)
    batch = rng.integers(model.words, size=(2, options.batch, options.length), dtype=np.int32)
    arguments = params, state, *batch

    placed = pl.jit(model.step, group2ctx, donate_argnums=(0, 1))
    plain = jax.jit(model.step, donate_argnums=(0, 1))
    steps = {
        "placed": stepper(placed, *placed.place(*arguments)),
        "plain": stepper(plain, *jax.tree.map(jax.numpy.array, arguments)),
    }
    times = harness.compare(steps, options)
    harness.print_table(
        f"A step of {options.layers} layers of width {options.width}, with AdamW and clipping.",
        ["pl.jit on two devices, ms", "jax.jit on one, ms", "Ratio"],
        [[*map(harness.milliseconds, times.values()), harness.ratio(*times.values())]],
    )


if __name__ == "__main__":
    main()
