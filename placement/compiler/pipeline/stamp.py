"""From the whole batch's segments to runs: a body for each size of part, stamped out for each part.

The work here follows the values that cross a segment's edge, and not the nodes inside it.
"""

import functools
from collections.abc import Sequence, Set

from placement.compiler.batch import parts
from placement.compiler.batch.analysis import Label, Partial
from placement.compiler.batch.axes import Rows
from placement.compiler.batch.body import Body
from placement.compiler.batch.split import Batching, form_of
from placement.compiler.pipeline.holdings import Holdings, Pieces, source_of, task_of
from placement.compiler.pipeline.in_place import overwrites
from placement.compiler.pipeline.loop import Planner, spans_places, stamp_loop
from placement.compiler.pipeline.queue import beside_their_tasks, in_task_order
from placement.compiler.plan import Exchange, Loop, Run, Segment
from placement.compiler.sharding.shards import over_shards
from placement.devices import Mesh, Replicas, Site, members, sites
from placement.ir import ops
from placement.ir.graph import Alias, Graph, Node, Offload, Origin, Phase, Port, Role, Value
from placement.ir.primitives import every_node
from placement.options import Options
from placement.schedules import Schedule, global_order, is_forward_first


def stamp(
    graph: Graph,
    segments: Sequence[Sequence[Node]],
    batching: Batching,
    options: Options,
    planner: Planner,
) -> tuple[list[Run | Exchange | Loop], tuple[Port, ...]]:
    """The work of a step on single devices, in the schedule's order, and the outputs.

    A run may still read a value of another device, and an output may not yet be on its own.
    """
    holdings = Holdings(graph, batching, options.bulk_backward)
    for nodes in segments:
        if spans_places(nodes[0]):
            stamp_loop(graph, nodes[0], holdings, options, planner)
            continue
        is_split = any(node.split or node.task for node in nodes)
        (_stamp_parts if is_split else _stamp_whole)(graph, nodes, holdings, batching.size)
    outputs = _outputs(graph, holdings)
    work = holdings.work()
    if batching.schedule:
        work, schedule = _merged(work, batching)
        work = in_task_order(work, global_order(schedule), [Phase.FORWARD])
        work = beside_their_tasks(work)
    # Totals were made where they were first read. Each goes back among the work of its phase.
    ranks = {Phase.FORWARD: 0 if is_forward_first(batching.schedule) else 1, Phase.UPDATE: 2}
    return sorted(work, key=lambda each: ranks.get(each.phase, 1)), outputs


def _merged(
    work: list[Run | Exchange | Loop], batching: Batching
) -> tuple[list[Run | Exchange | Loop], Schedule]:
    """The work and the schedule, with as many micro-batches in a task as go `together`."""
    if (size := batching.together) == 1:
        return work, batching.schedule
    work = [
        each._replace(task=each.task._replace(microbatch=each.task.microbatch // size))
        if isinstance(each, Run) and each.task
        else each
        for each in work
    ]
    count = batching.microbatches
    return work, [[t for t in own if t.microbatch * size < count] for own in batching.schedule]


def _edge(graph: Graph, nodes: Sequence[Node]) -> tuple[list[Value], list[Value]]:
    """The values that the nodes take from others, and those that they make for others."""
    inside = set(nodes)
    made = dict.fromkeys([value for node in nodes for value in node.outputs])
    read = dict.fromkeys([value for node in nodes for value in node.inputs])
    inputs = [value for value in read if value.literal is None and value not in made]
    readers, returned = graph.readers, graph.returned
    return inputs, [v for v in made if v in returned or not inside.issuperset(readers.get(v, ()))]


def _stamp_whole(graph: Graph, nodes: Sequence[Node], holdings: Holdings, batch: int) -> None:
    """Work that is not split runs once on each device of its place."""
    inputs, outputs = _edge(graph, nodes)
    body = Graph(tuple(map(Port, inputs)), tuple(nodes), tuple(map(Port, outputs)))
    segment = holdings.segments.of(body, sites(nodes[0].where)[0])
    origins = tuple([node.origin for node in nodes])
    sources = [source_of(graph, value) for value in inputs]
    runs = []
    for device in dict.fromkeys(sites(nodes[0].where)):
        given = tuple([holdings.whole(value, device) for value in sources])
        made = tuple([value.twin() for value in outputs])
        for value, result in zip(outputs, made, strict=True):
            holdings.wholes.setdefault(value, {})[device] = result
        runs.append(Run(segment, device, given, made, nodes[0].phase, origins))
    holdings.add(runs)


def _stamp_parts(graph: Graph, nodes: Sequence[Node], holdings: Holdings, batch: int) -> None:
    """Split work runs once for each part. A device's parts hand their running totals on."""
    first = nodes[0]
    inputs, made = _edge(graph, nodes)
    given = _given_forms(graph, nodes, inputs, holdings)
    written = overwrites(graph, nodes, given)
    results, gathers = _results(graph, nodes, made, {each.whole for each in written})
    totals = [gather.inputs[0] for gather in gathers]
    # A `shard_map` deals its rows out over `data` itself.
    is_manual = any(node.op.name == "shard_map" for node in every_node(graph.with_nodes(nodes)))
    shards = 1 if is_manual else holdings.data_shards(first)
    targets = {each.new: each.old for each in written}
    body_for = functools.cache(lambda size: Body(nodes, given, batch, size // shards, targets))

    @functools.cache
    def segment_for(size: int, carries: bool) -> tuple[Segment, tuple[Origin, ...], list[Value]]:
        body = body_for(size).graph(results, totals, carries)
        if shards > 1:
            shares = [form_of(graph, value) for value in totals]
            forms = [*given.values(), *shares * carries], [*(form for _, form in results), *shares]
            body = over_shards(body, *forms, shards, size // shards)
        origins = tuple([node.origin for node in body.nodes])
        return (
            holdings.segments.of(body, sites(first.where)[0]),
            origins,
            [port.value for port in body.outputs],
        )

    own = holdings.parts_on(first.place)
    columns = [holdings.column(source_of(graph, v), form, first) for v, form in given.items()]
    carried: dict[Site, tuple[Value, ...]] = {}
    runs: list[Run] = []
    olds = [inputs.index(each.old) for each in written]
    for part, *row in zip(own, *columns, strict=True):
        for last, position in enumerate(olds if runs else (), -len(olds)):
            row[position] = runs[-1].outputs[last]
        carry = carried.get(part.device, ())
        segment, origins, likes = segment_for(part.size, bool(carry))
        row += carry
        if body_for(part.size).offset:
            row.append(holdings.offset(first.where, part, part.device))
        outputs = tuple([value.twin() for value in likes])
        carried[part.device] = outputs[len(results) :][: len(totals)]
        task = task_of(first, part)
        runs.append(Run(segment, part.device, tuple(row), outputs, first.phase, origins, task))
    holdings.add(runs)

    for last, each in enumerate(written, -len(written)):
        holdings.wholes[each.whole] = {runs[-1].device: runs[-1].outputs[last]}
    by_output = zip(*(run.outputs for run in runs), strict=True)
    for (value, form), column in zip(results, by_output, strict=False):
        holdings.pieces[value] = Pieces(own, column)
        if form is None:  # Every part has the same, so a device's first will do for the whole.
            pairs = zip(own[::-1], column[::-1], strict=True)
            holdings.wholes[value] = {part.device: piece for part, piece in pairs}
    for position, gather in enumerate(gathers):
        holdings.shares[gather.inputs[0]] = {at: held[position] for at, held in carried.items()}
        if len(carried) > 1 and _is_all_reduced(graph, gather, len(carried)):
            holdings.all_reduce(gather)
    # A bucket cannot wait in the host's memory, so gradients that may are summed as they are made.
    for total in (gather.outputs[0] for gather in gathers):
        if total.offload is Offload.WEIGHT:
            holdings.finish_all_reduce(total)


def _given_forms(
    graph: Graph, nodes: Sequence[Node], inputs: Sequence[Value], holdings: Holdings
) -> dict[Value, Label]:
    """The form in which a body is handed each input. It takes its rows of a whole one itself.

    But replicas are sent only their own rows, unless that would have a stage wait on another, and
    a mesh is given its rows already spread over its shards.
    """
    given = {value: form_of(graph, source_of(graph, value)) for value in inputs}
    place, task = nodes[0].place, nodes[0].task
    if isinstance(place, Replicas | Mesh):
        wanted: dict[Value, set[Label]] = {value: set() for value in inputs if not given[value]}
        for node in nodes:
            forms = node.split.inputs if node.split else (None,) * len(node.inputs)
            for value, form in zip(node.inputs, forms, strict=True):
                wanted.get(value, set()).add(form)
        for value, (form, *others) in wanted.items():
            source = source_of(graph, value)
            if isinstance(form, Rows) and not others and source not in holdings.pieces:
                holders = holdings.wholes.get(source, {}).keys()
                is_near = not task or not holders.isdisjoint(sites(place))
                is_everywhere = isinstance(place, Replicas) and holders >= set(place.members)
                if holders and is_near and not is_everywhere:
                    given[value] = form
    return given


def _results(
    graph: Graph, nodes: Sequence[Node], made: Sequence[Value], written: Set[Value]
) -> tuple[list[tuple[Value, Label]], list[Node]]:
    """The values whose pieces leave a body, with their forms; and the gatherings of its shares."""
    inside, results, gathers = set(nodes), [], []
    for value in made:
        form = form_of(graph, value)
        readers = [each for each in graph.readers.get(value, ()) if each not in inside]
        totals = [each for each in readers if isinstance(form, Partial) and each.op is ops.GATHER]
        gathers += totals
        joined = [each for each in readers if not written.isdisjoint(each.outputs)]
        if len(readers) > len(totals) + len(joined) or not readers:
            results.append((value, form))
    return results, gathers


def _is_all_reduced(graph: Graph, gather: Node, count: int) -> bool:
    """Whether it is a gradient that each of its replicas has a share of, and needs the total of."""
    (total,), form = gather.outputs, form_of(graph, gather.inputs[0])
    places = [reader.place for reader in graph.readers.get(total, ()) if not reader.split]
    if total in graph.returned:
        places += [port.place for port in graph.outputs if port.value is total]
    return (
        gather.phase is Phase.BACKWARD
        and isinstance(form, Partial)
        and parts.is_sum(form.combine)
        and gather.place in places
        and count == len(set(members(gather.where)))
    )


def _outputs(graph: Graph, holdings: Holdings) -> tuple[Port, ...]:
    """The outputs on their first replicas, and after them, the other replicas' mirrors."""
    outputs, mirrors = [], []
    for position, port in enumerate(graph.outputs):
        first, *others = dict.fromkeys(sites(port.where))
        source, alias = source_of(graph, port.value), Alias("output", position)
        outputs.append(port._replace(value=holdings.whole(source, first), place=first))
        for device in others if port.role is not Role.DATA else ():
            value = holdings.whole(source, device)
            mirrors.append(port._replace(value=value, place=device, alias=alias))
    return (*outputs, *mirrors)
