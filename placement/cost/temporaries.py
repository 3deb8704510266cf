"""An estimate of the scratch memory that XLA gives a segment, made without compiling it."""

from collections import Counter

from placement.graph.ir import Graph, Node, Value
from placement.plan.work import FUSIBLE

# These give another shape or name to the same bytes.
_VIEWS = frozenset("copy expand_dims identity name reshape squeeze stop_gradient".split())
# Besides the fusible ops, these compute their fusible operands on the fly.
_FUSING = FUSIBLE | {"concatenate", "dynamic_slice", "dynamic_update_slice", "pad", "transpose"}


def temporary_bytes(graph: Graph) -> int:
    """The most that running `graph` holds at once, beyond its inputs and outputs."""
    stored = stored_values(graph)
    last_read = _last_reads(graph, stored)
    ending = Counter[int]()
    live = most = 0
    for index, node in enumerate(graph.nodes):
        made = 0
        for value in node.outputs:
            if value in stored and value not in graph.returned:
                made += value.type.nbytes
                ending[last_read.get(value, index)] += value.type.nbytes
        # A fused loop writes over an operand that it is the last to read.
        overwritten = min(made, ending[index]) if node.op.name in FUSIBLE else 0
        most = max(most, live + made - overwritten + _inner_bytes(node))
        live += made - ending[index]
    return most


def stored_values(graph: Graph) -> set[Value]:
    """The results that get a buffer of their own."""
    wanted = set(graph.returned)
    stored = set()
    for node in reversed(graph.nodes):
        name = node.op.name
        if name in _VIEWS and graph.returned.isdisjoint(node.outputs):
            if not wanted.isdisjoint(node.outputs):
                wanted.update(node.inputs)
            continue
        if name in _FUSING:
            stored.update(wanted.intersection(node.outputs))
        else:
            stored.update(node.outputs)
            wanted.update(node.inputs)
    return stored


def _last_reads(graph: Graph, stored: set[Value]) -> dict[Value, int]:
    """When each value is last read. A node with no buffer runs as late as its own readers do."""
    last: dict[Value, int] = {}
    for index, node in reversed(list(enumerate(graph.nodes))):
        runs = max([index, *(last.get(value, 0) for value in node.outputs if value not in stored)])
        for value in node.inputs:
            last[value] = max(runs, last.get(value, 0))
    return last


def _inner_bytes(node: Node) -> int:
    """What a node needs only while it runs: for a loop, one turn's worth."""
    if node.op.name == "conv_general_dilated":
        # XLA rearranges the operands and the result into the layout that its kernel prefers.
        return sum(value.type.nbytes for value in (*node.inputs, *node.outputs))
    return max(
        (
            temporary_bytes(body) + sum(value.type.nbytes for value in body.returned)
            for body in node.bodies
        ),
        default=0,
    )
