"""Choosing the blocks that the backward pass computes again, to save memory.

This comes after copies are inserted, and a block never holds one, so no copy is repeated. Random
numbers come from keys and states are outputs, so nothing is drawn differently or updated twice.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from scipy.cluster.hierarchy import DisjointSet

from placement.compiler.plan import nbytes
from placement.compiler.remat.checkpoints import Span
from placement.compiler.remat.residuals import Block, cheaper_to_redo
from placement.devices import Context, Place, members
from placement.errors import BadValueError
from placement.ir import ops, primitives
from placement.ir.graph import Graph, Node, Origin, Phase, Value
from placement.schedules import Task
from placement.tags import FORCE_MIRRORING, MIRROR_STAGE, NOT_FORCED, NOT_MIRRORED

# How hard a device can try. At level 0 it does what `Options.recompute` says, and at 1 it redoes
# its cheap operators. Each further level also redoes more of its first layers, in blocks.
# Only the last runs whole scans again.
TOP_LEVEL = 33

# The name scope that `jax.checkpoint` gives to the work that it repeats.
_REPEATED = "rematted_computation"
_SWITCH = {"true": True, "1": True, "false": False, "0": False}


def with_user_checkpoints(graph: Graph) -> Graph:
    """The graph with what `jax.checkpoint` repeats in its own phase, where XLA cannot hoist it."""
    return graph.with_nodes(
        node.but(phase=Phase.RECOMPUTE) if is_repeated(node) else node for node in graph.nodes
    )


def scan_effort(policy: str | None, levels: Mapping[Context, int], place: Place) -> float | None:
    """The share of a layer's costly results that a scan at this place makes again, if any."""
    level = max(levels.get(device, 0) for device in members(place))
    if policy == "sqrt":
        return 1
    return max(0, level - 1) / (TOP_LEVEL - 1) if level or policy == "mirror" else None


def is_repeated(node: Node) -> bool:
    """Whether it is forward work that `jax.checkpoint` does again."""
    in_backward = node.phase is Phase.BACKWARD and node.op not in ops.MOVES
    return in_backward and _REPEATED in node.origin.name.split("/")


class Chooser:
    """The choices for one graph, whose crossings are marked.

    Args:
        policy: `Options.recompute`.
        in_flight: For each stage of a pipeline, the most micro-batches that it holds at once.
    """

    def __init__(self, graph: Graph, policy: str | None, in_flight: Mapping[int, int]) -> None:
        self._graph, self._policy, self._in_flight = graph, policy, in_flight
        origins = {node.origin for node in graph.nodes if node.origin.marks}
        self._forced = {origin for origin in origins if _is_forced(origin)}

    def blocks(self, levels: Mapping[Context, int]) -> list[Block]:
        """What to recompute, with each device at its level, or at 0."""
        if not (self._policy or self._forced or any(levels.values())):
            return []
        blocks = []
        for span in self._spans:
            level = max(levels.get(device, 0) for device in members(span.nodes[0].where))
            is_last_resort = level == TOP_LEVEL or (self._policy == "stage" and not level)
            chosen = span if is_last_resort else self._around_scans[span]
            if level and chosen.nodes:
                blocks += _at_level(chosen, level)
            elif self._policy and chosen.nodes:
                blocks += _POLICIES[self._policy](chosen)
            forced = [node for node in span.nodes if node.origin in self._forced]
            for nodes in _connected(forced):
                blocks.append([v for node in nodes for v in node.outputs if v in span.droppable])
        return blocks

    @functools.cached_property
    def _around_scans(self) -> dict[Span, Span]:
        """Each span without its scans. They redo their own turns, which would then run thrice."""
        spans = {}
        for span in self._spans:
            nodes = [node for node in span.nodes if node.op.name != "scan"]
            has_scans = len(nodes) < len(span.nodes)
            spans[span] = Span(self._graph, nodes, span.in_flight) if has_scans else span
        return spans

    @functools.cached_property
    def _spans(self) -> list[Span]:
        graph = self._graph
        if not graph.has_backward:
            return []
        in_flight = self._in_flight
        spans: dict[tuple[Place, Task | None], list[Node]] = defaultdict(list)
        for node in graph.nodes:
            # In a pipeline, what has no task serves every micro-batch, so it stays in any case.
            is_shared = in_flight and not node.task
            if node.phase is Phase.FORWARD and node.op not in ops.MOVES and not is_shared:
                spans[node.where, node.task].append(node)
        return [
            Span(graph, nodes, in_flight[task.stage] if task else 1)
            for (_, task), nodes in spans.items()
        ]


def _mirror(span: Span, start: int = 0) -> list[Block]:
    """The cheap operators from `start` on, wherever running them again leaves less to keep."""

    def redo(node: Node) -> float:
        is_costly = (
            NOT_MIRRORED in node.origin.marks or node.op.name in primitives.COSTLY or node.bodies
        )
        if is_costly or not all(value in span.droppable for value in node.outputs):
            return math.inf
        # A small result of a large input, such as a mean, is not worth a pass over that input.
        return 1 if node.op.name in primitives.FUSIBLE else 1 + nbytes(node.reads) / 64

    def keep(node: Node, value: Value) -> float:
        return value.type.nbytes if value in span.droppable else 0

    blocks = []
    for nodes in _connected(cheaper_to_redo(span.graph, span.nodes[start:], redo, keep)):
        # Skip connections can join a whole network's cheap operators, which must not all return.
        joined = Span(span.graph, nodes, span.in_flight, within=span)
        blocks += joined.blocks(joined.best_cuts())
    return blocks


def _sqrt(span: Span) -> list[Block]:
    return span.blocks(_checkpoints(span))


def _stage(span: Span) -> list[Block]:
    """One block for each visit to the device: from receiving a result until sending one."""
    graph, cuts, has_sent = span.graph, [], False
    for index, node in enumerate(span.nodes):
        sources = filter(None, map(graph.producers.get, node.inputs))
        if has_sent and any(n.op is ops.COPY and n.inputs[0] in graph.producers for n in sources):
            cuts.append(index)
            has_sent = False
        has_sent |= any(r.op is ops.COPY for v in node.outputs for r in graph.readers.get(v, ()))
    return span.blocks([*cuts, len(span.nodes)])


_POLICIES = {"mirror": _mirror, "sqrt": _sqrt, "stage": _stage}


def _at_level(span: Span, level: int) -> list[Block]:
    cuts = span.first_cuts(_checkpoints(span), (level - 1) / (TOP_LEVEL - 1))
    return [*span.blocks(cuts), *_mirror(span, cuts[-1])]


def _checkpoints(span: Span) -> list[int]:
    cuts = span.best_cuts(_marked_cuts(span))
    # With nothing else in flight, the last block is needed at once, so it may as well stay.
    return (cuts[:-1] or [0]) if span.in_flight == 1 else cuts


def _marked_cuts(span: Span) -> list[int]:
    """The cuts that follow the operators marked `mirror_stage`."""
    labels = [_mark(node.origin, MIRROR_STAGE) or "false" for node in span.nodes]
    return [
        cut
        for cut, (before, after) in enumerate(itertools.pairwise(span.nodes), 1)
        if _SWITCH.get(labels[cut - 1].lower(), True) and before.origin is not after.origin
    ]


def _is_forced(origin: Origin) -> bool:
    given = _mark(origin, FORCE_MIRRORING)
    if given is not None and given.lower() not in _SWITCH:
        raise BadValueError(
            f"The {origin} has {FORCE_MIRRORING}={given!r}; expected 'True' or 'False'."
        )
    return given is not None and _SWITCH[given.lower()] and NOT_FORCED not in origin.marks


def _mark(origin: Origin, key: str) -> str | None:
    """The value of an attribute, from the innermost scope that sets it."""
    pairs = (mark.partition("=") for mark in reversed(origin.marks))
    return next((value for name, _, value in pairs if name == key), None)


def _connected(nodes: Sequence[Node]) -> Iterator[list[Node]]:
    """The nodes in groups that no value passes between, each in order."""
    producers = {value: node for node in nodes for value in node.outputs}
    sets = DisjointSet(nodes)
    for node in nodes:
        for producer in filter(None, map(producers.get, node.inputs)):
            sets.merge(node, producer)
    groups = defaultdict(list)
    for node in nodes:
        groups[sets[node]].append(node)
    yield from groups.values()
