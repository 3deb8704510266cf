"""Pass: spell `x[arange(n), labels]` so that each row is seen to read only itself.

JAX traces it as a lookup in the whole of `x` by two columns of indices. When one column is just the
row number, the lookup is the same as one that pairs that axis of `x` with the indices' own.
"""

import numpy as np

from placement.graph import ops
from placement.graph.ir import Graph, Node, Value


def pair_own_rows(graph: Graph) -> Graph:
    """The graph with such gathers, and the scatters that are their gradients, rewritten."""
    return graph.with_nodes(new for node in graph.nodes for new in _paired(graph, node) or [node])


def _paired(graph: Graph, node: Node) -> list[Node] | None:
    if node.op.name not in ("gather", "scatter-add", "scatter"):
        return None
    table, indices, *rest = node.inputs
    numbers = node.op.params["dimension_numbers"]
    window, dropped, indexed, paired, _ = numbers
    joined = graph.producers.get(indices)
    if (
        paired
        or not joined
        or joined.op.name != "concatenate"
        or len(joined.inputs) != len(indexed)
    ):
        return None
    if joined.op.params["dimension"] != len(indices.type.shape) - 1 or len(indexed) < 2:
        return None
    for column, axis in zip(joined.inputs, indexed, strict=True):
        along = _counts_along(graph, column)
        if (
            along is None
            or axis not in dropped
            or column.type.shape[along] != table.type.shape[axis]
        ):
            continue
        others = tuple(v for v, at in zip(joined.inputs, indexed, strict=True) if at != axis)
        fewer = Value(indices.type._replace(shape=(*indices.type.shape[:-1], len(others))))
        dropped, indexed = (tuple(a for a in axes if a != axis) for axes in (dropped, indexed))
        numbers = type(numbers)(window, dropped, indexed, (axis,), (along,))
        op = ops.with_params(node.op, dimension_numbers=numbers)
        return [
            node.but(op=joined.op, inputs=others, outputs=(fewer,), bodies=()),
            node.but(op=op, inputs=(table, fewer, *rest)),
        ]
    return None


def _counts_along(graph: Graph, value: Value) -> int | None:
    """The axis along which `value` is 0, 1, 2 and so on, whatever its other indices are."""
    if value.literal is not None:
        numbers = np.asarray(value.literal)
        return 0 if np.array_equal(numbers, np.arange(numbers.size)) else None
    node = graph.producers.get(value)
    if node is None:
        return None
    if node.op.name == "iota":
        return int(node.op.params["dimension"])
    if node.op.name == "convert_element_type":
        return _counts_along(graph, node.inputs[0])
    if node.op.name == "broadcast_in_dim":
        along = _counts_along(graph, node.inputs[0])
        if along is not None and node.inputs[0].type.shape[along] > 1:
            return int(node.op.params["broadcast_dimensions"][along])
    if node.op.name == "select_n":  # JAX wraps negative indices, of which a count has none.
        test = graph.producers.get(node.inputs[0])
        if test and test.op.name == "lt" and test.inputs[0] is node.inputs[1]:
            return (
                _counts_along(graph, node.inputs[1])
                if ops.is_zeros(graph, test.inputs[1])
                else None
            )
    return None
