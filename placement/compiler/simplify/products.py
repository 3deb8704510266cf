"""Turning a sum of thin matrix products into one product.

A weight that is read at every time step has the gradient `a1' b1 + a2' b2 + ...`. Each term writes
a whole weight-sized matrix from a few rows. Stacking the rows gives the same sum as one product.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from placement.devices import Mesh
from placement.ir import ops
from placement.ir.graph import Graph, Node, Role, Value

# The stacked operands stay alive until their product runs, so a very long sum goes in parts.
_MOST_TERMS = 64
_WEIGHTS = (Role.PARAMETER, Role.FROZEN)


def batch_products(
    graph: Graph, terms: Sequence[tuple[Value, Node]], after: dict[Node, list[Node]]
) -> list[tuple[Value, Node]]:
    """Fewer terms with the same sum. Each comes with the node that it is ready after.

    The nodes that compute the new terms are appended to `after`, under that node.
    """
    alike: dict[Hashable, list[tuple[list[Node], Node]]] = defaultdict(list)
    result = []
    for term, ready in terms:
        if chain := _thin_product(graph, term):
            types = tuple(value.type for value in chain[0].inputs)
            key = (types, *((node.op.name, node.op.key, node.place) for node in chain))
            alike[key].append((chain, ready))
        else:
            result.append((term, ready))
    for products in alike.values():
        for start in range(0, len(products), _MOST_TERMS):
            chains, readies = zip(*products[start : start + _MOST_TERMS], strict=True)
            if len(chains) == 1:
                result.append((chains[0][-1].outputs[0], readies[0]))
                continue
            nodes = _stacked(chains)
            after[readies[-1]] += nodes
            result.append((nodes[-1].outputs[0], readies[-1]))
    return result


def _thin_product(graph: Graph, term: Value) -> list[Node]:
    """The product that makes `term` and any transposition after it, if it is worth stacking."""
    chain: list[Node] = []
    value = term
    while True:
        node = graph.producers.get(value)
        if node is None or len(graph.readers[value]) > 1 or value in graph.returned:
            return []
        chain.insert(0, node)
        if node.op.name != "transpose":
            break
        value = node.inputs[0]
    is_thin = (
        node.op.name == "dot_general"
        and node.op.params["dimension_numbers"][0][0]
        and sum(operand.type.size for operand in node.inputs) < term.type.size
    )
    # Weights would be joined along their features, which a mesh may have split and must gather.
    if is_thin and isinstance(node.place, Mesh):
        is_thin = not any(_is_weight(graph, operand) for operand in node.inputs)
    return chain if is_thin else []


def _is_weight(graph: Graph, value: Value) -> bool:
    """Whether it is one, perhaps cast or transposed."""
    while (node := graph.producers.get(value)) and len(node.inputs) == 1:
        (value,) = node.inputs
    return not node and any(port.value is value and port.role in _WEIGHTS for port in graph.inputs)


def _stacked(chains: Sequence[list[Node]]) -> list[Node]:
    product, *rest = chains[-1]
    nodes = []
    for side, contracted in enumerate(product.op.params["dimension_numbers"][0]):
        parts = tuple(chain[0].inputs[side] for chain in chains)
        shape = list(parts[0].type.shape)
        shape[contracted[0]] *= len(parts)
        stack = Value(parts[0].type._replace(shape=tuple(shape)), parts[0].name)
        op = ops.concatenate(contracted[0])
        nodes.append(product.but(op=op, inputs=parts, outputs=(stack,)))
    twins: dict[Value, Value] = {}
    stacks = tuple(node.outputs[0] for node in nodes)
    nodes.append(product.cloned(twins).but(inputs=stacks))
    return nodes + [node.cloned(twins) for node in rest]
