"""The functions of `sym` and `sym.random` that are another spelling of an operator.

A distribution's parameters are all numbers, or all symbols; then each of their elements gets
`shape` draws.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

from placement.mxnet.ops.extended.distributions import rate_of
from placement.mxnet.ops.join_split import split_attributes
from placement.mxnet.ops.registry import OPERATORS
from placement.mxnet.symbol.symbol import Symbol, apply

Parameter: TypeAlias = float | Symbol
ShapeLike: TypeAlias = int | Sequence[int] | None


def _node(op: str, /, *args: Any, **keywords: Any) -> Symbol:
    return apply(OPERATORS[op], op, args, keywords)


def eye(N: int, M: int = 0, k: int = 0, dtype: Any = None, **keywords: Any) -> Symbol:
    """`N` rows of `M` zeros, or of `N`, with ones on the diagonal `k` above the main one."""
    return _node("_eye", N, M, k, dtype, **keywords)


def linspace(
    start: float,
    stop: float,
    num: int,
    endpoint: bool = True,
    name: str | None = None,
    dtype: Any = None,
) -> Symbol:
    """`num` evenly spaced numbers from `start` to `stop`, which only `endpoint` includes."""
    return _node("_linspace", start, stop, num, endpoint, dtype, name=name)


def split_v2(
    ary: Symbol, indices_or_sections: int | Sequence[int], axis: int = 0, squeeze_axis: bool = False
) -> Symbol:
    """The array in that many parts along `axis`, or cut at those positions."""
    attributes = split_attributes(indices_or_sections)
    return _node("_split_v2", ary, axis=axis, squeeze_axis=squeeze_axis, **attributes)


def _draw(name: str, /, *parameters: Parameter, **keywords: Any) -> Symbol:
    form = "sample" if any(isinstance(each, Symbol) for each in parameters) else "random"
    return _node(f"_{form}_{name}", *parameters, **keywords)


def uniform(
    low: Parameter = 0, high: Parameter = 1, shape: ShapeLike = None, dtype: Any = None, **more: Any
) -> Symbol:
    """Numbers drawn evenly from between `low` and `high`."""
    return _draw("uniform", low, high, shape=shape, dtype=dtype, **more)


def normal(
    loc: Parameter = 0,
    scale: Parameter = 1,
    shape: ShapeLike = None,
    dtype: Any = None,
    **more: Any,
) -> Symbol:
    """Numbers drawn from the normal distribution with mean `loc` and standard deviation `scale`."""
    return _draw("normal", loc, scale, shape=shape, dtype=dtype, **more)


def randn(*shape: int, **keywords: Any) -> Symbol:
    """`normal`, with the sizes given one by one."""
    return normal(shape=shape, **keywords)


def exponential(
    scale: Parameter = 1, shape: ShapeLike = None, dtype: Any = None, **more: Any
) -> Symbol:
    """Numbers drawn from the exponential distribution with mean `scale`."""
    return _draw("exponential", rate_of(scale, Symbol), shape=shape, dtype=dtype, **more)


def gamma(
    alpha: Parameter = 1,
    beta: Parameter = 1,
    shape: ShapeLike = None,
    dtype: Any = None,
    **more: Any,
) -> Symbol:
    """Numbers drawn from the gamma distribution with shape `alpha` and scale `beta`."""
    return _draw("gamma", alpha, beta, shape=shape, dtype=dtype, **more)


def poisson(lam: Parameter = 1, shape: ShapeLike = None, dtype: Any = None, **more: Any) -> Symbol:
    """Counts drawn from the Poisson distribution with mean `lam`, as floats."""
    return _draw("poisson", lam, shape=shape, dtype=dtype, **more)


def negative_binomial(
    k: Parameter = 1, p: Parameter = 1, shape: ShapeLike = None, dtype: Any = None, **more: Any
) -> Symbol:
    """Counts of the failures before `k` successes, each of probability `p`, as floats."""
    return _draw("negative_binomial", k, p, shape=shape, dtype=dtype, **more)


def generalized_negative_binomial(
    mu: Parameter = 1, alpha: Parameter = 1, shape: ShapeLike = None, dtype: Any = None, **more: Any
) -> Symbol:
    """Counts with mean `mu` and variance `mu + alpha * mu ** 2`, as floats."""
    return _draw("generalized_negative_binomial", mu, alpha, shape=shape, dtype=dtype, **more)


def randint(low: int, high: int, shape: ShapeLike = None, dtype: Any = None, **more: Any) -> Symbol:
    """Whole numbers drawn evenly from `low` up to but without `high`, by default as int32."""
    return _node("_random_randint", low, high, shape, dtype, **more)


def multinomial(
    data: Symbol, shape: ShapeLike = None, get_prob: bool = False, dtype: Any = "int32", **more: Any
) -> Symbol:
    """`shape` classes by each set of probabilities; `get_prob` adds their log-probabilities."""
    return _node("_sample_multinomial", data, shape, get_prob, dtype, **more)


def shuffle(data: Symbol, **keywords: Any) -> Symbol:
    """The data in a random order along its first axis."""
    return _node("_shuffle", data, **keywords)
