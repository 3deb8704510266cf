"""A JAX function, traced for one signature and placed."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from placement.compiler.driver import Source
from placement.compiler.place.assign import assign_devices
from placement.compiler.place.loops import place_loops
from placement.compiler.place.opening import close_bodies, open_bodies
from placement.compiler.simplify.dce import prune
from placement.compiler.stacks.split import split_stacks
from placement.compiler.stacks.spread import Spread
from placement.devices import Place
from placement.function.arguments import Call, Signature
from placement.function.capture import Capture, capture
from placement.function.constants import with_constants
from placement.function.declarations import declarations
from placement.function.effects import with_ordered_effects, with_separate_outputs
from placement.function.gradient import without_batch_marks
from placement.function.groups import with_followed_groups, with_tags
from placement.function.meshes import OwnShardings
from placement.function.names import named_values
from placement.function.offload import (
    is_on_host,
    layered_inputs,
    may_stream,
    with_memory_kinds,
    with_placed_loops,
)
from placement.function.phases import in_one_round, with_phases
from placement.function.roles import with_roles
from placement.function.settings import Settings
from placement.function.shares import Outline
from placement.function.stacks import Leaves, batch_in_shares
from placement.ir import ops
from placement.ir.graph import Graph, Node, Origin, Port, Role
from placement.ir.rewrite import redefined, with_inputs
from placement.ir.sharding import spec_on
from placement.options import Options, check_recompute
from placement.patterns import Patterns
from placement.program import Program
from placement.tags import GroupMap
from placement.util.system import collector_paused


class Trace:
    """What calling, placing and reporting on a function all start from.

    Args:
        destinations: Where the outputs must be, in order, if that is not left to the rules.
        captured: What tracing the function would give, if that is at hand.

    Attributes:
        graph: The placed graph. Its inputs are the call's leaves, then the `constants`.
        arguments, closed_over, outputs: Which of its ports each of those leaves is.
        batch: The values that may hold the batch, as `Source` takes them.
        tags: The groups that the model has.
    """

    @collector_paused()
    def __init__(
        self,
        function: Callable[..., Any],
        signature: Signature,
        call: Call,
        settings: Settings,
        destinations: Sequence[Place | Spread] | None = None,
        captured: Capture | None = None,
    ) -> None:
        captured = captured or capture(function, signature, call, settings)
        graph, self.settings, paths, self.results = captured
        self.groups = GroupMap(self.settings.group2ctx, self.settings.ctx)
        declared = declarations(graph.inputs, paths, self.settings)
        patterns = Patterns(self.settings.tags, "tags")
        graph, self.tags, stacks = with_tags(graph, paths, patterns, self.groups)
        if destinations is None:
            patterns.check_all_matched("no argument's path and no name scope")
        else:
            graph = _with_destinations(graph, destinations)
        wanted = [to if isinstance(to, Spread) else None for to in destinations or ()]
        # It keeps no argument alive.
        call = call._replace(leaves=list(map(Outline.of, call.leaves)))
        self._tagged = graph, stacks, wanted, declared, call
        self._place()

    def _place(self) -> None:
        """All that depends on the options."""
        (graph, stacks, wanted, declared, call), options = self._tagged, self.settings.options
        # Which places a loop over a stack spans is only known once the stack is split.
        if not (
            has_stacks := bool(stacks) or any(wanted) or may_stream(graph, options, call.leaves)
        ):
            graph = place_loops(graph)
        graph = with_phases(graph)
        graph = prune(graph)
        graph, marked = without_batch_marks(graph)
        graph, self.constants = with_constants(graph)
        graph, batch, self._assumed = with_roles(
            graph, call.tree, self.results.tree, declared, marked
        )
        arrays = [*call.leaves, *self.constants]
        graph = with_memory_kinds(graph, arrays)
        layered = layered_inputs(graph, options, arrays)
        split = split_stacks(graph, stacks, batch, wanted[: len(graph.outputs)], layered)
        count = len(call.leaves)
        self.arguments = Leaves(graph.inputs[:count], split.inputs[:count])
        self.closed_over = Leaves(graph.inputs[count:], split.inputs[count:])
        self.outputs = Leaves(graph.outputs, split.outputs)
        if has_stacks or split.graph is not graph:
            batch = batch_in_shares(batch, Leaves(graph.inputs, split.inputs), split.graph)
            arrays = [*self.arguments.each(call.leaves), *self.closed_over.each(self.constants)]
            graph = with_memory_kinds(split.graph, arrays)
            graph = prune(with_phases(with_placed_loops(graph, options)))
            self._assumed += split.findings
        graph = open_bodies(graph)
        named = named_values(graph)
        graph = redefined(graph, named)
        graph = assign_devices(graph, self.groups.default)
        graph = with_followed_groups(graph, self.groups)
        graph = close_bodies(graph)
        graph = in_one_round(graph)
        graph = with_ordered_effects(graph)
        graph = with_separate_outputs(
            graph, (p.value for p in graph.inputs[self.arguments.count :])
        )
        self.arguments = self.arguments.placed(graph.inputs)
        self.closed_over = self.closed_over.placed(graph.inputs[self.arguments.count :])
        self.outputs = self.outputs.placed(graph.outputs)
        self._own = OwnShardings(graph, self.arguments, call)
        annotated, findings = self._own.annotated(graph.inputs)
        self._assumed += findings
        self.graph = with_inputs(graph, annotated)
        named |= annotated
        self.batch = {named.get(value, value): axis for value, axis in batch.items()}

    def suits(self, leaves: Sequence[Any]) -> bool:
        """Whether it serves for leaves of its types with these shardings."""
        return self._own.suit(leaves, self._inputs)

    def serves(self, leaves: Sequence[Any]) -> bool:
        """Whether it `suits`, and each leaf is in the memory that it was or the plan chose."""
        given = zip(map(is_on_host, self.arguments.each(leaves)), self.graph.inputs, strict=False)
        return self.suits(leaves) and all(
            on_host == bool(port.on_host) or on_host == self._inputs()[position].value.on_host
            for position, (on_host, port) in enumerate(given)
        )

    def _inputs(self) -> Sequence[Port]:
        return self.program.inputs()

    def hold_outputs_like(self, ports: Sequence[Port]) -> None:
        """Give each output the sharding and the memory space of the port at its position."""
        nodes, outputs = list(self.graph.nodes), list(self.graph.outputs)
        for position, (port, like) in enumerate(zip(outputs, ports, strict=False)):
            outputs[position] = port = port._replace(on_host=like.value.on_host)
            if like.value.spec is not None:
                # The spec may name axes that only a mesh with none of these arrays has.
                spec = spec_on(like.value, like.site)
                outputs[position] = port._replace(value=port.value.sharded(spec))
                origin, made = Origin(port.name, "output"), (outputs[position].value,)
                nodes.append(Node(ops.CONSTRAINT, (port.value,), made, origin, place=port.place))
        self.graph = Graph(self.graph.inputs, tuple(nodes), tuple(outputs))

    @functools.cached_property
    def program(self) -> Program:
        """What the engine is handed."""
        options, findings = self.settings.options, self.groups.findings(self.tags)
        check_recompute(options, self.graph.has_backward)
        noted, under = (*findings, *self._assumed), copy.copy(self)._under
        return Program(Source(self.graph, options, self.batch, noted, under))

    def _under(self, options: Options) -> Source:
        other = copy.copy(self)
        other.settings = dataclasses.replace(self.settings, options=options)
        other._place()
        return other.program.source


def _with_destinations(graph: Graph, destinations: Sequence[Place | Spread]) -> Graph:
    ports = zip(graph.outputs, destinations, strict=False)
    outputs = (
        port._replace(place=None if isinstance(to, Spread) else to, role=Role.STATE)
        for port, to in ports
    )
    return dataclasses.replace(graph, outputs=tuple(outputs))
