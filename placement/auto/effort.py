"""The search's clock, which counts work and reads no time, so that a seed repeats its result.

Each rate is what that work takes on one core of a modest machine; see `benchmarks/planner.py`.
"""

import dataclasses
from collections import Counter
from collections.abc import Sequence

from placement.auto.line import unit_of
from placement.auto.profile import Profile
from placement.devices import Mesh, Place, Replicas, members
from placement.ir.primitives import every_node
from placement.options import Options

# The seconds of profiling a node, of pricing a kernel, and of rating a pipeline's stage or task.
_PROFILING, _PRICING, _STAGE, _TASK = 1.6e-4, 1.2e-5, 2e-5, 1e-5
_ESTIMATE = 6e-4
# Those of planning: at all, for a node, more for one on a mesh, for a stage's micro-batch, and for
# a device's part in one.
_PLAN, _NODE, _SHARDED, _TURN, _DEVICE = 0.02, 2.2e-4, 1.6e-4, 1e-3, 1e-5
# About how many plans it takes to fit a limit: in inference, in training, and offloading in parts.
_SPARING, _RECOMPUTING, _OFFLOADING = 2, 6, 10


@dataclasses.dataclass(eq=False)
class Effort:
    """How much of a time limit is spent, and what more would take."""

    profile: Profile
    limit: float
    planning: float = 0.0
    estimating: float = 0.0

    def __post_init__(self) -> None:
        graph, line = self.profile.graph, self.profile.line
        nodes, self._unrolled = Counter[bool](), 0
        for node, vertex in line.vertices.items():
            inside = sum(1 for body in node.bodies for _ in every_node(body))
            layers = int(line.layers[unit_of(vertex)])
            nodes[layers > 1] += 1 + inside
            self._unrolled += layers * (1 + inside)
        self._nodes, self._in_stacks = nodes.total(), nodes[True]
        self._arrays = len(graph.inputs)
        self.planning += _PROFILING * self._nodes

    @property
    def left(self) -> float:
        return self.limit - self.planning - self.estimating

    @property
    def spent(self) -> float:
        """As a share of the limit."""
        return 1 - self.left / self.limit

    def of_plan(self, places: Sequence[Place], microbatches: int, offloads: bool = False) -> float:
        """What it takes to plan and simulate stages at these places. Offloading opens stacks."""
        nodes = self._unrolled if offloads else self._nodes + self._in_stacks * (len(places) - 1)
        rate = _NODE + _SHARDED * any(isinstance(place, Mesh) for place in places)
        rate *= 1.4 if microbatches > 1 else 1
        runs = sum(len(p.members) if isinstance(p, Replicas) else 1 for p in places)
        devices = sum(len(members(place)) for place in places)
        return _PLAN + nodes * rate + microbatches * (runs * _TURN + devices * _DEVICE)

    def of_fitting(self, places: Sequence[Place], options: Options) -> float:
        """The same, under a memory limit that binds."""
        plans = _RECOMPUTING if self.profile.graph.has_backward else _SPARING
        if options.offload:
            plans = _OFFLOADING if options.microbatches > 1 else plans
        return plans * self.of_plan(places, options.microbatches, bool(options.offload))

    def of_estimate(self, stages: int, tasks: int = 0, candidates: int = 1) -> float:
        """What it takes to rate so many cuts of a pipeline."""
        return _ESTIMATE + (stages * _STAGE * (1 + candidates / 8) + tasks * _TASK)

    def of_pricing(self, count: int) -> float:
        return count * _PRICING
