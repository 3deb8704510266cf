"""When nothing fits: how near the closest layout came, and how many devices would do."""

import dataclasses
import math

from placement.auto.candidates import DOUBT
from placement.auto.reasons import described
from placement.auto.search import Search
from placement.auto.space import Space
from placement.cost.topology import device_in
from placement.devices import MAX_DEVICES, Context
from placement.errors import BadValueError, MemoryLimitError, PlacementError
from placement.util.text import size

# So many counts of devices are planned, after the estimates have narrowed them down.
_MOST_PLANNED = 5
# If doubling the devices twice takes less than this off the fullest, more will not help.
_GAIN = 0.05
# Once the time is spent, a count is only found to within one part in so many.
_ROUGHLY = 4
# The seconds of work that counting may take, even if the search left none.
_LEAST_TIME = 2
# A layout that is this full under one policy of recomputation may still be fitted.
_NEAR = 1.1


def refusal(search: Search, seed: int) -> PlacementError:
    """The error of a search that has no answer."""
    trials = list(search.trials.values())
    if not trials:
        return BadValueError(
            "No layout on these devices has the meshes that the model's annotations and the "
            "options need. Give more devices, or leave those options out."
        )
    short = [t for t in trials if t.refusal is None or isinstance(t.refusal, MemoryLimitError)]
    if not short:
        assert trials[0].refusal is not None
        return trials[0].refusal
    closest = min(short, key=lambda trial: (trial.refusal is None, trial.candidate.fullness))
    why = str(
        closest.refusal
        or f"A device needs {size(closest.peak)}, {closest.fullness:.0%} of its limit."
    )
    advice = _Counts(search, seed).advice()
    return BadValueError(
        f"No placement that fits was found. {advice}. "
        f"The closest has {described(closest.candidate.layout)}: {why}"
    )


class _Counts:
    """Tries other numbers of devices, in what is left of a failed search's time."""

    def __init__(self, failed: Search, seed: int) -> None:
        self.failed, self.seed, self.given = failed, seed, len(failed.space.devices)
        self.searches: dict[int, Search] = {}

    def advice(self) -> str:
        """Estimates bisect the counts. Plans then confirm one, and that one fewer is too few."""
        low, seen = self.given, [self._fullness(self.given)]
        while (least := self._fullness(high := min(2 * low, MAX_DEVICES))) > 1:
            if high == MAX_DEVICES or (len(seen) > 1 and least > seen[-2] * (1 - _GAIN)):
                return "More such devices would not help"
            low, seen = high, [*seen, least]
        while high - low > (1 if self._has_time else max(1, low // _ROUGHLY)):
            middle = (low + high) // 2
            low, high = (low, middle) if self._fullness(middle) <= 1 else (middle, high)
        for _ in range(_MOST_PLANNED):
            if count := self._used(high):
                while self._has_time and (
                    fewer := count > self.given + 1 and self._used(count - 1)
                ):
                    count = fewer
                return f"{count} such devices would be enough"
            low, high = high, min(high + max(1, high // _ROUGHLY), MAX_DEVICES)
        return f"None was found on {low} such devices either"

    @property
    def _has_time(self) -> bool:
        efforts = [search.effort for search in self.searches.values()]
        spent = sum(each.estimating + each.planning for each in efforts)
        return spent < max(self.failed.effort.left, _LEAST_TIME)

    def _search(self, count: int) -> Search:
        if count not in self.searches:
            space, limit = _enlarged(self.failed.space, count), self.failed.effort.limit
            search = self.searches[count] = Search(space, limit, self.seed, lambda *_: None)
            search.effort.planning = 0  # The model is not profiled again.
            search.candidates.inflation = lambda family: self.failed.inflation(())
        return self.searches[count]

    def _fullness(self, count: int) -> float:
        least = math.inf
        for candidate in self._search(count).candidates.leanest():
            if (least := min(least, candidate.fullness)) <= 1:
                break
        return least

    def _used(self, count: int) -> int | None:
        """How many of so many devices it takes, by a plan. Fitting is only for a near miss."""
        search = self._search(count)
        for candidate in search.leanest():
            if candidate.fullness <= DOUBT:
                search.until_one_fits([candidate._replace(is_graded=False)])
                trial = list(search.trials.values())[-1]
                if trial.has_setup or (trial.fullness < _NEAR and self._has_time):
                    search.until_one_fits([candidate])
        return search.best and max(self.given + 1, len(search.best.trial.candidate.layout.devices))


def _enlarged(space: Space, count: int) -> Space:
    """The space with more devices like its fastest, numbered on from the last."""
    like = space.pools[0][0] if space.pools else space.devices[0]
    last = max(device for device in space.devices if device.device_type == like.device_type)
    numbers = range(last.device_id + 1, last.device_id + 1 + count - len(space.devices))
    more = [Context(last.device_type, number, process=last.process) for number in numbers]
    figures = dict.fromkeys(map(str, more), device_in(space.topology, like))
    network = space.topology.network or next(iter(space.topology.links.values()), None)
    return dataclasses.replace(
        space,
        topology=dataclasses.replace(
            space.topology, devices={**space.topology.devices, **figures}, network=network
        ),
        devices=[*space.devices, *more],
        limits={
            **space.limits,
            **dict.fromkeys(more if like in space.limits else (), space.limits.get(like, 0)),
        },
    )
