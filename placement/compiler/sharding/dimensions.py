"""Which axes of a graph's values are one and the same dimension of the model.

A transformer's heads are one dimension, from the columns of the query weight, through attention, to
the rows of the output weight, and so on through the gradients and the optimiser's state. Sharding
is chosen for dimensions, so it goes by what the model computes and never by a name.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import TypeAlias

from placement.ir import ops, primitives
from placement.ir.axes import Axes, Letters
from placement.ir.graph import Graph, Node, Role, Value

Dimension: TypeAlias = int


def letters(node: Node) -> Axes | None:
    """The node's letters that can be sharded: those along which it needs no other shard."""
    if node.op.name == "reshape":
        return _reshape_letters(node)
    axes = primitives.axes_of(node)
    if axes is None or node.op.name in primitives.ELEMENTWISE:
        return axes
    if (len(axes.inputs), len(axes.outputs)) != (len(node.inputs), len(node.outputs)):
        return None
    lengths: dict[Hashable, set[int]] = defaultdict(set)
    for value, spelling in zip(
        (*node.inputs, *node.outputs), (*axes.inputs, *axes.outputs), strict=True
    ):
        for letter, length in zip(spelling, value.type.shape, strict=False):
            lengths[letter].add(length)
    kept = set(itertools.chain(*axes.outputs))
    even = {letter for letter, own in lengths.items() if len(own) == 1 or letter in axes.grouped}
    allowed = even if axes.combine else even & kept

    def usable(spelling: Letters) -> Letters:
        return [letter if letter in allowed else None for letter in spelling]

    return axes._replace(inputs=[*map(usable, axes.inputs)], outputs=[*map(usable, axes.outputs)])


def _reshape_letters(node: Node) -> Axes | None:
    """Axes that start at the same place are cut alike, as the heads of `(heads * width)` are."""
    given = node.inputs[0].type
    if not given.size:
        return None
    order = list(
        node.op.params.get("dimensions") or range(len(given.shape))
    )  # It transposes first.
    source, result = (
        [math.prod(shape[:axis]) if length > 1 else None for axis, length in enumerate(shape)]
        for shape in (tuple([given.shape[axis] for axis in order]), node.outputs[0].type.shape)
    )
    shared = set(source) & set(result)
    source, result = ([each if each in shared else None for each in s] for s in (source, result))
    return Axes([[source[order.index(axis)] for axis in range(len(order))]], [result])


def links(node: Node) -> Iterator[tuple[Value, Value, bool]]:
    """The values outside a loop or a branch, each with one inside, and if it is their stack."""
    if node.op.name == "scan":
        (body,) = node.bodies
        consts, carries, _ = map(len, ops.scan_parts(node, node.inputs))
        for position, (outer, port) in enumerate(zip(node.inputs, body.inputs, strict=True)):
            yield outer, port.value, position >= consts + carries
        for position, (outer, port) in enumerate(zip(node.outputs, body.outputs, strict=True)):
            yield outer, port.value, position >= carries
        for outer, port in zip(node.outputs[:carries], body.inputs[consts:], strict=False):
            yield outer, port.value, False
    elif node.op.name in ("cond", "while", "loop"):
        for body in node.bodies:
            yield from (
                (a, b.value, False) for a, b in zip(_operands(node, body), body.inputs, strict=True)
            )
            if [port.value.type[:2] for port in body.outputs] == [v.type[:2] for v in node.outputs]:
                pairs = zip(node.outputs, body.outputs, strict=True)
                yield from ((outer, port.value, False) for outer, port in pairs)
        if node.op.name != "cond":
            carries_in = node.inputs[len(node.inputs) - len(node.outputs) :]
            yield from ((a, b, False) for a, b in zip(carries_in, node.outputs, strict=True))


def _operands(node: Node, body: Graph) -> Sequence[Value]:
    """What a body is given. A `while`'s test has its constants first, and its turn has the rest."""
    last = node.inputs[len(node.inputs) - len(body.inputs) :]
    if [value.type[:2] for value in last] == [port.value.type[:2] for port in body.inputs]:
        return last
    consts = len(body.inputs) - len(node.outputs)
    return (*node.inputs[:consts], *last[consts:])


def walk(
    graph: Graph, turns: int = 1, outer: Node | None = None
) -> Iterator[tuple[Node, Node, int]]:
    """Every node, with the outermost one around it and its turns. A `shard_map` stays closed."""
    for node in graph.nodes:
        yield node, outer or node, turns
        for body in node.bodies if node.op.name != "shard_map" else ():
            yield from walk(body, turns * int(node.op.params.get("length", 1)), outer or node)


def within_shard_maps(nodes: Iterable[Node]) -> Iterator[Node]:
    """The nodes that `walk` does not reach. Dimensions run through them all the same."""
    for node in nodes:
        if node.op.name == "shard_map":
            yield from primitives.every_node(node.bodies[0])


def shard_links(node: Node) -> Iterator[tuple[Value, Value, bool]]:
    """As `links`, for the values outside a `shard_map` and their shards."""
    for body in node.bodies if node.op.name == "shard_map" else ():
        pairs = zip((*node.inputs, *node.outputs), (*body.inputs, *body.outputs), strict=True)
        yield from ((outer, port.value, False) for outer, port in pairs)


class Dimensions:
    """A partition of axes into dimensions. `of` is for after the last `join`."""

    def __init__(self) -> None:
        self._first: dict[Value, int] = {}
        self._parents: list[int] = []
        self._settled: dict[Value, tuple[Dimension, ...]] = {}

    def of(self, value: Value) -> tuple[Dimension, ...]:
        """The dimension of each of its axes."""
        if value not in self._settled:
            count = len(value.type.shape)
            self._settled[value] = tuple([self._root(value, axis) for axis in range(count)])
        return self._settled[value]

    def join(self, values: Iterable[Value], spellings: Iterable[Letters]) -> None:
        """Make one dimension of the axes that share a letter."""
        seen: dict[Hashable, int] = {}
        for value, spelling in zip(values, spellings, strict=True):
            shape = value.type.shape if value.literal is None else ()
            for axis, (letter, length) in enumerate(zip(spelling, shape, strict=False)):
                if letter is not None and length > 1:
                    root = self._root(value, axis)
                    self._parents[root] = self._find(seen.setdefault(letter, root))

    def join_alike(self, outer: Value, inner: Value, is_stack: bool = False) -> None:
        """Join the axes of two values in order, but for a stack's first."""
        axes = range(len(inner.type.shape))
        self.join((outer, inner), ([None] * is_stack + list(axes), axes))

    def _root(self, value: Value, axis: int) -> int:
        first = self._first.get(value)
        if first is None:
            first = self._first[value] = len(self._parents)
            self._parents += range(first, first + len(value.type.shape))
        return self._find(first + axis)

    def _find(self, item: int) -> int:
        parents = self._parents
        while parents[item] != item:
            parents[item] = parents[parents[item]]
            item = parents[item]
        return item


def twins(graph: Graph) -> dict[int, Value]:
    """For each output that is a new value or a gradient of an input, by position, that input."""
    kept = {p.name: p.value for p in graph.inputs if p.role not in (Role.DATA, Role.GRADIENT)}
    named = {
        position: kept[port.name]
        for position, port in enumerate(graph.outputs)
        if port.role is not Role.DATA and port.name in kept
    }
    pairs = (named | dict(graph.replaced)).items()
    return {at: old for at, old in pairs if old.type.shape == graph.outputs[at].value.type.shape}
