"""Choosing the dimensions that the `model` axis splits.

A product that makes a split dimension needs no communication, and one that sums over it ends with
an all-reduce. So each dimension has a benefit, the FLOPs that it divides, and a cost, the bytes
summed forward and backward. Taking the best first, and never two of one array, gives a transformer
Megatron's pairing, and an MLP or a convnet every other layer's features.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence

from placement.compiler.sharding.dimensions import Dimension, Dimensions, letters
from placement.ir import primitives
from placement.ir.graph import Node, Phase, Value

_LAYERS = ("dot_general", "conv_general_dilated")


def example_dimensions(
    nodes: Iterable[Node], dimensions: Dimensions, has_batch: Callable[[Value], bool]
) -> set[Dimension]:
    """Those along which a layer applies one weight again and again, such as the sequence.

    A table of positions has such a dimension, but splitting it would leave every layer whole.
    """
    found: set[Dimension] = set()
    for node in nodes:
        if node.phase is Phase.FORWARD and node.op.name in _LAYERS:
            weights = [value for value in node.inputs if not has_batch(value)]
            if len(weights) == 1:
                found |= set(dimensions.of(node.outputs[0])) - set(dimensions.of(weights[0]))
    return found


def split_dimensions(
    nodes: Iterable[tuple[Node, int]],
    dimensions: Dimensions,
    candidates: Collection[Dimension],
    taken: Collection[Dimension],
    arrays: Iterable[Sequence[Dimension]],
) -> list[Dimension]:
    """Those of the `candidates` to split.

    Args:
        nodes: Each with its turns.
        taken: The dimensions that annotations split.
        arrays: The dimensions of each array.
    """
    benefits, costs = Counter[Dimension](), Counter[Dimension]()
    summed: set[tuple[Dimension, Value]] = set()
    for node, turns in nodes:
        is_product = node.op.name in primitives.PRODUCTS
        if node.phase is not Phase.FORWARD or not (is_product or node.op.name == "gather"):
            continue
        values = [value for value in (*node.inputs, *node.outputs) if value.literal is None]
        # A lookup has no FLOPs, but its table is worth splitting for its size.
        looked_up = set(dimensions.of(node.inputs[0])).difference(dimensions.of(node.outputs[0]))
        for dimension in _divisible(node, dimensions) if is_product else looked_up:
            benefits[dimension] += turns * primitives.flops(node) + 1
            # The result is summed if it lacks the dimension, and so is an operand's gradient.
            for value in values:
                if dimension not in dimensions.of(value) and (dimension, value) not in summed:
                    summed.add((dimension, value))
                    costs[dimension] += turns * value.type.nbytes

    neighbours: dict[Dimension, set[Dimension]] = defaultdict(set)
    for array in arrays:
        for axis, dimension in enumerate(array):
            neighbours[dimension].update((*array[:axis], *array[axis + 1 :]))
    chosen = dict.fromkeys(taken)
    for each in sorted(benefits, key=lambda each: costs[each] / benefits[each]):
        if each in candidates and neighbours[each].isdisjoint((each, *chosen)):
            chosen[each] = None
    return [each for each in chosen if each not in taken]


def _divisible(node: Node, dimensions: Dimensions) -> set[Dimension]:
    """Those along which its work can be shared out. A convolution's window is not one."""
    if (axes := letters(node)) is None:
        return set()
    pairs = zip((*node.inputs, *node.outputs), (*axes.inputs, *axes.outputs), strict=True)
    return {
        dimension
        for value, spelling in pairs
        if value.literal is None
        for dimension, letter in zip(dimensions.of(value), spelling, strict=False)
        if letter is not None
    }
