"""Pass: choose what the backward pass is handed, and what it computes again for itself.

JAX keeps a residual for nearly every element-wise operator, and each is a buffer that leaves a
segment. Often it is cheaper to keep one earlier value and redo the arithmetic. The best set to keep
is a minimum cut between what cannot be recomputed and what the backward pass reads.
"""

from collections.abc import Collection, Sequence

import numpy as np
import scipy.sparse
from scipy.sparse import csgraph

from placement.core.options import Options
from placement.graph.ir import Graph, Node, Phase, Value
from placement.plan import work
from placement.plan.prune import prune
from placement.plan.segments import cut_segments

_SOURCE, _SINK = 0, 1
# SciPy's capacities are 32-bit. The finite ones are scaled to total half of this.
_INFINITE = 2**30


def choose_residuals(graph: Graph, options: Options) -> Graph:
    """The graph with cheap residuals recomputed in the backward pass."""
    if all(node.phase is not Phase.BACKWARD for node in graph.nodes):
        return graph
    forward = prune(_without_backward(graph))
    needed = set(forward.nodes)
    recomputed: set[Node] = set()
    for segment in cut_segments(graph, options):
        if segment[0].phase is Phase.FORWARD:
            recomputed.update(_cheaper_to_redo(graph, segment, needed))
    return recompute(graph, recomputed)


def recompute(graph: Graph, recomputed: Collection[Node]) -> Graph:
    """The graph with backward running these forward nodes again, each when first needed."""
    position = {node: index for index, node in enumerate(graph.nodes)}
    twins: dict[Value, Value] = {}
    nodes = []
    for node in graph.nodes:
        if node.phase is Phase.BACKWARD:
            missing, pending = set(), list(node.inputs)
            while pending:
                value = pending.pop()
                producer = graph.producers.get(value)
                if producer in recomputed and value not in twins and producer not in missing:
                    assert producer is not None
                    missing.add(producer)
                    pending += producer.inputs
            for step in sorted(missing, key=position.__getitem__):
                nodes.append(step.cloned(twins, phase=Phase.BACKWARD, task=node.task))
            node = node.rewired(twins)
        nodes.append(node)
    return prune(graph.with_nodes(nodes))


def _without_backward(graph: Graph) -> Graph:
    return graph.with_nodes(node for node in graph.nodes if node.phase is not Phase.BACKWARD)


def _cheaper_to_redo(graph: Graph, segment: Sequence[Node], needed: Collection[Node]) -> list[Node]:
    """The nodes of one forward segment on the far side of the cut.

    Each node is a vertex and each value another, joined by an edge that costs as much as keeping
    the value. An edge from the source to a node costs as much as running it again. What comes into
    the segment is in memory anyway, so recomputation never reaches back further.
    """
    vertex: dict[Node | Value, int] = {}
    edges: dict[tuple[int, int], float] = {}
    inside = set(segment)
    for node in segment:
        here = vertex[node] = len(vertex) + 2
        is_cheap = node.op.name in work.FUSIBLE
        edges[_SOURCE, here] = work.seconds(node) * (node in needed) if is_cheap else np.inf
        edges.update(((vertex[value], here), np.inf) for value in node.inputs if value in vertex)
        for value in node.outputs:
            there = vertex[value] = len(vertex) + 2
            outside = [reader for reader in graph.readers.get(value, ()) if reader not in inside]
            phases = {reader.phase for reader in outside}
            leaves_anyway = value in graph.returned or phases - {Phase.BACKWARD}
            edges[here, there] = (
                0 if leaves_anyway else work.buffer_seconds(node, value.type.nbytes)
            )
            if any(reader.phase is Phase.BACKWARD for reader in outside):
                edges[there, _SINK] = np.inf
    far = _far_side(edges, len(vertex) + 2)
    return [node for node in segment if vertex[node] in far]


def _far_side(edges: dict[tuple[int, int], float], size: int) -> set[int]:
    """The sink's side of a minimum cut, as small as it can be."""
    costs = np.array(list(edges.values()))
    finite = np.isfinite(costs)
    scale = _INFINITE / 2 / max(costs[finite].sum(), 1e-12)
    capacities = np.where(finite, np.ceil(costs * scale), _INFINITE).astype(np.int32)
    tails, heads = np.array(list(edges), dtype=np.int32).T
    network = scipy.sparse.csr_array((capacities, (tails, heads)), shape=(size, size))
    spare = (network - csgraph.maximum_flow(network, _SOURCE, _SINK).flow) > 0
    return set(csgraph.breadth_first_order(spare.T, _SINK, return_predecessors=False).tolist())
