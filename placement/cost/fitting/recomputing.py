"""Fitting a limit by recomputing as little as can be.

A device's peak falls as its level of recomputation rises, and hardly depends on the levels of the
others. So all devices are bisected together, one plan a round, on estimates that need no compiling.
Where the plan is to run, it is then compiled, and the search is corrected by what XLA really takes.
"""

from collections.abc import Mapping
from typing import TypeAlias

from placement.compiler.driver import Source, finish, make_draft
from placement.compiler.plan import Plan, Run
from placement.compiler.remat.policies import TOP_LEVEL
from placement.cost.fitting.limits import CORRECTIONS, Measure, peak_bytes, refusal, used_limits
from placement.devices import Context
from placement.errors import Finding, listed
from placement.ir.primitives import every_node

Levels: TypeAlias = Mapping[Context, int]


class Recomputing:
    """The plan with the lowest levels that fit."""

    def __init__(self, source: Source, measure: Measure | None) -> None:
        draft = make_draft(source)
        self.limits, remarks = used_limits(draft)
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
        for _ in range(CORRECTIONS):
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
                raise refusal(self.source, plan, {each: self.limits[each] for each in stuck})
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


def _peaks(plan: Plan, levels: Levels) -> dict[tuple[Context, int], int]:
    fullest = peak_bytes(plan)
    return {(device, level): fullest[device] for device, level in levels.items()}
