"""The gaps of a plan: the stretches for which a device holds a value and does not read it.

Offloading is register allocation, with a device's memory for the registers. A value may spend any
of its gaps in the host's memory. It is then stored once, and fetched before each next use.
"""

import bisect
import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from scipy.cluster.hierarchy import DisjointSet

from placement.compiler.offload.marks import is_cpu
from placement.compiler.plan import Copy, Exchange, Free, Instruction, Loop, Plan, Run, Wait
from placement.compiler.plan import reads as read_by
from placement.compiler.plan import writes as written_by
from placement.devices import Site
from placement.ir.graph import Offload, Phase, Role, Value


class Gap(NamedTuple):
    """The moments between two uses of a value, or before the first, or after the last.

    Attributes:
        is_read: Whether it ends in a use.
        home: For a port or a loop's constant, what stands for all that must live where it does.
            Only if that is in the host's memory can any of their gaps be spent there.
        is_tied: Whether it is spent wherever the home is.
        is_forced: Whether it must be spent in the host's memory.
    """

    value: Value
    site: Site
    after: int
    before: int
    is_read: bool
    home: Value | None
    is_tied: bool
    is_forced: bool


def is_moment(each: Instruction) -> bool:
    """Whether an instruction takes memory, and is there whatever is offloaded."""
    if isinstance(each, Copy):
        return not (each.remembered or each.offloads)
    return not isinstance(each, Free | Wait)


class Itinerary:
    """When each marked value of a plan is needed.

    Attributes:
        plan: Without its frees, and with each weight copied just before it is read.
        moments: Its work in order. A loop stands before its turn's, and again after it.
        barriers: The moments before which the host may leave the plan or come back to it: the
            start of a pass and the ends of a loop. No copy to or from its memory crosses one.
        runs: The moments at which each site runs something.
        made: The moment that makes each value, if one does.
        sources: For a CPU's weight that a GPU reads, the original and its site.
    """

    def __init__(self, plan: Plan) -> None:
        self.sources: dict[Value, tuple[Value, Site]] = {}
        self._has_gpus = not all(map(is_cpu, plan.sites))
        self.plan = plan = dataclasses.replace(plan, step=self._loosened(plan))
        self.moments: list[Instruction] = []
        self.runs: dict[Site, list[int]] = defaultdict(list)
        self.made: dict[Value, int] = {}
        self._sites = {port.value: port.site for port in plan.inputs} | dict(plan.kept)
        self._uses: dict[Value, list[int]] = defaultdict(list)
        # The first and last moments of the loops that read each value, and those that none may.
        self._loops: dict[Value, list[int]] = defaultdict(list)
        self._fixed: set[Value] = set()
        self._walk(plan.step)

        def start(*phases: Phase) -> int:
            found = (at for at, each in enumerate(self.moments) if each.phase in phases)
            return next(found, len(self.moments))

        self._update = start(Phase.UPDATE)
        self.backward = start(Phase.BACKWARD, Phase.RECOMPUTE, Phase.UPDATE)
        ends = (at for at, each in enumerate(self.moments) if isinstance(each, Loop))
        edges = (edge for at in ends for edge in (at, at + 1))
        self.barriers = sorted({0, self.backward, self._update, len(self.moments), *edges})
        self.gaps = list(self._gaps())

    def stretch(self, moment: int) -> range:
        """The moments that no barrier parts from this one."""
        index = bisect.bisect_right(self.barriers, moment)
        return range(self.barriers[index - 1], self.barriers[index])

    def _loosened(self, plan: Plan) -> tuple[Instruction, ...]:
        given = {port.value for port in plan.inputs if port.value.offload}
        step: list[Instruction] = []
        waiting: dict[Value, Copy] = {}
        for each in plan.instructions:
            if isinstance(each, Copy) and not given.isdisjoint(each.inputs):
                pairs = list(zip(each.inputs, each.outputs, strict=True))
                for sent, received in (pair for pair in pairs if pair[0] in given):
                    if is_cpu(each.source) and not is_cpu(each.device) and received in plan.used:
                        self.sources[received] = sent, each.source
                    if not each.remembered:
                        waiting[received] = each._replace(inputs=(sent,), outputs=(received,))
                if not each.remembered:
                    rest = [pair for pair in pairs if pair[0] not in given]
                    each = each._replace(inputs=_column(rest, 0), outputs=_column(rest, 1))
                    step += [each] * bool(rest)
                    continue
            if not isinstance(each, Free):
                for value in filter(waiting.__contains__, each.inputs):
                    copy = waiting.pop(value)._replace(phase=each.phase)
                    step += [copy] * (value not in self.sources)
                step.append(_with_outer_names(each) if isinstance(each, Loop) else each)
        for value in waiting:  # These are only returned.
            self.sources.pop(value, None)
        last = step[-1].phase if step else Phase.FORWARD
        return (*step[len(plan.setup) :], *(e._replace(phase=last) for e in waiting.values()))

    def _walk(self, step: Iterable[Instruction]) -> None:
        for each in filter(is_moment, step):
            first, reads = len(self.moments), list(read_by(each))
            self.moments.append(each)
            if isinstance(each, Run):
                self.runs[each.device].append(first)
            elif isinstance(each, Exchange):
                self._fixed.update(each.inputs, each.outputs)
            elif isinstance(each, Loop):
                turn = each.turn
                carries = turn.inputs[-len(turn.outputs) :]
                self._fixed.update(port.value for port in (*carries, *turn.outputs))
                self._walk(turn.step)
                for value, _ in reads[: -len(carries)]:
                    self._loops[value] += first, len(self.moments)
                reads = reads[-len(carries) :]
                self.moments.append(each)
            for value, site in dict.fromkeys(reads):
                self._uses[value].append(first)
                self._sites[value] = site
            for value, site in written_by(each):
                self.made[value], self._sites[value] = len(self.moments) - 1, site

    def _homes(self) -> tuple[dict[Value, Value], set[Value]]:
        """The home of each value that has one that may be the host, and those that must be."""
        plan = self.plan
        ports = (*plan.inputs, *plan.outputs)
        sets = DisjointSet([*(port.value for port in ports), *plan.kept, *self._loops])
        slots = {port.slot: port for port in plan.inputs if port.slot is not None}
        for port in plan.outputs:
            if port.alias and (port.mirror_of is not None or port.on_host is None):
                side = plan.inputs if port.alias.side == "input" else plan.outputs
                sets.merge(port.value, side[port.alias.position].value)
            if port.slot in slots and port.mirror_of is None:
                sets.merge(port.value, slots[port.slot].value)
        for each in plan.instructions:
            if isinstance(each, Copy) and each.remembered and each.outputs[0] not in self.sources:
                sets.merge(*each.inputs, *each.outputs)

        forced = {sets[port.value] for port in ports if port.on_host}
        barred = {sets[port.value] for port in ports if port.on_host is False}
        barred.update(sets[v] for v in sets if self._has_gpus and is_cpu(self._sites[v]))
        # A result goes with an input. A symbol's gradient stands for none, but has its name.
        names = {port.name for port in plan.inputs if port.value.offload}
        gradients = (p.value for p in plan.outputs if p.role is Role.GRADIENT and p.name in names)
        lasting = (*(port.value for port in plan.inputs), *plan.kept, *self._loops, *gradients)
        marked = {sets[value] for value in lasting if value.offload is Offload.WEIGHT}
        free = forced | (marked - barred)
        homes: dict[Value, Value] = {value: sets[value] for value in sets if sets[value] in free}
        self._fixed.update(value for value in sets if value not in homes)
        # A copy that is made at every step anyway may as well be made when it is needed.
        for value in self.sources.keys() - plan.kept.keys():
            homes[value] = value
            forced.add(value)
        return homes, forced

    def _gaps(self) -> Iterator[Gap]:
        homes, forced = self._homes()
        plan, end = self.plan, len(self.moments)
        lasting = {port.value for port in (*plan.inputs, *plan.outputs)}.union(plan.kept)
        for value, site in self._sites.items():
            home = homes.get(value)
            if home is None and (not value.offload or value in self._fixed):
                continue
            if home is None and self._has_gpus and is_cpu(site):
                continue
            uses, loops = sorted(self._uses[value]), self._loops.get(value, [])
            edges = [*loops, *[self._update] * (value in lasting or value in self.sources)]
            last = [end] if value in lasting else [at for at in loops[-1:] if [at] > uses[-1:]]
            moments = [self.made.get(value, -1), *uses, *last]
            for number, (after, before) in enumerate(itertools.pairwise(moments)):
                is_read = number < len(uses)
                is_tied = after < 0 or not is_read or any(after < at <= before for at in edges)
                if is_tied or self._is_idle(value, site, after, before):
                    is_forced = home in forced if is_tied else value.offload is Offload.SAVED
                    yield Gap(value, site, after, before, is_read, home, is_tied, is_forced)

    def _is_idle(self, value: Value, site: Site, after: int, before: int) -> bool:
        """Whether its site does more meanwhile than make other inputs of the value's next reader.

        An activation waits only for the backward pass.
        """
        first, second = (self.moments[at].phase is Phase.FORWARD for at in (after, before))
        if value.offload in (Offload.ACTIVATION, Offload.SAVED) and (second or not first):
            return False
        runs, needed = self.runs[site], set(self.moments[before].inputs)
        between = range(bisect.bisect_right(runs, after), bisect.bisect_left(runs, before))
        is_busy = any(not needed.issuperset(self.moments[runs[at]].outputs) for at in between)
        return is_busy or value.offload is Offload.SAVED


def _column(pairs: Sequence[tuple[Value, Value]], index: int) -> tuple[Value, ...]:
    return tuple([pair[index] for pair in pairs])


def _with_outer_names(loop: Loop, outer: Mapping[Value, Value] = {}) -> Loop:
    """The loop without frees, and with its constants the very values that it is given."""
    inputs, turn = tuple([outer.get(value, value) for value in loop.inputs]), loop.turn
    consts = len(inputs) - len(loop.outputs)
    names = {port.value: value for port, value in zip(turn.inputs[:consts], inputs, strict=False)}
    step = tuple(
        _with_outer_names(each, names)
        if isinstance(each, Loop)
        else each._replace(inputs=tuple([names.get(value, value) for value in each.inputs]))
        for each in turn.step
        if not isinstance(each, Free)
    )
    ports = tuple([port._replace(value=names.get(port.value, port.value)) for port in turn.inputs])
    return loop._replace(inputs=inputs, turn=dataclasses.replace(turn, inputs=ports, step=step))
