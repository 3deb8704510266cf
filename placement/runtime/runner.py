"""Running a plan.

A step works on a frame: a list with a place for each value. Each instruction becomes a small
function of the frame, so a steady step is one loop of launches that neither traces nor waits.
"""

import contextlib
import contextvars
import itertools
from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import Any, TypeAlias

import jax

from placement.compiler.lower.exchanges import as_copies
from placement.compiler.plan import Copy, Free, Instruction, Loop, Plan, Run, Wait
from placement.devices import Site
from placement.errors import listed
from placement.ir import jax_internals
from placement.ir.graph import Value
from placement.runtime.distributed import processes
from placement.runtime.distributed.partners import Partners
from placement.runtime.executables import Variant, compile_runs, is_wide
from placement.runtime.loops import looping
from placement.runtime.meshes import Send, is_here, sender
from placement.runtime.mirrors import made_from, mirrors_of
from placement.runtime.overlap import Overlap
from placement.schedules import Task

Frame: TypeAlias = list[Any]
Action: TypeAlias = Callable[[Frame], None]

# During a recording: what gives the actions that a runner is to take in place of its own.
WATCHED_ACTIONS = contextvars.ContextVar[Callable[["Runner"], Sequence[Action]] | None](
    "watched_actions", default=None
)


class Runner:
    """A plan, compiled. Among several processes, each compiles and runs its own part."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan = as_copies(plan)
        # After the inputs come each instruction's outputs, and then a pipelined run's signal.
        self._places = {port.value: place for place, port in enumerate(plan.inputs)}
        self._size = len(plan.inputs)
        spans = []
        for instruction in plan.instructions:
            self._places.update(zip(instruction.outputs, itertools.count(self._size)))
            signals = isinstance(instruction, Run) and Variant.of(instruction).signals
            spans.append(slice(self._size, self._size + len(instruction.outputs) + signals))
            self._size = spans[-1].stop
        self._partners = Partners(plan) if processes.several() else None
        self._foreign = self._partners.substitutes if self._partners else {}
        own = (each for i, each in enumerate(plan.instructions) if i not in self._foreign)
        self.executables = compile_runs(each for each in own if isinstance(each, Run))
        # Where the signal of each task's latest run will be, as the actions are made in order.
        self._signals: dict[tuple[Site, Task | None], int] = {}
        # No run can overwrite these, so their memory is given back when they have been fetched.
        self._donated_on_host = {
            p.value for p in plan.inputs if p.donated and p.value.on_host and is_here(p.site)
        }
        self.actions = list(map(self._action, itertools.count(), plan.instructions, spans))
        self._mirrors = [
            (self.place(plan.outputs[port.mirror_of].value), port.site, self.place(port.value))
            for port in plan.outputs
            if port.mirror_of is not None
        ]
        self._overlap = None if self._partners else Overlap(plan.instructions, self._places)
        self._wide = any(is_wide(segment.graph) for segment in plan.segments)

    def frame(self, inputs: Sequence[Any]) -> Frame:
        """A new frame, holding the plan's inputs or the first so many of them."""
        return [*inputs, *[None] * (self._size - len(inputs))]

    def place(self, value: Value) -> int:
        """Where a frame holds `value`."""
        return self._places[value]

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        """Dispatch a whole step on an array for each input, and give one for each output."""
        frame = self.frame(inputs)
        self.run(frame)
        return [frame[self.place(port.value)] for port in self.plan.outputs]

    def run(self, frame: Frame, start: int = 0, stop: int | None = None) -> None:
        """Dispatch the plan's instructions from `start` to `stop`, without waiting for them."""
        watched = WATCHED_ACTIONS.get()
        actions = watched(self) if watched else self.actions
        wide = jax.enable_x64(True) if self._wide else contextlib.nullcontext()
        with wide, jax.disable_jit(False):
            if self._partners:
                indices = range(len(self.actions))[start:stop]
                self._partners.reconcile(lambda value: frame[self._places[value]], indices)
            if self._overlap and self._overlap.slow and not watched:
                self._overlap.run(actions, frame, range(len(actions))[start:stop])
            else:
                for action in actions[start:stop]:
                    action(frame)
        for first, device, mirror in self._mirrors:
            if (
                frame[first] is not None
                and frame[mirror] is not None
                and frame[mirror] is not frame[first]
            ):
                mirrors_of(frame[first])[device] = frame[mirror]

    def _action(self, index: int, instruction: Instruction, results: slice) -> Action:
        places = [self._places[value] for value in instruction.inputs]
        if isinstance(instruction, Free):
            pairs = zip(instruction.inputs, places, strict=True)
            given_up = [place for value, place in pairs if value in self._donated_on_host]
            return _delete(given_up, places) if given_up else _forget(places)
        if isinstance(instruction, Wait) and places:
            return _wait(*places) if is_here(instruction.device) else _forget(())
        if isinstance(instruction, Wait):
            signal = self._signals.get((instruction.device, instruction.task))
            return _forget(()) if signal is None else _wait(signal)
        read = gather(places)
        send = self._foreign.get(index)
        if isinstance(instruction, Copy):
            route = instruction.source, instruction.device
            send = send or sender(*route, instruction.inputs, instruction.outputs)
            if instruction.remembered:
                send = _remembering(send, instruction.device)
        elif isinstance(instruction, Loop):
            turn = Runner(instruction.turn)
            self.executables |= turn.executables
            carries = [turn.place(port.value) for port in turn.plan.outputs]
            run = looping(instruction, turn.actions, turn._size, carries)
            give_up = _forget(places[-len(carries) :])

            def loop(frame: Frame) -> None:
                inputs = list(read(frame))
                give_up(frame)
                frame[results] = run(inputs)

            return loop
        if send:
            outputs = slice(results.start, results.start + len(instruction.outputs))

            def copy(frame: Frame) -> None:
                frame[outputs] = send(read(frame))

            return copy
        assert isinstance(instruction, Run)
        self._signals[instruction.device, instruction.task] = results.stop - 1
        executable = self.executables[Variant.of(instruction)]
        if index < len(self.plan.setup):
            executable = _once(executable)

        def launch(frame: Frame) -> None:
            try:
                frame[results] = executable(*read(frame))
            except jax_internals.NotFiniteError as error:
                raise FloatingPointError(
                    f"{error.ty} in the {instruction.phase} pass on {instruction.device}, from one "
                    f"of {listed(instruction.operators)}. To narrow it down, run with "
                    "Options(bulk_forward=1, bulk_backward=1)."
                ) from None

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


def _delete(given_up: Iterable[int], places: Iterable[int]) -> Action:
    forget = _forget(places)

    def delete(frame: Frame) -> None:
        for place in given_up:
            frame[place].delete()
        forget(frame)

    return delete


def _wait(*places: int) -> Action:
    def wait(frame: Frame) -> None:
        for place in places:
            frame[place].block_until_ready()

    return wait


def _once(executable: Any) -> Callable[..., Sequence[Any]]:
    """The executable, skipped if it has already run on these very arrays."""

    def run_once(*arrays: Any) -> Any:
        made = made_from(executable, *arrays)
        if not made:
            made["results"] = executable(*arrays)
        return made["results"]

    return run_once


def _remembering(send: Send, device: Site) -> Send:
    """`send` for one array, skipped if `device` has a mirror of it."""

    def send_once(arrays: Sequence[Any]) -> Sequence[Any]:
        mirrors = mirrors_of(arrays[0])
        if device not in mirrors:
            (mirrors[device],) = send(arrays)
        return [mirrors[device]]

    return send_once
