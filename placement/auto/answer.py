"""`Placement`: what `auto_place` chose, with its reasons, and as code."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.console import Console, ConsoleOptions, RenderResult
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from placement.auto.reasons import Alternative
from placement.devices import Context, Mesh
from placement.options import Options, changed_options
from placement.report import text
from placement.report.report import Report
from placement.util.text import duration, printable, size, size_argument

_WIDTH = 100


@dataclasses.dataclass(frozen=True)
class Placement:
    """What `auto_place` chose, in the terms that `bind` and `jit` take. Print it for the reasons.

    Attributes:
        symbol: For a symbol, a copy with the new tags.
        function: For a JAX function, the function placed with `tags`, `group2ctx` and the rest.
        group2ctx: Each group's device, mesh, or tuple of devices for replicas.
        lower_bound_seconds: No placement on these devices has a shorter simulated step.
        alternatives: The choice and the runners-up. Each has its `layout` in words, its
            `step_seconds`, `mfu` and `peak_bytes`, whether it `is_planned` or only estimated, and
            a `verdict`.
    """

    symbol: Any
    function: Any
    tags: Mapping[str, Any] | None
    group2ctx: Mapping[str, Any]
    ctx: Any
    options: Options
    report: Report = dataclasses.field(repr=False)
    lower_bound_seconds: float
    alternatives: Sequence[Alternative] = dataclasses.field(default=(), repr=False)

    @property
    def code(self) -> str:
        """Python that makes `placed`, for `jit(fn, **placed)` or `symbol.simple_bind(**placed)`."""
        options = changed_options(self.options)
        if isinstance(self.options.memory_limit, tuple):
            options["memory_limit"] = {d: size_argument(n) for d, n in self.options.memory_limit}
        elif isinstance(self.options.memory_limit, int):
            options["memory_limit"] = size_argument(self.options.memory_limit)
        if self.options.shardings:
            options["shardings"] = {key: tuple(spec) for key, spec in self.options.shardings}
        groups = [f"{group!r}: {_spelt(place)}" for group, place in self.group2ctx.items()]
        tags = [f"{pattern!r}: {groups!r}" for pattern, groups in (self.tags or {}).items()]
        if self._needs_only_ctx:
            groups, tags = [], []
        arguments = [
            f"    ctx={_spelt(self.ctx)},",
            *(_bracketed("group2ctx={", groups, "}") if groups else ()),
            *_bracketed("options=Options(", [f"{k}={v!r}" for k, v in options.items()], ")"),
            *(_bracketed("tags={", tags, "}") if tags else ()),
        ]
        places = [self.ctx, *self.group2ctx.values()]
        names = {"Options", *(device.device_type for place in places for device in _devices(place))}
        names.update(["Mesh"] * any(isinstance(place, Mesh) for place in places))
        lines = [f"from placement import {', '.join(sorted(names))}", "", "placed = dict("]
        return "\n".join([*lines, *map(printable, arguments), ")"])

    @property
    def _needs_only_ctx(self) -> bool:
        """Whether it is a function that the search's own tags put at `ctx`, whole."""
        if self.tags is None or any(place != self.ctx for place in self.group2ctx.values()):
            return False
        return all(group in self.tags.values() for group in self.group2ctx)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield Text("Layouts", "bold")
        yield Padding.indent(_table(self.alternatives, text.rule_for(options)), 2)
        rough = " A figure with ~ is estimated, without a plan."
        rough *= not all(each.is_planned for each in self.alternatives)
        bound = f"No placement on these devices takes under {duration(self.lower_bound_seconds)}."
        yield Padding.indent(Text(bound + rough), 2)

    def __str__(self) -> str:
        use = "placement.jit(fn, **placed)" if self.symbol is None else "the tagged symbol's bind"
        return f"{text.render(self)}\n\n# To use this one, with {use}:\n{self.code}"


def _table(alternatives: Sequence[Alternative], rule: Any) -> Table:
    figures = (Column(name, justify="right", no_wrap=True) for name in ("step", "MFU", "peak"))
    columns = Column("layout"), *figures, Column("verdict")
    table = Table(*columns, box=rule, show_edge=False, pad_edge=False, collapse_padding=True)
    for layout, seconds, mfu, peak, is_planned, verdict in alternatives:
        cells = seconds and duration(seconds), seconds and f"{mfu:.0%}", peak and size(peak)
        shown = ("~" * (not is_planned) + cell if cell else "" for cell in cells)
        table.add_row(*(Text(printable(each)) for each in (layout, *shown, verdict)))
    return table


def _bracketed(opening: str, items: Sequence[str], closing: str) -> Iterator[str]:
    if len(line := f"    {opening}{', '.join(items)}{closing},") <= _WIDTH:
        yield line
    else:
        yield from (f"    {opening}", *(f"        {item}," for item in items), f"    {closing},")


def _devices(place: Any) -> Sequence[Context]:
    return [place] if isinstance(place, Context) else getattr(place, "devices", place)


def runs_of(devices: Sequence[Context]) -> Iterator[tuple[Context, range]]:
    """The first device and the numbers of each run of consecutive ones."""

    def key(pair: tuple[int, Context]) -> tuple[int, str, int]:
        return pair[1].process, pair[1].device_type, pair[1].device_id - pair[0]

    for _, pairs in itertools.groupby(enumerate(devices), key):
        run = [device for _, device in pairs]
        yield run[0], range(run[0].device_id, run[-1].device_id + 1)


def _spelt(place: Any) -> str:
    if isinstance(place, Context):
        return repr(place)
    lists = []
    for first, numbers in runs_of(_devices(place)):
        process = f", process={first.process}" * bool(first.process)
        lists.append(
            f"[{first.device_type}(i{process}) for i in range({numbers.start}, {numbers.stop})]"
        )
    if not isinstance(place, Mesh):
        return " + ".join(lists)
    is_plain = all(axis.isidentifier() for axis in place.shape)
    axes = ", ".join(f"{axis}={n}" for axis, n in place.shape.items())
    return f"Mesh({' + '.join(lists)}, {axes if is_plain else f'**{dict(place.shape)!r}'})"
