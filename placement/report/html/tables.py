"""The page's tables."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from placement.compiler.plan import HOST, Run
from placement.cost.timeline import Activity, Span
from placement.cost.transfers import Transfer
from placement.devices import Context
from placement.report.folding import fold, fold_collectives
from placement.report.rows import spelled
from placement.report.summary import Summary
from placement.report.trace import first_and_last
from placement.util.text import count, duration, size

_MOST_ROWS = 200


class Figure(NamedTuple):
    """A cell that sorts by its value."""

    value: float
    text: str


class Table(NamedTuple):
    """The first rows of a table, and the number of the others."""

    name: str
    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[str | Context | Figure]]
    left_out: int


def tables(summary: Summary) -> list[Table]:
    """Those that have any row."""
    listing, host = summary.rows.listing, summary.offloaded
    every = (
        _devices(summary),
        _collectives(summary),
        _tensors("tensors", "Tensors that cross, per step", listing(summary.transfers)),
        _tensors("fetched", "Fetched from the host's memory", listing(host.fetches), source=HOST),
        _tensors("stored", "Stored in the host's memory", listing(host.stores), target=HOST),
        _tensors("setup", "Copied once, and again only when written", listing(summary.setup)),
        _segments(summary),
    )
    return [table for table in every if table.rows]


def _table(
    name: str, title: str, headers: Sequence[str], rows: Sequence[Sequence[str | Context | Figure]]
) -> Table:
    return Table(name, title, headers, rows[:_MOST_ROWS], max(0, len(rows) - _MOST_ROWS))


def _figure(write: Callable[[Any], str], value: float) -> Figure:
    return Figure(value, write(value))


_bytes = functools.partial(_figure, size)
_seconds = functools.partial(_figure, duration)
_times = functools.partial(_figure, "{:,}".format)


def _devices(summary: Summary) -> Table:
    busy = summary.forecast.timeline.busy
    kinds = summary.kinds
    rows: list[list[str | Context | Figure]] = [
        [
            device,
            _figure("{:.0%}".format, busy[device]),
            _figure(count, load.flops),
            _bytes(load.peak.total()),
            *(_bytes(load.peak[kind]) for kind in kinds),
        ]
        for device, load in summary.devices.items()
        if device in summary.rows.names
    ]
    headers = ("Device", "Busy", "FLOPs", "Peak memory", *(kind.capitalize() for kind in kinds))
    return _table("devices", "Devices, and what each holds at its peak", headers, rows)


def _tensors(
    name: str, title: str, transfers: Sequence[Transfer], source: str = "", target: str = ""
) -> Table:
    rows: list[list[str | Context | Figure]] = [
        [
            each.tensor,
            spelled(each.among.members) if each.among else source or each.source,
            "each other" if each.among else target or each.destination,
            each.phase,
            str(each.type),
            _times(each.times),
            _bytes(each.nbytes),
        ]
        for each in fold(transfers)
    ]
    return _table(name, title, ("Tensor", "From", "To", "Pass", "Type", "Count", "Bytes"), rows)


def _collectives(summary: Summary) -> Table:
    rows: list[list[str | Context | Figure]] = [
        [
            each.tensor,
            each.kind,
            ", ".join(each.axes),
            each.phase,
            _times(each.times),
            _bytes(each.nbytes),
        ]
        for each in fold_collectives(summary.forecast.collectives)
    ]
    basis = "as compiled" if summary.forecast.plan.is_compiled else "estimated"
    headers = ("Tensor", "Kind", "Axes", "Pass", "Count", "Bytes")
    return _table("collectives", f"Collectives in meshes, {basis}", headers, rows)


def _segments(summary: Summary) -> Table:
    plan, timeline = summary.forecast.plan, summary.forecast.timeline
    critical = set(timeline.critical_path)
    alike: dict[Hashable, tuple[Run, list[Span]]] = {}
    for span in timeline.spans:
        run = plan.step[span.position] if span.activity is Activity.COMPUTE else None
        if isinstance(run, Run) and summary.rows.shown_for(run.device):
            alike.setdefault((run.segment, run.device, run.phase), (run, []))[1].append(span)

    def seconds(spans: Sequence[Span]) -> float:
        return sum(span.seconds for span in spans)

    rows: list[list[str | Context | Figure]] = [
        [
            first_and_last(run.operators),
            summary.rows.shown_for(run.device)[0],
            run.phase,
            _times(len(run.operators)),
            _times(len(spans)),
            _seconds(seconds(spans)),
            _seconds(seconds([span for span in spans if span in critical])),
        ]
        for run, spans in sorted(alike.values(), key=lambda each: -seconds(each[1]))
    ]
    headers = ("First run", "Device", "Pass", "Operators", "Runs", "Time", "On critical path")
    return _table("segments", "Compiled segments", headers, rows)
