"""`NDArray`: a mutable array on one device."""

from __future__ import annotations

import math
import types
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import numpy.typing as npt

from placement.devices import Context, ContextLike, as_context
from placement.errors import BadTypeError, BadValueError, GraphError, ShapeError
from placement.mxnet.ndarray.arithmetic import Arithmetic
from placement.mxnet.ndarray.conversion import (
    HostArray,
    as_dtype,
    as_values,
    cast,
    check_dense,
    convert,
    filled,
)
from placement.mxnet.ndarray.indices import Stretch, gather, scatter, select
from placement.mxnet.ndarray.layout import site_of
from placement.mxnet.ndarray.storage import Shape, eagerly
from placement.mxnet.ops.attributes import DType, to_text
from placement.mxnet.ops.calls import METHODS, Namespace
from placement.mxnet.ops.registry import OPERATORS, result_types
from placement.runtime.distributed.remote import held_here


class NDArray(Arithmetic):
    """A mutable array on one device. Make one with `nd.array`, `nd.zeros` and the like.

    `a[i]`, `a[i:j]` and `a.reshape(...)` are views: writing to one writes to `a`. So is any other
    index of ints and slices that selects consecutive elements; the rest give copies. Writing a
    part costs a copy of the whole, so fill a large array in few assignments.

    An executor holds the arrays of a group on a mesh in shards. Such an array's `context` is the
    mesh's first device, where an operator puts it together for as long as it needs it. So it does
    with an array that an executor has offloaded to the host's memory.

    Work is dispatched asynchronously, and reading the numbers waits for it.
    """

    __slots__ = ()

    def __init__(self, *given: object, **named: object) -> None:
        raise BadTypeError("An NDArray is not made directly; use nd.array or nd.zeros.")

    @property
    def shape(self) -> Shape:
        """The size of each axis."""
        return self._shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self._shape)

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return self._cell.dtype

    @property
    def context(self) -> Context:
        """The device that holds it, or the first of its mesh."""
        return self._cell.context

    ctx = context

    @property
    def stype(self) -> str:
        """Its storage, which is always `"default"`: dense."""
        return "default"

    def tostype(self, stype: str) -> NDArray:
        """A copy. The storage can only be `"default"`."""
        check_dense(stype)
        return self.copy()

    @property
    def T(self) -> NDArray:
        """A copy with the axes reversed; the array itself if it has fewer than two."""
        return self if self.ndim < 2 else self.transpose()

    def asnumpy(self) -> HostArray:
        """A NumPy copy, which is the caller's to change."""
        return np.array(self._numbers())

    def asjax(self) -> jax.Array:
        """The present contents as a JAX array on the same devices. Nothing is copied."""
        return self._held()

    def asscalar(self) -> Any:
        """The only element, as a NumPy scalar."""
        if self.size != 1:
            raise BadValueError(
                f"An array of shape {self.shape} is not a single number. "
                "Index it, or reduce it with a method such as sum or max."
            )
        return np.asarray(self._numbers()).ravel()[0]

    def astype(self, dtype: npt.DTypeLike, copy: bool = True) -> NDArray:
        """A copy cast to `dtype`. With `copy=False`, the array itself if it has that type."""
        target = as_dtype(dtype)
        if target == self.dtype and not copy:
            return self
        return self._wrap(cast(self._held(), target, self._layout), self._layout)

    def copy(self) -> NDArray:
        """A copy on the same devices."""
        return self._wrap(self._held(), self._layout)

    def copyto(self, other: NDArray | ContextLike) -> NDArray:
        """Copy into another array of the same shape, or to a new one on a context. Returns it."""
        if isinstance(other, NDArray):
            other._write(as_device_array(self, other, "The array to copy"))
            return other
        if not isinstance(other, Context | jax.Device):
            raise BadTypeError(
                f"copyto was given a {type(other).__name__}; expected an NDArray or a context."
            )
        context = as_context(other)
        return self._wrap(cast(self._held(), self.dtype, context), context)

    def as_in_context(self, context: ContextLike) -> NDArray:
        """The array itself if it is on `context`, and otherwise a copy there."""
        target = as_context(context, "context")
        return self if target == self.context else self.copyto(target)

    def wait_to_read(self) -> None:
        """Wait until the contents have been computed."""
        jax.block_until_ready(self._cell.value)

    def reshape(self, *sizes: Any, shape: Any = None, reverse: bool = False) -> NDArray:
        """A view in another shape, given as a tuple or as separate sizes.

        The special sizes 0 and -1 to -4, and `reverse`, mean what they do to `nd.Reshape`.
        """
        if bool(sizes) == (shape is not None):
            raise BadTypeError("Give reshape one shape: a.reshape(2, 3) or a.reshape((2, 3)).")
        wanted = shape if not sizes else sizes[0] if len(sizes) == 1 else sizes
        op = OPERATORS["Reshape"]
        try:
            attributes = op.parse({"shape": to_text(wanted), "reverse": to_text(reverse)})
            (result,) = result_types(
                op, attributes, (jax.ShapeDtypeStruct(self.shape, self.dtype),)
            )
        except GraphError as error:
            raise ShapeError(f"Cannot reshape {self.shape} to {wanted!r}: {error}") from None
        return self._prefix(result.shape)

    def __getitem__(self, key: Any) -> NDArray:
        selection = select(key, self.shape)
        if isinstance(selection, Stretch):
            return self._view(selection)
        with eagerly():
            return self._wrap(gather(self._read(), selection), self.context)

    def __setitem__(self, key: Any, value: Any) -> None:
        selection = select(key, self.shape)
        if isinstance(value, NDArray) and isinstance(selection, Stretch):
            place = (self._cell, self._start + selection.start, selection.shape)
            if (value._cell, value._start, value.shape) == place:
                return  # The end of `a[i] += b`, which has already written through the view.
        view = self._view(selection) if isinstance(selection, Stretch) else None
        layout = self.context if view is None else view._layout
        elements = filled(value, selection.shape, self.dtype, layout, "The value assigned")
        if view is not None:
            view._write(elements)
        else:
            with eagerly():
                self._write(scatter(self._read(), selection, elements))

    def _view(self, stretch: Stretch) -> NDArray:
        return self._over(self._cell, self._start + stretch.start, stretch.shape)

    def __len__(self) -> int:
        if not self.shape:
            raise BadTypeError("An array with no axes has no length.")
        return self.shape[0]

    def __iter__(self) -> Iterator[NDArray]:
        return (self[row] for row in range(len(self)))

    def __bool__(self) -> bool:
        return self.size != 0 and bool(self.asscalar())

    def __float__(self) -> float:
        return float(self.asscalar())

    def __int__(self) -> int:
        return int(self.asscalar())

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> HostArray:
        if copy is False:
            raise BadValueError("NumPy cannot share an NDArray's memory; allow a copy.")
        return np.array(self._numbers(), dtype)

    def __jax_array__(self) -> jax.Array:
        return self._fetched()

    def __copy__(self) -> NDArray:
        return self.copy()

    def __deepcopy__(self, memo: object) -> NDArray:
        return self.copy()

    def __repr__(self) -> str:
        sizes = "x".join(map(str, self.shape))
        dtype = "" if self.dtype == np.float32 else f" {self.dtype}"
        held = held_here(self._held())
        numbers = "(in another process)" if held is None else np.asarray(held)
        return f"\n{numbers}\n<NDArray {sizes}{dtype} @{site_of(self._layout)}>"

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Callable[..., NDArray]: ...


class _Method:
    """An operator's function as a method, made when it is first used."""

    def __init__(self, functions: Namespace, name: str) -> None:
        self._functions, self._name = functions, name

    def __get__(self, array: NDArray | None, owner: type) -> Any:
        function = getattr(self._functions, self._name)
        return function if array is None else types.MethodType(function, array)


def add_methods(functions: Namespace) -> None:
    """Make these functions, which are written in terms of `NDArray`, its methods too."""
    for name in set(METHODS) - set(vars(NDArray)):
        setattr(NDArray, name, _Method(functions, name))


def as_device_array(given: Any, like: NDArray, what: str) -> jax.Array:
    """`given`, which must have the shape of `like`, in its type and its layout.

    A float may be rounded to a narrower one; any other change of value is an error.
    """
    values = as_values(given, what)
    if values.shape != like.shape:
        raise ShapeError(f"{what} has shape {values.shape}; expected {like.shape}.")
    return convert(values, like.dtype, like._layout, what)
