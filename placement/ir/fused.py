"""Rules for fused kernels: cuDNN's attention, ragged and scaled products, and Pallas."""

import math
from collections.abc import Hashable
from typing import NamedTuple

from placement.ir import axes
from placement.ir.axes import Axes, Letters, rank
from placement.ir.graph import Node, Value

_HEADS_FIRST = 1  # cuDNN's layout BNTH, as against BTNH.
# Positions among the inputs of attention, unless it is in eight bits.
_BIAS, _QUERY_OFFSETS, _PAGES = 3, 6, 8


class Estimate(NamedTuple):
    """What a kernel's author says that it costs."""

    flops: int
    transcendentals: int
    nbytes: int


def estimate(node: Node) -> Estimate | None:
    """The node's own `cost_estimate`, or its share of that if it computes only a piece."""
    given, whole = node.op.params.get("cost_estimate"), node.op.params.get("out_avals")
    if given is None:
        return None
    share, size = (node.outputs[0].type.size, whole[0].size) if whole else (1, 1)
    figures = given.flops, given.transcendentals, given.bytes_accessed
    return Estimate(*(figure * share // max(1, size) for figure in figures))


def estimated_flops(node: Node) -> int:
    """Those of its estimate. Without one, `primitives.has_known_cost` is false."""
    given = estimate(node)
    return given.flops if given else 0


def grid_axes(node: Node) -> Axes | None:
    """The axes of a Pallas call's grid along which its programs are independent."""
    letters = node.op.params.get("_grid_letters")
    return Axes(letters[: len(node.inputs)], letters[len(node.inputs) :]) if letters else None


def _is_eight_bit(node: Node) -> bool:
    return "use_causal_mask" in node.op.params


def _head_and_time(node: Node) -> tuple[int, int]:
    return (1, 2) if node.op.params["layout"] == _HEADS_FIRST else (2, 1)


def attention_axes(node: Node) -> Axes | None:
    """Examples are apart, and so are the groups of heads that share keys."""
    params, (query, key) = node.op.params, node.inputs[:2]
    head, _ = _head_and_time(node)
    batch, heads = query.type.shape[0], query.type.shape[head]
    by_head, biases = False, []
    if not _is_eight_bit(node):
        # Dropout goes by position, and packed or paged sequences by offsets into the whole batch.
        if params["dropout_rate"] or any(
            node.inputs[i].type.size for i in (_QUERY_OFFSETS, _PAGES)
        ):
            return None
        by_head = params["mask_type"].name != "ALIBI"
        biases = [_BIAS]

    def letters(position: int, value: Value) -> Letters:
        shape, found = value.type.shape, list[Hashable]([None] * rank(value))
        if shape[:1] == (batch,):
            found[0] = "batch"
        # A bias, its gradient and the softmax's statistics have their heads second in any layout.
        axis = 1 if position in biases or len(shape) == 3 else head
        if by_head and len(shape) > 2 and shape[axis] in (heads, key.type.shape[head]):
            found[axis] = "head"
        return found

    inputs = [letters(*each) for each in enumerate(node.inputs)]
    outputs = [letters(*each) for each in enumerate(node.outputs)]
    # What has no batch is the gradient of a shared bias or, in eight bits, a largest magnitude.
    grouped = ["head"] * (key.type.shape[head] != heads)
    return Axes(inputs, outputs, "max" if _is_eight_bit(node) else "sum", grouped=grouped)


def _attention_flops(node: Node, with_keys: int, with_values: int) -> int:
    """Those of so many products as wide as a key, and as a value, over the pairs not masked."""
    params, (query, key, value) = node.op.params, (v.type.shape for v in node.inputs[:3])
    head, time = _head_and_time(node)
    queries, keys = query[time], key[time]
    if _is_eight_bit(node):
        is_causal = params["use_causal_mask"]
    else:
        is_causal = "CAUSAL" in params["mask_type"].name
        if (pages := node.inputs[_PAGES].type).size:
            keys *= pages.shape[2]
    seen = min(keys, params.get("sliding_window_length") or keys)
    ramp = min(queries, seen) if is_causal or seen < keys else 0
    pairs = ramp * (ramp + 1) // 2 + (queries - ramp) * seen
    return 2 * query[0] * query[head] * pairs * (with_keys * query[3] + with_values * value[3])


def attention_flops(node: Node) -> int:
    """The scores, and their product with the values."""
    return _attention_flops(node, 1, 1)


def attention_gradient_flops(node: Node) -> int:
    """The scores again, and two products for each of the forward pass's."""
    return _attention_flops(node, 3, 2)


def ragged_axes(node: Node) -> Axes | None:
    """Those of a product, but for the ragged axis and the groups, which the sizes describe."""
    numbers, sizes = node.op.params["ragged_dot_dimension_numbers"], node.inputs[2]
    (left, right), result = axes.product(node.inputs[:2], numbers.dot_dimension_numbers)
    fixed = {left[axis] for axis in numbers.lhs_ragged_dimensions}
    grouped = {right[axis] for axis in numbers.rhs_group_dimensions}
    # If the ragged axis is summed over, the result has an axis for the groups instead.
    result = [None] * fixed.isdisjoint(result) + [each for each in result if each not in grouped]
    batches = [left[axis] for axis in numbers.dot_dimension_numbers[1][0]]
    if rank(sizes) > 1 and (rank(sizes) != len(batches) + 1 or not fixed.isdisjoint(batches)):
        return None
    spellings = [
        [None if each in fixed | grouped else each for each in spelling]
        for spelling in (left, right, [*batches[: rank(sizes) - 1], None], result)
    ]
    return Axes(spellings[:3], spellings[3:], "sum")


def ragged_flops(node: Node) -> int:
    """Each element of the left operand meets one group's columns."""
    numbers = node.op.params["ragged_dot_dimension_numbers"]
    (_, contracted), (_, batched) = numbers.dot_dimension_numbers
    others = {*contracted, *batched, *numbers.rhs_group_dimensions}
    columns = (size for axis, size in enumerate(node.inputs[1].type.shape) if axis not in others)
    return 2 * node.inputs[0].type.size * math.prod(columns)


def scaled_axes(node: Node) -> Axes:
    """Each operand has scales, with one for each block of the axes that are summed over."""
    # `jax.nn.scaled_matmul` has no such parameter: its operands are BMK and BNK.
    numbers = node.op.params.get("dimension_numbers", (((2,), (2,)), ((0,), (0,))))
    operands, result = axes.product(node.inputs[:2], numbers)
    inputs = [[each if each in result else None for each in spelling] for spelling in operands]
    return Axes(inputs * 2, [result])


def scaled_matmul_flops(node: Node) -> int:
    """A product over the last axis."""
    return 2 * node.outputs[0].type.size * node.inputs[0].type.shape[-1]


# cuDNN has attention for heads whose width is a multiple of the first, up to the second.
HEAD_MULTIPLE, WIDEST_HEAD = 8, 256


def fuses_heads(width: int) -> bool:
    """Whether cuDNN has attention for heads this wide."""
    return width % HEAD_MULTIPLE == 0 and width <= WIDEST_HEAD
