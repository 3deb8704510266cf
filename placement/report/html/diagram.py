"""Laying out the graph of groups: a row for each device, and data flowing to the right."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from placement.compiler.plan import Plan
from placement.devices import Context
from placement.report.html.canvas import LEFT, WIDTH, clipped
from placement.report.html.groups import Group, GroupGraph, group_graph
from placement.report.trace import first_and_last
from placement.util.text import count, size

_MOST_BANDS = 150
_ROW, _BOX_HEIGHT = 58.0, 40.0
_LEAST_PITCH, _MOST_PITCH, _WIDEST_BOX = 105, 330, 190
_LABEL_WIDTH, _LABEL_HEIGHT = 58, 14
_THICKEST, _BULGE = 16, 80
_LETTER = 7.6

_Point: TypeAlias = tuple[float, float]


class Box(NamedTuple):
    """A group, by its centre."""

    x: float
    y: float
    device: Context
    label: str
    detail: str
    tip: str


class Band(NamedTuple):
    """What passes between two groups, both ways together. It has a label if it matters."""

    path: str
    nbytes: int
    thickness: float
    tip: str
    label_at: _Point | None


class Diagram(NamedTuple):
    """`rows` is the centre of each device's row, and `left_out` the number of minor bands."""

    width: float
    height: float
    box_size: tuple[float, float]
    rows: Mapping[Context, float]
    boxes: Sequence[Box]
    bands: Sequence[Band]
    left_out: int
    has_joined_groups: bool


def diagram(plan: Plan, devices: Sequence[Context], shown: Mapping[Context, Context]) -> Diagram:
    """The groups that are on `devices`, with the copies of all that are `shown` as one of them."""
    graph = _folded(group_graph(plan), shown)
    rows = {device: (row + 0.5) * _ROW for row, device in enumerate(devices)}
    columns = {group: n for group, n in _columns(graph).items() if group.device in rows}
    across = max(columns.values(), default=0) + 1
    # Replicas stand above each other, and their band bulges to the right.
    margin = _BULGE * (list(columns.values()).count(across - 1) > 1)
    pitch = min(max((WIDTH - LEFT - margin) / across, _LEAST_PITCH), _MOST_PITCH)
    width = min(pitch - 16, _WIDEST_BOX)
    boxes = {
        group: _box(group, LEFT + column * pitch + width / 2, rows[group.device], width)
        for group, column in columns.items()
    }

    between = Counter[tuple[Group, Group]]()
    for pair in (*graph.moved, *graph.feeds):
        if boxes.keys() >= set(pair):
            one, other = sorted(pair, key=lambda group: boxes[group][:2])
            between[one, other] = graph.moved[one, other] + graph.moved[other, one]
    largest = max([1, *between.values()])
    bands = []
    taken = [(box.x, box.y, width, _BOX_HEIGHT) for box in boxes.values()]
    for (one, other), nbytes in between.most_common(_MOST_BANDS):
        thickness = max(1.25, _THICKEST * nbytes / largest)
        path, spots = _route(boxes[one], boxes[other], width, thickness)
        tip = "; ".join(
            f"{_name(a)} on {a.device} to {_name(b)} on {b.device}: {size(graph.moved[a, b])}"
            for a, b in ((one, other), (other, one))
        )
        label_at = _claim(spots, taken) if 100 * nbytes >= largest else None
        bands.append(Band(path, nbytes, thickness, tip, label_at))
    return Diagram(
        max(WIDTH, LEFT + across * pitch + margin),
        len(rows) * _ROW,
        (width, _BOX_HEIGHT),
        rows,
        list(boxes.values()),
        bands,
        len(between) - len(bands),
        any(len(group.names) > 1 for group in boxes),
    )


def _folded(graph: GroupGraph, shown: Mapping[Context, Context]) -> GroupGraph:
    """Each group joined to its like on the device that stands for its own."""
    kept = [group for group in graph.groups if shown[group.device] == group.device]
    firsts = {group.device: group for group in reversed(kept)}
    named = {(tuple(group.names), group.device): group for group in kept}
    likes = {
        group: named.get((tuple(group.names), shown[group.device]), firsts[shown[group.device]])
        for group in graph.groups
    }
    moved = Counter[tuple[Group, Group]]()
    for (one, other), nbytes in graph.moved.items():
        if likes[one] is not likes[other]:
            moved[likes[one], likes[other]] += nbytes
    feeds = dict.fromkeys((likes[one], likes[other]) for one, other in graph.feeds)
    return GroupGraph(kept, moved, [(one, other) for one, other in feeds if one is not other])


def _columns(graph: GroupGraph) -> dict[Group, int]:
    """Each group right of those that feed it, and of the earlier ones that share its device."""
    feeders = defaultdict(list)
    for source, reader in graph.feeds:
        if source.names != reader.names or not source.names:  # Replicas stand side by side.
            feeders[reader].append(source)
    columns: dict[Group, int] = {}
    last: dict[Context, int] = {}
    pending = list(graph.groups)
    while pending:
        # A last stage may start first, on its labels. In a circle, the step's order decides.
        group = next((g for g in pending if all(f in columns for f in feeders[g])), pending[0])
        pending.remove(group)
        before = [last.get(group.device, -1), *(columns.get(each, -1) for each in feeders[group])]
        columns[group] = last[group.device] = max(before) + 1
    return columns


def _route(one: Box, other: Box, width: float, thickness: float) -> tuple[str, list[_Point]]:
    """A path from `one` to `other`, which is below it or to its right, and spots for its label."""
    x, y, start = one.x + width / 2, one.y, f"M{one.x + width / 2:.0f} {one.y:.0f}"
    beside = thickness / 2 + 4 + _LABEL_WIDTH / 2
    if one.x == other.x:
        bulge = x + (other.y - y) / 2
        path = f"{start}C{bulge:.0f} {y:.0f} {bulge:.0f} {other.y:.0f} {x:.0f} {other.y:.0f}"
        return path, [((x + 3 * bulge) / 4 + beside, (y + other.y) / 2)]
    if y == other.y:
        return f"{start}H{other.x - width / 2:.0f}", []
    # It turns to meet the other box from above or below, each device's band in a place of its own.
    down = 1 if other.y > y else -1
    rows = abs(other.y - y) / _ROW
    turn = other.x + width * (0.4 - 0.65 / rows**0.7)
    end, radius = other.y - down * _BOX_HEIGHT / 2, min(28.0, turn - x)
    path = f"{start}H{turn - radius:.0f}Q{turn:.0f} {y:.0f} {turn:.0f} {y + down * radius:.0f}"
    above = (turn - radius - _LABEL_WIDTH / 2, y - thickness / 2 - _LABEL_HEIGHT / 2 - 1)
    by_end = (turn + beside, end - down * 16)
    return f"{path}V{end:.0f}", [above, by_end] if rows > 1 else [by_end, above]


def _claim(
    spots: Iterable[_Point], taken: list[tuple[float, float, float, float]]
) -> _Point | None:
    """The first spot where a label meets none of the rectangles `taken`, to which it is added."""
    for x, y in spots:
        if all(
            2 * abs(x - at_x) >= _LABEL_WIDTH + width or 2 * abs(y - at_y) >= _LABEL_HEIGHT + height
            for at_x, at_y, width, height in taken
        ):
            taken.append((x, y, _LABEL_WIDTH, _LABEL_HEIGHT))
            return x, y
    return None


def _box(group: Group, x: float, y: float, width: float) -> Box:
    room = int((width - 8) / _LETTER)
    operators = f"{len(group.operators):,} op{'' if len(group.operators) == 1 else 's'}"
    flops = f"{count(group.flops)}{' ' if group.flops < 1000 else ''}FLOP"
    tip = f"{_name(group)} on {group.device}: {operators}, {flops} a step"
    detail = f"{operators}, {flops}" if room > 18 else flops
    more = f" +{len(group.names) - 1:,}" if len(group.names) > 1 else ""
    label = clipped(group.names[0] if group.names else _name(group), room - len(more)) + more
    return Box(x, y, group.device, label, detail if group.operators else "holds inputs", tip)


def _name(group: Group) -> str:
    return first_and_last(group.names) or "untagged"
