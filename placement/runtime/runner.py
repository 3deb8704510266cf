"""Running a plan.

A step works on a frame: a list with a place for each value. Each instruction becomes a small
function of the frame, so a steady step is one loop of launches that neither traces nor waits.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import Any, TypeAlias

import jax

from placement.core.context import Context
from placement.graph.ir import Value
from placement.plan.plan import Copy, Free, Instruction, Plan, Run
from placement.runtime.compiler import Variant, compile_runs, is_wide
from placement.runtime.mirrors import mirrors_of
from placement.runtime.transport import copier

Frame: TypeAlias = list[Any]
Action: TypeAlias = Callable[[Frame], None]
Send: TypeAlias = Callable[[Sequence[Any]], Sequence[Any]]


class Runner:
    """A plan, compiled."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        # After the inputs come each instruction's outputs, and then a pipelined run's signal.
        self._places = {port.value: place for place, port in enumerate(plan.inputs)}
        self._size = len(plan.inputs)
        spans = []
        for instruction in plan.instructions:
            self._places.update(zip(instruction.outputs, itertools.count(self._size)))
            signals = isinstance(instruction, Run) and Variant.of(instruction).signals
            spans.append(slice(self._size, self._size + len(instruction.outputs) + signals))
            self._size = spans[-1].stop
        self.executables = compile_runs(each for each in plan.step if isinstance(each, Run))
        self._actions = list(map(self._action, plan.instructions, spans))
        for index, earlier in plan.waits.items():
            self._actions[index] = _after(spans[earlier].stop - 1, self._actions[index])
        self._mirrors = [
            (self.place(plan.outputs[port.mirror_of].value), port.where, self.place(port.value))
            for port in plan.outputs
            if port.mirror_of is not None
        ]
        self._wide = any(is_wide(segment.graph) for segment in plan.segments)

    def frame(self, inputs: Sequence[Any]) -> Frame:
        """A new frame, holding the plan's inputs or the first so many of them."""
        return [*inputs, *[None] * (self._size - len(inputs))]

    def place(self, value: Value) -> int:
        """Where a frame holds `value`."""
        return self._places[value]

    def run(self, frame: Frame, start: int = 0, stop: int | None = None) -> None:
        """Dispatch the plan's instructions from `start` to `stop`, without waiting for them."""
        wide = jax.enable_x64(True) if self._wide else contextlib.nullcontext()
        with wide, jax.disable_jit(False):
            for action in self._actions[start:stop]:
                action(frame)
        for home, device, mirror in self._mirrors:
            if (
                frame[home] is not None
                and frame[mirror] is not None
                and frame[mirror] is not frame[home]
            ):
                mirrors_of(frame[home])[device] = frame[mirror]

    def _action(self, instruction: Instruction, results: slice) -> Action:
        places = [self._places[value] for value in instruction.inputs]
        if isinstance(instruction, Free):
            return _forget(places)
        read = gather(places)
        if isinstance(instruction, Copy):
            types = [value.type for value in instruction.inputs]
            send = copier(instruction.source, instruction.device, types)
            if instruction.remembered:
                send = _remembering(send, instruction.device)

            def copy(frame: Frame) -> None:
                frame[results] = send(read(frame))

            return copy
        executable = self.executables[Variant.of(instruction)]

        def launch(frame: Frame) -> None:
            frame[results] = executable(*read(frame))

        return launch


def gather(places: Sequence[int]) -> Callable[[Frame], Sequence[Any]]:
    """A fast function that picks these places from a frame."""
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


def _forget(places: Iterable[int]) -> Action:
    def forget(frame: Frame) -> None:
        for place in places:
            frame[place] = None

    return forget


def _after(signal: int, action: Action) -> Action:
    def wait_and_act(frame: Frame) -> None:
        frame[signal].block_until_ready()
        action(frame)

    return wait_and_act


def _remembering(send: Send, device: Context) -> Send:
    """`send` for one array, skipped if `device` has a mirror of it."""

    def send_once(arrays: Sequence[Any]) -> Sequence[Any]:
        mirrors = mirrors_of(arrays[0])
        if device not in mirrors:
            (mirrors[device],) = send(arrays)
        return [mirrors[device]]

    return send_once
