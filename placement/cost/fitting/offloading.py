"""Fitting a limit where values may wait in the host's memory.

A level of recomputation only sets how much there is to hold, and `residency` offloads what then
does not fit. The levels are compared by their simulated time.
"""

import contextlib
import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from placement.compiler.driver import Draft, Source, finish, make_draft
from placement.compiler.lower.unrolling import unrolled
from placement.compiler.offload.marks import WEIGHTS, insists
from placement.compiler.plan import Copy, Instruction, Loop, Plan, Run
from placement.compiler.remat.policies import TOP_LEVEL
from placement.cost.fitting.limits import CORRECTIONS, Measure, peak_bytes, refusal, used_limits
from placement.cost.fitting.recomputing import Recomputing
from placement.cost.fitting.residency import within
from placement.cost.simulation import offload_wait_seconds, simulate
from placement.cost.topology import default_topology
from placement.devices import Context, home, members
from placement.errors import Finding, MemoryLimitError, listed
from placement.ir.graph import Graph, Offload, Role
from placement.ir.primitives import every_node
from placement.options import OFFLOAD_NAMES

# The levels that are tried first, and the share of a step that is not worth trying another for.
_LEVELS, _NEGLIGIBLE = (0, 1, (TOP_LEVEL + 1) // 2, TOP_LEVEL), 0.02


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


class Offloading:
    """The fastest plan that fits. Times are those of the default topology."""

    def __init__(self, source: Source, measure: Measure | None) -> None:
        self.source, self.measure = source, measure
        draft = make_draft(source, offloads=True)
        self.limits, remarks = (
            ({}, []) if source.options.memory_limit is None else used_limits(draft)
        )
        self.draft = draft._replace(findings=(*draft.findings, *remarks))
        self.top = TOP_LEVEL if draft.graph.has_backward and self.limits else 0
        self.devices = {each for at in set(draft.graph.places.values()) for each in members(at)}
        self.topology = default_topology(self.devices)
        self.short: list[Context] = []
        self.resident = functools.cache(self._resident)
        self.drafted = functools.cache(self._drafted)
        # Each segment's scratch, as compiling has shown it.
        self.scratch: dict[Hashable, int] = {}
        # The room to leave on each device. What a compiled plan is still over by is added.
        self.margins = Counter(source.bystanders)

    def best(self) -> Plan:
        plan = self._fitted()
        return dataclasses.replace(plan, findings=(*plan.findings, *self._unused()))

    def _fitted(self) -> Plan:
        self.short = list(self._over(self.resident(_Setting(0))))
        trial = self._fastest()
        with contextlib.suppress(MemoryLimitError):
            if self._does_without(trial):
                return Recomputing(self.source, self.measure).best()
        for attempt in range(CORRECTIONS + 1):
            plan = self.measure(trial.plan) if self.measure else trial.plan
            if not (over := self._over(plan)):
                return plan
            if not self.measure or attempt == CORRECTIONS:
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
        raise refusal(self.source, plan, {device: self.limits[device] for device in over})

    def could_fit(self) -> bool:
        """Whether the leanest plan fits, by the estimate."""
        self.short = list(self.limits)
        return not self._over(within(self.resident(_Setting(self.top)), self.limits))

    def _does_without(self, trial: _Trial) -> bool:
        """Whether the limit is best met by recomputing alone, in segments of the usual size."""
        if not self.limits or insists(self.source.graph):
            return False
        plan = self.resident(_Setting(0))
        if self._over(dataclasses.replace(plan, step=(), outputs=())):
            return False
        plain = Recomputing(self.source, None).best()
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
        plan = self._as_known(self.resident(setting))
        # The room is filled to the byte, and each run of a task leaves one for the host to wait on.
        signals = Counter(each.device for each in plan.step if isinstance(each, Run) and each.task)
        spare = max(signals.values(), default=0)
        plan = within(plan, {d: most - self.margins[d] - spare for d, most in self.limits.items()})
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
        fullest = peak_bytes(plan) if self.limits else Counter()
        excess = {device: fullest[device] - limit for device, limit in self.limits.items()}
        return {device: nbytes for device, nbytes in excess.items() if nbytes > 0}

    def _unused(self) -> Iterator[Finding]:
        kinds = offloadable(self.source.graph)
        if missing := [name for name in self.source.options.offload if name not in kinds]:
            yield Finding(
                "nothing_to_offload",
                f"offload names {listed(missing)}, but the step has none. Activations are what a "
                "backward pass reads, and the others go by the arguments' roles.",
            )


def offloadable(graph: Graph) -> tuple[str, ...]:
    """The kinds of `Options.offload` that a step has."""
    roles = {port.role for port in graph.inputs}
    has = {
        "optimizer": Role.OPTIMIZER in roles,
        "parameters": not roles.isdisjoint(WEIGHTS),
        "activations": graph.has_backward,
    }
    return tuple([name for name in OFFLOAD_NAMES if has[name]])


def _key(run: Run) -> Hashable:
    return run.segment.structure, home(run.device).device_type


def _is_offload(each: Instruction) -> bool:
    return isinstance(each, Copy) and each.offloads
