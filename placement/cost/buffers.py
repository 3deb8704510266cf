"""An estimate of the scratch memory that XLA's GPU compiler gives a segment.

It follows the compiler's steps. Fusion decides which values get a buffer. A segment's inputs and
outputs are row-major, so one that a kernel wants in another layout gets a second buffer. Then, from
the largest down, each goes in an output that is not yet written, or else in the scratch.
"""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from scipy.cluster.hierarchy import DisjointSet

from placement.cost.fusion import copied_slices, gpu_storage
from placement.cost.temporaries import last_reads
from placement.ir import ops, primitives
from placement.ir.graph import Graph, Node, Value
from placement.ir.precision import packed_bytes

_KEEP_LAYOUT = primitives.ELEMENTWISE | {
    *("concatenate", "pad", "slice", "split", "select_and_scatter_add"),
    *("reduce_window", "reduce_window_max", "reduce_window_min", "reduce_window_sum"),
}
# These write over an operand of their result's size, if nothing reads it later.
_UPDATES = {"dynamic_update_slice", "scatter", "scatter-add"}
_IN_PLACE = primitives.FUSIBLE | _UPDATES | {"all_reduce"}
# Only so many of the largest buffers are tried in outputs, since the search is quadratic.
_MOST_TRIED = 256


@dataclasses.dataclass(eq=False)
class _Buffer:
    """Bytes that are in use from one kernel to another, both included."""

    nbytes: int
    start: int
    end: int


def gpu_temporary_bytes(graph: Graph, donated: Sequence[int] = ()) -> int:
    """What running `graph` needs beyond its inputs and outputs. It may overwrite the `donated`."""
    walk, graph = _Walk(), _loops_first(graph)
    outputs, reads = walk.through(graph, _turned(graph))
    taken = {output: [output] for output in outputs}
    free = sorted(outputs, key=lambda output: output.start)
    for value in sorted((graph.inputs[at].value for at in donated), key=reads.__getitem__):
        nbytes = packed_bytes(value.type)
        if output := next((each for each in free if each.nbytes == nbytes), None):
            free.remove(output)
            taken[output].append(_Buffer(nbytes, 0, reads[value]))
    outputs.sort(key=lambda output: output.nbytes)
    buffers = sorted(walk.buffers, key=lambda buffer: -buffer.nbytes)
    scratch = buffers[_MOST_TRIED:]
    for buffer in buffers[:_MOST_TRIED]:
        for output in outputs:
            if output.nbytes >= buffer.nbytes and all(
                other.end < buffer.start or buffer.end < other.start for other in taken[output]
            ):
                taken[output].append(buffer)
                break
        else:
            scratch.append(buffer)
    changes = Counter[int]()
    for buffer in scratch:
        changes[buffer.start] += buffer.nbytes
        changes[buffer.end + 1] -= buffer.nbytes
    return max(itertools.accumulate(changes[time] for time in sorted(changes)), default=0)


def _loops_first(graph: Graph) -> Graph:
    """XLA puts off what no scan needs, such as the head's gradient, and so holds its operands."""
    needed, early = set[Value](), set[Node]()
    for node in reversed(graph.nodes):
        if node.op.name == "scan" or not needed.isdisjoint(node.outputs):
            early.add(node)
            needed.update(node.inputs)
    return graph.with_nodes(sorted(graph.nodes, key=lambda n: n not in early)) if early else graph


class _Walk:
    """The temporaries of a graph and of one turn of each of its loops, on one clock."""

    def __init__(self) -> None:
        self.buffers: list[_Buffer] = []
        self._time = 0

    def through(self, graph: Graph, turned: set[Value]) -> tuple[list[_Buffer], dict[Value, int]]:
        """Note its temporaries. Gives its outputs' buffers, and when each input is last read.

        An input or an output that is `turned` has a copy among them.
        """
        stored, bases = gpu_storage(graph)
        stored.difference_update(_sunk(graph))
        last = last_reads(graph, stored)
        given = {port.value for port in graph.inputs}
        results = {bases.get(value, value) for value in graph.returned} - given
        held: dict[Value, _Buffer] = {}
        ending: dict[int, list[Value]] = {}
        outputs: list[_Buffer] = []
        reads = dict.fromkeys(given, 0)
        for value in given:
            ending.setdefault(last.get(value, -1), []).append(value)
        for index, node in enumerate(graph.nodes):
            start = self._time = self._time + 1
            for value in node.inputs:
                if value in given and value in turned and value not in held:
                    held[value] = self._new(packed_bytes(value.type), start)
            self._inside(node)
            dying = ending.pop(index, [])
            spare = [v for v in dying if v in held] if node.op.name in _IN_PLACE else []
            if node.op.name not in _UPDATES:  # Only another update reuses an update's buffer.
                spare = [
                    v for v in spare if v in given or graph.producers[v].op.name not in _UPDATES
                ]
            for value in dying:
                reads[value] = self._time
                if value in held:
                    held[value].end = self._time
            for value in filter(stored.__contains__, node.outputs):
                nbytes = packed_bytes(value.type)
                if value in results:
                    written = self._time + (value in turned)
                    outputs.append(_Buffer(nbytes, written if value in turned else start, 1 << 62))
                    if value not in turned:
                        continue
                if old := next((v for v in spare if held[v].nbytes == nbytes), None):
                    spare.remove(old)
                    held[value] = held[old]
                else:
                    held[value] = self._new(nbytes, start)
                held[value].end = self._time + (value in results)
                ending.setdefault(last.get(value, -1), []).append(value)
        return outputs, reads

    def _inside(self, node: Node) -> None:
        start = self._time
        for body in node.bodies:
            copied = copied_slices(node)[0] if node.op.name == "scan" else ()
            results, _ = self.through(body, set(copied))
            if node.op.name in ("scan", "while"):
                for result in results:
                    self.buffers.append(result)
                    result.end = result.start
        for nbytes in _workspace(node):
            self._new(nbytes, start)

    def _new(self, nbytes: int, start: int) -> _Buffer:
        self.buffers.append(_Buffer(nbytes, start, self._time))
        return self.buffers[-1]


def _sunk(graph: Graph) -> Iterator[Value]:
    """A loop's constants that repeat one number. XLA makes them inside it, where they are fused."""
    for node in graph.nodes:
        for value in ops.scan_parts(node, node.inputs)[0] if node.op.name == "scan" else ():
            source = graph.producers.get(value)
            if source and source.op.name == "broadcast_in_dim" and source.inputs[0].type.size == 1:
                yield value


def _workspace(node: Node) -> Iterable[int]:
    if node.op.name == "select_and_scatter_add":
        # Max pooling's gradient becomes a scatter into zeros, of the maxima, each with an index for
        # each axis.
        pooled, whole = (value.type for value in node.inputs)
        return [packed_bytes(whole), packed_bytes(pooled), *[4 * pooled.size] * len(pooled.shape)]
    if node.op.name == "dot_general" and node.op.params["dimension_numbers"][1][0]:
        # A batch of products sums over one axis, so an operand that has several is rearranged.
        shape, summed = node.inputs[0].type.shape, node.op.params["dimension_numbers"][0][0]
        if sum(shape[axis] > 1 for axis in summed) > 1:
            return [max(packed_bytes(value.type) for value in node.inputs)]
    return ()


def _turned(graph: Graph) -> set[Value]:
    """The values that are not row-major. A layout spreads through the operations that keep it."""
    seeds = [value for node in graph.nodes for value in _turned_by(graph, node)]
    if not seeds:
        return set()
    alike = DisjointSet(seeds)
    for node in graph.nodes:
        if node.op.name in _KEEP_LAYOUT:
            rank = _rank(node.outputs[0])
            for value in (*node.inputs, *node.outputs):
                if _rank(value) == rank > 1:
                    alike.add(node.outputs[0])
                    alike.add(value)
                    alike.merge(value, node.outputs[0])
    return set().union(*map(alike.subset, {alike[value] for value in seeds}))


def _turned_by(graph: Graph, node: Node) -> Iterator[Value]:
    name, params = node.op.name, node.op.params
    if name == "conv_general_dilated":  # cuDNN is given channels last.
        values = (*node.inputs, *node.outputs)
        for value, spec in zip(values, params["dimension_numbers"], strict=True):
            if len(spec) - 1 not in spec[:2]:
                yield value
    elif name == "dot_general":  # A batch of products is given its batch's axes first.
        for value, batch in zip(node.inputs, params["dimension_numbers"][1], strict=True):
            long = [axis for axis, length in enumerate(value.type.shape) if length > 1]
            if not set(long[: len(set(batch).intersection(long))]).issubset(batch):
                yield value
    elif name == "transpose":  # That of a batch of products is only another layout of it.
        source, shape = graph.producers.get(node.inputs[0]), node.inputs[0].type.shape
        order = [axis for axis in params["permutation"] if shape[axis] > 1]
        if source and source.op.name == "dot_general" and order[:-2] != sorted(order)[:-2]:
            yield node.outputs[0]
    elif name == "scan":  # A stack has the layout of its slices.
        body, carries = node.bodies[0], params["num_carry"]
        inner = _turned(body)
        stacks = (*ops.scan_parts(node, node.inputs)[2], *node.outputs[carries:])
        slices = (*ops.scan_parts(node, body.inputs)[2], *body.outputs[carries:])
        yield from (
            stack for stack, port in zip(stacks, slices, strict=True) if port.value in inner
        )


def _rank(value: Value) -> int:
    return sum(length > 1 for length in value.type.shape)
