"""The layouts that a search set aside, and why each lost."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from placement.auto.candidates import Candidate
from placement.auto.rates import Costs, Shape
from placement.auto.search import Search
from placement.auto.space import Layout, speed
from placement.auto.trials import Trial
from placement.cost.topology import Topology, device_in, host_of
from placement.devices import Place, home, members
from placement.errors import MemoryLimitError
from placement.options import Options
from placement.util.text import duration

_MOST_FITTING, _MOST_TOO_LARGE = 6, 2
# A difference of less than this share of the best step is no reason.
_NOTABLE = 0.005
_KERNELS, _IDLE = "its kernels take longer", "waits for the host or for copies"


class Alternative(NamedTuple):
    """A layout that was considered.

    Attributes:
        layout: In words.
        step_seconds, mfu: `None` if it cannot run.
        peak_bytes: That of its fullest device, if it is known.
        is_planned: Whether the figures are its plan's, and not estimates.
        verdict: Why it lost, or that it is the choice.
    """

    layout: str
    step_seconds: float | None
    mfu: float | None
    peak_bytes: int | None
    is_planned: bool
    verdict: str


def described(layout: Layout, options: Options | None = None) -> str:
    """A layout in a few words: `4 stages of fsdp=2 x model=4, 16 micro-batches, zbv`."""
    options, places = options or layout.options, list(dict.fromkeys(layout.places))
    runs = [(text, len(list(run))) for text, run in itertools.groupby(map(_place, places))]
    if len(runs) > 1:
        words = [" then ".join(f"{n} of {text}" if n > 1 else text for text, n in runs)]
    else:
        words = [f"{len(places)} stages of {runs[0][0]}" if len(places) > 1 else runs[0][0]]
    if len(layout.places) > len(places):
        words.append(f"{len(layout.places)} chunks")
    if (count := layout.options.microbatches) > 1:
        words.append(f"{count} micro-batches")
        words += [options.schedule] * (len(places) > 1)
    words += ["sharded optimiser"] * bool(options.shard_optimizer)
    words += [f"recompute={options.recompute}"] * bool(options.recompute)
    return ", ".join(words)


def alternatives(search: Search) -> tuple[Alternative, ...]:
    """The choice, the best of each other family, and the likeliest that are too large."""
    assert search.best is not None
    best = _Entry.of_trial(search.best.trial)
    entries = [*map(_Entry.of_trial, search.trials.values()), *_untried(search)]
    # A family is shown by its fastest layout that fits, and by a plan before any estimate.
    leaders = {best.family: best}
    for entry in sorted(entries, key=lambda e: (not e.fits, e.trial is None, e.seconds)):
        leaders.setdefault(entry.family, entry)
    others = [entry for entry in leaders.values() if entry is not best]
    fitting = sorted((e for e in others if e.fits), key=lambda e: e.seconds)
    too_large = [entry for entry in others if not entry.fits]
    too_large.sort(key=lambda e: (len(e.family), e.candidate.seconds))
    shown = best, *fitting[: _MOST_FITTING - 1], *too_large[:_MOST_TOO_LARGE]
    return tuple([_alternative(search, entry) for entry in shown])


class _Entry(NamedTuple):
    """A layout's best figures: those of its trial if it has one, or else its estimate."""

    candidate: Candidate
    trial: Trial | None
    seconds: float
    peak: int
    fullness: float

    @classmethod
    def of_trial(cls, trial: Trial) -> "_Entry":
        return cls(trial.candidate, trial, trial.seconds, trial.peak, trial.fullness)

    @property
    def family(self) -> tuple[Shape, ...]:
        return self.candidate.layout.family

    @property
    def fits(self) -> bool:
        return self.fullness <= 1


def _untried(search: Search) -> Iterator[_Entry]:
    """The likeliest of the layouts with alike places that have only an estimate."""
    rated = search.candidates
    rated.rate_the_plainest()
    rough = sorted(rated.others.values(), key=lambda each: each.seconds)
    fitting = [each for each in rough if each.fullness <= 1]
    too_large = sorted((e for e in rough if e.fullness > 1), key=lambda e: len(e.layout.family) > 1)
    finished = (
        each.again(search.inflation(each.layout.family))
        for each in (*too_large[:_MOST_TOO_LARGE], *fitting[: 2 * _MOST_FITTING])
    )
    tried = {trial.candidate.layout for trial in search.trials.values()}
    for each in (*search.unaffordable, *rated.ready, *finished):
        if each.layout not in tried and len(set(each.layout.family)) == 1:
            yield _Entry(each, None, search.expected(each), round(each.peak), each.fullness)


def _alternative(search: Search, entry: _Entry) -> Alternative:
    assert search.best is not None
    best, trial, layout = search.best.trial, entry.trial, entry.candidate.layout
    words, is_planned = described(layout, trial and trial.options), trial is not None
    is_named = (trial.options if trial else layout.options).recompute
    if entry.fits and entry.candidate.effort and not is_named:
        words += ", recomputing" * search.space.profile.graph.has_backward
    if trial and trial.refusal:
        is_short = isinstance(trial.refusal, MemoryLimitError)
        verdict = "does not fit" if is_short else str(trial.refusal).partition(". ")[0]
        return Alternative(words, None, None, None, True, verdict)
    if not entry.fits:
        verdict = f"does not fit: {math.ceil(100 * entry.fullness)}% of the memory"
        return Alternative(words, None, None, entry.peak, is_planned, verdict)
    if trial is best:
        verdict = "the choice"
    elif trial and trial.is_tight and not best.is_tight:
        verdict = "too near the limit to be sure of fitting"
    elif entry.seconds < best.seconds:
        verdict = "no time to plan it: raise the time limit"
    else:
        verdict = _cause(search, entry, _Entry.of_trial(best))
    ours_rate, rate = (_rate(e, search.space.topology) for e in (best.candidate.layout, layout))
    mfu = search.best.forecast.mfu * best.seconds * ours_rate / (entry.seconds * rate)
    return Alternative(words, entry.seconds, mfu, entry.peak or None, is_planned, verdict)


def _place(place: Place) -> str:
    shape = Shape.of(place)
    if shape.is_replicated:
        return f"{shape.data} replicas"
    axes = getattr(place, "shape", {}).items()
    return (
        " x ".join(f"{a}={n}" for a, n in axes if n > 1) or f"1 {home(place).device_type.upper()}"
    )


def _rate(layout: Layout, topology: Topology) -> float:
    """The devices' peak rate together. Those that have cores share their host's."""
    owners = {
        host_of(topology, each) if device_in(topology, each).cores else each: speed(topology, each)
        for each in layout.devices
    }
    return sum(owners.values())


def _mean_costs(search: Search, layout: Layout) -> Costs:
    """What the units cost the mean device, which has only its own place's share of each."""
    line, options = search.space.profile.line, layout.options
    found = []
    for stage, place in enumerate(layout.places):
        slots = line.units[np.equal(layout.stages, stage)]
        own = np.bincount(slots, minlength=len(line.layers)) / line.layers
        table = search.candidates.rates.table(place, options.microbatches, options.shard_optimizer)
        found.append(np.array(table.by_unit) * own * len(members(place)))
    return Costs(*np.sum(found, 0) / len(layout.devices))


def _accounts(search: Search, entry: _Entry) -> dict[str, float]:
    """About where the mean device's time goes, by the phrase for having more of it than another."""
    candidate, layout = entry.candidate, entry.candidate.layout
    costs, scale = _mean_costs(search, layout), layout.options.microbatches
    whole = search.candidates.rates.table(home(layout.places[0])).by_unit
    busy = scale * (costs.forward + costs.backward + costs.weights).sum()
    again = costs.redone(candidate.effort).sum()
    share = (whole.forward + whole.backward + whole.weights).sum() / len(layout.devices)
    waits = max(0, (costs.gathering - costs.forward).sum())
    waits += max(0, (costs.reducing - costs.backward - costs.weights).sum() - again)
    accounts = {
        "fewer devices share the work": share,
        "waits for collectives over model": scale * costs.exchanging.sum(),
        _KERNELS: busy - share - scale * costs.exchanging.sum(),
        "recomputes more to fit": scale * again,
        "waits to gather weights or sum gradients": costs.once.sum() + scale * waits,
    }
    rest = entry.seconds - sum(accounts.values())
    accounts[_KERNELS] += min(0, rest)
    return {**accounts, _IDLE: max(0, rest)}


def _cause(search: Search, entry: _Entry, best: _Entry) -> str:
    """The account that grew the most, with as much of it as the others do not make up for."""
    theirs, ours, step = _accounts(search, entry), _accounts(search, best), best.seconds
    cause = max(theirs, key=lambda name: theirs[name] - ours[name])
    more = min(theirs[cause] - ours[cause], entry.seconds - step)
    if cause == _IDLE and entry.candidate.effort > 2:
        cause = "waits for what it offloads"
    elif cause == _IDLE and len(entry.family) > 1:
        cause = "the pipeline idles more"
    return f"{cause} (+{duration(more)})" if more > _NOTABLE * step else "all but as fast"
