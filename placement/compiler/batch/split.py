"""Pass: mark what runs once for each part of the batch, and make every gathering explicit.

The graph stays that of the whole batch, so that later passes do their work once, however many
parts there are. `pipeline/stamp.py` makes the parts.
"""

import functools
import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

from placement.compiler.batch.analysis import LOCAL, Analysis, Label, Partial, Split
from placement.compiler.batch.axes import Rows
from placement.compiler.batch.body import annotated
from placement.compiler.batch.canonical import respell
from placement.compiler.batch.precision import widen_shares
from placement.compiler.batch.remarks import remarks
from placement.compiler.batch.seeds import find_batch
from placement.compiler.pipeline.queue import in_task_order
from placement.compiler.pipeline.stages import LAYERS, find_stages
from placement.compiler.simplify.constants import recipes
from placement.compiler.simplify.dce import has_effects, prune
from placement.devices import Context, Mesh, Place, Replicas, home, members
from placement.errors import BadValueError, Finding
from placement.ir import ops
from placement.ir.graph import Graph, Node, Phase, Port, Role, Value
from placement.ir.primitives import every_node
from placement.ir.sharding import DATA, FSDP, sizes_of, ways
from placement.options import Options
from placement.schedules import Schedule, Task, global_order, in_flight

_KEPT_ON_REPLICAS = (Role.PARAMETER, Role.STATE, Role.OPTIMIZER)


class Batching(NamedTuple):
    """How the batch is split. With one micro-batch, the schedule is empty.

    Attributes:
        grain: Each micro-batch is a multiple of this many rows, so that meshes can shard it.
        in_flight: For each stage, the most micro-batches that wait for their backward pass.
        together: How many micro-batches make one task. They take each segment in turn.
    """

    size: int = 0
    microbatches: int = 1
    grain: int = 1
    schedule: Schedule = ()
    in_flight: Mapping[int, int] = {}
    together: int = 1


def split_batch(
    graph: Graph, inputs: Mapping[Value, int | None], options: Options
) -> tuple[Graph, Batching, list[Finding]]:
    """The marked graph, in the order of one micro-batch's tasks, and what the user should know.

    Args:
        inputs: The values that may hold the batch, with its axis where the user stated it.
    """
    count = options.microbatches
    places = {port.place for port in (*graph.inputs, *graph.outputs)}
    places.update(node.place for node in every_node(graph))
    if count == 1 and not any(isinstance(place, Replicas) for place in places):
        return graph, Batching(), []

    graph = respell(graph)
    analysis, findings = find_batch(
        graph, inputs, lambda node: count > 1 or isinstance(node.place, Replicas)
    )
    if analysis is None and count > 1:
        raise BadValueError(f"microbatches is {count}, but no input has a batch to split.")
    if analysis is None or not analysis.batch:
        analysis = Analysis(0, {})
    findings += remarks(graph, analysis, count)
    shards = (ways((DATA, FSDP), sizes_of(place)) for place in places if isinstance(place, Mesh))
    grain = math.gcd(math.lcm(*shards, analysis.grain), analysis.batch)
    most = analysis.batch // grain if analysis.nodes else 1
    batching = Batching(analysis.batch, min(count, most), grain)
    tasks: Mapping[Node, Task] = {}
    if count > 1 and analysis.nodes:
        stages = find_stages(graph, analysis.nodes, options.schedule, batching.microbatches)
        batching = batching._replace(schedule=stages.schedule, in_flight=in_flight(stages.schedule))
        tasks, findings = stages.tasks, findings + stages.findings

    graph = _marked(graph, analysis, tasks, batching.microbatches)
    graph = _only_where_needed(prune(widen_shares(_with_gathers(graph))))
    if tasks:
        first = [task for task in global_order(batching.schedule) if not task.microbatch]
        prologue = (Phase.FORWARD, Phase.BACKWARD)
        graph = graph.with_nodes(in_task_order(graph.nodes, first, prologue))
    else:
        graph = _totals_last(graph)
    if batching.microbatches > 1 and _has_barrier(graph):
        held = dict.fromkeys(batching.in_flight, batching.microbatches)
        batching = batching._replace(in_flight=held)
        findings += [] if analysis.mixing or analysis.loops else [_BARRIER]
    return graph, batching, findings


_BARRIER = Finding(
    "pipeline_barrier",
    "The gradient depends on a total over the whole batch, so every micro-batch runs forward "
    "before any runs backward. A loss that is a sum or a mean avoids that.",
)


def form_of(graph: Graph, value: Value) -> Label:
    """The form in which a marked graph makes a value."""
    node = graph.producers.get(value)
    if node is None or node.split is None:
        return None
    form: Label = node.split.outputs[node.outputs.index(value)]
    return form


def _marked(graph: Graph, analysis: Analysis, tasks: Mapping[Node, Task], count: int) -> Graph:
    """The graph with its splits and tasks. A cheap constant is built anew in each part."""
    constants = recipes(graph)
    runs = functools.cache(lambda place: count * len(members(place)))
    marked: dict[Node, Node] = {}
    for old, node in zip(graph.nodes[::-1], annotated(graph, analysis).nodes[::-1], strict=True):
        split, task = node.split, tasks.get(old)
        if old.outputs and old.outputs[0] in constants and old.outputs[0] not in graph.returned:
            readers = [marked[each] for each in graph.readers[old.outputs[0]]]
            if all(each.split and each.task == readers[0].task for each in readers):
                split = split or Split((None,) * len(old.inputs), outputs=(None,))
                task = readers[0].task
        if split:
            node = node.but(split=split._replace(parts=runs(node.place)), task=task)
        marked[old] = node
    return graph.with_nodes(reversed(marked.values()))


def _with_gathers(graph: Graph) -> Graph:
    """The graph with a `GATHER` before whatever needs more of a value than its own part has."""
    wholes: dict[Value, Value] = {}
    nodes: list[Node] = []

    def read(value: Value, form: Label, is_split: bool) -> Value:
        maker = graph.producers.get(value)
        if maker is None or maker.split is None:
            return value
        held = form_of(graph, value)
        is_local = isinstance(form, Partial) or (held == LOCAL and isinstance(form, Rows))
        if (form == held or is_local or held is None) and (is_split or not (held or maker.task)):
            return value
        if value not in wholes:
            wholes[value] = value.twin()
            outputs = (wholes[value],)
            nodes.append(
                Node(ops.GATHER, (value,), outputs, maker.origin, maker.phase, maker.place)
            )
        return wholes[value]

    for node in graph.nodes:
        forms = node.split.inputs if node.split else (None,) * len(node.inputs)
        pairs = zip(node.inputs, forms, strict=True)
        inputs = tuple([read(value, form, bool(node.split)) for value, form in pairs])
        nodes.append(node if inputs == node.inputs else node.but(inputs=inputs))
    outputs = tuple(
        port._replace(
            value=read(port.value, None, False), place=port.place or graph.places[port.value]
        )
        for port in graph.outputs
    )
    return Graph(tuple(map(_at_home, graph.inputs)), tuple(nodes), outputs)


def _at_home(port: Port) -> Port:
    return port if port.role in _KEPT_ON_REPLICAS else port._replace(place=port.site)


def _only_where_needed(graph: Graph) -> Graph:
    """The graph with replicas' unsplit work on one of them, unless the others need it too."""
    wanted: dict[Value, set[Place]] = {}
    for port in graph.outputs:
        wanted.setdefault(port.value, set()).add(
            port.site if port.role is Role.DATA else port.where
        )
    nodes = []
    for node in reversed(graph.nodes):
        if isinstance(node.place, Replicas) and not node.split and node.op is not ops.GATHER:
            places = {place for value in node.outputs for place in wanted.get(value, ())}
            node = node.but(place=_enough(node.place, () if has_effects(node) else places))
        for value in node.inputs:
            wanted.setdefault(value, set()).add(node.where)
        nodes.append(node)
    return graph.with_nodes(reversed(nodes))


def _enough(replicas: Replicas, readers: Collection[Place]) -> Place:
    used = set[Context]()
    for place in readers:
        if place == replicas:
            return replicas
        used.update(each if each in replicas.members else home(replicas) for each in members(place))
    return replicas if len(used) > 1 else next(iter(used), home(replicas))


def _totals_last(graph: Graph) -> Graph:
    """The graph with backward work on totals put off, unless some part is waiting for it.

    Done at once, it would stop the backward pass for an all-reduce of that one gradient. All of the
    update is put off with it, and so keeps its order.
    """
    awaited: set[Value] = set()
    for node in reversed(graph.nodes):
        if node.split or not awaited.isdisjoint(node.outputs):
            awaited.update(node.inputs)
    end = max((i + 1 for i, n in enumerate(graph.nodes) if n.phase is Phase.BACKWARD), default=0)
    totals: set[Value] = set()
    late: set[Node] = set()
    for node in graph.nodes[:end]:
        if node.split or not awaited.isdisjoint(node.outputs):
            continue
        if node.op is ops.GATHER and node.phase is Phase.BACKWARD:
            if isinstance(form_of(graph, node.inputs[0]), Partial):
                totals.update(node.outputs)
        elif node.phase is Phase.UPDATE or not totals.isdisjoint(node.inputs):
            totals.update(node.outputs)
            late.add(node)
    return graph.with_nodes([*sorted(graph.nodes[:end], key=late.__contains__), *graph.nodes[end:]])


def _has_barrier(graph: Graph) -> bool:
    """Whether some task waits for what layers have made of every micro-batch."""
    deep: set[Value] = set()
    gathered: set[Value] = set()
    for node in graph.nodes:
        if node.task and not gathered.isdisjoint(node.inputs):
            return True
        is_layer = node.task is not None and node.op.name in LAYERS
        if is_layer or not deep.isdisjoint(node.inputs):
            deep.update(node.outputs)
            if node.op is ops.GATHER or not gathered.isdisjoint(node.inputs):
                gathered.update(node.outputs)
    return False
