"""The groups of a plan, and what passes between them."""

import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from placement.compiler.plan import Copy, Exchange, Plan, Run
from placement.cost.transfers import tally, volumes_between
from placement.devices import Context, home
from placement.ir import primitives
from placement.ir.graph import Origin, Phase, TensorType, Value
from placement.ir.sharding import pieces

_MOST_GROUPS = 24
_JOINED_GROUPS = 7


@dataclasses.dataclass(eq=False)
class Group:
    """The work of some tags on one device. With no names, all that is on a device with no tag."""

    names: Sequence[str]
    device: Context
    operators: set[Origin] = dataclasses.field(default_factory=set)
    flops: int = 0


class GroupGraph(NamedTuple):
    """Groups, in the order that the step comes to them.

    Attributes:
        moved: The bytes that a step copies from one group to another. They add up to its total.
        feeds: The pairs whose first is read by their second in the forward pass, on any devices.
    """

    groups: Sequence[Group]
    moved: Counter[tuple[Group, Group]]
    feeds: Sequence[tuple[Group, Group]]


def group_graph(plan: Plan) -> GroupGraph:
    """The plan's groups. If there are too many to draw, neighbours on a device are joined.

    Untagged work goes with the work that it reads, or else with its device's first group.
    """
    tagged, first = _groups(plan)
    flops = functools.cache(primitives.flops)
    owners: dict[Value, Group] = {}
    reached: dict[Group, None] = {}
    feeds: dict[tuple[Group, Group], None] = {}
    for run in plan.step:
        if not isinstance(run, Run):
            continue
        # A shared segment has values of its own, which stand for the run's.
        body = run.segment.graph
        given = dict(zip((port.value for port in body.inputs), run.inputs, strict=True))
        made: dict[Value, Group] = {}
        for node, origin in zip(body.nodes, run.origins, strict=True):
            known = (made.get(v) or owners.get(given[v]) for v in node.reads)
            sources = list(filter(None, known))
            group = (
                tagged.get((origin.group, home(run.device)))
                or [*sources, first[home(run.device)]][0]
            )
            group.flops += flops(node)
            reached[group] = None
            if node.phase is Phase.FORWARD:
                group.operators.add(origin)
                feeds.update({(source, group): None for source in sources if source is not group})
            for value in node.reads:
                if value in given:  # An input or a copy belongs to its first reader.
                    owners.setdefault(given[value], group)
            made.update(dict.fromkeys(node.outputs, group))
        for port, value in zip(body.outputs, run.outputs, strict=True):
            owners[value] = made[port.value]

    moved = Counter[tuple[Group, Group]]()
    for copy in plan.step:
        if isinstance(copy, Copy) and not copy.is_local:
            for sent, received in zip(copy.inputs, copy.outputs, strict=True):
                pair = (
                    owners.get(sent, first[home(copy.source)]),
                    owners.get(received, first[home(copy.device)]),
                )
                for piece in pieces(copy.source, sent, copy.device, received):
                    shard = TensorType(piece.shape, sent.type.dtype)
                    moved[pair] += shard.nbytes * (piece.source != piece.target)
                if copy.phase is Phase.FORWARD:
                    feeds[pair] = None
    exchanged = tally(each for each in plan.step if isinstance(each, Exchange))
    moved.update(volumes_between(exchanged, first.__getitem__))
    only_holding = [group for group in first.values() if group not in reached]
    return GroupGraph([*only_holding, *reached], moved, list(feeds))


def _groups(plan: Plan) -> tuple[dict[tuple[str | None, Context], Group], dict[Context, Group]]:
    """The group of each tag on each device where it runs forward, and each device's first."""
    names: dict[Context, dict[str, None]] = {device: {} for device in sorted(map(home, plan.sites))}
    for run in plan.step:
        if isinstance(run, Run) and run.phase is Phase.FORWARD:
            tags = (origin.group for origin in run.origins if origin.group is not None)
            names[home(run.device)].update(dict.fromkeys(tags))
    most = sum(map(len, names.values()))
    if most > _MOST_GROUPS:
        most = _JOINED_GROUPS // len(names)

    tagged: dict[tuple[str | None, Context], Group] = {}
    first = {}
    for device, own in names.items():
        groups = [Group(some, device) for some in _runs_of(list(own), max(1, most))]
        tagged.update({(name, device): group for group in groups for name in group.names})
        first[device] = groups[0] if groups else Group((), device)
    return tagged, first


def _runs_of(names: Sequence[str], most: int) -> Iterator[Sequence[str]]:
    length = max(1, math.ceil(len(names) / most))
    return (names[start : start + length] for start in range(0, len(names), length))
