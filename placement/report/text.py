"""The report as tables for a terminal.

Whatever comes from a model goes through `plain`, so Rich never reads it as markup.
"""

import dataclasses
import re
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence

from rich import box
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.measure import Measurement
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from placement.compiler.plan import HOST
from placement.cost.forecast import Forecast
from placement.cost.transfers import Transfer
from placement.devices import Context
from placement.options import plain_options
from placement.report import times
from placement.report.folding import fold, fold_collectives
from placement.report.loops import turns_of
from placement.report.rows import Rows
from placement.report.summary import Summary
from placement.util.text import count, duration, printable, size

_INDENT = 2
_GAP = 2
_MOST_COLLECTIVES = 12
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
        yield Text(_headline(self.summary), "bold")
        if self.summary.totals.bytes:
            yield Padding.indent(_totals(self.summary), _INDENT)
        for title, body in _sections(self.summary, options.max_width - _INDENT, rule):
            yield Text()
            yield Text(title, "bold")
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


def _headline(summary: Summary) -> str:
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

    halves = []
    for figures in (routes, {str(phase): phases[phase] for phase in summary.phases}):
        halves.append(Table.grid(Column(), figure_column(""), padding=(0, _GAP)))
        for label, nbytes in figures.items():
            halves[-1].add_row(label, size(nbytes))
    both = Table.grid(padding=(0, 3 * _GAP))
    both.add_row(*halves)
    return both


def _sections(summary: Summary, width: int, rule: box.Box) -> Iterator[tuple[str, RenderableType]]:
    rows = summary.rows
    if transfers := rows.between(summary.transfers):
        yield "Between devices, per step", _matrix(transfers, rows, width, rule)
        yield "Tensors that cross, largest first", _tensors(transfers, rows, rule)
    if summary.forecast.collectives:
        basis = "as compiled" if summary.forecast.plan.is_compiled else "estimated"
        yield f"Collectives, {basis}, largest first", _collectives(summary.forecast, rule)
    if (host := summary.offloaded).host_peak_bytes:
        yield "The host's memory", plain(str(host))
        for title, moved, route in (
            ("Fetched", host.fetches, f"{HOST} -> {{1}}"),
            ("Stored", host.stores, f"{{0}} -> {HOST}"),
        ):
            if moved:
                yield f"{title}, largest first", _tensors(rows.between(moved), rows, rule, route)
    if summary.setup:
        title = f"Copied once, and again only when written: {size(summary.totals.setup_bytes)}"
        yield title, _tensors(rows.between(summary.setup), rows, rule)
    yield "Devices", Group(_devices(summary, rule), *([plain(rows.note)] if rows.note else []))
    yield "Peak memory by kind", _memory(summary, rule)
    yield "Time", _times(summary.forecast, rows, rule)
    if turns := turns_of(summary.forecast):
        yield "Loops", Group(*(plain(str(turn)) for turn in turns))
    options = [f"{k}={v!r}" for k, v in plain_options(summary.options).items() if v]
    if options:
        yield "Options", plain(", ".join(options))
    if summary.notable:
        findings = Table.grid(Column(), Column(overflow="fold"), padding=(0, 1))
        for finding in summary.notable:
            findings.add_row(Text("*", "yellow"), plain(finding.message))
        yield "Findings", findings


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
    transfers: Sequence[Transfer], rows: Rows, rule: box.Box, route: str = "{} -> {}"
) -> Table:
    folded = fold(transfers)
    repeats = any(row.times > 1 for row in folded)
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
            route.format(rows.names[row.source], rows.names[row.destination]),
            str(row.phase),
            plain(shape if str(row.type.dtype) == "float32" else f"{shape} {row.type.dtype}"),
            *([f"{row.times:,}"] if repeats else []),
            size(row.nbytes),
        )
    return table


def _collectives(forecast: Forecast, rule: box.Box) -> RenderableType:
    folded = fold_collectives(forecast.collectives)
    words = (Column(header, no_wrap=True) for header in ("Kind", "Axes", "Pass"))
    figures = map(figure_column, ("Count", "Bytes"))
    table = ruled_table(rule, Column("Tensor", overflow="fold"), *words, *figures)
    for row in folded[:_MOST_COLLECTIVES]:
        what = row.kind, plain(", ".join(row.axes)), str(row.phase)
        table.add_row(_Name(plain(row.tensor)), *what, f"{row.times:,}", size(row.nbytes))
    if rest := folded[_MOST_COLLECTIVES:]:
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
    assumed = f"This assumes {times.assumption(forecast)}."
    lines = map(
        plain,
        (
            times.verdict(forecast),
            assumed,
            times.critical_path(forecast),
            times.utilisation(forecast),
        ),
    )
    table = ruled_table(
        rule, Column("Device", no_wrap=True), *map(figure_column, ("Works", "Busy", "Idle"))
    )
    for device, name in rows.names.items():
        share = forecast.timeline.busy[device]
        seconds = share * forecast.step_seconds
        table.add_row(name, duration(seconds), f"{share:.0%}", f"{1 - share:.0%}")
    return Group(*lines, Text(), table) if len(table.rows) > 1 else Group(*lines)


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
