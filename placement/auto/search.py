"""The search. Estimates say what to try next, and the simulation of its very plan is the judge.

Each plan also shows how far off the estimates were, which corrects those of layouts like it.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable

from placement.auto.candidates import DOUBT, Candidate, Candidates, rank
from placement.auto.effort import Effort
from placement.auto.rates import Shape
from placement.auto.space import Layout, Space
from placement.auto.trials import Outcome, Trial, options_for, planned
from placement.cost.fitting.limits import Measure
from placement.errors import MemoryLimitError
from placement.options import Options

# What is estimated at more than this many times the best step is not worth a plan. While so little
# of the time limit is spent, a longer shot is.
_HOPE, _LONG_SHOT, _LITTLE = 1.3, 1.8, 0.15
# The shares of the time limit after which estimating hurries, and stops.
_HURRYING, _ESTIMATING = 0.25, 0.35
# While nothing has fitted, so many plans are made, whatever the time, and then so many more of the
# leanest layouts.
_MOST_WITHOUT_ANSWER, _LEANEST = 3, 2
# The first answer may take so many times what the simplest plan does, whatever the time.
_FIRST_PLANS = 3
# Failing that, it may take so many times what the quickest plan that seems to fit does.
_BARGAIN = 2


class Search:
    """One search of a space.

    Args:
        progress: Is told the share of the time limit that is spent, and the best step so far.

    Attributes:
        unaffordable: The candidates that there was no time to plan.
    """

    def __init__(
        self, space: Space, time_limit: float, seed: int, progress: Callable[[float, float], None]
    ) -> None:
        self.space, self.progress = space, progress
        self.effort = Effort(space.profile, time_limit)
        self.trials: dict[tuple[Layout, Options], Trial] = {}
        self.unaffordable: list[Candidate] = []
        self.best: Outcome | None = None
        # Simulated over estimated times, by likeness, and the same for memory, by family.
        self._slowness: dict[Hashable, list[float]] = defaultdict(list)
        self._inflations: dict[tuple[Shape, ...], float] = {}
        self._usual = 1.0  # That of a layout like none of those, for which it is better to hope.
        self.candidates = Candidates(space, self.effort, seed, self.inflation)

    @property
    def seconds(self) -> float:
        """The step to beat."""
        return math.inf if not self.best or self.best.trial.is_tight else self.best.trial.seconds

    def run(self) -> None:
        """Plan the likeliest candidates, until the time is spent or none is likely."""
        self.candidates.start()
        while candidate := self._next():
            simplest = self.effort.of_plan(candidate.layout.places[:1], 1)
            allowed = max(self.effort.left, _FIRST_PLANS * simplest * (not self.best))
            if self._effort(candidate) <= allowed:
                self.judge(candidate)
            else:
                self.unaffordable.append(candidate)
        self.until_one_fits(self._bargain())
        self.until_one_fits(self.leanest())
        self.until_one_fits(self._plainest())

    def _bargain(self) -> list[Candidate]:
        """Of those that there was no time for, the likeliest that is quick to plan, if any is."""
        fitting = [each for each in self.unaffordable if each.fullness <= 1] or self.unaffordable
        most = _BARGAIN * min(map(self._effort, fitting), default=0)
        return sorted((c for c in fitting if self._effort(c) <= most), key=self.expected)[:1]

    def _plainest(self) -> list[Candidate]:
        """The leanest with one stage and a whole batch. It plans quickly, and estimates err."""
        plain = (
            each._replace(is_graded=False, effort=2)
            for each in (() if self.best else self.candidates.whole())
        )
        return sorted(plain, key=lambda each: each.fullness)[:1]

    def leanest(self) -> list[Candidate]:
        """The few that need the least memory, each to be given whatever it takes to fit."""
        found = [] if self.best else sorted(self.candidates.leanest(), key=lambda c: c.fullness)
        hopeful = [*found[:1], *(each for each in found[1:_LEANEST] if each.fullness < DOUBT)]
        return [each._replace(is_graded=True, effort=max(2, each.effort)) for each in hopeful]

    def until_one_fits(self, candidates: Iterable[Candidate]) -> None:
        for candidate in candidates:
            if not self.best:
                self.judge(candidate)

    def confirm(self, measure: Measure, keeps_figures: bool) -> None:
        """Take the best of the trials that still fits by the compiler's figures."""
        fitting = sorted(self.trials.items(), key=lambda pair: pair[1].seconds)
        self.best = None
        for key, trial in fitting:
            if trial.seconds < self.seconds:
                self.trials[key] = self._tried(trial.candidate, trial.options, measure)
        for candidate in self.leanest():
            if not self.best:
                options = options_for(self.space, candidate)
                self.trials[candidate.layout, options] = self._tried(candidate, options, measure)
        if self.best and not keeps_figures:
            confirmed, self.best = self.best, None
            self._tried(confirmed.trial.candidate, confirmed.trial.options)
            self.best = self.best or confirmed

    def expected(self, candidate: Candidate) -> float:
        """Its estimate, corrected by the trials most like it."""
        ratios = next(filter(None, map(self._slowness.get, _likenesses(candidate.layout))), None)
        return rank(candidate) * (statistics.geometric_mean(ratios) if ratios else self._usual)

    def inflation(self, family: tuple[Shape, ...]) -> float:
        """What estimates of memory are to be multiplied by."""
        usual = statistics.median(self._inflations.values() or [1])
        return self._inflations.get(family, round(min(usual, DOUBT), 1))

    def judge(self, candidate: Candidate) -> None:
        """Plan a candidate, and learn from it."""
        layout, options = candidate.layout, options_for(self.space, candidate)
        if (layout, options) in self.trials:
            return
        leader = self.best
        self.effort.planning += self._effort(candidate)
        trial = self.trials[layout, options] = self._tried(candidate, options)
        if trial.seconds < math.inf:
            for key in _likenesses(layout):
                self._slowness[key].append(trial.seconds / candidate.seconds)
            least = min(map(statistics.geometric_mean, self._slowness.values()))
            self._usual = min(least, math.sqrt(least))
        if isinstance(trial.refusal, MemoryLimitError):
            if candidate.fullness <= DOUBT:  # Otherwise the estimate was right.
                self._inflations[layout.family] = candidate.inflation * DOUBT
        elif trial.peak and options.memory_limit is None:
            self._learn_of_memory(trial)
        if self.best is not leader:
            self.candidates.add_like(candidate)
        best = self.best.trial.seconds if self.best else math.inf
        self.progress(min(1, self.effort.spent), best)

    def _learn_of_memory(self, trial: Trial) -> None:
        """One that is too large as it stands is tried again, with what it takes to fit."""
        candidate, family = trial.candidate, trial.candidate.layout.family
        if candidate.peak and not trial.has_setup:
            self._inflations[family] = candidate.inflation * trial.peak / candidate.peak
        if trial.fullness > 1:
            again = candidate.again(self.inflation(family))
            is_graded = again.is_graded or trial.has_setup
            self.candidates.ready.append(
                again._replace(effort=max(again.effort, 1), is_graded=is_graded)
            )

    def _tried(
        self, candidate: Candidate, options: Options, measure: Measure | None = None
    ) -> Trial:
        result = planned(self.space, candidate, options, measure)
        if isinstance(result, Trial):
            return result
        if not self.best or result.trial.rank < self.best.trial.rank:
            self.best = result
        return result.trial

    def _next(self) -> Candidate | None:
        """The likeliest, once no choice that is still closed could hold a likelier."""
        ready, effort = self.candidates.ready, self.effort
        if effort.left <= 0 and (self.best or len(self.trials) >= _MOST_WITHOUT_ANSWER):
            return None
        rated: list[float] = []
        while True:
            rated += map(self.expected, ready[len(rated) :])
            likeliest = min(rated, default=math.inf)
            hope = self.seconds * (_LONG_SHOT if effort.spent < _LITTLE else _HOPE)
            spent = effort.estimating / effort.limit
            is_owed = not (ready or self.best or self.unaffordable) and effort.estimating < 1
            is_idle = likeliest > self.seconds and effort.spent < 1 - _ESTIMATING
            could_beat = self.candidates.bound * self._usual < min(likeliest, hope)
            if could_beat and (spent < _ESTIMATING or is_owed or is_idle):
                self.candidates.advance(is_hurried=spent > _HURRYING and not is_idle)
                continue
            if not likeliest < hope:
                return None
            candidate = ready.pop(at := rated.index(likeliest))
            del rated[at]
            inflation = self.inflation(candidate.layout.family)
            matters = candidate.effort or candidate.fullness * inflation > candidate.inflation
            if inflation != candidate.inflation and matters:
                ready.append(candidate.again(inflation))
            elif candidate.fullness <= DOUBT:
                return candidate

    def _effort(self, candidate: Candidate) -> float:
        places, _, options = candidate.layout
        if candidate.is_fitted:
            return self.effort.of_fitting(places, options)
        return self.effort.of_plan(places, options.microbatches)


def _likenesses(layout: Layout) -> list[Hashable]:
    """What it may have in common with other layouts, from the most to the least."""
    is_line = list(layout.stages) == sorted(layout.stages)
    options, kind = layout.options, (layout.family, is_line)
    schedule = options.schedule, len(layout.places), options.microbatches > 1
    return [(kind, schedule, options.microbatches), (kind, schedule), kind]
