"""Loops and branches: kept whole on one place, unrolled over several, or left to be opened."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from placement.compiler.place.turns import as_loop
from placement.compiler.simplify.dce import prune
from placement.devices import Place
from placement.errors import GraphError, listed
from placement.ir import ops
from placement.ir.graph import Graph, Node, Phase, Value
from placement.ir.jax_internals import DIFFERENTIATED
from placement.ir.primitives import COMPACT, every_node

# A scan across places is unrolled up to this length, so that its turns can overlap.
_MOST_UNROLLED = 32


def place_loops(graph: Graph, streamed: Collection[Value] = (), room: float = 0) -> Graph:
    """The graph in which only a `loop`, or a `cond` with no place, has a body that spans places.

    A loop is opened in the same way to fetch its weights at every turn: if they are `streamed`,
    and are layers of a stack or take more bytes than there is `room` for.
    """
    homes = {port.value: port.place for port in graph.inputs if port.place}
    return _Unrolling(graph, homes, False, streamed, room).result()


class _Unrolling:
    def __init__(
        self,
        graph: Graph,
        homes: dict[Value, Place],
        in_branch: bool,
        streamed: Collection[Value],
        room: float,
    ) -> None:
        # The homes are those of the inputs that were placed by name, and of their casts.
        self.graph, self.homes, self.in_branch = graph, homes, in_branch
        self.streamed, self.room = streamed, room
        self.nodes: list[Node] = []
        self.replaced: dict[Value, Value] = {}
        # The steps of each stacked result, so that a later loop reads them where they were made.
        self.steps: dict[Value, Sequence[Value]] = {}

    def result(self) -> Graph:
        for node in self.graph.nodes:
            self._add(node.rewired(self.replaced), self.replaced)
        outputs = [
            p._replace(value=self.replaced.get(p.value, p.value)) for p in self.graph.outputs
        ]
        return Graph(self.graph.inputs, tuple(self.nodes), tuple(outputs))

    def _add(self, node: Node, replaced: dict[Value, Value]) -> None:
        if not node.bodies or node.op.name == "loop":
            self._keep(node)
            return
        name, devices = node.op.name, set(_devices(n for body in node.bodies for n in body.nodes))
        is_open = name in ("scan", "while") and node.place is None
        if is_open:
            devices.update(self.homes[value] for value in node.inputs if value in self.homes)
        # The backward pass of an unrolled scan spans the same devices, whatever it reads.
        follows = is_open and node.phase is Phase.BACKWARD and self.steps.keys() & node.inputs
        if fetches := self._fetches(node):
            node = _handing_down(node)
        if ops.is_cond(node) and (len(devices) > 1 or node.place is None):
            bodies = tuple(self._within(body, node.inputs[1:], True) for body in node.bodies)
            self.nodes.append(node.but(place=None, bodies=bodies))
        elif not (follows or fetches) and len(devices) <= 1:
            device = devices.pop() if devices else node.place
            self.nodes.append(_without_devices(node).but(place=device))
        elif name == "while" or (name == "scan" and self._is_long(node)):
            (*before, loop), results = as_loop(node)
            renamed: dict[Value, Value] = {}
            for each in before:
                self._add(each.rewired(renamed), renamed)
            loop = loop.rewired(renamed)
            loop = loop.but(op=ops.with_params(loop.op, fetches=True)) if fetches else loop
            self.nodes.append(loop.but(bodies=(self._within(loop.bodies[0], loop.inputs, False),)))
            replaced.update(zip(node.outputs, results, strict=True))
        elif name != "scan":
            raise GraphError(
                f"The {node.origin} has parts on {listed(sorted(devices, key=str))}, but it runs "
                "as one computation. Put all of it in one group."
            )
        elif node.op.params["length"] == 0:
            self.nodes.append(node)
        else:
            replaced.update(zip(node.outputs, self._unroll(node), strict=True))

    def _fetches(self, node: Node) -> bool:
        if node.op.name not in ("scan", "while") or self.in_branch:
            return False
        is_scan = node.op.name == "scan"
        consts = node.inputs[: node.op.params["num_consts"] if is_scan else -len(node.outputs)]
        weights = [value for value in consts if value in self.streamed]
        has_layers = any(n.op.params.get("length") == 1 for n in every_node(node.bodies[0]))
        return bool(weights) and (has_layers or sum(v.type.nbytes for v in weights) > self.room)

    def _keep(self, node: Node) -> None:
        self.nodes.append(node)
        if node.op.name in COMPACT and node.place is None and node.reads:
            home, *others = {self.homes.get(value) for value in node.reads}
            self.homes.update(dict.fromkeys(node.outputs, home) if home and not others else {})

    def _within(self, body: Graph, operands: Sequence[Value], in_branch: bool) -> Graph:
        pairs = list(zip(body.inputs, operands, strict=True))
        streamed = {port.value for port, value in pairs if value in self.streamed}
        homes = {port.value: self.homes[value] for port, value in pairs if value in self.homes}
        return prune(
            _Unrolling(body, homes, in_branch or self.in_branch, streamed, self.room).result()
        )

    def _is_long(self, scan: Node) -> bool:
        """Whether to leave it a loop. A gradient's turns stay in line, to be pipelined."""
        return (
            scan.op.params["length"] > _MOST_UNROLLED
            and not self.in_branch
            and not any(
                node.phase is Phase.BACKWARD or DIFFERENTIATED in node.origin.marks
                for node in (scan, *every_node(scan.bodies[0]))
            )
        )

    def _unroll(self, scan: Node) -> list[Value]:
        (body,) = scan.bodies
        consts, carry, sliced = ops.scan_parts(scan, scan.inputs)
        order = range(scan.op.params["length"])
        results: dict[int, list[Value]] = {}
        for step in reversed(order) if scan.op.params["reverse"] else order:
            slices = [self._slice(scan, value, step) for value in sliced]
            inputs = (port.value for port in body.inputs)
            values = dict(zip(inputs, (*consts, *carry, *slices), strict=True))
            for node in body.nodes:
                unrolled: dict[Value, Value] = {}
                self._add(node.cloned(values), unrolled)
                values.update((v, unrolled.get(values[v], values[v])) for v in node.outputs)
            outputs = _read(values, body)
            carry, results[step] = outputs[: len(carry)], outputs[len(carry) :]
        stacks = [value.twin() for value in scan.outputs[len(carry) :]]
        for position, stack in enumerate(stacks):
            self.steps[stack] = parts = tuple(results[step][position] for step in order)
            self.nodes.append(Node(ops.STACK, parts, (stack,), scan.origin, scan.phase))
        return [*carry, *stacks]

    def _slice(self, scan: Node, stack: Value, step: int) -> Value:
        """One step of `stack`. A node with one output for each step makes them all."""
        if stack not in self.steps:
            kind = stack.type._replace(shape=stack.type.shape[1:])
            parts = tuple(Value(kind, f"{stack.name}[{i}]") for i in range(stack.type.shape[0]))
            self.steps[stack] = parts
            self.nodes.append(Node(ops.UNSTACK, (stack,), parts, scan.origin, scan.phase))
        return self.steps[stack][step]


def _read(values: Mapping[Value, Value], body: Graph) -> list[Value]:
    return [values.get(port.value, port.value) for port in body.outputs]


def _without_devices(node: Node) -> Node:
    """A body runs wherever its node does."""
    bodies = tuple(body.with_nodes(map(_without_devices, body.nodes)) for body in node.bodies)
    return node.but(place=None, bodies=bodies)


def _handing_down(node: Node) -> Node:
    """A loop that is to be opened, with its own place given to the nodes in it that have none."""
    bodies = tuple(
        body.with_nodes(each.but(place=each.place or node.place) for each in body.nodes)
        for body in node.bodies
    )
    return node.but(bodies=bodies)


def _devices(nodes: Iterable[Node]) -> Iterator[Place]:
    for node in nodes:
        if node.place:
            yield node.place
        yield from _devices(inner for body in node.bodies for inner in body.nodes)
