"""Pass: the copies to and from the host's memory, and the waits that keep them within bounds.

A copy takes its destination when it is dispatched, and memory is only free once the work that read
it has run. So before a fetch the host waits for the device, and a stored value is let go of only
when the host has seen it arrive. The plan's order is then what a device really holds.
"""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from placement.compiler.check import check
from placement.compiler.lower.lifetimes import end_lifetimes
from placement.compiler.offload.gaps import Gap, Itinerary, is_moment
from placement.compiler.plan import Copy, Exchange, Instruction, Loop, Plan, Run, Wait
from placement.devices import Site
from placement.ir.graph import Phase, Port, Value


class Absences(NamedTuple):
    """What is in the host's memory, and when.

    Attributes:
        gaps: The gaps that are spent there, each with the moment before which its fetch starts.
        stores: For each of their values that the step makes, the moment by whose end it is stored.
    """

    gaps: Mapping[Gap, int]
    stores: Mapping[Value, int]


def with_moves(itinerary: Itinerary, absences: Absences) -> Plan:
    """The checked plan, with these absences."""
    plan = _Mover(itinerary, absences).plan()
    check(plan)
    return plan


class _Mover:
    def __init__(self, itinerary: Itinerary, absences: Absences) -> None:
        self._itinerary, self._moments = itinerary, itertools.count()
        self._barriers, self._stores = set(itinerary.barriers), absences.stores
        away = {gap.value: gap.site for gap in absences.gaps}
        given, made = itinerary.plan.inputs, itinerary.plan.outputs
        names = {
            port.value: given[port.replaces].name for port in made if port.replaces is not None
        }
        # Each value's array in the host's memory, and the site whose that is.
        self._stored = {v: (v.in_host_memory(names.get(v)), site) for v, site in away.items()}
        self._housed = {gap.value for gap in absences.gaps if gap.is_tied}
        for value, (source, site) in itinerary.sources.items():
            if value in away:
                self._stored[value] = self._at_rest(source), site
        self._fetches: dict[int, list[Gap]] = defaultdict(list)
        for gap in sorted(absences.gaps, key=lambda gap: gap.before):
            self._fetches[absences.gaps[gap]] += [gap] * gap.is_read
        self._arrivals: dict[int, list[Value]] = defaultdict(list)
        for value, moment in absences.stores.items():
            self._arrivals[moment].append(value)
        self._fetching = {gap.site for gap in absences.gaps if gap.is_read}
        # What stands for a value now, what will from a later moment, and each site's unseen run.
        self._names: dict[Value, Value] = {}
        self._coming: dict[int, dict[Value, Value]] = defaultdict(dict)
        self._running: dict[Site, Run] = {}

    def plan(self) -> Plan:
        old = self._itinerary.plan
        setup = tuple(each for one in old.setup for each in self._remembered(one))
        outputs = tuple(map(self._port, old.outputs))
        plan = dataclasses.replace(old, setup=setup, outputs=outputs)  # type: ignore[arg-type]
        return self._with_step(plan)

    def _with_step(self, plan: Plan) -> Plan:
        inputs = tuple(map(self._port, plan.inputs))
        step = end_lifetimes(inputs, list(self._rewritten(plan.step)), plan.outputs)
        return dataclasses.replace(plan, inputs=inputs, step=tuple(step))

    def _at_rest(self, value: Value) -> Value:
        return self._stored[value][0] if value in self._housed else value

    def _port(self, port: Port) -> Port:
        if port.value not in self._housed:
            return port
        value, site = self._stored[port.value]
        return port._replace(value=value, place=port.place if site == port.site else site)

    def _remembered(self, each: Instruction) -> Iterator[Instruction]:
        """What outlasts a step is copied from where it lives to where its copy does."""
        if not isinstance(each, Copy):
            yield each
        elif each.outputs[0] not in self._housed or each.outputs[0] not in self._itinerary.sources:
            inputs, outputs = (tuple(map(self._at_rest, v)) for v in (each.inputs, each.outputs))
            yield each._replace(inputs=inputs, outputs=outputs)

    def _rewritten(self, step: Sequence[Instruction]) -> Iterator[Instruction]:
        for each in step:
            if not is_moment(each):
                yield from self._remembered(each)
                continue
            moment = next(self._moments)
            yield from self._fetched(moment)
            self._names.update(self._coming.pop(moment, ()))
            inputs = [self._names.get(value, value) for value in each.inputs]
            if isinstance(each, Loop):
                consts = len(inputs) - len(each.outputs)
                inputs[:consts] = map(self._at_rest, each.inputs[:consts])
                each = each._replace(turn=self._with_step(each.turn))
                moment = next(self._moments)
            elif isinstance(each, Run) and each.outputs and each.device in self._fetching:
                self._running[each.device] = each
            elif isinstance(each, Exchange):  # It uses up its inputs, so none can be awaited later.
                sent, running = set(inputs), self._running.items()
                senders = [site for site, run in running if not sent.isdisjoint(run.outputs)]
                yield from self._waits(senders, each.phase)
            yield each._replace(inputs=tuple(inputs))
            yield from self._stored_after(each, moment)
            if moment + 1 in self._barriers:
                yield from self._waits(list(self._running), each.phase)

    def _fetched(self, moment: int) -> Iterator[Instruction]:
        moments = self._itinerary.moments

        def route(gap: Gap) -> tuple[Site, Site, int]:
            return self._stored[gap.value][1], gap.site, gap.before

        routes: dict[tuple[Site, Site, int], list[Value]] = defaultdict(list)
        for gap in self._fetches.get(moment, ()):
            routes[route(gap)].append(gap.value)
        for (source, site, before), values in routes.items():
            yield from self._waits([site], moments[moment].phase)
            sent = tuple([self._stored[value][0] for value in values])
            received = tuple([value.twin() for value in values])
            self._coming[before].update(zip(values, received, strict=True))
            phase = _phase(moments[before])
            yield Copy(source, site, sent, received, phase, offloads=True)

    def _stored_after(self, each: Instruction, moment: int) -> Iterator[Instruction]:
        made = [value for value in each.outputs if value in self._stores]
        for site, values in self._by_site(made):
            stored = tuple([self._stored[value][0] for value in values])
            yield Copy(site, site, values, stored, _phase(each), offloads=True)
        for site, values in self._by_site(self._arrivals.get(moment, ())):
            stored = tuple([self._stored[value][0] for value in values])
            if (run := self._running.get(site)) and not set(values).isdisjoint(run.outputs):
                del self._running[site]
            yield Wait(site, None, each.phase, (*stored, *values))

    def _by_site(self, values: Iterable[Value]) -> Iterator[tuple[Site, tuple[Value, ...]]]:
        for site, own in itertools.groupby(values, lambda value: self._stored[value][1]):
            yield site, tuple(own)

    def _waits(self, sites: Iterable[Site], phase: Phase) -> Iterator[Wait]:
        for site in sites:
            if run := self._running.pop(site, None):
                yield Wait(site, None, phase, (min(run.outputs, key=lambda v: v.type.nbytes),))


def _phase(each: Instruction) -> Phase:
    return Phase.BACKWARD if each.phase is Phase.RECOMPUTE else each.phase
