"""Pass: build constants where they are read, so that they are never copied or kept."""

from placement.compiler.simplify.dce import prune
from placement.devices import members
from placement.ir import ops
from placement.ir.graph import Graph, Node, Origin, Phase, Value
from placement.ir.primitives import FUSIBLE_OR_TRANSPOSE

# A constant that takes more nodes than this to build is treated as any other value.
_MOST_NODES = 24


def recipes(graph: Graph) -> dict[Value, tuple[Node, ...]]:
    """For each cheap constant, the nodes that build it."""
    found: dict[Value, tuple[Node, ...]] = {}
    for node in graph.nodes:
        # Readers of different parts of a rebuilt `split` would never share a segment.
        is_cheap = node.op.name in FUSIBLE_OR_TRANSPOSE and len(node.outputs) == 1
        if is_cheap and all(value in found for value in node.reads):
            recipe = (*dict.fromkeys(step for value in node.reads for step in found[value]), node)
            if len(recipe) <= _MOST_NODES:
                found[node.outputs[0]] = recipe
    return found


def inline_constants(graph: Graph) -> Graph:
    """Give each reader of a cheap constant its own. XLA merges those that share a segment."""
    known = recipes(graph)
    nodes: list[Node] = []

    def build(values: list[Value], **place: object) -> dict[Value, Value]:
        built: dict[Value, Value] = {}
        steps = dict.fromkeys(step for value in values for step in known.get(value, ()))
        nodes.extend(step.cloned(built, **place) for step in steps)
        return built

    for node in graph.nodes:
        if not (node.outputs and node.outputs[0] in known):
            built = build(
                node.reads, origin=node.origin, phase=node.phase, place=node.place, task=node.task
            )
            nodes.append(node.rewired(built))
            continue
        nodes.append(node)

    outputs = []
    last = graph.nodes[-1].phase if graph.nodes else Phase.FORWARD
    for port in graph.outputs:
        value = port.value
        if value.literal is not None:
            origin, value = Origin(port.name, "constant"), value.twin()
            nodes.append(Node(ops.IDENTITY, (port.value,), (value,), origin, last, port.place))
        elif value in known and port.place:
            maker = graph.producers[value].where
            if port.place not in (maker, *members(maker)):
                value = build([value], phase=last, place=port.place)[value]
        outputs.append(port._replace(value=value))
    return prune(Graph(graph.inputs, tuple(nodes), tuple(outputs)))
