"""From what a user hands over to shapes, element types and arrays on a device."""

import itertools
import operator
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from placement.devices import cpu, device_of
from placement.errors import BadTypeError, BadValueError, ShapeError, listed
from placement.ir.constraints import is_in_host_memory
from placement.mxnet.ndarray.immediate import immediate
from placement.mxnet.ndarray.layout import (
    Layout,
    Shards,
    context_of,
    is_on_host,
    laid_out,
    on_devices,
)
from placement.mxnet.ndarray.storage import Shape, View, adopt, eagerly
from placement.mxnet.ops.attributes import DTYPES, DType
from placement.mxnet.ops.checks import is_float
from placement.mxnet.ops.registry import OPERATORS
from placement.runtime.distributed import processes, remote
from placement.runtime.mirrors import mirrors_of

HostArray: TypeAlias = npt.NDArray[Any]
Values: TypeAlias = jax.Array | HostArray

ASTYPE = "If that is what you want, convert it with astype first."


def as_dtype(given: Any) -> DType:
    """The element type that `given` names, where `None` is float32."""
    try:
        dtype: DType | None = np.dtype(np.float32 if given is None else given)
    except (TypeError, ValueError):
        dtype = None
    if dtype is None or dtype.name not in DTYPES:
        raise BadTypeError(f"dtype is {given!r}; expected one of {listed(DTYPES)}.")
    return DTYPES[dtype.name]


def check_dense(stype: str | None) -> None:
    """Refuse any storage but the default."""
    if stype not in (None, "default"):
        raise BadValueError(f"stype is {stype!r}, but only dense ('default') arrays are supported.")


def as_shape(given: Any) -> Shape:
    """The shape that an int, or a sequence of them, stands for."""
    try:
        shape = tuple(map(operator.index, given if np.iterable(given) else [given]))
    except TypeError:
        raise BadTypeError(f"shape is {given!r}; expected an int or a tuple of ints.") from None
    if any(size < 0 for size in shape):
        raise BadValueError(f"shape is {given!r}; a size cannot be negative.")
    return shape


def as_values(given: Any, what: str) -> Values:
    """`given` as a JAX or NumPy array of real numbers, left where it is."""
    if isinstance(given, View):
        return given._held()
    if isinstance(given, jax.core.Tracer):
        raise BadTypeError(
            f"{what} is being traced by JAX, but an NDArray holds actual numbers. "
            "Inside jit, grad or vmap, use JAX arrays."
        )
    if isinstance(given, jax.Array) and given.is_deleted():
        raise BadValueError(
            f"{what} was donated to an earlier call, or deleted. Pass what that call returned, "
            "or do not donate it."
        )
    if isinstance(given, jax.Array) and given.committed and processes.several():
        # Only an NDArray is known to be one process's. Each must have its own of any other array.
        with eagerly():
            given = jnp.array(np.asarray(remote.readable(given, what)))
    if isinstance(given, np.ma.MaskedArray) and np.any(given.mask):
        raise BadValueError(f"{what} has masked elements. Give them values with filled() first.")
    try:
        values: Values = given if isinstance(given, jax.Array) else np.asarray(given)
    except (TypeError, ValueError) as error:
        raise BadValueError(f"{what} is not a rectangular array of numbers: {error}") from None
    if jnp.issubdtype(values.dtype, jnp.complexfloating):
        raise BadValueError(
            f"{what} is {values.dtype}, but arrays hold real numbers, so its imaginary part "
            f"would be lost. {ASTYPE}"
        )
    if not (is_float(values.dtype) or getattr(values.dtype, "kind", "") in ("b", "i", "u")):
        raise BadTypeError(
            f"{what} is a {type(given).__name__} with elements of type {values.dtype}; expected "
            "an NDArray, a JAX or NumPy array, or a list, of numbers of at most 64 bits."
        )
    return values


def convert(
    values: Values, dtype: DType, layout: Layout, what: str, fix: str = ASTYPE
) -> jax.Array:
    """`values` as `dtype` in `layout`. A float may be rounded; any other change is an error."""
    if values.dtype == dtype or _always_fits(values.dtype, dtype):
        return cast(values, dtype, layout)
    if isinstance(values, jax.Array) and processes.several():
        values = laid_out(values, layout)
        if remote.is_elsewhere(values):  # Its own process checks it.
            return cast(values, dtype, layout)
    return adopt(convert_on_host(np.asarray(values), dtype, what, fix), layout)


def convert_on_host(source: HostArray, dtype: DType, what: str, fix: str = ASTYPE) -> HostArray:
    """A copy of `source` as `dtype`, by the rule of `convert`."""
    with np.errstate(all="ignore"):
        result = source.astype(dtype, order="C")
        changed = _changed(source, result)
    if changed.any():
        raise BadValueError(
            f"{what} is {source.dtype} and holds {source[changed][0]}, which {dtype} would turn "
            f"into {result[changed][0]}. {fix}"
        )
    return result


def filled(given: Any, shape: Shape, dtype: DType, layout: Layout, what: str) -> jax.Array:
    """`given` converted, and broadcast to `shape` once it is on its device."""
    values = as_values(given, what)
    pairs = itertools.zip_longest(reversed(values.shape), reversed(shape), fillvalue=1)
    if any(size not in (1, wanted) for size, wanted in pairs):
        raise ShapeError(
            f"{what} has shape {values.shape}; expected {shape}, or a shape that broadcasts to it."
        )
    if values.shape == shape:
        return convert(values, dtype, layout, what)
    placed = convert(values, dtype, context_of(layout), what)
    with eagerly():
        spread: jax.Array = _broadcast(placed, shape=shape)
    return spread


def cast(values: Values, dtype: DType, layout: Layout) -> jax.Array:
    """`values` as `dtype` in `layout`, changed as `Cast` changes them."""
    if isinstance(values, np.ndarray):
        with np.errstate(all="ignore"):
            return adopt(np.array(values, dtype, order="C"), layout)
    is_whole = not isinstance(layout, Shards) and not is_in_host_memory(values.sharding)
    in_place = is_whole and values.committed and values.devices() == {device_of(context_of(layout))}
    # A weakly typed array would make each compiled function that reads it compile again.
    in_type = values.dtype == dtype and not values.weak_type
    if in_place and in_type:
        return values
    with eagerly():
        if in_type:
            return laid_out(values, layout)
        placed = values if in_place else laid_out(values, on_devices(layout))
        result: jax.Array = OPERATORS["Cast"].function(placed, dtype=dtype)
        return laid_out(result, layout) if is_on_host(layout) else result


def keep_readable(value: jax.Array, source: Values) -> None:
    """If `value` is another process's, keep a copy of the `source` that it was made from.

    This is for arrays that were given no device, such as the labels that every metric reads.
    """
    if remote.is_elsewhere(value):
        here = cpu(0, process=processes.current())
        mirrors_of(value)[here] = cast(source, value.dtype, here)


def _always_fits(source: DType, target: DType) -> bool:
    # NumPy calls int64 to float64 safe, though it rounds from 2**53 up.
    return np.can_cast(source, target) and source.itemsize < target.itemsize


def _changed(source: HostArray, result: HostArray) -> npt.NDArray[np.bool_]:
    """Where a conversion did more than round one float to another."""
    if is_float(source.dtype) and is_float(result.dtype):
        changed = np.isfinite(source) & ~np.isfinite(result)
    else:
        # The way back shows rounding, and the direct comparison shows wrapping around.
        changed = (result.astype(source.dtype) != source) | (result != source)
    return np.asarray(changed)


@immediate
def _broadcast(value: jax.Array, *, shape: Shape) -> jax.Array:
    extra = max(value.ndim - len(shape), 0)
    return jnp.broadcast_to(value.reshape(value.shape[extra:]), shape)
