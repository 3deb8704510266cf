"""Judging a candidate: its very plan is made, held against the limits, and simulated."""

import dataclasses
import math
from collections.abc import Iterable
from typing import NamedTuple

from placement.auto.candidates import Candidate
from placement.auto.space import Space
from placement.auto.units import Realised
from placement.compiler.lower.unrolling import unrolled
from placement.compiler.plan import Run
from placement.cost.fitting.fit import fit_plan
from placement.cost.fitting.limits import Measure
from placement.cost.forecast import Forecast
from placement.devices import Context
from placement.errors import BATCH_NORM_PER_PART, BadValueError, PlacementError
from placement.options import Limits, Options, is_given

# From this share of a device's memory, an answer names the limit, so that XLA is held to it.
_NEARLY_FULL = 0.75
# What XLA may take beyond the estimate: this share of the limit, and so many copies of a weight.
_RESERVE, _WEIGHTS_IN_RESERVE = 0.02, 1.5
_POLICIES = (None, "mirror", "sqrt")


class Trial(NamedTuple):
    """A candidate, planned. One that cannot run has an infinite time.

    Attributes:
        options: Its own, with what makes it fit.
        peak: The bytes of its fullest device, and `fullness` their share of the limit.
        is_tight: Whether it has no room for an error in the estimate, and no way to make any.
        has_setup: Whether it is too large, but keeps results that it could make again at each step.
    """

    candidate: Candidate
    options: Options
    seconds: float = math.inf
    peak: int = 0
    fullness: float = math.inf
    is_tight: bool = True
    has_setup: bool = False
    refusal: PlacementError | None = None

    @property
    def rank(self) -> tuple[bool, float, int]:
        """The lower the better."""
        return self.is_tight, self.seconds, len(self.candidate.layout.devices)


class Outcome(NamedTuple):
    """A trial that fits, with its placed model and its plan."""

    trial: Trial
    realised: Realised
    forecast: Forecast


def options_for(space: Space, candidate: Candidate) -> Options:
    """Those to plan it with. They name a limit only if it binds, since fitting takes many plans."""
    options, limits = candidate.layout.options, _limits(space, candidate.layout.devices)
    if is_given(space.options, "microbatches"):  # The batch may have fewer rows than that.
        options = dataclasses.replace(options, microbatches=space.options.microbatches)
    if limits is None or candidate.is_fitted:
        return dataclasses.replace(options, memory_limit=limits)
    policy = _POLICIES[min(2, math.ceil(candidate.effort)) * space.profile.graph.has_backward]
    return dataclasses.replace(
        options, recompute=options.recompute or policy, memory_limit=None, offload=()
    )


def planned(
    space: Space, candidate: Candidate, options: Options, measure: Measure | None = None
) -> Outcome | Trial:
    """Its outcome, or only its trial if it cannot run."""
    try:
        realised = space.realise(candidate.layout, options)
        source = realised.program.source
        plan = fit_plan(source, measure)
        plan = measure(plan) if measure and not plan.is_compiled else plan
    except PlacementError as error:
        return Trial(candidate, options, refusal=error)
    if space.max_microbatches == 1 and any(f.kind == BATCH_NORM_PER_PART for f in plan.findings):
        return Trial(candidate, options, refusal=BadValueError("It would change BatchNorm."))
    forecast = Forecast(source, unrolled(plan), space.topology)
    peaks = ((each.total(), space.limits.get(d, math.inf)) for d, each in forecast.peaks.items())
    fullness, peak, limit = max(((n / most, n, most) for n, most in peaks), default=(0, 0, 0))
    if fullness > 1:
        has_setup = any(isinstance(each, Run) for each in plan.setup)
        return Trial(candidate, options, math.inf, peak, fullness, has_setup=has_setup)
    if space.options.memory_limit or fullness > _NEARLY_FULL:
        limits = _limits(space, plan.devices)
        options = dataclasses.replace(options, memory_limit=limits)
        forecast = forecast.under(options)
    is_safe = measure or options.offload or source.graph.has_backward or not fullness
    is_tight = not is_safe and peak + _reserve(space, candidate) > limit * (1 - _RESERVE)
    trial = Trial(candidate, options, forecast.step_seconds, peak, fullness, is_tight)
    return Outcome(trial, realised, forecast)


def _reserve(space: Space, candidate: Candidate) -> float:
    """Room to widen a quantised weight, which XLA cannot always do inside its product."""
    multiplied, model = space.profile.multiplied, min(s.model for s in candidate.layout.family)
    each = multiplied.nbytes(1, model) / multiplied.counts.clip(1)
    is_widened = multiplied.nbytes() > 1.5 * space.profile.weights.nbytes()
    return _WEIGHTS_IN_RESERVE * float((each * is_widened).max())


def _limits(space: Space, devices: Iterable[Context]) -> Limits | None:
    own = {device: space.limits.get(device) for device in devices}
    if len(sizes := set(own.values())) == 1 and not isinstance(space.options.memory_limit, tuple):
        return sizes.pop()
    return tuple(sorted((device, size) for device, size in own.items() if size)) or None
