"""Random arrays. A draw depends on the seed and on the draws before it, never on the device.

A function writes to `out` if it is given, and otherwise to a new array, which by default has shape
`(1,)` and type float32. With arrays as parameters, each of their elements gets `shape` draws.
"""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
import numpy.typing as npt

from placement.devices import ContextLike, as_context
from placement.errors import BadTypeError, BadValueError
from placement.mxnet.ndarray.array import NDArray
from placement.mxnet.ndarray.conversion import as_dtype, as_shape, convert_on_host
from placement.mxnet.ndarray.draws import Kernel, draw
from placement.mxnet.ndarray.operators import internal
from placement.mxnet.ops.attributes import DType
from placement.mxnet.ops.checks import is_float
from placement.mxnet.ops.extended.distributions import DISTRIBUTIONS, range_fault, rate_of
from placement.util import seed as seeds

Parameter: TypeAlias = float | NDArray
ShapeLike: TypeAlias = int | Sequence[int] | None
DTypeLike: TypeAlias = npt.DTypeLike | None


def seed(seed_state: int, ctx: ContextLike | str = "all") -> None:
    """Make every later random draw repeatable. One generator serves every `ctx`."""
    if not isinstance(ctx, str) or ctx != "all":
        as_context(ctx)
    seeds.seed(seed_state)


def uniform(
    low: Parameter = 0,
    high: Parameter = 1,
    shape: ShapeLike = None,
    dtype: DTypeLike = None,
    ctx: ContextLike = None,
    out: NDArray | None = None,
) -> NDArray:
    """Numbers drawn evenly from between `low` and `high`."""
    return _sample("uniform", {"low": low, "high": high}, shape, dtype, ctx, out)


def normal(
    loc: Parameter = 0,
    scale: Parameter = 1,
    shape: ShapeLike = None,
    dtype: DTypeLike = None,
    ctx: ContextLike = None,
    out: NDArray | None = None,
) -> NDArray:
    """Numbers drawn from the normal distribution with mean `loc` and standard deviation `scale`."""
    return _sample("normal", {"loc": loc, "scale": scale}, shape, dtype, ctx, out)


def randn(*shape: int, **keywords: Any) -> NDArray:
    """`normal`, with the sizes given one by one."""
    return normal(shape=shape or None, **keywords)


def exponential(
    scale: Parameter = 1,
    shape: ShapeLike = None,
    dtype: DTypeLike = None,
    ctx: ContextLike = None,
    out: NDArray | None = None,
) -> NDArray:
    """Numbers drawn from the exponential distribution with mean `scale`."""
    return _sample("exponential", {"lam": rate_of(scale, NDArray)}, shape, dtype, ctx, out)


def gamma(
    alpha: Parameter = 1,
    beta: Parameter = 1,
    shape: ShapeLike = None,
    dtype: DTypeLike = None,
    ctx: ContextLike = None,
    out: NDArray | None = None,
) -> NDArray:
    """Numbers drawn from the gamma distribution with shape `alpha` and scale `beta`."""
    return _sample("gamma", {"alpha": alpha, "beta": beta}, shape, dtype, ctx, out)


def poisson(
    lam: Parameter = 1,
    shape: ShapeLike = None,
    dtype: DTypeLike = None,
    ctx: ContextLike = None,
    out: NDArray | None = None,
) -> NDArray:
    """Counts drawn from the Poisson distribution with mean `lam`, as floats."""
    return _sample("poisson", {"lam": lam}, shape, dtype, ctx, out)


def negative_binomial(
    k: Parameter = 1,
    p: Parameter = 1,
    shape: ShapeLike = None,
    dtype: DTypeLike = None,
    ctx: ContextLike = None,
    out: NDArray | None = None,
) -> NDArray:
    """Counts of the failures before `k` successes, each of probability `p`, as floats."""
    return _sample("negative_binomial", {"k": k, "p": p}, shape, dtype, ctx, out)


def generalized_negative_binomial(
    mu: Parameter = 1,
    alpha: Parameter = 1,
    shape: ShapeLike = None,
    dtype: DTypeLike = None,
    ctx: ContextLike = None,
    out: NDArray | None = None,
) -> NDArray:
    """Counts with mean `mu` and variance `mu + alpha * mu ** 2`, as floats."""
    parameters = {"mu": mu, "alpha": alpha}
    return _sample("generalized_negative_binomial", parameters, shape, dtype, ctx, out)


def randint(
    low: int,
    high: int,
    shape: ShapeLike = None,
    dtype: DTypeLike = None,
    ctx: ContextLike = None,
    out: NDArray | None = None,
) -> NDArray:
    """Whole numbers drawn evenly from `low` up to but without `high`, by default as int32."""
    out = _target(shape, "int32" if dtype is None and out is None else dtype, ctx, out)
    if fault := range_fault(low, high, out.dtype):
        raise BadValueError(fault)
    return _fill(out, _whole_numbers, np.int64(low), np.int64(high))


def multinomial(
    data: NDArray,
    shape: ShapeLike = None,
    get_prob: bool = False,
    out: Any = None,
    dtype: DTypeLike = "int32",
) -> Any:
    """`shape` classes by each set of probabilities; `get_prob` adds their log-probabilities."""
    return internal._sample_multinomial(data, shape, get_prob, dtype, out=out)


def shuffle(data: NDArray, out: NDArray | None = None) -> Any:
    """The data in a random order along its first axis."""
    return internal._shuffle(data, out=out)


def _target(shape: ShapeLike, dtype: DTypeLike, ctx: ContextLike, out: NDArray | None) -> NDArray:
    if out is None:
        sizes = as_shape(1 if shape is None else shape)
        return NDArray._blank(sizes, as_dtype(dtype), as_context(ctx))
    if not isinstance(out, NDArray):
        raise BadTypeError(f"out is a {type(out).__name__}; expected an NDArray.")
    for name, given, normalise, actual in (
        ("shape", shape, as_shape, out.shape),
        ("dtype", dtype, as_dtype, out.dtype),
        ("ctx", ctx, as_context, out.context),
    ):
        if given is not None and normalise(given) != actual:
            raise BadValueError(f"{name} is {given!r}, but out has {actual}. Leave {name} out.")
    return out


def _sample(
    name: str,
    parameters: Mapping[str, Any],
    shape: ShapeLike,
    dtype: DTypeLike,
    ctx: ContextLike,
    out: NDArray | None,
) -> NDArray:
    if all(isinstance(value, NDArray) for value in parameters.values()):
        each = getattr(internal, f"_sample_{name}")
        drawn: NDArray = each(*parameters.values(), shape=shape, dtype=dtype, out=out)
        return drawn if ctx is None or out is not None else drawn.as_in_context(ctx)
    distribution = DISTRIBUTIONS[name]
    if fault := distribution.fault(parameters):
        raise BadValueError(fault)
    out = _target(shape, dtype, ctx, out)
    if not is_float(out.dtype):
        raise BadTypeError(f"Cannot draw random {out.dtype}; draw floats, then use astype.")
    values = [
        convert_on_host(np.asarray(float(value)), out.dtype, key, "Give a wider dtype.")
        for key, value in parameters.items()
    ]
    return _fill(out, distribution.draw, *values)


def _fill(out: NDArray, kernel: Kernel, *values: Any) -> NDArray:
    out._write(draw(kernel, out.shape, out.dtype, out.context, *values))
    return out


def _whole_numbers(key: jax.Array, count: int, dtype: DType, *bounds: jax.Array) -> jax.Array:
    return jax.random.randint(key, (count,), bounds[0], bounds[1], dtype)
