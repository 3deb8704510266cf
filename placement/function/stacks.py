"""Stacks in a placed function: from `tags` to spreads, and between leaves and ports."""

import dataclasses
import itertools
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from placement.compiler.batch.parts import even_ranges
from placement.compiler.stacks.split import port_count
from placement.compiler.stacks.splitter import Forms
from placement.compiler.stacks.spread import Spread
from placement.devices import Place
from placement.errors import BadTypeError, BadValueError
from placement.function.shares import joined, separated, shares_like
from placement.ir.graph import Graph, Port, TensorType, Value

# The groups that a stack is spread over, alone or with the number of layers that each has.
Stages: TypeAlias = Sequence[str] | Mapping[str, int]
Tags: TypeAlias = Mapping[str, str | Stages]


def checked_stages(pattern: str, given: Any) -> str | Stages:
    """What `tags` maps a pattern to, checked, and in a form that compares equal to its like."""
    if isinstance(given, str):
        return given
    counts = given.values() if isinstance(given, Mapping) else [1]
    are_counts = all(isinstance(n, numbers.Integral) and int(n) > 0 for n in counts)
    if not (given and are_counts and all(isinstance(group, str) for group in given)):
        raise BadTypeError(
            f"tags maps {pattern!r} to {given!r}; expected a group, a list of groups, or how many "
            "layers each has, such as {'s0': 3, 's1': 5}."
        )
    return {g: int(n) for g, n in given.items()} if isinstance(given, Mapping) else list(given)


def tagged_spread(port: Port, stages: Stages, place: Callable[[str], Place]) -> Spread | None:
    """The spread of an argument that a pattern matched; `None` for one with no layers."""
    shape = port.value.type.shape
    if not shape or (shape[0] == 1 and port.value.type.size == 1):  # A count, or a placeholder.
        return None
    if isinstance(stages, Mapping):
        counts = list(stages.values())
    else:
        counts = list(map(len, even_ranges(shape[0], len(stages))))
    if sum(counts) != shape[0] or 0 in counts:
        raise BadValueError(
            f"tags spreads {port.name!r} over {stages!r}, but it is {port.value.type}, a stack of "
            f"{shape[0]} layers. Give each group at least one and all of them {shape[0]}, or if it "
            "is no stack, give it a group by an earlier pattern."
        )
    return Spread.of([(n, place(group), group) for n, group in zip(counts, stages, strict=True)])


class Leaves:
    """A function's arguments or results, of which each spread one is several ports of its graph.

    Attributes:
        ports: One for each leaf, as if it were whole.
        forms: Each leaf's spread, or `None`.
        count: How many ports they are in all.
    """

    def __init__(self, ports: Sequence[Port], forms: Forms) -> None:
        self.ports, self.forms = ports, forms
        self._starts = list(itertools.accumulate(map(port_count, forms), initial=0))
        self.count = self._starts[-1]
        self._stacks = [(i, form, ports[i].value.type) for i, form in enumerate(forms) if form][
            ::-1
        ]

    def __iter__(self) -> Iterator[tuple[TensorType, Spread | None, slice]]:
        """Each leaf's type, its spread, and the positions of its ports."""
        spans = itertools.starmap(slice, itertools.pairwise(self._starts))
        return zip((port.value.type for port in self.ports), self.forms, spans, strict=True)

    def placed(self, ports: Sequence[Port]) -> "Leaves":
        """The same leaves, with the place of its port for each share that had none."""
        forms = [
            dataclasses.replace(form, places=tuple([p.where for p in ports[span]]))
            if form and not any(form.places)
            else form
            for _, form, span in self
        ]
        return Leaves(self.ports, forms)

    def each(self, leaves: Sequence[Any]) -> list[Any]:
        """For each port its share of a leaf, if the leaf is held so, and otherwise the whole."""
        found: list[Any] = []
        for leaf, (_, spread, span) in zip(leaves, self, strict=True):
            shares, count = shares_like(leaf), span.stop - span.start
            found += shares if spread and len(shares) == count else [leaf] * count
        return found

    def separated(self, leaves: Sequence[Any]) -> list[Any]:
        """An array for each port."""
        arrays = list(leaves)
        for position, spread, kind in self._stacks:
            arrays[position : position + 1] = separated(leaves[position], spread, kind)
        return arrays

    def joined(self, arrays: Sequence[Any]) -> list[Any]:
        """The leaves, from an array for each port."""
        leaves = list(arrays)
        for position, spread, kind in self._stacks:
            span = slice(self._starts[position], self._starts[position + 1])
            leaves[span] = [joined(arrays[span], spread, kind)]
        return leaves


def batch_in_shares(
    batch: Mapping[Value, int | None], inputs: Leaves, split: Graph
) -> dict[Value, int | None]:
    """The values that may hold the batch, after the split. A stack's first axis never does."""
    shares = {
        port.value: [each.value for each in split.inputs[span]]
        for port, (_, spread, span) in zip(inputs.ports, inputs, strict=True)
        if spread
    }
    return {
        share: axis
        for value, axis in batch.items()
        if value not in shares or axis is not None
        for share in shares.get(value, [value])
    }
