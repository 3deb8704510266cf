"""Model-parallel placement on JAX, with an exact report of what it costs."""

from placement import symbol
from placement import symbol as sym
from placement.core.context import Context, cpu, current_context, gpu, tpu
from placement.core.errors import PlacementError
from placement.core.scope import AttrScope
from placement.ops.custom import operator
from placement.symbol import naming as name

__all__ = [
    "AttrScope",
    "Context",
    "PlacementError",
    "cpu",
    "current_context",
    "gpu",
    "name",
    "operator",
    "sym",
    "symbol",
    "tpu",
]
