"""Planning within a memory limit: what is kept, what is computed again, and what is fetched again.

A device's peak falls as its level of recomputation rises, and hardly depends on the levels of the
others. So all devices are bisected together, one plan a round, on estimates that need no compiling.
Where the plan is to run, it is then compiled, and the search is corrected by what XLA really takes.

Where values may wait in the host's memory, a level only sets how much there is to hold, and
`residency` offloads what then does not fit. The levels are compared by their simulated time.
"""

import contextlib
import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import NamedTuple, TypeAlias

from placement.compiler.driver import Draft, Source, build_plan, finish, make_draft
from placement.compiler.lower.unrolling import unrolled
from placement.compiler.offload.marks import insists, offloads
from placement.compiler.plan import Copy, Instruction, Loop, Plan, Run
from placement.compiler.remat.policies import TOP_LEVEL
from placement.cost.memory import peaks
from placement.cost.residency import within
from placement.cost.simulation import offload_wait_seconds, simulate
from placement.cost.topology import default_topology
from placement.devices import Context, home, members
from placement.errors import BadValueError, Finding, MemoryLimitError, listed
from placement.ir.graph import Offload, Role
from placement.ir.primitives import every_node
from placement.options import OFFLOAD_NAMES, Options, limits_of
from placement.util.text import size

Levels: TypeAlias = Mapping[Context, int]
Measure: TypeAlias = Callable[[Plan], Plan]

# How many times the search may start again from corrected estimates.
_CORRECTIONS = 3
# With offloading: the levels that are tried first, and the share of a step that is not worth trying
# another for.
_LEVELS, _NEGLIGIBLE = (0, 1, (TOP_LEVEL + 1) // 2, TOP_LEVEL), 0.02


def fit_plan(source: Source, measure: Measure | None = None, advises: bool = False) -> Plan:
    """As `build_plan`, but with what is to be offloaded, and within the `memory_limit`.

    Args:
        measure: Gives a plan XLA's own figures, to check the limit by.
        advises: Whether, if nothing fits, to find out for the error if more offloading would.
    """
    try:
        if offloads(source.graph, source.options):
            return _Offloading(source, measure).best()
        if source.options.memory_limit is None:
            return build_plan(source)
        return _Search(source, measure).best()
    except MemoryLimitError as error:
        if not advises:
            raise
        raise MemoryLimitError(f"{error} {_advice(source)}".strip()) from None


class _Search:
    def __init__(self, source: Source, measure: Measure | None) -> None:
        draft = make_draft(source)
        self.limits, remarks = _limits(draft)
        self.draft = draft._replace(findings=(*draft.findings, *remarks))
        self.source, self.measure = source, measure
        self.has_scans = any(node.op.name == "scan" for node in every_node(draft.graph))
        self.chooser = draft.chooser()
        self.top = TOP_LEVEL if draft.graph.has_backward else 0
        self.plans: dict[tuple[int, ...], Plan] = {}
        # Peaks by device and level: from shapes alone, and of the plans that were tried in earnest.
        self.estimates: dict[tuple[Context, int], int] = {}
        self.measured: dict[tuple[Context, int], int] = {}
        self.tried: dict[tuple[int, ...], Plan] = {}
        self.sparing: set[Context] = set()

    def best(self) -> Plan:
        self._spare()
        errors = dict.fromkeys(self.limits, 0)
        for _ in range(_CORRECTIONS):
            levels = self._lowest_levels(errors)
            self._try(levels)
            errors = {d: self.measured[d, n] - self.estimates[d, n] for d, n in levels.items()}
        for device in levels:
            fitting = [n for n in range(self.top + 1) if self._is_known_to_fit(device, n)]
            levels[device] = min(fitting, default=levels[device])

        stride = 1
        while over := self._try(levels):
            if stuck := [device for device in over if levels[device] == self.top]:
                plan = self.tried[tuple(levels.values())]
                raise _refusal(plan, {device: self.limits[device] for device in stuck}, self.top)
            levels.update({device: min(self.top, levels[device] + stride) for device in over})
            stride *= 2
        return self.tried[tuple(levels.values())]

    def _spare(self) -> None:
        """A device that is short first gives up keeping the results of its parameters alone."""
        levels = dict.fromkeys(self.limits, 0)
        while keeping := {e.device for e in self._plan(levels).setup if isinstance(e, Run)}:
            over = {d for d in levels if d in keeping and self.estimates[d, 0] > self.limits[d]}
            if not (over := over or {d for d in self._try(levels) if d in keeping}):
                return
            message = (
                f"To fit the memory_limit of {listed(sorted(over))}, work that depends only on "
                "frozen parameters, such as a cast or a change of layout, is done at every step."
            )
            findings = (*self.draft.findings, Finding("repeated_work", message))
            self.draft, self.sparing = self.draft._replace(findings=findings), self.sparing | over
            self.plans, self.estimates, self.measured, self.tried = {}, {}, {}, {}

    def _lowest_levels(self, errors: Mapping[Context, int]) -> dict[Context, int]:
        """For each device, the lowest level that seems to fit, or else the top one."""
        low, high = dict.fromkeys(self.limits, 0), dict.fromkeys(self.limits, self.top)
        levels = dict(low)
        while True:
            if not all(pair in self.estimates for pair in levels.items()):
                self._plan(levels)
            for device, level in levels.items():
                estimate = self.estimates[device, level] + errors[device]
                if self.measured.get((device, level), estimate) <= self.limits[device]:
                    high[device] = level
                else:
                    low[device] = min(level + 1, high[device])
            if low == high:
                return low
            levels = {device: (low[device] + high[device]) // 2 for device in levels}

    def _plan(self, levels: Levels) -> Plan:
        key = tuple(levels.values())
        if key not in self.plans:
            draft, chooser = self.draft, self.chooser
            if self.has_scans and any(key):  # Their residuals change before the batch is split.
                draft = make_draft(self.source, levels)._replace(findings=draft.findings)
                chooser = draft.chooser()
            self.plans[key] = finish(draft, chooser.blocks(levels), self.sparing)
            self.estimates.update(_peaks(self.plans[key], levels))
        return self.plans[key]

    def _try(self, levels: Levels) -> list[Context]:
        """The devices that are over their limits, by the best figures that can be had."""
        key = tuple(levels.values())
        if key not in self.tried:
            plan = self._plan(levels)
            self.tried[key] = self.measure(plan) if self.measure else plan
        self.measured.update(_peaks(self.tried[key], levels))
        return [device for device in levels if not self._is_known_to_fit(device, levels[device])]

    def _is_known_to_fit(self, device: Context, level: int) -> bool:
        peak = self.measured.get((device, level))
        return peak is not None and peak <= self.limits[device]


class _Setting(NamedTuple):
    """A level of recomputation for the devices that are short, and the micro-batches in a task."""

    level: int
    together: int = 1


class _Trial(NamedTuple):
    """A setting's plan. `excess` is the most by which a device is over its limit."""

    excess: int
    seconds: float
    setting: _Setting
    plan: Plan
    waits: float

    @property
    def rank(self) -> tuple[int, float]:
        return self.excess, self.seconds


class _Offloading:
    """The fastest plan that fits. Times are those of the default topology."""

    def __init__(self, source: Source, measure: Measure | None) -> None:
        self.source, self.measure = source, measure
        draft = make_draft(source, offloads=True)
        self.limits, remarks = ({}, []) if source.options.memory_limit is None else _limits(draft)
        self.draft = draft._replace(findings=(*draft.findings, *remarks))
        self.top = TOP_LEVEL if draft.graph.has_backward and self.limits else 0
        self.devices = {each for at in set(draft.graph.places.values()) for each in members(at)}
        self.topology = default_topology(self.devices)
        self.short: list[Context] = []
        self.resident = functools.cache(self._resident)
        self.drafted = functools.cache(self._drafted)
        # What compiling has shown: each segment's scratch, and what else each device was over by.
        self.scratch: dict[Hashable, int] = {}
        self.margins = Counter[Context]()

    def best(self) -> Plan:
        fullest = peaks(self.resident(_Setting(0)))
        self.short = [d for d, limit in self.limits.items() if fullest[d].total() > limit]
        trial = self._fastest()
        with contextlib.suppress(MemoryLimitError):
            if self._does_without(trial):
                return _Search(self.source, self.measure).best()
        for attempt in range(_CORRECTIONS + 1):
            plan = self.measure(trial.plan) if self.measure else trial.plan
            if not (over := self._over(plan)):
                return dataclasses.replace(plan, findings=(*plan.findings, *self._unused(plan)))
            if not self.measure or attempt == _CORRECTIONS:
                break
            known = dict(self.scratch)
            for run in unrolled(plan, most=1).step:
                if isinstance(run, Run) and run.scratch is not None:
                    self.scratch[_key(run)] = max(run.scratch, self.scratch.get(_key(run), 0))
            if known == self.scratch and trial.excess:
                break
            self.margins.update(over if known == self.scratch else {})
            self.short = sorted({*self.short, *over})
            trial = self._fastest()
        raise _refusal(plan, {device: self.limits[device] for device in over}, self.top)

    def could_fit(self) -> bool:
        """Whether the leanest plan fits, by the estimate."""
        self.short = list(self.limits)
        return not self._over(within(self.resident(_Setting(self.top)), self.limits))

    def _does_without(self, trial: _Trial) -> bool:
        """Whether the limit is best met by recomputing alone, in segments of the usual size."""
        if not self.limits or insists(self.source.graph):
            return False
        plan = self.resident(_Setting(0))
        given = peaks(dataclasses.replace(plan, step=(), outputs=()))
        if any(given[d].total() > limit for d, limit in self.limits.items() if d in given):
            return False
        plain = _Search(self.source, None).best()
        return trial.excess > 0 or simulate(plain, self.topology).step_seconds <= trial.seconds

    def _fastest(self) -> _Trial:
        trials: list[_Trial] = []
        for level in _LEVELS if self.top and self.short else (0,):
            trials.append(last := self._trial(_Setting(level)))
            is_worse = len(trials) > 2 and not trials[-2].excess and last.rank > trials[-2].rank
            if is_worse or (not last.excess and last.waits <= _NEGLIGIBLE * last.seconds):
                break
        best = min(trials, key=lambda trial: trial.rank)
        # If less recomputation did not fit, the best is somewhere in between.
        low = max((t.setting.level for t in trials if t.excess and t.rank > best.rank), default=-1)
        while not best.excess and low >= 0 and best.setting.level - low > 2:
            trial = self._trial(_Setting((low + best.setting.level) // 2))
            low, best = (low, trial) if trial.rank < best.rank else (trial.setting.level, best)
        return best if best.excess else self._with_shared_fetches(best)

    def _with_shared_fetches(self, best: _Trial) -> _Trial:
        """The more micro-batches share a fetch, the more they hold, and the less stages overlap."""
        plans = [best.plan, *best.plan.turns]
        fetched = (v for p in plans for e in p.step if _is_offload(e) for v in e.outputs)
        if not any(value.offload is Offload.WEIGHT for value in fetched):
            return best
        count, level, last = self.source.options.microbatches, best.setting.level, None
        while count > 1:
            trial = self._trial(_Setting(level, count))
            if trial.excess and level < self.top:
                trial = self._trial(_Setting(self.top, count))
            if last and not last.excess and trial.rank >= last.rank:
                break
            best, last = min(best, trial, key=lambda each: each.rank), trial
            count = math.ceil(count / 2)
        return best

    def _trial(self, setting: _Setting) -> _Trial:
        limits = {device: limit - self.margins[device] for device, limit in self.limits.items()}
        plan = within(self._as_known(self.resident(setting)), limits)
        if excess := max(self._over(plan).values(), default=0):
            return _Trial(excess, math.inf, setting, plan, math.inf)
        timeline = simulate(plan, self.topology)
        waits = offload_wait_seconds(plan, timeline)
        return _Trial(0, timeline.step_seconds, setting, plan, waits)

    def _resident(self, setting: _Setting) -> Plan:
        """The plan with nothing offloaded yet. It keeps nothing that is made from parameters."""
        levels = dict.fromkeys(self.short if setting.level else (), setting.level)
        draft = self.drafted(setting.level)
        draft = draft._replace(batching=draft.batching._replace(together=setting.together))
        return finish(draft, draft.chooser().blocks(levels), self.devices)

    def _drafted(self, level: int) -> Draft:
        if not level or not any(node.op.name == "scan" for node in every_node(self.draft.graph)):
            return self.draft
        draft = make_draft(self.source, dict.fromkeys(self.short, level), offloads=True)
        return draft._replace(findings=self.draft.findings)

    def _as_known(self, plan: Plan) -> Plan:
        def known(each: Instruction) -> Instruction:
            if isinstance(each, Loop):
                return each._replace(turn=self._as_known(each.turn))
            if isinstance(each, Run):
                return each._replace(scratch=self.scratch.get(_key(each)))
            return each

        return (
            dataclasses.replace(plan, step=tuple(map(known, plan.step))) if self.scratch else plan
        )

    def _over(self, plan: Plan) -> dict[Context, int]:
        fullest = peaks(plan) if self.limits else {}
        excess = {d: fullest[d].total() - limit for d, limit in self.limits.items()}
        return {device: nbytes for device, nbytes in excess.items() if nbytes > 0}

    def _unused(self, plan: Plan) -> Iterator[Finding]:
        graph, named = self.source.graph, self.source.options.offload
        roles = {port.role for port in graph.inputs}
        has = {
            "optimizer": Role.OPTIMIZER in roles,
            "parameters": not roles.isdisjoint((Role.PARAMETER, Role.FROZEN)),
            "activations": graph.has_backward,
        }
        if missing := [name for name in named if not has[name]]:
            yield Finding(
                "nothing_to_offload",
                f"offload names {listed(missing)}, but the step has none. Activations are what a "
                "backward pass reads, and the others go by the arguments' roles.",
            )


def _key(run: Run) -> Hashable:
    return run.segment.structure, home(run.device).device_type


def _is_offload(each: Instruction) -> bool:
    return isinstance(each, Copy) and each.offloads


def _advice(source: Source) -> str:
    """Whether a model that does not fit would with more offloaded."""
    given = source.options.offload
    roles = {port.role for port in source.graph.inputs}
    has = (Role.OPTIMIZER in roles, True, source.graph.has_backward)
    wanted = tuple([name for name, is_there in zip(OFFLOAD_NAMES, has, strict=True) if is_there])
    if set(wanted).issubset(given):
        return "All that can be is offloaded, and the rest is needed at once."
    options = dataclasses.replace(source.options, offload=wanted)
    other = source.under(options) if source.under else source.but(offload=wanted)
    if _Offloading(other, None).could_fit():
        return f"It would fit with Options(offload={wanted!r}), which uses the host's memory."
    return "Offloading to the host's memory would not be enough."


def _refusal(plan: Plan, limits: Mapping[Context, int], top: int) -> MemoryLimitError:
    lines, fullest = [], peaks(plan)
    for device, limit in limits.items():
        peak = fullest[device]
        parts = ", ".join(f"{kind} {size(n)}" for kind, n in peak.most_common() if n)
        lines.append(
            f"{device} is short by {size(peak.total() - limit)}: it needs "
            f"{size(peak.total())} ({peak.total():,} bytes) and its memory_limit is "
            f"{size(limit)}. It holds {parts}."
        )
    even = "That is with as much recomputation as helps. " if top else ""
    advice = "Raise the limit, move layers to another device, or use a smaller batch"
    advice += " or more microbatches."
    if plan.options.schedule != Options.schedule:
        advice += f" The schedule {Options.schedule!r} holds the fewest activations."
    return MemoryLimitError("\n".join([*lines, even + advice]))


def _peaks(plan: Plan, levels: Levels) -> dict[tuple[Context, int], int]:
    return {(d, levels[d]): peak.total() for d, peak in peaks(plan).items() if d in levels}


def _limits(draft: Draft) -> tuple[dict[Context, int], list[Finding]]:
    """The limit of each device that has one and is used."""
    given, places = draft.options.memory_limit, set(draft.graph.places.values())
    used = sorted({device for place in places for device in members(place)})
    limits = limits_of(draft.options, used)
    if not isinstance(given, tuple):
        return limits, []
    unused = [device for device, _ in given if device not in used]
    message = f"memory_limit names {listed(unused)}, but the model is on {listed(used)}."
    if not limits:
        raise BadValueError(f"{message} Name those devices, or give one limit for all.")
    return limits, [Finding("unused_limit", message)] if unused else []
