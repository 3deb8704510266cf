"""Pass: add products that are each summed over one mesh axis first, and reduce them once.

The gradients that the query, key and value weights give their shared input are such products.
Written with the shards as an axis, they take one all-reduce on any backend, as in Megatron.
"""

from collections.abc import Iterator

import jax

from placement.compiler.simplify.dce import prune
from placement.compiler.simplify.sums import terms_of
from placement.devices import Mesh, Place
from placement.ir import ops
from placement.ir.graph import Graph, Node, Value
from placement.ir.sharding import DATA, FSDP, MODEL, spec_on, without


def sum_before_reducing(graph: Graph, place: Place | None = None) -> Graph:
    """The graph with such sums rewritten, in loops too."""
    nodes: list[Node] = []
    for node in graph.nodes:
        mesh = node.place or place
        if not isinstance(mesh, Mesh) or not (axis := _layer_axis(mesh)):
            nodes.append(node)
        elif node.op.name == "scan":
            bodies = (sum_before_reducing(body, mesh) for body in node.bodies)
            nodes.append(node.but(bodies=tuple(bodies)))
        else:
            is_sum = node.op.name == ops.SUM.name
            nodes += _reduced_once(graph, node, mesh, axis) if is_sum else [node]
    return prune(graph.with_nodes(nodes))


def _layer_axis(mesh: Mesh) -> str | None:
    """The axis that splits layers: `model`, or else the last that has no meaning of its own."""
    axes = [axis for axis, size in mesh.shape.items() if size > 1 and axis not in (DATA, FSDP)]
    return MODEL if MODEL in axes else axes[-1] if axes else None


def _reduced_once(graph: Graph, root: Node, mesh: Mesh, axis: str) -> Iterator[Node]:
    (result,), terms = root.outputs, list(terms_of(graph, root))
    products = {
        term: found for term in terms if (found := _split_product(graph, term, root, mesh, axis))
    }
    if len(products) < 2:
        yield root
        return
    partials = []
    for product, pair in products.values():
        *reshapes, product = _by_shard(product, pair, axis, mesh.shape[axis])
        yield from (*reshapes, product)
        partials.append(product.outputs[0])
    stack, total = partials[0].twin(), next(iter(products)).twin()
    yield root.but(op=ops.sum_of(partials, stack), inputs=tuple(partials), outputs=(stack,))
    op = ops.make("reduce_sum", jax.lax.reduce_sum, axes=(0,))
    yield root.but(op=op, inputs=(stack,), outputs=(total,))
    rest = (total, *(term for term in terms if term not in products))
    yield root.but(op=ops.sum_of(rest, result), inputs=rest)


def _split_product(
    graph: Graph, term: Value, root: Node, mesh: Mesh, axis: str
) -> tuple[Node, int] | None:
    """The product that makes only this term, and which pair of its summed axes `axis` splits."""
    node = graph.producers.get(term)
    if (
        not node
        or node.op.name != "dot_general"
        or (node.place, node.phase) != (root.place, root.phase)
    ):
        return None
    if len(graph.readers[term]) > 1 or term in graph.returned or len(node.reads) < 2:
        return None
    for pair, axes in enumerate(zip(*node.op.params["dimension_numbers"][0], strict=True)):
        specs = (spec_on(value, mesh)[at] for value, at in zip(node.inputs, axes, strict=True))
        if all(spec[:1] == (axis,) for spec in specs):
            return node, pair
    return None


def _by_shard(product: Node, pair: int, over: str, count: int) -> Iterator[Node]:
    """The product with a first axis for the shards, over which it is not yet summed."""
    summed, batched = product.op.params["dimension_numbers"]
    operands, new_summed, new_batched = [], [], []
    for value, own, paired in zip(product.inputs, summed, batched, strict=True):
        at, shape, spec = own[pair], value.type.shape, value.spec or ()
        shape = (*shape[:at], count, shape[at] // count, *shape[at + 1 :])
        spec = (*spec[:at], (over,), *without(spec[at:], [over]))
        operands.append(value.sharded(spec, value.type._replace(shape=shape)))
        op = ops.make("reshape", jax.lax.reshape, new_sizes=shape)
        yield product.but(op=op, inputs=(value,), outputs=(operands[-1],))
        new_summed.append(tuple(axis + (axis >= at) for axis in own))
        new_batched.append((at, *(axis + (axis > at) for axis in paired)))
    (result,) = product.outputs
    spec = ((over,), *without(result.spec or (), [over]))
    partial = result.sharded(spec, result.type._replace(shape=(count, *result.type.shape)))
    op = ops.with_params(product.op, dimension_numbers=(tuple(new_summed), tuple(new_batched)))
    yield product.but(op=op, inputs=tuple(operands), outputs=(partial,))
