"""Noting when each instruction is dispatched and when it completes, while steps run as usual.

The host never waits for an instruction. A thread for each device and link waits for one output of
each in turn, its witness, and reads the clock.
"""

import concurrent.futures
import contextlib
import dataclasses
import time
from collections import defaultdict
from collections.abc import Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from placement.compiler.plan import Copy, Instruction, Plan, Run
from placement.errors import BadValueError
from placement.ir.graph import Value
from placement.runtime.distributed import processes
from placement.runtime.executables import Variant
from placement.runtime.mirrors import made_from, mirrors_of
from placement.runtime.runner import Action, Frame, Runner, gather


class Sighting(NamedTuple):
    """One dispatch of an instruction, by `time.perf_counter`. Only a run or a copy completes."""

    instruction: Instruction
    began: float
    dispatched: float
    completed: Future[float] | None


class Recorder:
    """Gives a runner actions that also take notes."""

    def __init__(self) -> None:
        self.sightings: list[Sighting] = []
        self._actions: dict[Runner, list[Action]] = {}
        self._watchers: dict[Hashable, ThreadPoolExecutor] = defaultdict(
            lambda: ThreadPoolExecutor(1, "placement-recorder")
        )
        self._pending: list[Future[float]] = []

    def actions_of(self, runner: Runner) -> Sequence[Action]:
        """What `runner` is to do in place of its own actions, on the same frames."""
        if runner not in self._actions:
            if processes.several():
                raise BadValueError(
                    "A Recording measures one process, and this program is one of several. "
                    "Use report.to_trace() for the predicted timeline of them all."
                )
            witnesses = _witnesses(runner.plan)
            twin = Runner(_sparing(runner.plan, set(witnesses)))
            self._actions[runner] = [
                self._noted(twin, index, witness) for index, witness in enumerate(witnesses)
            ]
        return self._actions[runner]

    def close(self) -> None:
        """Wait for all that was dispatched, and end the threads."""
        for watcher in self._watchers.values():
            watcher.shutdown()
        self._watchers.clear()
        self._actions.clear()

    def _noted(self, runner: Runner, index: int, witness: Value | None) -> Action:
        instruction, action = runner.plan.instructions[index], runner.actions[index]
        lane = instruction.device, instruction.route if isinstance(instruction, Copy) else None
        remembered = isinstance(instruction, Copy) and instruction.remembered
        read = gather([runner.place(value) for value in instruction.inputs])
        is_setup = index < len(runner.plan.setup)

        def is_done(frame: Frame) -> bool:
            if is_setup and isinstance(instruction, Run):
                return bool(made_from(runner.executables[Variant.of(instruction)], *read(frame)))
            return remembered and lane[0] in mirrors_of(read(frame)[0])

        def act(frame: Frame) -> None:
            if index == 0:
                # A step may donate the last one's results, so they have to be seen first.
                concurrent.futures.wait(self._pending)
                self._pending.clear()
            if is_done(frame):
                action(frame)  # Nothing is sent or launched.
                return
            began = time.perf_counter()
            action(frame)
            dispatched = time.perf_counter()
            completed = None
            if witness:
                completed = self._watch(frame[runner.place(witness)], lane, dispatched)
            self.sightings.append(Sighting(instruction, began, dispatched, completed))

        return act

    def _watch(self, array: Any, lane: Hashable, now: float) -> Future[float]:
        if array.is_ready():
            completed = Future[float]()
            completed.set_result(now)
            return completed
        self._pending.append(self._watchers[lane].submit(_when_ready, array))
        return self._pending[-1]


def _when_ready(array: Any) -> float:
    # A computation that failed has ended too, and whoever reads its result gets the error.
    with contextlib.suppress(RuntimeError):
        array.block_until_ready()
    return time.perf_counter()


def _witnesses(plan: Plan) -> list[Value | None]:
    """An output of each instruction: where possible one that is not donated, and a small one."""
    donated = {run.inputs[i] for run in plan.step if isinstance(run, Run) for i in run.donated}

    def witness(instruction: Instruction) -> Value | None:
        if isinstance(instruction, Copy):  # Its values arrive one by one, the largest last.
            return max(instruction.outputs, key=lambda value: value.type.nbytes)
        return min(instruction.outputs, key=lambda v: (v in donated, v.type.nbytes), default=None)

    return list(map(witness, plan.instructions))


def _sparing(plan: Plan, witnesses: set[Value | None]) -> Plan:
    """The plan with no witness donated, since a donated array cannot be waited for."""

    def spared(each: Instruction) -> Instruction:
        if not isinstance(each, Run):
            return each
        kept = tuple(i for i in each.donated if each.inputs[i] not in witnesses)
        return each._replace(donated=kept)

    return dataclasses.replace(plan, step=tuple(map(spared, plan.step)))
