"""Model-parallel placement on JAX, with an exact report of what it costs."""

from placement import ndarray, symbol
from placement import ndarray as nd
from placement import symbol as sym
from placement.api.auto.place import Placement, auto_place
from placement.api.costs import cost_report
from placement.api.fetching import fetch
from placement.api.parallel import Parallel, Parallelizable
from placement.api.pipeline_helper import PipelineHelper
from placement.core.aliases import register_aliases as _register_aliases
from placement.core.context import Context, cpu, current_context, gpu, tpu
from placement.core.errors import PlacementError, PlacementWarning
from placement.core.options import Options
from placement.core.scope import AttrScope
from placement.cost.topology import Topology
from placement.functions.placed import PlacedFunction, jit, value_and_grad
from placement.ndarray import random
from placement.ops.custom import operator
from placement.report.recording import Recording
from placement.report.report import Report
from placement.symbol import naming as name
from placement.symbol.executor import Executor
from placement.training.namespaces import (
    callback,
    initializer,
    io,
    lr_scheduler,
    metric,
    model,
    module,
    optimizer,
    rnn,
    viz,
)
from placement.training.namespaces import initializer as init
from placement.training.namespaces import module as mod

__all__ = [
    "AttrScope",
    "Context",
    "Executor",
    "Options",
    "Parallel",
    "Parallelizable",
    "PipelineHelper",
    "PlacedFunction",
    "Placement",
    "PlacementError",
    "PlacementWarning",
    "Recording",
    "Report",
    "Topology",
    "auto_place",
    "callback",
    "cost_report",
    "cpu",
    "current_context",
    "fetch",
    "gpu",
    "init",
    "initializer",
    "io",
    "jit",
    "lr_scheduler",
    "metric",
    "mod",
    "model",
    "module",
    "name",
    "nd",
    "ndarray",
    "operator",
    "optimizer",
    "random",
    "rnn",
    "sym",
    "symbol",
    "tpu",
    "value_and_grad",
    "viz",
]

_register_aliases(__name__)
