"""Pass: a scan's weight gradients get a scan of their own, so that a schedule can put them off.

A scan's transpose makes its input's gradient and its weights' in one loop, which would leave a
zero-bubble schedule nothing to fill its bubbles with. So that loop stacks the operands of the
weights' products, and a second one multiplies them.
"""

from collections.abc import Collection

from placement.compiler.simplify.dce import has_effects, prune
from placement.ir import ops, primitives
from placement.ir.graph import Graph, Node, Phase, Port, Value, total_bytes
from placement.options import Options
from placement.schedules import SCHEDULES, has_weight_tasks

# The new stacks may be this many times the residuals. More would undo a scan's recomputation.
_MOST_GROWTH = 2


def split_weight_scans(graph: Graph, options: Options) -> Graph:
    """The graph with those scans split, if the schedule has tasks for weights' gradients."""
    places = list(dict.fromkeys(node.where for node in graph.nodes if node.op.name == "scan"))
    if not places or options.microbatches == 1 or len(set(graph.places.values())) == 1:
        return graph
    if not has_weight_tasks(SCHEDULES[options.schedule](places, 1)):
        return graph
    return graph.with_nodes(each for node in graph.nodes for each in _split(graph, node))


def weight_work(scan: Node) -> list[Node]:
    """A transposed scan's products that only its stacked gradients need, and what follows those."""
    if scan.op.name != "scan" or scan.phase is not Phase.BACKWARD or has_effects(scan):
        return []
    (body,), carries = scan.bodies, scan.op.params["num_carry"]
    pairs = enumerate(zip(scan.outputs, body.outputs, strict=True))
    others = tuple([port for at, (stack, port) in pairs if at < carries or not stack.is_gradient])
    needed = {
        v for node in prune(Graph(body.inputs, body.nodes, others)).nodes for v in node.outputs
    }
    found, made = [], set[Value]()
    for node in body.nodes:
        is_start = node.op.name in primitives.PRODUCTS and node.phase is not Phase.RECOMPUTE
        if needed.isdisjoint(node.outputs) and (is_start or not made.isdisjoint(node.inputs)):
            found.append(node)
            made.update(node.outputs)
    return found


def stacked_operands(graph: Graph, scan: Node) -> list[Value] | None:
    """The values of a turn that a scan stacks for its weights' gradients, if it is to be split."""
    if not (later := set(weight_work(scan))):
        return None
    consts, slices = _at_hand(scan)
    _, given = _with_cheap_operands(scan.bodies[0], later, {*consts, *slices})
    stacked = [value for value in given if value not in consts and value not in slices]
    residuals = (s for s in slices.values() if (n := graph.producers.get(s)) and n.bodies)
    is_lean = scan.op.params["length"] * total_bytes(stacked) <= _MOST_GROWTH * total_bytes(
        residuals
    )
    return stacked if is_lean else None


def _at_hand(scan: Node) -> tuple[dict[Value, Value], dict[Value, Value]]:
    """The array behind each of a turn's constants, and behind each of its slices."""
    ports = [port.value for port in scan.bodies[0].inputs]
    consts, _, slices = map(dict, ops.scan_parts(scan, list(zip(ports, scan.inputs, strict=True))))
    return consts, slices


def _split(graph: Graph, scan: Node) -> list[Node]:
    if (stacked := stacked_operands(graph, scan)) is None:
        return [scan]
    (body,), params, later = scan.bodies, scan.op.params, set(weight_work(scan))
    consts, slices = _at_hand(scan)
    nodes, given = _with_cheap_operands(body, later, {*consts, *slices})
    stacks = {
        value: Value(value.type._replace(shape=(params["length"], *value.type.shape)), value.name)
        for value in stacked
    }

    results = dict(zip(scan.outputs, body.outputs, strict=True))
    put_off = {s: port for s, port in results.items() if body.producers.get(port.value) in later}
    kept = {stack: port for stack, port in results.items() if stack not in put_off}
    kept |= {stack: Port(value) for value, stack in stacks.items()}
    first = prune(Graph(body.inputs, body.nodes, tuple(kept.values())))

    fixed = {value: consts[value] for value in given if value in consts}
    operands = fixed | {value: slices[value] for value in given if value in slices} | stacks
    twins = {value: value.twin() for value in operands}
    second = Graph(
        tuple([Port(twins[value]) for value in operands]),
        tuple([node.cloned(twins) for node in nodes]),
        tuple([port._replace(value=twins[port.value]) for port in put_off.values()]),
    )
    op = ops.scan(**{**params, "num_consts": len(fixed), "num_carry": 0})
    return [
        scan.but(outputs=tuple(kept), bodies=(first,)),
        scan.but(op=op, inputs=tuple(operands.values()), outputs=tuple(put_off), bodies=(second,)),
    ]


def _with_cheap_operands(
    body: Graph, later: Collection[Node], at_hand: set[Value]
) -> tuple[list[Node], list[Value]]:
    """Those nodes after what they can cheaply make again, and the values that all that reads."""
    cheap = set[Node]()
    for node in body.nodes:
        is_cheap = node.op.name not in primitives.COSTLY and not node.bodies
        if is_cheap and at_hand.issuperset(node.reads):
            cheap.add(node)
            at_hand.update(node.outputs)
    nodes, wanted = [], dict[Value, None]()
    for node in reversed(body.nodes):
        if node in later or (node in cheap and wanted.keys() & node.outputs):
            nodes.append(node)
            wanted.update(dict.fromkeys(node.reads))
    made = {value for node in nodes for value in node.outputs}
    return nodes[::-1], [value for value in wanted if value not in made]
