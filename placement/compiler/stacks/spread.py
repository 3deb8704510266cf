"""`Spread`: how one axis of an array is shared out over places."""

from __future__ import annotations

import dataclasses
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

from placement.compiler.batch.axes import Cut, Rows, follow
from placement.devices import Place
from placement.ir.graph import Node, TensorType, Value


@dataclasses.dataclass(frozen=True)
class Spread:
    """Consecutive shares of an axis, each with its place and the group that put it there.

    `units` are the shares' sizes in lowest terms, so a stack keeps its spread when it is reshaped
    into blocks of layers. While a graph is split, a share may have no place: it is then one only so
    that it can be offloaded by itself, and its work stays wherever it was.
    """

    units: tuple[int, ...]
    places: tuple[Any, ...]
    groups: tuple[str | None, ...]
    axis: int = 0

    @classmethod
    def of(cls, shares: Sequence[tuple[int, Place, str | None]], axis: int = 0) -> Spread:
        """The spread with these counts of layers, places and groups."""
        counts, places, groups = zip(*shares, strict=True)
        return cls(tuple(count // math.gcd(*counts) for count in counts), places, groups, axis)

    @property
    def is_by_layer(self) -> bool:
        """Whether a place has each of its layers as a share, so that each can be offloaded."""
        shares = zip(self.places, self.groups, strict=True)
        return any(itertools.starmap(operator.eq, itertools.pairwise(shares)))

    def along(self, axis: int) -> Spread:
        """The same shares of another axis."""
        return self if axis == self.axis else dataclasses.replace(self, axis=axis)

    def ranges(self, shape: Sequence[int]) -> list[range]:
        """The positions along the axis that each share of such an array has."""
        unit = shape[self.axis] // sum(self.units)
        ends = itertools.accumulate((count * unit for count in self.units), initial=0)
        return list(itertools.starmap(range, itertools.pairwise(ends)))

    def types(self, kind: TensorType) -> list[TensorType]:
        """The type of each share."""
        return [with_size(kind, self.axis, len(layers)) for layers in self.ranges(kind.shape)]

    def within(self, shape: Sequence[int], window: range) -> Spread | None:
        """The spread of some of an array's layers; `None` if they are all in one share."""
        counts = [len(overlap(layers, window)) for layers in self.ranges(shape)]
        shares = [each for each in zip(counts, self.places, self.groups, strict=True) if each[0]]
        return Spread.of(shares, self.axis) if len(shares) > 1 else None

    def cut(self, node: Node, value: Value) -> Cut | None:
        """How the node runs share by share when one of its values has this spread, if it can."""
        total = sum(self.units)
        cut = follow(node, value, Rows(self.axis, value.type.shape[self.axis] // total), total)
        # A scatter would add its table once for each share.
        if cut is None or (cut.combine and node.op.name.startswith("scatter")):
            return None
        pairs = zip((*node.inputs, *node.outputs), (*cut.inputs, *cut.outputs), strict=True)
        is_consecutive = all(v.type.shape[at.axis] == total * at.inner for v, at in pairs if at)
        return cut if is_consecutive else None


def overlap(first: range, second: range) -> range:
    """The positions that both have."""
    return range(max(first.start, second.start), min(first.stop, second.stop))


def shifted(layers: range, by: int) -> range:
    """The same positions, counted from `by` places earlier."""
    return range(layers.start + by, layers.stop + by)


def with_size(kind: TensorType, axis: int, size: int) -> TensorType:
    """The type with another size along one axis."""
    return kind._replace(shape=(*kind.shape[:axis], size, *kind.shape[axis + 1 :]))
