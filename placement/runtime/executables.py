"""Compiling segments: each distinct one once, and several at a time."""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from placement.compiler.cpu.layouts import evaluate_for_cpu
from placement.compiler.plan import Instruction, Loop, Plan, Run, Segment
from placement.compiler.sharding.local import Collective
from placement.devices import Mesh, Site, device_of, members
from placement.ir import jax_internals, primitives
from placement.ir.evaluate import evaluate
from placement.ir.graph import Graph, TensorType, Value
from placement.ir.jax_internals import trace_settings
from placement.runtime.hlo import collectives_in
from placement.runtime.meshes import sharding_of
from placement.util.system import core_count


class Variant(NamedTuple):
    """What an executable is specific to.

    Attributes:
        signals: Whether it has one more output, a scalar that the host can wait on.
    """

    segment: Segment
    device: Site
    donated: tuple[int, ...]
    signals: bool

    @staticmethod
    def of(run: Run) -> "Variant":
        return Variant(run.segment, run.device, run.donated, run.task is not None)

    @property
    def graph(self) -> Graph:
        """What is compiled."""
        return self.segment.partition.graph if self.segment.partition else self.segment.graph

    @property
    def cpu_options(self) -> dict[str, str] | None:
        """XLA's usual order on a CPU widens all a segment's narrow weights before it reads any."""
        is_cpu = members(self.device)[0].device_type == "cpu"
        return _FRUGAL if is_cpu and _narrow_weights(self.segment.graph) > 1 else None

    @property
    def key(self) -> Hashable:
        """The same for variants of different plans that can share an executable.

        Some of JAX's settings take effect only as a segment is lowered, so they are part of it.
        """
        device, settings = tuple(map(device_of, members(self.device))), trace_settings()
        return self.segment.structure, device, self.donated, self.signals, settings


_SIGNAL = Value(TensorType((), np.dtype(bool)))
_FRUGAL = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
# The executables that some plan is using.
_in_use: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()


def compile_runs(runs: Iterable[Run]) -> dict[Variant, Any]:
    """The executable for each run."""
    executables = {
        variant: _in_use.get(variant.key) for variant in dict.fromkeys(map(Variant.of, runs))
    }
    missing = [variant for variant, executable in executables.items() if executable is None]
    missing.sort(key=lambda variant: -len(variant.segment.graph.nodes))
    # Lowering is Python, and stays on this thread. XLA releases the interpreter as it compiles.
    with ThreadPoolExecutor(core_count()) as pool:
        futures = {
            variant: pool.submit(_lower(variant).compile, variant.cpu_options)
            for variant in missing
        }
        for variant, future in futures.items():
            executables[variant] = _in_use[variant.key] = jax_internals.accept_packed_inputs(
                future.result()
            )
    return executables


def as_compiled(plan: Plan, executables: Mapping[Variant, Any]) -> Plan:
    """The plan with XLA's own scratch memory and collectives, for each run that is among these."""
    figures: dict[Variant, dict[str, Any]] = {}
    for variant, executable in executables.items():
        analysis = executable.memory_analysis()
        figures[variant] = {"scratch": analysis.temp_size_in_bytes} if analysis else {}
        if isinstance(variant.device, Mesh):
            found = collectives_in(executable.as_text(), variant.device.shape)
            figures[variant]["compiled"] = _with_reasons(found, variant.segment)

    def measured(each: Instruction) -> Instruction:
        if isinstance(each, Loop):
            return each._replace(turn=as_compiled(each.turn, executables))
        return each._replace(**figures.get(Variant.of(each), {})) if isinstance(each, Run) else each

    return dataclasses.replace(plan, step=tuple(map(measured, plan.step)))


def is_wide(graph: Graph) -> bool:
    """Whether the graph has 64-bit values, which JAX would truncate unless told to keep them."""
    values = [port.value for port in graph.inputs]
    values += [value for node in graph.nodes for value in (*node.inputs, *node.outputs)]
    return any(map(_is_wide_type, {value.type.dtype for value in values})) or any(
        is_wide(body) for node in graph.nodes for body in node.bodies
    )


def _is_wide_type(dtype: Any) -> bool:
    return dtype.name in ("float64", "int64", "uint64", "complex128")


def _narrow_weights(graph: Graph) -> int:
    """How many operands of products are made from narrow inputs alone, by cheap operations."""
    is_narrow = {port.value: port.value.type.dtype.itemsize < 4 for port in graph.inputs}
    count = 0
    for node in graph.nodes:
        known = [is_narrow[value] for value in node.reads if value in is_narrow]
        if node.op.name in primitives.PRODUCTS:
            count += any(known)
        elif node.bodies:
            count += sum(map(_narrow_weights, node.bodies))
        elif len(known) == len(node.reads):
            is_narrow.update(dict.fromkeys(node.outputs, any(known)))
    return count


def _lower(variant: Variant) -> Any:
    site = variant.device
    platform = "cpu" if device_of(members(site)[0]).platform == "cpu" else None
    with jax.default_device(None if isinstance(site, Mesh) else device_of(site)):
        return lower(variant, variant.graph, lambda value: sharding_of(value, site), platform)


def lower(
    variant: Variant, graph: Graph, sharding: Callable[[Value], Any], platform: str | None
) -> Any:
    """A variant's graph, lowered for these shardings, and for a platform or else for theirs."""
    examples = [
        jax.ShapeDtypeStruct(*v.type[:2], weak_type=v.type.weak, sharding=sharding(v))
        for v in (port.value for port in graph.inputs)
    ]
    is_mesh = isinstance(variant.device, Mesh)
    results = [*(port.value for port in graph.outputs), *[_SIGNAL] * variant.signals]
    write = evaluate_for_cpu if platform == "cpu" and not is_mesh else evaluate
    jitted = jax.jit(
        lambda *arrays: [*write(graph, *arrays), *[True] * variant.signals],
        out_shardings=list(map(sharding, results)) or None,
        donate_argnums=variant.donated,
        keep_unused=True,
    )
    with (
        jax.enable_x64(is_wide(graph)),
        jax.disable_jit(False),
        # Processes pair their parts of a mesh's program by its text, which would cover the callers.
        jax_internals.without_tracebacks() if is_mesh else contextlib.nullcontext(),
    ):
        return jitted.trace(*examples).lower(lowering_platforms=(platform,) if platform else None)


def _with_reasons(found: Iterable[Collective], segment: Segment) -> tuple[Collective, ...]:
    """XLA's collectives. For those that were foreseen, the plan knows whether they are forced."""
    foreseen = segment.partition.collectives if segment.partition else ()
    forced = {(each.kind, each.tensor): each.is_forced for each in foreseen}
    return tuple([c._replace(is_forced=forced.get((c.kind, c.tensor), c.is_forced)) for c in found])
