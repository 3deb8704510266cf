"""Pass: recompute inside a scan.

A scan stacks every turn's residuals for its transpose. Instead it can stack its carries and a few
costly results, from which each turn of the transpose makes the rest again. Every layer is treated
alike, so no stack of weights or gradients is cut or joined.
"""

from collections.abc import Callable, Collection

from placement.compiler.simplify.dce import has_effects, prune
from placement.devices import Place
from placement.ir import ops, primitives
from placement.ir.graph import Graph, Node, Phase, Port, Value, total_bytes
from placement.ir.rewrite import substituted


def recompute_in_scans(
    graph: Graph, effort: Callable[[Place], float | None], outer: Place | None = None
) -> Graph:
    """The graph with fewer stacked residuals; the very same one if nothing changes.

    Args:
        effort: For a place, the share of a turn's costly results, by size, that are made again.
            At 0 only the cheap ones are, and at `None` none.
        outer: The place of the loop that this graph is the body of.
    """
    changed: dict[Node, Node] = {}
    for node in graph.nodes:
        if node.op.name not in ("scan", "while", "cond") or node in changed:
            continue
        place, transpose = node.place or outer, _transpose(graph, node)
        if place and transpose and transpose not in changed:
            if (share := effort(place)) is not None:
                changed |= _Pair(graph, node, transpose).rewritten(share)
            continue
        bodies = tuple(recompute_in_scans(body, effort, place) for body in node.bodies)
        if bodies != node.bodies:
            changed[node] = node.but(bodies=bodies)
    return graph.with_nodes(changed.get(node, node) for node in graph.nodes) if changed else graph


def _transpose(graph: Graph, scan: Node) -> Node | None:
    """The scan that reads a forward one's stacked results, in the backward pass."""
    if scan.op.name != "scan" or scan.phase is not Phase.FORWARD:
        return None
    for stack in scan.outputs[scan.op.params["num_carry"] :]:
        for node in graph.readers.get(stack, ()):
            is_alike = (node.op.name, node.place, node.phase) == (
                "scan",
                scan.place,
                Phase.BACKWARD,
            )
            if is_alike and stack in ops.scan_parts(node, node.inputs)[2]:
                return node
    return None


class _Pair:
    """A scan and its transpose."""

    def __init__(self, graph: Graph, forward: Node, backward: Node) -> None:
        self.forward, self.backward, (self.body,) = forward, backward, forward.bodies
        ports = [port.value for port in self.body.inputs]
        consts, _, slices = ops.scan_parts(forward, list(zip(ports, forward.inputs, strict=True)))
        # The transpose can read these for itself.
        self.consts, self.slices = dict(consts), dict(slices)
        pairs = zip(forward.outputs, self.body.outputs, strict=True)
        results = {stack: port.value for stack, port in pairs}
        sliced = ops.scan_parts(backward, backward.inputs)[2]
        # Each stack that only the transpose reads, and what a turn puts in it.
        self.residuals = {
            stack: results[stack]
            for stack in forward.outputs[forward.op.params["num_carry"] :]
            if stack not in graph.returned
            and len(graph.readers.get(stack, ())) == sliced.count(stack) > 0
        }

    def rewritten(self, effort: float) -> dict[Node, Node]:
        """New nodes for the two, if that leaves less to stack."""
        needed, _ = self._redone(())
        costly = [node for node in needed if node.op.name in primitives.PRODUCTS or node.bodies]
        costly.sort(key=lambda node: primitives.flops(node) / max(1, total_bytes(node.outputs)))
        budget = effort * sum(total_bytes(node.outputs) for node in costly)
        while costly and budget > 0:
            budget -= total_bytes(costly.pop(0).outputs)
        redone, inputs = self._redone(set(costly))
        kept = [v for v in inputs if v not in self.consts and v not in self.slices]
        if total_bytes(kept) >= total_bytes(self.residuals.values()):
            return {}
        length = self.forward.op.params["length"]
        stacks = {
            v: Value(v.type._replace(shape=(length, *v.type.shape)), v.name or self._name)
            for v in kept
        }
        consts = {value: self.consts[value] for value in inputs if value in self.consts}
        slices = {value: self.slices[value] for value in inputs if value in self.slices}
        return {
            self.forward: self._stacking(stacks),
            self.backward: self._redoing(redone, consts, slices | stacks),
        }

    @property
    def _name(self) -> str:
        return self.forward.outputs[0].name

    def _redone(self, kept: Collection[Node]) -> tuple[list[Node], list[Value]]:
        """The nodes that make the residuals, short of the `kept` ones, and what they start from."""
        wanted = dict.fromkeys(v for v in self.residuals.values() if v.literal is None)
        nodes = []
        for node in reversed(self.body.nodes):
            if wanted.keys() & node.outputs and node not in kept and not has_effects(node):
                nodes.append(node)
                wanted.update(dict.fromkeys(node.reads))
        made = {value for node in nodes for value in node.outputs}
        return nodes[::-1], [value for value in wanted if value not in made]

    def _stacking(self, stacks: dict[Value, Value]) -> Node:
        pairs = zip(self.forward.outputs, self.body.outputs, strict=True)
        results = {stack: port for stack, port in pairs if stack not in self.residuals}
        results |= {stack: Port(value) for value, stack in stacks.items()}
        body = prune(Graph(self.body.inputs, self.body.nodes, tuple(results.values())))
        return self.forward.but(outputs=tuple(results), bodies=(body,))

    def _redoing(
        self, redone: list[Node], consts: dict[Value, Value], slices: dict[Value, Value]
    ) -> Node:
        """The transpose. Each dict is from a value of the forward body to the array that has it."""
        scan, (body,) = self.backward, self.backward.bodies
        old = ops.scan_parts(scan, list(zip(body.inputs, scan.inputs, strict=True)))
        new = [old[0], old[1], [pair for pair in old[2] if pair[1] not in self.residuals]]
        twins: dict[Value, Value] = {}
        for operands, added in ((new[0], consts), (new[2], slices)):
            for value, array in added.items():
                port = next((port for port, given in operands if given is array), None)
                if port is None:
                    operands.append((port := Port(value.twin()), array))
                twins[value] = port.value
        nodes = [node.cloned(twins, phase=Phase.RECOMPUTE) for node in redone]
        remade = {
            port.value: twins.get(self.residuals[stack], self.residuals[stack])
            for port, stack in old[2]
            if stack in self.residuals
        }
        rest = substituted(body, remade)
        ports, inputs = zip(*new[0], *new[1], *new[2], strict=True)
        return scan.but(
            op=ops.scan(**{**scan.op.params, "num_consts": len(new[0])}),
            inputs=inputs,
            bodies=(Graph(ports, (*nodes, *rest.nodes), rest.outputs),),
        )
