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

from placement.graph.ir import Value
from placement.plan.plan import Copy, Free, Instruction, Plan, Run
from placement.runtime.compiler import Variant, compile_runs, is_wide
from placement.runtime.transport import copier

Frame: TypeAlias = list[Any]
Action: TypeAlias = Callable[[Frame], None]


class Runner:
    """A plan, compiled."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        made = (value for instruction in plan.instructions for value in instruction.outputs)
        values = itertools.chain((port.value for port in plan.inputs), made)
        self._places = {value: place for place, value in enumerate(values)}
        self.executables = compile_runs(each for each in plan.step if isinstance(each, Run))
        self._actions = [self._action(instruction) for instruction in plan.instructions]
        self._wide = any(is_wide(segment.graph) for segment in plan.segments)

    def frame(self, inputs: Sequence[Any]) -> Frame:
        """A new frame, holding the plan's inputs or the first so many of them."""
        return [*inputs, *[None] * (len(self._places) - len(inputs))]

    def place(self, value: Value) -> int:
        """Where a frame holds `value`."""
        return self._places[value]

    def run(self, frame: Frame, start: int = 0, stop: int | None = None) -> None:
        """Dispatch the plan's instructions from `start` to `stop`, without waiting for them."""
        wide = jax.enable_x64(True) if self._wide else contextlib.nullcontext()
        with wide, jax.disable_jit(False):
            for action in self._actions[start:stop]:
                action(frame)

    def _action(self, instruction: Instruction) -> Action:
        places = [self._places[value] for value in instruction.inputs]
        if isinstance(instruction, Free):
            return _forget(places)
        read = gather(places)
        first = self._places[instruction.outputs[0]] if instruction.outputs else 0
        results = slice(first, first + len(instruction.outputs))
        if isinstance(instruction, Copy):
            types = [value.type for value in instruction.inputs]
            send = copier(instruction.source, instruction.device, types)
            if instruction.remembered:
                send = _remembering(send)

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


def _remembering(
    send: Callable[[Sequence[Any]], Sequence[Any]],
) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """`send` for one array, skipped while it is the same one. JAX's arrays never change."""
    last: tuple[Any, Sequence[Any]] = (None, ())

    def send_if_changed(arrays: Sequence[Any]) -> Sequence[Any]:
        nonlocal last
        known = last
        if known[0] is not arrays[0]:
            known = last = (arrays[0], send(arrays))
        return known[1]

    return send_if_changed
