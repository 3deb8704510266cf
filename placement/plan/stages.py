"""A pipeline's stages, and putting a split graph in the order of a schedule.

A schedule only sets priorities: whatever a node needs is run before it, so that any graph is safe
under any schedule.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

from placement.core.context import Context
from placement.core.findings import Finding
from placement.core.options import Options
from placement.graph.ir import Graph, Node, Phase, Task
from placement.plan.schedules import SCHEDULES, global_order, is_round_robin

_LAYERS = ("dot_general", "conv_general_dilated", "scan")


class Stages(NamedTuple):
    """Each stage's device, and each split node's task in micro-batch 0."""

    devices: Sequence[Context]
    tasks: dict[Node, Task]


def find_stages(graph: Graph, split: Collection[Node], schedule: str) -> Stages:
    """A stage is the work on one device between two crossings of a micro-batch."""
    forward = [node for node in graph.nodes if node in split and node.phase is Phase.FORWARD]
    depths = _depths(graph, forward)
    keys = sorted(dict.fromkeys((depths[node], node.where) for node in forward), key=lambda k: k[0])
    numbers = {key: number for number, key in enumerate(keys)}
    tasks = {node: Task("F", numbers[depths[node], node.where], 0) for node in forward}
    devices = [device for _, device in keys] or [node.where for node in split][:1]

    known: dict[Hashable, set[int]] = defaultdict(set)
    for node, task in tasks.items():
        for clue in (node.origin, (node.origin.group, node.device)):
            known[clue].add(task.stage)
    backward = [node for node in graph.nodes if node in split and node.phase is Phase.BACKWARD]
    for node in backward:
        earlier = [each for each in _producers(graph, node) if each in tasks]
        limits = (
            tasks[n].stage - (n.device != node.device) for n in earlier if tasks[n].kind != "F"
        )
        limit = max(0, min(limits, default=len(devices) - 1))
        own = [stage for stage, device in enumerate(devices) if device == node.device]
        kept = [tasks[n].stage for n in earlier if tasks[n].kind == "F" and n.device == node.device]
        # Where its own forward ran, if that is known; otherwise as early in backward as it can be.
        likely = known[node.origin] or kept or known[node.origin.group, node.device] or own
        options = [s for s in likely if s <= limit] or [s for s in own if s <= limit] or [limit]
        tasks[node] = Task("B", max(options), 0)

    if schedule == "zero_bubble":
        for node in reversed(backward):
            readers = map(tasks.get, _readers(graph, node))
            stage = tasks[node].stage
            if all(task is None or task == Task("W", stage, 0) for task in readers):
                tasks[node] = Task("W", stage, 0)
    return Stages(devices, tasks)


def in_schedule_order(
    graph: Graph, stages: Stages, options: Options
) -> tuple[Graph, list[Finding]]:
    """The split graph with its nodes in the schedule's order, and any remarks on that."""
    if not stages.devices:
        return graph, []
    by_task: dict[Task | None, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        by_task[node.task].append(node)
    order = global_order(SCHEDULES[options.schedule](stages.devices, options.microbatches))

    position = {node: index for index, node in enumerate(graph.nodes)}
    placed: dict[Node, None] = {}

    def place(nodes: Sequence[Node]) -> list[Node]:
        """Append the nodes, after whatever they need. Returns what had to be brought forward."""
        missing, pending = {node for node in nodes if node not in placed}, list(nodes)
        wanted = set(missing)
        while pending:
            for producer in _producers(graph, pending.pop()):
                if producer not in placed and producer not in missing:
                    missing.add(producer)
                    pending.append(producer)
        placed.update(dict.fromkeys(sorted(missing, key=position.__getitem__)))
        return [node for node in missing if node not in wanted]

    whole = [node for node in by_task[None] if node.phase is Phase.FORWARD]
    for node in whole:
        if all(producer in placed for producer in _producers(graph, node)):
            placed[node] = None
    early = []
    for task in order:
        early += place(by_task[task])
    place(graph.nodes)

    findings = []
    if options.schedule == "interleaved" and not is_round_robin(stages.devices):
        message = (
            f"The stages are on {list(stages.devices)}, which is not the devices in turn, so the "
            "'interleaved' schedule runs as '1f1b'."
        )
        findings.append(Finding("not_interleaved", message))
    if any(node.task and node.task.kind == "F" and node.op.name in _LAYERS for node in early):
        message = (
            "The gradient depends on a total over the whole batch, so every micro-batch runs "
            "forward before any runs backward. A loss that is a sum or a mean avoids that."
        )
        findings.append(Finding("pipeline_barrier", message))
    return graph.with_nodes(placed), findings


def _producers(graph: Graph, node: Node) -> list[Node]:
    return [graph.producers[value] for value in node.inputs if value in graph.producers]


def _readers(graph: Graph, node: Node) -> list[Node]:
    return [reader for value in node.outputs for reader in graph.readers.get(value, ())]


def _depths(graph: Graph, forward: Sequence[Node]) -> dict[Node, int]:
    """How many times a micro-batch has changed device on its way to each node."""
    depths: dict[Node, int] = {}
    deepest: dict[Context, int] = defaultdict(int)
    for node in forward:
        earlier = [each for each in _producers(graph, node) if each in depths]
        depths[node] = max((depths[n] + (n.device != node.device) for n in earlier), default=0)
        deepest[node.where] = max(deepest[node.where], depths[node])
    # Work that could start at once, as on the labels, joins the stage that reads it.
    senders = {
        n.device
        for n in forward
        for r in _readers(graph, n)
        if r.device != n.device and not depths[n]
    }
    for node in reversed(forward):
        readers = [reader for reader in _readers(graph, node) if reader in depths]
        if all(reader.device == node.device for reader in readers):
            alone = depths[node] if depths[node] or node.device in senders else deepest[node.where]
            depths[node] = min((depths[reader] for reader in readers), default=alone)
    return depths
