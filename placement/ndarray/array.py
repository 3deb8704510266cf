"""`NDArray`: a mutable array on one device."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from placement.core.context import Context
from placement.core.errors import ShapeError
from placement.ndarray._convert import HostArray, as_values, convert
from placement.ndarray._storage import Shape, View
from placement.ops.attributes import DType


class NDArray(View):
    """A mutable array on one device."""

    __slots__ = ()

    @property
    def shape(self) -> Shape:
        """The size of each axis."""
        return self._shape

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return self._cell.dtype

    @property
    def context(self) -> Context:
        """The device that holds it."""
        return self._cell.context

    def asnumpy(self) -> HostArray:
        """A NumPy copy, which is the caller's to change."""
        return np.array(self._read())


def as_device_array(given: Any, like: NDArray, what: str) -> jax.Array:
    """`given`, which must have the shape of `like`, in its type and on its device."""
    values = as_values(given, what)
    if values.shape != like.shape:
        raise ShapeError(f"{what} has shape {values.shape}; expected {like.shape}.")
    return convert(values, like.dtype, like.context, what)
