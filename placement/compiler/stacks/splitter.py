"""Rewriting an analysed graph so that each spread value is a value on each of its places.

A reader asks for the layers that it needs, and they are cut or joined for it then. Shares are
consecutive, so plain slices and concatenations do that, and the batch can be followed through them.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from operator import itemgetter
from typing import TypeAlias

import jax

from placement.compiler.batch import parts
from placement.compiler.batch.axes import Cut, resized_params
from placement.compiler.batch.draws import draw_rows
from placement.compiler.simplify.dce import prune
from placement.compiler.stacks import windows
from placement.compiler.stacks.analysis import Analysis
from placement.compiler.stacks.passages import passages
from placement.compiler.stacks.spread import Spread, overlap, shifted, with_size
from placement.ir import ops
from placement.ir.graph import Graph, Node, Op, Origin, Port, TensorType, Value

# For each port, its spread, or `None` if it is whole.
Forms: TypeAlias = Sequence[Spread | None]
# With at most this many elements to a layer, such as keys, a stack is made whole and then cut.
_FEW = 16


class Splitter:
    """The rewriting of one graph.

    Attributes:
        joins: The nodes, here and in any body, that put a stack together for a reader.
    """

    def __init__(self, graph: Graph, analysis: Analysis) -> None:
        self.graph, self.analysis = graph, analysis
        self.nodes: list[Node] = []
        self.joins: list[Node] = []
        self.shares: dict[Value, tuple[Spread, Sequence[Value]]] = {}
        # What stands for a value, or for some of its layers. A value with no shares is itself.
        self.wholes: dict[Value, Value] = {}
        self.taken: dict[tuple[Value, int, range], Value] = {}
        self.zeros: set[Value] = set()
        self.origin = functools.cache(
            lambda origin, group, _: dataclasses.replace(origin, group=group)
        )
        # The node being rewritten, which lends its origin and phase.
        self.current = Node(ops.IDENTITY, (), (), Origin("", "output"))

    def split(self, inputs: Forms, outputs: Forms) -> Graph:
        """The new graph, with a port for each share."""
        entries = []
        for port, spread in zip(self.graph.inputs, inputs, strict=True):
            entries += _ports(port, spread, self._declare(port.value, spread, are_named=True))
        for node in self.graph.nodes:
            self.current = node
            self._add(node)
        exits = []
        for port, spread in zip(self.graph.outputs, outputs, strict=True):
            self.current = self.current.but(origin=Origin(port.name, "output"))
            exits += _ports(port, spread, self._read(port.value, spread))
        graph = prune(Graph(tuple(entries), tuple(self.nodes), tuple(exits)))
        dead = set(self.nodes).difference(graph.nodes)
        self.joins = [node for node in self.joins if node not in dead]
        return graph

    def _add(self, node: Node) -> None:
        analysis = self.analysis
        if node in analysis.staged:
            return self._add_stages(node, analysis.staged[node])
        if any(passage in analysis.opened for passage in passages(node)):
            return self._add_opened(node)
        is_at_hand = all(v in self.wholes or v not in self.shares for v in node.inputs)
        if node in analysis.takers:
            return self._add_taker(node, analysis.takers[node])
        if node in analysis.putters:
            self._add_putter(node, analysis.putters[node])
        elif node in analysis.cuts and not analysis.cuts[node][1].combine:
            spread, cut = analysis.cuts[node]
            is_small = all(value.type.size <= _FEW * len(spread.units) for value in node.outputs)
            if not (is_at_hand and is_small and spread.is_by_layer):
                self._add_shares(node, spread, cut)
        elif node in analysis.cuts and (not is_at_hand or self._is_in_layers(node)):
            return self._add_total(node, *analysis.cuts[node])
        else:
            is_at_hand = True
        # What can be made whole without gathering is made whole too, in case a reader needs that.
        if is_at_hand:
            self.nodes.append(node.rewired({v: self._whole(v) for v in node.inputs}))
            self.wholes.update((value, value) for value in node.outputs if value in self.shares)
        return None

    def _is_in_layers(self, node: Node) -> bool:
        return any(v in self.shares and self.shares[v][0].is_by_layer for v in node.inputs)

    def _add_shares(self, node: Node, spread: Spread, cut: Cut) -> None:
        forms = [spread.along(rows.axis) if rows else None for rows in cut.outputs]
        columns = list(map(self._declare, node.outputs, forms))
        self.nodes += self._each_share(node, spread, cut, columns)

    def _add_total(self, node: Node, spread: Spread, cut: Cut) -> None:
        """A reduction over the layers: one for each share, in at least float32, and their total."""
        (total,) = node.outputs
        results = [parts.running_total(cut.combine or "", total) for _ in spread.places]
        dtype = results[0].type.dtype
        for new in self._each_share(node, spread, cut, [results]):
            if dtype != total.type.dtype and "preferred_element_type" in node.op.params:
                new = new.but(op=ops.with_params(new.op, preferred_element_type=dtype))
            elif dtype != total.type.dtype:
                cast = ops.make(
                    "convert_element_type", jax.lax.convert_element_type, new_dtype=dtype
                )
                wide = Value(TensorType(new.inputs[0].type.shape, dtype), total.name)
                self.nodes.append(new.but(op=cast, outputs=(wide,)))
                new = new.but(inputs=(wide,))
            self.nodes.append(new)
        self._emit(parts.combine(cut.combine or "", results, total), results, total)

    def _each_share(
        self, node: Node, spread: Spread, cut: Cut, outputs: Sequence[Sequence[Value]]
    ) -> list[Node]:
        inputs = [
            self._read(value, spread.along(rows.axis))
            if rows
            else [self._whole(value)] * len(spread.units)
            for value, rows in zip(node.inputs, cut.inputs, strict=True)
        ]
        made = []
        for share, count in enumerate(spread.units):
            new = self._on(node, spread, share).but(
                inputs=tuple(column[share] for column in inputs),
                outputs=tuple(column[share] for column in outputs),
            )
            if node.op.name == "random_bits" and cut.inputs[0] is None and (rows := cut.outputs[0]):
                start, total = sum(spread.units[:share]), sum(spread.units)
                new = new.but(op=draw_rows(node, *rows, total, start, count))
            elif node.op is ops.SUM and (terms := [v for v in new.inputs if v not in self.zeros]):
                new = new.but(op=node.op if terms[1:] else ops.IDENTITY, inputs=tuple(terms))
            elif node.op is ops.SUM:
                self.zeros.update(new.outputs)
            elif changes := resized_params(node, new):
                new = new.but(op=ops.with_params(node.op, **changes))
            made.append(new)
        return made

    def _add_stages(self, scan: Node, spread: Spread) -> None:
        """One scan for each share, each handing its carries to the next."""
        consts, carry, sliced = ops.scan_parts(scan, scan.inputs)
        consts, carry = list(map(self._whole, consts)), list(map(self._whole, carry))
        inputs = [self._read(value, spread) for value in sliced]
        outputs = [self._declare(value, spread) for value in scan.outputs[len(carry) :]]
        bodies = (_unplaced(scan) if any(spread.places) else scan).bodies
        last = scan.outputs[: len(carry)]
        shares = list(enumerate(spread.ranges([scan.op.params["length"]])))
        for turn, (share, layers) in enumerate(
            shares[:: -1 if scan.op.params["reverse"] else 1], 1
        ):
            results = list(last) if turn == len(shares) else [value.twin() for value in last]
            self.nodes.append(
                self._on(scan, spread, share).but(
                    op=ops.scan(**{**scan.op.params, "length": len(layers)}),
                    inputs=(*consts, *carry, *(column[share] for column in inputs)),
                    outputs=(*results, *(column[share] for column in outputs)),
                    bodies=bodies,
                )
            )
            carry = results

    def _add_opened(self, node: Node) -> None:
        """A loop or a branch that some arrays go through in shares. Its bodies span places."""
        inputs: list[Spread | None] = [None] * len(node.inputs)
        outputs: list[Spread | None] = [None] * len(node.outputs)
        inside: dict[tuple[str, int, int], Spread] = {}
        for passage in passages(node):
            if spread := self.analysis.opened.get(passage):
                for forms, at in ((inputs, passage.input), (outputs, passage.output)):
                    if at is not None:
                        forms[at] = spread.along(spread.axis + passage.is_sliced)
                inside.update((("in", *at), spread) for at in passage.entries)
                inside.update((("out", *at), spread) for at in passage.exits)
        read, made = (
            list(map(self._read, node.inputs, inputs)),
            map(self._declare, node.outputs, outputs),
        )
        bodies = []
        for number, body in enumerate(node.bodies):
            inner = Splitter(body, self.analysis)
            entries = [inside.get(("in", number, at)) for at in range(len(body.inputs))]
            exits = [inside.get(("out", number, at)) for at in range(len(body.outputs))]
            bodies.append(inner.split(entries, exits))
            self.joins += inner.joins
        self.nodes.append(
            node.but(
                op=_recounted(node, list(map(len, read))),
                inputs=tuple(value for column in read for value in column),
                outputs=tuple(value for column in made for value in column),
                bodies=tuple(bodies),
                place=None,
            )
        )

    def _add_taker(self, node: Node, spread: Spread) -> None:
        (stack,), axis, params = node.inputs, spread.axis, node.op.params

        def take(layers: range, like: Value) -> Value:
            found = self._layers(stack, axis, layers)
            if node.op.name == "unstack":
                squeeze = ops.make("squeeze", jax.lax.squeeze, dimensions=(axis,))
                return self._emit(squeeze, [found], like.twin())
            if found.type.shape == like.type.shape:
                return found
            starts, limits = list(params["start_indices"]), list(params["limit_indices"])
            starts[axis], limits[axis] = 0, len(layers)
            op = ops.with_params(node.op, start_indices=tuple(starts), limit_indices=tuple(limits))
            return self._emit(op, [found], like.twin())

        for value, window in zip(node.outputs, windows.taken(node, axis) or (), strict=True):
            if own := spread.within(stack.type.shape, window):
                ranges = [shifted(each, window.start) for each in own.ranges(value.type.shape)]
                self.shares[value] = own, list(map(take, ranges, self._declare(value, own)))
            else:
                self.wholes[value] = take(window, value)

    def _add_putter(self, node: Node, spread: Spread) -> None:
        (stack,), axis = node.outputs, spread.axis
        sources = list(zip(node.inputs, windows.put(node, axis) or (), strict=False))
        results = zip(self._declare(stack, spread), spread.ranges(stack.type.shape), strict=True)
        for share, (result, layers) in enumerate(results):
            op, inputs = (
                node.op,
                [
                    self._whole(value)
                    if node.op.name == "stack"
                    else self._layers(value, axis, shifted(common, -window.start))
                    for value, window in sources
                    if (common := overlap(window, layers))
                ],
            )
            if node.op.name == "pad" and inputs:
                common, config = overlap(sources[0][1], layers), list(op.params["padding_config"])
                config[axis] = (common.start - layers.start, layers.stop - common.stop, 0)
                op = ops.with_params(op, padding_config=tuple(config))
            elif node.op.name == "pad":
                op = ops.fill(result.type.shape)
                self.zeros.update([result] * ops.is_zeros(self.graph, node.inputs[1]))
            inputs += map(self._whole, node.inputs[len(sources) :])
            new = self._on(node, spread, share)
            self.nodes.append(new.but(op=op, inputs=tuple(inputs), outputs=(result,)))

    def _declare(self, value: Value, spread: Spread | None, are_named: bool = False) -> list[Value]:
        """The new values that hold `value` in this form."""
        if spread is None:
            return [value]
        names = (
            _names(value.name, spread, value.type)
            if are_named
            else [value.name] * len(spread.units)
        )
        made = [
            dataclasses.replace(value, type=kind, name=name)
            for kind, name in zip(spread.types(value.type), names, strict=True)
        ]
        self.shares[value] = spread, made
        return made

    def _read(self, value: Value, spread: Spread | None) -> list[Value]:
        """`value` in this form."""
        if spread is None:
            return [self._whole(value)]
        own, shares = self.shares.get(value, (None, ()))
        if own and (own.axis, own.units) == (spread.axis, spread.units) and all(own.units):
            return list(shares)
        ranges = spread.ranges(value.type.shape)
        if spread.is_by_layer and value not in self.shares:
            for _, run in itertools.groupby(zip(spread.places, ranges, strict=True), itemgetter(0)):
                self._take_apart(value, spread.axis, [layers for _, layers in run])
        return [self._layers(value, spread.axis, each) for each in ranges]

    def _take_apart(self, value: Value, axis: int, ranges: Sequence[range]) -> None:
        """Cut a place's layers by one node. A slice for each would make their segments differ."""
        if len(ranges) > 1 and (value, axis, ranges[0]) not in self.taken:
            own = self._layers(value, axis, range(ranges[0].start, ranges[-1].stop))
            made = tuple([value.twin(with_size(value.type, axis, len(each))) for each in ranges])
            op, cause = ops.split(axis, tuple(map(len, ranges))), self.current
            self.nodes.append(Node(op, (own,), made, cause.origin, cause.phase))
            self.taken.update(zip([(value, axis, each) for each in ranges], made, strict=True))

    def _whole(self, value: Value) -> Value:
        if value in self.shares and value not in self.wholes:
            axis = self.shares[value][0].axis
            return self._layers(value, axis, range(value.type.shape[axis]))
        return self.wholes.get(value, value)

    def _layers(self, value: Value, axis: int, layers: range) -> Value:
        """Some of a value's layers, from the shares that have them."""
        if (value, axis, layers) in self.taken:
            return self.taken[value, axis, layers]
        spread, shares = self.shares.get(value, (None, ()))
        if spread and spread.axis == axis:
            held = list(zip(shares, spread.ranges(value.type.shape), strict=True))
        else:
            held = [(self._whole(value), range(value.type.shape[axis]))]
        found = []
        for share, own in held:
            if (common := overlap(own, layers)) and common != own:
                kind = with_size(share.type, axis, len(common))
                op = _slice(share.type, axis, shifted(common, -own.start))
                share = self._emit(op, [share], Value(kind, value.name))
            found += [share] if common else []
        if len(found) > 1:
            joined = Value(with_size(value.type, axis, len(layers)), value.name)
            found = [self._emit(ops.concatenate(axis), found, joined)]
            self.joins.append(self.nodes[-1])
        self.taken[value, axis, layers] = found[0]
        return found[0]

    def _on(self, node: Node, spread: Spread, share: int) -> Node:
        place = spread.places[share]
        origin = self.origin(
            node.origin, spread.groups[share] if place else node.origin.group, share
        )
        return node.but(origin=origin, place=place or node.place)

    def _emit(self, op: Op, inputs: Sequence[Value], result: Value) -> Value:
        """Add a node with no place, which will follow its data."""
        self.nodes.append(
            Node(op, tuple(inputs), (result,), self.current.origin, self.current.phase)
        )
        return result


def _ports(port: Port, spread: Spread | None, values: Sequence[Value]) -> list[Port]:
    if spread is None:
        return [port._replace(value=values[0])]
    columns = values, _names(port.name, spread, port.value.type), spread.places, spread.groups
    return [
        port._replace(value=value, name=name, place=place or port.place, group=group or port.group)
        for value, name, place, group in zip(*columns, strict=True)
    ]


def _names(name: str, spread: Spread, kind: TensorType) -> list[str]:
    before = ":, " * spread.axis
    return [name and f"{name}[{before}{r.start}:{r.stop}]" for r in spread.ranges(kind.shape)]


def _slice(kind: TensorType, axis: int, layers: range) -> Op:
    starts = tuple(layers.start * (each == axis) for each in range(len(kind.shape)))
    limits = with_size(kind, axis, layers.stop).shape
    return ops.make(
        "slice", jax.lax.slice, start_indices=starts, limit_indices=limits, strides=None
    )


def _recounted(node: Node, counts: Sequence[int]) -> Op:
    """The op of a loop or a branch, each of whose inputs has become so many."""
    params = node.op.params
    if node.op.name == "cond":
        return ops.cond(node.op.has_effects)
    if node.op.name == "scan":
        consts, carries, _ = map(sum, ops.scan_parts(node, counts))
        return ops.scan(**{**params, "num_consts": consts, "num_carry": carries})
    tested, read = params["cond_nconsts"], params["body_nconsts"]
    return ops.while_loop(
        cond_nconsts=sum(counts[:tested]), body_nconsts=sum(counts[tested:][:read])
    )


def _unplaced(node: Node) -> Node:
    """A layer runs wherever its share is, whatever it was tagged with."""
    bodies = tuple(body.with_nodes(map(_unplaced, body.nodes)) for body in node.bodies)
    return node.but(place=None, bodies=bodies)
