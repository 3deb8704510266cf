"""The kernels that XLA's GPU compiler would fuse a graph into.

Element-wise work and rearrangements are computed inside whatever reads them, a reduction too, and
once for each reader unless storing them moves less. So is the reduction of a short row, as in a
softmax or a norm. A product reads its operands from memory in any layout, and widens them itself.
Loops that can run together and read one large array are joined.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable

from placement.ir import ops, primitives, timing
from placement.ir.graph import Graph, Node, Port, Value
from placement.ir.precision import packed_bytes
from placement.ir.primitives import FUSIBLE, VIEWS, Kind, of_kind
from placement.ir.timing import Kernel

_INLINED = (FUSIBLE | of_kind(Kind.MOVE) | {"gather", "random_bits"}) - {"dynamic_update_slice"}
_REDUCTIONS = frozenset(n for n in of_kind(Kind.LOOP) if n.startswith(("reduce", "argm")))
# Their time, with that of their reads and writes, is the links'.
_COLLECTIVES = frozenset({"all_gather", "all_reduce", "all_to_all", "reduce_scatter"})
# These touch only so much of their first input as the input at this position has.
_IN_PLACE = {"dynamic_update_slice": 1, "scatter": 2, "scatter-add": 2}
# XLA's limit on a fusion's operands and results.
_MOST_ARRAYS = 96
# One block of threads holds a row of about so many elements.
_LONGEST_ROW = 1 << 15


@dataclasses.dataclass(eq=False)
class _Loop:
    """What it takes to compute some values: the bytes read of arrays in memory, and arithmetic."""

    reads: dict[Value, int] = dataclasses.field(default_factory=dict)
    operations: int = 0
    written: int = 0

    def absorb(self, other: "_Loop") -> None:
        for value, size in other.reads.items():
            self.reads[value] = max(size, self.reads.get(value, 0))
        self.operations += other.operations
        other.operations = 0  # Arithmetic is seldom what takes the time, so it is counted once.


def gpu_kernels(graph: Graph) -> dict[Node, Kernel]:
    """Each kernel, under a node whose result it writes. Bodies are not looked into."""
    return {
        node: timing.kernel(node, loop.operations, sum(loop.reads.values()) + loop.written)
        for node, loop in _Fuser(graph).loops.items()
    }


def scan_copies(scan: Node) -> list[Kernel]:
    """The kernels of one turn that only take an array out of a stack, or put one in."""
    kinds = "dynamic_slice", "dynamic_update_slice"
    return [
        Kernel(kind, "", 0, 0, 2 * packed_bytes(value.type))
        for kind, values in zip(kinds, copied_slices(scan), strict=True)
        for value in values
    ]


def copied_slices(scan: Node) -> tuple[list[Value], list[Value]]:
    """The values of a turn that are copied out of their stacks, and those copied into theirs.

    A loop over elements reads and writes its stacks in place, but a product or a collective needs
    arrays of its own. XLA removes a scan of one turn.
    """
    (body,) = scan.bodies
    if scan.op.params["length"] == 1:
        return [], []
    fuser = _Fuser(body)

    def copied(ports: Iterable[Port]) -> list[Value]:
        return [p.value for p in ports if fuser.bases.get(p.value, p.value) in fuser.apart]

    sliced = ops.scan_parts(scan, body.inputs)[2]
    return copied(sliced), copied(body.outputs[scan.op.params["num_carry"] :])


def gpu_storage(graph: Graph) -> tuple[set[Value], dict[Value, Value]]:
    """The results that get a buffer, and for each other layout of a buffer's value, that value."""
    fuser = _Fuser(graph)
    return fuser.stored, fuser.bases


class _Fuser:
    def __init__(self, graph: Graph) -> None:
        self.loops: dict[Node, _Loop] = {}
        self.stored: set[Value] = set()
        # What is read or written by a kernel that nothing is fused into.
        self.apart: set[Value] = set()
        self._graph = graph
        self._pending: dict[Value, _Loop] = {}
        # The array in memory that a value is another layout of.
        self.bases: dict[Value, Value] = {}
        # A node's level counts the kernels that must end before it, and that it cannot be part of.
        self._levels: dict[Node, int] = {}
        self._read_at: dict[Value, set[int]] = defaultdict(set)
        self._sharing: dict[tuple[int, Value], _Loop] = {}
        self._inlined = set(filter(_is_inlined, graph.nodes))
        ready: dict[Value, int] = {}
        for node in graph.nodes:
            level = self._levels[node] = max([ready.get(v, 0) for v in node.inputs], default=0)
            ready.update(dict.fromkeys(node.outputs, level + (node not in self._inlined)))
            for value in node.inputs:
                self._read_at[value].add(level)
        for node in graph.nodes:
            self._add(node)

    def _add(self, node: Node) -> None:
        name = node.op.name
        if (name in VIEWS or (name == "transpose" and self._is_free(node))) and node.inputs[
            0
        ] not in self._pending:
            self.bases[node.outputs[0]] = self.bases.get(node.inputs[0], node.inputs[0])
            return
        if name not in _INLINED and name not in _REDUCTIONS and name != "dynamic_update_slice":
            for value in node.inputs:
                if not (name == "dot_general" and self._is_widened(value)):
                    self._store(value)
                    self.apart.add(self.bases.get(value, value))
            self.apart.update(node.outputs)
        loop = self._loop(node)
        self.stored.update(() if node in self._inlined else node.outputs)
        if node in self._inlined:
            for value in node.outputs:
                self._pending[value] = loop
            for value in node.outputs:
                if value in self._graph.returned or self._is_worth_storing(value):
                    self._store(value)
        elif node.outputs and name not in _COLLECTIVES:
            window = _IN_PLACE.get(name)
            loop.written = _bytes([node.inputs[window]] if window else node.outputs)
            if name in _REDUCTIONS:
                self._join(node, loop, node.inputs[0].type.size)
            else:
                self.loops[node] = loop

    def _loop(self, node: Node) -> _Loop:
        loop, is_update = _Loop(operations=timing.operations(node)), node.op.name in _IN_PLACE
        for position, value in enumerate(node.inputs[is_update:]):
            if value in self._pending:
                loop.absorb(self._pending[value])
            elif value.type.shape:
                loop.reads[self.bases.get(value, value)] = packed_bytes(value.type)
            if not position and primitives.of(node).selects:
                share = min(1.0, node.outputs[0].type.size / max(1, value.type.size))
                loop.reads = {each: round(size * share) for each, size in loop.reads.items()}
        return loop

    def _is_free(self, transpose: Node) -> bool:
        """Whether its readers can take the operand's layout, or a product can write this one."""
        source = self._graph.producers.get(transpose.inputs[0])
        is_returned = transpose.outputs[0] in self._graph.returned
        return not is_returned or (source is not None and source.op.name == "dot_general")

    def _is_widened(self, value: Value) -> bool:
        """Whether it is made from as many narrower elements, as quantised weights are.

        XLA fuses only a plain vector of scales: none by groups, and none with an axis of 1.
        """
        reads, kind = self._pending[value].reads if value in self._pending else {}, value.type
        scales = [each.type for each in reads if each.type.size != kind.size]
        is_plain = all(each.size in kind.shape and 1 not in each.shape for each in scales)
        is_narrow = len(scales) < len(reads) and 4 * sum(reads.values()) < 3 * packed_bytes(kind)
        return is_plain and is_narrow

    def _is_worth_storing(self, value: Value) -> bool:
        reads, readers = self._pending[value].reads, len(self._read_at[value])
        if readers > 1:
            return (readers - 1) * sum(reads.values()) > (readers + 1) * packed_bytes(value.type)
        return len(reads) > _MOST_ARRAYS

    def _store(self, value: Value) -> None:
        if (source := self._pending.pop(value, None)) is None:
            return
        self.stored.add(value)
        loop = _Loop(written=packed_bytes(value.type))
        loop.absorb(source)
        node = self._graph.producers[value]
        joined = self._join(node, loop, value.type.size)
        # A later loop that joins this one has the value at hand.
        self._sharing[self._levels[node], value] = joined

    def _join(self, node: Node, loop: _Loop, size: int) -> _Loop:
        """Add a loop over `size` elements, to an earlier one if they share such an array."""
        keys = [(self._levels[node], value) for value in loop.reads if value.type.size >= size]
        host = next(filter(None, map(self._sharing.get, keys)), self.loops.get(node))
        if host is None:
            host = self.loops[node] = loop
        else:
            for key in keys:
                if self._sharing.get(key) is host:
                    del loop.reads[key[1]]
            host.absorb(loop)
            host.written += loop.written
        self._sharing.update(dict.fromkeys(keys, host))
        return host


def _is_inlined(node: Node) -> bool:
    if node.op.name not in _REDUCTIONS:
        return node.op.name in _INLINED
    shape = node.inputs[0].type.shape
    is_by_rows = len(shape) > 1 and tuple(node.op.params.get("axes", ())) == (len(shape) - 1,)
    return is_by_rows and shape[-1] <= _LONGEST_ROW


def _bytes(values: Iterable[Value]) -> int:
    return sum([packed_bytes(value.type) for value in values])
