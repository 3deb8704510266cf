"""Pass: a scan adds each layer's gradient to its running total, in place.

Otherwise every micro-batch would stack its gradients first, which takes as much memory again as the
totals have, and two more passes over it.
"""

from collections.abc import Collection

from placement.ir import ops
from placement.ir.graph import Graph, Node, Port, Value


def add_inside_scans(body: Graph, totals: Collection[Value]) -> Graph:
    """The `totals` are the inputs of a part's body that are read only to have a share added."""
    nodes = [node for node in body.nodes if node.op.name == "scan"]
    if not (nodes and totals):
        return body
    scans, moved = {}, set[Node]()
    for scan in nodes:
        sums = {}
        for position, stack in enumerate(scan.outputs):
            is_stack = position >= scan.op.params["num_carry"] and scan.op.params["length"] > 1
            if is_stack and stack not in body.returned and len(body.readers.get(stack, ())) == 1:
                (reader,) = body.readers[stack]
                if reader.op is ops.SUM and reader.inputs[0] in totals:
                    sums[position] = reader
        if sums:
            scans[scan] = _adding(scan, sums)
            moved.update(sums.values())
    return body.with_nodes(scans.get(node, node) for node in body.nodes if node not in moved)


def _adding(scan: Node, sums: dict[int, Node]) -> Node:
    """The scan, with the sums' results last among its outputs, in place of their stacks."""
    (turn,) = scan.bodies
    kept = [at for at in range(len(scan.outputs)) if at not in sums]
    adds = []
    for at, outer in sums.items():
        share, spec = turn.outputs[at].value, outer.outputs[0].spec
        old, new = (share.sharded(spec and spec[1:]) for _ in range(2))
        adds.append(Node(ops.SUM, (old, share), (new,), outer.origin, outer.phase))
    turn = Graph(
        (*turn.inputs, *(Port(add.inputs[0]) for add in adds)),
        (*turn.nodes, *adds),
        (*(turn.outputs[at] for at in kept), *(Port(add.outputs[0]) for add in adds)),
    )
    return scan.but(
        op=ops.with_params(scan.op, in_place=len(sums)),
        inputs=(*scan.inputs, *(outer.inputs[0] for outer in sums.values())),
        outputs=(*(scan.outputs[at] for at in kept), *(n.outputs[0] for n in sums.values())),
        bodies=(turn,),
    )
