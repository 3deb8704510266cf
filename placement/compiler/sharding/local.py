"""What one device of a mesh does in a partitioned segment, and what the devices send each other."""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from placement.devices import Mesh, home
from placement.ir import primitives, shard_maps
from placement.ir.graph import Graph, Node, Port, Value
from placement.ir.precision import bytes_at
from placement.ir.sharding import fit, shard_type, ways

_RING_PASSES = {"all_reduce": 2, "all_gather": 1, "reduce_scatter": 1, "all_to_all": 1}


class Collective(NamedTuple):
    """Communication among the devices of a mesh, in one run of a segment.

    Attributes:
        axes: It is among the devices that differ only along these.
        received: The bytes that one device receives in each, under a ring algorithm.
        is_forced: Whether an operation cannot work on the shards that it is given.
    """

    kind: str
    axes: tuple[str, ...]
    tensor: str
    times: int
    received: float
    is_forced: bool = False


def ring_bytes(kind: str, nbytes: int, count: int) -> float:
    """What each of `count` devices receives, if the larger of operand and result is `nbytes`."""
    return _RING_PASSES[kind] * nbytes * (count - 1) / count if kind in _RING_PASSES else nbytes


def local_view(explicit: Graph, mesh: Mesh) -> tuple[Graph, tuple[Collective, ...]]:
    """The graph with the shapes of one device's shards, and its collectives."""
    found: Counter[Collective] = Counter()
    local = _local(explicit, mesh, 1, found)
    return local, tuple([each._replace(times=times) for each, times in found.items()])


def _added(node: Node, mesh: Mesh) -> Collective | None:
    """The collective that the partitioner added as this node, which has a device's shapes."""
    params = node.op.params
    if "is_forced" not in params or not params["axes"]:
        return None
    larger = (node.outputs if node.op.name == "all_gather" else node.inputs)[0]
    axes = tuple([axis for axis in mesh.shape if axis in params["axes"]])
    received = ring_bytes(node.op.name, bytes_at(larger.type, mesh), ways(axes, mesh.shape))
    return Collective(node.op.name, axes, node.outputs[0].name, 1, received, params["is_forced"])


def _written(node: Node, mesh: Mesh) -> Collective | None:
    """The collective that a node in a `shard_map` is, if it is one."""
    sizes = mesh.shape
    kind, named = shard_maps.COLLECTIVES.get(node.op.name), shard_maps.named_axes(node)
    axes = tuple([axis for axis, size in sizes.items() if axis in named and size > 1])
    if kind is None or not axes:
        return None
    nbytes = max(bytes_at(node.inputs[0].type, mesh), bytes_at(node.outputs[0].type, mesh))
    received = ring_bytes(kind, nbytes, ways(axes, sizes))
    return Collective(kind, axes, node.outputs[0].name, 1, received)


def _joined_reductions(graph: Graph) -> Iterator[Node]:
    """XLA's GPU compiler adds before it all-reduces. Gives the all-reduces that that spares."""

    def maker(value: Value) -> Node | None:
        node = graph.producers.get(value) if len(graph.readers.get(value, ())) == 1 else None
        is_layout = node and (node.op.name == "transpose" or node.op.name in primitives.VIEWS)
        return maker(node.inputs[0]) if node and is_layout else node

    for node in graph.nodes:
        if node.op.name == "add_any":
            makers = map(maker, node.inputs)
            alike = [each for each in makers if each and each.op.name == "all_reduce"]
            if len(alike) == len(node.inputs) and len({n.op.params["axes"] for n in alike}) == 1:
                yield from alike[1:]


def _local(graph: Graph, mesh: Mesh, turns: int, found: Counter[Collective]) -> Graph:
    """An explicit graph with the shapes of one device's shards. It notes the collectives."""
    sizes = mesh.shape

    @functools.cache
    def shard(value: Value) -> Value:
        if not value.spec or not any(value.spec):
            return value
        return value.twin(shard_type(value.type, fit(value.spec, value.type.shape, sizes), sizes))

    def nodes() -> Iterator[Node]:
        joined = set() if home(mesh).device_type == "cpu" else set(_joined_reductions(graph))
        for node in graph.nodes:
            counted = dict(primitives.bodies_run(node))
            bodies = tuple(_local(b, mesh, turns * counted.get(b, 0), found) for b in node.bodies)
            inputs, outputs = tuple(map(shard, node.inputs)), tuple(map(shard, node.outputs))
            local = node.but(inputs=inputs, outputs=outputs, bodies=bodies)
            if (
                turns
                and node not in joined
                and (own := _added(local, mesh) or _written(node, mesh))
            ):
                found[own] += turns
            yield local

    def ports(given: Sequence[Port]) -> tuple[Port, ...]:
        return tuple([Port(shard(port.value)) for port in given])

    return Graph(ports(graph.inputs), tuple(nodes()), ports(graph.outputs))
