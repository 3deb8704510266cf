"""Compiling segments: each distinct one once, and several at a time."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax

from placement.core.context import Context, device_of
from placement.graph.evaluate import evaluate
from placement.graph.ir import Graph
from placement.plan.plan import Run, Segment


class Variant(NamedTuple):
    """What an executable is specific to."""

    segment: Segment
    device: Context
    donated: tuple[int, ...]

    @staticmethod
    def of(run: Run) -> "Variant":
        return Variant(run.segment, run.device, run.donated)


def compile_runs(runs: Iterable[Run]) -> dict[Variant, Any]:
    """The executable for each run."""
    variants = sorted(
        dict.fromkeys(map(Variant.of, runs)), key=lambda v: -len(v.segment.graph.nodes)
    )
    # Lowering is Python, and stays on this thread. XLA releases the interpreter as it compiles.
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        futures = {variant: pool.submit(_lower(variant).compile) for variant in variants}
        return {variant: future.result() for variant, future in futures.items()}


def is_wide(graph: Graph) -> bool:
    """Whether the graph has 64-bit values, which JAX would truncate unless told to keep them."""
    values = [port.value for port in graph.inputs]
    values += [value for node in graph.nodes for value in (*node.inputs, *node.outputs)]
    return any(map(_is_wide_type, {value.type.dtype for value in values})) or any(
        is_wide(body) for node in graph.nodes for body in node.bodies
    )


def _is_wide_type(dtype: Any) -> bool:
    return dtype.name in ("float64", "int64", "uint64", "complex128")


def _lower(variant: Variant) -> Any:
    graph = variant.segment.graph
    sharding = jax.sharding.make_single_device_sharding(device_of(variant.device))
    examples = [
        jax.ShapeDtypeStruct(shape, dtype, weak_type=weak, sharding=sharding)
        for shape, dtype, weak in (port.value.type for port in graph.inputs)
    ]
    jitted = jax.jit(
        lambda *arrays: evaluate(graph, *arrays),
        out_shardings=sharding,
        donate_argnums=variant.donated,
        keep_unused=True,
    )
    with (
        jax.enable_x64(is_wide(graph)),
        jax.default_device(device_of(variant.device)),
        jax.disable_jit(False),
    ):
        return jitted.lower(*examples)
