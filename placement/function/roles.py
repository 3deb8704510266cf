"""Every guess about a function's arguments: what replaces them, their roles, and the batch.

A guess is only a default. What `roles` and `batch_axes` declare is never guessed, and no name is
looked at outside `_looks_like_weight`.
"""

import functools
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from placement.compiler.batch.seeds import Reach, main_input, reach_of
from placement.errors import Finding, assumed_roles
from placement.function.declarations import Declarations
from placement.ir.graph import Alias, Graph, Phase, Port, Role, Value
from placement.ir.primitives import ELEMENTWISE

_PARAMETER_WORDS = ("param", "weight", "model", "variables")
_DATA_ENDINGS = ("batch", "data", "input", "inputs")


def with_roles(
    graph: Graph, in_tree: Any, out_tree: Any, declared: Declarations, marked: Sequence[Value]
) -> tuple[Graph, dict[Value, int | None], list[Finding]]:
    """The graph with roles and aliases, the values that may hold its batch, and what was assumed.

    Args:
        marked: What `value_and_grad` was given beside the parameters.
    """
    arguments = graph.inputs[: in_tree.num_leaves]
    unchanging = {
        port.value
        for port in arguments
        if declared.roles.get(port.value) in (Role.DATA, Role.FROZEN) and not port.donated
    }
    replaces = _replacements(graph, in_tree, out_tree, unchanging)
    guess = _Guess(graph, in_tree, replaces, declared, marked)
    roles = guess.roles()

    inputs = [port._replace(role=roles.get(port.value, port.role)) for port in graph.inputs]
    positions = {port.value: position for position, port in enumerate(inputs)}
    outputs = list(graph.outputs)
    for position, old in replaces.items():
        given, new = inputs[positions[old]], outputs[position]
        is_gradient = guess.phase_of(new.value) is Phase.BACKWARD
        # What is computed from the batch need not go back to where the batch came in.
        if given.role is not Role.DATA or is_gradient or given.donated or new.alias:
            role = Role.GRADIENT if is_gradient and given.role is not Role.DATA else given.role
            outputs[position] = new._replace(role=role, alias=Alias("input", positions[old]))
    assumed = {p.name: None if p.value in declared.roles else roles[p.value] for p in arguments}
    findings = assumed_roles(_by_prefix(assumed), "To overrule that, pass roles={...}.")
    return Graph(tuple(inputs), graph.nodes, tuple(outputs)), guess.batch(roles), findings


class _Guess:
    """Roles by name and by what replaces what, corrected by following the batch's rows."""

    def __init__(
        self,
        graph: Graph,
        in_tree: Any,
        replaces: Mapping[int, Value],
        declared: Declarations,
        marked: Sequence[Value],
    ) -> None:
        self.graph, self.declared, self.marked = graph, declared, marked
        self.ports = {port.value: port for port in graph.inputs[: in_tree.num_leaves]}
        self.new = {old: graph.outputs[position].value for position, old in replaces.items()}
        self.stated = {value: axis for value, axis in declared.axes.items() if axis is not None}
        args, kwargs = _children(in_tree, 0)
        values = list(self.ports)
        # The leaves of each argument that is a container.
        self.containers = [
            values[start : start + tree.num_leaves]
            for tree, start in (*_children(*args), *_children(*kwargs))
            if tree.num_nodes > 1
        ]
        self.alike = _alike_containers(graph, in_tree)
        self.container_of = {v: n for n, leaves in enumerate(self.containers) for v in leaves}
        several = args[0].children()
        leads = len(several) > 1 and several[0].num_nodes > 1
        self.leading = set(self.containers[0] if leads else ())
        self.first = {v: declared.roles.get(v) or self._at_first_sight(v) for v in self.ports}
        self.main = self._main()

    def roles(self) -> dict[Value, Role]:
        """The role of each argument."""
        roles = dict(self.first)
        guessed = {value for value in roles if value not in self.declared.roles}
        for value in guessed:
            is_kept = roles[value] in (Role.FROZEN, Role.STATE, Role.PARAMETER)
            if is_kept and not self._is_trained(value) and self._holds_batch(value):
                roles[value] = Role.DATA
        roles.update(dict.fromkeys(guessed.intersection(self._unused()), Role.PARAMETER))
        for leaves in self.containers:
            if all(self.first[value] is Role.DATA for value in leaves) and self._is_model(leaves):
                roles.update(dict.fromkeys(guessed.intersection(leaves), Role.FROZEN))
        return roles

    def batch(self, roles: Mapping[Value, Role]) -> dict[Value, int | None]:
        """The values that may hold the batch, the main one first, with any declared axes."""
        data = [v for v in self.marked or roles if roles.get(v, Role.DATA) is Role.DATA]
        found = [] if self.main is None else [self.main, *self.stated, *data]
        return {value: self.stated.get(value) for value in found if self._may_have_rows(value)}

    def phase_of(self, value: Value) -> Phase | None:
        """The phase that computes a value."""
        producer = self.graph.producers.get(value)
        return producer.phase if producer else None

    def _unused(self) -> Iterator[Value]:
        """The parameters that only the update reads, as it does a head that the loss leaves out.

        They are in a container with other parameters, whose shape the optimiser's state repeats.
        """
        for spans in self.alike.values():
            kinds = [{self.first[value] for value in span} for span in spans]
            for span, own in zip(spans, kinds, strict=True) if {Role.OPTIMIZER} in kinds else ():
                if Role.PARAMETER in own:
                    yield from (value for value in span if self.first[value] is Role.OPTIMIZER)

    def _at_first_sight(self, value: Value) -> Role:
        port = self.ports[value]
        if value not in self.new:
            is_frozen = self._looks_like_weight(value) and not port.donated
            return Role.FROZEN if is_frozen else Role.DATA
        if {node.phase for node in self.graph.readers.get(value, ())} == {Phase.UPDATE}:
            return Role.OPTIMIZER
        if self._is_trained(value) or self.phase_of(self.new[value]) is Phase.BACKWARD:
            return Role.PARAMETER
        is_weight = self._looks_like_weight(value) and not self.graph.has_backward
        return Role.PARAMETER if is_weight or self.new[value] is value else Role.STATE

    def _looks_like_weight(self, value: Value) -> bool:
        root = self.ports[value].name.partition("/")[0].lower()
        is_weight = value in self.leading or any(word in root for word in _PARAMETER_WORDS)
        return is_weight and not root.endswith(_DATA_ENDINGS)

    def _is_trained(self, value: Value) -> bool:
        """Whether an update makes its replacement from a gradient."""
        new = self.new.get(value)
        return new in self._from_gradients and self.phase_of(new) is Phase.UPDATE

    @functools.cached_property
    def _from_gradients(self) -> set[Value]:
        found: set[Value] = set()
        for node in self.graph.nodes:
            if node.phase is Phase.BACKWARD or not found.isdisjoint(node.inputs):
                found.update(node.outputs)
        return found

    def _may_have_rows(self, value: Value) -> bool:
        if value in self.declared.axes:
            return value in self.stated
        is_key = value.type[:2] == ((2,), np.uint32)  # In the old, untyped form.
        return bool(value.type.shape) and value in self.graph.readers and not is_key

    def _main(self) -> Value | None:
        """The value that says how large the batch is."""
        if self.stated:
            return max(self.stated, key=lambda v: (v in self.graph.readers, v.type.size))

        def is_likely(value: Value) -> bool:
            role = self.first.get(value, Role.DATA)
            if role is Role.DATA or value in self.declared.roles:
                return role is Role.DATA
            is_learned = role is Role.OPTIMIZER or self._is_trained(value)
            return not is_learned and not self._looks_like_weight(value)

        marked = [value for value in self.marked if self._may_have_rows(value)]
        likely = list(filter(is_likely, marked))
        likely = likely or [value for value in marked if value not in self.declared.roles]
        likely = likely or [v for v in self.ports if self._may_have_rows(v) and is_likely(v)]
        kinds: dict[Hashable, list[Value]] = defaultdict(list)
        for value in likely:
            kinds[value in self.new, self.container_of.get(value)].append(value)
        # On a tie, what nothing replaces is the likelier.
        ordered = sorted(kinds.values(), key=lambda values: values[0] in self.new)
        return main_input(self.graph, ordered) if ordered else None

    @property
    def _batch_size(self) -> int | None:
        return self.main.type.shape[self.stated.get(self.main, 0)] if self.main else None

    @functools.cached_property
    def _reach(self) -> Reach:
        assert self.main is not None
        return reach_of(self.graph, self.stated or {self.main: 0})

    def _has_rows(self, value: Value) -> bool:
        if value in self.stated:
            return True
        shape = value.type.shape
        if self._batch_size not in shape or not self._may_have_rows(value):
            return False
        axis = self._reach.rows.get(value)
        return axis in (0, *self.stated.values()) and shape[axis or 0] == self._batch_size

    def _holds_batch(self, value: Value) -> bool:
        """Whether it has the batch's rows, and that is no accident of one leaf among many."""
        if not self._has_rows(value):
            return False
        if value in self.stated or value not in self.container_of:
            return True
        if value not in self.new:
            return self._batch_size != 1
        leaves = self.containers[self.container_of[value]]
        return all(self._has_rows(v) for v in leaves if v in self.new and v.type.shape)

    def _is_model(self, leaves: Sequence[Value]) -> bool:
        """Whether layers apply a container's leaves to the batch, of which it holds nothing."""
        sizes = {value.type.shape[0] for value in leaves if value.type.shape}
        if self.main is None or sizes <= {self._batch_size}:
            return False
        if any(self.ports[value].donated or self._has_rows(value) for value in leaves):
            return False
        return not self._reach.weights.isdisjoint(leaves)


def _by_prefix(roles: Mapping[str, Role | None]) -> dict[Role, list[str]]:
    """For each role, the shortest paths under which every leaf has it."""
    below: dict[str, set[Role | None]] = defaultdict(set)
    for path, role in roles.items():
        for prefix in _prefixes(path):
            below[prefix].add(role)
    named: dict[Role, dict[str, None]] = defaultdict(dict)
    for path, role in roles.items():
        if role:
            named[role][next((p for p in _prefixes(path) if len(below[p]) == 1), path)] = None
    return {role: list(paths) for role, paths in named.items()}


def _prefixes(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[: count + 1]) for count in range(len(parts))]


def _replacements(
    graph: Graph, in_tree: Any, out_tree: Any, unchanging: Collection[Value]
) -> dict[int, Value]:
    """For each output that replaces an input, by position, that input.

    A container replaces one of the same structure, shapes and types, so gradients count too. A
    lone array replaces one that it is an untagged element-wise change of, or one that is donated.
    """
    spans = {
        shape: [span for span in own if not all(value in unchanging for value in span)]
        for shape, own in _alike_containers(graph, in_tree).items()
    }
    replaced = dict(graph.replaced)
    taken = set(replaced.values())
    pending = [(out_tree, 0)]
    while pending:
        tree, start = pending.pop()
        if alike := spans.get(_shape_of(tree, graph.outputs, start)):
            span = next((span for span in alike if taken.isdisjoint(span)), alike[0])
            for position, value in enumerate(span, start):
                if value not in unchanging:
                    taken.add(replaced.setdefault(position, value))
        else:
            pending += reversed(_children(tree, start))

    arguments = graph.inputs[: in_tree.num_leaves]
    free = {p.value: p for p in arguments if p.value not in taken and p.value not in unchanging}
    for position, port in enumerate(graph.outputs):
        if position not in replaced:
            donated = (value for value, given in free.items() if given.donated)
            for value in (*_changed_from(graph, port.value), *donated):
                if value in free and value.type[:2] == port.value.type[:2]:
                    replaced[position] = free.pop(value).value
                    break
    return replaced


def _alike_containers(graph: Graph, in_tree: Any) -> dict[Hashable, list[list[Value]]]:
    """The leaves of every container among the arguments, by its structure, shapes and types."""
    spans: dict[Hashable, list[list[Value]]] = defaultdict(list)
    args, kwargs = _children(in_tree, 0)
    for argument in (*_children(*args), *_children(*kwargs)):
        for tree, start in _containers(*argument):
            values = [port.value for port in graph.inputs[start : start + tree.num_leaves]]
            spans[_shape_of(tree, graph.inputs, start)].append(values)
    return spans


def _children(tree: Any, start: int) -> list[tuple[Any, int]]:
    """The subtrees, each with the position of its first leaf."""
    children = []
    for child in tree.children():
        children.append((child, start))
        start += child.num_leaves
    return children


def _containers(tree: Any, start: int) -> Iterator[tuple[Any, int]]:
    if tree.num_leaves and tree.num_nodes > 1:
        yield tree, start
        for child in _children(tree, start):
            yield from _containers(*child)


def _shape_of(tree: Any, ports: Sequence[Port], start: int) -> Hashable:
    return tree, tuple(port.value.type[:2] for port in ports[start : start + tree.num_leaves])


def _changed_from(graph: Graph, result: Value) -> list[Value]:
    """The values that `result` comes from through untagged element-wise nodes, nearest first."""
    found = [result]
    seen = {result}
    for value in found:
        node = graph.producers.get(value)
        if node and node.place is None and node.op.name in ELEMENTWISE:
            new = [v for v in node.reads if v not in seen and v.type.shape == result.type.shape]
            seen.update(new)
            found += new
    return found
