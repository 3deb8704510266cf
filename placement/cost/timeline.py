"""A timeline: when each instruction of a step is dispatched, and when it runs."""

import bisect
import dataclasses
import enum
import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from placement.devices import Context, Site, members


class Activity(enum.StrEnum):
    """What time is spent on: by a host, a device or a link."""

    DISPATCH = "dispatch"
    COMPUTE = "compute"
    COPY = "copy"


class Span(NamedTuple):
    """A stretch of time, in seconds from the start of the step.

    Attributes:
        position: The index of its instruction in `plan.step`, or -1 for entering the step.
        lane: Where it happens: `host`, `gpu(0)` or `gpu(0) -> gpu(1)`. A lane's spans are apart.
    """

    position: int
    activity: Activity
    lane: str
    start: float
    end: float

    @property
    def seconds(self) -> float:
        return self.end - self.start


@dataclasses.dataclass(frozen=True)
class Timeline:
    """One step, from an idle machine to the last result.

    Attributes:
        spans: In the order of the plan. Every instruction has a dispatch, and then a run has a
            span on its device and a copy one on its link.
        critical_path: The spans, end to end, each of which held up the next.
    """

    sites: Sequence[Site]
    spans: Sequence[Span]
    critical_path: Sequence[Span]

    @property
    def step_seconds(self) -> float:
        return self.critical_path[-1].end

    @functools.cached_property
    def lane_seconds(self) -> Mapping[str, float]:
        """The time for which each lane that is used is busy."""
        busy: dict[str, float] = defaultdict(float)
        for span in self.spans:
            busy[span.lane] += span.seconds
        return dict(busy)

    @functools.cached_property
    def busy(self) -> Mapping[Context, float]:
        """The share of the step for which each device computes. For the rest it is idle."""
        whole = self.step_seconds or 1.0
        shares: dict[Context, float] = defaultdict(float)
        for site in self.sites:
            share = self.lane_seconds.get(str(site), 0.0) / whole
            for device in members(site):
                shares[device] += share
        return dict(sorted(shares.items()))

    def exposed_seconds(self, spans: Iterable[tuple[Span, Site]]) -> float:
        """The time of these spans for which the site that goes with each computes nothing."""
        running: dict[str, list[Span]] = defaultdict(list)
        for span in self.spans:
            if span.activity is Activity.COMPUTE:
                running[span.lane].append(span)
        seconds = 0.0
        for span, site in spans:
            own = running[str(site)]
            first = bisect.bisect_right(own, span.start, key=lambda run: run.end)
            beside = own[first : bisect.bisect_left(own, span.end, key=lambda run: run.start)]
            hidden = sum(min(run.end, span.end) - max(run.start, span.start) for run in beside)
            seconds += max(0.0, span.seconds - hidden)
        return seconds

    @functools.cached_property
    def critical_seconds(self) -> Mapping[Activity, float]:
        """The step's time, divided by what the critical path is doing."""
        seconds = dict.fromkeys(Activity, 0.0)
        for span in self.critical_path:
            seconds[span.activity] += span.seconds
        return seconds
