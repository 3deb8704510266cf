"""The specs that the user has given, checked against the meshes."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from placement.compiler.sharding.dimensions import walk
from placement.devices import Mesh, Place, Replicas
from placement.errors import BadValueError, Finding, did_you_mean, listed
from placement.ir import ops, shard_maps
from placement.ir.constraints import OpenSpec, asked, shown
from placement.ir.graph import Graph, Node, Phase, Port, Role, Spec, Value
from placement.ir.rewrite import substituted
from placement.ir.sharding import DATA, fit, spec_on
from placement.options import Options
from placement.patterns import Patterns

# A pattern for a weight also matches these, whatever their shapes.
_FOLLOWERS = (Role.OPTIMIZER, Role.KEY)
# What follows a stack's name in that of one of its shares.
_SHARE = re.compile(r"\[[:, ]*[0-9]+:[0-9]+\]$")


def annotations(
    graph: Graph,
    meshes: Sequence[Mesh],
    options: Options,
    is_stack: Callable[[Value], bool],
    is_turn: bool = False,
) -> dict[Value, OpenSpec]:
    """The spec of each annotated value. `Options.shardings` overrules an argument's own.

    A loop's turn has been checked with its whole model, and may name axes that only that has.
    """
    if options.shard_optimizer and not any(DATA in mesh.shape for mesh in meshes):
        raise BadValueError(
            "shard_optimizer shards the optimiser's state over a mesh's 'data' axis, but no group "
            "is on such a mesh. Map one to Mesh(devices, data=...), or leave the option out."
        )
    known = dict.fromkeys(axis for mesh in meshes for axis in mesh.shape if not is_turn)
    specs = _by_pattern(graph.inputs, options, known, is_stack)
    if not meshes:
        return specs
    for port in graph.inputs:
        if (own := port.value.spec) is not None and port.value not in specs:
            axes = (axis for each in own for axis in each or ())
            _check_axes(f"The argument {port.name!r} has the spec {shown(own)}", axes, known)
            specs[port.value] = own
    for node, outer, _ in walk(graph):
        if not isinstance(outer.place, Mesh):
            continue
        if node.op.name == shard_maps.NAME:
            _check_sizes(node, outer.place)
            specs.update(_at_the_edges(node) if outer.phase is Phase.FORWARD else ())
        elif (spec := asked(node)) is not None:
            idle = node.op.params.get("idle", ())
            axes = (axis for each in spec for axis in each or () if axis not in idle)
            given = f"The {node.origin} gives {node.inputs[0].name!r} the spec {shown(spec)}"
            _check_axes(given, axes, known)
            specs[node.outputs[0]] = spec
    return specs


def _by_pattern(
    inputs: Sequence[Port],
    options: Options,
    known: Collection[str],
    is_stack: Callable[[Value], bool],
) -> dict[Value, OpenSpec]:
    """What `Options.shardings` says. A spec that is too short for a stack is that of each layer."""
    patterns = Patterns(dict(options.shardings or ()), "shardings")
    matched: dict[str, list[Port]] = defaultdict(list)
    for port in inputs if options.shardings else ():
        if (pattern := patterns.match([_SHARE.sub("", port.name)])) is not None:
            matched[pattern].append(port)
    patterns.check_all_matched()
    specs: dict[Value, OpenSpec] = {}
    for pattern, ports in matched.items():
        spec = patterns.meanings[pattern]
        # A stack's optimiser state has its shape.
        stacks = {p.value.type.shape for p in ports if _SHARE.search(p.name) or is_stack(p.value)}
        is_by_layer = any(len(shape) > len(spec) for shape in stacks)
        leaders = [p for p in ports if p.role not in _FOLLOWERS and p.value.type.shape] or ports
        for port in ports:
            shape = port.value.type.shape
            layers = ((),) * (is_by_layer and shape in stacks)
            given = f"shardings[{pattern!r}] gives {port.name!r} the spec {shown(spec)}"
            if (rank := len(shape) - len(layers)) >= len(spec):
                _check_axes(given, itertools.chain(*spec), known)
                specs[port.value] = (*layers, *spec, *((),) * (rank - len(spec)))
            elif port in leaders and (leaders is not ports or not _any_fits(ports, spec)):
                whose = f"each of its layers is {shape[1:]}" if layers else f"its shape is {shape}"
                raise BadValueError(
                    f"{given}, which has {len(spec)} entries, but {whose}. Give at most {rank}, "
                    "or narrow the pattern."
                )
    return specs


def _any_fits(ports: Iterable[Port], spec: Spec) -> bool:
    return any(len(port.value.type.shape) >= len(spec) for port in ports)


def _check_axes(given: str, axes: Iterable[str], known: Collection[str]) -> None:
    for axis in axes if known else ():
        if axis not in known:
            raise BadValueError(
                f"{given}, but the meshes' axes are {listed(known)}. Use one of those, or add "
                f"{axis!r} to a mesh.{did_you_mean(axis, known)}"
            )


def _check_sizes(node: Node, mesh: Mesh) -> None:
    for axis, size in node.op.params["sizes"]:
        if mesh.shape.get(axis, 1) != size:
            raise BadValueError(
                f"The {node.origin} is written for {size} shards along {axis!r}, but it runs on "
                f"{mesh}. Its body depends on that number, so give that mesh {axis}={size}, or "
                "give the shard_map a mesh of that shape."
            )


def _at_the_edges(node: Node) -> Iterable[tuple[Value, OpenSpec]]:
    """The specs of a `shard_map`'s inputs, which reach whatever shares their dimensions."""
    params = node.op.params
    for port, spec in zip(node.bodies[0].inputs, params["in_specs"], strict=True):
        yield port.value, tuple([axes or None for axes in spec]) if params["automatic"] else spec


def undivided(given: Mapping[Value, OpenSpec], meshes: Mapping[Value, Mesh]) -> list[Finding]:
    """The finding that some annotations cannot be followed."""
    missed = {}
    for value, spec in given.items():
        if (mesh := meshes.get(value)) and value.type.size > 1:
            wanted = tuple([tuple([a for a in s or () if mesh.shape.get(a, 1) > 1]) for s in spec])
            if fit(wanted, value.type.shape, mesh.shape) != wanted:
                missed[value.name] = f"{value.name!r} is {value.type} with {shown(spec)} on {mesh}"
    if not missed:
        return []
    first, *others = missed
    message = f"An annotation does not divide its array, which stays whole there: {missed[first]}."
    message += f" The same goes for {listed(others, 3)}." if others else ""
    return [Finding("stays_whole", f"{message} Choose sizes that divide, or pad the arrays.")]


def without_idle_constraints(
    graph: Graph, dropped: dict[Value, Value], place: Place | None = None
) -> Graph:
    """The graph without the constraints that change nothing, as any does off a mesh.

    Each would otherwise be a copy at a segment's edge. `dropped` gains what stands for each result.
    """
    nodes = []
    own: dict[Value, Value] = {}
    for node in graph.nodes:
        at = place or node.place
        if node.op.name == ops.CONSTRAINT.name:
            (source,), (result,) = node.inputs, node.outputs
            is_idle = not isinstance(at, Mesh) or (
                spec_on(source, at) == spec_on(result, at)
                and (place is not None or graph.places.get(source) == at)
            )
            # An output has a buffer of its own.
            if is_idle and result not in graph.returned:
                own[result] = own.get(source, source)
                continue
        elif node.op.name == shard_maps.NAME:
            if isinstance(at, Replicas):  # Their parts need not be multiples of its shards.
                node = node.but(op=ops.with_params(node.op, keeps_rows=True))
        elif node.bodies:
            bodies = (without_idle_constraints(body, dropped, at) for body in node.bodies)
            node = node.but(bodies=tuple(bodies))
        nodes.append(node)
    dropped.update(own)
    return substituted(graph.with_nodes(nodes), own) if own else graph.with_nodes(nodes)
