"""What a function has in the host's memory: by JAX's own memory kinds, or to be streamed."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from placement.compiler.offload.marks import (
    WEIGHTS,
    insists,
    is_cpu,
    is_sent_to_host,
    streamed_inputs,
    with_derived,
)
from placement.compiler.place.loops import place_loops
from placement.function.shares import shares_like
from placement.ir import ops
from placement.ir.constraints import is_in_host_memory
from placement.ir.graph import Graph, Port, Role, Value
from placement.ir.primitives import every_node
from placement.options import Options

# With no memory limit, a loop fetches weights of up to this many bytes once, before its first turn.
_ROOM_FOR_A_LOOP = 1 << 30


def is_on_host(leaf: Any) -> bool:
    """Whether an array, or any share of one, has one of the host's memory kinds."""
    return any(is_in_host_memory(getattr(a, "sharding", None)) for a in shares_like(leaf) or [leaf])


def may_stream(graph: Graph, options: Options, leaves: Sequence[Any]) -> bool:
    """Whether anything may be offloaded, as far as can be told before roles are known."""
    has_limit = options.memory_limit is not None
    is_tagged = has_limit and any(is_cpu(port.place) for port in graph.inputs)
    return bool(options.offload) or is_tagged or insists(graph) or any(map(is_on_host, leaves))


def with_memory_kinds(graph: Graph, arrays: Sequence[Any]) -> Graph:
    """The graph that keeps the host's memory where these inputs have it, or a result is sent there.

    A result that replaces such an input stays there too.
    """

    def kept(port: Port, on_host: bool) -> Port:
        return port._replace(on_host=True if on_host else None)

    inputs = tuple(map(kept, graph.inputs, map(is_on_host, arrays)))
    outputs = tuple(
        p._replace(on_host=True) if is_sent_to_host(graph, p.value) else p for p in graph.outputs
    )
    return dataclasses.replace(graph, inputs=inputs, outputs=outputs)


def layered_inputs(graph: Graph, options: Options, leaves: Sequence[Any]) -> dict[Value, int]:
    """The inputs that, if they are stacks, are to be dealt with a layer at a time.

    Each has the number of equal shares that it comes in, or 0. That is all there is to go by in a
    function with no scan, such as an optimiser's update.
    """
    scans = (node for node in graph.nodes if node.op.name == "scan")
    saves = any(n.op is ops.TO_HOST for scan in scans for n in every_node(scan.bodies[0]))
    streamed = streamed_inputs(graph, options)

    def is_layered(port: Port, leaf: Any) -> bool:
        if streamed and _equal_shares(leaf):
            return True
        if options.offload or saves:
            return port.role in WEIGHTS
        may_be_cut = options.memory_limit is not None or bool(shares_like(leaf))
        return may_be_cut and port.value in streamed and port.role is not Role.DATA

    pairs = zip(graph.inputs, leaves, strict=True)
    return {port.value: _equal_shares(leaf) for port, leaf in pairs if is_layered(port, leaf)}


def _equal_shares(leaf: Any) -> int:
    """How many shares a leaf has along its first axis, if they are equal; otherwise 0."""
    shares = shares_like(leaf)
    return len(shares) if all(len(shares) * s.shape[0] == leaf.shape[0] for s in shares) else 0


def with_placed_loops(graph: Graph, options: Options) -> Graph:
    """As `place_loops`. A loop may hold its offloaded weights if they take half the limit."""
    limit: Any = options.memory_limit
    limits = [limit] if isinstance(limit, int) else list(dict(limit or ()).values())
    room = min(limits) / 2 if limits else _ROOM_FOR_A_LOOP
    streamed = streamed_inputs(graph, options)
    return place_loops(graph, with_derived(graph, streamed) if streamed else (), room)
