"""The plan's checker. A failure here is a fault in the engine, never in a user's model."""

import functools
import operator

from placement.compiler.plan import (
    Copy,
    Free,
    Instruction,
    Loop,
    Plan,
    Run,
    Segment,
    Wait,
    reads,
    writes,
)
from placement.devices import Mesh, Site
from placement.ir.graph import TensorType, Value
from placement.schedules import Task

_IS_ON_HOST = operator.attrgetter("on_host")


class InvalidPlan(AssertionError):
    """A plan breaks one of the engine's own rules."""


def check(plan: Plan) -> None:
    """Verify that every value is alive and on the device that reads it, and that none is leaked."""
    alive = {port.value: port.site for port in plan.inputs}
    lasting = {port.value for port in (*plan.inputs, *plan.outputs) if not port.donated}
    lasting.update(plan.kept)
    donated: set[Value] = set()
    begun: set[tuple[Site, Task | None]] = set()
    types = functools.cache(_types)
    for instruction in plan.instructions:
        for value, device in reads(instruction):
            if (found := alive.get(value)) is not device and found != device:
                raise _invalid(plan, instruction, f"{value.name!r} is not alive on {device}")
        if not (isinstance(instruction, Free) or donated.isdisjoint(instruction.inputs)):
            name = next(value.name for value in instruction.inputs if value in donated)
            raise _invalid(plan, instruction, f"{name!r} is read after it was donated")
        if not alive.keys().isdisjoint(instruction.outputs):
            raise _invalid(plan, instruction, "a value is made twice")

        given_up: list[Value] = []
        if isinstance(instruction, Run):
            given = [value.type for value in (*instruction.inputs, *instruction.outputs)]
            if given != types(instruction.segment):
                raise _invalid(plan, instruction, "the types are not the segment's")
            if any(map(_IS_ON_HOST, instruction.inputs)):
                raise _invalid(plan, instruction, "a value has not been fetched")
            given_up = [instruction.inputs[position] for position in instruction.donated]
            donated.update(given_up)
            begun.add((instruction.device, instruction.task))
        elif isinstance(instruction, Loop):
            given_up = list(instruction.inputs[-len(instruction.outputs) :])
            donated.update(given_up)
        elif isinstance(instruction, Free):
            given_up = list(instruction.inputs)
            for value in given_up:
                del alive[value]
        elif isinstance(instruction, Wait):
            if instruction.task and (instruction.device, instruction.task) not in begun:
                raise _invalid(plan, instruction, "the host waits for a task that has not begun")
        elif isinstance(instruction, Copy):
            is_within = instruction.source == instruction.device
            if is_within and not (instruction.offloads or isinstance(instruction.device, Mesh)):
                raise _invalid(plan, instruction, "the copy goes nowhere")
        if not lasting.isdisjoint(given_up):
            raise _invalid(plan, instruction, "a value that outlives the step is given up")
        alive.update(writes(instruction))

    for port in plan.outputs:
        if alive.get(port.value) != port.site:
            raise InvalidPlan(f"The output {port.name!r} is not alive on {port.site}.\n{plan}")
    if leaked := [value.name for value in alive if value not in lasting and value in plan.used]:
        raise InvalidPlan(f"{leaked} are never freed.\n{plan}")


def _types(segment: Segment) -> list[TensorType]:
    return [port.value.type for port in (*segment.graph.inputs, *segment.graph.outputs)]


def _invalid(plan: Plan, instruction: Instruction, problem: str) -> InvalidPlan:
    number = plan.instructions.index(instruction)
    return InvalidPlan(f"At instruction {number}, {problem}.\n{plan}")
