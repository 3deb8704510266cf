"""The plan: everything that one step does, as data. The runtime runs it and the report reads it."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

from placement.compiler.sharding.local import Collective
from placement.compiler.sharding.partition import Partition, partition
from placement.devices import Context, Mesh, Replicas, Site, members
from placement.errors import Finding
from placement.ir.evaluate import structure
from placement.ir.graph import Graph, Origin, Phase, Port, Value
from placement.options import Options
from placement.schedules import Task
from placement.util.text import printable

# What the host's memory is called, as an end of a copy.
HOST = "host"


@dataclasses.dataclass(frozen=True, eq=False)
class Segment:
    """A computation that is compiled as one. Runs that compute the same thing share it.

    Attributes:
        partition: On a mesh, how its devices share the work.
        whole: If some or all of it has been moved to the setup, its graph as the model had it.
    """

    number: int
    graph: Graph
    structure: Hashable
    partition: Partition | None = None
    whole: Graph | None = None

    @property
    def local(self) -> Graph:
        """What one device computes."""
        return self.partition.local if self.partition else self.graph


class Segments:
    """The distinct segments of a plan."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Segment] = {}

    def of(self, graph: Graph, site: Site) -> Segment:
        """The segment that computes what `graph` does at this site, or at any like it."""
        key = structure(graph)
        if isinstance(site, Mesh):
            key = key, tuple(site.shape.items()), site.devices[0].device_type, tuple(_specs(graph))
        if key not in self._known:
            parts = partition(graph, site) if isinstance(site, Mesh) else None
            self._known[key] = Segment(len(self._known), graph, key, parts)
        return self._known[key]


def _specs(graph: Graph) -> Iterator[Hashable]:
    yield from (port.value.spec for port in graph.inputs)
    for node in graph.nodes:
        yield from (value.spec for value in node.outputs)
        for body in node.bodies:
            yield from _specs(body)


class Run(NamedTuple):
    """Launch a segment.

    Attributes:
        origins: This run's own, for each node of the segment, which has those of its first run.
        task: In a pipeline, its stage and micro-batch.
        donated: The positions of the inputs whose buffers it may overwrite.
        scratch: The bytes of XLA's temporaries, where they have been read from the executable.
        compiled: The same for a mesh's collectives.
    """

    segment: Segment
    device: Site
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    phase: Phase
    origins: tuple[Origin, ...]
    task: Task | None = None
    donated: tuple[int, ...] = ()
    scratch: int | None = None
    compiled: tuple[Collective, ...] | None = None

    @property
    def collectives(self) -> tuple[Collective, ...]:
        """Those of a run on a mesh: XLA's own, or else the estimate."""
        if self.compiled is None and self.segment.partition:
            return self.segment.partition.collectives
        return self.compiled or ()

    @property
    def operators(self) -> tuple[str, ...]:
        """The names of the user's operators in it."""
        return tuple(dict.fromkeys(origin.name or origin.kind for origin in self.origins))


class Copy(NamedTuple):
    """Send values from one device to another, together.

    Attributes:
        remembered: Whether to keep the copy, and send again only when the source has changed.
        offloads: Whether it stores values in the host's memory, or fetches them from there.
    """

    source: Site
    device: Site
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    phase: Phase
    remembered: bool = False
    offloads: bool = False

    @property
    def route(self) -> str:
        """Its two ends, by name."""
        ends = (self.source, self.inputs[0]), (self.device, self.outputs[0])
        return " -> ".join(HOST if value.on_host else str(site) for site, value in ends)

    @property
    def is_local(self) -> bool:
        """Whether it goes between a site and the host's memory beside it."""
        return self.offloads and self.source == self.device


class Exchange(NamedTuple):
    """Every one of some replicas sends a chunk to every other. Each has one input and one output.

    An output is a stack of the chunks from all of them. In an `all_to_all` an input is a stack of
    the chunks for all of them, and in an `all_gather` it is the one chunk that all get.
    """

    kind: Literal["all_to_all", "all_gather"]
    replicas: Replicas
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    phase: Phase = Phase.REDUCE
    task: None = None

    @property
    def device(self) -> Context:
        return self.replicas.members[0]

    @property
    def chunk(self) -> Value:
        """A value like what one replica sends to another."""
        stack = self.outputs[0]
        return stack.twin(stack.type._replace(shape=stack.type.shape[1:]))


class Free(NamedTuple):
    """Let go of values that nothing reads again."""

    device: Site
    inputs: tuple[Value, ...]
    phase: Phase
    outputs: tuple[Value, ...] = ()


class Wait(NamedTuple):
    """The host waits until a device has run what it has been given of a task, or made `inputs`."""

    device: Site
    task: Task | None
    phase: Phase
    inputs: tuple[Value, ...] = ()
    outputs: tuple[Value, ...] = ()


class Loop(NamedTuple):
    """Run a plan again and again. Its outputs, the carries, are its last inputs at the next turn.

    Attributes:
        length: The number of turns. With none, the host goes on while the first carry is true.
    """

    turn: Plan
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    phase: Phase
    origin: Origin
    length: int | None
    task: None = None

    @property
    def device(self) -> Site:
        return self.turn.outputs[0].site

    @property
    def predicates(self) -> list[int]:
        """The positions among the carries of the predicate, and of other processes' copies."""
        mirrors = (at for at, port in enumerate(self.turn.outputs) if port.mirror_of == 0)
        return [0, *mirrors] if self.length is None else []


Instruction: TypeAlias = Run | Copy | Exchange | Free | Wait | Loop


def reads(instruction: Instruction) -> Iterable[tuple[Value, Site]]:
    """Its inputs, each with the device that it is on."""
    if isinstance(instruction, Exchange):
        return zip(instruction.inputs, instruction.replicas.members, strict=True)
    if isinstance(instruction, Loop):
        return zip(instruction.inputs, (p.site for p in instruction.turn.inputs), strict=True)
    source = instruction.source if isinstance(instruction, Copy) else instruction.device
    return zip(instruction.inputs, itertools.repeat(source))


def writes(instruction: Instruction) -> Iterable[tuple[Value, Site]]:
    """Its outputs, each with the device that it is on."""
    if isinstance(instruction, Exchange):
        return zip(instruction.outputs, instruction.replicas.members, strict=True)
    if isinstance(instruction, Loop):
        return zip(instruction.outputs, (p.site for p in instruction.turn.outputs), strict=True)
    return zip(instruction.outputs, itertools.repeat(instruction.device))


@dataclasses.dataclass(frozen=True)
class Plan:
    """One step, as one order of instructions over all devices.

    An instruction depends on those that make its inputs, and a device runs its own in order.

    Attributes:
        setup: The copies of frozen parameters, and then the runs that read nothing else. Each is
            done again only when what it reads is written.
        step: Everything else. It assumes that inputs and trained parameters have changed.
        options: The options as resolved.
        findings: What was noticed while placing.
        unrolled: In a plan that is only to be costed, the loops whose turns `step` has in line.
    """

    inputs: tuple[Port, ...]
    setup: tuple[Copy | Run, ...]
    step: tuple[Instruction, ...]
    outputs: tuple[Port, ...]
    options: Options
    findings: tuple[Finding, ...] = ()
    unrolled: tuple[Loop, ...] = ()

    @functools.cached_property
    def turns(self) -> Sequence[Plan]:
        """The plan of a turn of each of its loops."""
        return [each.turn for each in self.step if isinstance(each, Loop)]

    @functools.cached_property
    def instructions(self) -> tuple[Instruction, ...]:
        """The setup, then the step."""
        return (*self.setup, *self.step)

    @functools.cached_property
    def sites(self) -> Sequence[Site]:
        """Every device or mesh that holds or does anything."""
        used = [port.site for port in (*self.inputs, *self.outputs)]
        used += [site for turn in self.turns for site in turn.sites]
        return list(dict.fromkeys([*used, *(each.device for each in self.instructions)]))

    @functools.cached_property
    def devices(self) -> Sequence[Context]:
        """Every device of those, in order."""
        return sorted({device for site in self.sites for device in members(site)})

    @functools.cached_property
    def peers(self) -> Mapping[Context, Context]:
        """For each device, the first of those that are in the same sites, and so do the same."""
        within: dict[Context, list[int]] = {device: [] for device in self.devices}
        for number, site in enumerate(self.sites):
            for device in members(site):
                within[device].append(number)
        firsts: dict[tuple[int, ...], Context] = {}
        return {device: firsts.setdefault(tuple(own), device) for device, own in within.items()}

    @functools.cached_property
    def leaders(self) -> Mapping[Site, Sequence[Context]]:
        """For each site, the first peers of its devices. What is counted for them holds for all."""
        return {s: list(dict.fromkeys(map(self.peers.__getitem__, members(s)))) for s in self.sites}

    @property
    def is_compiled(self) -> bool:
        """Whether every run has XLA's own figures."""
        runs = [run for run in self.step if isinstance(run, Run)]
        return bool(runs) and all(run.scratch is not None for run in runs)

    @functools.cached_property
    def segments(self) -> Sequence[Segment]:
        """The distinct segments."""
        own = (run.segment for run in self.instructions if isinstance(run, Run))
        return list(dict.fromkeys(itertools.chain(own, *(turn.segments for turn in self.turns))))

    @functools.cached_property
    def kept(self) -> Mapping[Value, Site]:
        """The values that are remembered from step to step, each with its device."""
        copies = (each for each in self.step if isinstance(each, Copy) and each.remembered)
        return dict(pair for each in (*self.setup, *copies) for pair in writes(each))

    @functools.cached_property
    def used(self) -> frozenset[Value]:
        """The values that are read or returned."""
        read = (instruction.inputs for instruction in self.instructions)
        return frozenset(port.value for port in self.outputs).union(*read)

    def __str__(self) -> str:
        lines = ["inputs", *map(_port_line, self.inputs)]
        if self.setup:
            lines += ["setup", *map(_instruction_line, self.setup)]
        lines += ["step", *_step_lines(self.step)]
        lines += ["outputs", *map(_port_line, self.outputs)]
        return "\n".join(printable(line) for line in lines)


def nbytes(values: Iterable[Value]) -> int:
    """The size of the values together."""
    return sum(value.type.nbytes for value in values)


def _port_line(port: Port) -> str:
    where = ", in the host's memory" * port.value.on_host
    return f"  {port.site!s:8} {port.role:9} {port.name}: {_sized(port.value)}{where}"


def _step_lines(step: Sequence[Instruction]) -> Iterable[str]:
    for each in step:
        yield _instruction_line(each)
        if isinstance(each, Loop):
            yield from (f"  {line}" for line in _step_lines(each.turn.step))


def _instruction_line(instruction: Instruction) -> str:
    start = f"  {instruction.device!s:8} {instruction.phase:9}"
    if isinstance(instruction, Copy):
        values = "; ".join(f"{value.name}: {_sized(value)}" for value in instruction.inputs)
        if instruction.is_local:
            return f"{start} {'fetch' if instruction.inputs[0].on_host else 'store'}: {values}"
        return f"{start} copy from {instruction.source}: {values}"
    if isinstance(instruction, Exchange):
        chunk, among = instruction.chunk, instruction.replicas
        return f"{start} {instruction.kind} among {among}: {chunk.name}: {_sized(chunk)}"
    names = list(dict.fromkeys(value.name for value in instruction.inputs))
    if isinstance(instruction, Wait):
        return f"{start} wait for {instruction.task or _some(names)}"
    if isinstance(instruction, Loop):
        return f"{start} loop of {instruction.length or 'any number of'} turns"
    if isinstance(instruction, Free):
        return f"{start} free {nbytes(instruction.inputs)} bytes: {_some(names)}"
    task = f" for {instruction.task}" if instruction.task else ""
    return (
        f"{start} run segment {instruction.segment.number}{task}: {_some(instruction.operators)}; "
        f"reads {nbytes(instruction.inputs)} bytes, writes {nbytes(instruction.outputs)}"
    )


def _sized(value: Value) -> str:
    return f"{value.type}, {value.type.nbytes} bytes"


def _some(names: Sequence[str]) -> str:
    if len(names) > 12:
        names = [*names[:8], f"({len(names) - 10} more)", *names[-2:]]
    return ", ".join(names)
