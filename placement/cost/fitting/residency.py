"""Choosing which gaps are spent in the host's memory, and how early each fetch starts.

It begins with everything away and each copy waited for, which takes the least memory. The room that
is left is then spent, in this order: on overlapping each copy with the work beside it, on keeping
what saves the most traffic, and on fetching earlier still.
"""

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from placement.compiler.lower.unrolling import unrolled
from placement.compiler.offload.gaps import Gap, Itinerary, is_moment
from placement.compiler.offload.moves import Absences, with_moves
from placement.compiler.plan import Loop, Plan, Run
from placement.cost.fitting.limits import peak_bytes
from placement.cost.memory import changes
from placement.devices import Context, Site
from placement.ir.graph import Lifetime, Value
from placement.ir.sharding import bytes_on

# Starting a copy costs about as much as sending this many bytes.
_LATENCY_BYTES = 1 << 18
# A loop's fetches count as if it had this many turns.
_TURNS = 16
_ATTEMPTS = 4


def within(plan: Plan, limits: Mapping[Context, int]) -> Plan:
    """The plan with as little offloaded as the limits allow; with none, as much as can be.

    If a limit cannot be met, that device holds the least that it can.
    """
    itinerary = Itinerary(plan)
    used = {device: most for device, most in limits.items() if device in itinerary.plan.peers}
    choice = _Choice(itinerary)
    if not limits:
        choice.overlap()
        return with_moves(itinerary, choice.absences)
    leanest = with_moves(itinerary, choice.absences)
    least, allowed = peak_bytes(leanest), used
    for _ in range(_ATTEMPTS):
        choice = _Choice(itinerary)
        choice.take_room(leanest, allowed)
        choice.overlap()
        choice.keep()
        choice.hasten()
        fullest = peak_bytes(plan := with_moves(itinerary, choice.absences))
        # The choice does not see the waits, each of which holds a result a little longer.
        excess = {d: fullest[d] - max(most, least[d]) for d, most in used.items()}
        if max(excess.values(), default=0) <= 0:
            return plan
        allowed = {device: most - max(0, excess[device]) for device, most in allowed.items()}
    return leanest


class _Choice:
    """It only ever adds to what devices hold, and only where there is room."""

    def __init__(self, itinerary: Itinerary) -> None:
        self._itinerary, self._leaders = itinerary, itinerary.plan.leaders
        self._away = {gap: gap.before for gap in itinerary.gaps}
        self._gaps: dict[Value, list[Gap]] = defaultdict(list)
        for gap in itinerary.gaps:
            self._gaps[gap.value].append(gap)
        self._stores = {v: itinerary.made[v] for v in self._gaps if v in itinerary.made}
        # Each limited device's free bytes at each moment, and where a value's buffer is reused.
        self._room: dict[Context, np.ndarray] = {}
        self._reused: set[tuple[Value, int]] = set()
        self._ports = {p.value: p for p in (*itinerary.plan.inputs, *itinerary.plan.outputs)}

    @property
    def absences(self) -> Absences:
        """The choice so far."""
        away = {gap.value for gap in self._away}
        return Absences(self._away, {v: at for v, at in self._stores.items() if v in away})

    def take_room(self, leanest: Plan, limits: Mapping[Context, int]) -> None:
        """Note what is left of each limit, in the plan of the first choice."""
        plan, moments = unrolled(leanest, most=1), self._itinerary.moments
        own = [at for at, each in enumerate(moments) if not isinstance(each, Loop)]
        # A fetch counts with the work after it.
        counts = list(itertools.accumulate(map(is_moment, plan.step), initial=0))
        for device, limit in limits.items():
            room = self._room.setdefault(plan.peers[device], np.full(len(moments) + 1, limit))
            np.minimum(room, limit, out=room)
        held: dict[Context, int] = defaultdict(int)
        # For each device, the moments at which it changes, with the most and the last that it has.
        marks: dict[Context, dict[int, tuple[int, int]]] = defaultdict(dict)
        for position, device, _, nbytes in changes(plan):
            moment = 0 if position < 0 else counts[position] + 1
            most = marks[device].get(moment, (0, 0))[0]
            held[device] += nbytes
            marks[device][moment] = max(most, held[device] * (nbytes >= 0)), held[device]
        for device, room in self._room.items():
            used = np.zeros(len(own) + 2, int)  # The first is for what is there before the step.
            for at, stop in itertools.pairwise([*marks[device], len(used)]):
                used[at], used[at + 1 : stop] = max(marks[device][at]), marks[device][at][1]
            room[[*own, len(moments)]] -= used[1:]
        for at, run in zip(own, filter(is_moment, plan.step), strict=True):
            if isinstance(run, Run):
                self._reused.update((moments[at].inputs[each], at) for each in run.donated)

    def overlap(self) -> None:
        """Double buffering: give each copy the time of the work on as many bytes as it has."""
        fetches = [(gap.site, gap.before, gap.value) for gap in self._away if gap.is_read]
        starts = _neighbours(fetches, -1)
        for gap in sorted(filter(lambda gap: gap.is_read, self._away), key=lambda gap: gap.before):
            self._advance(gap, starts[gap.site, gap.before])
        stores = [(self._gaps[value][0].site, at, value) for value, at in self._stores.items()]
        ends = _neighbours(stores, 1)
        for site, made, value in stores:
            gap, runs = self._gaps[value][0], self._itinerary.runs[site]
            stop = min(self._itinerary.stretch(made).stop, self._away[gap], ends[site, made] + 1)
            start = self._span(gap)[0]
            stop = self._full(gap, start, stop).min(initial=stop)
            last = bisect.bisect_left(runs, stop) - 1
            if last >= 0 and runs[last] > made:
                self._stores[value] = runs[last]
                self._hold(gap, start, runs[last] + 1)

    def keep(self) -> None:
        """Keep what fits, the best first. Alike weights are picked from all along the step."""
        homes: dict[Value, list[Gap]] = defaultdict(list)
        for gap in self._away:
            if gap.home is not None:
                homes[gap.home].append(gap)
        options = [[gap] for gap in self._away if not gap.is_tied]
        options += homes.values()
        # Forced gaps count here, so that arrays that lie as one plan chose get that plan again.
        firsts = sorted({gaps[0].before for gaps in options})
        options = [gaps for gaps in options if not any(gap.is_forced for gap in gaps)]
        scattered = {at: f"{rank:032b}"[::-1] for rank, at in enumerate(firsts)}
        inside = list(itertools.accumulate(self._depth_changes()))

        def worth(gaps: Sequence[Gap]) -> tuple[int, str]:
            size, length = max(1, gaps[0].value.type.nbytes), len(inside)
            trips = sum(_TURNS ** inside[gap.before] for gap in gaps if gap.is_read)
            trips += len({gap.value for gap in gaps if gap.value in self._stores})
            if len(gaps) == 1 and not gaps[0].is_tied:
                length = gaps[0].before - gaps[0].after
            saved = (trips + 0.5) * (1 + _LATENCY_BYTES / size) / length
            return -round(2 * math.log2(saved)), scattered[gaps[0].before]

        for gaps in sorted(options, key=worth):
            self._keep([gap for gap in gaps if gap in self._away])

    def hasten(self) -> None:
        """Start each fetch as early as there is room for, and no earlier than one needed before."""
        latest: dict[Site, int] = defaultdict(int)
        for gap in sorted(filter(lambda gap: gap.is_read, self._away), key=lambda gap: gap.before):
            self._advance(gap, latest[gap.site])
            latest[gap.site] = max(latest[gap.site], self._away[gap])

    def _depth_changes(self) -> Iterable[int]:
        opened: set[int] = set()
        for each in (*self._itinerary.moments, None):
            if isinstance(each, Loop):
                opened ^= {id(each)}
            yield (1 if id(each) in opened else -1) * isinstance(each, Loop)

    def _advance(self, gap: Gap, wanted: int) -> None:
        """Start a fetch before an earlier run of its site, as near to `wanted` as can be."""
        now, stretch = self._away[gap], self._itinerary.stretch(gap.before)
        start = max(wanted, stretch.start, gap.after + 1, self._stores.get(gap.value, -1) + 1)
        start = max(start, self._full(gap, start, now).max(initial=-1) + 1)
        runs = self._itinerary.runs[gap.site]
        if start > stretch.start:
            start = [*runs[bisect.bisect_left(runs, start) :][:1], now][0]
        if start < now:
            self._away[gap] = start
            self._hold(gap, start, now)

    def _span(self, gap: Gap) -> tuple[int, int]:
        """The moments at which keeping a gap takes memory that is not taken now."""
        port, is_reused = self._ports.get(gap.value), (gap.value, gap.after) in self._reused
        if is_reused and not gap.is_read and port and port.donated:
            return 0, 0
        start = max(gap.after + (not is_reused), 0)
        if self._stores.get(gap.value, -1) > self._itinerary.made.get(gap.value, -1):
            start = max(start, self._stores[gap.value] + 1)
        return start, self._away[gap] + (not gap.is_read)

    def _keep(self, gaps: Sequence[Gap]) -> None:
        spans = [(gap, *self._span(gap)) for gap in gaps]
        for gap in gaps:  # The last step's result stays until this one's backward pass.
            port = self._ports.get(gap.value)
            if port and port.lifetime is Lifetime.KEPT and not gap.is_read:
                spans += [(gap, 0, self._itinerary.backward)] * (gap.value in self._stores)
        for number, (gap, start, stop) in enumerate(spans):
            if self._full(gap, start, stop).size:
                for held, first, last in spans[:number]:
                    self._hold(held, first, last, -1)
                return
            self._hold(gap, start, stop)
        for gap in gaps:
            del self._away[gap]

    def _rooms(self, gap: Gap) -> list[np.ndarray]:
        return [self._room[each] for each in self._leaders[gap.site] if each in self._room]

    def _full(self, gap: Gap, start: int, stop: int) -> np.ndarray:
        """The moments among these at which there is no room for the gap's value."""
        size = bytes_on(gap.value, gap.site)
        found = [np.flatnonzero(room[start:stop] < size) for room in self._rooms(gap)]
        return np.concatenate([np.zeros(0, int), *(start + each for each in found)])

    def _hold(self, gap: Gap, start: int, stop: int, sign: int = 1) -> None:
        for room in self._rooms(gap):
            room[start:stop] -= sign * bytes_on(gap.value, gap.site)


def _neighbours(copies: Iterable[tuple[Site, int, Value]], way: int) -> dict[tuple[Site, int], int]:
    """For a site's copies at each moment, the moment that `way` by which it has as many again."""
    sizes: dict[Site, dict[int, int]] = defaultdict(lambda: defaultdict(int))
    for site, moment, value in copies:
        sizes[site][moment] += value.type.nbytes
    found = {}
    for site, own in sizes.items():
        moments = sorted(own, reverse=way < 0)
        ends = list(itertools.accumulate(own[at] for at in moments))
        for index, at in enumerate(moments):
            other = bisect.bisect_left(ends, ends[index] + own[at], index + 1)
            found[site, at] = moments[other] if other < len(moments) else way << 30
    return found
