"""The layouts that a search set aside, and why each lost."""

import itertools
import math
from typing import NamedTuple

from placement.auto.candidates import Candidate
from placement.auto.rates import Shape
from placement.auto.search import Search
from placement.auto.space import Layout, speed
from placement.auto.trials import Trial
from placement.cost.topology import Topology, device_in, host_of
from placement.devices import Place, home
from placement.errors import MemoryLimitError
from placement.options import Options
from placement.util.text import duration

_MOST_FITTING, _MOST_TOO_LARGE = 6, 2
# A difference of less than this share of the best step is no reason.
_NOTABLE = 0.005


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
    if options.microbatches > 1:
        words.append(f"{options.microbatches} micro-batches")
        words += [options.schedule] * (len(places) > 1)
    words += ["sharded optimiser"] * options.shard_optimizer
    words += [f"recompute={options.recompute}"] * bool(options.recompute)
    return ", ".join(words)


def alternatives(search: Search) -> tuple[Alternative, ...]:
    """The choice, the best of each other family, and the likeliest that are too large."""
    assert search.best is not None
    best, topology = search.best.trial, search.space.topology
    work = search.best.forecast.mfu * best.seconds * _rate(best.candidate.layout, topology)
    ours = _accounts(search, best.candidate)

    def row(candidate: Candidate, trial: Trial | None) -> Alternative:
        layout = candidate.layout
        seconds = trial.seconds if trial else search.expected(candidate)
        peak = trial.peak if trial else round(candidate.peak)
        fullness = trial.fullness if trial else candidate.fullness
        words, is_planned = described(layout, trial and trial.options), trial is not None
        if trial and trial.refusal:
            is_short = isinstance(trial.refusal, MemoryLimitError)
            verdict = "does not fit" if is_short else str(trial.refusal).partition(". ")[0]
            return Alternative(words, None, None, None, True, verdict)
        if fullness > 1:
            verdict = f"does not fit: {fullness:.0%} of the memory"
            return Alternative(words, None, None, peak, is_planned, verdict)
        if trial is best:
            verdict = "the choice"
        elif trial and trial.is_tight and not best.is_tight:
            verdict = "too near the limit to be sure of fitting"
        elif seconds < best.seconds:
            verdict = "no time to plan it: raise the time limit"
        else:
            verdict = _cause(_accounts(search, candidate), ours, best.seconds)
        mfu = work / (seconds * _rate(layout, topology))
        return Alternative(words, seconds, mfu, peak or None, is_planned, verdict)

    def order(pair: tuple[Candidate, Trial | None]) -> tuple[bool, bool, float]:
        candidate, trial = pair
        fits = trial.seconds < math.inf if trial else candidate.fullness <= 1
        return not fits, trial is None, trial.seconds if trial else search.expected(candidate)

    rated = search.candidates
    rated.rate_the_plainest()
    tried = {trial.candidate.layout for trial in search.trials.values()}
    # The rough estimates that could be shown are finished first.
    likeliest = sorted(rated.others.items(), key=lambda pair: (len(pair[0]) > 1, pair[1].seconds))
    likeliest = [pair for pair in likeliest if pair[1].fullness > 1][:_MOST_TOO_LARGE] + sorted(
        (p for p in likeliest if p[1].fullness <= 1), key=lambda pair: pair[1].seconds
    )[: 2 * _MOST_FITTING]
    untried = (
        *search.unaffordable,
        *rated.ready,
        *(each.again(search.inflation(family)) for family, each in likeliest),
    )
    pairs: list[tuple[Candidate, Trial | None]] = [(best.candidate, best)]
    pairs += [(trial.candidate, trial) for trial in search.trials.values()]
    pairs += [
        (candidate, None)
        for candidate in untried
        if candidate.layout not in tried and len(set(candidate.layout.family)) == 1
    ]
    leaders = {pair[0].layout.family: pair for pair in sorted(pairs, key=order)[::-1]}
    ranked = sorted(leaders.values(), key=lambda pair: (pair[1] is not best, order(pair)[::2]))
    fitting = [pair for pair in ranked if not order(pair)[0]][:_MOST_FITTING]
    too_large = [pair for pair in ranked if order(pair)[0]]
    too_large.sort(key=lambda pair: (len(pair[0].layout.family), pair[0].seconds))
    return tuple(itertools.starmap(row, (*fitting, *too_large[:_MOST_TOO_LARGE])))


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


def _accounts(search: Search, candidate: Candidate) -> dict[str, float]:
    """About where the mean device's time goes, by the phrase for having more of it than another."""
    layout, rates = candidate.layout, search.candidates.rates
    places, count = list(dict.fromkeys(layout.places)), layout.options.microbatches
    costs = rates.table(places[0], count, layout.options.shard_optimizer).by_unit
    whole = rates.table(home(places[0])).by_unit
    scale = count / len(places)
    busy = scale * (costs.forward + costs.backward + costs.weights).sum()
    again = costs.redone(candidate.effort).sum()
    share = (whole.forward + whole.backward + whole.weights).sum() / len(layout.devices)
    accounts = {
        "fewer devices share the work": share,
        "waits for collectives over model": scale * costs.exchanging.sum(),
        "its kernels are smaller": busy - share - scale * costs.exchanging.sum(),
        "recomputes more to fit": scale * again,
        "waits to gather weights or sum gradients": costs.once.sum() / len(places)
        + max(0, scale * (costs.gathering + costs.reducing).sum() - busy - scale * again),
    }
    idle = "the pipeline idles more" if len(places) > 1 else "waits for the host"
    return {**accounts, idle: candidate.seconds - sum(accounts.values())}


def _cause(theirs: dict[str, float], ours: dict[str, float], step: float) -> str:
    cause = max(theirs, key=lambda name: theirs[name] - ours.get(name, 0))
    more = theirs[cause] - ours.get(cause, 0)
    return f"{cause} (+{duration(more)})" if more > _NOTABLE * step else "all but as fast"
