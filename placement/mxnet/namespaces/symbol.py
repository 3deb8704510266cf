"""The symbolic front end, also called `sym`: build a graph, tag its parts, and bind it.

Besides the names below, it has a function for every operator, such as `FullyConnected`.
"""

import sys as _sys
from typing import Any as _Any

from placement.mxnet.namespaces import ndarray as _ndarray
from placement.mxnet.namespaces import symbol_random as random
from placement.mxnet.ops.custom import reserve as _reserve
from placement.mxnet.ops.custom import shorthand_or_operator as _shorthand_or_operator
from placement.mxnet.symbol import shorthands as _shorthands
from placement.mxnet.symbol.constructors import (
    Custom,
    Group,
    Variable,
    arange,
    contrib,
    full,
    hypot,
    linalg,
    load,
    load_json,
    maximum,
    minimum,
    ones,
    power,
    zeros,
)
from placement.mxnet.symbol.constructors import internal as _internal  # noqa: F401
from placement.mxnet.symbol.parallel_do import parallel_do
from placement.mxnet.symbol.symbol import Symbol
from placement.mxnet.symbol.symbol import functions as _functions

var = Variable
pow = power

# ruff: noqa: F822
__all__ = [
    "Custom",
    "Group",
    "Symbol",
    "Variable",
    "arange",
    "contrib",
    "eye",
    "full",
    "hypot",
    "linalg",
    "linspace",
    "load",
    "load_json",
    "maximum",
    "minimum",
    "ones",
    "parallel_do",
    "pow",
    "power",
    "random",
    "split_v2",
    "var",
    "zeros",
]


def __getattr__(name: str) -> _Any:
    return _shorthand_or_operator(name, __all__, _shorthands, _functions)


def __dir__() -> list[str]:
    return sorted({*__all__, *dir(_functions)})


_reserve(_sys.modules[__name__])
_reserve(_ndarray)
