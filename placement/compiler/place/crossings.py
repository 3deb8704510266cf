"""Pass: move the boundary between two devices to where the fewest bytes cross it.

Following the data can stop in the middle of a layer. If only a normalisation's scale says where it
runs, its statistics are computed on the device before, and two activations cross in place of one.
The nodes worth moving from one device to another are the far side of a minimum cut.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence

from placement.compiler.minimum_cut import SINK, SOURCE, far_side
from placement.devices import Place
from placement.ir.graph import Graph, Node, Value


def narrow_crossings(graph: Graph, free: Collection[Node], constants: Collection[Value]) -> Graph:
    """The placed graph with `free` nodes moved wherever that saves bytes. `constants` cost none."""
    layout = _Layout(graph, free, constants)
    shared: dict[tuple[Place, Place], list[Value]] = defaultdict(list)
    for value in dict.fromkeys(v for n in graph.nodes if n in free for v in layout.touched(n)):
        devices = layout.users(value)
        for route in ((here, there) for here in devices for there in devices if here != there):
            shared[route].append(value)
    for (here, there), values in shared.items():
        for node in layout.better_there(values, here, there):
            layout.move(node, there)
    return graph.with_nodes(
        node.but(place=layout.moved[node]) if node in layout.moved else node for node in graph.nodes
    )


class _Layout:
    def __init__(self, graph: Graph, free: Collection[Node], constants: Collection[Value]) -> None:
        self.graph, self.free, self.constants = graph, free, constants
        self.moved: dict[Node, Place] = {}
        self._users: dict[Value, dict[Place, list[Node | None]]] = {}
        self.ports: dict[Value, list[Place]] = defaultdict(list)
        for port in (*graph.inputs, *graph.outputs):
            self.ports[port.value].append(port.where)

    def touched(self, node: Node) -> list[Value]:
        return [value for value in (*node.reads, *node.outputs) if value not in self.constants]

    def users(self, value: Value) -> Mapping[Place, Sequence[Node | None]]:
        """What makes or reads `value`, by device. A port is `None`."""
        if value not in self._users:
            users = self._users[value] = {}
            for node in (self.graph.producers.get(value), *self.graph.readers.get(value, ())):
                if node:
                    users.setdefault(self.moved.get(node) or node.where, []).append(node)
            for device in self.ports.get(value, ()):
                users.setdefault(device, []).append(None)
        return self._users[value]

    def move(self, node: Node, place: Place) -> None:
        self.moved[node] = place
        for value in (*node.inputs, *node.outputs):
            self._users.pop(value, None)

    def better_there(self, values: Iterable[Value], here: Place, there: Place) -> list[Node]:
        """The fewest nodes to move, among those that free nodes connect to these values.

        Each value is an edge that costs its bytes. All its users lead into that edge and out of
        it, so it is cut once if they are not all on one side.
        """
        vertices: dict[Hashable, int] = {}
        edges: dict[tuple[int, int], float] = {}
        candidates: dict[Node, int] = {}

        def vertex(key: Hashable) -> int:
            return vertices.setdefault(key, len(vertices) + 2)

        pending = list(values)
        while pending:
            value = pending.pop()
            if (value, "in") in vertices:
                continue
            start, end = vertex((value, "in")), vertex((value, "out"))
            edges[start, end] = value.type.nbytes
            users = self.users(value)
            if there in users:
                edges[end, SINK] = math.inf
            for node in users.get(here, ()):
                if node and node in self.free:
                    pending += [] if node in candidates else self.touched(node)
                    number = candidates[node] = vertex(node)
                    edges[number, start] = edges[end, number] = math.inf
                else:
                    edges[SOURCE, start] = math.inf
        far = far_side(edges, len(vertices) + 2) if candidates else set()
        return [node for node, number in candidates.items() if number in far]
