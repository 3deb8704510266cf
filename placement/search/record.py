"""What the parts of a search share: its budget, and the best assignments so far."""

import math
import time
from collections.abc import Callable

import numpy as np

from placement.search.problem import Progress
from placement.search.units import TIE, Ints, Score, Units, numbered, sums

# Work is counted in ticks, each about a microsecond on one core. A second of the time limit buys
# fewer than a million, so that on a slower or busier machine the count still ends the search.
TICKS_A_SECOND = 600_000
# Proposals count as different ideas if at least this share of the graph is placed differently.
_DIFFERENT = 0.05
_KEPT_FOR_EACH = 16


class Record:
    """Counts work, reports progress and keeps the best distinct assignments, by original node."""

    def __init__(
        self,
        units: Units,
        wanted: int,
        seconds: float,
        deadline: float,
        progress: Callable[[Progress], object] | None,
    ) -> None:
        self.bound = 0.0
        self.timed_out = False
        self._units, self._wanted = units, wanted
        self._deadline, self._progress = deadline, progress
        self._budget = seconds * TICKS_A_SECOND
        self._spent = self._reported = 0.0
        self._kept: dict[bytes, tuple[Score, Ints]] = {}
        self._ranked: list[tuple[Score, Ints]] = []

    def spend(self, ticks: float) -> None:
        """Count some work."""
        self._spent += ticks
        self.timed_out = self.timed_out or (self.left() > 0 and time.monotonic() > self._deadline)
        if self._reported + self._budget / 50 <= self._spent < self._budget:
            self._reported = self._spent
            self.report(self._spent / self._budget)

    def left(self, share: float = 1.0) -> float:
        """The ticks until `share` of the budget is gone; none if nothing better can be found."""
        if self.timed_out or self.cutoff() <= self.bound * (1 + TIE):
            return 0.0
        return max(share * self._budget - self._spent, 0.0)

    def report(self, fraction: float) -> None:
        if self._progress is not None:
            load = self._load(0)
            self._progress(Progress(fraction, load, min(self.bound, load)))

    def cutoff(self) -> float:
        """The max-load that an assignment must beat to be among those wanted."""
        return self._load(self._wanted - 1)

    def offer(self, units: Units, assignment: Ints) -> Score:
        """Score an assignment, and keep it if it is among the best."""
        score = units.score(assignment)
        self.spend(100 + units.count / 2)
        room = self._wanted * _KEPT_FOR_EACH
        if score.load < math.inf and (len(self._ranked) < room or score < self._ranked[-1][0]):
            by_node = self._in_order(assignment[units.unit_of])
            self._kept.setdefault(by_node.tobytes(), (score, by_node))
            self._ranked = sorted(self._kept.values(), key=lambda entry: entry[0])
            if len(self._ranked) > room:
                del self._kept[self._ranked.pop()[1].tobytes()]
        return score

    def best(self, units: Units) -> Ints | None:
        """The best assignment, whether or not it fits."""
        return units.assignment_from(self._ranked[0][1]) if self._ranked else None

    def chosen(self) -> list[Ints]:
        """The assignments to propose, best first. Near copies only make up the number."""
        units = self._units
        fitting = [
            units.assignment_from(each) for score, each in self._ranked if not score.overflow
        ]
        picked: list[int] = []
        for index, assignment in enumerate(fitting):
            if len(picked) < self._wanted and all(
                self._distance(assignment, fitting[other]) >= _DIFFERENT for other in picked
            ):
                picked.append(index)
        picked += [index for index in range(len(fitting)) if index not in picked]
        return [fitting[index] for index in sorted(picked[: self._wanted])]

    def _load(self, rank: int) -> float:
        if rank >= len(self._ranked) or self._ranked[rank][0].overflow:
            return math.inf
        return self._ranked[rank][0].load

    def _in_order(self, by_node: Ints) -> Ints:
        """The same assignment, with interchangeable devices taken in order of their first node."""
        kinds = self._units.kinds
        turns = numbered([*by_node.tolist(), *range(len(kinds))])[-len(kinds) :]
        renamed = np.empty_like(kinds)
        renamed[np.lexsort((turns, kinds))] = np.argsort(kinds, kind="stable")
        return renamed[by_node]

    def _distance(self, first: Ints, second: Ints) -> float:
        """The share of the graph that is placed differently, whatever the devices are called."""
        units, width = self._units, self._units.device_count
        weights = units.work if units.work.any() else np.ones(units.count)
        common = sums(first * width + second, weights, width**2).reshape(width, width)
        common *= units.kinds[:, None] == units.kinds
        return float(1 - min(common.max(0).sum(), common.max(1).sum()) / weights.sum())
