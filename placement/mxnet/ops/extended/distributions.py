"""Random draws. Each distribution has three forms, from one kernel.

Its parameters are numbers (`_random_X`), numbers beside an array whose shape to take
(`_random_X_like`), or arrays (`_sample_X`). No gradient passes through a draw.
"""

import dataclasses
import functools
import inspect
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from placement.errors import BadValueError, GraphError
from placement.mxnet.ops.attributes import DTYPES, Attributes, DType
from placement.mxnet.ops.checks import is_float, one_shape, reshaped
from placement.mxnet.ops.layer_rules import each_at_least, float_type, summing_type
from placement.mxnet.ops.registry import Run, operator
from placement.mxnet.ops.shapes import Shapes, same_shape

Sizes = tuple[int, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Distribution:
    """A family of distributions.

    Attributes:
        kernel: Given a key, a count and the parameters in the type to draw, gives a vector.
        defaults: Its parameters, by name.
        arrays: Their names where they are arrays.
        rule: What they must meet, in words, and as a test.
    """

    name: str
    description: str
    kernel: Callable[..., Array]
    defaults: Mapping[str, float]
    arrays: tuple[str, ...]
    rule: tuple[str, Callable[..., bool]]

    def fault(self, parameters: Mapping[str, Any]) -> str | None:
        """What is wrong with these parameters, if anything is."""
        for name, value in parameters.items():
            if not isinstance(value, numbers.Real) or not math.isfinite(value):
                return f"{name} is {value!r}; expected a finite number."
        if self.rule[1](*parameters.values()):
            return None
        given = " and ".join(f"{name} is {value}" for name, value in parameters.items())
        return f"{given}; {self.rule[0]}."

    def draw(self, key: Array, count: int, dtype: DType, *parameters: Any) -> Array:
        """A vector of draws. XLA takes seconds to compile a draw with many axes."""
        # A 16-bit float has too few random bits to reach the tails, so it is rounded from float32.
        wide = summing_type(dtype)
        return self.kernel(key, count, *(jnp.asarray(p, wide) for p in parameters)).astype(dtype)


def rate_of(scale: Any, kind: type) -> Any:
    """An exponential distribution's `lam`, for a `scale` that is a number or of this kind."""
    is_valid = float(scale) > 0 if isinstance(scale, numbers.Real) else isinstance(scale, kind)
    if not is_valid:
        raise BadValueError(f"scale is {scale!r}; expected a number above 0.")
    return 1 / scale


def _gamma(key: Array, count: int, alpha: Array, beta: Array) -> Array:
    return jax.random.gamma(key, alpha, (count,), alpha.dtype) * beta


def _poisson(key: Array, count: int, lam: Array) -> Array:
    # With a key each, a count does not depend on how many others are drawn.
    one = functools.partial(jax.random.poisson, dtype=np.int32)
    return jax.vmap(one)(jax.random.split(key, count), jnp.broadcast_to(lam, (count,)))


def _mixed_poisson(key: Array, count: int, alpha: Array, beta: Array) -> Array:
    first, second = jax.random.split(key)
    return _poisson(second, count, _gamma(first, count, alpha, beta))


def _dispersed_poisson(key: Array, count: int, mu: Array, alpha: Array) -> Array:
    alpha = jnp.maximum(alpha, 1e-12)  # At 0 the rate no longer varies.
    return _mixed_poisson(key, count, 1 / alpha, mu * alpha)


_ALL = (
    Distribution(
        "uniform",
        "Numbers drawn evenly from between `low` and `high`.",
        lambda key, count, low, high: jax.random.uniform(key, (count,), low.dtype, low, high),
        {"low": 0.0, "high": 1.0},
        ("low", "high"),
        ("expected low <= high", lambda low, high: low <= high),
    ),
    Distribution(
        "normal",
        "Numbers drawn from the normal distribution of a mean and a standard deviation.",
        lambda key, count, loc, scale: loc + scale * jax.random.normal(key, (count,), loc.dtype),
        {"loc": 0.0, "scale": 1.0},
        ("mu", "sigma"),
        ("a standard deviation cannot be negative", lambda loc, scale: scale >= 0),
    ),
    Distribution(
        "exponential",
        "Numbers drawn from the exponential distribution with rate `lam`.",
        lambda key, count, lam: jax.random.exponential(key, (count,), lam.dtype) / lam,
        {"lam": 1.0},
        ("lam",),
        ("expected a rate above 0", lambda lam: lam > 0),
    ),
    Distribution(
        "gamma",
        "Numbers drawn from the gamma distribution with shape `alpha` and scale `beta`.",
        _gamma,
        {"alpha": 1.0, "beta": 1.0},
        ("alpha", "beta"),
        ("expected both above 0", lambda alpha, beta: min(alpha, beta) > 0),
    ),
    Distribution(
        "poisson",
        "Counts drawn from the Poisson distribution with mean `lam`.",
        _poisson,
        {"lam": 1.0},
        ("lam",),
        ("a mean count cannot be negative", lambda lam: lam >= 0),
    ),
    Distribution(
        "negative_binomial",
        "Counts of the failures before `k` successes, each of probability `p`.",
        lambda key, count, k, p: _mixed_poisson(key, count, k, (1 - p) / p),
        {"k": 1, "p": 1.0},
        ("k", "p"),
        ("expected k > 0 and 0 < p <= 1", lambda k, p: k > 0 and 0 < p <= 1),
    ),
    Distribution(
        "generalized_negative_binomial",
        "Counts with mean `mu` and variance `mu + alpha * mu ** 2`.",
        _dispersed_poisson,
        {"mu": 1.0, "alpha": 1.0},
        ("mu", "alpha"),
        ("neither can be negative", lambda mu, alpha: min(mu, alpha) >= 0),
    ),
)
DISTRIBUTIONS = {distribution.name: distribution for distribution in _ALL}


def _stated_shapes(shapes: Shapes, a: Attributes) -> None:
    each_at_least(0, shape=a.shape)
    shapes["output"] = tuple(size or None for size in a.shape) or None


def _sizes(shape: Sizes, run: Run) -> Sizes:
    """A `shape` attribute, with what it leaves open inferred. With nothing to go on, one draw."""
    return run.shape or shape or (1,)


def _real(dtype: DType) -> DType:
    if not is_float(dtype):
        raise GraphError(f"dtype is {dtype}; draw floats, then use Cast.")
    return dtype


def _signed(
    function: Callable[..., Array], doc: str, inputs: tuple[str, ...], **attributes: tuple[Any, Any]
) -> Callable[..., Array]:
    """Give a function of `**keywords` these inputs, and attributes of these types and defaults."""
    Parameter = inspect.Parameter
    parameters = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in inputs]
    parameters += [
        Parameter(name, Parameter.KEYWORD_ONLY, annotation=kind, default=default)
        for name, (kind, default) in attributes.items()
    ]
    parameters.append(Parameter("run", Parameter.KEYWORD_ONLY))
    vars(function)["__signature__"], function.__doc__ = inspect.Signature(parameters), doc
    return function


def _declare(distribution: Distribution) -> None:
    def from_numbers(*, shape: Sizes, dtype: DType | None, run: Run, **given: float) -> Array:
        if fault := distribution.fault(given):
            raise GraphError(fault)
        sizes, dtype = _sizes(shape, run), _real(DTYPES["float32"] if dtype is None else dtype)
        return distribution.draw(run.key, math.prod(sizes), dtype, *given.values()).reshape(sizes)

    def like(*, data: Array, run: Run, **given: float) -> Array:
        return from_numbers(shape=data.shape, dtype=data.dtype, run=run, **given)

    def from_arrays(*, shape: Sizes, dtype: DType | None, run: Run, **given: Array) -> Array:
        one_shape(**given)
        each_at_least(1, shape=shape)
        first, each = next(iter(given.values())), math.prod(shape)
        if dtype is None:
            dtype = first.dtype if is_float(first.dtype) else DTYPES["float32"]
        parameters = (jnp.repeat(lax.stop_gradient(x).ravel(), each) for x in given.values())
        drawn = distribution.draw(run.key, first.size * each, _real(dtype), *parameters)
        return drawn.reshape(*first.shape, *shape)

    name, doc = distribution.name, distribution.description
    scalars = {key: (type(value), value) for key, value in distribution.defaults.items()}
    result = {"shape": (Sizes, ()), "dtype": (DType | None, None)}
    bare = [name] if name in ("uniform", "normal") else []
    operator(
        f"_random_{name}",
        f"random_{name}",
        *bare,
        shapes=_stated_shapes,
        random=True,
        hints=("ctx",),
    )(_signed(from_numbers, doc, (), **scalars, **result))
    operator(f"_random_{name}_like", shapes=same_shape, random=True)(
        _signed(like, f"{doc} They have the shape and type of `data`.", ("data",), **scalars)
    )
    doc = f"{doc} Each element of the parameters gets `shape` of them."
    operator(f"_sample_{name}", f"sample_{name}", random=True)(
        _signed(from_arrays, doc, distribution.arrays, **result)
    )


for _distribution in _ALL:
    _declare(_distribution)


@operator("_random_randint", "random_randint", shapes=_stated_shapes, random=True, hints=("ctx",))
def randint(
    *,
    low: int,
    high: int,
    shape: Sizes = (),
    dtype: Literal["int32", "int64"] | None = None,
    run: Run,
) -> Array:
    """Whole numbers drawn evenly from `low` up to but without `high`, by default as int32."""
    kind, sizes = dtype or "int32", _sizes(shape, run)
    if fault := range_fault(low, high, DTYPES[kind]):
        raise GraphError(fault)
    return jax.random.randint(run.key, (math.prod(sizes),), low, high, kind).reshape(sizes)


def range_fault(low: Any, high: Any, dtype: DType) -> str | None:
    """What keeps whole numbers of this type from being drawn from this range, if anything does."""
    if dtype.name not in ("int32", "int64"):
        return f"dtype is {dtype}; expected int32 or int64."
    limits, whole = np.iinfo(dtype), all(isinstance(x, numbers.Integral) for x in (low, high))
    if whole and limits.min <= low < high <= min(limits.max + 1, 2**63 - 1):
        return None
    return f"low is {low!r} and high is {high!r}; expected ints that {dtype} holds, and low < high."


@operator(
    "_sample_multinomial",
    "sample_multinomial",
    outputs=lambda a: ("output0", "output1") if a.get_prob else ("output",),
    random=True,
)
def multinomial(
    data: Array,
    *,
    shape: Sizes = (),
    get_prob: bool = False,
    dtype: DType = DTYPES["int32"],
    run: Run,
) -> list[Array]:
    """`shape` classes drawn by each set of probabilities, which lie along the last axis.

    `get_prob` adds the logarithm of each drawn class's probability, which has a gradient.
    """
    wide, classes = summing_type(float_type(data=data)), data.shape[-1]
    each_at_least(1, shape=shape)
    last = np.arange(max(classes - 2, 0), classes)
    with np.errstate(over="ignore"):
        if not np.array_equal(last.astype(dtype), last):
            raise GraphError(f"dtype is {dtype}, which cannot number {classes} classes.")
    rows = data.reshape(-1, classes)
    ends = jnp.cumsum(lax.stop_gradient(rows).astype(wide), 1)
    shares = jax.random.uniform(run.key, (len(rows), math.prod(shape)), wide)
    drawn = jax.vmap(jnp.searchsorted)(ends, (1 - shares) * ends[:, -1:])
    results = [drawn.astype(dtype), jnp.log(jnp.take_along_axis(rows, drawn, 1))]
    return [reshaped(result, (*data.shape[:-1], *shape)) for result in results[: 1 + get_prob]]


@operator("_shuffle", "shuffle", "_npi_shuffle", shapes=same_shape, random=True)
def shuffle(data: Array, *, run: Run) -> Array:
    """The data in a random order along its first axis."""
    return jax.random.permutation(run.key, lax.stop_gradient(data))
