"""What each unit computes, holds and exchanges, in a form that scales to any mesh and any batch.

The graph is sharded once, for a probe. Its specs say which values have the batch's rows and which
lengths `model` splits, and neither depends on a mesh's sizes. Alike kernels are listed once.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from placement.auto.line import Line, is_late
from placement.auto.sizes import Array, Scalable, Tally
from placement.auto.units import Units
from placement.compiler.pipeline.weight_scans import stacked_operands, weight_work
from placement.compiler.remat.scans import recompute_in_scans
from placement.compiler.sharding.dimensions import walk
from placement.compiler.sharding.partial_sums import sum_before_reducing
from placement.compiler.sharding.partition import partition
from placement.compiler.sharding.specs import shard
from placement.compiler.simplify.dce import prune
from placement.compiler.simplify.sums import regroup_sums
from placement.cost.kernels import every_kernel
from placement.devices import Context, Mesh, Place
from placement.ir import ops, primitives
from placement.ir.graph import Graph, Node, Phase, Port, Role, Value
from placement.ir.precision import packed_bytes
from placement.ir.rewrite import moved, substituted
from placement.ir.sharding import DATA, FSDP, MODEL
from placement.options import Options

# The work of a unit: in a pipeline's three kinds of task, and once a step.
FORWARD, BACKWARD, WEIGHTS, UPDATE = range(4)
_HELD = (Role.PARAMETER, Role.FROZEN, Role.STATE)
_MOVES_NOTHING = primitives.VIEWS | {ops.IDENTITY.name}


class Profile:
    """A model, unit by unit.

    Attributes:
        graph: On one probe for each unit.
        batch: How many rows it has, or 1.
        kernels: The distinct ones.
        runs: How often each unit runs each of them, in each kind of work.
        weights, optimizer, data: What is there all through a step, its results too.
        results: Those results that have the batch's rows.
        gradients, totals: The parameters' gradients, and sums of them over micro-batches.
        kept: What the backward pass is handed: if it redoes nothing, what is cheap, or all.
        put_off: What a stack's backward pass hands to its weights' gradients, if they can wait.
        most_put_off: The last of the three ways of `kept` in which they can, or -1.
        largest: Each unit's largest activation.
        multiplied: The weights, as products with the batch read them.
        statistics: The sums over the batch that are no gradients of parameters.
        exchanged: The operands of collectives over `model`, forward and backward. One that goes
            twice round the ring counts twice.
    """

    def __init__(self, units: Units, device_type: str, options: Options) -> None:
        self.names = list(units.stand_ins)
        axes = {**dict.fromkeys((*units.axes, DATA, FSDP), 1), MODEL: 2}
        axes |= {axis: size for axis, size in units.axes.items() if size}
        probes: dict[Place, Place] = {
            stand_in: _probe(device_type, number, axes)
            for number, stand_in in enumerate(units.stand_ins.values())
        }
        self._numbers = {probe: unit for unit, probe in enumerate(probes.values())}
        graph = regroup_sums(prune(_one_turn(moved(units.graph, probes.__getitem__))))
        self.graph, batch, _ = shard(
            graph, units.batch, Options(shardings=options.shardings), joins_sums=False
        )
        sizes = (value.type.shape[axis or 0] for value, axis in batch.items() if value.type.shape)
        self.batch = next(sizes, 1) or 1
        layers = [units.layers.get(name, 1) for name in self.names]
        self.line = Line(self.graph, self._numbers, batch, layers)
        self._list_kernels(device_type != "cpu")
        self._tally_ports()
        self._tally_nodes()
        forms = [recompute_in_scans(self.graph, _always(effort)) for effort in (None, 0, 1)]
        self.kept = self._kept(forms)
        self.put_off, self.most_put_off = self._put_off(forms)
        self.exchanged = self._exchanged(device_type, axes)

    def _tally(self) -> Tally:
        return Tally(len(self.names))

    def _list_kernels(self, is_gpu: bool) -> None:
        numbers: dict[Scalable, int] = {}
        counts, work = Counter[tuple[int, int, int]](), self._work()
        for kernel, node, outer, turns in every_kernel(self.graph, is_gpu):
            arrays = tuple(map(Array.of, (*node.reads, *node.outputs)))
            number = numbers.setdefault(Scalable(kernel, arrays), len(numbers))
            counts[work.get(node, work[outer]), self._numbers[outer.where], number] += turns
        self.kernels = list(numbers)
        self.runs = np.zeros((UPDATE + 1, len(self.names), len(numbers)), np.float32)
        for index, count in counts.items():
            self.runs[index] = count

    def _work(self) -> dict[Node, int]:
        """What kind each node's is. Backward work can be put off if no rows come of it."""
        graph, kinds = self.graph, dict[Node, int]()
        for node in reversed(graph.nodes):
            readers = (reader for value in node.outputs for reader in graph.readers.get(value, ()))
            if node.phase is Phase.UPDATE:
                kinds[node] = UPDATE
            elif not (is_late(self.line.vertices[node]) and graph.has_backward):
                kinds[node] = FORWARD
            elif any(kinds[each] in (FORWARD, BACKWARD) for each in readers) or node.bodies:
                kinds[node] = BACKWARD
                kinds.update(dict.fromkeys(weight_work(node), WEIGHTS))
            else:
                kinds[node] = BACKWARD if _sends_rows(graph, node) else WEIGHTS
        return kinds

    def _tally_ports(self) -> None:
        graph = self.graph
        self.weights, self.optimizer, self.data = self._tally(), self._tally(), self._tally()
        self.gradients, self.totals, self.results = self._tally(), self._tally(), self._tally()
        for port in graph.outputs:
            if port.role is Role.DATA and Array.of(port.value).has_rows:
                unit, array = self._held(port, port.value)
                pairs = zip(port.value.spec or (), port.value.type.shape, strict=False)
                lengths = tuple([length for axes, length in pairs if DATA not in axes])
                self.results.add(unit, array._replace(lengths=lengths))
        tallies = {Role.OPTIMIZER: self.optimizer, **dict.fromkeys(_HELD, self.weights)}
        fresh = [
            port if port.replaces is None else graph.inputs[port.replaces]
            for port in graph.outputs
            if port.role is not Role.GRADIENT
        ]
        for port in (*graph.inputs, *(port for port in fresh if not port.donated)):
            if port.role is not Role.GRADIENT:
                tallies.get(port.role, self.data).add(*self._held(port, port.value))
        for port in graph.inputs:
            if port.role is Role.PARAMETER and graph.has_backward:
                total = port.value.twin(ops.widened(port.value.type))
                self.gradients.add(*self._held(port, port.value))
                self.totals.add(*self._held(port, total))

    def _held(self, port: Port, value: Value) -> tuple[int, Array]:
        """A port's unit, and an array of its shape. A stack is not sharded along its layers."""
        unit, shape = self._numbers[port.where], value.type.shape
        is_stack = shape[:1] == (self.line.layers[unit],)
        return unit, Array.of(value)._replace(lengths=shape[is_stack:])

    def _tally_nodes(self) -> None:
        self.largest, self.multiplied, self.statistics = self._tally(), self._tally(), self._tally()
        largest: dict[int, Array] = {}
        results = set(_sources(self.graph, self.graph.returned, _MOVES_NOTHING.__contains__))
        for node, outer, turns in walk(self.graph):
            if node.bodies or outer.phase is Phase.UPDATE:
                continue
            unit, read = self._numbers[outer.where], list(map(Array.of, node.reads))
            made = list(map(Array.of, node.outputs))
            is_passing = node.op.name not in primitives.FUSIBLE and results.isdisjoint(node.outputs)
            if is_passing and any(each.has_rows for each in made):
                largest[unit] = max(largest.get(unit, made[0]), *made)
            if outer.phase is not Phase.FORWARD or not any(each.has_rows for each in read):
                continue
            if node.op.name in primitives.PRODUCTS or node.op.name == "gather":
                for each in (each for each in read if not each.has_rows):
                    self.multiplied.add(unit, each, turns)
            elif made and not made[0].has_rows:
                self.statistics.add(unit, made[0], turns)
        for unit, array in largest.items():
            self.largest.add(unit, array)

    def _put_off(self, forms: Sequence[Graph]) -> tuple[Tally, int]:
        tally, last = self._tally(), -1
        for number, form in enumerate(forms):
            if split := [(n, own) for n in form.nodes if (own := stacked_operands(form, n))]:
                tally, last = self._tally(), number
            for scan, own in split:
                for array in map(Array.of, own):
                    tally.add(self._numbers[scan.where], array, scan.op.params["length"])
        return tally, last

    def _kept(self, forms: Sequence[Graph]) -> list[Tally]:
        """A scan's stacks are exact. Elsewhere a residual stands for what it can be redone from."""
        graph, kept = self.graph, [self._tally() for _ in range(3)]
        for tally, form in zip(kept, forms, strict=True):
            for value, node in _residuals(form):
                if node.op.name == "scan":  # A new stack has no spec, but its slices have.
                    own = node.bodies[0].outputs[node.outputs.index(value)].value
                    array = Array.of(own)._replace(nbytes=packed_bytes(value.type))
                    tally.add(self._numbers[node.where], array, array.has_rows)
        loose = [value for value, node in _residuals(graph) if node.op.name != "scan"]
        stored = _sources(graph, loose, lambda name: name in primitives.FUSIBLE)
        costly = _sources(graph, loose, lambda name: name not in primitives.COSTLY)
        # Between checkpoints, a square root of them is kept, and as many again come back at once.
        sparse = min(1, 2 / math.sqrt(len(costly) or 1))
        for tally, values, times in zip(
            kept, (stored, costly, costly), (1, 1, sparse), strict=True
        ):
            for value in values:
                tally.add(self._numbers[graph.places[value]], Array.of(value), times)
        return kept

    def _exchanged(self, device_type: str, axes: Mapping[str, int]) -> tuple[Tally, Tally]:
        # On this mesh, the specs that fit still tell which values have rows.
        shards = next((n for n in range(2, min(self.batch, 64) + 1) if self.batch % n == 0), 1)
        mesh = _probe(device_type, 0, {**axes, DATA: shards} if axes[DATA] == 1 else axes)
        found = self._tally(), self._tally()
        own: dict[Place, list[Node]] = defaultdict(list)
        for node in self.graph.nodes:
            if node.phase is not Phase.UPDATE:
                own[node.where].append(node)
        known: dict[Hashable, list[tuple[bool, Array, int]]] = {}
        for probe, nodes in own.items():
            key = tuple(
                [
                    (node.op.key, *(v.type for v in node.inputs), *(v.spec for v in node.inputs))
                    for node in nodes
                ]
            )
            if key not in known:
                known[key] = list(_collectives(self.graph, nodes, mesh))
            for is_backward, array, times in known[key]:
                found[is_backward].add(self._numbers[probe], array, times)
        return found


def _always(effort: float | None) -> Callable[[Place], float | None]:
    return lambda place: effort


def _sends_rows(graph: Graph, node: Node) -> bool:
    return any(
        reader.place != node.place and Array.of(value).has_rows
        for value in node.outputs
        for reader in graph.readers.get(value, ())
    )


def _probe(device_type: str, number: int, axes: Mapping[str, int]) -> Mesh:
    width = math.prod(axes.values())
    return Mesh([Context(device_type, number * width + i) for i in range(width)], **axes)


def _collectives(
    graph: Graph, nodes: Sequence[Node], mesh: Mesh
) -> Iterator[tuple[bool, Array, int]]:
    made = dict.fromkeys(value for node in nodes for value in node.outputs)
    given = dict.fromkeys(value for node in nodes for value in node.reads if value not in made)
    inside = set(nodes)
    left = (
        v for v in made if v in graph.returned or not inside.issuperset(graph.readers.get(v, ()))
    )
    part = Graph(tuple(map(Port, given)), tuple(nodes), tuple(map(Port, left)))
    explicit = partition(sum_before_reducing(part), mesh).graph
    for node, outer, turns in walk(explicit):
        if "is_forced" in node.op.params and MODEL in node.op.params["axes"]:
            array = Array.of(node.outputs[0])._replace(split=1)
            passes = 2 if node.op.name == "all_reduce" else 1
            yield outer.phase is not Phase.FORWARD, array, turns * passes


def _residuals(graph: Graph) -> Iterator[tuple[Value, Node]]:
    for node in graph.nodes:
        for value in node.outputs if node.phase is Phase.FORWARD else ():
            readers = graph.readers.get(value, ())
            if any(n.phase is Phase.BACKWARD for n in readers):
                yield value, node


def _sources(
    graph: Graph, values: Iterable[Value], is_redone: Callable[[str], bool]
) -> list[Value]:
    """The activations that these are made from by ops that are redone, or else themselves."""
    seen, pending, found = set(), list(values), []
    while pending:
        value = pending.pop()
        if value not in seen and (node := graph.producers.get(value)) and Array.of(value).has_rows:
            seen.add(value)
            if is_redone(node.op.name) and not node.bodies:
                pending += node.reads
            else:
                found.append(value)
    return found


def _one_turn(graph: Graph) -> Graph:
    """The graph with a turn of each loop that spans units in the loop's stead."""
    nodes: list[Node] = []
    standing: dict[Value, Value] = {}
    for node in graph.nodes:
        node = node.rewired(standing)
        if node.op.name != "loop":
            nodes.append(node)
            continue
        turn = _one_turn(node.bodies[0])
        given: Mapping[Value, Value] = {
            p.value: v for p, v in zip(turn.inputs, node.inputs, strict=True)
        }
        turn = substituted(turn, given)
        nodes += turn.nodes
        standing.update((v, p.value) for v, p in zip(node.outputs, turn.outputs, strict=True))
    return substituted(graph.with_nodes(nodes), standing) if standing else graph
