"""A JAX function as the units that `auto_place` lays out."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from placement.auto.units import (
    REST,
    Inputs,
    Realised,
    Stages,
    Units,
    named_groups,
    stand_ins_for,
    units_of,
)
from placement.compiler.sharding.dimensions import links, walk
from placement.devices import Mesh, Place, gpu
from placement.errors import BadTypeError, BadValueError, listed
from placement.function.jit import (
    PlacedFunction,
    capture_of,
    jit,
    settings_of,
    trace_from,
    trace_of,
    with_settings,
)
from placement.function.paths import layers_of, shortest_tags
from placement.function.settings import calls_placed_functions
from placement.function.trace import Trace
from placement.ir import per_part, primitives, shard_maps
from placement.ir.constraints import asked
from placement.ir.graph import Graph, Phase, Port, Role, Value
from placement.ir.sharding import DATA, FSDP, MODEL
from placement.options import Options


@units_of.register(cast(type, Callable))
def function_units(model: Callable[..., Any], inputs: Inputs, groups_only: bool) -> Units:
    """Each layer's parameters are a unit, which takes along the untagged work that reads them."""
    for_symbols = (name for name, value in inputs._asdict().items() if value is not None)
    if given := [name for name in for_symbols if name != "args"]:
        raise BadValueError(f"{listed(given)} is for symbols. For a JAX function, give args.")
    if not isinstance(args := inputs.args, list | tuple):
        raise BadTypeError("args must be a tuple of the function's example arguments.")
    function = model if isinstance(model, PlacedFunction) else jit(model)
    own = settings_of(function)
    # JAX traces it once, under a mesh in case it has annotations, and each layout places that.
    probe = Mesh([gpu(0)], **dict.fromkeys((DATA, FSDP, MODEL), 1))
    captured = capture_of(with_settings(function, group2ctx={**own.group2ctx, REST: probe}), args)
    axes, own_tags = _axes(captured.graph), dict(captured.settings.tags)

    def traced(tags: Mapping[str, Any], **placement: Any) -> Trace:
        settings = dataclasses.replace(captured.settings, tags=own_tags | dict(tags), **placement)
        return trace_from(function, args, captured._replace(settings=settings))

    whole = traced({}, group2ctx={}, ctx=gpu(0), options=Options())
    groups, ports = sorted(whole.tags), whole.graph.inputs[: whole.arguments.count]
    free = [port for port in ports if not groups_only and _is_free(whole.graph, port)]
    stacks, beside = _stacks(whole.graph, free)
    # Each unit's arguments, by path.
    paths = [*stacks, *layers_of([port.name for port in free if port.name not in beside])]
    units = {f"\0{number}": each for number, each in enumerate(paths)}
    layers = {unit: stacks[each] for unit, each in units.items() if each in stacks}
    every_path = [port.name for port in ports]

    def tags_for(meanings: Mapping[str, Any]) -> dict[str, Any]:
        by_path = {path: meanings[unit] for unit, each in units.items() for path in each}
        return shortest_tags(by_path, every_path)

    def realise(stages: Stages, places: Sequence[Place], ctx: Place, options: Options) -> Realised:
        names, group2ctx = named_groups(stages, places, groups)
        shares = {unit: dict(Counter(each)) for unit, each in names.items()}
        tags = tags_for({u: each if len(each) > 1 else names[u][0] for u, each in shares.items()})

        def placed(options: Options) -> PlacedFunction:
            placement = {"group2ctx": group2ctx, "ctx": ctx, "options": options}
            return with_settings(function, tags=dict(own.tags) | tags, **placement)

        if is_traced_for_its_places:
            trace = trace_of(placed(options), args)
        else:
            trace = traced(tags, group2ctx=group2ctx, ctx=ctx, options=options)
        return Realised(group2ctx, ctx, trace.program, None, placed, dict(own.tags) | tags)

    is_traced_for_its_places = _depends_on_places(captured.graph)
    stand_ins = stand_ins_for([*groups, *units])
    mapped = {unit: device for unit, device in stand_ins.items() if unit != REST}
    tags = tags_for({unit: unit for unit in units})
    spread = traced(tags, group2ctx=mapped, ctx=stand_ins[REST], options=Options())
    needs_mesh = bool(axes) and not _traces_without_a_mesh(function, args)
    return Units(
        spread.graph,
        spread.batch,
        stand_ins,
        groups,
        realise,
        own.options,
        layers,
        axes,
        needs_mesh,
    )


def _is_free(graph: Graph, port: Port) -> bool:
    readers = graph.readers.get(port.value, ())
    return (
        port.role in (Role.PARAMETER, Role.FROZEN)
        and port.group is None
        and all(reader.origin.group is None for reader in readers)
    )


def _stacks(graph: Graph, free: Sequence[Port]) -> tuple[dict[tuple[str, ...], int], set[str]]:
    """The paths that each scan over layers takes its slices from, with the number of layers.

    Also every path that such a scan reads, since a weight that the layers share follows them.
    """
    sources: dict[Value, Port] = {port.value: port for port in free}
    stacks: dict[tuple[str, ...], int] = {}
    read: set[str] = set()
    for node, outer, _ in walk(graph):
        known = [value for value in node.reads if value in sources]
        if outer.phase is not Phase.FORWARD or not known:
            continue
        if node.op.name in primitives.ELEMENTWISE:
            alike = (v for v in known if v.type.shape == node.outputs[0].type.shape)
            sources.update((node.outputs[0], sources[value]) for value in alike)
        pairs = [link for link in links(node) if link[0] in known]
        sliced = dict.fromkeys(sources[v].name for v, _, is_stack in pairs if is_stack)
        if sliced and node.op.params["length"] > 1 and read.isdisjoint(sliced):
            stacks[tuple(sliced)] = node.op.params["length"]
            read.update(sources[value].name for value in known)
        else:
            sources.update((inner, sources[v]) for v, inner, is_stack in pairs if not is_stack)
    return stacks, read


def _axes(graph: Graph) -> dict[str, int | None]:
    """The mesh axes that the model names. A `shard_map` is written for their sizes."""
    axes: dict[str, int | None] = {}
    for node in primitives.every_node(graph):
        if node.op.name == shard_maps.NAME:
            axes.update(node.op.params["sizes"])
        for entry in asked(node) or ():
            axes.update((axis, axes.get(axis)) for axis in entry or ())
    return axes


def _depends_on_places(graph: Graph) -> bool:
    """Whether its trace may differ with the meshes, the micro-batches or inner settings."""
    return calls_placed_functions(graph) or any(
        node.op.name in (shard_maps.NAME, *per_part.NAMES) or asked(node)
        for node in primitives.every_node(graph)
    )


def _traces_without_a_mesh(function: PlacedFunction, args: Sequence[Any]) -> bool:
    try:
        capture_of(with_settings(function, group2ctx={}, ctx=gpu(0)), args)
    except (RuntimeError, ValueError):  # JAX's refusal of a bare `PartitionSpec`.
        return False
    return True
