"""Putting work in the order of a schedule.

A schedule only sets priorities: whatever a task needs is run before it, so that any graph is safe
under any schedule.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Protocol, TypeVar

from placement.ir.graph import Offload, Phase, Value
from placement.schedules import Task


class Work(Protocol):
    """A node, or an instruction."""

    @property
    def inputs(self) -> tuple[Value, ...]: ...
    @property
    def outputs(self) -> tuple[Value, ...]: ...
    @property
    def phase(self) -> Phase: ...
    @property
    def task(self) -> Task | None: ...


W = TypeVar("W", bound=Work)


def in_task_order(items: Sequence[W], order: Sequence[Task], prologue: Iterable[Phase]) -> list[W]:
    """The items, given in an order that they can run in, with each task's together where possible.

    What has no task runs when it is first needed, or else last. In the phases of the `prologue`,
    it runs first if it can.
    """
    queue = _Queue(items, order)
    by_task: dict[Task | None, list[int]] = defaultdict(list)
    for index, item in enumerate(items):
        by_task[item.task].append(index)
    for phase in prologue:
        for index in by_task[None]:
            if items[index].phase is phase and queue.placed.keys() >= queue.needs[index]:
                queue.placed[index] = None
    for task in order:
        queue.append(by_task[task])
    queue.append([index for index in range(len(items)) if index not in queue.placed])
    return [items[index] for index in queue.placed]


def beside_their_tasks(items: list[W]) -> list[W]:
    """The items, with what all micro-batches share of an offloaded weight next to their work on it.

    A cast is made just before it is first read, and a gradient is finished as soon as it is summed.
    Left at the ends of the step, each would take a trip to the host's memory and back.
    """
    loose = [
        index
        for index, item in enumerate(items)
        if not item.task and item.outputs
        if all(value.offload is Offload.WEIGHT for value in item.outputs)
    ]
    if not loose:
        return items
    makers = {value: index for index, item in enumerate(items) for value in item.outputs}
    readers: dict[Value, list[int]] = defaultdict(list)
    for index, item in enumerate(items):
        for value in item.inputs:
            readers[value].append(index)
    # Those that move to one place keep their order.
    places = list(range(len(items)))
    for index in (each for each in reversed(loose) if items[each].phase is Phase.FORWARD):
        later = (places[at] for value in items[index].outputs for at in readers[value])
        places[index] = min(later, default=index)
    for index in (each for each in loose if items[each].phase is Phase.BACKWARD):
        earlier = (places[makers[value]] for value in items[index].inputs if value in makers)
        places[index] = max(earlier, default=index)
    return [items[index] for index in sorted(range(len(items)), key=places.__getitem__)]


class _Queue:
    def __init__(self, items: Sequence[Work], order: Sequence[Task]) -> None:
        makers: dict[Value, int] = {}
        self.needs: list[set[int]] = []
        for index, item in enumerate(items):
            self.needs.append({makers[value] for value in item.inputs if value in makers})
            makers.update(dict.fromkeys(item.outputs, index))
        ranks = {task: rank for rank, task in enumerate((None, *order))}
        self.ranks = [ranks[item.task] for item in items]
        self.placed: dict[int, None] = {}

    def append(self, indices: Sequence[int]) -> None:
        """Place these, after whatever they need."""
        early = self._missing(indices).difference(indices)
        # That goes task by task, in a new round wherever a task needs a later one.
        keys: dict[int, tuple[int, int]] = {}
        for index in sorted(early | self._missing(early)):
            rank = self.ranks[index]
            before = (keys[each] for each in self.needs[index] if each in keys)
            keys[index] = max((turn + (at > rank) for turn, at in before), default=0), rank
        self.placed.update(dict.fromkeys((*sorted(keys, key=keys.__getitem__), *indices)))

    def _missing(self, indices: Iterable[int]) -> set[int]:
        """What these need, however indirectly, that has not been placed."""
        found, pending = set(), list(indices)
        while pending:
            for each in self.needs[pending.pop()]:
                if each not in self.placed and each not in found:
                    found.add(each)
                    pending.append(each)
        return found
