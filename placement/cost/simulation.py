"""Simulating a plan on a topology.

Each instruction is a job for its host, which dispatches it, and then one for its device or link.
A job starts when those that it needs have ended, among them the one before it in its lane. Jobs
that run at once and want more of a resource than there is (cores, or a link's bandwidth) all slow
down in proportion.
"""

from __future__ import annotations

import dataclasses
import functools
import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TypeAlias

from placement.compiler.lower.unrolling import unrolled
from placement.compiler.plan import Copy, Exchange, Instruction, Plan, Run, Segment, Wait
from placement.cost.collectives import Fabric
from placement.cost.hardware import Host
from placement.cost.kernels import Work, segment_work
from placement.cost.timeline import Activity, Span, Timeline
from placement.cost.topology import Topology, device_in, host_of, host_route, route
from placement.devices import Context, Mesh, Replicas, Site, home, members
from placement.ir.graph import TensorType, Value
from placement.ir.precision import bytes_at
from placement.ir.sharding import bytes_on, pieces
from placement.schedules import Task
from placement.util.system import collector_paused

# JAX makes the host wait once a device has this many computations pending.
_RUN_AHEAD = 32

SegmentCost: TypeAlias = Callable[[Segment, Site], Work]
# Resources, by number, each with the share of it that a job would use on its own.
_Demands: TypeAlias = Sequence[tuple[int, float]]
# A latency, the seconds of the busiest channel, and those of each resource.
_Loads: TypeAlias = tuple[float, float, Mapping[int, float]]


@dataclasses.dataclass(eq=False, slots=True)
class _Job:
    position: int
    activity: Activity
    lane: str
    left: float
    demands: _Demands
    waiting_for: int = 0
    followers: list[_Job] = dataclasses.field(default_factory=list)
    released_by: _Job | None = None
    start: float = 0.0
    end: float = 0.0
    # While it runs: how many times slower than on its own, and since when `left` has been true.
    slowdown: float = 1.0
    since: float = 0.0


@collector_paused()
def simulate(plan: Plan, topology: Topology, cost: SegmentCost | None = None) -> Timeline:
    """The timeline of a steady step, in time proportional to the plan's length.

    Args:
        cost: What a segment takes on a device. By default, from its FLOPs and bytes.
    """
    jobs = _Builder(topology, cost).jobs_of(unrolled(plan))
    last: _Job | None = _play(jobs)
    spans = {job: Span(job.position, job.activity, job.lane, job.start, job.end) for job in jobs}
    path = []
    while last is not None:
        path.append(spans[last])
        last = last.released_by
    return Timeline(plan.sites, list(spans.values()), path[::-1])


def offload_wait_seconds(plan: Plan, timeline: Timeline) -> float:
    """How long the step waits for copies to and from the host's memory, with their device idle."""
    step = unrolled(plan).step
    copies = (
        (span, each.device)
        for span in timeline.critical_path
        if span.position >= 0 and isinstance(each := step[span.position], Copy) and each.offloads
    )
    return timeline.exposed_seconds(copies)


def copy_seconds(topology: Topology, source: Context, target: Context, size: int) -> float:
    """The time for which a copy of `size` bytes occupies a link that it has to itself."""
    link = route(topology, source, target).link
    return link.latency_seconds + size / link.bandwidth


def dispatch_seconds(instruction: Instruction, host: Host) -> float:
    """The time for which an instruction occupies the host."""
    if isinstance(instruction, Copy):
        senders = _own(instruction.source), _own(instruction.device)
        return host.copy_seconds * len(instruction.inputs) * max(senders)
    if isinstance(instruction, Exchange):  # Each process dispatches its own devices' copies.
        own = [
            each
            for each in instruction.replicas.members
            if each.process == instruction.device.process
        ]
        return host.copy_seconds * len(own) * (len(instruction.inputs) - 1)
    arrays = host.array_seconds * (len(instruction.inputs) + len(instruction.outputs))
    return arrays + host.run_seconds if isinstance(instruction, Run) else arrays


@functools.lru_cache(maxsize=256)
def _own(site: Site) -> int:
    """How many devices of a site one process drives."""
    return sum(device.process == home(site).process for device in members(site))


class _Builder:
    """Turns instructions into jobs."""

    def __init__(self, topology: Topology, cost: SegmentCost | None) -> None:
        self._topology = topology
        self._device = functools.cache(functools.partial(device_in, topology))
        self._route = functools.cache(functools.partial(route, topology))
        self._cost = functools.cache(cost or (lambda s, d: segment_work(s, self._device(home(d)))))
        self._is_timed, self._fabric = cost is not None, Fabric(topology)
        self._runs: dict[Hashable, tuple[str, float, _Demands]] = {}
        self._copies: dict[Hashable, tuple[str, float, _Demands]] = {}
        self._all_pairs: dict[Replicas, _Loads] = {}
        self._resources: dict[Hashable, int] = {}
        self._lanes: dict[str, list[_Job]] = defaultdict(list)
        self._jobs: list[_Job] = []

    def jobs_of(self, plan: Plan) -> list[_Job]:
        hosts: dict[int, tuple[str, _Demands]] = {}
        for device in plan.devices:
            if device.process not in hosts or self._device(device).cores:
                lane = f"host {device.process}" if device.process else "host"
                hosts[device.process] = lane, self._cores(device, 1.0)
        host = self._topology.host
        entering = host.step_seconds + host.argument_seconds * len(plan.inputs + plan.outputs)
        for lane, demands in hosts.values() or [("host", ())]:
            self._add(_Job(-1, Activity.DISPATCH, lane, entering, demands))

        makers: dict[Value, _Job] = {}
        latest: dict[Context, _Job] = {}
        tasks: dict[tuple[Site, Task | None], _Job] = {}
        for position, instruction in enumerate(plan.step):
            sender = instruction.source if isinstance(instruction, Copy) else instruction.device
            lane, demands = hosts[home(sender).process]
            seconds = dispatch_seconds(instruction, host)
            dispatch = _Job(position, Activity.DISPATCH, lane, seconds, demands)
            job, waits, before = None, [], []
            if isinstance(instruction, Run):
                job = tasks[sender, instruction.task] = self._run(position, instruction)
                waits = self._lanes[job.lane][-_RUN_AHEAD : 1 - _RUN_AHEAD]
                # Sites may share devices, each of which runs one thing at a time.
                before = [latest[each] for each in plan.leaders[sender] if each in latest]
                latest.update(dict.fromkeys(plan.leaders[sender], job))
            elif isinstance(instruction, Copy):
                job = self._copy(position, instruction)
            elif isinstance(instruction, Exchange):
                job = self._exchange(position, instruction)
            elif isinstance(instruction, Wait):
                waits = [makers[value] for value in instruction.inputs if value in makers]
                waits = waits or [tasks[sender, instruction.task]]
            self._add(dispatch, waits)
            if job:
                self._add(
                    job, [dispatch, *before, *filter(None, map(makers.get, instruction.inputs))]
                )
                makers.update(dict.fromkeys(instruction.outputs, job))
        return self._jobs

    def _add(self, job: _Job, needs: Iterable[_Job] = ()) -> None:
        lane = self._lanes[job.lane]
        for earlier in dict.fromkeys((*needs, *lane[-1:])):
            earlier.followers.append(job)
            job.waiting_for += 1
        lane.append(job)
        self._jobs.append(job)

    def _run(self, position: int, run: Run) -> _Job:
        key = run.segment, run.device, run.phase, id(run.compiled)
        if key not in self._runs:
            self._runs[key] = str(run.device), *self._run_work(run)
        return _Job(position, Activity.COMPUTE, *self._runs[key])

    def _run_work(self, run: Run) -> tuple[float, _Demands]:
        seconds, core_seconds = self._cost(run.segment, run.device)
        if isinstance(run.device, Mesh) and not self._is_timed:
            core_seconds *= _own(run.device)
            seconds = self._fabric.run_seconds(run, seconds)
        demands = self._cores(home(run.device), core_seconds / seconds) if seconds else []
        return seconds, demands

    def _copy(self, position: int, copy: Copy) -> _Job:
        source, target = copy.source, copy.device
        pairs = list(zip(copy.inputs, copy.outputs, strict=True))
        key = (
            copy.route,
            source,
            target,
            *((sent.type, sent.spec, received.spec) for sent, received in pairs),
        )
        if key not in self._copies and copy.is_local:
            size = sum(bytes_on(value, target) for value in copy.inputs)
            loads = self._host_loads(members(target), size, copy.inputs[0].on_host)
            self._copies[key] = copy.route, *_as_job(*loads)
        elif key not in self._copies:
            moving = (
                (*ends, bytes_at(TensorType(piece.shape, sent.type.dtype), *ends))
                for sent, received in pairs
                for piece in pieces(source, sent, target, received)
                for ends in [(piece.source, piece.target)]
            )
            self._copies[key] = f"{source} -> {target}", *_as_job(*self._loads(moving))
        return _Job(position, Activity.COPY, *self._copies[key])

    def _exchange(self, position: int, exchange: Exchange) -> _Job:
        replicas, size = exchange.replicas, exchange.chunk.type.nbytes
        if replicas not in self._all_pairs:
            pairs = itertools.permutations(replicas.members, 2)
            self._all_pairs[replicas] = self._loads((*pair, 1) for pair in pairs)
        latency, busiest, loads = self._all_pairs[replicas]
        work = _as_job(latency, size * busiest, {each: size * n for each, n in loads.items()})
        return _Job(position, Activity.COPY, f"among {replicas}", *work)

    def _loads(self, copies: Iterable[tuple[Context, Context, int]]) -> _Loads:
        """For copies that all go at once: their latency, and how long they keep resources busy."""
        latency, loads = 0.0, defaultdict[int, float](float)
        channels_used: set[int] = set()
        for source, target, size in copies:
            if source != target:
                link, channels = self._route(source, target)
                latency = max(latency, link.latency_seconds)
                channels_used.update(map(self._resource, channels))
                for resource, share in self._copy_demands(source, target, channels, 1.0):
                    loads[resource] += share * size / link.bandwidth
        return latency, max(map(loads.__getitem__, channels_used), default=0.0), loads

    def _host_loads(self, devices: Iterable[Context], size: int, is_fetch: bool) -> _Loads:
        """As `_loads`, where each device fetches `size` bytes from its host, or stores them."""
        latency, loads = 0.0, defaultdict[int, float](float)
        channels_used: set[int] = set()
        for device in devices:
            link, channels = host_route(self._topology, device, is_fetch)
            latency = max(latency, link.latency_seconds)
            channels_used.update(map(self._resource, channels))
            for resource, share in self._copy_demands(device, device, channels, 1.0):
                loads[resource] += share * size / link.bandwidth
        return latency, max(map(loads.__getitem__, channels_used)), loads

    def _copy_demands(
        self, source: Context, target: Context, channels: Iterable[Hashable], share: float
    ) -> _Demands:
        demands = [(self._resource(channel), share) for channel in channels]
        is_local = host_of(self._topology, source) == host_of(self._topology, target)
        if is_local and self._device(source).cores:
            demands += self._cores(target, share)  # Within main memory, a core does the work.
        return demands

    def _cores(self, device: Context, used: float) -> _Demands:
        cores = self._device(device).cores
        return [(self._resource(("cores", device.process)), used / cores)] if cores else []

    def _resource(self, key: Hashable) -> int:
        return self._resources.setdefault(key, len(self._resources))


def _as_job(latency: float, busiest: float, loads: Mapping[int, float]) -> tuple[float, _Demands]:
    """The time of some copies, which is that of their busiest channel, and their demands."""
    seconds = latency + busiest
    return seconds, [(resource, load / seconds) for resource, load in loads.items() if seconds]


def _play(jobs: Sequence[_Job]) -> _Job:
    """Give each job its start and its end, and return the last to end."""
    ending: list[tuple[float, int, _Job]] = []  # A heap, with stale entries for jobs since slowed.
    users: dict[int, dict[_Job, float]] = defaultdict(dict)
    wanted: dict[int, float] = defaultdict(float)
    latest: dict[_Job, int] = {}
    numbers = itertools.count()
    now, done, starting = 0.0, None, [job for job in jobs if not job.waiting_for]
    while True:
        affected = dict.fromkeys(starting)
        changed = dict(done.demands) if done else {}
        for job in starting:
            job.start, job.since, job.released_by = now, now, done
            for resource, share in job.demands:
                changed[resource] = users[resource][job] = share
        for resource in changed:
            before, wanted[resource] = wanted[resource], sum(users[resource].values())
            if max(before, wanted[resource]) > 1:
                affected.update(dict.fromkeys(users[resource]))
        for job in affected:
            if job.demands:
                job.left = max(0.0, job.left - (now - job.since) / job.slowdown)
                job.since, job.slowdown = now, max(1.0, *[wanted[r] for r, _ in job.demands])
            latest[job] = next(numbers)
            heapq.heappush(ending, (now + job.left * job.slowdown, latest[job], job))
        while ending and latest[ending[0][2]] != ending[0][1]:
            heapq.heappop(ending)
        if not ending:
            assert done is not None
            return done
        now, _, done = heapq.heappop(ending)
        done.end, starting = now, []
        for resource, _ in done.demands:
            del users[resource][done]
        for job in done.followers:
            job.waiting_for -= 1
            if not job.waiting_for:
                starting.append(job)
