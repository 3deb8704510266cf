"""Layouts with estimates, made lazily: a choice is opened only while it might hold the fastest.

An arrangement of places opens into its micro-batches, those into schedules, and a schedule into
its best cuts. Each step rates what it finds no better than the step before did.
"""

import dataclasses
import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from placement.auto.effort import Effort
from placement.auto.line import Ints
from placement.auto.pipeline import Estimate, Pipeline
from placement.auto.proposals import Proposer
from placement.auto.rates import Rates, Shape
from placement.auto.space import Layout, Space
from placement.devices import Place
from placement.options import Options

# Estimates of memory are good to about this factor, so a layout within it may yet fit.
DOUBT = 1.25
# Running totals are under half of any peak, so one this far over its limit needs no second look.
_HOPELESS = 2
# Cuts are moved in rounds of so many candidates, unless there are so few that all can be rated.
_ROUNDS, _AT_ONCE = 16, 400
# So many cuts of one pipeline are kept. Each after the first is rated this much slower than it
# seems, so that other layouts have their turn before it.
_CUTS_KEPT, _HANDICAP = 6, 0.03
# The shares of the time limit that one refinement, the partitioner and one fitting may take.
_REFINING, _PARTITIONING, _FITTING = 0.015, 0.12, 0.35


class Candidate(NamedTuple):
    """A layout and its estimate, as in `Estimate`.

    Attributes:
        is_graded: Whether there is time to find the least recomputation that fits.
        inflation: What its memory was multiplied by.
        again: Estimates it anew, with another inflation.
    """

    layout: Layout
    seconds: float
    peak: float
    fullness: float
    effort: float
    is_graded: bool
    inflation: float
    again: Callable[[float], "Candidate"]

    @property
    def is_fitted(self) -> bool:
        """Whether it is planned under its limit, which takes many plans. Offloading always is."""
        return self.effort > 2 or (self.is_graded and self.effort > 0)


_Step: TypeAlias = Callable[[], None]


class Candidates:
    """Those of one space.

    Args:
        inflation: What a family's estimates of memory are to be multiplied by.

    Attributes:
        ready: Those that may fit, with their cuts settled.
        others: Of each family, the best that has been rated, even if it is too large.
    """

    def __init__(
        self,
        space: Space,
        effort: Effort,
        seed: int,
        inflation: Callable[[tuple[Shape, ...]], float],
    ) -> None:
        self.space, self.effort, self.seed, self.inflation = space, effort, seed, inflation
        self.rates = Rates(space.profile, space.topology, space.options.offload or ())
        self.ready: list[Candidate] = []
        self.others: dict[tuple[Shape, ...], Candidate] = {}
        # For each step on the way down, a heap of the choices that wait for it.
        self._open: list[list[tuple[float, int, _Step]]] = [[], [], []]
        self._numbers, self._priced = itertools.count(), 0
        self._seen: set[tuple[Shape, ...]] = set()
        self._rng = np.random.default_rng(seed)
        whole = self.rates.table(space.pools[0][0] if space.pools else space.devices[0]).by_unit
        self._alone = float((whole.forward + whole.backward + whole.weights).sum())

    def start(self) -> None:
        """Offer every arrangement, and open the plainest, so that there is a good answer early."""
        space = self.space
        for shapes in dict.fromkeys(space.plainest()):
            self._seen.add(shapes)
            self._open_arrangement(shapes, at_once=True)
        self._add(space.arrangements())
        proposer = Proposer(space, self.rates)
        if proposer.is_useful:
            self._push(
                1, self._alone / len(proposer.devices) * 1.1, partial(self._propose, proposer)
            )

    @property
    def bound(self) -> float:
        """About the least step of any that is not yet ready."""
        return min((heap[0][0] for heap in self._open if heap), default=math.inf)

    def add_like(self, leader: Candidate) -> None:
        """Offer what differs a little from one that leads, and is not among the usual choices."""
        places, _, options = layout = leader.layout
        self._add(self.space.neighbours(places))
        is_stacked = self.space.units.layers and self.space.profile.graph.has_backward
        if is_stacked and not (leader.effort or options.recompute):
            layout = layout._replace(options=dataclasses.replace(options, recompute="mirror"))
            self.ready.append(_as_rated(layout, leader.seconds * (1 + _HANDICAP)))

    def _add(self, arrangements: Iterable[tuple[Shape, ...]]) -> None:
        pinned = sum(Shape.of(place).width for place in set(self.space.pins.values()))
        for shapes in arrangements:
            if shapes not in self._seen:
                self._seen.add(shapes)
                count = pinned + sum(shape.width for shape in shapes)
                self._push(0, self._alone / count, partial(self._open_arrangement, shapes))

    def advance(self, is_hurried: bool) -> None:
        """Open the likeliest choice, or in a hurry, the likeliest of those nearest to ready."""
        heaps = [heap for heap in self._open if heap]
        heapq.heappop(heaps[-1] if is_hurried else min(heaps, key=lambda heap: heap[0][:2]))[2]()
        self._count_pricing()

    def _count_pricing(self) -> None:
        self.effort.estimating += self.effort.of_pricing(self.rates.priced - self._priced)
        self._priced = self.rates.priced

    def rate_the_plainest(self) -> None:
        """Rate what people try first, so that there is a word on each."""
        for shapes in self.space.plainest():
            places = self.space.places(shapes)
            if tuple(map(Shape.of, places)) not in self.others:
                for options in self.space.batchings(places):
                    self._roughly(*next(self.space.schedules(places, options)))

    def whole(self) -> Iterator[Candidate]:
        """The plainest layouts of one stage, each with the fewest micro-batches."""
        for places in map(self.space.places, self.space.plainest()):
            for options in itertools.islice(self.space.batchings(places), int(len(places) == 1)):
                yield self._roughly(places, options)[0]

    def leanest(self) -> Iterator[Candidate]:
        """For each arrangement of most of the devices, the layouts that may need the least memory.

        Small micro-batches hold the fewest activations, and a whole batch adds and joins nothing.
        """
        every = {*self._seen, *self.space.plainest(), *self.space.arrangements()}
        arrangements = sorted(every, key=lambda own: (-sum(s.width for s in own), own))
        most = sum(shape.width for shape in arrangements[0]) if arrangements else 0
        has_results = self.space.profile.results.counts.any()
        for shapes in (own for own in arrangements if 2 * sum(s.width for s in own) >= most):
            places = self.space.places(shapes)
            batchings = list(self.space.batchings(places))
            ends = (end(batchings, key=lambda each: each.microbatches) for end in (max, min))
            for options in dict.fromkeys(ends if batchings else ()):
                candidate, _ = self._roughly(*next(self.space.schedules(places, options)))
                self._count_pricing()
                yield candidate
                if candidate.fullness > _HOPELESS and not has_results:
                    break

    def _push(self, step: int, bound: float, opening: _Step) -> None:
        heapq.heappush(self._open[step], (bound, next(self._numbers), opening))

    def _open_arrangement(self, shapes: Sequence[Shape], at_once: bool = False) -> None:
        places, found = self.space.places(shapes), []
        like, layers = list(map(self.rates.like, places)), self.space.profile.line.layers
        self.effort.estimating += self.effort.of_estimate(len(places))
        for options in self.space.batchings(places):
            count, pace, once, longest = options.microbatches, 0.0, math.inf, math.inf
            for place in dict.fromkeys(like):
                costs = self.rates.table(place, count, options.shard_optimizer).by_unit
                loads = costs.forward + costs.backward + costs.weights
                load = max(loads.sum(), (costs.gathering + costs.reducing).sum(), 1e-12)
                pace += like.count(place) / load
                once, longest = min(once, costs.once.sum()), min(longest, (loads / layers).max())
            bound = min(count, len(places)) / count  # Fewer micro-batches leave places idle.
            bound = count * max(len(places) / pace / count / bound, longest) + once / len(places)
            self.effort.estimating += self.effort.of_estimate(0) / 2
            found.append((bound, options))
        for bound, options in sorted(found, key=lambda pair: pair[0]):
            if at_once and len(places) == 1:
                self._open_batching(places, options)
                at_once = self.others[tuple(map(Shape.of, places))].fullness > 1
            else:
                self._push(1, bound, partial(self._open_batching, places, options))

    def _open_batching(self, places: Sequence[Place], batching: Options) -> None:
        for tour, options in self.space.schedules(places, batching):
            candidate, cuts = self._roughly(tour, options)
            if candidate.fullness > DOUBT and tour == places:
                break  # No other schedule needs less.
            if candidate.fullness <= DOUBT and len(tour) == 1:
                self.ready.append(candidate)
            elif candidate.fullness <= DOUBT:
                self._push(2, rank(candidate), partial(self._settle, tour, options, cuts))

    def _pipeline(
        self, places: Sequence[Place], options: Options, inflation: float = 0
    ) -> Pipeline:
        fitting = self.effort.of_fitting(places, options)
        is_graded = fitting <= _FITTING * self.effort.limit
        inflation = inflation or self.inflation(tuple(map(Shape.of, dict.fromkeys(places))))
        return Pipeline(self.rates, places, options, self.space.limits, is_graded, inflation)

    def _roughly(self, places: Sequence[Place], options: Options) -> tuple[Candidate, Ints]:
        pipeline = self._pipeline(places, options)
        cuts = pipeline.balanced()
        estimate = pipeline.estimate(cuts, is_rough=True)
        best = self._best_first(pipeline, cuts, estimate)[0]
        self.effort.estimating += 2 * self.effort.of_estimate(len(places))
        candidate = self._candidate(
            pipeline, cuts[[best]], Estimate(*(c[[best]] for c in estimate)), 0
        )
        family = candidate.layout.family
        self.others[family] = min(self.others.get(family, candidate), candidate, key=rank)
        return candidate, cuts[best]

    def _settle(self, places: Sequence[Place], options: Options, start: Ints) -> None:
        """Move a pipeline's cuts to where its fill, its drain and its copies cost least."""
        pipeline, slots = self._pipeline(places, options), int(start[-1])
        each = self.effort.of_estimate(len(places), len(pipeline.timetable.tasks), _AT_ONCE)
        rounds = int(np.clip(_REFINING * self.effort.limit / each, 1, _ROUNDS))
        cuts = start[None]
        if math.comb(slots - 1, len(places) - 1) <= _AT_ONCE:
            inner = itertools.combinations(range(1, slots), len(places) - 1)
            cuts, rounds = np.array([(0, *own, slots) for own in inner] or cuts), 0
        for reach in np.geomspace(1, slots / len(places), rounds)[::-1] if rounds else [0]:
            moves = self._rng.normal(0, reach, (_AT_ONCE * bool(reach), len(start))).round()
            moves *= self._rng.random(moves.shape) < self._rng.random((len(moves), 1))
            moves[:, 0] = moves[:, -1] = 0
            moved = np.sort((cuts[0] + moves.astype(np.int64)).clip(0, slots))
            cuts = np.concatenate([cuts, moved])
            estimate = pipeline.estimate(cuts)
            order = self._best_first(pipeline, cuts, estimate)
            _, distinct = np.unique(estimate.seconds[order], return_index=True)
            order = order[np.sort(distinct)[:_CUTS_KEPT]]
            tasks = len(pipeline.timetable.tasks)
            self.effort.estimating += self.effort.of_estimate(len(places), tasks, len(cuts))
            cuts, estimate = cuts[order], Estimate(*(column[order] for column in estimate))
        for row in range(len(cuts)):
            candidate = self._candidate(pipeline, cuts, estimate, row)
            if candidate.fullness <= DOUBT:
                self.ready.append(candidate)

    def _best_first(self, pipeline: Pipeline, cuts: Ints, estimate: Estimate) -> Ints:
        """Pins matter most, then that no stage is idle, then memory, then time."""
        strays = np.zeros(len(cuts))
        for place, slots in self.space.anchors.items():
            for slot in slots:
                away = np.abs(slot - np.clip(slot, cuts[:, :-1], cuts[:, 1:] - 1))
                strays += away[:, [each == place for each in pipeline.places]].min(1)
        idle = (np.diff(self.space.working_slots[cuts]) == 0).sum(1)
        return np.lexsort((estimate.seconds, estimate.fullness.clip(1), idle, strays))

    def _candidate(self, pipeline: Pipeline, cuts: Ints, estimate: Estimate, row: int) -> Candidate:
        places, options = pipeline.places, pipeline.options
        stages = np.repeat(np.arange(len(places)), np.diff(cuts[row]).clip(0)).tolist()
        layout = self.space.layout(places, stages, options)

        def rated(pipeline: Pipeline, estimate: Estimate, at: int) -> Candidate:
            seconds, peak, fullness, effort = (float(column[at]) for column in estimate)
            how = pipeline.is_graded, pipeline.inflation, again
            return Candidate(layout, seconds * (1 + _HANDICAP * row), peak, fullness, effort, *how)

        def again(inflation: float) -> Candidate:
            other = self._pipeline(places, options, inflation)
            self.effort.estimating += self.effort.of_estimate(
                len(places), len(other.timetable.tasks)
            )
            return rated(other, other.estimate(cuts[[row]]), 0)

        return rated(pipeline, estimate, row)

    def _propose(self, proposer: Proposer) -> None:
        seconds = min(_PARTITIONING * self.effort.limit, proposer.most_seconds)
        self.effort.planning += seconds
        self.ready += itertools.starmap(_as_rated, proposer.proposals(seconds, self.seed))


def _as_rated(layout: Layout, seconds: float, inflation: float = 1) -> Candidate:
    """One whose memory is not estimated, so that only its plan can tell whether it fits."""
    return Candidate(layout, seconds, 0, 0, 0, True, inflation, partial(_as_rated, layout, seconds))


def rank(candidate: Candidate) -> float:
    """Its step, and much more if it seems not to fit. Of equals, the leanest comes first."""
    return candidate.seconds * (max(1, candidate.fullness) ** 3 + 0.01 * candidate.fullness)
