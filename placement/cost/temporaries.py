"""An estimate of the scratch memory that XLA's CPU compiler gives a segment."""

import math
from collections import Counter

from placement.compiler.cpu.convolutions import CHUNK
from placement.devices import home
from placement.ir import per_part
from placement.ir.graph import Graph, Node, Phase, Value
from placement.ir.primitives import FUSIBLE, VIEWS, Kind, of_kind

# These compute their fusible operands on the fly.
_FUSING = FUSIBLE | of_kind(Kind.MOVE)


def temporary_bytes(graph: Graph) -> int:
    """The most that running `graph` holds at once, beyond its inputs and outputs."""
    stored = stored_values(graph)
    last_read = last_reads(graph, stored)
    ending = Counter[int]()
    unwritten = Counter(value.type.nbytes for value in graph.returned if value in graph.producers)
    early = {node: node.inputs[0].type.nbytes for node in graph.nodes if _is_kernel_gradient(node)}
    pools = (node for node in graph.nodes if node.op.name == "select_and_scatter_add")
    early |= {node: node.inputs[1].type.nbytes for node in pools if _is_on_cpu(node)}
    live = most = sum(early.values())
    for index, node in enumerate(graph.nodes):
        live -= early.get(node, 0)
        made = 0
        for value in node.outputs:
            if value in stored and value not in graph.returned:
                made += value.type.nbytes
                ending[last_read.get(value, index)] += value.type.nbytes
        # A fused loop writes over an operand that it is the last to read.
        overwritten = min(made, ending[index]) if node.op.name in FUSIBLE else 0
        # Until an output is written, XLA lends its buffer to any temporary that fits in it.
        largest = max((v.type.nbytes for v in (*node.inputs, *node.outputs)), default=0)
        lent = sum(size * count for size, count in unwritten.items() if size >= largest)
        most = max(most, live + made - overwritten + _inner_bytes(node) - lent)
        unwritten.subtract(v.type.nbytes for v in node.outputs if v in graph.returned)
        live += made - ending[index]
    return most


def stored_values(graph: Graph) -> set[Value]:
    """The results that get a buffer of their own."""
    wanted = set(graph.returned)
    stored = set()
    for node in reversed(graph.nodes):
        name = node.op.name
        if name in VIEWS and graph.returned.isdisjoint(node.outputs):
            if not wanted.isdisjoint(node.outputs):
                wanted.update(node.inputs)
            continue
        if name in _FUSING:
            stored.update(wanted.intersection(node.outputs))
        else:
            stored.update(node.outputs)
            wanted.update(node.inputs)
    return stored


def last_reads(graph: Graph, stored: set[Value]) -> dict[Value, int]:
    """When each value is last read. A node with no buffer runs as late as its own readers do."""
    last: dict[Value, int] = {}
    for index, node in reversed(list(enumerate(graph.nodes))):
        runs = max([index, *(last.get(value, 0) for value in node.outputs if value not in stored)])
        for value in node.inputs:
            last[value] = max(runs, last.get(value, 0))
    return last


def _is_kernel_gradient(node: Node) -> bool:
    """Whether it is a convolution over the batch, whose image XLA rearranges well in advance."""
    if node.op.name != "conv_general_dilated" or node.phase is not Phase.BACKWARD:
        return False
    return bool(node.op.params["dimension_numbers"].lhs_spec[0] != 0)


def _is_on_cpu(node: Node) -> bool:
    return node.place is not None and home(node.place).device_type == "cpu"


def _patch_bytes(node: Node) -> int:
    """A chunk of the images at each tap of the kernel, first apart and then joined."""
    image, kernel = node.inputs[0].type, node.outputs[0].type
    params = node.op.params
    taps = math.prod(kernel.shape[axis] for axis in params["dimension_numbers"].out_spec[2:])
    pixels = min(image.size, CHUNK) // math.prod(params["rhs_dilation"])  # The layer's stride.
    return 2 * taps * pixels * int(image.dtype.itemsize)


def _inner_bytes(node: Node) -> int:
    """What a node needs only while it runs: for a loop, one turn's worth."""
    if node.op.name in ("conv_general_dilated", "select_and_scatter_add") and _is_on_cpu(node):
        # `compiler.cpu` keeps the layout from layer to layer, but pads or transposes the operands.
        operands = sum(value.type.nbytes for value in node.inputs)
        return operands + (_patch_bytes(node) if _is_kernel_gradient(node) else 0)
    if node.op.name == "tiled_convolution":  # Each pixel of a chunk has four terms, in and out.
        image, result = node.inputs[0].type, node.outputs[0].type
        share = min(1, max(CHUNK / image.size, 1 / image.shape[node.op.params["given"][0]]))
        return round(4 * share * (image.nbytes + result.nbytes))
    if node.op.name == "conv_general_dilated":
        # XLA rearranges the operands and the result into the layout that its kernel prefers.
        return sum(value.type.nbytes for value in (*node.inputs, *node.outputs))
    if node.op.name == "select_and_scatter_add":
        # Max pooling's gradient becomes a scatter, with an index for each axis of each element.
        return (len(node.outputs[0].type.shape) + 1) * sum(v.type.nbytes for v in node.inputs)
    if node.op.name in per_part.NAMES:
        return temporary_bytes(node.bodies[node.op.params["body"]])
    if node.op.name == "cond":  # A branch writes its results straight to the node's.
        return max(map(temporary_bytes, node.bodies))
    return max(
        (
            temporary_bytes(body) + sum(value.type.nbytes for value in body.returned)
            for body in node.bodies
        ),
        default=0,
    )
