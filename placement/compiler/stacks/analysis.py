"""Following the layers' axis through a graph, by the rules that the batch is followed by.

A batch only flows forwards. A spread also flows back to whatever a reader needs in shares, so it
reaches the optimiser's state, caches and masks, whose names no pattern matched.
"""

import dataclasses
from collections import deque
from collections.abc import Collection, Iterable, Mapping

from placement.compiler.batch.axes import Cut
from placement.compiler.stacks import windows
from placement.compiler.stacks.passages import CONTROL_FLOW, Passage, Web, passages
from placement.compiler.stacks.spread import Spread
from placement.ir.graph import Graph, Node, Value


@dataclasses.dataclass
class Analysis:
    """The result. Any node that is in none of these runs on whole arrays.

    Attributes:
        cuts: The nodes that run once for each share.
        staged: The scans over layers, which become one scan for each share.
        takers, putters: The nodes that take layers out of a spread stack, or put one together.
        opened: The arrays that go through a loop or a branch in shares, with their spread inside.
    """

    spreads: dict[Value, Spread] = dataclasses.field(default_factory=dict)
    cuts: dict[Node, tuple[Spread, Cut]] = dataclasses.field(default_factory=dict)
    staged: dict[Node, Spread] = dataclasses.field(default_factory=dict)
    takers: dict[Node, Spread] = dataclasses.field(default_factory=dict)
    putters: dict[Node, Spread] = dataclasses.field(default_factory=dict)
    opened: dict[Passage, Spread] = dataclasses.field(default_factory=dict)


def analyse(graph: Graph, web: Web, seeds: Mapping[Value, Spread]) -> Analysis:
    """Follow the `seeds`. An input that has a place of its own is not spread over others."""
    closed: set[Passage] = set()
    while True:
        flood = _Flood(graph, web, closed)
        flood.run(seeds.items())
        flood.run(flood.reassembled())
        useless = {each for each in flood.result.opened if flood.is_useless(each)}
        if not useless:
            return flood.result
        closed |= useless


class _Flood:
    def __init__(self, graph: Graph, web: Web, closed: Collection[Passage]) -> None:
        self.web, self.closed, self.result = web, closed, Analysis()
        self.whole = {port.value for port in graph.inputs if port.place}
        self.pending: deque[Value] = deque()
        self.decided: set[Node] = set()
        # An output that replaces an input has that input's form.
        self.aliases: dict[Value, list[Value]] = {}
        for position, old in graph.replaced.items():
            new = graph.outputs[position].value
            self.aliases.setdefault(old, []).append(new)
            self.aliases.setdefault(new, []).append(old)

    def run(self, seeds: Iterable[tuple[Value, Spread]]) -> None:
        for value, spread in seeds:
            self._label(value, spread)
        while self.pending:
            value = self.pending.popleft()
            spread = self.result.spreads[value]
            for other in self.aliases.get(value, ()):
                self._label(other, spread)
            for passage in self.web.passages.get(value, ()):
                self._pass(passage, value, spread)
            for node in (self.web.producers.get(value), *self.web.readers.get(value, ())):
                if node and node not in self.decided and node.op.name not in CONTROL_FLOW:
                    self._visit(node, value, spread)

    def reassembled(self) -> list[tuple[Value, Spread]]:
        """What is put together in the shape of a stack that was taken apart, as its gradient is."""
        shapes = {node.inputs[0].type.shape: at for node, at in self.result.takers.items()}
        return [
            (value, spread)
            for value, node in self.web.producers.items()
            if (spread := shapes.get(value.type.shape)) and windows.put(node, spread.axis)
        ]

    def is_useless(self, passage: Passage) -> bool:
        """Whether a loop would only put the shares together again, at every turn."""
        if passage.node in self.result.staged:
            return True
        entries = passage.inside[: len(passage.entries)]
        readers = [(node, value) for value in entries for node in self.web.readers.get(value, ())]
        is_loop = passage.node.op.name != "cond"
        return is_loop and bool(readers) and not any(self._reads_shares(*r) for r in readers)

    def _reads_shares(self, node: Node, value: Value) -> bool:
        staged, opened = node in self.result.staged, self.result.opened
        return node in self.decided or any(
            each.node is node and (each in opened or (staged and each.is_sliced))
            for each in self.web.passages.get(value, ())
        )

    def _label(self, value: Value, spread: Spread | None) -> None:
        is_open = spread and (value not in self.whole or not any(spread.places))
        if spread and is_open and value.literal is None and value not in self.result.spreads:
            self.result.spreads[value] = spread
            self.pending.append(value)

    def _pass(self, passage: Passage, value: Value, spread: Spread) -> None:
        node, result = passage.node, self.result
        axis = spread.axis - (passage.is_sliced and value in passage.outside)
        if node in result.staged:
            return
        if axis < 0:
            result.staged[node] = spread
            for sliced in (each for each in passages(node) if each.is_sliced):
                self._label(sliced.outside[0], spread)
        elif passage not in result.opened and passage not in self.closed:
            result.opened[passage] = spread.along(axis)
            for inner in passage.inside:
                self._label(inner, spread.along(axis))
            for outer in passage.outside:
                self._label(outer, spread.along(axis + passage.is_sliced))

    def _visit(self, node: Node, value: Value, spread: Spread) -> None:
        is_read = value not in node.outputs
        if layers := (windows.taken if is_read else windows.put)(node, spread.axis):
            (self.result.takers if is_read else self.result.putters)[node] = spread
            for other, window in zip(
                node.outputs if is_read else node.inputs, layers, strict=False
            ):
                self._label(other, spread.within(value.type.shape, window))
        elif cut := spread.cut(node, value):
            self.result.cuts[node] = spread, cut
            values = (*node.inputs, *node.outputs)
            for other, rows in zip(values, (*cut.inputs, *cut.outputs), strict=True):
                self._label(other, spread.along(rows.axis) if rows else None)
        else:
            return
        self.decided.add(node)
