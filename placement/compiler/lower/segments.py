"""Cutting each device's work into segments, each of which is compiled and launched as one.

Some cuts must be made: where the phase or the task changes, and where a device needs a value that
another computes from its own earlier work. Others are worth making:

- where another device is waiting, so that layers overlap as a wavefront;
- in a very long stretch, which XLA would compile slowly. Repeated structure is cut at the same
  point of each repeat, so that the pieces are alike and compile once;
- between values that are offloaded, so that a device needs only a few of them at a time.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from placement.compiler.batch.allreduce import bucket_bytes
from placement.compiler.offload.marks import is_conversion, with_derived
from placement.compiler.pipeline.loop import spans_places
from placement.devices import Place, Replicas, members, sites
from placement.ir import ops, timing
from placement.ir.graph import Graph, Node, Offload, Phase, Value
from placement.ir.sharding import bytes_on
from placement.options import Options, limits_of

# A cut for overlap needs this much work to overlap, several times the cost of a launch.
_WORTH_A_LAUNCH = 1e-4
# In nodes: the shortest piece of a long stretch, and the longest.
_SHORTEST, _LONGEST = 400, 2400
# A cut that hands on more values than this is made only to keep to `_LONGEST`.
_MOST_HANDED_ON = 8
# A segment's offloaded values take about this share of a memory limit, and of all such values, or
# else these bytes, beside whose copy a launch is nothing. An update has a parameter, its gradient
# and its state at once.
_OF_THE_LIMIT, _OF_ALL, _MOST_OFFLOADED, _IN_AN_UPDATE = 1 / 16, 1 / 64, 256 << 20, 3

# The consecutive nodes of one of the user's operators, which no optional cut separates.
Unit = list[Node]


def cut_segments(graph: Graph, options: Options) -> list[list[Node]]:
    """The graph's nodes, but for its moves, as segments in an order that they can run in."""
    segments, grains = [], _grains(graph, options)
    weights = [port.value for port in graph.inputs if port.value.offload]
    casts = with_derived(graph, weights) if weights else ()
    for stretch in _stretches(graph):
        units = [list(unit) for _, unit in itertools.groupby(stretch, lambda node: node.origin)]
        forward = stretch[0].phase is Phase.FORWARD
        bulk = options.bulk_forward if forward else options.bulk_backward
        for piece in _cut_for_overlap(graph, units):
            for share in _cut_for_room(graph, piece, grains.get(stretch[0].where), casts):
                for part in _cut_for_bulk(share, bulk):
                    segments += [list(itertools.chain(*each)) for each in _cut_for_size(part)]
    return segments


def _stretches(graph: Graph) -> list[list[Node]]:
    """The longest runs of each device's nodes that can be launched whole.

    A node's level is the most copies and gatherings on any path to it, counting a place's own
    order as a path. Nodes of one level cannot wait on each other through another device.
    """
    levels: dict[Value, int] = {}
    runs: dict[Place, list[tuple[int, list[Node]]]] = defaultdict(list)
    sent, stretches = set(), []
    for node in graph.nodes:
        if node.op in ops.MOVES:
            sent.add(node.inputs[0])
            levels[node.outputs[0]] = levels.get(node.inputs[0], -1) + 1
            continue
        if spans_places(node):  # It is an instruction of its own, between two levels.
            sent.update(node.inputs)
            level = max(levels.get(value, 0) for value in node.inputs) + 1
            levels.update(dict.fromkeys(node.outputs, level + 1))
            stretches.append((level, [node]))
            continue
        own = runs[node.where]
        level = max([own[-1][0] if own else 0, *(levels.get(value, 0) for value in node.inputs)])
        if not own or own[-1][0] != level or not _go_together(own[-1][1][0], node):
            own.append((level, []))
        own[-1][1].append(node)
        levels.update(dict.fromkeys(node.outputs, level))

    for own in runs.values():
        held: list[Node] = []
        for (level, nodes), following in itertools.zip_longest(own, own[1:]):
            held += nodes
            # Work that no other device reads can wait for the next level, saving a launch.
            can_wait = all(sent.isdisjoint(node.outputs) for node in nodes)
            if not (can_wait and following and _go_together(following[1][0], nodes[0])):
                stretches.append((level, held))
                held = []
    return [nodes for _, nodes in sorted(stretches, key=lambda stretch: stretch[0])]


def _go_together(one: Node, other: Node) -> bool:
    return one.phase is other.phase and one.task == other.task


def _cut_for_overlap(graph: Graph, units: Sequence[Unit]) -> Iterator[Sequence[Unit]]:
    """Cut after a value is ready to send, and before one from another device is first needed.

    Either is worth a launch if enough work would otherwise hold up the send, or wait for the value.
    """
    ends = list(itertools.accumulate((sum(map(part_seconds, unit)) for unit in units), initial=0.0))
    sends = [index for index in range(1, len(units)) if _sends(graph, units[index - 1])]
    sends = sorted({*sends, *_full_buckets(graph, units)})
    next_send = dict(itertools.pairwise([*sends, len(units)]))
    start = 0
    for index in range(1, len(units)):
        done, left = ends[index] - ends[start], ends[-1] - ends[index]
        delay = (
            max(min(done, left), ends[next_send[index]] - ends[index]) if index in next_send else 0
        )
        if delay >= _WORTH_A_LAUNCH or (done >= _WORTH_A_LAUNCH and _receives(graph, units[index])):
            yield units[start:index]
            start = index
    yield units[start:]


def part_seconds(node: Node) -> float:
    """The rough time of a node on one part of the batch."""
    return timing.seconds(node) / parts_of(node)


def parts_of(node: Node) -> int:
    """About how many parts of the batch a node's work is divided into."""
    return node.split.parts if node.split else 1


def _full_buckets(graph: Graph, units: Sequence[Unit]) -> Iterator[int]:
    """Where replicas have made enough gradients to start summing them. A pipeline's come last."""
    first, filled = units[0][0], 0
    if isinstance(first.place, Replicas) and first.phase is Phase.BACKWARD and not first.task:
        for index, unit in enumerate(units[:-1], 1):
            readers = (r for node in unit for v in node.outputs for r in graph.readers.get(v, ()))
            filled += sum(each.outputs[0].type.nbytes for each in readers if each.op is ops.GATHER)
            if filled >= bucket_bytes(first.place):
                yield index
                filled = 0


def _sends(graph: Graph, unit: Unit) -> bool:
    return any(
        reader.op is ops.COPY
        for node in unit
        for value in node.outputs
        for reader in graph.readers.get(value, ())
    )


def _receives(graph: Graph, unit: Unit) -> bool:
    return any(
        copy.op is ops.COPY
        and copy.inputs[0] in graph.producers
        and graph.readers[value][0] is node
        for node in unit
        for value in node.inputs
        if (copy := graph.producers.get(value))
    )


def _grains(graph: Graph, options: Options) -> dict[Place, float]:
    """For each place that has offloaded values, how many bytes of them a segment should have."""
    totals: dict[Place, int] = defaultdict(int)
    for value, place in graph.places.items():
        if value.offload and _lasts(graph, value):
            totals[place] += _part_bytes(graph, value)
    return {
        place: min(
            _MOST_OFFLOADED,
            min(limits) * _OF_THE_LIMIT
            if (limits := limits_of(options, members(place)).values())
            else total * _OF_ALL,
        )
        for place, total in totals.items()
    }


def _part_bytes(graph: Graph, value: Value) -> int:
    node = graph.producers.get(value)
    parts = parts_of(node) if node and value.offload is not Offload.WEIGHT else 1
    return bytes_on(value, sites(graph.places[value])[0]) // parts


def _lasts(graph: Graph, value: Value) -> bool:
    """Whether a value comes from elsewhere, or outlasts the phase that makes it."""
    node = graph.producers.get(value)
    readers = graph.readers.get(value, ())
    if node is None or node.op in ops.MOVES or value in graph.returned:
        return True
    return any(reader.phase is not node.phase or reader.op is ops.GATHER for reader in readers)


def _cut_for_room(
    graph: Graph, units: Sequence[Unit], grain: float | None, casts: Collection[Value]
) -> Iterator[Sequence[Unit]]:
    """Cut before a segment would have too many offloaded bytes, and around a layer of a stack."""
    if grain is None:
        yield units
        return
    phase = units[0][0].phase
    room = grain * (_IN_AN_UPDATE if phase is Phase.UPDATE else 1)
    start, held, was_full, seen = 0, 0, False, set[Value]()
    for index, stop in itertools.pairwise([*_loose_joints(graph, units, casts), len(units)]):
        nodes = list(itertools.chain(*units[index:stop]))
        made = {value for node in nodes for value in node.outputs if value.offload}
        read = {value for node in nodes for value in node.inputs if value.offload} - made
        is_layer = bool(made or read) and any(node.op.params.get("length") == 1 for node in nodes)
        taken = sum(_part_bytes(graph, value) for value in read - seen)
        if index and (was_full or is_layer or (held and taken and held + taken > room)):
            yield units[start:index]
            start, held, seen = index, 0, set()
            taken = sum(_part_bytes(graph, value) for value in read)
        given = sum(_part_bytes(graph, value) for value in made if _lasts(graph, value))
        held, seen = held + taken + given, seen | read | made
        # An initialiser's weights are made one by one, so that alike ones compile once.
        is_new = phase is Phase.FORWARD and not graph.returned.isdisjoint(made)
        was_full = is_layer or is_new or (given > 0 and held > room)
    yield units[start:]


def _loose_joints(graph: Graph, units: Sequence[Unit], casts: Collection[Value]) -> Iterator[int]:
    """The units before which a cut does not send a weight's other form to the host and back.

    One of the `casts`, which are made from weights alone, stays with its first reader, and what
    converts a gradient stays with the work that made it.
    """
    read_here = {value for unit in units for node in unit for value in node.inputs}
    unread = set[Value]()
    for index, unit in enumerate(units):
        converts = all(n.outputs and n.outputs[0].offload and is_conversion(graph, n) for n in unit)
        if not index or not (unread or converts):
            yield index
        if unit[0].phase is not Phase.UPDATE:
            unread.update(v for node in unit for v in node.outputs if v in casts and v in read_here)
        unread.difference_update(value for node in unit for value in node.inputs)


def _cut_for_bulk(units: Sequence[Unit], bulk: int | None) -> Iterator[Sequence[Unit]]:
    start, origins = 0, set()
    for index, unit in enumerate(units):
        origins.add(unit[0].origin)
        if bulk is not None and len(origins) > bulk:
            yield units[start:index]
            start, origins = index, {unit[0].origin}
    yield units[start:]


def _cut_for_size(units: Sequence[Unit]) -> Iterator[Sequence[Unit]]:
    """Cut a long stretch where the fewest values are handed on."""
    ends = list(itertools.accumulate(map(len, units), initial=0))
    last_read = {value: i for i, unit in enumerate(units) for node in unit for value in node.inputs}
    start = 0
    while ends[-1] - ends[start] > 2 * _SHORTEST:
        candidates: list[tuple[int, int]] = []
        expiring: dict[int, int] = defaultdict(int)
        alive = 0
        for index in range(start, len(units) - 1):
            for value in (value for node in units[index] for value in node.outputs):
                if last_read.get(value, index) > index:
                    expiring[last_read[value]] += 1
                    alive += 1
            alive -= expiring[index]
            length, rest = ends[index + 1] - ends[start], ends[-1] - ends[index + 1]
            if candidates and (length > _LONGEST or rest < _SHORTEST // 2):
                break
            if length >= _SHORTEST:
                candidates.append((alive, index + 1))
        if not candidates:
            break
        handed_on, cut = min(candidates)
        if handed_on > _MOST_HANDED_ON and ends[-1] - ends[start] <= _LONGEST:
            break
        yield units[start:cut]
        start = cut
    yield units[start:]
