"""Time what `pl.jit` adds to a call with many leaves and next to no arithmetic."""

import harness
import jax
import numpy as np

import placement as pl


def negated(params):
    """Half of the leaves are in each group."""
    result = {}
    for index, (name, leaf) in enumerate(params.items()):
        with pl.AttrScope(ctx_group="front" if 2 * index < len(params) else "back"):
            result[name] = -leaf
    return result


def stepper(function, params):
    """A function that feeds each call's results to the next, as training does."""

    def advance():
        nonlocal params
        params = jax.block_until_ready(function(params))

    return advance


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--leaves", type=harness.count, default=500)
    options = parser.parse_args()
    group2ctx = {"front": pl.cpu(0), "back": pl.cpu(1)}
    params = {f"layer{index}": np.ones(4, np.float32) for index in range(options.leaves)}

    rows = []
    for label, donated in (("Kept", ()), ("Donated", (0,))):
        placed = pl.jit(negated, group2ctx, donate_argnums=donated)
        plain = jax.jit(negated, donate_argnums=donated)
        steps = {
            "placed": stepper(placed, *placed.place(params)),
            "plain": stepper(plain, jax.tree.map(jax.numpy.array, params)),
        }
        times = harness.compare(steps, options)
        added = [ours - theirs for ours, theirs in zip(*times.values(), strict=True)]
        rows.append([label, *map(harness.milliseconds, (*times.values(), added))])
    harness.print_table(
        f"A call that takes and returns {options.leaves} leaves.",
        ["Arguments", "pl.jit on two devices, ms", "jax.jit on one, ms", "Added, ms"],
        rows,
    )


if __name__ == "__main__":
    main()
