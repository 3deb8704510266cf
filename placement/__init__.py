"""Model-parallel placement on JAX, with an exact report of what it costs."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from placement.auto.answer import Placement
from placement.auto.auto_place import auto_place
from placement.contrib.fetch import fetch
from placement.contrib.parallel import Parallel, Parallelizable
from placement.contrib.pipeline_helper import PipelineHelper
from placement.cost.topology import Topology
from placement.costs import cost_report
from placement.devices import Context, Mesh, cpu, current_context, gpu, tpu
from placement.errors import PlacementError, PlacementWarning
from placement.function import costs as _function_costs  # noqa: F401  (registers with cost_report)
from placement.function import units as _function_units  # noqa: F401  (registers with auto_place)
from placement.function.jit import PlacedFunction, jit, value_and_grad
from placement.function.per_part import per_part
from placement.mxnet import costs as _symbol_costs  # noqa: F401
from placement.mxnet import units as _symbol_units  # noqa: F401
from placement.mxnet.executor.executor import Executor
from placement.mxnet.hardware import cpu_pinned
from placement.mxnet.namespaces import (
    attribute,
    base,
    callback,
    context,
    executor,
    initializer,
    io,
    lr_scheduler,
    metric,
    model,
    module,
    monitor,
    ndarray,
    optimizer,
    random,
    rnn,
    symbol,
    viz,
)
from placement.mxnet.namespaces import initializer as init
from placement.mxnet.namespaces import module as mod
from placement.mxnet.namespaces import monitor as mon
from placement.mxnet.namespaces import ndarray as nd
from placement.mxnet.namespaces import symbol as sym
from placement.mxnet.namespaces import testing as test_utils
from placement.mxnet.namespaces.base import MXNetError
from placement.mxnet.ops.absent import why_absent as _why_absent
from placement.mxnet.ops.custom import operator
from placement.mxnet.symbol import names as name
from placement.mxnet.symbol.shape_mode import is_np_shape, np_shape, set_np_shape
from placement.options import Options
from placement.pickles import MOVED as _MOVED
from placement.report.recording import Recording
from placement.report.report import Report
from placement.tags import AttrScope
from placement.util import aliases as _aliases

__version__ = "0.1.0"

__all__ = [
    "AttrScope",
    "Context",
    "Executor",
    "MXNetError",
    "Mesh",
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
    "attribute",
    "auto_place",
    "base",
    "callback",
    "context",
    "cost_report",
    "cpu",
    "cpu_pinned",
    "current_context",
    "executor",
    "fetch",
    "gpu",
    "init",
    "initializer",
    "io",
    "is_np_shape",
    "jit",
    "lr_scheduler",
    "metric",
    "mod",
    "model",
    "module",
    "mon",
    "monitor",
    "name",
    "nd",
    "ndarray",
    "np_shape",
    "operator",
    "optimizer",
    "per_part",
    "random",
    "rnn",
    "set_np_shape",
    "sym",
    "symbol",
    "test_utils",
    "tpu",
    "value_and_grad",
    "viz",
]

_aliases.publish(__name__)
_aliases.forward(__name__, _MOVED)

if not _TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        why = _why_absent(name)
        raise AttributeError(
            f"module {__name__!r} has no attribute {name!r}" + f". {why}" * bool(why)
        )
