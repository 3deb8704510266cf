"""A pipeline's stages, and the task that each node belongs to.

A section is the forward work of one group during one visit of a micro-batch to its place. The
schedule says which sections make a stage.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

from placement.devices import Place, home
from placement.errors import Finding, listed
from placement.ir import ops
from placement.ir.graph import Graph, Node, Phase
from placement.ir.primitives import PRODUCTS
from placement.schedules import SCHEDULES, Schedule, Task, has_weight_tasks, validate

LAYERS = PRODUCTS | {"scan"}


class Stages(NamedTuple):
    """A schedule, each split node's task in its first micro-batch, and remarks on them."""

    schedule: Schedule
    tasks: dict[Node, Task]
    findings: list[Finding]


def find_stages(graph: Graph, split: Collection[Node], name: str, microbatches: int) -> Stages:
    """The stages of the nodes that are `split`, under the schedule of that name."""
    forward = [node for node in graph.nodes if node in split and node.phase is Phase.FORWARD]
    sections = _sections(graph, forward) or [[]]
    owners = [(nodes or list(split))[0].where for nodes in sections]

    def laid_out(name: str) -> tuple[list[list[int]], list[Place]]:
        stages = SCHEDULES[name].stages(owners)
        # An empty stage is beside the one before it.
        return stages, [owners[(each or stages[n - 1])[0]] for n, each in enumerate(stages)]

    findings = []
    stages, places = laid_out(name)
    if (layout := SCHEDULES[name].layout) and not layout.holds(places):
        stages, places = laid_out(layout.otherwise)
        message = (
            f"The stages are on {listed(map(home, places))}, which is not {layout.description}, "
            f"so the {name!r} schedule runs as {layout.otherwise!r}."
        )
        findings.append(Finding(f"not_{name}", message))
        name = layout.otherwise
    schedule = SCHEDULES[name](places, microbatches)
    validate(schedule, places, microbatches)

    tasks: dict[Node, Task] = {}
    for number, stage in enumerate(stages):
        task = Task("F", number, 0)
        tasks.update((node, task) for section in stage for node in sections[section])
    backward = [node for node in graph.nodes if node in split and node.phase is not Phase.FORWARD]
    _add_backward(graph, backward, places, tasks)
    if has_weight_tasks(schedule):
        _put_off_weight_gradients(graph, tasks)
    return Stages(schedule, tasks, findings)


def _sections(graph: Graph, forward: Sequence[Node]) -> list[list[Node]]:
    """The forward nodes by visit and group, in an order in which none reads a later one's."""
    depths = _depths(graph, forward)
    groups: dict[tuple[int, Place], dict[str, int]] = {}
    numbers: dict[Node, int] = {}
    sections: dict[tuple[int, Place], dict[int, list[Node]]] = {}
    for node in forward:
        visit, group = (depths[node], node.where), node.origin.group
        met = groups.setdefault(visit, {})
        number = 0 if group is None else met.setdefault(group, len(met))
        for each in _producers(graph, node) if len(met) > 1 else ():
            if (depths.get(each), each.place) == visit:
                number = max(number, numbers[each])
        numbers[node] = number
        sections.setdefault(visit, defaultdict(list))[number].append(node)
    by_depth = sorted(sections, key=lambda visit: visit[0])
    return [nodes for visit in by_depth for _, nodes in sorted(sections[visit].items())]


def _add_backward(
    graph: Graph, backward: Sequence[Node], places: Sequence[Place], tasks: dict[Node, Task]
) -> None:
    """Each goes where its own forward ran, if that is known; otherwise as early as it can."""
    own: dict[Place, set[int]] = defaultdict(set)
    for stage, place in enumerate(places):
        own[place].add(stage)
    known: dict[Hashable, set[int]] = defaultdict(set)
    for node, task in tasks.items():
        known[node.origin].add(task.stage)
        if node.origin.group is not None:
            known[node.origin.group, node.place].add(task.stage)
    by_stage = [Task("B", stage, 0) for stage in range(len(places))]
    for node in backward:
        limit, kept = len(places) - 1, set()
        for each in _producers(graph, node):
            earlier = tasks.get(each)
            if earlier and earlier.kind != "F":
                limit = min(limit, earlier.stage - (each.place != node.place))
            elif earlier and each.place == node.place:
                kept.add(earlier.stage)
        limit = max(0, limit)
        # JAX gives a sum the scope of one of its terms, which means nothing.
        tagged = set() if node.op.name == ops.SUM.name else known[node.origin.group, node.place]
        clues = (known.get(node.origin, ()), kept & tagged, tagged, kept, own[node.where])
        possible = ([stage for stage in clue if stage <= limit] for clue in clues)
        tasks[node] = by_stage[max(next(filter(None, possible), [limit]))]


def _put_off_weight_gradients(graph: Graph, tasks: dict[Node, Task]) -> None:
    """Move to W tasks the backward nodes that no other task waits for."""
    awaited = set()  # The nodes on the whole batch that some task reads.
    for node in reversed(graph.nodes):
        readers = _readers(graph, node)
        if node not in tasks:
            if any(reader in tasks or reader in awaited for reader in readers):
                awaited.add(node)
        elif tasks[node].kind == "B" and awaited.isdisjoint(readers):
            later = tasks[node]._replace(kind="W")
            if all(tasks.get(reader, later) == later for reader in readers):
                tasks[node] = later


def _producers(graph: Graph, node: Node) -> list[Node]:
    return [graph.producers[value] for value in node.inputs if value in graph.producers]


def _readers(graph: Graph, node: Node) -> list[Node]:
    return [reader for value in node.outputs for reader in graph.readers.get(value, ())]


def _depths(graph: Graph, forward: Sequence[Node]) -> dict[Node, int]:
    """How many times a micro-batch has changed device on its way to each node."""
    depths: dict[Node, int] = {}
    deepest: dict[Place, int] = defaultdict(int)
    for node in forward:
        earlier = [each for each in _producers(graph, node) if each in depths]
        depths[node] = max((depths[n] + (n.place != node.place) for n in earlier), default=0)
        deepest[node.where] = max(deepest[node.where], depths[node])
    # Work that could start at once, as on the labels, joins the stage that reads it.
    senders = {
        n.place for n in forward for r in _readers(graph, n) if r.place != n.place and not depths[n]
    }
    for node in reversed(forward):
        readers = [reader for reader in _readers(graph, node) if reader in depths]
        if all(reader.place == node.place for reader in readers):
            alone = depths[node] if depths[node] or node.place in senders else deepest[node.where]
            depths[node] = min((depths[reader] for reader in readers), default=alone)
    return depths
