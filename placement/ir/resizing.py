"""The parameters of a node that must change for it to compute a piece of its result.

A rule takes the whole node, and the same node with the piece's inputs and outputs.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from placement.ir.graph import Node

Rule: TypeAlias = Callable[[Node, Node], dict[str, Any]]


def shape(key: str) -> Rule:
    """The rule of a node that has its result's shape as a parameter."""
    return lambda node, piece: {key: piece.outputs[0].type.shape}


def draw(node: Node, piece: Node) -> dict[str, Any]:
    """The shape that each key gives."""
    return {"shape": piece.outputs[0].type.shape[len(piece.inputs[0].type.shape) :]}


def split(node: Node, piece: Node) -> dict[str, Any]:
    """The sizes of the results."""
    return {"sizes": tuple(value.type.shape[node.op.params["axis"]] for value in piece.outputs)}


def sliced(node: Node, piece: Node) -> dict[str, Any]:
    """The bounds shrink with the input."""
    keys = ("start_indices", "limit_indices")
    return {key: _scaled(node.op.params[key], node.inputs, piece.inputs) for key in keys}


def padded(node: Node, piece: Node) -> dict[str, Any]:
    """The padding shrinks with the result, since the input may be empty."""
    columns = zip(*node.op.params["padding_config"], strict=True)
    scaled = (_scaled(column, node.outputs, piece.outputs) for column in columns)
    return {"padding_config": tuple(zip(*scaled, strict=True))}


def gather(node: Node, piece: Node) -> dict[str, Any]:
    """A window that takes an axis whole still does."""
    sizes = zip(node.op.params["slice_sizes"], piece.inputs[0].type.shape, strict=True)
    return {"slice_sizes": tuple(map(min, sizes))}


def convolution(node: Node, piece: Node) -> dict[str, Any]:
    """A depthwise convolution, or its kernel's gradient, has a group for each channel left."""
    image, kernel, _ = node.op.params["dimension_numbers"]
    if (groups := node.op.params["batch_group_count"]) > 1:
        whole, left = (each.inputs[0].type.shape[image[0]] for each in (node, piece))
        return {"batch_group_count": groups * left // whole}
    channels, depth = piece.inputs[0].type.shape[image[1]], piece.inputs[1].type.shape[kernel[1]]
    groups = channels // depth if depth else 1
    return (
        {} if groups == node.op.params["feature_group_count"] else {"feature_group_count": groups}
    )


def _scaled(sizes: Sequence[int], whole: Sequence[Any], piece: Sequence[Any]) -> tuple[int, ...]:
    axes = zip(sizes, whole[0].type.shape, piece[0].type.shape, strict=True)
    return tuple(size * new // old if old else size for size, old, new in axes)
