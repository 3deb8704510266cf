"""A loop that spans places, as an instruction with the plan of one turn."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from placement.compiler.pipeline.holdings import Holdings, source_of
from placement.compiler.plan import Instruction, Loop, Plan, Run
from placement.compiler.simplify.dce import prune
from placement.devices import Site
from placement.ir import ops
from placement.ir.graph import Alias, Graph, Lifetime, Node, Phase, Port, Role, Value
from placement.ir.rewrite import with_inputs
from placement.options import Options

Planner: TypeAlias = Callable[[Graph, Options, Mapping[Value, int | None]], Plan]


def spans_places(node: Node) -> bool:
    """Whether it is a loop that the host has to drive."""
    if node.op.name != "loop":
        return False
    (body,) = node.bodies
    if node.op.params.get("fetches"):
        return True
    return len({each.place for each in body.nodes}) > 1 or any(map(spans_places, body.nodes))


def stamp_loop(
    graph: Graph, node: Node, holdings: Holdings, options: Options, planner: Planner
) -> None:
    """Plan a turn. What it would copy of its constants is copied once, before the loop."""
    body, axes = _turn(node), node.op.params.get("batch_axes", ())
    outer = ops.loop_parts(node, list(zip(body.inputs, node.inputs, strict=True)))[0]
    marks = ((port.value, value.offload) for port, value in outer if value.offload)
    body = with_inputs(body, {v: dataclasses.replace(v, offload=mark) for v, mark in marks})
    given = zip((port.value for port in body.inputs), axes, strict=False)
    batch = {value: at for value, at in given if at is not None and value in body.readers}
    count = options.microbatches if batch else 1
    # What these choose has been chosen for the whole graph, bodies and all.
    settled: dict[str, Any] = dict.fromkeys(("recompute", "shardings", "offload"))
    once = dataclasses.replace(options, microbatches=count, shard_optimizer=None, **settled)
    turn = planner(body, once, batch)

    sources = {p.value: source_of(graph, v) for p, v in zip(turn.inputs, node.inputs, strict=True)}
    consts, carries = ops.loop_parts(node, turn.inputs)
    for copy in turn.setup:
        for sent, received in zip(copy.inputs, copy.outputs, strict=True):
            sources[received] = sources[sent]
            consts.append(Port(received, sent.name, Role.FROZEN, place=copy.device))
    read = {value for each in turn.step for value in each.inputs}
    consts = [port for port in consts if port.value in read]
    # Every process reads the predicate, so each has a carry for its own copy.
    for mirror in turn.outputs[len(carries) :]:
        carries.append(carries[0]._replace(value=mirror.value.twin(), place=mirror.place))
        sources[carries[-1].value] = sources[carries[0].value]

    inputs = [holdings.whole(sources[port.value], port.site) for port in (*consts, *carries)]
    for position, value in enumerate(ops.loop_parts(node, node.inputs)[1]):
        if not (_is_own(graph, value) and _is_own(graph, source_of(graph, value))):
            at = len(consts) + position
            inputs[at] = _duplicate(inputs[at], carries[position].site, node, holdings)
    turn = dataclasses.replace(
        turn,
        inputs=(*consts, *carries),
        setup=(),
        step=tuple(_adopted(each, node.phase, holdings) for each in turn.step),
    )
    likes = (*node.outputs, *(port.value for port in turn.outputs[len(node.outputs) :]))
    outputs = tuple(v.sharded(p.value.spec) for v, p in zip(likes, turn.outputs, strict=True))
    for value, result, port in zip(node.outputs, outputs, turn.outputs, strict=False):
        holdings.wholes[value] = {port.site: result}
    length = node.op.params.get("length")
    holdings.add([Loop(turn, tuple(inputs), outputs, node.phase, node.origin, length)])


def _turn(node: Node) -> Graph:
    """The body as a forward pass, in which each carry is donated and has a buffer of its own."""
    (body,) = node.bodies
    consts, carries = ops.loop_parts(node, body.inputs)
    inputs = [port._replace(role=Role.FROZEN, place=port.site) for port in consts]
    nodes = [each.but(phase=Phase.FORWARD) for each in body.nodes]
    taken, outputs = {port.value for port in body.inputs}, list[Port]()
    for old, port in zip(carries, body.outputs, strict=True):
        value, is_predicate = port.value, not outputs and "length" not in node.op.params
        if value in taken or value.literal is not None:
            value = old.value.twin()
            nodes.append(Node(ops.CARRY, (port.value,), (value,), node.origin, place=old.site))
        taken.add(value)
        role, alias = Role.DATA if is_predicate else Role.STATE, Alias("input", len(inputs))
        outputs.append(Port(value, old.name, role, place=old.site, alias=alias))
        inputs.append(old._replace(place=old.site, lifetime=Lifetime.DONATED))
    return prune(Graph(tuple(inputs), tuple(nodes), tuple(outputs)))


def _adopted(each: Instruction, phase: Phase, holdings: Holdings) -> Instruction:
    """An instruction of a turn, in the loop's phase and with the whole plan's segments."""
    if isinstance(each, Run):
        each = each._replace(segment=holdings.segments.of(each.segment.graph, each.device))
    elif isinstance(each, Loop):
        step = tuple(_adopted(inner, phase, holdings) for inner in each.turn.step)
        each = each._replace(turn=dataclasses.replace(each.turn, step=step))
    return each._replace(phase=phase)


def _is_own(graph: Graph, value: Value) -> bool:
    """Whether its one reader may overwrite it."""
    is_made = value in graph.producers and value not in graph.returned
    return is_made and len(graph.readers[value]) == 1


def _duplicate(value: Value, device: Site, cause: Node, holdings: Holdings) -> Value:
    node = Node(ops.CARRY, (value,), (value.twin(),), cause.origin, cause.phase, device)
    segment = holdings.segments.of(Graph((Port(value),), (node,), (Port(node.outputs[0]),)), device)
    holdings.add([Run(segment, device, node.inputs, node.outputs, node.phase, (node.origin,))])
    return node.outputs[0]
