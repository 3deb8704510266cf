"""Timelines as Chrome trace JSON, which Perfetto opens."""

import math
from collections.abc import Collection, Sequence
from typing import Any

from placement.compiler.plan import Copy, Exchange, Free, Instruction, Loop, Run, Wait, reads
from placement.cost.timeline import Activity, Span
from placement.ir.precision import bytes_at
from placement.report.times import lane_name
from placement.util.text import printable

_MOST_NAMES = 20
_TRACK_ORDER = list(Activity)


def chrome_trace(
    title: str,
    instructions: Sequence[Instruction],
    spans: Sequence[Span],
    critical_path: Collection[Span] = (),
) -> dict[str, Any]:
    """One process named `title`, with a track for each lane and a slice for each span.

    Args:
        instructions: What the spans' positions refer to.
    """
    lanes = {span.lane: span for span in spans}
    # The length comes first so that gpu(10) follows gpu(9).
    ordered = sorted(lanes, key=lambda n: (_TRACK_ORDER.index(lanes[n].activity), len(n), n))
    tracks = {lane: number for number, lane in enumerate(ordered, 2)}
    events = [_metadata("process_name", 1, name=printable(title))]
    for lane, track in tracks.items():
        events.append(_metadata("thread_name", track, name=lane_name(instructions, lanes[lane])))
        events.append(_metadata("thread_sort_index", track, sort_index=track))

    critical = set(critical_path)
    for span in spans:
        instruction = instructions[span.position] if span.position >= 0 else None
        details = _details(instruction) if instruction else {}
        # Whole nanoseconds, so that rounding never makes neighbours overlap.
        start, end = round(span.start * 1e9), round(span.end * 1e9)
        events.append(
            {
                "name": printable(caption(instruction) if instruction else "enter the step"),
                "cat": span.activity.value,
                "ph": "X",
                "pid": 1,
                "tid": tracks[span.lane],
                "ts": _microseconds(start),
                "dur": _microseconds(end - start),
                "args": {**details, "critical": span in critical} if critical else details,
            }
        )
    return {"traceEvents": events, "displayTimeUnit": "ms"}


def _microseconds(nanoseconds: int) -> float:
    """Perfetto multiplies by 1,000 and truncates, and drops a slice that then starts too soon."""
    time = nanoseconds / 1e3
    return time if int(time * 1e3) == nanoseconds else math.nextafter(time, math.inf)


def caption(instruction: Instruction) -> str:
    """A few words for an instruction: `forward: fc1 ... fc4`, or `copy fc1_output`."""
    if isinstance(instruction, Free):
        return "free"
    if isinstance(instruction, Wait):
        return f"wait for {instruction.task or first_and_last(_names(instruction))}"
    if isinstance(instruction, Loop):
        return f"loop: {instruction.origin}"
    if isinstance(instruction, Copy) and instruction.is_local:
        verb = "fetch" if instruction.inputs[0].on_host else "store"
        return f"{verb} {first_and_last(_names(instruction))}"
    if isinstance(instruction, Copy | Exchange):
        return f"copy {first_and_last(_names(instruction))}"
    return f"{instruction.task or instruction.phase}: {first_and_last(_names(instruction))}"


def first_and_last(names: Sequence[str]) -> str:
    """One or two names as they are, and of more only the ends."""
    return ", ".join(names) if len(names) <= 2 else f"{names[0]} ... {names[-1]}"


def _names(instruction: Instruction) -> Sequence[str]:
    if not isinstance(instruction, Run):
        return list(dict.fromkeys(value.name for value in instruction.inputs))
    return instruction.operators


def _details(instruction: Instruction) -> dict[str, Any]:
    names = _names(instruction)
    shown = list(map(printable, names[:_MOST_NAMES]))
    if len(names) > _MOST_NAMES:
        shown.append(f"and {len(names) - _MOST_NAMES:,} more")
    details: dict[str, Any] = {"phase": instruction.phase.value, "device": str(instruction.device)}
    if not isinstance(instruction, Run):
        size = sum(bytes_at(value.type, at, instruction.device) for value, at in reads(instruction))
        return {**details, "tensors": shown, "bytes": size}
    if instruction.task:
        details.update(stage=instruction.task.stage, microbatch=instruction.task.microbatch)
    return {**details, "segment": instruction.segment.number, "operators": shown}


def _metadata(kind: str, track: int, **args: Any) -> dict[str, Any]:
    return {"name": kind, "ph": "M", "pid": 1, "tid": track, "args": args}
