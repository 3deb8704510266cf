"""Model-parallel placement on JAX, with an exact report of what it costs."""

from placement import ndarray, symbol
from placement import ndarray as nd
from placement import symbol as sym
from placement.api.costs import cost_report
from placement.api.parallel import Parallel, Parallelizable
from placement.core.context import Context, cpu, current_context, gpu, tpu
from placement.core.errors import PlacementError
from placement.core.options import Options
from placement.core.scope import AttrScope
from placement.functions.placed import jit, value_and_grad
from placement.ndarray import random
from placement.ops.custom import operator
from placement.report.report import Report
from placement.symbol import naming as name

__all__ = [
    "AttrScope",
    "Context",
    "Options",
    "Parallel",
    "Parallelizable",
    "PlacementError",
    "Report",
    "cost_report",
    "cpu",
    "current_context",
    "gpu",
    "jit",
    "name",
    "nd",
    "ndarray",
    "operator",
    "random",
    "sym",
    "symbol",
    "tpu",
    "value_and_grad",
]
