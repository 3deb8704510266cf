"""Running one of a symbol's plans on its arrays, a pass at a time."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax

from placement.core.random import next_key
from placement.graph.ir import Phase, Port
from placement.ndarray.array import NDArray
from placement.plan.plan import Plan
from placement.runtime.runner import Frame, Runner
from placement.runtime.transport import put
from placement.symbol.lowering import Slot


class Stepper:
    """One compiled plan, and the arrays that it reads and writes, by slot.

    A pass writes its results only once all of it has been dispatched, so a failure changes nothing.

    Attributes:
        heads: The numbers of the outputs whose gradients the backward pass needs.
    """

    def __init__(self, plan: Plan, arrays: Mapping[Any, NDArray]) -> None:
        self.runner = runner = Runner(plan)
        later = (i for i, each in enumerate(plan.step) if each.phase is not Phase.FORWARD)
        self._backward_start = len(plan.setup) + next(later, len(plan.step))

        def ports(among: Sequence[Port], *kinds: Slot) -> list[tuple[int, Any]]:
            slots: list[Any] = [port.slot for port in among]
            chosen = (port for port, slot in zip(among, slots, strict=True) if slot[0] in kinds)
            return [(runner.place(port.value), port) for port in chosen]

        def bound(among: Sequence[Port], *kinds: Slot) -> list[tuple[int, NDArray]]:
            return [(place, arrays[port.slot]) for place, port in ports(among, *kinds)]

        # Every plan of a symbol starts with the same inputs: its variables, then its keys.
        self._variables = [array for _, array in bound(plan.inputs, Slot.VARIABLE)]
        self._keys = [
            port.where if port.value in plan.used else None
            for _, port in ports(plan.inputs, Slot.KEY)
        ]
        self._results = bound(plan.outputs, Slot.OUTPUT, Slot.VARIABLE)
        self._totals = bound(plan.inputs, Slot.GRADIENT)
        self._gradients = bound(plan.outputs, Slot.GRADIENT)
        self.heads: dict[int, int] = {
            port.slot[1]: place
            for place, port in ports(plan.inputs, Slot.OUTPUT_GRADIENT)
            if port.value in plan.used
        }

    def read(self) -> list[Any]:
        """What a forward pass starts from: the variables as they are now, and fresh keys."""
        values: list[Any] = [array._read() for array in self._variables]
        return values + [device and put(next_key(), device) for device in self._keys]

    def forward(self, start: Sequence[Any], commit: bool = True) -> Frame:
        """Run the forward pass. The frame holds what the backward pass needs."""
        frame = self.runner.frame(start)
        self.runner.run(frame, 0, self._backward_start)
        if commit:
            for place, array in self._results:
                array._write(frame[place])
        return frame

    def backward(self, frame: Frame, head_gradients: Mapping[int, jax.Array]) -> None:
        """Run the backward pass, which uses up the frame."""
        for number, place in self.heads.items():
            frame[place] = head_gradients[number]
        for place, array in self._totals:
            frame[place] = array._read()
        self.runner.run(frame, self._backward_start)
        for place, array in self._gradients:
            array._write(frame[place])
