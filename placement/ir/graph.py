"""The graph: a flat list of nodes in single-assignment form, each with its origin and device.

Everything here is immutable. Values, nodes and origins are compared by identity.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from placement.devices import Context, Place, Site, home, sites
from placement.schedules import Task

# For each axis of an array, the axes of a mesh that it is cut over, the slowest first.
Spec: TypeAlias = tuple[tuple[str, ...], ...]


class TensorType(NamedTuple):
    """A shape and an element type, which may be one of JAX's key types."""

    shape: tuple[int, ...]
    dtype: Any
    weak: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * int(self.dtype.itemsize)

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


class Offload(enum.Enum):
    """When a value may wait in the host's memory."""

    WEIGHT = enum.auto()  # Between any two uses. So may a gradient, or an optimiser's state.
    ACTIVATION = enum.auto()  # Until the backward pass.
    SAVED = enum.auto()  # The same, but the model says that it must.


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Value:
    """A tensor. One with a `literal` has no producer, and is at hand on every device.

    `is_gradient` marks a parameter's gradient, or a term of one, for the account of memory.
    `spec` is how it is to be sharded wherever it is on a mesh, as far as that mesh allows.
    `on_host` is its memory space: the host's memory beside its devices, and not their own. Only a
    plan has such values, and only its copies read them.
    """

    type: TensorType
    name: str = ""
    literal: Any = None
    is_gradient: bool = False
    spec: Spec | None = None
    offload: Offload | None = None
    on_host: bool = False

    def twin(self, kind: TensorType | None = None) -> Value:
        """Another value that is called and counted as this one is, of the same type or `kind`."""
        return Value(kind or self.type, self.name, None, self.is_gradient, self.spec, self.offload)

    def sharded(self, spec: Spec | None, kind: TensorType | None = None) -> Value:
        """A twin with another spec."""
        return Value(kind or self.type, self.name, None, self.is_gradient, spec, self.offload)

    def in_host_memory(self, name: str | None = None) -> Value:
        """A twin in that memory space."""
        return Value(self.type, name or self.name, None, self.is_gradient, self.spec, on_host=True)


def total_bytes(values: Iterable[Value]) -> int:
    """The size of these values together, with no type packed."""
    return sum([value.type.nbytes for value in values])


@dataclasses.dataclass(frozen=True, eq=False)
class Op:
    """What a node computes: a JAX primitive with its parameters, or one of the engine's own.

    Two ops with equal `key`s compute the same. `apply(node, *arrays)` returns the node's outputs.
    """

    name: str
    apply: Callable[..., Sequence[Any]]
    params: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    key: Hashable = None
    has_effects: bool = False


class Phase(enum.StrEnum):
    """The part of a step that a node belongs to."""

    FORWARD = "forward"
    BACKWARD = "backward"
    RECOMPUTE = "recompute"  # Forward work that is done again, within the backward pass.
    REDUCE = "reduce"  # Replicas summing their gradients.
    UPDATE = "update"


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Origin:
    """The user's operator that a node came from, forward or backward.

    Attributes:
        name: The user's name for it.
        kind: What sort of operator it is, such as `Convolution` or `dot_general`.
        group: Its tag.
        marks: The engine's own notes among the JAX name scopes that it was traced under.
        source: The file and line that made it.
    """

    name: str
    kind: str
    group: str | None = None
    marks: tuple[str, ...] = ()
    source: str = ""

    def __str__(self) -> str:
        named = f" {self.name!r}" if self.name else ""
        return f"{self.kind}{named}" + (f" at {self.source}" if self.source else "")


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Node:
    """One computation.

    Attributes:
        bodies: The graphs inside a loop or a branch.
        task: In a pipeline, its task in the first micro-batch.
        split: If it runs once for each part of the batch, how: a `compiler.batch.analysis.Split`.
    """

    op: Op
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    origin: Origin
    phase: Phase = Phase.FORWARD
    place: Place | None = None
    bodies: tuple[Graph, ...] = ()
    task: Task | None = None
    split: Any = None

    @property
    def reads(self) -> list[Value]:
        """The inputs that are not literals."""
        return [value for value in self.inputs if value.literal is None]

    @property
    def where(self) -> Place:
        """The place of a node that has been given one."""
        assert self.place is not None, f"{self.origin} has not been placed"
        return self.place

    def but(self, **changes: Any) -> Node:
        """This node with some fields changed."""
        get = changes.pop  # This is hot, and `dataclasses.replace` takes three times as long.
        node = Node(
            get("op", self.op),
            get("inputs", self.inputs),
            get("outputs", self.outputs),
            get("origin", self.origin),
            get("phase", self.phase),
            get("place", self.place),
            get("bodies", self.bodies),
            get("task", self.task),
            get("split", self.split),
        )
        assert not changes, changes
        return node

    def rewired(self, replacements: Mapping[Value, Value]) -> Node:
        """This node, reading the replacements of its inputs."""
        inputs = tuple([replacements.get(value, value) for value in self.inputs])
        return self if inputs == self.inputs else self.but(inputs=inputs)

    def cloned(self, replacements: dict[Value, Value], **changes: Any) -> Node:
        """A rewired copy with outputs of its own, which it records in `replacements`."""
        inputs = tuple([replacements.get(value, value) for value in self.inputs])
        outputs = tuple([value.twin() for value in self.outputs])
        replacements.update(zip(self.outputs, outputs, strict=True))
        return self.but(inputs=inputs, outputs=outputs, **changes)


class Role(enum.StrEnum):
    """What an input or output of a graph is to the user."""

    DATA = "data"  # Fed or fetched at every step.
    PARAMETER = "parameter"  # Trained, so it changes at every step.
    FROZEN = "frozen"  # A parameter that changes seldom: copies of it are kept.
    STATE = "state"
    KEY = "key"
    GRADIENT = "gradient"
    OPTIMIZER = "optimizer"  # Read only by the update.


class Lifetime(enum.StrEnum):
    """How long a port's array, and any copy of it, lives."""

    STEP = "step"
    # An input's copies stay until it is written, and an output until the next step's replaces it.
    KEPT = "kept"
    # The caller has given up an input, so its buffer may be overwritten.
    DONATED = "donated"


class Alias(NamedTuple):
    """The port that an output stands for: an input that it replaces, or an output it mirrors."""

    side: Literal["input", "output"]
    position: int


class Port(NamedTuple):
    """An input or output of a graph.

    Attributes:
        slot: The front end's own handle on it; the engine only passes it along.
        place: Where it lives. An output with none stays where it is computed.
        group: The tag that put it there.
        on_host: Whether the caller has it in the host's memory; `None` if the plan may choose.
    """

    value: Value
    name: str = ""
    role: Role = Role.DATA
    slot: Hashable = None
    place: Place | None = None
    lifetime: Lifetime = Lifetime.STEP
    alias: Alias | None = None
    group: str | None = None
    on_host: bool | None = None

    @property
    def where(self) -> Place:
        """The place of a port that has been given one."""
        assert self.place is not None, f"{self.name!r} has not been placed"
        return self.place

    @property
    def home(self) -> Context:
        """The first device of its place."""
        return home(self.where)

    @property
    def site(self) -> Site:
        """Where the caller hands it over, or gets it."""
        return sites(self.where)[0]

    @property
    def donated(self) -> bool:
        return self.lifetime is Lifetime.DONATED

    @property
    def replaces(self) -> int | None:
        """The position of the input that this output is the new value, or the gradient, of."""
        return self.alias.position if self.alias and self.alias.side == "input" else None

    @property
    def mirror_of(self) -> int | None:
        """The position of the output that this one is a copy of, on another device."""
        return self.alias.position if self.alias and self.alias.side == "output" else None


@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in an order that they can run in, between inputs and outputs."""

    inputs: tuple[Port, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Port, ...]

    def with_nodes(self, nodes: Iterable[Node]) -> Graph:
        """The same ports around other nodes."""
        return Graph(self.inputs, tuple(nodes), self.outputs)

    @functools.cached_property
    def producers(self) -> Mapping[Value, Node]:
        """The node that computes each value."""
        return {value: node for node in self.nodes for value in node.outputs}

    @functools.cached_property
    def readers(self) -> Mapping[Value, Sequence[Node]]:
        """The nodes that read each value, in order, once for each time they read it."""
        readers: dict[Value, list[Node]] = {}
        for node in self.nodes:
            for value in node.reads:
                readers.setdefault(value, []).append(node)
        return readers

    @functools.cached_property
    def has_backward(self) -> bool:
        """Whether any node is part of a backward pass."""
        return any(node.phase is Phase.BACKWARD for node in self.nodes)

    @functools.cached_property
    def returned(self) -> frozenset[Value]:
        """The values of the outputs."""
        return frozenset(port.value for port in self.outputs)

    @functools.cached_property
    def replaced(self) -> Mapping[int, Value]:
        """For each output that replaces an input, by position, that input."""
        return {
            position: self.inputs[port.replaces].value
            for position, port in enumerate(self.outputs)
            if port.replaces is not None
        }

    @functools.cached_property
    def places(self) -> Mapping[Value, Place]:
        """Where each value of a placed graph is."""
        places = {port.value: port.where for port in self.inputs}
        places.update((value, node.where) for node in self.nodes for value in node.outputs)
        return places

    def __str__(self) -> str:
        numbers: dict[Value, int] = {}

        def show(values: Iterable[Value]) -> str:
            return ", ".join(
                f"%{numbers.setdefault(value, len(numbers))}"
                if value.literal is None
                else str(value.literal if value.type.size == 1 else value.type)
                for value in values
            )

        lines = [f"{show([p.value])}: {p.value.type} = {p.role} {p.name!r}" for p in self.inputs]
        for node in self.nodes:
            types = ", ".join(str(value.type) for value in node.outputs)
            lines.append(
                f"{show(node.outputs)}: {types} = {node.op.name}({show(node.inputs)})"
                f"  # {node.origin.name}, {node.phase}, {node.place}"
            )
        return "\n".join([*lines, f"return {show(port.value for port in self.outputs)}"])
