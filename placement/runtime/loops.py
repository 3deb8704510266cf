"""Running a loop that spans devices: the host dispatches one turn after another."""

from collections.abc import Callable, Sequence
from typing import Any

from placement.compiler.plan import Loop
from placement.runtime.distributed import processes, remote

Frame = list[Any]


def looping(
    loop: Loop, actions: Sequence[Callable[[Frame], None]], size: int, results: Sequence[int]
) -> Callable[[list[Any]], Sequence[Any]]:
    """A function from the loop's inputs to its outputs. It takes the carries out of its list.

    Args:
        actions, size, results: A turn's actions, the size of its frame, and its outputs' places.
    """
    me, ports = processes.current(), loop.turn.outputs
    split, blank = len(loop.inputs) - len(ports), [None] * (size - len(loop.inputs))
    predicate = next((at for at in loop.predicates if ports[at].home.process == me), None)
    takes_part = any(device.process == me for device in loop.turn.devices)
    unread = [at for at, p in enumerate(loop.turn.inputs[split:]) if p.value not in loop.turn.used]
    absent = {
        at: remote.stand_ins(port.value.type, port.home)
        for at, port in enumerate(ports)
        if port.home.process != me
    }

    def run(inputs: list[Any]) -> Sequence[Any]:
        consts, carries, done = inputs[:split], inputs[split:], 0
        del inputs[split:]
        while takes_part and (done != loop.length if predicate is None else carries[predicate]):
            for at in unread:
                carries[at] = None
            frame = [*consts, *carries, *blank]
            carries.clear()  # The turn lets go of each when it is done with it.
            for action in actions:
                action(frame)
            carries, done = [frame[place] for place in results], done + 1
        for at, make in absent.items():
            carries[at] = make()
        return carries

    return run
