"""Pass: an update makes what it can from one gradient alone where that is read.

Clipping by a global norm widens and squares every gradient before it sums any. Across places those
sums are segments of their own, so both results would be stored, at four times the gradients' bytes.
"""

from collections.abc import Iterable, Mapping

from placement.compiler.simplify.constants import recipes
from placement.compiler.simplify.dce import prune
from placement.ir.graph import Graph, Node, Phase, Value
from placement.ir.primitives import ELEMENTWISE

_MOST_NODES = 8


def remake_in_updates(graph: Graph) -> Graph:
    """Give each reader its own such nodes. XLA merges those that share a segment."""
    update = [node for node in graph.nodes if node.phase is Phase.UPDATE]
    if len({node.place for node in update}) < 2:
        return graph
    constants = recipes(Graph((), tuple(update), ()))
    known: dict[Value, tuple[Node, ...]] = {}
    nodes: list[Node] = []
    for node in graph.nodes:
        if node.phase is Phase.UPDATE:
            own = {value for value in node.reads if value not in constants}
            if _follows_one(graph, node, own, known):
                recipe = (*_steps(node.reads, constants), *_steps(own, known), node)
                known.update({node.outputs[0]: recipe} if len(recipe) <= _MOST_NODES else {})
            if known.keys().isdisjoint(node.outputs):
                made: dict[Value, Value] = {}
                near = (v for v in node.reads if v in known and graph.places[v] == node.place)
                nodes += [step.cloned(made) for step in _steps(near, known)]
                node = node.rewired(made)
        nodes.append(node)
    return prune(graph.with_nodes(nodes))


def _steps(values: Iterable[Value], known: Mapping[Value, tuple[Node, ...]]) -> Iterable[Node]:
    return dict.fromkeys(step for value in values for step in known.get(value, ()))


def _follows_one(
    graph: Graph, node: Node, reads: set[Value], known: Mapping[Value, tuple[Node, ...]]
) -> bool:
    """Whether it works on the elements of one array, which the passes made or which is known."""
    if node.op.name not in ELEMENTWISE or len(reads) != 1 or len(node.outputs) != 1:
        return False
    (value,) = reads
    maker = graph.producers.get(value)
    if maker is None or maker.place != node.place or not value.type.shape:
        return False
    return value in known or maker.phase is not Phase.UPDATE
