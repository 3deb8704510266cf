"""A plan's instructions that involve other processes, as this one carries them out."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from placement.compiler.plan import Copy, Free, Instruction, Loop, Plan, Run, Wait
from placement.devices import Mesh, Site, device_of, members
from placement.ir.graph import Value
from placement.runtime import meshes
from placement.runtime.distributed import direct, processes, remote
from placement.runtime.distributed.lockstep import Lockstep
from placement.runtime.meshes import Send
from placement.runtime.mirrors import mirrors_of


class Partners:
    """This process's view of what the others do in a plan.

    Another process's value is `None` in a frame, unless it outlives the step, when it has a
    stand-in.

    Attributes:
        substitutes: For the index of each run or copy that is not this process's alone, a function
            from its inputs to its outputs.
    """

    def __init__(self, plan: Plan) -> None:
        self._me = processes.current()
        self._returned = {port.value for port in plan.outputs}
        self._remembered = [
            (index, each)
            for index, each in enumerate(plan.instructions)
            if isinstance(each, Copy) and each.remembered and _processes(each) > {self._me}
        ]
        self.substitutes = {
            index: self._substitute(plan, each)
            for index, each in enumerate(plan.instructions)
            if not isinstance(each, Free | Wait | Loop) and _processes(each) != {self._me}
            # A run on a mesh is the own of every process that has a part of it.
            if not (isinstance(each, Run) and meshes.is_here(each.device))
        }
        self._lockstep = Lockstep(plan)

    def _substitute(self, plan: Plan, instruction: Instruction) -> Send:
        if isinstance(instruction, Copy) and direct.can_transfer(plan, instruction):
            return direct.transfer(instruction)
        ends = []
        if isinstance(instruction, Copy) and _processes(instruction) > {self._me}:
            source, target = instruction.source, instruction.device
            if isinstance(source, Mesh) or isinstance(target, Mesh):
                return meshes.sender(source, target, instruction.inputs, instruction.outputs)
            ends = [remote.crossing(source, target, value.type) for value in instruction.inputs]
            if instruction.inputs[0].on_host or instruction.outputs[0].on_host:
                sent, received = instruction.inputs, instruction.outputs
                plain = instruction._replace(
                    inputs=tuple(map(Value.twin, sent)), outputs=tuple(map(Value.twin, received))
                )
                within = self._substitute(plan, plain)
                return meshes.through_devices(within, source, target, sent, received)
        if meshes.is_here(instruction.device):
            return lambda arrays: [end(array) for end, array in zip(ends, arrays, strict=True)]
        lasts = isinstance(instruction, Copy) and instruction.remembered
        makers = [
            meshes.stand_ins(value, instruction.device)
            if lasts or value in self._returned
            else None
            for value in instruction.outputs
        ]

        def send(arrays: Sequence[Any]) -> Sequence[Any]:
            for end, array in zip(ends, arrays, strict=False):
                end(array)
            return [make and make() for make in makers]

        return send

    def reconcile(self, read: Callable[[Value], jax.Array], indices: range) -> None:
        """Check that the processes are in step, and agree which remembered copies are due.

        One end may have written such an array, or placed it anew, when the other has not.
        """
        self._lockstep.check(read, indices)
        routes: dict[tuple[Site, Site], list[dict[Site, jax.Array]]] = defaultdict(list)
        for index, copy in self._remembered:
            if index in indices:
                routes[copy.source, copy.device].append(mirrors_of(read(copy.inputs[0])))
        for (source, target), mirrors in routes.items():
            ends = {each.process: each for each in (*members(target), *members(source))}
            flags = np.array([target in each for each in mirrors])
            own = jax.device_put(flags, device_of(ends[self._me]))
            pairs = itertools.permutations(sorted(ends.values()), 2)
            theirs = [(remote.move(own, *pair), pair[1].process) for pair in pairs]
            kept = np.all([moved for moved, process in theirs if process == self._me], axis=0)
            for each in itertools.compress(mirrors, ~kept):
                each.pop(target, None)


def _processes(instruction: Instruction) -> set[int]:
    source = instruction.source if isinstance(instruction, Copy) else instruction.device
    return {device.process for site in (source, instruction.device) for device in members(site)}
