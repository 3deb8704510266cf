"""Copies: marked between places before segments are cut, and made between devices afterwards."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

from placement.compiler.plan import Copy, Exchange, Loop, Run, writes
from placement.devices import Context, Mesh, Place, Site, members, sites
from placement.ir import ops
from placement.ir.graph import Alias, Graph, Lifetime, Node, Origin, Phase, Port, Role, Spec, Value
from placement.ir.sharding import spec_on, spread

# The inputs that are not there yet when the forward pass starts.
_FED_FOR = {Role.GRADIENT: Phase.BACKWARD, Role.OPTIMIZER: Phase.UPDATE}
_PHASES = {phase: number for number, phase in enumerate(Phase)}


def mark_crossings(graph: Graph) -> Graph:
    """Pass: the graph with each node reading only values of its own place.

    A copy stands just before its first reader, and belongs to the phase that made the value.
    """
    places = graph.places
    given = {port.value: _FED_FOR.get(port.role, Phase.FORWARD) for port in graph.inputs}
    for value, phase in given.items():
        # A step with two gradients updates between them, and a declared role may be read anywhere.
        if phase is Phase.UPDATE and any(
            n.phase is not phase for n in graph.readers.get(value, ())
        ):
            given[value] = Phase.FORWARD
    copies: dict[tuple[Value, Place], Value] = {}
    nodes = []

    def on(place: Place, value: Value, origin: Origin) -> Value:
        if value.literal is not None or places[value] is place or places[value] == place:
            return value
        if (value, place) not in copies:
            phase = graph.producers[value].phase if value in graph.producers else given[value]
            # No device of a mesh is sent what another of it is, since they are nearer each other.
            spec = spread(value, place) if isinstance(place, Mesh) else value.spec
            copies[value, place] = value.sharded(spec)
            nodes.append(Node(ops.COPY, (value,), (copies[value, place],), origin, phase, place))
        return copies[value, place]

    for node in graph.nodes:
        inputs = tuple([on(node.where, value, node.origin) for value in node.inputs])
        nodes.append(node if inputs == node.inputs else node.but(inputs=inputs))

    outputs = []
    for port in graph.outputs:
        place = port.place or places[port.value]
        value = on(place, port.value, Origin(port.name, "output"))
        outputs.append(port._replace(value=value, place=place))
    return Graph(graph.inputs, tuple(nodes), tuple(outputs))


def insert_copies(
    inputs: Sequence[Port], work: Sequence[Run | Exchange | Loop], outputs: Sequence[Port]
) -> tuple[list[Copy], list[Run | Exchange | Loop | Copy], tuple[Port, ...]]:
    """The setup, the step and the outputs, with one copy for each value and destination.

    Each copy goes as early as it can, together with the others that take its route.
    """
    ports = {port.value: port for port in inputs}
    at = {port.value: port.site for port in inputs}
    made_by: dict[Value, int] = {}
    for index, each in enumerate(work):
        at.update(writes(each))
        made_by.update(dict.fromkeys(each.outputs, index))
    copies: dict[tuple[Value, Site, Spec | None], Value] = {}

    def on(site: Site, value: Value, like: Value) -> Value:
        """`value` at a site. If it is copied to a mesh, it arrives sharded as `like` is."""
        key = value, site, like.spec if isinstance(site, Mesh) else None
        if key not in copies:
            is_there = at[value] == site and spec_on(value, site) == spec_on(like, site)
            copies[key] = value if is_there else value.sharded(like.spec)
        return copies[key]

    def rewired(run: Run | Loop) -> Run | Loop:
        if isinstance(run, Loop):
            ports = zip(run.inputs, run.turn.inputs, strict=True)
            return run._replace(inputs=tuple([on(p.site, v, p.value) for v, p in ports]))
        site, pairs = run.device, zip(run.inputs, run.segment.graph.inputs, strict=True)
        return run._replace(
            inputs=tuple(
                [
                    v if v.spec == p.value.spec and at[v] is site else on(site, v, p.value)
                    for v, p in pairs
                ]
            )
        )

    work = [rewired(each) if isinstance(each, Run | Loop) else each for each in work]
    used = {*(each.device for each in work), *(port.site for port in (*inputs, *outputs))}
    used.update(at for each in work if isinstance(each, Loop) for at in each.turn.sites)
    outputs = (*outputs, *_shared_results(outputs, {d for site in used for d in members(site)}))
    outputs = tuple(port._replace(value=on(port.site, port.value, port.value)) for port in outputs)

    starts = _phase_starts(work)
    early = (each for each in work if each.phase is not Phase.UPDATE)
    has_optimizer = any(port.role is Role.OPTIMIZER for port in inputs)
    read_early = {value for each in early for value in each.inputs} if has_optimizer else set()
    replicas = {place: set(sites(place)) for place in {port.where for port in inputs}}
    setup: list[Copy] = []
    before: dict[int, dict[Hashable, Copy]] = defaultdict(dict)
    for (value, device, _), result in copies.items():
        if result is value:
            continue
        if port := ports.get(value):
            phase = _FED_FOR.get(port.role, Phase.FORWARD)
            phase = Phase.FORWARD if phase is Phase.UPDATE and result in read_early else phase
            is_setup = port.role is Role.FROZEN or device in replicas[port.where]
            index, kept = starts[phase], is_setup or port.lifetime is Lifetime.KEPT
        else:
            index, is_setup, kept = made_by[value] + 1, False, False
            phase = work[index - 1].phase
        copy = Copy(at[value], device, (value,), (result,), phase, kept)
        if is_setup:
            setup.append(copy)
            continue
        route = result if kept else (copy.source, device, phase)
        if other := before[index].get(route):
            copy = copy._replace(inputs=(*other.inputs, value), outputs=(*other.outputs, result))
        before[index][route] = copy

    step: list[Run | Exchange | Loop | Copy] = []
    for index in range(len(work) + 1):
        step += sorted(before[index].values(), key=lambda c: (_PHASES[c.phase], not c.remembered))
        step += work[index : index + 1]
    return setup, step, outputs


def _phase_starts(work: Sequence[Run | Exchange | Loop]) -> Mapping[Phase, int]:
    """Where each phase starts, or would if it had any work."""
    firsts = {each.phase: index for index, each in reversed(list(enumerate(work)))}
    starts = {
        phase: min((firsts[p] for p in firsts if _PHASES[p] >= number), default=len(work))
        for phase, number in _PHASES.items()
    }
    return starts | {Phase.FORWARD: 0}


def _shared_results(outputs: Sequence[Port], devices: set[Context]) -> list[Port]:
    """A mirror of each shared result on each other process's first device."""
    firsts = {device.process: device for device in sorted(devices, reverse=True)}
    return [
        port._replace(place=device, alias=Alias("output", position))
        for position, port in enumerate(outputs)
        if is_shared(port)
        for process, device in sorted(firsts.items())
        if not _is_whole_in(port, process)
    ]


def _is_whole_in(port: Port, process: int) -> bool:
    """Whether a process has all of an output already."""
    own = [device.process == process for device in members(port.site)]
    return all(own) or (any(own) and not any(spec_on(port.value, port.site)))


def is_shared(output: Port) -> bool:
    """Whether every process reads it, as all run one script: a metric, or an executor's output."""
    is_small = not output.value.type.shape
    return output.role is Role.DATA and (is_small or output.lifetime is Lifetime.KEPT)
