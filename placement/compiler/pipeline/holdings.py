"""What stands for each value of the whole batch's graph, once its parts are stamped out.

A value is held whole, perhaps once on each replica, or as a piece for each part. A reader asks for
the form that it needs, and the little work that converts between forms is made then.
"""

import bisect
import functools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from placement.compiler.batch import parts
from placement.compiler.batch.allreduce import Bucket, bucket_bytes
from placement.compiler.batch.analysis import Label, Partial
from placement.compiler.batch.axes import Rows
from placement.compiler.batch.body import piece_like
from placement.compiler.batch.parts import Part
from placement.compiler.batch.split import Batching, form_of
from placement.compiler.plan import Exchange, Loop, Run, Segments
from placement.devices import Mesh, Place, Replicas, Site, sites
from placement.errors import GraphError
from placement.ir import ops
from placement.ir.graph import Graph, Node, Offload, Op, Origin, Port, Value
from placement.ir.sharding import DATA
from placement.schedules import Task

_OFFSETS = Origin("row_offsets", "constant")


class Pieces(NamedTuple):
    """A value for each of some parts."""

    parts: Sequence[Part]
    values: Sequence[Value]


class Holdings:
    """The values so far, and the work that made them.

    Attributes:
        shares: Each device's running total of a `Partial` value, over its parts.
    """

    def __init__(self, graph: Graph, batching: Batching, bulk: int | None) -> None:
        self._graph, self._batch, self._bulk = graph, batching.size, bulk
        self.parts_on = functools.cache(lambda place: parts.parts_on(place, *batching[:3]))
        self.segments = Segments()
        self.wholes = {port.value: {port.site: port.value} for port in graph.inputs}
        self.pieces: dict[Value, Pieces] = {}
        self.shares: dict[Value, dict[Site, Value]] = {}
        self._work: list[Run | Exchange | Loop] = []
        self._glue: list[Node] = []
        self._gathered: dict[tuple[Value, Site], Value] = {}
        self._cut: dict[tuple[Value, Rows, Place], Sequence[Value]] = {}
        self._offsets: dict[tuple[Place, Site], dict[Part, Value]] = {}
        self._filling: dict[Hashable, Bucket] = {}
        self._buckets: dict[Value, Bucket] = {}

    def add(self, work: Iterable[Run | Exchange | Loop]) -> None:
        """Append work, after the conversions that have been asked for."""
        self._outline_glue()
        self._work += work

    def work(self) -> list[Run | Exchange | Loop]:
        """All the work, in an order that it can run in."""
        self._outline_glue()
        return self._work

    def whole(self, value: Value, device: Site) -> Value:
        """All of `value`, for a reader on `device`."""
        self.finish_all_reduce(value)
        if held := self.wholes.get(value):
            return held.get(device) or next(iter(held.values()))
        node = self._graph.producers[value]
        # With micro-batches alone, it is joined where it was made and then sent as one.
        device = device if isinstance(node.place, Replicas) else sites(node.where)[0]
        if (value, device) not in self._gathered:
            self._gathered[value, device] = self._gather(node, device)
        return self._gathered[value, device]

    def column(self, value: Value, form: Label, reader: Node) -> Sequence[Value]:
        """`value` in this form, for each part of the reader's place."""
        wanted, held = self.parts_on(reader.place), self.pieces.get(value)
        if held and held.parts is wanted:
            return held.values
        if isinstance(form, Rows):
            key = value, form, reader.where
            if key not in self._cut:
                cut = self._recut if held else self._take
                self._cut[key] = [cut(value, form, part, reader) for part in wanted]
            return self._cut[key]
        if held and (form or value not in self.wholes):
            same = {part[:2]: piece for part, piece in zip(*held, strict=True)}
            if any(part[:2] not in same for part in wanted):
                raise GraphError(
                    f"{reader.origin} is spread over groups that cut the batch differently. "
                    "Put all of it in one group."
                )
            return [same[part[:2]] for part in wanted]
        devices = dict.fromkeys(part.device for part in wanted)
        wholes = {device: self.whole(value, device) for device in devices}
        return [wholes[part.device] for part in wanted]

    def data_shards(self, reader: Node) -> int:
        """How many shards of its mesh's `data` axis keep totals of their own; 1 if none do."""
        place, own = reader.where, self.parts_on(reader.place)
        count = place.shape.get(DATA, 1) if isinstance(place, Mesh) and len(own) > 1 else 1
        return 1 if any(part.size % count for part in own) else count

    def offset(self, place: Place, part: Part, device: Site) -> Value:
        """Where one of a place's parts starts, as a value on `device`."""
        if part not in self._offsets.get((place, device), ()):
            own = [p for p in self.parts_on(place) if part.device != device or p.device == device]
            values = {each: Value(parts.OFFSET, "row_offset") for each in own}
            self._offsets[place, device] = values
            op = parts.offsets([each.start for each in own])
            self._glue.append(Node(op, (), tuple(values.values()), _OFFSETS, place=device))
        return self._offsets[place, device][part]

    def all_reduce(self, gather: Node) -> None:
        """Have the replicas that make a gradient's shares all get its total, in a bucket."""
        (total,), shares = gather.outputs, self.shares[gather.inputs[0]]
        key = gather.where, total.type.dtype
        bucket = self._filling.get(key)
        if bucket and self._bulk and len(bucket.origins | {gather.origin}) > self._bulk:
            self._send(bucket)
        if bucket is None or bucket.is_sent:
            bucket = self._filling[key] = Bucket(list(shares))
        bucket.add(total, list(shares.values()), gather.origin)
        self._buckets[total] = bucket
        if bucket.nbytes >= bucket_bytes(gather.where):
            self._send(bucket)

    def finish_all_reduce(self, total: Value) -> None:
        """If `total` is still in a bucket, have every replica get all that is in that bucket."""
        if total not in self.wholes and (bucket := self._buckets.get(total)):
            self._send(bucket)
            self._emit_all(bucket.receive(self.wholes))

    def _send(self, bucket: Bucket) -> None:
        if not bucket.is_sent:
            self._emit_all(bucket.send())

    def _gather(self, node: Node, device: Site) -> Value:
        (source,), (result,) = node.inputs, node.outputs
        form = form_of(self._graph, source)
        if isinstance(form, Partial):
            inputs = list(self.shares[source].values())
            op = parts.combine(form.combine, inputs, result)
            if inputs[0].type.shape != result.type.shape:
                op = parts.combine_shards(form.combine, result)
        elif form:
            held, inputs = self.pieces[source].parts, list(self.pieces[source].values)
            op = parts.join(form, [part.size for part in held])
        else:
            return self.whole(source, device)
        if len(inputs) == 1 and inputs[0].type[:2] == result.type[:2]:
            return inputs[0]
        return self._emit(op, inputs, result.twin(), node, device)

    def _take(self, value: Value, rows: Rows, part: Part, reader: Node) -> Value:
        """A part's rows of a whole value, cut where that is, which sends less."""
        source = self.whole(value, part.device)
        held = self.wholes.get(value, {})
        device = next((at for at in held if held[at] is source), part.device)
        # A mesh deals out all its micro-batches at once, which reshards the value only once.
        is_task = reader.task and not isinstance(device, Mesh)
        offset = [self.offset(reader.where, part, device)] if is_task else []
        op = parts.take(rows, self._batch, 0 if offset else part.start, part.size)
        result = piece_like(value, rows, self._batch, part.size)
        return self._emit(op, [source, *offset], result, reader, device, part if is_task else None)

    def _recut(self, value: Value, rows: Rows, part: Part, reader: Node) -> Value:
        """A part's rows, from the pieces of a place that cuts the batch otherwise."""
        held, pieces = self.pieces[value]
        found, counts = [], []
        index = bisect.bisect_right(held, part.start, key=lambda each: each.stop)
        while index < len(held) and (have := held[index]).start < part.stop:
            start, piece = max(have.start, part.start), pieces[index]
            counts.append(min(have.stop, part.stop) - start)
            if counts[-1] < have.size:
                op = parts.take(rows, have.size, start - have.start, counts[-1])
                result = piece_like(value, rows, self._batch, counts[-1])
                piece = self._emit(op, [piece], result, reader, have.device, part)
            found.append(piece)
            index += 1
        if len(found) == 1:
            return found[0]
        result = piece_like(value, rows, self._batch, part.size)
        return self._emit(parts.join(rows, counts), found, result, reader, part.device, part)

    def _emit(
        self,
        op: Op,
        inputs: Sequence[Value],
        result: Value,
        cause: Node,
        device: Site,
        part: Part | None = None,
    ) -> Value:
        task = task_of(cause, part) if part else None
        node = Node(op, tuple(inputs), (result,), cause.origin, cause.phase, device, task=task)
        self._glue.append(node)
        return result

    def _emit_all(self, work: Iterable[Node | Exchange]) -> None:
        for each in work:
            if isinstance(each, Node):
                self._glue.append(each)
            else:
                self.add([each])

    def _outline_glue(self) -> None:
        """Make runs of the conversions. A device's go together, if none waits for another.

        Those of offloaded weights stay apart, or they would all be on the device at once.
        """
        groups: dict[tuple[int, Hashable], list[Node]] = defaultdict(list)
        made_in: dict[Value, tuple[int, Hashable]] = {}
        for node in self._glue:
            apart = node.outputs[0] if node.outputs[0].offload is Offload.WEIGHT else None
            setting: Hashable = node.place, node.phase, node.task, apart
            earlier = (made_in[value] for value in node.inputs if value in made_in)
            key = max((level + (at != setting) for level, at in earlier), default=0), setting
            groups[key].append(node)
            made_in.update(dict.fromkeys(node.outputs, key))
        self._glue = []
        for key in sorted(groups, key=lambda key: key[0]):
            nodes = groups[key]
            read = (v for node in nodes for v in node.reads if made_in.get(v) != key)
            inputs, outputs = tuple(dict.fromkeys(read)), tuple(v for n in nodes for v in n.outputs)
            body = Graph(tuple(map(Port, inputs)), tuple(nodes), tuple(map(Port, outputs)))
            first, origins = nodes[0], tuple([node.origin for node in nodes])
            device = sites(first.where)[0]
            segment = self.segments.of(body, device)
            self._work.append(
                Run(segment, device, inputs, outputs, first.phase, origins, first.task)
            )


def task_of(node: Node, part: Part) -> Task | None:
    """The task in which a node runs for a part."""
    return node.task and Task(node.task.kind, node.task.stage, part.microbatch)


def source_of(graph: Graph, value: Value) -> Value:
    """`value`, or what it is a copy of. Copies are made anew between the stamped-out runs."""
    maker = graph.producers.get(value)
    return maker.inputs[0] if maker and maker.op is ops.COPY else value
