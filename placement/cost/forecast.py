"""A forecast: how long a plan's step takes, and how long it would take if it were run otherwise.

The other ways are estimated from the model's graph and from the one plan. They are not planned.
"""

import dataclasses
import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from placement.compiler.driver import Source, build_plan
from placement.compiler.plan import Copy, Plan, Run, Segment, nbytes
from placement.compiler.remat.policies import is_repeated
from placement.compiler.sharding.dimensions import walk
from placement.compiler.simplify.dce import prune
from placement.compiler.simplify.sums import regroup_sums
from placement.cost.collectives import Traffic
from placement.cost.collectives import traffic as collectives_of
from placement.cost.kernels import segment_kernels, segment_work
from placement.cost.memory import Kind, peaks, scratch_bytes
from placement.cost.simulation import SegmentCost, simulate
from placement.cost.timeline import Activity, Span, Timeline
from placement.cost.topology import Route, Topology, device_in, host_route, route
from placement.cost.transfers import Transfer, tally
from placement.devices import Context, home
from placement.ir import primitives
from placement.ir.graph import Lifetime, Phase, Role
from placement.ir.precision import of_product
from placement.ir.rewrite import moved
from placement.ir.sharding import bytes_on
from placement.ir.timing import peak_rate
from placement.options import Options

# These happen once a step, however many micro-batches it has.
_ONCE = (Phase.REDUCE, Phase.UPDATE)
# Besides reading a weight, a micro-batch writes its gradient, reads it, and reads and writes a sum.
_GRADIENT_PASSES = 4


class Alone(NamedTuple):
    """The model on one device. `overflow` is what it needs and what it has, if it does not fit."""

    device: Context
    step_seconds: float
    overflow: tuple[int, int] | None


@dataclasses.dataclass(frozen=True, eq=False)
class Forecast:
    """A plan on a topology. Each figure is worked out when it is first asked for.

    Attributes:
        source: What the plan was made from.
        timed: What costs segments by running them, if they are not to be from FLOPs and bytes.
    """

    source: Source
    plan: Plan
    topology: Topology
    timed: Callable[[Plan, Topology], SegmentCost] | None = None

    def under(self, options: Options) -> "Forecast":
        """The same forecast, under other options that lead to the same plan."""
        source = dataclasses.replace(self.source, options=options)
        plan = dataclasses.replace(self.plan, options=options)
        return dataclasses.replace(self, source=source, plan=plan)

    @functools.cached_property
    def timeline(self) -> Timeline:
        return simulate(self.plan, self.topology, self.segment_cost)

    @functools.cached_property
    def segment_cost(self) -> SegmentCost | None:
        """What the plan's segments were found to take, if they are timed."""
        return self.timed(self.plan, self.topology) if self.timed else None

    @property
    def step_seconds(self) -> float:
        return self.timeline.step_seconds

    @functools.cached_property
    def transfers(self) -> Sequence[Transfer]:
        return tally(self.plan.step)

    @functools.cached_property
    def collectives(self) -> Sequence[Traffic]:
        return collectives_of(self.plan.step)

    @functools.cached_property
    def mfu(self) -> float:
        """The model's FLOPs, without recomputation, over the step's time and the peak rate.

        The rate is that of the element type in which most of the model's products are done.
        """
        flops = Counter[str]()
        for node, outer, turns in walk(prune(self.source.graph)):
            if not (node.bodies or is_repeated(node) or is_repeated(outer)):
                dtype = of_product(node)[0] if node.op.name in primitives.PRODUCTS else ""
                flops[dtype] += turns * primitives.flops(node)
        dtype = next((each for each, _ in flops.most_common() if each), "float32")
        rates: dict[Hashable, float] = {}
        for context in self.plan.devices:
            device = device_in(self.topology, context)
            # Devices that have cores share them.
            owner = context.process if device.cores else context
            rates[owner] = peak_rate(device, dtype) * (device.cores or 1)
        return flops.total() / (self.step_seconds * sum(rates.values()) or math.inf)

    @functools.cached_property
    def peaks(self) -> Mapping[Context, Counter[Kind]]:
        return peaks(self.plan)

    @functools.cached_property
    def overflows(self) -> Mapping[Context, tuple[int, int]]:
        """For each device that needs more memory than it has: its peak, and what it has."""
        sizes = {each: device_in(self.topology, each).memory_bytes for each in self.plan.devices}
        needs = {device: peak.total() for device, peak in self.peaks.items()}
        return {d: (needs[d], size) for d, size in sizes.items() if size and needs[d] > size}

    @functools.cached_property
    def single_device(self) -> Alone | None:
        """The model as one computation on the fastest of the devices, unless that is the plan.

        Its batch is whole and nothing is recomputed. Only to be timed is it planned.
        """
        if not self.plan.devices or len(self.plan.devices) == self.plan.options.microbatches == 1:
            return None

        def speed(context: Context) -> float:
            device = device_in(self.topology, context)
            return device.flops["float32"] * (device.cores or 1)

        fastest, host = max(self.plan.devices, key=speed), self.topology.host
        device = device_in(self.topology, fastest)
        graph = regroup_sums(prune(moved(self.source.graph, lambda place: fastest)))
        if self.timed:
            source = self.source.but(graph, microbatches=1, recompute=None)
            seconds = self._simulated(build_plan(source)).step_seconds
        else:
            arrays = len(graph.inputs) + len(graph.outputs)
            seconds = host.step_seconds + host.run_seconds
            seconds += arrays * (host.argument_seconds + host.array_seconds)
            seconds += segment_work(Segment(0, graph, None), device).seconds
        given = nbytes(port.value for port in graph.inputs if not port.donated)
        # The last step's outputs stay until this step's replace them.
        stale = (p for p in graph.outputs if p.lifetime is Lifetime.KEPT and p.role is Role.DATA)
        needs = given + nbytes(port.value for port in stale)
        needs += nbytes(graph.returned) + scratch_bytes(graph, fastest.device_type == "cpu")
        has = device.memory_bytes
        return Alone(fastest, seconds, (needs, has) if has and needs > has else None)

    def seconds_with_microbatches(self, count: int) -> float:
        """About how long a step would take with its batch in `count` parts, more than now.

        Each lane does what it does now, and what each part costs however small it is. The busiest
        sets the pace, and the rest of the critical path, a pipeline's fill, shrinks with the parts.
        """
        factor = count / self.plan.options.microbatches
        fixed = self._fixed_seconds()

        def repeats(span: Span) -> bool:
            return span.position >= 0 and self.plan.step[span.position].phase not in _ONCE

        def grown(span: Span) -> float:
            return span.seconds + (factor - 1) * min(fixed(span), span.seconds)

        lanes: dict[object, float] = defaultdict(float)
        for span in filter(repeats, self.timeline.spans):
            lanes[span.lane] += grown(span)
            for shared, seconds in self._shared_seconds(span):
                lanes[shared] += seconds
        path, pace = self.timeline.critical_path, max(lanes.values(), default=0.0)
        trip = sum(map(grown, filter(repeats, path)))
        stages = {span.lane for span in path if span.activity is Activity.COMPUTE}
        if self.source.graph.has_backward and stages:
            pace = max(pace, trip / len(stages))  # Only a part a stage is on its way at a time.
        once = sum(span.seconds for span in path if not repeats(span))
        return pace + max(trip - pace, 0.0) / factor + once

    def _shared_seconds(self, span: Span) -> Iterator[tuple[Hashable, float]]:
        """The cores or the channels that a span shares with other lanes, and its use of each."""
        each = self.plan.step[span.position]
        if span.activity is Activity.COPY and isinstance(each, Copy):
            sent = sum(bytes_on(value, each.device) for value in each.outputs)
            link, channels = self._route(each)
            yield from ((channel, sent / link.bandwidth) for channel in channels)
        elif span.activity is Activity.COMPUTE and isinstance(each, Run):
            device = device_in(self.topology, home(each.device))
            if device.cores:
                used = segment_work(each.segment, device).core_seconds
                yield ("cores", home(each.device).process), used / device.cores

    def _route(self, copy: Copy) -> Route:
        if copy.is_local:
            return host_route(self.topology, home(copy.device), copy.inputs[0].on_host)
        return route(self.topology, home(copy.source), home(copy.device))

    def _fixed_seconds(self) -> Callable[[Span], float]:
        """What a span would take with next to no rows: dispatch, latency, launches and weights."""
        weights = {p.value for p in self.plan.inputs if p.role in (Role.PARAMETER, Role.FROZEN)}
        for copy in self.plan.instructions:
            if isinstance(copy, Copy):
                pairs = zip(copy.inputs, copy.outputs, strict=True)
                weights.update([received for sent, received in pairs if sent in weights])

        def fixed(span: Span) -> float:
            each = self.plan.step[span.position]
            if span.activity is Activity.COPY and isinstance(each, Copy):
                return self._route(each).link.latency_seconds
            if span.activity is Activity.COMPUTE and isinstance(each, Run):
                device = device_in(self.topology, home(each.device))
                traffic = sum(bytes_on(v, each.device) for v in weights.intersection(each.inputs))
                if each.phase is Phase.FORWARD and self.source.graph.has_backward:
                    traffic *= 1 + _GRADIENT_PASSES
                launches = sum(segment_kernels(each.segment, device).values())
                starting = device.launch_seconds + device.kernel_seconds * launches
                return starting + traffic / device.memory_bandwidth
            return span.seconds

        return fixed

    def _simulated(self, plan: Plan) -> Timeline:
        cost = self.timed(plan, self.topology) if self.timed else None
        return simulate(plan, self.topology, cost)
