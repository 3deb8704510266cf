"""The report as tables for a terminal.

Whatever comes from a model goes through `plain`, so Rich never reads it as markup.
"""

import dataclasses
import re
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TypeVar

from rich import box
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.measure import Measurement
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from placement.compiler.plan import HOST
from placement.cost.collectives import Traffic
from placement.cost.forecast import Forecast
from placement.cost.transfers import Transfer
from placement.devices import Context
from placement.ir.graph import Phase
from placement.options import plain_options
from placement.report import lead, times
from placement.report.folding import fold, fold_collectives
from placement.report.loops import turns_of
from placement.report.rows import Rows, spelled
from placement.report.summary import Summary
from placement.util.text import count, duration, printable, size

_Row = TypeVar("_Row", Transfer, Traffic)

_INDENT = 2
_GAP = 2
# The most rows for a step's copies and collectives, and for those to the host or in the setup.
_MOST_ROWS, _MOST_OTHER_ROWS = 16, 6
# Below this the tables would have to drop figures, so the terminal wraps their lines instead.
_NARROWEST = 72
_ASCII_RULE = box.Box(str(box.SIMPLE_HEAD).replace("─", "-"), ascii=True)


def render(page: RenderableType, *, styled: bool = False) -> str:
    """The page as text that suits standard output. It has styles only if asked, on a terminal."""
    console = Console(
        width=max(_NARROWEST, shutil.get_terminal_size((100, 24)).columns),
        color_system="auto" if styled else None,
        force_jupyter=False,
    )
    with console.capture() as captured:
        console.print(page)
    return "\n".join(line.rstrip(" ") for line in captured.get().splitlines())


@dataclasses.dataclass(frozen=True)
class Page:
    """The whole report, for Rich to lay out."""

    summary: Summary

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        rule = rule_for(options)
        yield Text(lead.headline(self.summary), "bold")
        assumed = f"This assumes {times.assumption(self.summary.forecast)}."
        yield Padding.indent(Group(*map(plain, (*lead.sentences(self.summary), assumed))), _INDENT)
        for title, body in _sections(self.summary, options.max_width - _INDENT, rule):
            yield Text()
            yield Text(title, "bold")
            if body:
                yield Padding.indent(body, _INDENT)


@dataclasses.dataclass(frozen=True)
class _Name:
    """A name that, if it is too long for its column, breaks between its words."""

    text: Text

    def __rich_measure__(self, console: Console, options: ConsoleOptions) -> Measurement:
        return Measurement(1, self.text.cell_len)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        lines = [""]
        for word in re.split("(?<=[_/])", self.text.plain):
            if lines[-1] and cell_len(lines[-1] + word) > options.max_width:
                lines.append("  ")
            lines[-1] += word
        yield Text("\n".join(lines), overflow="fold")


def _moved(summary: Summary) -> str:
    *earlier, last = summary.phases
    step = f"A step ({', '.join(earlier)} and {last})" if earlier else "A forward pass"
    if len(summary.devices) == 1 and not summary.totals.bytes:
        return f"{step} stays on {next(iter(summary.devices))} and moves nothing"
    moved = summary.totals.bytes
    exact = f" ({moved:,} bytes)" if moved >= 1024 else ""
    copies = sum(transfer.times for transfer in _every_transfer(summary))
    ways = [f"{copies:,} {'copy' if copies == 1 else 'copies'}"]
    if collectives := sum(each.times for each in summary.forecast.collectives):
        ways.append(f"{collectives:,} collective{'s' * (collectives > 1)}")
    return f"{step} moves {size(moved)}{exact} in {' and '.join(ways)}"


def _every_transfer(summary: Summary) -> list[Transfer]:
    return [*summary.transfers, *summary.offloaded.fetches, *summary.offloaded.stores]


def _totals(summary: Summary) -> Table:
    totals = summary.totals
    copied = totals.bytes - totals.collective_bytes
    routes = {
        "between GPUs": totals.gpu_to_gpu_bytes,
        "to and from the host": totals.host_gpu_bytes,
        "between CPU devices": copied - totals.gpu_to_gpu_bytes - totals.host_gpu_bytes,
    }
    if all(device.device_type == "cpu" for device in summary.devices):
        del routes["between GPUs"]
        if not totals.host_gpu_bytes:
            del routes["to and from the host"]
        elif not routes["between CPU devices"]:
            del routes["between CPU devices"]
    elif not routes["between CPU devices"]:
        del routes["between CPU devices"]
    if between := totals.between_hosts_bytes:
        routes |= {"in all, between hosts": between, "in all, within hosts": copied - between}
    if totals.collective_bytes:
        routes["collectives in meshes"] = totals.collective_bytes
    phases = Counter[str]()
    for transfer in _every_transfer(summary):
        phases[transfer.phase] += transfer.nbytes
    for collective in summary.forecast.collectives:
        phases[collective.phase] += collective.nbytes

    passes = [each for each in summary.phases if phases[each] or each is not Phase.RECOMPUTE]

    halves = []
    for figures in (routes, {str(phase): phases[phase] for phase in passes}):
        halves.append(Table.grid(Column(), figure_column(""), padding=(0, _GAP)))
        for label, nbytes in figures.items():
            halves[-1].add_row(label, size(nbytes))
    both = Table.grid(padding=(0, 3 * _GAP))
    both.add_row(*halves)
    return both


def _sections(summary: Summary, width: int, rule: box.Box) -> Iterator[tuple[str, RenderableType]]:
    rows = summary.rows
    if summary.notable:
        findings = Table.grid(Column(), Column(overflow="fold"), padding=(0, 1))
        for finding in summary.notable:
            findings.add_row(Text("*", "yellow"), plain(finding.message))
        yield "Findings", findings
    yield "Devices", Group(_devices(summary, rule), *([plain(rows.note)] if rows.note else []))
    yield "Peak memory by kind", _memory(summary, rule)
    if len(rows.names) > 1:
        yield "Time", _times(summary.forecast, rows, rule)
    if turns := turns_of(summary.forecast):
        yield "Loops", Group(*(plain(str(turn)) for turn in turns))
    yield from _traffic(summary, width, rule)
    if options := [f"{k}={v!r}" for k, v in plain_options(summary.options).items() if v]:
        yield "Options", plain(", ".join(options))


def _traffic(summary: Summary, width: int, rule: box.Box) -> Iterator[tuple[str, RenderableType]]:
    rows = summary.rows
    yield _moved(summary), _totals(summary) if summary.totals.bytes else ""
    if summary.forecast.collectives:
        basis = "as compiled" if summary.forecast.plan.is_compiled else "estimated"
        yield f"Collectives, {basis}, largest first", _collectives(summary.forecast, rule)
    if transfers := summary.transfers:
        yield "Between devices, per step", _matrix(rows.between(transfers), rows, width, rule)
        yield "Tensors that cross, largest first", _tensors(transfers, rows, rule, _MOST_ROWS)
    if (host := summary.offloaded).host_peak_bytes:
        yield "The host's memory", plain(str(host))
        for verb, moved, route in (
            ("Fetched", host.fetches, f"{HOST} -> {{1}}"),
            ("Stored", host.stores, f"{{0}} -> {HOST}"),
        ):
            if moved:
                yield f"{verb}, largest first", _tensors(moved, rows, rule, _MOST_OTHER_ROWS, route)
    if summary.setup:
        title = f"Copied once, and again only when written: {size(summary.totals.setup_bytes)}"
        yield title, _tensors(summary.setup, rows, rule, _MOST_OTHER_ROWS)


def _matrix(transfers: Sequence[Transfer], rows: Rows, width: int, rule: box.Box) -> Group:
    """Bytes by source and destination, in as many blocks of columns as the width needs."""
    received: dict[Context, Counter[Context]] = {device: Counter() for device in rows.names}
    for transfer in transfers:
        received[transfer.destination][transfer.source] += transfer.nbytes
    devices = list(rows.names)
    corner = "From \\ to"
    cell = max(len("1023 KiB"), *map(len, rows.names.values())) + _GAP
    across = max(1, (width - max(len(corner), cell)) // cell)

    blocks: list[RenderableType] = []
    for start in range(0, len(devices), across):
        columns = devices[start : start + across]
        senders = sorted({source for device in columns for source in received[device]})
        table = ruled_table(
            rule, Column(corner, no_wrap=True), *(figure_column(rows.names[d]) for d in columns)
        )
        for source in devices if len(devices) <= across else senders:
            sent = (received[device][source] for device in columns)
            table.add_row(rows.names[source], *(size(n) if n else Text(".", "dim") for n in sent))
        if table.rows:
            blocks += [Text(), table]
    return Group(*blocks[1:])


def _tensors(
    transfers: Sequence[Transfer], rows: Rows, rule: box.Box, most: int, route: str = "{} -> {}"
) -> Table:
    folded, rest = _split(fold(rows.listing(transfers)), most)
    repeats = bool(rest) or any(row.times > 1 for row in folded)
    table = ruled_table(
        rule,
        Column("Tensor", overflow="fold"),
        Column("Route", no_wrap=not rows.note, overflow="fold"),
        Column("Pass", no_wrap=True),
        Column("Shape", overflow="fold"),
        *([figure_column("Count")] if repeats else []),
        figure_column("Bytes"),
    )
    for row in folded:
        shape = "x".join(map(str, row.type.shape)) or "scalar"
        table.add_row(
            _Name(plain(row.tensor)),
            f"among {spelled(row.among.members)}"
            if row.among
            else route.format(rows.names[row.source], rows.names[row.destination]),
            str(row.phase),
            plain(shape if str(row.type.dtype) == "float32" else f"{shape} {row.type.dtype}"),
            *([f"{row.times:,}"] if repeats else []),
            size(row.nbytes),
        )
    return _with_rest(table, rest)


def _collectives(forecast: Forecast, rule: box.Box) -> RenderableType:
    folded, rest = _split(fold_collectives(forecast.collectives), _MOST_ROWS)
    words = (Column(header, no_wrap=True) for header in ("Kind", "Axes", "Pass"))
    figures = map(figure_column, ("Count", "Bytes"))
    table = ruled_table(rule, Column("Tensor", overflow="fold"), *words, *figures)
    for row in folded:
        what = row.kind, plain(", ".join(row.axes)), str(row.phase)
        table.add_row(_Name(plain(row.tensor)), *what, f"{row.times:,}", size(row.nbytes))
    return _with_rest(table, rest)


def _split(rows: list[_Row], most: int) -> tuple[list[_Row], list[_Row]]:
    """Of rows that are largest first, those worth a line each, and the others."""
    shown = sum(1000 * row.nbytes >= rows[0].nbytes for row in rows[:most])
    if len(rows) <= max(shown + 1, _MOST_OTHER_ROWS):
        return rows, []
    return rows[:shown], rows[shown:]


def _with_rest(table: Table, rest: Sequence[_Row]) -> Table:
    if rest:
        totals = f"{sum(row.times for row in rest):,}", size(sum(row.nbytes for row in rest))
        table.add_row(f"{len(rest):,} more", "", "", "", *totals)
    return table


def _devices(summary: Summary, rule: box.Box) -> Table:
    table = ruled_table(
        rule,
        Column("Device", no_wrap=True),
        *map(figure_column, ("Parameters", "FLOPs", "Peak memory")),
    )
    for device, name in summary.rows.names.items():
        load = summary.devices[device]
        figures = size(load.parameter_bytes), count(load.flops), size(load.peak.total())
        table.add_row(name, *figures)
    return table


def _memory(summary: Summary, rule: box.Box) -> Table:
    kinds = summary.kinds
    headers = (figure_column(kind.split()[0].capitalize()) for kind in kinds)
    table = ruled_table(rule, Column("Device", no_wrap=True), *headers)
    for device, name in summary.rows.names.items():
        load = summary.devices[device]
        table.add_row(name, *(size(load.peak[kind]) for kind in kinds))
    return table


def _times(forecast: Forecast, rows: Rows, rule: box.Box) -> Group:
    table = ruled_table(
        rule, Column("Device", no_wrap=True), *map(figure_column, ("Works", "Busy", "Idle"))
    )
    for device, name in rows.names.items():
        share = forecast.timeline.busy[device]
        seconds = share * forecast.step_seconds
        table.add_row(name, duration(seconds), f"{share:.0%}", f"{1 - share:.0%}")
    return Group(table, plain(times.critical_path(forecast)))


def rule_for(options: ConsoleOptions) -> box.Box:
    """The line under a table's header, in characters that the terminal has."""
    return _ASCII_RULE if options.ascii_only else box.SIMPLE_HEAD


def ruled_table(rule: box.Box, *columns: Column) -> Table:
    """A table with no lines but that one."""
    # The box itself puts one space between columns.
    padding = (0, _GAP - 1, 0, 0)
    return Table(
        *columns, box=rule, show_edge=False, pad_edge=False, padding=padding, header_style="dim"
    )


def figure_column(header: str) -> Column:
    """A column of numbers."""
    return Column(header, justify="right", no_wrap=True)


def plain(text: str) -> Text:
    """Text that is neither markup nor control characters."""
    return Text(printable(text))
