"""Random JAX programs with random scopes, for Hypothesis.

A program is a function `(params, x)`, where `x` has any number of rows. Unless it is drawn with
`control`, no row affects another. It is plain data, so a failing one prints legibly.
"""

import contextlib
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st

import placement as pl

WIDTH, WEIGHTS = 4, 3
_TABLE = np.linspace(-1, 1, WIDTH, dtype=np.float32)


@jax.custom_vjp
def _halved_gradient(x):
    return x


_halved_gradient.defvjp(lambda x: (x, None), lambda _, gradient: (gradient / 2,))

# Each takes two earlier values and a weight.
OPERATIONS = {
    "dense": lambda x, y, w: jnp.tanh(x @ w),
    "tied": lambda x, y, w: jnp.sin(x @ w.T + w[0]),
    "add": lambda x, y, w: x + y,
    "gate": lambda x, y, w: jax.nn.sigmoid(x) * y,
    "softplus": lambda x, y, w: jax.nn.softplus(x) - 0.5,
    "softmax": lambda x, y, w: jax.nn.softmax(x + _TABLE),
    "splice": lambda x, y, w: jnp.concatenate([x[:, 2:], y[:, :2]], axis=1),
    "gather": lambda x, y, w: x[:, np.array([0, 0, 3, 1])],
    "frozen": lambda x, y, w: jax.lax.stop_gradient(x) + _halved_gradient(y),
    "constant": lambda x, y, w: jnp.ones_like(x),
    "rows": lambda x, y, w: jax.vmap(lambda row: jnp.cos(w @ row))(x),
    "cond": lambda x, y, w: jax.lax.cond(w[0, 0] > 0, lambda: jnp.sin(x), lambda: y * w[1]),
}

MIXING = {
    "centre": lambda x, y, w: x - y.mean(0),
    "attend": lambda x, y, w: jax.nn.softmax(x @ y.T) @ x,
    "accumulate": lambda x, y, w: jnp.cumsum(x, 0) / 2,
}


def _scan(body, x, reverse):
    def step(carry, shift):
        result = body(carry + shift)
        return result, jnp.sin(result)

    last, stacked = jax.lax.scan(step, x, jnp.array([0.25, -0.5], x.dtype), reverse=reverse)
    return last + stacked[0]


WRAPPERS = {
    "call": lambda body, x: body(x),
    "jit": lambda body, x: jax.jit(body)(x),
    "checkpoint": lambda body, x: jax.checkpoint(body)(x),
    "scan": lambda body, x: _scan(body, x, False),
    "reversed scan": lambda body, x: _scan(body, x, True),
}


def _once(body, x):
    """A `while_loop` of one turn, which is what a report counts."""
    return jax.lax.while_loop(lambda s: s[1] < 1, lambda s: (body(s[0]), s[1] + 1), (x, 0))[0]


# A `while_loop` has no gradient, so programs with these are only run forward.
CONTROL = {
    "cond": lambda body, x: jax.lax.cond(x[0, 0] > 0, body, jnp.cos, x),
    # A loop in a branch that is not taken would make fewer copies than are counted.
    "taken cond": lambda body, x: jax.lax.cond(x[0, 0] < np.inf, body, jnp.cos, x),
    "while": _once,
}


class Operation(NamedTuple):
    """Its operands count back from the latest value."""

    group: str | None
    name: str
    first: int
    second: int
    weight: int

    def __call__(self, params, values):
        x, y = (values[-1 - back % len(values)] for back in (self.first, self.second))
        return (OPERATIONS | MIXING)[self.name](x, y, params[self.weight]).astype(x.dtype)


class Block(NamedTuple):
    """Steps inside a wrapper. They can also read the values around it."""

    group: str | None
    wrapper: str
    steps: list

    def __call__(self, params, values):
        def body(x):
            return _run(self.steps, params, [*values[:-1], x])[-1]

        return (WRAPPERS | CONTROL)[self.wrapper](body, values[-1])


class Program(NamedTuple):
    steps: list

    def __call__(self, params, x):
        """The last value, and one from the middle."""
        values = _run(self.steps, params, [x])
        return values[-1], values[len(values) // 2]

    def loss(self, params, x):
        last, middle = self(params, x)
        return (jnp.sin(last) + middle / 4).mean()


def _run(steps, params, values):
    for step in steps:
        with pl.AttrScope(ctx_group=step.group) if step.group else contextlib.nullcontext():
            values.append(step(params, values))
    return values


def programs(groups, control=()):
    """Programs whose parts are in these groups, or untagged. `control` names more wrappers."""
    wrappers = [*control, "scan"] if control else list(WRAPPERS)
    group, back = st.sampled_from([*groups, None]), st.sampled_from([0, 0, 1, 2])
    names, weights = (
        st.sampled_from([*OPERATIONS, *(MIXING if control else ())]),
        st.integers(0, WEIGHTS - 1),
    )
    operations = st.builds(Operation, group, names, back, back, weights)

    def or_blocks_of(steps):
        inside = st.lists(steps, min_size=1, max_size=3)
        return operations | st.builds(Block, group, st.sampled_from(wrappers), inside)

    return st.builds(
        Program, st.lists(or_blocks_of(or_blocks_of(operations)), min_size=2, max_size=5)
    )


STACKED = 4


class Stacked(NamedTuple):
    """A program as each layer of a stack, for `stacked_arguments`. `reading` is how it is run."""

    layer: Program
    reading: str

    def __call__(self, params, x):
        """The last value, and one from the middle of each layer."""

        def turn(x, own):
            weights, shift = own
            last, middle = self.layer([*weights, params["shared"]], x + shift)
            return jnp.tanh(last), middle

        stacks = params["layers"], params["shifts"]
        return READINGS[self.reading](turn, x, stacks)

    def loss(self, params, x):
        last, middles = self(params, x)
        return last.mean() + jnp.sin(middles).mean() + jnp.square(params["layers"][0]).mean()


def _in_two_scans(turn, x, stacks):
    x, first = jax.lax.scan(turn, x, jax.tree.map(lambda stack: stack[:1], stacks))
    x, rest = jax.lax.scan(turn, x, jax.tree.map(lambda stack: stack[1:], stacks))
    return x, jnp.concatenate([first, rest])


READINGS = {
    "scan": jax.lax.scan,
    "reversed scan": lambda *operands: jax.lax.scan(*operands, reverse=True),
    "checkpointed scan": lambda turn, *rest: jax.lax.scan(jax.checkpoint(turn), *rest),
    "two scans": _in_two_scans,
}


def stacks(groups):
    """Stacked programs, each with the `tags` that spread it over some of these groups."""
    names = st.sampled_from(list(groups))
    lists = st.lists(names, min_size=2, max_size=STACKED)
    counts = st.builds(
        lambda order, n: {order[0]: n, order[1]: STACKED - n},
        st.permutations(list(groups)),
        st.integers(1, STACKED - 1),
    )
    stacked = st.builds(Stacked, programs([]), st.sampled_from(list(READINGS)))
    return st.tuples(stacked, st.fixed_dictionaries({"layers": lists | counts}))


def stacked_arguments(rows=3, seed=0):
    """`params` and `x` for any stacked program."""
    (*_, shared), x = arguments(rows, seed)
    rng = np.random.default_rng(seed + 1)
    layers = list(rng.normal(0, 0.7, (WEIGHTS - 1, STACKED, WIDTH, WIDTH)).astype(np.float32))
    shifts = rng.normal(size=(STACKED, WIDTH)).astype(np.float32)
    return {"layers": layers, "shifts": shifts, "shared": shared}, x


def arguments(rows=3, seed=0):
    """`params` and `x` for any program."""
    rng = np.random.default_rng(seed)
    params = list(rng.normal(0, 0.7, (WEIGHTS, WIDTH, WIDTH)).astype(np.float32))
    return params, rng.normal(size=(rows, WIDTH)).astype(np.float32)
