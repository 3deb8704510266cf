"""`Recording`: the timeline of steps that really ran."""

import contextvars
from collections.abc import Sequence
from typing import Any, Self

from placement.compiler.plan import Copy
from placement.cost.timeline import Activity, Span
from placement.errors import BadValueError
from placement.ir.graph import Value
from placement.report.trace import chrome_trace
from placement.runtime.recorder import Recorder, Sighting
from placement.runtime.runner import WATCHED_ACTIONS


class Recording:
    """Measures the steps that this thread runs in a `with` block, of any executor or function.

        with pl.Recording() as recording:
            exe.forward_backward()
        Path("step.json").write_text(json.dumps(recording.to_trace()))

    The steps have their usual results. Each waits for the one before it, and the block ends when
    the last is complete.
    """

    def __init__(self) -> None:
        self._recorder = Recorder()
        self._token: contextvars.Token[Any] | None = None

    def __enter__(self) -> Self:
        if self._token or WATCHED_ACTIONS.get():
            raise BadValueError("A Recording is already in progress; end its `with` block first.")
        self._token = WATCHED_ACTIONS.set(self._recorder.actions_of)
        return self

    def __exit__(self, *error: object) -> None:
        assert self._token is not None, "the block was not entered"
        WATCHED_ACTIONS.reset(self._token)
        self._token = None
        self._recorder.close()

    def to_trace(self) -> dict[str, Any]:
        """The measured timeline as a Chrome trace, with the same tracks as `Report.to_trace`."""
        sightings = self._recorder.sightings
        if not sightings:
            raise BadValueError(
                "Nothing was recorded. Call an executor or a placed function inside "
                "`with Recording() as recording:`, on the same thread."
            )
        instructions = [sighting.instruction for sighting in sightings]
        return chrome_trace("Measured", instructions, _spans(sightings))


def _spans(sightings: Sequence[Sighting]) -> list[Span]:
    """The spans of the dispatches and of the work.

    Only the end of work can be seen. It is taken to start as soon as its dispatch has begun, its
    inputs are there and its lane is free.
    """
    origin = sightings[0].began
    lanes, needs, ends = {}, {}, {}
    latest: dict[str | Value, int] = {}
    for position, (instruction, _, _, completed) in enumerate(sightings):
        if completed:
            lane = instruction.route if isinstance(instruction, Copy) else str(instruction.device)
            lanes[position] = lane
            needs[position] = [latest[key] for key in (lane, *instruction.inputs) if key in latest]
            ends[position] = completed.result()
            latest.update(dict.fromkeys((lane, *instruction.outputs), position))
    # A watching thread may wake late, but nothing ends after what needed it.
    for position in reversed(needs):
        for earlier in needs[position]:
            ends[earlier] = min(ends[earlier], ends[position])

    spans = []
    for position, (instruction, began, dispatched, _) in enumerate(sightings):
        spans.append(Span(position, Activity.DISPATCH, "host", began - origin, dispatched - origin))
        if position in ends:
            end = ends[position]
            start = min(end, max([began, *(ends[earlier] for earlier in needs[position])]))
            activity = Activity.COPY if isinstance(instruction, Copy) else Activity.COMPUTE
            spans.append(Span(position, activity, lanes[position], start - origin, end - origin))
    return spans
