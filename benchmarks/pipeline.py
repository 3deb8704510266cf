"""Time a pipeline of two stages, against no pipeline and against one written by hand.

CPU devices share a thread pool, so each stage is a loop of products too small to be threaded. The
whole batch's products may be large enough, so the micro-batches are also timed on one device.
"""

import functools

import harness
import jax
import jax.numpy as jnp
import numpy as np

import placement as pl

WIDTH = 48


def stage(weights, x):
    return jax.lax.scan(lambda x, weight: (jnp.tanh(x @ weight), None), x, weights)[0]


def last_stage(weights, x):
    return jnp.square(stage(weights, x)).sum()


def loss(params, x):
    with pl.AttrScope(ctx_group="front"):
        x = stage(params[0], x)
    with pl.AttrScope(ctx_group="back"):
        return last_stage(params[1], x)


def placed(params, x, back, **options):
    groups = {"front": pl.cpu(0), "back": pl.cpu(back)}
    step = pl.value_and_grad(loss, groups, options=pl.Options(**options))
    arguments = step.place(params, x)
    return lambda: jax.block_until_ready(step(*arguments))


def by_hand(params, x, count):
    """1F1B with `jax.jit`, `jax.vjp` and `jax.device_put`, on a batch that is already in parts."""
    front, back = devices = jax.devices("cpu")[:2]
    weights = jax.device_put(list(params), devices)
    parts = jax.device_put(np.split(x, count), front)
    zeros = [
        jax.jit(jnp.zeros_like, out_shardings=each.sharding, keep_unused=True) for each in weights
    ]

    @jax.jit
    def forward(weights, x):
        return jax.vjp(lambda weights: stage(weights, x), weights)

    @functools.partial(jax.jit, donate_argnums=0)
    def turn_round(total, value, weights, x):
        more, (gradient, passed_back) = jax.value_and_grad(last_stage, (0, 1))(weights, x)
        return total + gradient, value + more, passed_back

    @functools.partial(jax.jit, donate_argnums=0)
    def backward(total, pullback, cotangent):
        return total + pullback(cotangent)[0]

    def step():
        first, last = (make(each) for make, each in zip(zeros, weights, strict=True))
        value, waiting = np.float32(0), None
        for part in parts:
            hidden, pullback = forward(weights[0], part)
            last, value, sent = turn_round(last, value, weights[1], jax.device_put(hidden, back))
            if waiting:
                first = backward(first, *waiting)
            waiting = pullback, jax.device_put(sent, front)
        return jax.block_until_ready((value, (backward(first, *waiting), last)))

    return step


def main():
    parser = harness.parser(__doc__, seconds=0.5)
    parser.add_argument("--depth", type=harness.count, default=200, help="products in a stage")
    parser.add_argument("--microbatches", type=harness.count, default=16)
    parser.add_argument("--rows", type=harness.count, default=WIDTH, help="in a micro-batch")
    options = parser.parse_args()
    count = options.microbatches

    generator = np.random.default_rng(0)
    # Orthogonal, so that values neither vanish nor grow.
    weights = np.linalg.qr(generator.standard_normal((2, options.depth, WIDTH, WIDTH))).Q
    params = tuple(weights.astype(np.float32))
    x = generator.standard_normal((count * options.rows, WIDTH), np.float32)
    steps = {
        "1F1B": placed(params, x, 1, microbatches=count),
        "GPipe": placed(params, x, 1, microbatches=count, schedule="gpipe"),
        "Unpipelined": placed(params, x, 1),
        "The micro-batches on one device": placed(params, x, 0, microbatches=count),
        "1F1B by hand": by_hand(params, x, count),
    }
    expected = jax.tree.leaves(jax.jit(jax.value_and_grad(loss))(params, x))
    for step in steps.values():
        for ours, theirs in zip(jax.tree.leaves(step()), expected, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-3 * np.abs(theirs).max())

    times = harness.compare(steps, options)
    harness.print_table(
        f"Two stages of {options.depth} products, and {count} micro-batches of {options.rows} "
        f"rows. A pipeline can gain {2 * count / (count + 1):.2f} times.",
        ["Step", "Time, ms", "Times as long as 1F1B"],
        [[n, harness.milliseconds(t), harness.ratio(t, times["1F1B"])] for n, t in times.items()],
    )


if __name__ == "__main__":
    main()
