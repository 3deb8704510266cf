"""Mutable storage out of immutable JAX arrays: a cell, and views of it."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, Self, TypeAlias

import jax
import numpy as np
import numpy.typing as npt

from placement.errors import BadValueError
from placement.mxnet.ndarray.immediate import immediate
from placement.mxnet.ndarray.layout import (
    Layout,
    Shards,
    context_of,
    destination,
    fitted,
    is_on_host,
    laid_out,
    on_devices,
    site_of,
)
from placement.mxnet.ops.attributes import DType
from placement.runtime.distributed import processes
from placement.runtime.distributed.digests import noted
from placement.runtime.distributed.remote import is_elsewhere, readable

Shape: TypeAlias = tuple[int, ...]


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """Compute with 64-bit types kept, and at once: under `jax.jit`, a cell would keep a tracer."""
    with jax.enable_x64(True), jax.core.eval_context():
        yield


def adopt(host: npt.NDArray[Any], layout: Layout) -> jax.Array:
    """`host` on its devices, with no private copy first. The caller must not touch it again."""
    if isinstance(layout, Shards) and processes.several():
        return laid_out(host, layout)
    with eagerly():
        placed: jax.Array = jax.device_put(host, destination(layout))
    return noted(placed, host)


class Cell:
    """A JAX array that can be replaced, and a count of the times that it was.

    Every value that it holds has its `layout`. Its `context` is the first device of that.
    """

    __slots__ = ("context", "dtype", "layout", "private", "shape", "value", "version")

    def __init__(self, value: jax.Array | None, shape: Shape, dtype: DType, layout: Layout) -> None:
        self.value = value  # `None` stands for zeros that nobody has read.
        self.shape = shape
        self.dtype = dtype
        self.layout = layout
        self.context = context_of(layout)
        self.version = 0
        # Whether an update made the value and only executors have seen it, so it may be donated.
        self.private = False

    def contents(self) -> jax.Array:
        """The value, allocated if need be. Zeros come from NumPy, which compiles nothing."""
        if self.value is None:
            self.value = adopt(np.zeros(self.shape, self.dtype), self.layout)
        return self.value

    def gathered(self) -> jax.Array:
        """The value, all on the first device."""
        value = self.contents()
        return laid_out(value, self.context) if isinstance(self.layout, Shards) else value


class View:
    """Consecutive elements of a cell, in row-major order, seen in some shape."""

    __slots__ = ("__weakref__", "_cached", "_cell", "_shape", "_start", "_whole")
    _cell: Cell
    _shape: Shape
    _start: int
    _whole: bool
    # For a part of a cell, or another layout: the cell's version, the layout and the contents.
    _cached: tuple[int, Layout, jax.Array] | None

    @classmethod
    def _over(cls, cell: Cell, start: int, shape: Shape) -> Self:
        view = object.__new__(cls)
        view._cell, view._start, view._shape, view._cached = cell, start, shape, None
        view._whole = shape == cell.shape
        return view

    @classmethod
    def _wrap(cls, value: jax.Array, layout: Layout) -> Self:
        """A new array that holds `value`, which already has that layout."""
        return cls._over(Cell(value, value.shape, value.dtype, layout), 0, value.shape)

    @classmethod
    def _blank(cls, shape: Shape, dtype: npt.DTypeLike, layout: Layout) -> Self:
        """Zeros that are only allocated when they are first read."""
        shape = tuple(shape)
        return cls._over(Cell(None, shape, np.dtype(dtype), layout), 0, shape)

    def _prefix(self, shape: Shape) -> Self:
        """A view of the first `prod(shape)` elements, in that shape."""
        if math.prod(shape) > math.prod(self._shape):
            raise BadValueError(f"An array of shape {self._shape} has no room for shape {shape}.")
        return self._over(self._cell, self._start, tuple(shape))

    @property
    def _layout(self) -> Layout:
        """That of its contents. A part of a sharded array is put together on the first device."""
        return self._cell.layout if self._whole else self._cell.context

    def _lay_out(self, layout: Layout) -> None:
        """From now on, hold a whole array that is at that site, or on its first device, so."""
        cell = self._cell
        if self._whole and site_of(cell.layout) in (site_of(layout), context_of(layout)):
            cell.value = None if cell.value is None else laid_out(cell.value, layout)
            cell.layout, cell.private = layout, False

    def _held(self) -> jax.Array:
        """The contents as they are laid out: the same object, until the cell is next written."""
        self._cell.private = False
        return self._borrow(self._layout)

    def _fetched(self) -> jax.Array:
        """As `_held`, but in the devices' own memory, to compute with."""
        value, layout = self._held(), self._layout
        return laid_out(value, on_devices(layout)) if is_on_host(layout) else value

    def _read(self) -> jax.Array:
        """The contents, all on the array's context."""
        value = self._held()
        return self._cell.gathered() if isinstance(self._layout, Shards) else value

    def _take(self, layout: Layout) -> jax.Array:
        """The contents, to be donated and written back: a copy, if anyone else may have them."""
        value, cell = self._borrow(layout), self._cell
        if (value is cell.value and cell.private) or not isinstance(value, jax.Array):
            return value
        with eagerly():
            if is_on_host(layout) and not is_elsewhere(value):  # No device computes there.
                copy: jax.Array = jax.device_put(value, value.sharding, may_alias=False)
                return copy
            return value.copy()

    def _clear(self) -> None:
        """Let go of a whole array's contents, which are about to be overwritten."""
        if self._whole:
            self._cell.value = None
            self._cell.version += 1

    def _borrow(self, layout: Layout) -> jax.Array:
        """The contents in this layout, for an executor, which passes them on to nobody."""
        cell = self._cell
        if self._whole and (layout is cell.layout or layout == cell.layout):
            value = cell.value
            return cell.contents() if value is None else value
        cached, version = self._cached, cell.version
        if cached is None or cached[:2] != (version, layout):
            value = cell.contents() if self._whole else cell.gathered()
            if not self._whole:
                with eagerly():
                    value = _part(value, np.int64(self._start), shape=self._shape)
            if layout != self._layout:
                value, cell.private = laid_out(value, layout), False  # They may share buffers.
            cached = self._cached = version, layout, value
        return cached[2]

    def _numbers(self) -> jax.Array:
        """The contents, for the host to read. Those of another process are an error."""
        return readable(self._held(), f"This array of shape {self._shape}")

    def _write(self, value: jax.Array, private: bool = False) -> None:
        """Write a value of this shape and type, in its layout or its context."""
        cell = self._cell
        if not self._whole:
            cached = cell.version + 1, cell.context, value
            with eagerly():
                value = _with_part(cell.gathered(), np.int64(self._start), value)
            self._cached = cached
        cell.value = fitted(value, cell.layout)
        cell.private = private
        cell.version += 1


def write_together(writes: Sequence[tuple[View, jax.Array]]) -> None:
    """Write each value into its array. An interrupt is passed on only once that is done."""
    try:
        for array, value in writes:
            array._write(value)
    except KeyboardInterrupt:
        write_together(writes)
        raise


# `start` is traced, so that a loop over the rows of an array compiles once.
@immediate
def _part(whole: jax.Array, start: jax.Array, *, shape: Shape) -> jax.Array:
    return jax.lax.dynamic_slice(whole.ravel(), (start,), (math.prod(shape),)).reshape(shape)


@immediate
def _with_part(whole: jax.Array, start: jax.Array, part: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_slice(whole.ravel(), part.ravel(), (start,)).reshape(whole.shape)
