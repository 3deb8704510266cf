"""A segment on a mesh, with its resharding made explicit.

The nodes added here are sharding constraints to XLA, which writes the collectives. To the cost
model they are those collectives, and so the estimate of them that needs no compiler.
"""

import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence, Set
from typing import Any, NamedTuple

import jax

from placement.compiler.sharding.dimensions import letters, links
from placement.compiler.sharding.local import Collective, local_view
from placement.compiler.sharding.names import names_within
from placement.devices import Mesh, home
from placement.ir import primitives, shard_maps
from placement.ir.axes import Letters
from placement.ir.graph import Graph, Node, Op, Port, Spec, Value
from placement.ir.sharding import DATA, Sizes, fit, ways, without

# What a name scope in a compiled segment starts with when it names the tensor of a collective.
TENSOR_SCOPE = "tensor="
OVER_SHARDS = "over_shards"
# These take a micro-batch out of the batch, or join them.
_ACROSS_ROWS = ("take_rows", "join_rows")
# The mesh axes that cut each letter of a node.
_Cuts = dict[Hashable, tuple[str, ...]]


class Partition(NamedTuple):
    """The graph to compile, what one device does in it, and what the devices send each other."""

    graph: Graph
    local: Graph
    collectives: tuple[Collective, ...]


def partition(graph: Graph, mesh: Mesh) -> Partition:
    """The graph, whose values have specs, on this mesh."""
    results = [port.value.spec for port in graph.outputs]
    explicit = _Partitioner(mesh, mesh.shape, {}).explicit(graph, results)
    return Partition(explicit, *local_view(explicit, mesh))


def named_sharding(mesh: Any, spec: Spec) -> jax.sharding.NamedSharding:
    """JAX's form of a spec."""
    return jax.sharding.NamedSharding(mesh, jax.P(*(axes or None for axes in spec)))


class _Partitioner:
    """The rewriting of one graph. In its result, every value's spec fits."""

    def __init__(self, mesh: Mesh, sizes: Sizes, names: Mapping[Value, str]) -> None:
        self.mesh, self.sizes, self.names = mesh, sizes, names
        self.nodes: list[Node] = []
        self.held: dict[Value, Value] = {}
        self.resharded: dict[tuple[Value, Spec], Value] = {}

    def explicit(self, graph: Graph, results: Sequence[Spec | None]) -> Graph:
        for port in graph.inputs:
            self.held[port.value] = self._twin(port.value, self._fit(port.value, port.value.spec))
        for node in graph.nodes:
            self._add(node)
        outputs = [
            self._read(port.value, self._fit(port.value, spec), node)
            for port, spec in zip(graph.outputs, results, strict=True)
            for node in graph.nodes[-1:] or [None]
        ]
        inputs = (self.held[port.value] for port in graph.inputs)
        return Graph(tuple(map(Port, inputs)), tuple(self.nodes), tuple(map(Port, outputs)))

    def _twin(self, value: Value, spec: Spec) -> Value:
        twin = value.sharded(spec)
        return dataclasses.replace(twin, name=self.names[value]) if value in self.names else twin

    def _fit(self, value: Value, spec: Spec | None) -> Spec:
        return fit(spec, value.type.shape, self.sizes)

    def _spec(self, value: Value) -> Spec:
        return self._fit(value, self.held.get(value, value).spec)

    def _add(self, node: Node) -> None:
        summed: tuple[str, ...] = ()
        bodies, is_forced = node.bodies, False
        if node.op.name == "sharding_constraint":
            needs = made = [self._spec(node.outputs[0])]
            node = node.but(op=self._constraint("sharding_constraint", made))
        elif node.op.name == OVER_SHARDS:
            needs, made = [*map(self._spec, node.inputs)], [*map(self._spec, node.outputs)]
            sizes = {axis: size for axis, size in self.sizes.items() if axis != DATA}
            results = [port.value.spec for port in bodies[0].outputs]
            bodies = (_Partitioner(self.mesh, sizes, {}).explicit(bodies[0], results),)
        elif node.op.name == shard_maps.NAME:
            needs, made = self._around_shard_map(node)
            mesh = _abstract(tuple(self.mesh.shape.items()))
            node = node.but(op=shard_maps.on_mesh(node.op, mesh))
        elif node.op.name in _ACROSS_ROWS:
            spec, is_forced = self._off_the_rows(node), True
            needs, made = [spec if value.type.shape else () for value in node.inputs], [spec]
        elif pairs := list(links(node)):
            needs, made, bodies = self._around_bodies(node, pairs)
        else:
            needs, made, summed, is_forced = self._by_letters(node)
        inputs = [
            self._read(v, s, node, is_forced) for v, s in zip(node.inputs, needs, strict=True)
        ]
        outputs = [self._twin(value, spec) for value, spec in zip(node.outputs, made, strict=True)]
        op = _named(node.op) if summed or node.op.name in primitives.PRODUCTS else node.op
        self.nodes.append(
            node.but(op=op, inputs=tuple(inputs), outputs=tuple(outputs), bodies=bodies)
        )
        for value, result in zip(node.outputs, outputs, strict=True):
            wanted = self._fit(value, value.spec)
            result = self._reduced(result, summed, wanted, node) if summed else result
            self.held[value] = self._resharded(result, wanted, node)

    def _by_letters(self, node: Node) -> tuple[list[Spec], list[Spec], tuple[str, ...], bool]:
        """How it reads and makes its values, the axes that it sums over, and if it must gather.

        A mesh axis goes to the letter that most of the node's values have it on, and on a tie to
        the largest value's, so that it is a small one that moves.
        """
        values, count = (*node.inputs, *node.outputs), len(node.inputs)
        specs = [self._spec(value) for value in values]
        if not any(map(any, specs[:count])) and node.op.name not in primitives.PRODUCTS:
            return specs[:count], specs[count:], (), False  # Each device makes just its own shard.
        axes = letters(node)
        spellings: Sequence[Letters] = [*axes.inputs, *axes.outputs] if axes else [()] * len(values)
        spellings = [
            [*s, *[None] * (len(spec) - len(s))] for s, spec in zip(spellings, specs, strict=True)
        ]
        votes: Counter[tuple[Hashable, str]] = Counter()
        sizes: Counter[tuple[Hashable, str]] = Counter()
        lengths: dict[Hashable, list[int]] = {}
        for value, spelling, spec in zip(values, spellings, specs, strict=True):
            for letter, own, length in zip(spelling, spec, value.type.shape, strict=True):
                lengths.setdefault(letter, []).append(length)
                for axis in own if letter is not None else ():
                    votes[letter, axis] += 1
                    sizes[letter, axis] += value.type.size
        winners: dict[str, Hashable] = {}
        for letter, axis in sorted(votes, key=lambda pair: (-votes[pair], -sizes[pair])):
            cut = ways([axis, *(a for a, other in winners.items() if other == letter)], self.sizes)
            if not any(length % cut for length in lengths[letter]):
                winners.setdefault(axis, letter)
        chosen: _Cuts = {}
        for letter, axis in votes:  # In the order in which the values have them.
            if axis in winners and winners[axis] == letter:
                chosen[letter] = (*chosen.get(letter, ()), axis)
        kept = set(itertools.chain(*spellings[count:]))
        if node.op.params.get("batch_group_count", 1) > 1 and not kept.issuperset(chosen):
            chosen = self._with_no_idle_axis(chosen, lengths, kept)
            winners = {axis: letter for letter, own in chosen.items() for axis in own}
        new = [tuple([chosen.get(letter, ()) for letter in spelling]) for spelling in spellings]
        summed = tuple([axis for axis, letter in winners.items() if letter not in kept])
        is_forced = any(
            axis not in winners for spec in specs[:count] for own in spec for axis in own
        )
        return new[:count], new[count:], summed, is_forced

    def _with_no_idle_axis(
        self, chosen: _Cuts, lengths: Mapping[Hashable, Sequence[int]], kept: Set[Hashable]
    ) -> _Cuts:
        """Cuts of a grouped kernel's gradient that use every axis, or else sum over none.

        XLA adds its shares over the idle axes too, which multiplies the gradient.
        """
        cuts, used = dict(chosen), set(itertools.chain(*chosen.values()))
        named = sorted((each for each in lengths if each is not None), key=lambda x: x not in kept)
        for axis in (axis for axis, size in self.sizes.items() if size > 1 and axis not in used):
            for letter in named:
                wider = (*cuts.get(letter, ()), axis)
                if not any(length % ways(wider, self.sizes) for length in lengths[letter]):
                    cuts[letter] = wider
                    break
            else:
                return {letter: own for letter, own in chosen.items() if letter in kept}
        return cuts

    def _off_the_rows(self, node: Node) -> Spec:
        """A spec with the rows' mesh axes on another dimension, so no device needs all of it."""
        rows, shape = node.op.params["rows"].axis, node.outputs[0].type.shape
        spec = list(self._spec(node.inputs[0]))
        moving, spec[rows] = spec[rows], ()
        for at in sorted(set(range(len(shape))) - {rows}, key=lambda at: (bool(spec[at]), at)):
            if shape[at] % ways((*spec[at], *moving), self.sizes) == 0:
                spec[at] += moving
                break
        return tuple(spec)

    def _around_shard_map(self, node: Node) -> tuple[list[Spec], list[Spec]]:
        """Its own specs, and then whatever its values have of the axes that it leaves to XLA."""
        manual = shard_maps.manual_axes(node.op, self.sizes)

        def spec(value: Value, own: Spec) -> Spec:
            pairs = zip(own, without(self._spec(value), manual), strict=True)
            return self._fit(value, tuple([(*first, *rest) for first, rest in pairs]))

        ins, outs = node.op.params["in_specs"], node.op.params["out_specs"]
        return list(map(spec, node.inputs, ins)), list(map(spec, node.outputs, outs))

    def _around_bodies(
        self, node: Node, pairs: Sequence[tuple[Value, Value, bool]]
    ) -> tuple[list[Spec], list[Spec], tuple[Graph, ...]]:
        """A loop's or a branch's operands and results are sharded as its bodies' inputs are."""
        given = {port.value for body in node.bodies for port in body.inputs}
        specs: dict[Value, Spec] = {}
        for outer, inner, is_stack in sorted(pairs, key=lambda pair: pair[1] not in given):
            specs.setdefault(outer, ((),) * is_stack + self._fit(inner, inner.spec))
        made = [specs.get(value, self._spec(value)) for value in node.outputs]
        names = names_within(node, lambda value: self.names.get(value, value.name))
        bodies = []
        for body in node.bodies:
            results: list[Spec | None] = [None] * len(body.outputs)
            if len(body.outputs) == len(made):
                ranks = (len(port.value.type.shape) for port in body.outputs)
                results = [spec[len(spec) - rank :] for spec, rank in zip(made, ranks, strict=True)]
            bodies.append(_Partitioner(self.mesh, self.sizes, names).explicit(body, results))
        return [specs.get(value, self._spec(value)) for value in node.inputs], made, tuple(bodies)

    def _read(
        self, value: Value, spec: Spec, reader: Node | None, is_forced: bool = False
    ) -> Value:
        if value.literal is not None or reader is None:
            return self.held.get(value, value)
        if (value, spec) not in self.resharded:
            self.resharded[value, spec] = self._resharded(self.held[value], spec, reader, is_forced)
        return self.resharded[value, spec]

    def _reduced(self, value: Value, axes: tuple[str, ...], wanted: Spec, node: Node) -> Value:
        """The sum over these axes. A device keeps only its own shard where that is all it wants."""
        assert value.spec is not None
        pairs = zip(value.spec, wanted, strict=True)
        spec = self._fit(
            value, tuple([(*own, *(a for a in want if a in axes)) for own, want in pairs])
        )
        # XLA's CPU compiler has only the all-reduce, which it follows with a slice.
        is_cpu = home(self.mesh).device_type == "cpu"
        scattered = () if is_cpu else tuple([a for a in axes if a in itertools.chain(*spec)])
        if scattered:
            value = self._emit("reduce_scatter", scattered, value, [spec], node)
        if rest := tuple([axis for axis in axes if axis not in scattered]):
            value = self._emit("all_reduce", rest, value, [spec if scattered else value.spec], node)
        return value

    def _resharded(self, value: Value, spec: Spec, node: Node, is_forced: bool = False) -> Value:
        have = self._fit(value, value.spec)
        if have == spec:
            return value
        wanted = set(itertools.chain(*spec))
        leaving = [a for own, want in zip(have, spec, strict=True) for a in own if a not in want]
        if moved := tuple([axis for axis in leaving if axis in wanted]):
            rest = zip(without(have, moved), spec, strict=True)
            between = tuple([(*own, *(a for a in want if a in moved)) for own, want in rest])
            if self._fit(value, between) == between:
                is_odd = node.op.name not in _ACROSS_ROWS  # Micro-batches always need this.
                value = self._emit("all_to_all", moved, value, [have, between], node, is_odd)
                have, leaving = between, [axis for axis in leaving if axis not in moved]
        if leaving:  # Whatever can be sliced off first need not be gathered.
            spec_after = without(spec, leaving) if wanted.intersection(leaving) else spec
            value = self._emit(
                "all_gather", tuple(leaving), value, [have, spec_after], node, is_forced
            )
        return value if value.spec == spec else self._emit("take_shard", (), value, [spec], node)

    def _emit(
        self,
        kind: str,
        axes: tuple[str, ...],
        value: Value,
        specs: Sequence[Spec | None],
        node: Node,
        is_forced: bool = False,
    ) -> Value:
        op = self._constraint(kind, specs)
        op = dataclasses.replace(op, params={"axes": axes, "is_forced": is_forced})
        result = value.sharded(specs[-1])
        self.nodes.append(Node(op, (value,), (result,), node.origin, node.phase, node.place))
        return result

    def _constraint(self, kind: str, specs: Sequence[Spec | None]) -> Op:
        shape = tuple(self.mesh.shape.items())

        def apply(node: Node, array: Any) -> list[Any]:
            with jax.named_scope(tensor_scope(node.outputs[0])):
                for spec in specs:
                    sharding = named_sharding(_abstract(shape), spec or ())
                    array = jax.lax.with_sharding_constraint(array, sharding)
            return [array]

        return Op(kind, apply, key=(shape, tuple(specs)))


def _named(op: Op) -> Op:
    """The op, under a scope by which its collectives can be told in the compiled segment."""

    def apply(node: Node, *arrays: Any) -> Sequence[Any]:
        with jax.named_scope(tensor_scope(node.outputs[0])):
            return op.apply(node, *arrays)

    return dataclasses.replace(op, apply=apply)


def tensor_scope(value: Value) -> str:
    """A name scope from which the value's name can be read again, whatever is in it."""
    return TENSOR_SCOPE + value.name.encode(errors="replace").hex()


@functools.cache
def _abstract(shape: tuple[tuple[str, int], ...]) -> Any:
    names, sizes = zip(*shape, strict=True)
    return jax.sharding.AbstractMesh(sizes, names, (jax.sharding.AxisType.Auto,) * len(shape))
