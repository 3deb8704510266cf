"""A model's units as the partitioner's weighted graph.

A unit is two nodes that share a device. The early one has its first forward work, and the late one
all that comes back to it later, so that a tied weight does not make the forward pass a cycle.
Unit `u` is the nodes `2 * u` and `2 * u + 1`.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from placement.api.auto.units import Units
from placement.core.context import Context
from placement.cost.hardware import Device
from placement.cost.kernels import node_seconds
from placement.graph.ir import Graph, Phase, Port, Role, Value
from placement.plan import work
from placement.plan.constants import recipes
from placement.plan.prune import prune
from placement.search.problem import Tensor


class Weights(NamedTuple):
    """The work of each node, the tensors between units, and the bytes of each unit.

    Attributes:
        seconds: For each node, its time on each kind of device.
        held: The bytes of a unit's inputs and gradients.
        parameters: The part of `held` that is parameters.
        kept: The bytes of the activations that it keeps for the backward pass.
    """

    seconds: Sequence[Mapping[Context, float]]
    tensors: Sequence[Tensor]
    held: Sequence[int]
    parameters: Sequence[int]
    kept: Sequence[int]


def unit_of(node: int) -> int:
    """The unit that a node of the weighted graph is half of."""
    return node // 2


def is_late(node: int) -> bool:
    """Whether a node of the weighted graph is its unit's second."""
    return node % 2 == 1


def weigh(units: Units, kinds: Mapping[Context, Device]) -> Weights:
    """The weighted graph. `kinds` has one device of each kind, with its figures."""
    graph = prune(units.graph)
    numbers = {stand_in: unit for unit, stand_in in enumerate(units.stand_ins)}
    homes, tensors = _contract(graph, numbers, units.batch)
    seconds = [dict.fromkeys(kinds, 0.0) for _ in range(2 * len(numbers))]
    for node, home in zip(graph.nodes, homes, strict=True):
        for kind, figures in kinds.items():
            seconds[home][kind] += node_seconds(node, figures)

    def nbytes(ports: Iterable[Port]) -> list[int]:
        totals = [0] * len(numbers)
        for port in ports:
            totals[numbers[port.where]] += port.value.type.nbytes
        return totals

    gradients = [port for port in graph.outputs if port.role is Role.GRADIENT]
    parameters = [port for port in graph.inputs if port.role in (Role.PARAMETER, Role.FROZEN)]
    held = nbytes([*graph.inputs, *gradients])
    return Weights(seconds, tensors, held, nbytes(parameters), _kept(graph, numbers))


def _contract(
    graph: Graph, numbers: Mapping[Context, int], batch: Iterable[Value]
) -> tuple[list[int], list[Tensor]]:
    """The weighted node that each of the graph's nodes is in, and the tensors between units."""
    constants = recipes(graph)
    makers = {port.value: 2 * numbers[port.where] + 1 for port in graph.inputs}
    readers: dict[Value, set[int]] = defaultdict(set)
    flowing = set(batch)
    arrivals: dict[int, int] = {}  # The units that the batch has reached so far, with their turns.
    homes = []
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
        home = 2 * unit if is_early else 2 * unit + 1
        homes.append(home)
        makers.update(dict.fromkeys(node.outputs, home))
        for value in reads:
            readers[value].add(home)
    tensors = [
        Tensor(makers[value], sorted(others), value.type.nbytes)
        for value, those in readers.items()
        if (others := {each for each in those if unit_of(each) != unit_of(makers[value])})
    ]
    return homes, tensors


def _kept(graph: Graph, numbers: Mapping[Context, int]) -> list[int]:
    kept = [0] * len(numbers)
    if any(node.phase is not Phase.FORWARD for node in graph.nodes):
        for node in graph.nodes:
            if node.phase is Phase.FORWARD and node.op.name not in work.FUSIBLE:
                kept[numbers[node.where]] += sum(value.type.nbytes for value in node.outputs)
    return kept
