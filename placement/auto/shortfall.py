"""When nothing fits: how near the closest layout came, and how many devices would do."""

import bisect
import dataclasses
import itertools
import math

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


def refusal(search: Search, seed: int) -> PlacementError:
    """The error of a search that has no answer."""
    trials = list(search.trials.values())
    if not trials:
        return BadValueError(
            f"No layout on {len(search.space.devices)} devices has the meshes that the model's "
            "annotations and the options need. Give more devices, or leave those options out."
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
    count = _fewest(search, seed)
    advice = (
        f"{count} such devices would be enough" if count else "More such devices would not help"
    )
    return BadValueError(
        f"No placement that fits was found. {advice}. "
        f"The closest has {described(closest.candidate.layout)}: {why}"
    )


def _fewest(failed: Search, seed: int) -> int | None:
    """Estimates bisect the counts. Plans then confirm the answer, and that one fewer is too few."""
    given = len(failed.space.devices)

    def search_on(count: int) -> Search:
        search = Search(_enlarged(failed.space, count), failed.effort.limit, seed, lambda *_: None)
        search.candidates.inflation = lambda family: failed.inflation(())
        return search

    def fullness(count: int) -> float:
        least = math.inf
        for candidate in search_on(count).candidates.leanest():
            if (least := min(least, candidate.fullness)) <= 1:
                break
        return least

    def fits(count: int) -> bool:
        search = search_on(count)
        search.until_one_fits(each for each in search.leanest() if each.fullness < 2)
        return bool(search.best)

    low, seen = given, [fullness(given)]
    while (least := fullness(high := min(2 * low, MAX_DEVICES))) > 1:
        if high == MAX_DEVICES or (len(seen) > 1 and least > seen[-2] * (1 - _GAIN)):
            return None
        low, seen = high, [*seen, least]
    count = bisect.bisect_left(range(high), True, low + 1, key=lambda n: fullness(n) <= 1)
    for _ in range(_MOST_PLANNED):
        if fits(count):
            fewer = range(count - 1, max(given, count - _MOST_PLANNED), -1) if count <= 16 else ()
            return min(itertools.takewhile(fits, fewer), default=count)
        count = min(count + max(1, count // 4), MAX_DEVICES)
    return None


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
