"""Mutable arrays and array files, also called `nd`.

Besides the names below, it has a function for every operator, such as `dot`.
"""

from typing import Any as _Any

from placement.mxnet.formats.array_files import load, save
from placement.mxnet.namespaces import random
from placement.mxnet.ndarray import shorthands as _shorthands

# That module was loaded above, so this does not put it in the place of the function `array`.
from placement.mxnet.ndarray.array import NDArray
from placement.mxnet.ndarray.creation import arange, array, empty, full, ones, waitall, zeros
from placement.mxnet.ndarray.operators import Custom, contrib, linalg
from placement.mxnet.ndarray.operators import functions as _functions
from placement.mxnet.ndarray.operators import internal as _internal  # noqa: F401
from placement.mxnet.ndarray.shorthands import maximum, minimum, power
from placement.mxnet.ops.custom import shorthand_or_operator as _shorthand_or_operator

# ruff: noqa: F822
__all__ = [
    "Custom",
    "NDArray",
    "add",
    "arange",
    "array",
    "concatenate",
    "contrib",
    "divide",
    "empty",
    "equal",
    "eye",
    "full",
    "greater",
    "greater_equal",
    "lesser",
    "lesser_equal",
    "linalg",
    "linspace",
    "load",
    "logical_and",
    "logical_or",
    "logical_xor",
    "maximum",
    "minimum",
    "modulo",
    "moveaxis",
    "multiply",
    "not_equal",
    "ones",
    "power",
    "random",
    "save",
    "split_v2",
    "subtract",
    "true_divide",
    "waitall",
    "zeros",
]


def __getattr__(name: str) -> _Any:
    return _shorthand_or_operator(name, __all__, _shorthands, _functions)


def __dir__() -> list[str]:
    return sorted({*__all__, *dir(_functions)})
