"""Layouts worth simulating: the partitioner's, and the two that people try by hand."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from placement.api.auto.units import Units
from placement.core.context import Context
from placement.cost.kernels import node_seconds
from placement.cost.topology import Topology, device_in, host_of, route
from placement.graph.ir import Phase, Role
from placement.plan import work
from placement.plan.constants import recipes
from placement.plan.prune import prune
from placement.search import problem
from placement.search.chain import split_chain
from placement.search.partition import partition

# The shares of a unit's activations to make room for. Pipelines and recomputation need less.
_ACTIVATION_SHARES = (1.0, 0.3, 0.05)
# The share of a transfer's time that a pipeline is taken not to hide.
_EXPOSED = 0.25


class Layout(NamedTuple):
    """A device for each unit, and the time for which the busiest device or link works."""

    devices: Mapping[str, Context]
    max_load: float
    interleaved: bool = False


class Proposer:
    """The model as the partitioner's weighted graph.

    A unit is two nodes that share a device. One has its first forward work, and the other all that
    comes back to it later, so that a tied weight does not make the forward pass a cycle.
    """

    def __init__(
        self,
        units: Units,
        devices: Sequence[Context],
        pins: Mapping[str, Context],
        limits: Mapping[Context, int],
        topology: Topology,
    ) -> None:
        self.topology, self.pins, self.limits = topology, pins, limits
        # Subsets are taken from the front: pinned devices, then the fastest, a host at a time.
        self.devices = sorted(devices, key=self._priority)
        graph, self.names = prune(units.graph), list(units.stand_ins.values())
        number = {stand_in: index for index, stand_in in enumerate(units.stand_ins)}
        self.seconds: dict[int, dict[Context, float]] = defaultdict(lambda: defaultdict(float))
        self.held, self.parameters, self.kept = ([0] * len(self.names) for _ in range(3))
        kinds = {repr(device_in(topology, device)): device for device in devices}
        self.kind = {device: kinds[repr(device_in(topology, device))] for device in devices}

        constants, started = recipes(graph), dict[int, int]()
        makers = {port.value: 2 * number[port.where] + 1 for port in graph.inputs}
        readers, flowing = defaultdict(set), set(units.batch)
        for node in graph.nodes:
            unit = number[node.where]
            sources = {makers[v] for v in node.reads if v not in constants}
            if node.phase is Phase.FORWARD and not flowing.isdisjoint(node.inputs):
                flowing.update(node.outputs)
                started.setdefault(unit, len(started))
            late = any(
                started.get(source // 2, -1) > started.get(unit, -1)
                for source in sources
                if source % 2 == 0
            )
            here = 2 * unit + (late or unit not in started or node.phase is not Phase.FORWARD)
            makers.update(dict.fromkeys(node.outputs, here))
            for value in node.reads:
                if value not in constants:
                    readers[value].add(here)
            for kind in kinds.values():
                self.seconds[here][kind] += node_seconds(node, device_in(topology, kind))
            if node.phase is Phase.FORWARD and node.op.name not in work.FUSIBLE:
                self.kept[unit] += sum(value.type.nbytes for value in node.outputs)
        self.tensors = [
            problem.Tensor(makers[value], sorted(others), value.type.nbytes)
            for value, those in readers.items()
            if (others := {each for each in those if each // 2 != makers[value] // 2})
        ]
        for port in (*graph.inputs, *(p for p in graph.outputs if p.role is Role.GRADIENT)):
            self.held[number[port.where]] += port.value.type.nbytes
            if port.role in (Role.PARAMETER, Role.FROZEN):
                self.parameters[number[port.where]] += port.value.type.nbytes
        if all(node.phase is Phase.FORWARD for node in graph.nodes):
            self.kept = [0] * len(self.names)

    def alone(self) -> Iterator[Layout]:
        """Everything that is not pinned on one device, for each kind of device."""
        distinct = {(self.kind[d], self.limits.get(d)): d for d in reversed(self.devices)}
        for device in dict.fromkeys([self.devices[0], *distinct.values()]):
            yield self._layout([device] * len(self.names))

    def by_hand(self) -> Iterator[Layout]:
        """Equal numbers of operators, of layers with weights, and of parameter bytes."""
        for costs in ([1] * len(self.names), list(map(bool, self.parameters)), self.parameters):
            runs = zip(
                sorted(self.devices), split_chain(costs, [0] * len(self.devices)), strict=True
            )
            yield self._layout([device for device, run in runs for _ in run])

    def partitioned(self, seconds: float, seed: int) -> Iterator[Layout]:
        """The partitioner's layouts, on all the devices and on fewer, in about that time."""
        most, least = len(self.devices), max(2, len(set(self.pins.values())))
        counts = [
            n for n in range(most, least - 1, -1) if n == most or most <= 4 or n & (n - 1) == 0
        ]
        seconds /= len(counts) + 3
        binds = sum(self.held) + sum(self.kept) > min(self.limits.values(), default=math.inf)
        for count in counts:
            devices = self.devices[:count]
            for share in _ACTIVATION_SHARES if binds else (0.0,):
                yield from self._partition(devices, share, True, seconds / (1 + 2 * binds), seed)
        if counts:
            share = _ACTIVATION_SHARES[1] * binds
            yield from self._partition(self.devices, share, False, 2 * seconds, seed)
            if not self.pins:
                twice = self._partition(self.devices * 2, 0.0, True, seconds, seed)
                yield from (layout._replace(interleaved=True) for layout in twice)

    def _partition(
        self, devices: Sequence[Context], share: float, contiguous: bool, seconds: float, seed: int
    ) -> Iterator[Layout]:
        nodes = [
            problem.Node(
                times=[self.seconds[index][self.kind[device]] for device in devices],
                memory=(self.held[index // 2] + share * self.kept[index // 2]) * (index % 2),
                backward=bool(index % 2),
                group=index // 2,
                pinned=devices.index(pin)
                if (pin := self.pins.get(self.names[index // 2]))
                else None,
            )
            for index in range(2 * len(self.names))
        ]
        costs = [self._byte_seconds(devices, device) for device in devices]
        # The partitioner adds transfers to a device's load, at one rate. In a pipeline most of them
        # overlap with its work, and one link may be slower than the rest, so both get a try.
        rates = [[statistics.median_low(cost) * _EXPOSED for cost in costs], list(map(max, costs))]
        for rate in rates:
            slots = [
                problem.Device(str(device), self.limits.get(device, math.inf), each)
                for device, each in zip(devices, rate, strict=True)
            ]
            try:
                result = partition(
                    nodes,
                    self.tensors,
                    slots,
                    contiguous=contiguous,
                    proposals=1,
                    time_limit=seconds / len(rates),
                    seed=seed,
                    backstop=False,
                )
            except problem.NothingFitsError as error:
                found = [error.closest] if error.closest else []
            else:
                found = list(result.proposals)
            for proposal in found:
                order = self._in_order(devices, proposal.stages or ())
                yield self._layout([order[slot] for slot in proposal.assignment[::2]])

    def _in_order(self, devices: Sequence[Context], stages: Sequence[int]) -> dict[int, Context]:
        """Alike devices swapped so that the stages visit them in turn, and so a host at a time."""
        order = dict(enumerate(devices))
        alike: dict[object, list[int]] = defaultdict(list)
        for slot in dict.fromkeys([*stages, *order]):
            device = devices[slot]
            alike[
                self.kind[device], self.limits.get(device), device in self.pins.values() and slot
            ].append(slot)
        for slots in alike.values():
            order.update(zip(slots, (devices[slot] for slot in sorted(slots)), strict=True))
        return order

    def _byte_seconds(self, devices: Sequence[Context], device: Context) -> list[float]:
        others = (other for other in devices if other != device)
        return [1 / self._bandwidth(device, other) for other in others]

    def _layout(self, chosen: Sequence[Context]) -> Layout:
        devices = {
            n: self.pins.get(n, device) for n, device in zip(self.names, chosen, strict=True)
        }
        loads: dict[object, float] = defaultdict(float)
        where = list(devices.values())
        for index, seconds in self.seconds.items():
            loads[where[index // 2]] += seconds.get(self.kind[where[index // 2]], 0.0)
        for producer, consumers, size in self.tensors:
            source = where[producer // 2]
            for target in {where[each // 2] for each in consumers} - {source}:
                loads[source, target] += size / self._bandwidth(source, target)
        return Layout(devices, max(loads.values(), default=0.0))

    def _bandwidth(self, source: Context, target: Context) -> float:
        return route(self.topology, source, target).link.bandwidth

    def _priority(self, device: Context) -> tuple[bool, float, int, Context]:
        figures = device_in(self.topology, device)
        speed = figures.flops["float32"] * (figures.cores or 1)
        return device not in self.pins.values(), -speed, host_of(self.topology, device), device
