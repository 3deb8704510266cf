"""Choosing among layouts and options, by simulating the very plan that each would run."""

import dataclasses
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from placement.api.auto.proposals import Layout, Proposer
from placement.api.auto.units import Units
from placement.core.context import Context
from placement.core.errors import BadValueError, PlacementError
from placement.core.options import Options
from placement.cost.fitting import fit_plan
from placement.cost.memory import peaks
from placement.cost.simulation import simulate
from placement.cost.topology import Topology
from placement.graph.rewrite import moved

# Effort is counted in nodes planned, not by the clock, so that a seed repeats its result. This
# many take about a second.
_NODES_A_SECOND = 10_000
# Finding how much to recompute takes about this many plans.
_FITTING_PLANS = 5
_PARTITIONING_SHARE = 0.2
# A step takes at least this share of its layout's max-load, which is only an estimate.
_SURE = 0.75
# While nothing has fitted, the search goes on to this many times its effort.
_MOST_WITHOUT_ANSWER = 4


class Choice(NamedTuple):
    """A layout and options, and the time of their step; infinite if they cannot run."""

    seconds: float
    layout: Layout
    options: Options


@dataclasses.dataclass
class Chooser:
    """One search.

    Attributes:
        options: The user's. What they leave at its default is chosen.
        progress: Is told the share of the effort spent, and the best time so far.
    """

    units: Units
    topology: Topology
    limits: Mapping[Context, int]
    options: Options
    max_microbatches: int
    time_limit: float
    progress: Callable[[float, float], None]

    def __post_init__(self) -> None:
        self._deadline = time.monotonic() + self.time_limit
        self._spent = _PARTITIONING_SHARE
        self._tried: dict[object, Choice] = {}
        self._refusals: list[tuple[float, PlacementError]] = []

    def choose(self, proposer: Proposer, seed: int) -> Choice:
        """The fastest choice found. The likeliest are tried first, until the effort is spent."""
        by_hand = list(proposer.by_hand())
        layouts = [*proposer.partitioned(_PARTITIONING_SHARE * self.time_limit, seed), *by_hand]
        layouts.sort(key=lambda layout: (layout.interleaved, layout.max_load))
        for layout in proposer.alone():
            self._try(layout, self.options, always=True)
        leader = self._best_microbatches(layouts[0])
        plain = [layout for layout in layouts if not layout.interleaved]
        for layout in plain:
            self._try(layout, self.options)
        for layout in plain[1:4]:
            leader = min(leader, self._try(layout, leader.options), key=_seconds)
        self._try_schedules(leader, [layout for layout in layouts if layout.interleaved])
        for layout in plain:
            self._best_microbatches(layout)
        # However short the time, the result is no worse than these with the same options.
        if math.isfinite(self._best().seconds):
            options = self._best().options
            for layout in by_hand:
                self._try(layout, options, always=True)
        if not math.isfinite(self._best().seconds):
            _, error = min(self._refusals, key=lambda refusal: refusal[0])
            raise BadValueError(f"No placement that fits was found. In the closest: {error}")
        return self._best()

    def _best(self) -> Choice:
        return min(self._tried.values(), key=_seconds)

    def _try_schedules(self, leader: Choice, interleaved: Sequence[Layout]) -> None:
        """Run the leading pipeline in other orders, unless the user chose one."""
        is_pipeline = self.units.graph.has_backward and leader.options.microbatches > 1
        if is_pipeline and self.options.schedule == Options.schedule:
            for layout in interleaved[:1]:
                self._try(layout, dataclasses.replace(leader.options, schedule="interleaved"))
            self._try(leader.layout, dataclasses.replace(leader.options, schedule="zero_bubble"))

    def _best_microbatches(self, layout: Layout) -> Choice:
        """Start from two micro-batches a device, and go up or down for as long as that helps."""
        if self.options.microbatches > 1 or self.max_microbatches == 1:
            return self._try(layout, self.options)

        def attempt(count: int) -> Choice:
            count = min(count, self.max_microbatches)
            return self._try(layout, dataclasses.replace(self.options, microbatches=count))

        start = 2 * len(set(layout.devices.values()))
        best = attempt(start)
        for counts in (
            [start << n for n in range(1, 6)],
            [start >> n for n in range(1, start.bit_length())],
        ):
            for count in counts:
                choice = attempt(count)
                if choice.seconds >= best.seconds and math.isfinite(best.seconds):
                    break
                best = min(best, choice, key=_seconds)
            if best.options.microbatches > start:
                break
        return best

    def _try(self, layout: Layout, options: Options, always: bool = False) -> Choice:
        options = dataclasses.replace(options, memory_limit=None)
        key = tuple(layout.devices.values()), options
        if key not in self._tried:
            effort = len(self.units.graph.nodes) * (options.microbatches + 1)
            share = effort / (_NODES_A_SECOND * self.time_limit)
            has_answer = any(math.isfinite(choice.seconds) for choice in self._tried.values())
            is_late = self._spent + share > 1 or time.monotonic() > self._deadline
            is_hopeless = has_answer and layout.max_load * _SURE > self._best().seconds
            is_over = is_late and (has_answer or self._spent > _MOST_WITHOUT_ANSWER)
            if is_hopeless or (is_over and not always):
                return Choice(math.inf, layout, options)
            self._tried[key] = self._simulated(layout, options, share)
            self.progress(min(self._spent, 1.0), self._best().seconds)
        return self._tried[key]

    def _simulated(self, layout: Layout, options: Options, share: float) -> Choice:
        devices = {
            stand_in: layout.devices[unit] for stand_in, unit in self.units.stand_ins.items()
        }
        graph, batch = moved(self.units.graph, devices.__getitem__), self.units.batch
        excess = math.inf
        try:
            plan = fit_plan(graph, options, (), batch, will_run=False).plan
            self._spent += share
            limited = {
                device: self.limits[device] for device in plan.devices if device in self.limits
            }
            needs = peaks(plan) if limited else {}
            excess = max((needs[d].total() / limit for d, limit in limited.items()), default=0)
            if excess > 1:
                options = dataclasses.replace(options, memory_limit=limited)
                # Recomputing only adds time, so a plan that is already slower can be left.
                if (
                    self._tried
                    and simulate(plan, self.topology).step_seconds >= self._best().seconds
                ):
                    return Choice(math.inf, layout, options)
                self._spent += share * _FITTING_PLANS
                plan = fit_plan(graph, options, (), batch, will_run=False).plan
        except PlacementError as error:
            self._refusals.append((excess, error))
            return Choice(math.inf, layout, options)
        return Choice(simulate(plan, self.topology).step_seconds, layout, options)


def _seconds(choice: Choice) -> float:
    return choice.seconds
