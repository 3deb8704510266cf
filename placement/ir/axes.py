"""Which axes of a node's inputs and outputs run together, written as for `einsum`.

Axes that share a letter can be cut at the same places and computed piece by piece. An axis with no
letter cannot be cut. A letter that the inputs have and an output lacks is reduced.

The table in `primitives` says which rule is whose. No rule knows what an axis is for, so they serve
for a batch, a stack of layers and a layer's features alike.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from placement.ir.graph import Node, Value

Letters: TypeAlias = Sequence[Hashable]
_MOST_AXES = 64


class Axes(NamedTuple):
    """A node's letters.

    Attributes:
        combine: How the pieces of a reduced letter make the whole, if they can.
        offsets: For a letter, positions along it that must fall between whole periods of the cut.
        indexed: The letters that another input indexes, as a table's rows are. A piece of one
            needs the indices shifted to its own start, and those outside it ignored.
        grouped: The letters whose axes differ in length, each element of the shorter going with a
            run of the longer's. They can be cut only into equal, consecutive blocks.
    """

    inputs: Sequence[Letters]
    outputs: Sequence[Letters]
    combine: str | None = None
    offsets: Mapping[Any, Sequence[int]] = {}
    indexed: Collection[Hashable] = ()
    grouped: Collection[Hashable] = ()


# A rule gives `None` for a node none of whose axes can be cut.
Rule: TypeAlias = Callable[[Node], Axes | None]


def rank(value: Value) -> int:
    """The number of its axes."""
    return len(value.type.shape)


def all_but(value: Value, fixed: Iterable[int] = ()) -> list[Hashable]:
    """Each axis lettered by its number, but for those that cannot be cut."""
    fixed = set(fixed)
    return [None if axis in fixed else axis for axis in range(rank(value))]


def alike(node: Node, fixed: Iterable[int] = ()) -> Axes:
    """Axes of one number run together in every input and output, but for the fixed ones."""
    fixed = set(fixed)
    return Axes([all_but(v, fixed) for v in node.inputs], [all_but(v, fixed) for v in node.outputs])


def _first(node: Node, count: int) -> Axes:
    return alike(node, range(max(0, count), _MOST_AXES))


def elementwise(node: Node) -> Axes:
    """Each element of the output comes from the same place in each input."""
    shape = node.outputs[0].type.shape
    inputs = [
        all_but(value, (i for i, size in enumerate(value.type.shape) if size != shape[i]))
        for value in node.inputs
    ]
    return Axes(inputs, [all_but(value) for value in node.outputs])


def leading(node: Node) -> Axes:
    """Inputs and outputs share their first axes, and some have more of their own."""
    return _first(node, min(map(rank, (*node.inputs, *node.outputs))))


def stacked(own: int) -> Rule:
    """The rule of linear algebra on stacks, whose first input has `own` axes after the stack's."""
    return lambda node: _first(node, rank(node.inputs[0]) - own)


def fourier(node: Node) -> Axes:
    """A transform of the last axes."""
    return _first(node, rank(node.inputs[0]) - len(node.op.params["fft_lengths"]))


def _listed(axes: int | Sequence[int], count: int) -> list[int]:
    return [axis % count for axis in (axes if isinstance(axes, Sequence) else [axes])]


def along(key: str) -> Rule:
    """The rule of a node that works along the axes in one of its parameters, or else the last."""
    return lambda node: alike(node, _listed(node.op.params.get(key, -1), rank(node.outputs[0])))


def collective(node: Node) -> Axes | None:
    """An exchange among shards leaves alone the axes that it neither joins nor splits."""
    if rank(node.inputs[0]) != rank(node.outputs[0]):
        return None
    keys = ("all_gather_dimension", "scatter_dimension", "split_axis", "concat_axis")
    worked = [node.op.params[key] for key in keys if key in node.op.params]
    return alike(node, worked) if node.op.params.get("tiled", True) else None


def dropping(key: str, combine: str | None = None) -> Rule:
    """The rule of a node that removes the axes in one of its parameters, or else the first."""

    def rule(node: Node) -> Axes:
        gone = node.op.params.get(key, 0)
        gone = gone if isinstance(gone, Sequence) else [gone]
        kept = [axis for axis in range(rank(node.inputs[0])) if axis not in gone]
        return Axes([all_but(value) for value in node.inputs], [kept] * len(node.outputs), combine)

    return rule


def broadcast(node: Node) -> Axes:
    """An axis that is stretched from one element is not the input's."""
    params = node.op.params
    sizes = zip(node.inputs[0].type.shape, params["broadcast_dimensions"], strict=True)
    source = [axis if size == params["shape"][axis] else None for size, axis in sizes]
    return Axes([source], [all_but(node.outputs[0])])


def transpose(node: Node) -> Axes:
    """The same letters in another order."""
    return Axes([all_but(node.inputs[0])], [node.op.params["permutation"]])


def stack(node: Node) -> Axes:
    """The new axis, by default the first, cannot be cut."""
    result = all_but(node.inputs[0])
    result.insert(node.op.params.get("axis", 0), None)
    return Axes([all_but(value) for value in node.inputs], [result])


def sliced(node: Node) -> Axes:
    """A slice with fixed bounds."""
    params = node.op.params
    strided = (axis for axis, stride in enumerate(params["strides"] or ()) if stride != 1)
    offsets = {axis: [start] for axis, start in enumerate(params["start_indices"])}
    return alike(node, strided)._replace(offsets=offsets)


def padded(node: Node) -> Axes:
    """Padding at the ends, and between elements."""
    config = dict(enumerate(node.op.params["padding_config"]))
    spread = (axis for axis, (_, _, interior) in config.items() if interior)
    return alike(node, spread)._replace(offsets=config)


def window(node: Node) -> Axes:
    """A dynamic slice or update: the axes that it takes whole."""
    taken = node.outputs[0] if node.op.name == "dynamic_slice" else node.inputs[1]
    sizes = zip(node.inputs[0].type.shape, taken.type.shape, strict=True)
    return alike(node, (axis for axis, (full, size) in enumerate(sizes) if full != size))


def pooling(node: Node) -> Axes:
    """The axes along which a window is one element and does not skip any."""
    params, keys = node.op.params, ("window_dimensions", "window_strides", "base_dilation")
    fixed = [axis for key in keys for axis, size in enumerate(params.get(key) or ()) if size != 1]
    return alike(node, [*fixed, *(axis for axis, pad in enumerate(params["padding"]) if any(pad))])


def product(operands: Sequence[Value], numbers: Any) -> tuple[list[list[Hashable]], list[Hashable]]:
    """The letters of the two operands of a product with these dimension numbers, and its own."""
    contracted, batched = numbers
    result: list[Hashable] = [("batch", i) for i in range(len(batched[0]))]
    inputs = []
    for side, value in enumerate(operands):
        named: dict[int, Hashable] = {axis: ("sum", i) for i, axis in enumerate(contracted[side])}
        named.update((axis, ("batch", i)) for i, axis in enumerate(batched[side]))
        inputs.append([named.get(axis, (side, axis)) for axis in range(rank(value))])
        result += [(side, axis) for axis in range(rank(value)) if axis not in named]
    return inputs, result


def dot(node: Node) -> Axes:
    """A matrix product."""
    inputs, result = product(node.inputs, node.op.params["dimension_numbers"])
    return Axes(inputs, [result], "sum")


def convolution(node: Node) -> Axes:
    """A kernel's gradient is a convolution too, whose channels are the batch."""
    image, kernel, result = (all_but(v, range(_MOST_AXES)) for v in (*node.inputs, *node.outputs))
    params, sizes = node.op.params, node.inputs[1].type.shape
    (batch, channel, *places), (filters, depth, *taps), (rows, features, *spots) = params[
        "dimension_numbers"
    ]
    groups, batch_groups = params["feature_group_count"], params["batch_group_count"]
    if batch_groups == 1:
        image[batch] = result[rows] = "batch"
    if groups == 1:
        image[channel] = kernel[depth] = "channel"
    if groups == batch_groups == 1:
        kernel[filters] = result[features] = "filter"
    elif groups == sizes[filters] > 1 and sizes[depth] == 1:  # Each channel has one filter.
        image[channel] = kernel[filters] = result[features] = "filter"
    elif batch_groups == sizes[filters] == node.inputs[0].type.shape[batch] > 1:  # Its gradient.
        image[batch] = kernel[filters] = result[features] = "filter"
    for i, (place, tap, spot) in enumerate(zip(places, taps, spots, strict=True)):
        steps = sizes[tap], params["window_strides"][i], params["lhs_dilation"][i]
        if steps == (1, 1, 1) and not any(params["padding"][i]):
            image[place] = result[spot] = ("place", i)
    return Axes([image, kernel], [result], "sum")


def _indexing(node: Node, picked: Value) -> tuple[list[Hashable], Letters, Letters, Letters]:
    """The letters of a gather's or a scatter's table, indices and elements, and those indexed."""
    table, indices = node.inputs[:2]
    window_axes, dropped, indexed, *batching = node.op.params["dimension_numbers"]
    paired = dict(zip(*batching, strict=True))
    lookups: list[Hashable] = [("lookup", axis) for axis in range(rank(indices) - 1)]
    letters: list[Hashable] = [None] * rank(table)
    windows = [axis for axis in range(rank(table)) if axis not in {*dropped, *paired}]
    for axis, at in zip(windows, window_axes, strict=True):
        if axis not in indexed and table.type.shape[axis] == picked.type.shape[at]:
            letters[axis] = axis
    for axis, at in paired.items():
        letters[axis] = lookups[at]
    entries = [int(axis) for axis in dropped if axis in indexed]
    for axis in entries:
        letters[axis] = axis
    within, lookup = (letters[axis] for axis in windows), iter(lookups)
    result = [next(within if axis in window_axes else lookup) for axis in range(rank(picked))]
    return letters, [*lookups, None], result, entries


def gather(node: Node) -> Axes:
    """Each piece of a table's rows gives the entries that it has, and zeros for the rest."""
    table, indices, picked, entries = _indexing(node, node.outputs[0])
    return Axes([table, indices], [picked], "sum" if entries else None, indexed=entries)


def scatter(combine: str | None = None) -> Rule:
    """The rule of a scatter, whose lookups can be cut if its results can be combined."""

    def rule(node: Node) -> Axes:
        table, indices, updates, entries = _indexing(node, node.inputs[2])
        return Axes([table, indices, updates], [table], combine, indexed=entries)

    return rule


def has_separate_keys(node: Node) -> bool:
    """Whether what the node makes of each key in an array depends on no other key.

    XLA's generator, which `rbg` draws with and `unsafe_rbg` also derives keys with, serves a whole
    array from its first key.
    """
    kind = node.inputs[0].type.dtype.name
    derives = node.op.name in ("random_split", "random_fold_in")
    return kind == "key<fry>" or (kind == "key<rbg>" and derives)


def by_key(node: Node) -> Axes | None:
    """Each of an array of keys gives its own numbers, which follow its axes."""
    return leading(node) if has_separate_keys(node) else None


def fold_in(node: Node) -> Axes | None:
    """Each key with its own number."""
    return elementwise(node) if has_separate_keys(node) else None


def draw(node: Node) -> Axes | None:
    """JAX's default generator hashes each element's position, so any piece can be drawn alone."""
    is_by_position = (
        node.inputs[0].type.dtype.name == "key<fry>"
        and node.op.params.get("_partitionable", False)
        and node.outputs[0].type.size < 2**31
    )
    return alike(node) if is_by_position else by_key(node)
