"""A model's units as a graph of their own, and laid out in a line that can be cut into stages.

A unit is two vertices that share a place. The early one has its first forward work, and the late
one all that comes back to it later, so that a tied weight does not make the forward pass a cycle.
Unit `u` is the vertices `2 * u` and `2 * u + 1`.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from placement.auto.partition.problem import Tensor
from placement.compiler.simplify.constants import recipes
from placement.devices import Place
from placement.ir.graph import Graph, Node, Phase, Value

Floats: TypeAlias = NDArray[np.float64]
Ints: TypeAlias = NDArray[np.int64]


def unit_of(vertex: int) -> int:
    """The unit that a vertex is half of."""
    return vertex // 2


def is_late(vertex: int) -> bool:
    """Whether a vertex is its unit's second."""
    return vertex % 2 == 1


class Line:
    """The units in an order that the forward pass can take them in. Each layer has a *slot* in it.

    Args:
        numbers: The unit at each of the graph's places.
        layers: How many each unit has.

    Attributes:
        vertices: That of each of the graph's nodes.
        tensors: Those that pass between units.
        units: The unit in each slot.
        starts: The first slot of each unit.
        crossing: The bytes that pass before each slot: a row for forward, and one for backward.
    """

    def __init__(
        self,
        graph: Graph,
        numbers: Mapping[Place, int],
        batch: Iterable[Value],
        layers: Sequence[int],
    ) -> None:
        self.layers: Ints = np.array(layers)
        self.vertices, self.tensors = _contract(graph, numbers, batch)
        order = _by_distance(self.vertices.values(), self.tensors, len(layers))
        self.units: Ints = np.repeat(order, self.layers[order])
        self.starts: Ints = np.unique(self.units, return_index=True)[1]
        self.crossing = self._crossing()

    def __len__(self) -> int:
        return len(self.units)

    def totals(self, by_unit: Floats) -> Floats:
        """Amounts by unit, along the last axis, as the total before each slot and after all."""
        sums = (by_unit / self.layers)[..., self.units].cumsum(-1)
        return np.concatenate([np.zeros_like(sums[..., :1]), sums], -1)

    def _crossing(self) -> Floats:
        changes = np.zeros((2, len(self) + 1))
        starts, stops = self.starts.tolist(), (self.starts + self.layers).tolist()
        for producer, consumers, size in self.tensors:
            units = [unit_of(vertex) for vertex in (producer, *consumers)]
            row = changes[int(is_late(producer))]
            row[min(stops[unit] for unit in units)] += size
            row[max(starts[unit] for unit in units) + 1] -= size
        for node, vertex in self.vertices.items():
            if node.op.name == "scan" and self.layers[unit := unit_of(vertex)] > 1:
                size = sum(
                    value.type.nbytes for value in node.outputs[: node.op.params["num_carry"]]
                )
                changes[int(is_late(vertex)), [starts[unit] + 1, stops[unit]]] += size, -size
        return np.asarray(changes.cumsum(1), np.float64)


def _contract(
    graph: Graph, numbers: Mapping[Place, int], batch: Iterable[Value]
) -> tuple[dict[Node, int], list[Tensor]]:
    """The vertex that each of the nodes is in, and the tensors between units."""
    constants = recipes(graph)
    makers = {port.value: 2 * numbers[port.where] + 1 for port in graph.inputs}
    readers: dict[Value, set[int]] = defaultdict(set)
    flowing = set(batch)
    arrivals: dict[int, int] = {}  # The units that the batch has reached so far, with their turns.
    homes = {}
    for node in graph.nodes:
        unit = numbers[node.where]
        if node.phase is Phase.FORWARD and not flowing.isdisjoint(node.inputs):
            flowing.update(node.outputs)
            arrivals.setdefault(unit, len(arrivals))
        reads = [value for value in node.reads if value not in constants]
        senders = {unit_of(makers[value]) for value in reads if not is_late(makers[value])}
        is_early = (
            node.phase is Phase.FORWARD
            and unit in arrivals
            and all(arrivals[sender] <= arrivals[unit] for sender in senders)
        )
        home = homes[node] = 2 * unit if is_early else 2 * unit + 1
        makers.update(dict.fromkeys(node.outputs, home))
        for value in reads:
            readers[value].add(home)
    tensors = [
        Tensor(makers[value], sorted(others), value.type.nbytes)
        for value, those in readers.items()
        if (others := {each for each in those if unit_of(each) != unit_of(makers[value])})
    ]
    return homes, tensors


def _by_distance(homes: Iterable[int], tensors: Sequence[Tensor], count: int) -> list[int]:
    """The units by their distance from the outputs, so that each stands near its first reader."""
    seen = dict.fromkeys(homes)
    reached = [home for home in seen if not is_late(home)]
    batchless = [home for home in seen if is_late(home) and home - 1 not in seen]
    readers: dict[int, list[int]] = defaultdict(list)
    for producer, consumers, _ in tensors:
        readers[producer] += map(unit_of, consumers)
    distances = [0] * count
    for home in reversed([*batchless, *reached]):
        distances[unit_of(home)] = 1 + max((distances[u] for u in readers[home]), default=0)
    return sorted(range(count), key=lambda unit: -distances[unit])
