"""Model-parallel placement on JAX, with an exact report of what it costs."""

from placement import ndarray, symbol
from placement import ndarray as nd
from placement import symbol as sym
from placement.core.context import Context, cpu, current_context, gpu, tpu
from placement.core.errors import PlacementError
from placement.core.options import Options
from placement.core.scope import AttrScope
from placement.ndarray import random
from placement.ops.custom import operator
from placement.symbol import naming as name

__all__ = [
    "AttrScope",
    "Context",
    "Options",
    "PlacementError",
    "cpu",
    "current_context",
    "gpu",
    "name",
    "nd",
    "ndarray",
    "operator",
    "random",
    "sym",
    "symbol",
    "tpu",
]
