"""Loops and branches, opened so that their nodes are placed as any others are, and closed again.

An opened body stands in line between marker nodes. The passes in between keep the nodes' order.
"""

import dataclasses
from collections.abc import Iterator, Sequence

import jax

from placement.compiler.place.branches import conds_by_place
from placement.compiler.simplify.constants import recipes
from placement.compiler.simplify.dce import prune
from placement.devices import Place
from placement.ir import ops
from placement.ir.graph import Graph, Node, Op, Port, Value
from placement.ir.primitives import every_node

# Each has an effect, so that pruning leaves it.
_BEGIN, _NEXT, _END = (
    Op(name, lambda node: (), has_effects=True) for name in ("begin", "next", "end")
)
_ENTRY = dataclasses.replace(ops.CARRY, has_effects=True)
_EXIT = dataclasses.replace(ops.make("exit", lambda old, new: new), has_effects=True)
_CHOICE = ops.make("select_n", jax.lax.select_n)


def open_bodies(graph: Graph) -> Graph:
    """The graph with the body of each `loop` in line, and the branches of each untagged `cond`."""
    is_tagged = any(port.place for port in graph.inputs) or any(n.place for n in every_node(graph))
    fetches = any(node.op.params.get("fetches") for node in graph.nodes)
    if not (is_tagged or fetches) or not any(map(_opens, graph.nodes)):
        return graph
    return prune(graph.with_nodes(each for node in graph.nodes for each in _opened(node)))


def close_bodies(graph: Graph) -> Graph:
    """The placed graph with its loops and branches as nodes again.

    A loop's body keeps its places. A `cond` becomes one for each place, or more if they converse.
    """
    if not any(node.op is _BEGIN for node in graph.nodes):
        return graph
    closing = _Closing(graph)
    return prune(graph.with_nodes(closing.sections(iter(graph.nodes))[0][0]))


def _opens(node: Node) -> bool:
    return node.op.name == "loop" or (ops.is_cond(node) and node.place is None)


def _opened(node: Node) -> Iterator[Node]:
    if not _opens(node):
        yield node
        return

    def own(op: Op, inputs: Sequence[Value] = (), outputs: Sequence[Value] = ()) -> Node:
        return Node(op, tuple(inputs), tuple(outputs), node.origin, node.phase)

    yield own(_BEGIN)
    if is_loop := node.op.name == "loop":
        consts, first = ops.loop_parts(node, node.inputs)
        carries = [value.twin() for value in node.outputs]
        yield from (own(_ENTRY, [old], [new]) for old, new in zip(first, carries, strict=True))
        yield own(_NEXT)
    operands = [*consts, *carries] if is_loop else node.inputs[1:]
    results = []
    for body in node.bodies:
        values = {port.value: value for port, value in zip(body.inputs, operands, strict=True)}
        for inner in body.nodes:
            yield from _opened(inner.cloned(values, phase=node.phase))
        results.append([values.get(port.value, port.value) for port in body.outputs])
        yield own(_NEXT)
    for position, (value, *made) in enumerate(zip(node.outputs, *results, strict=True)):
        op, given = (_EXIT, carries[position]) if is_loop else (_CHOICE, node.inputs[0])
        yield own(op, [given, *made], [value])
    end = dataclasses.replace(_END, params={"op": node.op})
    yield own(end, () if is_loop else node.inputs[:1])


class _Closing:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.constants = graph, recipes(graph)

    def sections(self, nodes: Iterator[Node]) -> tuple[list[list[Node]], Node | None]:
        """The nodes up to the next end marker, divided at the others, and that marker."""
        sections: list[list[Node]] = [[]]
        for node in nodes:
            if node.op is _BEGIN:
                inner, end = self.sections(nodes)
                assert end is not None
                if end.inputs:
                    sections[-1] += conds_by_place(end, inner[:-1], inner[-1], self.constants)
                else:
                    sections[-1] += self._loop(end, *inner)
            elif node.op is _NEXT:
                sections.append([])
            elif node.op.name == _END.name:
                return sections, node
            else:
                sections[-1].append(node)
        return sections, None

    def _loop(
        self, end: Node, entries: list[Node], nodes: list[Node], exits: list[Node]
    ) -> list[Node]:
        """A carry lives where a turn makes it, so it is sent only to the others that read it."""
        made = {v: _place_of(node, v) for node in nodes for v in node.outputs}
        carries = [entry.outputs[0] for entry in entries]
        results = [each.inputs[1] for each in exits]
        homes = [made.get(new, entry.where) for entry, new in zip(entries, results, strict=True)]
        read = dict.fromkeys([*(v for node in nodes for v in node.reads), *results])
        outer = [v for v in read if v.literal is None and v not in made and v not in carries]
        consts = [value for value in outer if value not in self.constants]
        values = {value: value.twin() for value in (*consts, *carries)}
        inputs = [Port(values[v], v.name, place=self.graph.places[v]) for v in consts]
        inputs += [Port(values[v], v.name, place=at) for v, at in zip(carries, homes, strict=True)]
        steps = dict.fromkeys(step for value in outer for step in self.constants.get(value, ()))
        body = [node.cloned(values, phase=end.phase) for node in (*steps, *nodes)]
        outputs = [Port(values.get(v, v), place=at) for v, at in zip(results, homes, strict=True)]
        loop = end.but(
            op=end.op.params["op"],
            inputs=(*consts, *carries),
            outputs=tuple(each.outputs[0] for each in exits),
            place=homes[0],
            bodies=(Graph(tuple(inputs), tuple(body), tuple(outputs)),),
        )
        return [
            *(e.but(op=ops.CARRY, place=at) for e, at in zip(entries, homes, strict=True)),
            loop,
        ]


def _place_of(node: Node, value: Value) -> Place:
    if node.op.name == "loop":
        return node.bodies[0].outputs[node.outputs.index(value)].where
    return node.where
