"""Passes: mark what may wait in the host's memory, and order the work so that little is needed."""

import dataclasses
import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence

from placement.devices import Place, home
from placement.ir import ops
from placement.ir.graph import Graph, Node, Offload, Phase, Port, Role, Value
from placement.ir.primitives import FUSIBLE, every_node
from placement.ir.rewrite import redefined, with_inputs
from placement.options import Options

WEIGHTS = (Role.PARAMETER, Role.FROZEN)
# A result of at most this many elements, such as a key or a count, is not worth putting off.
_FEW = 64


def is_cpu(place: Place | None) -> bool:
    """Whether a place's own memory is the host's."""
    return place is not None and home(place).device_type == "cpu"


def offloads(graph: Graph, options: Options) -> bool:
    """Whether anything is to be offloaded, or may be."""
    return bool(options.offload or insists(graph) or streamed_inputs(graph, options))


def insists(graph: Graph) -> bool:
    """Whether the model itself puts something in the host's memory."""
    ports = (*graph.inputs, *graph.outputs)
    return any(p.on_host for p in ports) or any(n.op is ops.TO_HOST for n in every_node(graph))


def streamed_inputs(graph: Graph, options: Options) -> set[Value]:
    """The inputs that may be fetched as they are needed. The graph need not be placed yet."""
    replaced = set(graph.replaced.values())

    def is_streamed(port: Port) -> bool:
        if port.on_host is not None or port.value.offload:
            return bool(port.on_host or port.value.offload)
        if port.role is Role.OPTIMIZER:
            return "optimizer" in options.offload and port.value in replaced
        return port.role in WEIGHTS and "parameters" in options.offload

    return {port.value for port in graph.inputs if is_streamed(port)} | _tagged(graph, options)


def _tagged(graph: Graph, options: Options) -> set[Value]:
    """Under a limit, the weights that are on a CPU and are read on a GPU."""
    if options.memory_limit is None:
        return set()
    on_cpus = (p.value for p in graph.inputs if p.role in WEIGHTS and is_cpu(p.place))
    return {value for value in on_cpus if _is_read_elsewhere(graph, value)}


def _is_read_elsewhere(graph: Graph, value: Value) -> bool:
    """Whether a GPU reads it, or what is made from it alone."""
    return any(
        any(each.place and not is_cpu(each.place) for each in every_node(graph.with_nodes([node])))
        or (len(node.reads) == 1 and any(_is_read_elsewhere(graph, v) for v in node.outputs))
        for node in graph.readers.get(value, ())
    )


def with_derived(graph: Graph, weights: Collection[Value]) -> set[Value]:
    """The weights, and the arrays that are made from them alone, such as casts."""
    found = set(weights)
    for node in graph.nodes:
        arrays = [value for value in node.reads if value.type.shape]
        if arrays and found.issuperset(arrays) and not node.bodies:
            found.update(value for value in node.outputs if value.type.shape)
    return found


def recast_weights(graph: Graph, options: Options) -> list[Sequence[Value]]:
    """The casts and views of fetched weights. Backward makes its own, so that none is stored."""
    weights = with_derived(graph, streamed_inputs(graph, options))
    cheap = (n for n in graph.nodes if n.phase is Phase.FORWARD and n.op.name in FUSIBLE)
    return [node.outputs for node in cheap if weights.issuperset(node.outputs)]


def in_order_of_need(graph: Graph, options: Options) -> Graph:
    """Pass: the graph with work that reads no batch put off until its result is needed.

    A model may cast all its weights before it uses any, and an optimiser takes each of its steps
    for all parameters in turn. Afterwards one parameter is dealt with at a time. The gradient of
    such a cast goes the other way: it is taken as soon as it can be.
    """
    weights = streamed_inputs(graph, options)
    batch = {p.value for p in graph.inputs if p.value.type.shape and p.role not in WEIGHTS}
    batch -= weights
    lazy: set[Node] = set()
    for node in graph.nodes:
        is_free = node.phase is Phase.UPDATE or batch.isdisjoint(node.inputs)
        if not is_free or node.op.has_effects or node.bodies:
            batch.update(node.outputs)
        elif any(v.type.size > _FEW for v in node.outputs) or any(
            v in weights or graph.producers.get(v) in lazy for v in node.inputs
        ):
            lazy.add(node)

    sizes = {value.type.size for value in weights}
    prompt = {
        node.inputs[0]: node
        for node in graph.nodes
        if node not in lazy and is_conversion(graph, node) and node.inputs[0].type.size in sizes
    }

    nodes: list[Node] = []
    for _, stretch in itertools.groupby(graph.nodes, lambda node: node.phase):
        left = dict.fromkeys(stretch)
        read = {value for node in left for value in node.inputs}
        last = [node for node in left if node in lazy and read.isdisjoint(node.outputs)]
        for node in [*(node for node in left if node not in lazy), *last]:
            pending = [node]
            while pending:
                if (each := pending.pop()) in left:
                    nodes += _depth_first(graph, each, left)
                    pending += [prompt[v] for v in reversed(each.outputs) if v in prompt]
    return graph.with_nodes(nodes)


def is_conversion(graph: Graph, node: Node) -> bool:
    """Whether it is all that is done with a result of the backward pass, as a cast may be."""
    maker = graph.producers.get(node.inputs[0]) if len(node.inputs) == 1 else None
    return (
        maker is not None
        and maker.phase is node.phase is Phase.BACKWARD
        and node.op.name in FUSIBLE
        and len(graph.readers[node.inputs[0]]) == 1
    )


def _depth_first(graph: Graph, root: Node, left: dict[Node, None]) -> Iterator[Node]:
    """`root`, after those of the nodes that are `left` that it needs. They are taken out."""
    path = [(root, iter(root.inputs))]
    while path:
        makers = map(graph.producers.get, path[-1][1])
        if maker := next((each for each in makers if each in left), None):
            path.append((maker, iter(maker.inputs)))
        else:
            del left[path[-1][0]]
            yield path.pop()[0]


def mark_offloads(graph: Graph, options: Options) -> Graph:
    """Pass: the graph with `Value.offload` set. Its crossings are marked."""
    given = streamed_inputs(graph, options)
    weights = with_derived(graph, given)
    weights.update(port.value for port in graph.outputs if port.on_host)
    weights.update(graph.outputs[at].value for at, old in graph.replaced.items() if old in given)
    marks = dict.fromkeys(weights, Offload.WEIGHT)
    shapes = {value.type.shape for value in weights}  # Those of a gradient's terms, too.
    stores_gradients = "parameters" in options.offload or bool(_tagged(graph, options))
    for node in graph.nodes:
        for value in filter(lambda each: each.type.shape, node.outputs):
            read_in = {reader.phase for reader in graph.readers.get(value, ())}
            if node.phase is not Phase.FORWARD:
                is_gradient = (
                    value.is_gradient or Phase.UPDATE in read_in or value.type.shape in shapes
                )
                if is_gradient and stores_gradients:
                    marks[value] = Offload.WEIGHT
            elif not read_in.isdisjoint((Phase.BACKWARD, Phase.RECOMPUTE)):
                if is_sent_to_host(graph, value):
                    marks[value] = Offload.SAVED
                elif "activations" in options.offload:
                    marks.setdefault(value, Offload.ACTIVATION)
    # A copy or a total is made anew from its source, whose mark it gets.
    for node in reversed(graph.nodes):
        if node.op in ops.MOVES and node.outputs[0] in marks and node.inputs[0] in graph.producers:
            marks.setdefault(node.inputs[0], marks[node.outputs[0]])

    def marked(values: Iterable[Value]) -> dict[Value, Value]:
        return {
            v: dataclasses.replace(v, offload=marks[v])
            for v in values
            if marks.get(v, v.offload) is not v.offload
        }

    graph = redefined(graph, marked(graph.producers))
    return with_inputs(graph, marked(port.value for port in graph.inputs))


def is_sent_to_host(graph: Graph, value: Value) -> bool:
    """Whether the model put a value, or each of its slices, in the host's memory."""
    node = graph.producers.get(value)
    if node is not None and node.op.name == "scan":
        (body,) = node.bodies
        return is_sent_to_host(body, body.outputs[node.outputs.index(value)].value)
    if node is not None and node.op.name == ops.CONSTRAINT.name:
        return is_sent_to_host(graph, node.inputs[0])
    return node is not None and node.op is ops.TO_HOST
