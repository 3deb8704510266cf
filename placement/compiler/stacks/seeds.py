"""Finding the stacks that a model spreads by itself, by reading their slices in several groups."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from placement.compiler.stacks import windows
from placement.compiler.stacks.passages import CONTROL_FLOW, Web
from placement.compiler.stacks.spread import Spread
from placement.devices import Place
from placement.ir.graph import Node, Phase, Value
from placement.ir.primitives import ELEMENTWISE

_SAME_LAYERS = ("convert_element_type", "copy", "stop_gradient")


class _Slice(NamedTuple):
    start: int
    stop: int
    place: Place
    group: str | None


def spread_by_slices(web: Web, stack: Value) -> Spread | None:
    """The spread that puts each slice of an input where it is read, if there is one."""
    slices: dict[_Slice, None] = {}
    for node in uses(web, stack) if stack.type.shape else ():
        if layers := windows.taken(node, 0):
            for value, window in zip(node.outputs, layers, strict=True):
                if user := node if node.place and node.op.name == "slice" else _user(web, value):
                    slices[_Slice(window.start, window.stop, user.where, user.origin.group)] = None
        elif node.op.name not in ELEMENTWISE and not node.op.name.startswith("reduce_"):
            return None  # Weight decay, say, can follow the shares, but this needs the whole.
    ordered = sorted(slices, key=lambda each: each[:2])
    runs = [list(run) for _, run in itertools.groupby(ordered, key=lambda each: each[2:])]
    if len({each.place for each in ordered}) < 2 or any(
        max(each.stop for each in run) > after[0].start for run, after in itertools.pairwise(runs)
    ):
        return None
    ends = itertools.pairwise([0, *(run[0].start for run in runs[1:]), stack.type.shape[0]])
    return Spread.of([(b - a, *run[0][2:]) for (a, b), run in zip(ends, runs, strict=True)])


def uses(web: Web, value: Value) -> Iterator[Node]:
    """The forward nodes that read a value, through casts and into loops and branches."""
    for node in web.readers.get(value, ()):
        if node.phase is not Phase.FORWARD:
            continue
        ways = [each for each in web.passages.get(value, ()) if each.node is node]
        if node.op.name in _SAME_LAYERS:
            yield from uses(web, node.outputs[0])
        elif node.op.name in CONTROL_FLOW and not any(way.is_sliced for way in ways):
            for way in ways:
                for entry in way.inside[: len(way.entries)]:
                    yield from uses(web, entry)
        else:
            yield node


def _user(web: Web, value: Value) -> Node | None:
    """The first tagged node that a slice reaches, unless it meets another array on the way."""
    for node in web.readers.get(value, ()):
        if node.place:
            return node
        if len(node.reads) == len(node.outputs) == 1 and (found := _user(web, node.outputs[0])):
            return found
    return None
