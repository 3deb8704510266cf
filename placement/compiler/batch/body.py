"""A body: some nodes of the whole batch's graph, rewritten for a part of a given size.

Where the part starts is a value, so one body serves every part of its size, on any device.
"""

from collections.abc import Mapping, Sequence

import jax.numpy as jnp

from placement.compiler.batch import parts
from placement.compiler.batch.analysis import LOCAL, Analysis, Label, Partial, Split
from placement.compiler.batch.axes import Rows, resized_params
from placement.compiler.batch.draws import draw_rows
from placement.compiler.batch.stacked_totals import add_inside_scans
from placement.ir import ops
from placement.ir.graph import Graph, Node, Op, Port, Value


def piece_like(value: Value, form: Label, batch: int, size: int) -> Value:
    """A value for what a part of `size` examples has of `value`."""
    if isinstance(form, Rows):
        return value.twin(parts.resized(value.type, form, batch, size))
    return value.twin()


class Body:
    """The rewriting, which is done on construction.

    Args:
        given: The form in which each value that the nodes read is handed to them.
        written: For some values with rows, a whole one among those given to write the rows into.

    Attributes:
        offset: Where the part starts, if anything has needed to know.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        given: Mapping[Value, Label],
        batch: int,
        size: int,
        written: Mapping[Value, Value] = {},
    ) -> None:
        self._batch, self._size = batch, size
        self._forms, self._written = dict(given), dict(written)
        self._pieces = {v: piece_like(v, form, batch, size) for v, form in given.items()}
        self._inputs = list(self._pieces.values())
        self._converted: dict[tuple[Value, Label], Value] = {}
        self._nodes: list[Node] = []
        self.offset: Value | None = None
        for self._current in nodes:
            self._add(self._current)
            for value in filter(written.__contains__, self._current.outputs):
                self._write(value)

    def graph(
        self,
        results: Sequence[tuple[Value, Label]],
        totals: Sequence[Value] = (),
        carries: bool = False,
    ) -> Graph:
        """The body, which returns `results` in these forms, and then running `totals` of shares.

        After the values given, it takes the totals so far if it `carries` them, then any offset.
        Last it returns the arrays that it has `written` into.
        """
        outputs = [self._read(value, form) for value, form in results]
        returned, carried = set(outputs), []
        shares = {self._pieces[value]: value for value in totals}
        sums: dict[Value, Value] = {}
        plain, self._nodes = self._nodes, []
        for self._current in plain if totals else ():
            self._nodes.append(self._current)
            for share in filter(shares.__contains__, self._current.outputs):
                sums[shares[share]] = self._total(shares[share], carries, share in returned)
        nodes, self._nodes = self._nodes or plain, plain
        if carries:
            makers = {node.outputs[0]: node for node in nodes if node.outputs}
            carried = [makers[sums[value]].inputs[0] for value in totals]
        inputs = [*self._inputs, *carried, *filter(None, [self.offset])]
        outputs += [*(sums[value] for value in totals), *self._written.values()]
        graph = Graph(tuple(map(Port, inputs)), tuple(nodes), tuple(map(Port, outputs)))
        return add_inside_scans(graph, set(carried))

    def _write(self, new: Value) -> None:
        """Later nodes read the rows back. Otherwise XLA would copy the whole array for them."""
        rows, piece, batch, size = self._forms[new], self._pieces[new], self._batch, self._size
        assert isinstance(rows, Rows)
        inputs = self._pieces[self._written[new]], piece, self._start()
        whole = self._written[new] = self._emit(parts.put(rows, batch, size), inputs, new)
        self._pieces[new] = self._emit(parts.take(rows, batch, 0, size), [whole, inputs[2]], piece)

    def _total(self, value: Value, carries: bool, is_returned: bool) -> Value:
        """Add this part's share to the total at once, so that it need not be held."""
        share, form = self._pieces[value], self._forms[value]
        assert isinstance(form, Partial)
        total = parts.running_total(form.combine, share)
        if form == LOCAL and jnp.issubdtype(share.type.dtype, jnp.inexact):
            share = self._emit(ops.sum_of([share], total), [share], total)
            share = self._emit(parts.scale(self._size / self._batch), [share], total)
        elif not (carries or is_returned) and share.type == total.type:
            return share
        terms = [total.twin(), share] if carries else [share]
        return self._emit(parts.combine(form.combine, terms, total), terms, total)

    def _add(self, node: Node) -> None:
        split: Split = node.split or Split((None,) * len(node.inputs))
        inputs = tuple(map(self._read, node.inputs, split.inputs))
        forms = split.outputs or (None,) * len(node.outputs)
        for value, form in zip(node.outputs, forms, strict=True):
            self._forms[value] = form
            self._pieces[value] = piece_like(value, form, self._batch, self._size)
        new = node.but(inputs=inputs, outputs=tuple([self._pieces[v] for v in node.outputs]))
        if split.bodies:
            new = self._with_split_bodies(new, split.bodies)
        elif node.op.name == "random_bits" and split.inputs[0] is None and forms[0]:
            assert isinstance(forms[0], Rows)
            op = draw_rows(node, *forms[0], self._batch, 0, self._size)
            new = new.but(op=op, inputs=(*inputs, self._start()))
        elif split.cut and (changes := resized_params(node, new)):
            new = new.but(op=ops.with_params(node.op, **changes))
        self._nodes.append(new)

    def _read(self, value: Value, form: Label) -> Value:
        """`value` in the form that a node reads it."""
        held, piece = self._forms.get(value), self._pieces.get(value, value)
        if form == held or form is None:
            return piece
        if (value, form) not in self._converted:
            batch, size = self._batch, self._size
            like = piece_like(value, form, batch, size)
            if isinstance(form, Rows):
                # A part's own statistic is repeated along the whole batch, so any rows will do.
                start = [] if held == LOCAL else [self._start()]
                made = self._emit(parts.take(form, batch, 0, size), [piece, *start], like)
            else:  # A sum over the part, scaled up to stand for the batch that its readers expect.
                made = self._emit(parts.scale(batch / size), [piece], like)
            self._converted[value, form] = made
        return self._converted[value, form]

    def _with_split_bodies(self, node: Node, analyses: Sequence[Analysis]) -> Node:
        """A loop or a branch. Bodies that must know where the part starts are told first."""
        bodies, has_offset = [], []
        for graph, analysis in zip(node.bodies, analyses, strict=True):
            given = {port.value: analysis.labels.get(port.value) for port in graph.inputs}
            size = self._size * analysis.batch // self._batch  # Less, in a `shard_map`.
            inner = Body(annotated(graph, analysis).nodes, given, analysis.batch, size)
            inner._current = node.but(place=None, task=None, bodies=())
            results = zip(graph.outputs, analysis.returned, strict=True)
            bodies.append(inner.graph([(port.value, form) for port, form in results]))
            has_offset.append(inner.offset is not None)
        extra = [self._start()] * any(has_offset)
        for index, body in enumerate(bodies if extra else ()):
            *rest, last = (
                body.inputs if has_offset[index] else (*body.inputs, Port(extra[0].twin()))
            )
            bodies[index] = Graph((last, *rest), body.nodes, body.outputs)
        if node.op.name == "scan":
            op = ops.with_params(node.op, num_consts=node.op.params["num_consts"] + len(extra))
            return node.but(op=op, inputs=(*extra, *node.inputs), bodies=tuple(bodies))
        if node.op.name == "shard_map":
            op = ops.with_params(node.op, in_specs=((),) * len(extra) + node.op.params["in_specs"])
            return node.but(op=op, inputs=(*extra, *node.inputs), bodies=tuple(bodies))
        choice, *operands = node.inputs
        op = ops.cond(node.op.has_effects)
        return node.but(op=op, inputs=(choice, *extra, *operands), bodies=tuple(bodies))

    def _start(self) -> Value:
        self.offset = self.offset or Value(parts.OFFSET, "row_offset")
        return self.offset

    def _emit(self, op: Op, inputs: Sequence[Value], like: Value) -> Value:
        node, result = self._current, like.twin()
        self._nodes.append(Node(op, tuple(inputs), (result,), node.origin, node.phase, node.place))
        return result


def annotated(graph: Graph, analysis: Analysis) -> Graph:
    """The graph with each node carrying what the analysis found of it, so that its copies do."""

    def carrying(node: Node) -> Node:
        if node in analysis.loops:
            return node.but(op=ops.with_params(node.op, batch_axes=analysis.loops[node]))
        if node not in analysis.nodes:
            return node
        outputs = tuple([analysis.labels.get(value) for value in node.outputs])
        return node.but(split=analysis.nodes[node]._replace(outputs=outputs))

    return graph.with_nodes(map(carrying, graph.nodes))
