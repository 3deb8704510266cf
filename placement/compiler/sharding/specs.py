"""Pass: give every value of a graph that has meshes its spec.

A value that is annotated keeps its spec. No choice here can change the answer, since
XLA reshards wherever two specs disagree.
"""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from placement.compiler.sharding.annotations import (
    annotations,
    undivided,
    without_idle_constraints,
)
from placement.compiler.sharding.dimensions import (
    Dimension,
    Dimensions,
    letters,
    links,
    shard_links,
    twins,
    walk,
    within_shard_maps,
)
from placement.compiler.sharding.model_axis import example_dimensions, split_dimensions
from placement.compiler.sharding.partial_sums import sum_before_reducing
from placement.compiler.sharding.residuals import residuals, with_rows_together
from placement.devices import Mesh, home
from placement.errors import Finding, listed
from placement.ir import ops, primitives
from placement.ir.graph import Graph, Node, Origin, Phase, Port, Role, Spec, Value
from placement.ir.sharding import DATA, FSDP, MODEL, fit, ways
from placement.options import Options

_WEIGHTS = (Role.PARAMETER, Role.FROZEN)
_Axes = dict[Dimension, tuple[str, ...]]


def shard(
    graph: Graph,
    batch: Mapping[Value, int | None],
    options: Options,
    joins_sums: bool = True,
    is_turn: bool = False,
) -> tuple[Graph, Mapping[Value, int | None], list[Finding]]:
    """The graph with specs, the values in it that may hold the batch, and what to tell the user.

    Args:
        joins_sums: Whether to `sum_before_reducing`, which writes a mesh's size into shapes.
        is_turn: Whether it is a loop's body, whose specs have been checked.
    """
    places = dict.fromkeys(port.place for port in (*graph.inputs, *graph.outputs))
    places.update(dict.fromkeys(node.place for node in graph.nodes))
    meshes = [place for place in places if isinstance(place, Mesh)]
    graph = with_rows_together(graph)
    new: dict[Value, Value] = {}
    dropped: dict[Value, Value] = {}
    if meshes:
        choice = _Choice(graph, meshes, batch, options, is_turn)
        graph = without_idle_constraints(_respecified(graph, choice, new), dropped)
        graph, findings = _with_fixed_outputs(graph), choice.findings()
        graph = sum_before_reducing(graph) if joins_sums else graph
    else:
        annotations(graph, meshes, options, lambda value: False)  # Mistakes are still refused.
        graph, findings = without_idle_constraints(graph, dropped), []
    batch = {new.get(value, value): axis for value, axis in batch.items()}
    return graph, {dropped.get(value, value): axis for value, axis in batch.items()}, findings


class _Choice:
    """Axes are given to dimensions of two kinds.

    A wide one runs through products and activations, as the batch and the heads do. A narrow one
    is only a weight's, its gradient's and its optimiser state's, which is what `fsdp` shards.
    """

    def __init__(
        self,
        graph: Graph,
        meshes: Sequence[Mesh],
        batch: Mapping[Value, int | None],
        options: Options,
        is_turn: bool,
    ) -> None:
        self.graph, shard_optimizer = graph, options.shard_optimizer
        self.nodes = list(walk(graph))
        self.meshes = self._meshes()
        nodes = [node for node, _, _ in self.nodes]
        nodes += list(within_shard_maps(nodes))
        self.links = [link for node in nodes for link in (*links(node), *shard_links(node))]
        self.links += [(old, graph.outputs[at].value, False) for at, old in twins(graph).items()]
        self.spelt = [(node, axes) for node in nodes if (axes := letters(node))]
        self.wide = self._dimensions(lambda value: True, products=True)
        self.batch = self._batch(batch)
        self.narrow = self._dimensions(lambda value: not self._has_batch(value), products=False)
        self.stacks = {self.wide.of(outer)[0] for outer, _, is_stack in self.links if is_stack}
        self.given = annotations(graph, meshes, options, self._is_stack, is_turn)
        self.residuals = residuals(graph)
        self.weights = [p for p in graph.inputs if p.role in _WEIGHTS and p.value in self.meshes]
        self.whole: dict[str, list[str]] = defaultdict(list)

        self.on_wide: _Axes = dict.fromkeys(self.batch, (DATA, FSDP))
        self.on_narrow: _Axes = {}
        self.told: _Axes = {}  # What annotations say of narrow dimensions.
        self.on_activations: _Axes = {}
        self.on_state: _Axes = {}
        self.sequence: set[Dimension] = set()
        self.gathered: set[Value] = set()  # What the split layers read, so with its whole sequence.
        self._follow_annotations()
        self._split_layers()
        self._split_sequence()
        kept = [p for p in graph.inputs if p.role in (*_WEIGHTS, Role.OPTIMIZER)]
        self.unsharded = self._only_from_weights() if shard_optimizer else set()
        self._shard_ports(kept, FSDP, self.on_narrow)
        if shard_optimizer:
            self._shard_ports([p for p in kept if p.role is Role.OPTIMIZER], DATA, self.on_state)

    def spec(self, value: Value) -> Spec:
        """An axis goes to the first dimension that asks for it."""
        if value in self.residuals:
            return self.residuals[value]
        wide = self.wide.of(value)
        given = self.given.get(value) or (None,) * len(wide)
        wishes = [[self.on_wide.get(each, ()) for each in wide]]
        if self._has_batch(value):
            wishes.append([self.on_activations.get(each, ()) for each in wide])
            if self.sequence and value not in self.gathered:
                wishes.append([(MODEL,) * (each in self.sequence) for each in wide])
        else:
            pairs = zip(self.narrow.of(value), wishes[0], strict=True)
            wishes = [[self.told.get(narrow, axes) for narrow, axes in pairs]]
            tables = [self.on_narrow] + [self.on_state] * (value not in self.unsharded)
            wishes += [[axes.get(each, ()) for each in self.narrow.of(value)] for axes in tables]
        spec = [axes or () for axes in given]
        used = set(itertools.chain(*spec))
        for wish in wishes:
            for position, axes in enumerate(wish):
                if axes and given[position] is None:
                    spec[position] += tuple([axis for axis in axes if axis not in used])
                    used.update(axes)
        return tuple(spec)

    def findings(self) -> list[Finding]:
        whole = [
            Finding(
                "stays_whole",
                f"{listed(names, 4)} {'is' if len(names) == 1 else 'are'} not sharded over "
                f"{axis!r}, as its size does not divide what would be split. Each of its devices "
                "has the whole. Choose a size that divides, or pad the arrays.",
            )
            for axis, shares in self.whole.items()
            if (names := dict.fromkeys(re.sub(r"\[\d+:\d+\]$", "", name) for name in shares))
        ]
        return [*undivided(self.given, self.meshes), *whole, *self._uneven_batch()]

    def _uneven_batch(self) -> list[Finding]:
        for value, mesh in self.meshes.items():
            shards = ways((DATA, FSDP), mesh.shape)
            for dimension, rows in zip(self.wide.of(value), value.type.shape, strict=True):
                if dimension in self.batch and rows % shards:
                    (axes,) = fit(((DATA, FSDP),), (rows,), mesh.shape)
                    message = (
                        f"The batch has {rows:,} rows, which the {shards} shards of {mesh} do not "
                        f"divide, so {shards // ways(axes, mesh.shape)} devices repeat the work "
                        f"on each row. Give it a multiple of {shards}."
                    )
                    return [Finding("uneven_batch", message)]
        return []

    def _is_stack(self, value: Value) -> bool:
        return not self.stacks.isdisjoint(self.wide.of(value)[:1])

    def _is_fixed(self, value: Value) -> bool:
        return value in self.given and None not in self.given[value]

    def _meshes(self) -> dict[Value, Mesh]:
        """The mesh of each value that is on one, or else of its first reader that is."""
        meshes = {p.value: p.place for p in self.graph.inputs if isinstance(p.place, Mesh)}
        for node, outer, _ in self.nodes:
            if isinstance(mesh := outer.place, Mesh):
                for value in (*node.reads, *node.outputs):
                    meshes.setdefault(value, mesh)
        return meshes

    def _dimensions(self, admits: Callable[[Value], bool], products: bool) -> Dimensions:
        dimensions = Dimensions()
        for node, axes in self.spelt:
            if products or node.op.name not in primitives.PRODUCTS:
                values = (*node.inputs, *node.outputs)
                pairs = zip(values, (*axes.inputs, *axes.outputs), strict=True)
                dimensions.join(values, [spelling if admits(v) else () for v, spelling in pairs])
        for outer, inner, is_stack in self.links:
            if admits(outer) and admits(inner):
                dimensions.join_alike(outer, inner, is_stack)
        return dimensions

    def _batch(self, inputs: Mapping[Value, int | None]) -> set[Dimension]:
        axes = [(value, axis or 0) for value, axis in inputs.items() if value.type.shape]
        size = next((value.type.shape[axis] for value, axis in axes), None)
        return {self.wide.of(v)[axis] for v, axis in axes if v.type.shape[axis] == size}

    def _has_batch(self, value: Value) -> bool:
        return not self.batch.isdisjoint(self.wide.of(value))

    def _follow_annotations(self) -> None:
        """What one array is told spreads to those that share its dimensions."""
        for value, spec in self.given.items():
            for dimension, axes in zip(self.wide.of(value), spec, strict=True):
                if dimension in self.batch:
                    known = self.on_wide[dimension]
                    self.on_wide[dimension] = tuple(dict.fromkeys((*(axes or ()), *known)))
        of_batch = {DATA, FSDP}.union(*self.on_wide.values())
        for value, spec in self.given.items():
            for wide, narrow, axes in zip(
                self.wide.of(value), self.narrow.of(value), spec, strict=True
            ):
                if axes is None:
                    continue
                own = tuple([axis for axis in axes if axis not in of_batch])
                if not self._has_batch(value):
                    self.on_narrow[narrow] = self.told.setdefault(narrow, axes)
                if own:
                    table = self.on_activations if self._has_batch(value) else self.on_wide
                    table.setdefault(wide, own)

    def _split_layers(self) -> None:
        lengths: dict[Dimension, int] = defaultdict(int)
        for value in self.meshes:
            for dimension, length in zip(self.wide.of(value), value.type.shape, strict=True):
                lengths[dimension] = math.gcd(lengths[dimension], length)
        owners: dict[Dimension, list[Port]] = defaultdict(list)
        for port in self.weights:
            for dimension in self.wide.of(port.value) if self._size(port, MODEL) > 1 else ():
                owners[dimension].append(port)
        fixed = {
            dimension
            for value, spec in self.given.items()
            for dimension, axes in zip(self.wide.of(value), spec, strict=True)
            if axes is not None and not self._has_batch(value)
        }
        if not owners:
            return
        nodes = [
            (node, turns) for node, outer, turns in self.nodes if isinstance(outer.place, Mesh)
        ]
        of_examples = example_dimensions((node for node, _ in nodes), self.wide, self._has_batch)
        free = set(owners).difference(self.stacks, self.on_wide, fixed, of_examples)
        taken = [each for each, axes in self.on_wide.items() if MODEL in axes]
        arrays = set(map(self.wide.of, self.meshes))
        dividing = {
            d for d in free if not any(lengths[d] % self._size(p, MODEL) for p in owners[d])
        }
        best = chosen = split_dimensions(nodes, self.wide, free, taken, arrays)
        if not dividing.issuperset(best):  # The rest of the best stay, and others fill in.
            chosen = [each for each in best if each in dividing]
            chosen += split_dimensions(nodes, self.wide, dividing, taken + chosen, arrays)
        self.on_wide.update(dict.fromkeys(chosen, (MODEL,)))
        split = {port.name for each in chosen for port in owners[each]}
        missed = (port.name for each in best for port in owners[each] if port.name not in split)
        self.whole[MODEL] += dict.fromkeys(missed)

    def _split_sequence(self) -> None:
        """Between the split layers, `model` splits the sequence, which no weight has.

        That turns each all-reduce into a reduce-scatter and an all-gather, for the same bytes. XLA
        does not do so on a CPU, where it would only add the all-gather.
        """
        split = {each for each, axes in self.on_wide.items() if MODEL in axes}
        learned = {each for port in self.weights for each in self.wide.of(port.value)}
        for node, outer, _ in self.nodes:
            own = [self.wide.of(value) for value in (*node.reads, *node.outputs)]
            if node.bodies or split.isdisjoint(itertools.chain(*own)):
                continue
            self.gathered.update(node.reads)
            is_reduced = node.op.name == "dot_general" and split.isdisjoint(own[-1])
            is_fast = isinstance(outer.place, Mesh) and home(outer.place).device_type != "cpu"
            if is_reduced and is_fast and self._has_batch(node.outputs[0]):
                # A position table has the sequence's length too, but is not what a layer makes.
                inner = [d for d in own[-1][:-1] if d not in self.batch and d not in self.stacks]
                self.sequence.update([d for d in inner if d not in learned][:1] or inner[:1])
        # What a loop's layers read whole is stacked whole, or backward would gather it again.
        stacked = [{outer, inner} for outer, inner, is_stack in self.links if is_stack]
        for pair in (*stacked, *reversed(stacked)):
            if not self.gathered.isdisjoint(pair):
                self.gathered |= pair

    def _shard_ports(self, ports: Iterable[Port], axis: str, table: _Axes) -> None:
        """Give `axis` to a dimension of each: a long one, and if it can, one that has no other.

        State for one side of a weight, as Adafactor keeps, has the axis only if the weight has it
        there. Otherwise the weight would be asked for it twice.
        """
        settled: set[Dimension] = set()
        for port in sorted(ports, key=lambda port: port.role is Role.OPTIMIZER):
            value, size = port.value, self._size(port, axis)
            spec = self.spec(value)
            if port.role is not Role.OPTIMIZER:
                settled.update(self.narrow.of(value))
            elif value.type.size == 1 or settled.issuperset(self.narrow.of(value)):
                continue
            if size == 1 or not spec or self._is_fixed(value) or axis in itertools.chain(*spec):
                continue
            sizes, narrow = self.meshes[value].shape, self.narrow.of(value)
            options = [
                (not axes, length, -position)
                for position, (axes, length) in enumerate(zip(spec, value.type.shape, strict=True))
                if self.wide.of(value)[position] not in self.stacks
                and length % (size * ways(axes, sizes)) == 0
                and table.get(narrow[position]) != ()
            ]
            if options:
                dimension = narrow[-max(options)[2]]
                table[dimension] = (*table.get(dimension, ()), axis)
            elif not any(each in table for each in narrow):
                self.whole[axis].append(port.name)

    def _only_from_weights(self) -> set[Value]:
        """The weights, and what the passes make of them alone. ZeRO-1 leaves these as they are."""
        others = (Role.OPTIMIZER, Role.DATA, Role.GRADIENT)
        found = {port.value for port in self.graph.inputs if port.role not in others}
        for node, outer, _ in self.nodes:
            if outer.phase is not Phase.UPDATE:
                found.update(inner for outside, inner, _ in links(node) if outside in found)
                if found.issuperset(node.reads):
                    found.update(node.outputs)
        return found

    def _size(self, port: Port, axis: str) -> int:
        mesh = self.meshes.get(port.value)
        return mesh.shape.get(axis, 1) if mesh else 1


def _respecified(graph: Graph, choice: _Choice, new: dict[Value, Value]) -> Graph:
    def of(value: Value) -> Value:
        if value not in new:
            is_plain = value.literal is not None or not value.type.shape
            new[value] = value if is_plain else value.sharded(choice.spec(value))
        return new[value]

    def ports(given: Sequence[Port]) -> tuple[Port, ...]:
        return tuple([port._replace(value=of(port.value)) for port in given])

    def rewritten(node: Node) -> Node:
        is_open = node.op.name != "shard_map"
        return node.but(
            inputs=tuple(map(of, node.inputs)),
            outputs=tuple(map(of, node.outputs)),
            bodies=tuple(_respecified(b, choice, new) if is_open else b for b in node.bodies),
        )

    return Graph(ports(graph.inputs), tuple(map(rewritten, graph.nodes)), ports(graph.outputs))


def _with_fixed_outputs(graph: Graph) -> Graph:
    """The graph with each output made on its mesh, and sharded as the input that it stands for.

    An update may run alone, from the gradients that were returned. So it reads those very arrays,
    which are sharded as it wants them.
    """
    start = next((i for i, n in enumerate(graph.nodes) if n.phase is Phase.UPDATE), None)
    passes = list(graph.nodes[:start])
    update = list(graph.nodes[len(passes) :])
    applied = {value for node in update for value in node.reads}
    applied.difference_update(value for node in update for value in node.outputs)
    outputs, olds = [], twins(graph)
    for position, port in enumerate(graph.outputs):
        is_applied = port.role is Role.GRADIENT and port.value in applied
        value = port.value
        spec = value.spec if is_applied else olds.get(position, value).spec
        if isinstance(port.place, Mesh) and value.type.shape:
            maker, is_away = graph.producers.get(value), graph.places.get(value) != port.place
            if spec != value.spec or is_away:
                fed = Phase.BACKWARD if port.role is Role.GRADIENT else Phase.FORWARD
                phase = maker.phase if maker else fed
                origin, made = Origin(port.name, "output"), (value.sharded(spec),)
                fixed = Node(ops.IDENTITY, (value,), made, origin, phase, port.place)
                if is_applied:
                    new = {value: made[0]}
                    update = [n.rewired(new) if n.place == port.place else n for n in update]
                    passes.append(fixed)
                else:
                    update.append(fixed)
                value = made[0]
        outputs.append(port._replace(value=value))
    return Graph(graph.inputs, (*passes, *update), tuple(outputs))
