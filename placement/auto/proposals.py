"""The partitioner's layouts on single devices. They can give branches a device each."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence

from placement.auto.line import is_late, unit_of
from placement.auto.partition import problem
from placement.auto.partition.partitioner import partition
from placement.auto.rates import Costs, Rates
from placement.auto.space import Layout, Space
from placement.devices import Context

# With more devices than this, meshes are the better use of them.
_MOST_DEVICES = 8
# The share of a transfer's time that a pipeline is taken not to hide.
_EXPOSED = 0.25
_SECONDS_A_UNIT = 0.01


class Proposer:
    """Lays a model's units out on some of a space's devices, in any order.

    Attributes:
        is_useful: Whether that could find what cutting the line cannot.
        most_seconds: More time than this would find nothing new.
    """

    def __init__(self, space: Space, rates: Rates) -> None:
        self.space, self.rates, self.line = space, rates, space.profile.line
        pinned = list(dict.fromkeys(space.pins.values()))
        free = [device for pool in space.pools for device in pool[:_MOST_DEVICES]]
        self.devices = [d for d in (*pinned, *free) if isinstance(d, Context)]
        self.devices = self.devices[: max(len(pinned), min(_MOST_DEVICES, space.most_stages))]
        self.most_seconds = _SECONDS_A_UNIT * len(self.line)
        needs_mesh = (
            space.units.needs_mesh or space.options.shardings or space.options.shard_optimizer
        )
        self.is_useful = (
            len(self.devices) > 1
            and set(pinned) <= set(self.devices)
            and not (needs_mesh or space.units.layers)
        )

    def proposals(self, seconds: float, seed: int) -> Iterator[tuple[Layout, float]]:
        """Layouts with about the time of their step, found in about so many seconds."""
        least = max(2, len(set(self.space.pins.values())))
        asked = dict.fromkeys(
            [(len(self.devices), True), (len(self.devices), False), (least, True)]
        )
        found = (self._partition(self.devices[:n], each, seconds / 3, seed) for n, each in asked)
        for where in dict.fromkeys(filter(None, found)):
            slots = [where[unit] for unit in self.line.units]
            places = tuple(dict.fromkeys(slots))
            stages = list(map(places.index, slots))
            if stages == sorted(stages):
                continue  # It is a cut of the line.
            for batching in self.space.batchings(places):
                step = self._step_seconds(where, batching.microbatches)
                for tour, options in self.space.schedules(places, batching):
                    if tour == places:
                        yield self.space.layout(places, stages, options), step

    def _partition(
        self, devices: Sequence[Context], contiguous: bool, seconds: float, seed: int
    ) -> tuple[Context, ...]:
        """The device of each unit, or nothing."""
        costs = [self.rates.table(device).by_unit for device in devices]
        nodes = []
        for vertex in range(2 * len(self.line)):
            unit, late = unit_of(vertex), is_late(vertex)
            pin = self.space.pins.get(self.space.profile.names[unit])
            memory = float(costs[0].held[unit] + costs[0].checkpointed[unit]) * late
            times = [_seconds(each, vertex) for each in costs]
            pinned = devices.index(pin) if isinstance(pin, Context) else None
            nodes.append(problem.Node(times, memory, late, unit, pinned))
        slots = []
        for device in devices:
            rates = (1 / self.rates.link(device, other)[1] for other in devices if other != device)
            limit = self.space.limits.get(device, float("inf"))
            slots.append(problem.Device(str(device), limit, statistics.median(rates) * _EXPOSED))
        try:
            result = partition(
                nodes,
                self.line.tensors,
                slots,
                contiguous=contiguous,
                time_limit=seconds,
                seed=seed,
                backstop=False,
            )
        except problem.NothingFitsError:
            return ()
        return tuple(devices[slot] for slot in result.best.assignment[::2])

    def _step_seconds(self, where: Sequence[Context], count: int) -> float:
        """One micro-batch's way through, with branches side by side, and the rest at the pace."""
        costs = {device: self.rates.table(device, count).by_unit for device in where}
        host, sent = self.space.topology.host, defaultdict(list)
        for tensor in self.line.tensors:
            sent[tensor.producer].append(tensor)
        ready, free = defaultdict[int, float](float), defaultdict[Context, float](float)
        loads = defaultdict[object, float](float)
        for vertex in dict.fromkeys(self.line.vertices.values()):
            device = where[unit_of(vertex)]
            seconds = _seconds(costs[device], vertex)
            end = free[device] = max(free[device], ready[vertex]) + seconds
            loads[device] += seconds
            for _, consumers, size in sent[vertex]:
                for consumer in consumers:
                    copy = 0.0
                    if (target := where[unit_of(consumer)]) != device:
                        latency, bandwidth = self.rates.link(device, target)
                        copy = latency + size / count / bandwidth
                        loads[device, target] += copy
                    ready[consumer] = max(ready[consumer], end + copy)
        entering = host.step_seconds + 2 * host.run_seconds * len(costs) * count
        shared = count * sum(costs[device].cores[unit] for unit, device in enumerate(where))
        return entering + max(max(free.values()) + (count - 1) * max(loads.values()), shared)


def _seconds(costs: Costs, vertex: int) -> float:
    unit = unit_of(vertex)
    return float(
        costs.backward[unit] + costs.weights[unit] if is_late(vertex) else costs.forward[unit]
    )
