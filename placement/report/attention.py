"""Finding plain attention whose scores take much of a GPU's memory."""

import math
from collections.abc import Iterator

from placement.compiler.plan import Run
from placement.cost.forecast import Forecast
from placement.cost.topology import device_in
from placement.devices import Context, home
from placement.errors import Finding
from placement.ir import primitives
from placement.ir.fused import HEAD_MULTIPLE, WIDEST_HEAD, fuses_heads
from placement.ir.graph import Graph, Node, Value
from placement.ir.primitives import FUSIBLE_OR_TRANSPOSE
from placement.util.text import size

# Scores, their exponentials and their gradients are alive together, so this is half of a peak.
_SHARE = 1 / 6


def plain_attention(forecast: Forecast) -> Iterator[tuple[float, Finding]]:
    """A finding for the GPU on which they take the largest share."""
    runs = (each for each in forecast.plan.step if isinstance(each, Run))
    found = []
    for segment, device in {run.segment: home(run.device) for run in runs}.items():
        if device.device_type == "gpu" and (scores := list(_scores(segment.local))):
            largest, _, width = max(scores, key=lambda each: each[0].outputs[0].type.nbytes)
            kept = sum(node.outputs[0].type.nbytes * times for node, times, _ in scores)
            held = max(kept, largest.outputs[0].type.nbytes)
            found.append((held / forecast.peaks[device].total(), held, device, largest, width))
    if found and max(each[0] for each in found) >= _SHARE:
        _, held, device, node, width = max(found, key=lambda each: each[0])
        message = (
            f"Attention's scores, {node.outputs[0].type} from {node.origin}, take at least "
            f"{size(held)} on {device}. XLA does not fuse plain attention. "
        )
        yield 0.0, Finding("plain_attention", message + _remedy(forecast, device, node, width))


def _remedy(forecast: Forecast, device: Context, node: Node, width: int) -> str:
    rates = device_in(forecast.topology, device).flops
    if not node.origin.source:
        lack = "a symbol has no operator for it"
    elif rates.get("bfloat16", 0) < rates.get("float16", 0):  # The two came with Ampere.
        lack = "this card is too old for it"
    elif not fuses_heads(width):
        lack = f"not for heads {width} wide: only for multiples of {HEAD_MULTIPLE}, "
        lack += f"up to {WIDEST_HEAD}"
    else:
        return (
            'In 16 bits, jax.nn.dot_product_attention(..., implementation="cudnn") stores no '
            "scores, and its report needs no GPU either."
        )
    return f"cuDNN does, but {lack}. The scores grow with the square of the sequence's length."


def _scores(graph: Graph) -> Iterator[tuple[Node, int, int]]:
    """Each softmax's exponential of scores, how many the graph returns, and its heads' width."""
    for node in graph.nodes:
        if node.op.name == "exp" and (width := _head_width(graph, node.inputs[0])):
            yield node, int(_is_kept(graph, node.outputs[0])), width
        for body, turns in primitives.bodies_run(node) if node.bodies else ():
            yield from ((inner, times * turns, width) for inner, times, width in _scores(body))


def _is_kept(graph: Graph, value: Value) -> bool:
    """Whether the graph returns it, or as much that is made from it element by element."""
    readers = (n for n in graph.readers.get(value, ()) if n.op.name in FUSIBLE_OR_TRANSPOSE)
    made = (each for node in readers for each in node.outputs if each.type.size == value.type.size)
    return value in graph.returned or any(_is_kept(graph, each) for each in made)


def _head_width(graph: Graph, value: Value) -> int:
    """If it is made element by element from a batch of large products, their depth; else 0."""
    pending, seen = [value], {value}
    while pending:
        if (node := graph.producers.get(pending.pop())) is None:
            continue
        if node.op.name == "dot_general" and node.op.params["dimension_numbers"][1][0]:
            summed = node.op.params["dimension_numbers"][0][0]
            is_large = all(2 * each.type.size <= value.type.size for each in node.inputs)
            return is_large * math.prod(node.inputs[0].type.shape[axis] for axis in summed)
        if node.op.name in FUSIBLE_OR_TRANSPOSE:
            new = [v for v in node.reads if v.type.size == value.type.size and v not in seen]
            seen.update(new)
            pending += new
    return 0
