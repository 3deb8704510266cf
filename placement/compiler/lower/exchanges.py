"""Exchanges as the copies that carry them out.

An exchange among n replicas is n(n-1) copies. A plan keeps it as one instruction, so that planning
does not grow with the square of the replicas. This is done only to a plan that is about to run.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

from placement.compiler.check import check
from placement.compiler.lower.lifetimes import end_lifetimes
from placement.compiler.plan import Copy, Exchange, Free, Instruction, Plan, Run, Segment, Wait
from placement.ir import ops
from placement.ir.evaluate import structure
from placement.ir.graph import Graph, Node, Port, Value


def as_copies(plan: Plan) -> Plan:
    """The plan with no exchanges. Each chunk of a stack is a value of its own."""
    exchanges = [each for each in plan.step if isinstance(each, Exchange)]
    if not exchanges:
        return plan
    chunks: dict[Value, list[Value]] = {}
    copies = {each.outputs[0]: list(_copies(each, chunks)) for each in exchanges}
    unstacked = functools.cache(_unstacked)

    def apart(values: Sequence[Value]) -> tuple[Value, ...]:
        return tuple([each for value in values for each in chunks.get(value, [value])])

    step: list[Instruction] = []
    for each in plan.step:
        if isinstance(each, Exchange):
            step += copies[each.outputs[0]]
        elif isinstance(each, Run) and not chunks.keys().isdisjoint((*each.inputs, *each.outputs)):
            stacks = tuple(value in chunks for value in (*each.inputs, *each.outputs))
            segment = unstacked(each.segment, stacks)
            origins = tuple([node.origin for node in segment.graph.nodes])
            inputs, outputs = apart(each.inputs), apart(each.outputs)
            step.append(Run(segment, each.device, inputs, outputs, each.phase, origins, each.task))
        elif isinstance(each, Wait):
            step.append(each._replace(inputs=apart(each.inputs)))
        elif not isinstance(each, Free):
            step.append(each)
    plan = dataclasses.replace(plan, step=tuple(end_lifetimes(plan.inputs, step, plan.outputs)))
    check(plan)
    return plan


def _copies(exchange: Exchange, chunks: dict[Value, list[Value]]) -> Iterator[Copy]:
    devices, like = exchange.replicas.members, exchange.chunk
    chunks.update((value, []) for value in exchange.outputs)
    for source, value in zip(devices, exchange.inputs, strict=True):
        if exchange.kind == "all_to_all":
            chunks[value] = [like.twin() for _ in devices]
        sent = chunks.get(value, [value] * len(devices))
        for target, chunk, stack in zip(devices, sent, exchange.outputs, strict=True):
            chunks[stack].append(chunk if target == source else like.twin())
            if target != source:
                yield Copy(source, target, (chunk,), (chunks[stack][-1],), exchange.phase)


def _unstacked(segment: Segment, stacks: Sequence[bool]) -> Segment:
    """The segment with those of its inputs and outputs that are `stacks` in chunks."""
    graph, like = segment.graph, segment.graph.nodes[0]
    nodes = list(graph.nodes)
    inputs: list[Port] = []
    outputs: list[Port] = []
    for position, (port, is_stack) in enumerate(
        zip((*graph.inputs, *graph.outputs), stacks, strict=True)
    ):
        is_input, whole = position < len(graph.inputs), (port.value,)
        values: tuple[Value, ...] = whole
        if is_stack:
            count, *shape = port.value.type.shape
            kind = port.value.type._replace(shape=tuple(shape))
            values = tuple([port.value.twin(kind) for _ in range(count)])
            if is_input:
                nodes.insert(0, Node(ops.STACK, values, whole, like.origin, like.phase, like.place))
            else:
                nodes.append(Node(ops.UNSTACK, whole, values, like.origin, like.phase, like.place))
        (inputs if is_input else outputs).extend(map(Port, values))
    graph = Graph(tuple(inputs), tuple(nodes), tuple(outputs))
    return Segment(segment.number, graph, structure(graph))
