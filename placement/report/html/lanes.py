"""The timeline as rows of bars, with what is too short to see joined to its neighbours."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from placement.compiler.plan import Exchange, Plan, Run
from placement.cost.timeline import Activity, Span, Timeline
from placement.devices import Context, home, members
from placement.report.html.canvas import SPAN, Clock
from placement.report.times import lane_name
from placement.report.trace import caption
from placement.schedules import Task
from placement.util.text import duration

_MOST_BARS = 3000
_LEAST_WIDTH = 3.0


class Bar(NamedTuple):
    """One span or several. `kind` is a phase or an activity, and `filled` the share at work."""

    x: float
    width: float
    kind: str
    filled: float
    label: str
    tip: str


class Lane(NamedTuple):
    """A host or a device, with the copies that it receives, and where it holds up the step."""

    name: str
    device: Context | None
    busy: float
    bars: Sequence[Bar]
    copies: Sequence[Bar]
    critical: Sequence[Bar]


def lanes(
    plan: Plan, timeline: Timeline, devices: Sequence[Context], row_of: Mapping[Context, Context]
) -> list[Lane]:
    """A lane for each host, then one for each of `devices`, which stand for their rows."""
    clock = Clock(timeline.step_seconds)
    hosts = list(dict.fromkeys(span.lane for span in timeline.spans if span.position < 0))
    rows = {**dict.fromkeys(hosts[: len(devices) or 1]), **{str(each): each for each in devices}}
    # Two bars in a row always cover more than a grain, which bounds their number.
    grain = max(_LEAST_WIDTH, 4 * len(rows) * SPAN / _MOST_BARS) / SPAN * clock.seconds

    shown = {site: [str(d) for d in members(site) if str(d) in rows] for site in plan.sites}

    def rows_of(span: Span) -> Sequence[str]:
        if span.activity is Activity.DISPATCH:
            return [span.lane]
        if isinstance(each := plan.step[span.position], Exchange):
            return [row for device in each.replicas.members for row in shown[device]]
        return shown[each.device]

    work, copies, critical = (defaultdict[str, list[Span]](list) for _ in range(3))
    for span in sorted(timeline.spans, key=lambda span: span.start):
        for row in rows_of(span):
            (copies if span.activity is Activity.COPY else work)[row].append(span)
    for span in timeline.critical_path:
        # It may pass through a device that another stands for.
        for row in rows_of(span) or [str(row_of[home(plan.step[span.position].device)])]:
            critical[row].append(span)

    def bars(spans: Sequence[Span]) -> list[Bar]:
        return [_bar(plan, clock, some) for some in _joined(plan, spans, grain)]

    return [
        Lane(
            name,
            device,
            timeline.busy[device] if device else timeline.lane_seconds[name] / clock.seconds,
            *(bars(spans[name]) for spans in (work, copies, critical)),
        )
        for name, device in rows.items()
    ]


def _joined(plan: Plan, spans: Sequence[Span], grain: float) -> Iterator[list[Span]]:
    """The spans, together where they overlap, fit in a grain, or are one task without a pause."""
    some: list[Span] = []
    end = 0.0
    for span in spans:
        if some:
            task = _task(plan, span)
            goes_on = task and task == _task(plan, some[-1]) and span.start - end < grain / 10
            if not (goes_on or span.start < end or span.end - some[0].start <= grain):
                yield some
                some = []
        some.append(span)
        end = max(end, span.end)
    if some:
        yield some


def _task(plan: Plan, span: Span) -> Task | None:
    run = plan.step[span.position] if span.activity is Activity.COMPUTE else None
    return run.task if isinstance(run, Run) else None


def _bar(plan: Plan, clock: Clock, spans: Sequence[Span]) -> Bar:
    start, end = spans[0].start, max(span.end for span in spans)
    seconds = sum(span.seconds for span in spans)
    longest = max(spans, key=lambda span: span.seconds)
    width = clock.x(end) - clock.x(start)
    kind, label = str(longest.activity), ""
    if longest.activity is Activity.DISPATCH:
        what = f"{len(spans):,} dispatch{'' if len(spans) == 1 else 'es'}"
    else:
        what = caption(plan.step[longest.position])
        what += f", and {len(spans) - 1:,} more" if len(spans) > 1 else ""
    if longest.activity is Activity.COMPUTE:
        kind = plan.step[longest.position].phase
        task = _task(plan, longest)
        label = str(task.microbatch) if task else kind
    tip = f"{lane_name(plan.step, longest)}, {what}: {duration(seconds)}, from {duration(start)}"
    filled = min(1.0, seconds / (end - start)) if end > start else 1.0
    return Bar(
        clock.x(start), width, kind, filled, label if width > 6 * len(label) + 1 else "", tip
    )
