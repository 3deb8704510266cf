"""A forecast in the words and the plain data that every form of the report shares."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from placement.compiler.plan import Copy, Exchange, Instruction, Plan
from placement.cost.forecast import Forecast
from placement.cost.timeline import Activity, Span
from placement.devices import members
from placement.report.rows import spelled
from placement.util.text import duration


def assumption(forecast: Forecast) -> str:
    """What the times rest on."""
    timed = "; segments timed here" if forecast.timed else ""
    return f"{forecast.topology.name} ({forecast.topology.basis}{timed})"


def critical_path(forecast: Forecast) -> str:
    """The lanes in which most of what holds up the step is."""
    lanes: dict[str, list[Span]] = defaultdict(list)
    for span in forecast.timeline.critical_path:
        lanes[span.lane].append(span)
    seconds = {own[0]: sum(span.seconds for span in own) for own in lanes.values()}
    where = (
        f"{lane_name(forecast.plan.step, span)} ({duration(seconds[span])})"
        for span in sorted(seconds, key=lambda span: -seconds[span])[:3]
        if seconds[span] >= max(seconds.values()) / 100
    )
    return f"The critical path is mostly on {', '.join(where)}."


def lane_name(instructions: Sequence[Instruction], span: Span) -> str:
    """A span's lane, with the devices of a mesh or of replicas as ranges."""
    if span.activity is Activity.DISPATCH:
        return span.lane
    each = instructions[span.position]
    if isinstance(each, Exchange):
        return f"among {spelled(each.replicas.members)}"
    name = span.lane
    for site in (each.device, each.source) if isinstance(each, Copy) else (each.device,):
        name = name.replace(str(site), spelled(members(site)))
    return name


def plain_times(forecast: Forecast) -> dict[str, Any]:
    """The keys of `Report.to_dict` that are about time."""
    stretches = itertools.groupby(forecast.timeline.critical_path, lambda span: span.lane)
    return {
        "topology": {"name": forecast.topology.name, "basis": forecast.topology.basis},
        "timed_segments": forecast.timed is not None,
        "step_seconds": forecast.step_seconds,
        "single_device_seconds": (forecast.single_device or forecast).step_seconds,
        "critical_path": [_stretch(forecast.plan, list(spans)) for _, spans in stretches],
    }


def names_in(plan: Plan, span: Span) -> list[str]:
    """The operators that a span computes, or the tensors that it copies."""
    if span.activity is Activity.DISPATCH:
        return []
    instruction = plan.step[span.position]
    if isinstance(instruction, Copy):
        return [value.name for value in instruction.inputs]
    return list(getattr(instruction, "operators", ()))


def _stretch(plan: Plan, spans: list[Span]) -> dict[str, Any]:
    return {
        "activity": spans[0].activity.value,
        "on": spans[0].lane,
        "start_seconds": spans[0].start,
        "seconds": spans[-1].end - spans[0].start,
        "names": list(dict.fromkeys(name for span in spans for name in names_in(plan, span))),
    }
