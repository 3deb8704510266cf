"""The collectives inside meshes: their bytes, and their time on a topology's links."""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from placement.compiler.plan import Instruction, Run
from placement.compiler.sharding.local import Collective
from placement.cost.topology import Topology, host_of, route
from placement.devices import Context, Mesh
from placement.ir.graph import Phase
from placement.ir.primitives import every_node
from placement.ir.sharding import DATA, FSDP
from placement.ir.timing import ramped

_T = TypeVar("_T")


class Traffic(NamedTuple):
    """The collectives of one kind for one tensor in a step, with what all their devices receive."""

    kind: str
    group: str | None
    mesh: Mesh
    axes: tuple[str, ...]
    tensor: str
    phase: Phase
    is_forced: bool
    times: int
    nbytes: int


def traffic(instructions: Iterable[Instruction]) -> list[Traffic]:
    """The collectives of these instructions, largest first."""
    alike: dict[Hashable, list[Run]] = defaultdict(list)
    for run in instructions:
        if isinstance(run, Run) and run.collectives:
            alike[run.segment, run.device, run.phase, id(run.origins)].append(run)
    times, received = Counter[Traffic](), defaultdict[Traffic, float](float)
    for run, *others in alike.values():
        assert isinstance(run.device, Mesh)
        origins = (*run.origins, *(node.origin for node in every_node(run.segment.graph)))
        group = next((origin.group for origin in origins if origin.group is not None), None)
        # A shared segment has the names of its first run, which may be another stage's.
        ports = (*run.segment.graph.inputs, *run.segment.graph.outputs)
        pairs = zip(ports, (*run.inputs, *run.outputs), strict=True)
        own = {port.value.name: value.name for port, value in pairs}
        for each in run.collectives:
            what = each.axes, own.get(each.tensor) or each.tensor, run.phase, each.is_forced
            key, count = (
                Traffic(each.kind, group, run.device, *what, 0, 0),
                each.times * (1 + len(others)),
            )
            times[key] += count
            received[key] += count * each.received * len(run.device.devices)
    found = (key._replace(times=count, nbytes=round(received[key])) for key, count in times.items())
    return sorted(found, key=lambda each: -each.nbytes)


@functools.lru_cache(maxsize=256)
def rings(mesh: Mesh, axes: tuple[str, ...]) -> Sequence[Sequence[Context]]:
    """The sets of devices that differ only along these axes, each in order."""
    found = defaultdict(list)
    grid = itertools.product(*map(range, mesh.shape.values()))
    for device, indices in zip(mesh.devices, grid, strict=True):
        pairs = zip(mesh.shape, indices, strict=True)
        found[tuple([index for axis, index in pairs if axis not in axes])].append(device)
    return list(found.values())


class Fabric:
    """A topology's links, as collectives use them. All the rings along some axes run at once."""

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._rates = functools.cache(self._rates_of)

    def seconds(self, collective: Collective, mesh: Mesh) -> float:
        """The time of all its turns, if it has the links to itself."""
        latency, ramp, byte_seconds = self._rates(mesh, collective.axes)
        return collective.times * (latency + ramped(collective.received * byte_seconds, ramp))

    def run_seconds(self, run: Run, computing: float) -> float:
        """The time of a run on a mesh, whose computation alone takes so long.

        Weights are gathered ahead and gradients reduced behind, so what is only over `data` and
        `fsdp` overlaps with the rest, but for the first. A layer waits for any other collective,
        and an update for all.
        """
        assert isinstance(run.device, Mesh)
        exposed, hidden, first = 0.0, 0.0, 0.0
        for each in run.collectives:
            seconds = self.seconds(each, run.device)
            if run.phase is not Phase.UPDATE and {DATA, FSDP}.issuperset(each.axes):
                hidden, first = hidden + seconds, max(first, seconds / each.times)
            else:
                exposed += seconds
        return max(computing + exposed + first, hidden)

    def _rates_of(self, mesh: Mesh, axes: tuple[str, ...]) -> tuple[float, float, float]:
        """A collective's latency and ramp, and the seconds that it takes for each byte received."""
        latency, ramp, loads = 0.0, 0.0, defaultdict[Hashable, float](float)
        for ring in rings(mesh, axes):
            for source, target, share in self._paths(ring):
                link, channels = route(self._topology, source, target)
                latency, ramp = (
                    max(latency, link.latency_seconds),
                    max(ramp, link.ramp_seconds or 0),
                )
                for channel in channels:
                    loads[channel] += share / link.bandwidth
        steps = (len(rings(mesh, axes)[0]) - 1).bit_length()
        return steps * latency, ramp, max(loads.values(), default=0.0)

    def _paths(self, ring: Sequence[Context]) -> Iterator[tuple[Context, Context, float]]:
        """The hops of a ring, each with its share of what a device receives.

        NCCL runs several rings side by side, so that all the members on a host share the way out.
        """
        hosts: dict[int, list[Context]] = defaultdict(list)
        for device in ring:
            hosts[host_of(self._topology, device)].append(device)
        for here, there in _around(list(hosts.values())):
            width = min(len(here), len(there))
            yield from ((*pair, 1 / width) for pair in zip(here, there, strict=False))
        for here in hosts.values():
            yield from ((*pair, 1.0) for pair in _around(here))


def _around(ring: Sequence[_T]) -> Iterable[tuple[_T, _T]]:
    return itertools.pairwise((*ring, ring[0])) if len(ring) > 1 else ()
