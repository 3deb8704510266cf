"""A coarse model of a pipeline, which knows only each stage's costs and each cut's bytes.

It can rate thousands of cuts in the time that one plan takes to build. Even loads are not the
fastest: a copy in a schedule's cycle holds up two places, and the last stage is on the path of
every micro-batch.
"""

import bisect
import functools
import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from placement.auto.line import Floats, Ints
from placement.auto.rates import Costs, Rates, Shape
from placement.cost.topology import device_in, route
from placement.devices import Context, Place, home, members
from placement.options import Options
from placement.schedules import SCHEDULES, Task, has_weight_tasks, in_flight, needs, start_times

# Beyond this many micro-batches a place, more of them only lengthen the steady state.
_MOST_A_PLACE = 3
# Only so many of the units with the largest working sets are looked for in a stage.
_LARGEST = 6
# How much each policy recomputes: 1 is what is cheap, and 2 is everything.
_EFFORTS = {None: 0, "mirror": 1, "sqrt": 2, "stage": 2}


class Estimate(NamedTuple):
    """What the model says of some cuts, a row for each.

    Attributes:
        peak: The bytes of the fullest device, and `fullness` their share of its limit.
        effort: How much the device that recomputes the most does, from 0 to 2. Above, it offloads.
    """

    seconds: Floats
    peak: Floats
    fullness: Floats
    effort: Floats


class Timetable(NamedTuple):
    """A schedule, cut short.

    Attributes:
        tasks: In an order that they can run in, each with the position of the one that it needs.
        in_flight: The micro-batches that each stage holds when its place holds the most.
        waiting: For each place, the most tasks that it has begun B of and not finished W of.
        bubble: The time that a place waits, in its work on one micro-batch, if stages are alike.
    """

    microbatches: int
    tasks: Sequence[tuple[Task, int]]
    in_flight: Floats
    waiting: Floats
    bubble: float
    splits_backward: bool


@functools.lru_cache(maxsize=256)
def timetable(name: str, owners: tuple[int, ...], count: int, trains: bool) -> Timetable:
    """That of stages with these places' numbers. Inference has only the forward tasks."""
    schedule = SCHEDULES[name](owners, count)
    splits = has_weight_tasks(schedule)
    most, together = in_flight(schedule), dict[int, float]()
    waiting = np.zeros(max(owners) + 1)
    for tasks in schedule:
        held = itertools.accumulate((t.kind == "F") - (t.kind == "BW"[splits]) for t in tasks)
        own = {task.stage for task in tasks}
        together.update(dict.fromkeys(own, max(held) / sum(most[stage] for stage in own)))
        owed = itertools.accumulate((t.kind == "B") - (t.kind == "W") for t in tasks)
        waiting[owners[tasks[0].stage]] = max(owed) * splits
    schedule = [[task for task in tasks if trains or task.kind == "F"] for tasks in schedule]
    takes = {"F": 1, "B": 2 - splits, "W": 1}
    starts = start_times(schedule, takes)
    order = sorted(starts, key=starts.__getitem__)
    positions: dict[Task | None, int] = {task: at for at, task in enumerate(order)}
    end = max(start + takes[task.kind] for task, start in starts.items())
    return Timetable(
        count,
        [(task, positions.get(needs(task, len(owners) - 1), -1)) for task in order],
        np.array([most[stage] * together[stage] for stage in range(len(owners))]),
        waiting,
        end / (owners.count(0) * (3 if trains else 1)) - count,
        splits,
    )


class Pipeline:
    """Stages at these places, which may recur, under these options.

    *Cuts* have a row for each candidate: the slot at which each stage starts, and the line's end.

    Args:
        is_graded: Whether each place may recompute just what it must, or all follow one policy.
        inflation: What estimates of memory are multiplied by.
    """

    def __init__(
        self,
        rates: Rates,
        places: Sequence[Place],
        options: Options,
        limits: Mapping[Context, int],
        is_graded: bool,
        inflation: float = 1,
    ) -> None:
        self.rates, self.places, self.options = rates, places, options
        self.is_graded, self.inflation = is_graded, inflation
        self.line, self.trains = rates.profile.line, rates.profile.graph.has_backward
        self.most_put_off = rates.profile.most_put_off
        self.distinct = list(dict.fromkeys(places))
        numbers = {place: number for number, place in enumerate(self.distinct)}
        self.owners = np.array([numbers[place] for place in places])
        self.limits = np.array([limits.get(home(place), math.inf) for place in self.distinct])
        kinds = {like: n for n, like in enumerate(dict.fromkeys(map(rates.like, self.distinct)))}
        self.kinds = np.array([kinds[rates.like(place)] for place in places])
        self.tables = [rates.table(p, options.microbatches, options.shard_optimizer) for p in kinds]
        self.totals = np.array([table.totals for table in self.tables])
        count = min(options.microbatches, _MOST_A_PLACE * len(self.distinct))
        name = options.schedule if count > 1 else Options.schedule
        self.timetable = timetable(name, tuple(self.owners.tolist()), count, self.trains)

    def balanced(self) -> Ints:
        """Two candidates: the least work in the busiest stage, and the least memory."""
        found = []
        for amount in (_load, lambda costs: costs.held + costs.mirrored):
            totals = [amount(Costs(*each)).tolist() for each in self.totals]
            found.append(_balanced([totals[kind] for kind in self.kinds]))
        return np.array(found)

    def estimate(self, cuts: Ints, is_rough: bool = False) -> Estimate:
        """Each candidate's step and memory. A rough one takes each cut to be at a narrow point."""
        ends = (self.totals[self.kinds, :, each] for each in (cuts[:, 1:], cuts[:, :-1]))
        costs = Costs(*np.moveaxis(np.subtract(*ends), -1, 0))
        peaks, efforts, offloaded = self._memory(costs, cuts)
        redone = efforts[:, self.owners] * self.trains
        again = costs.redone(redone)
        splits = self.timetable.splits_backward
        launch = device_in(self.rates.topology, home(self.places[0])).launch_seconds
        takes = {
            "F": np.maximum(costs.forward, costs.gathering) + launch,
            "B": np.maximum(costs.backward + again, costs.reducing - costs.weights) + launch,
            "W": (costs.weights - costs.looped * (redone > self.most_put_off)) * splits,
        }
        takes["B"] = (takes["B"] + costs.weights - takes["W"]) * self.trains
        loads = self._by_place(sum(takes.values(), np.zeros_like(again)))
        count = self.options.microbatches
        if is_rough or len(self.places) == 1:
            copies = np.array(self._copies(self._narrowed(cuts))).reshape(-1, 2, len(cuts))
            pace = np.maximum(loads.max(1), copies.max((0, 1), initial=0))
            seconds = count * pace + self.timetable.bubble * loads.mean(1)
            seconds += copies.sum((0, 1)) * len(self.distinct) / len(self.places)
        else:
            seconds = self._played(takes, cuts, loads.max(1))
        seconds += (self._by_place(costs.once) + offloaded).max(1)
        seconds = np.maximum(seconds, count * costs.cores.sum(1))
        fullness = peaks / self.limits
        fullest = np.arange(len(cuts)), np.lexsort((peaks, fullness))[:, -1]
        effort = efforts.max(1) + offloaded.any(1)
        return Estimate(self._dispatched(seconds, costs), peaks[fullest], fullness[fullest], effort)

    def _by_place(self, by_stage: Floats) -> Floats:
        return np.asarray(by_stage @ np.eye(len(self.distinct))[self.owners])

    def _memory(self, costs: Costs, cuts: Ints) -> tuple[Floats, Floats, Floats]:
        """For each place: its peak, how much it recomputes, and its seconds of offloading."""
        working = np.zeros_like(costs.held)
        for kind, table in enumerate(self.tables):
            for unit in np.argsort(table.working)[-_LARGEST:]:
                start, stop = (
                    self.line.starts[unit],
                    self.line.starts[unit] + self.line.layers[unit],
                )
                is_in = (cuts[:, :-1] < stop) & (start < cuts[:, 1:]) & (self.kinds == kind)
                working = np.maximum(working, table.working[unit] * is_in)
        passing = np.zeros((len(cuts), len(self.distinct)))
        np.maximum.at(passing.T, self.owners, working.T)
        held, short = self.timetable.in_flight, self.timetable.microbatches
        held = np.where(held == short, self.options.microbatches, held)
        levels = [
            self._by_place(kept * held) + self._put_off(costs, kept) * (level <= self.most_put_off)
            for level, kept in enumerate((costs.kept, costs.mirrored, costs.checkpointed))
        ]
        fixed = self._by_place(costs.held) + passing
        plain, mirrored, least = (self.inflation * (fixed + each) for each in levels)

        efforts = np.where(plain > self.limits, 1.0, 0.0)
        efforts += ((mirrored - self.limits) / (mirrored - least + 1)).clip(0, 1)
        efforts = np.maximum(efforts, _EFFORTS[self.options.recompute])
        if not self.is_graded:
            efforts[:] = np.ceil(efforts.max(1, keepdims=True))
        peaks = np.where(efforts > 0, mirrored - (efforts - 1) * (mirrored - least + 1), plain)
        if not self.rates.offload:
            return peaks, efforts, np.zeros_like(peaks)
        spare = self._by_place(costs.spare) + levels[2] * ("activations" in self.rates.offload)
        moved = np.minimum((peaks - self.limits).clip(0), spare)
        first = home(self.places[0])
        host = Context("cpu", process=first.process)
        there_and_back = 2 / route(self.rates.topology, host, first).link.bandwidth
        return peaks - moved, efforts, moved * there_and_back

    def _put_off(self, costs: Costs, kept: Floats) -> Floats:
        """What a place holds more until W: a task's operands replace what it kept, once B ends."""
        waiting, stages = self.timetable.waiting, np.bincount(self.owners)
        both = self._by_place(np.minimum(costs.put_off, kept)) * (waiting > 0)
        return (both + waiting * self._by_place((costs.put_off - kept).clip(0))) / stages

    def _copies(self, cuts: Ints) -> list[Floats]:
        """For each cut, the time of a micro-batch's copy forward, and backward."""
        crossing = self.line.crossing[:, cuts[:, 1:-1].T] / self.options.microbatches
        return [
            (latency + crossing[:, cut] / bandwidth) * (source != target)
            for cut, (source, target) in enumerate(itertools.pairwise(self.places))
            for latency, bandwidth in [self.rates.link(source, target)]
        ]

    def _narrowed(self, cuts: Ints) -> Ints:
        """Each cut, moved a third of a stage at most to where the fewest bytes cross."""
        reach = len(self.line) // (3 * len(self.places))
        near = (cuts[..., None] + np.arange(-reach, reach + 1)).clip(1, max(1, len(self.line) - 1))
        narrowest = self.line.crossing.sum(0)[near].argmin(-1)
        return np.take_along_axis(near, narrowest[..., None], -1)[..., 0]

    def _played(self, takes: Mapping[str, Floats], cuts: Ints, load: Floats) -> Floats:
        """The time of all the tasks, each after the one that it needs and its place's last."""
        copies = self._copies(cuts)
        by_stage = {kind: list(each.T.copy()) for kind, each in takes.items()}
        tasks, owners = self.timetable.tasks, self.owners.tolist()
        start = np.zeros(len(cuts))
        free = [start] * len(self.distinct)
        ends: list[Floats] = []
        sent: dict[tuple[int, int], Floats] = {}  # When each direction of each cut is free.
        for (kind, stage, _), needed in tasks:
            ready = ends[needed] if needed >= 0 else start
            if needed >= 0 and (sender := tasks[needed][0].stage) != stage:
                copy = copies[min(sender, stage)][int(kind == "B")]
                ready = sent[sender, stage] = np.maximum(ready, sent.get((sender, stage), 0)) + copy
            ends.append(np.maximum(ready, free[owners[stage]]) + by_stage[kind][stage])
            free[owners[stage]] = ends[-1]
        seconds: Floats = np.max(free, 0)
        if more := self.options.microbatches - self.timetable.microbatches:
            # The steady state's pace is that of the second round of micro-batches.
            width, last = len(self.distinct), ("B", 0) if self.trains else ("F", len(owners) - 1)
            done = [end for (task, _), end in zip(tasks, ends, strict=True) if task[:2] == last]
            seconds += more * np.maximum(load, (done[2 * width - 1] - done[width - 1]) / width)
        return seconds

    def _dispatched(self, seconds: Floats, costs: Costs) -> Floats:
        """The step, with the time that the host takes to enter it and to launch its work."""
        host, profile = self.rates.topology.host, self.rates.profile
        shapes = list(map(Shape.of, self.places))
        launches = np.array([shape.data if shape.is_replicated else 1 for shape in shapes])
        runs = host.run_seconds * (1 + self.trains) + host.array_seconds * costs.arrays
        copies = sum(shape.width for shape in shapes[1:]) * (1 + self.trains)
        each = runs @ launches + host.copy_seconds * copies
        processes = Counter(members(place)[at].process for place in self.distinct for at in (0, -1))
        arguments = len(profile.graph.inputs) + len(profile.graph.outputs)
        busy = self.options.microbatches * each / len(processes)
        entering = host.step_seconds + host.argument_seconds * arguments
        return np.asarray(
            entering + np.maximum(seconds + host.run_seconds * len(self.places), busy)
        )


def _load(costs: Costs) -> Floats:
    return costs.forward + costs.backward + costs.weights


def _balanced(totals: Sequence[Sequence[float]]) -> list[int]:
    """Cuts of each stage's running totals with the least largest share, filled from the end."""

    def filled(most: float) -> list[int]:
        cuts = [len(totals[0]) - 1]
        for stage in reversed(range(len(totals))):
            own = totals[stage]  # Each earlier stage is left a slot.
            cuts.append(max(stage, bisect.bisect_left(own, own[cuts[-1]] - most, 0, cuts[-1])))
        return cuts[::-1]

    low, high = 0.0, max(own[-1] for own in totals)
    for _ in range(14 * (len(totals) > 1)):
        middle = (low + high) / 2
        low, high = (middle, high) if filled(middle)[0] else (low, middle)
    return [0, *filled(high)[1:]]
