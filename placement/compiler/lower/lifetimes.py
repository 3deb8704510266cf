"""Ending each value's life at its last use: by freeing it, or by donating its buffer."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Sequence

from placement.compiler.plan import Copy, Exchange, Free, Instruction, Loop, Run, reads, writes
from placement.devices import Mesh
from placement.ir.graph import Port, Value
from placement.ir.sharding import spec_on

# Reusing a smaller buffer saves less than it costs to arrange.
_SMALLEST_DONATION = 1 << 16


def end_lifetimes(
    inputs: Sequence[Port], step: Sequence[Instruction], outputs: Sequence[Port]
) -> list[Instruction]:
    """The step with frees and donations. An input is given up only if its caller donated it."""
    given = {port.value for port in inputs if port.donated}
    last_use: dict[Value, int] = {}
    mortal = set(given)
    for index, each in enumerate(step):
        if not (isinstance(each, Copy) and each.remembered):
            mortal.update(each.outputs)
        last_use.update(dict.fromkeys((*each.inputs, *each.outputs), index))
    mortal.difference_update(port.value for port in outputs)
    dying: dict[int, list[Value]] = defaultdict(list)
    for value, index in last_use.items():
        if value in mortal:
            dying[index].append(value)

    instructions: list[Instruction] = []
    # A pipeline repeats a few runs many times.
    known: dict[Hashable, tuple[int, ...]] = {}
    for index, each in enumerate(step):
        dead = dying.get(index, [])
        if isinstance(each, Run):
            ending = set(dead)
            fates = [
                (value in ending) + (value in given or bool(value.offload)) * 2
                for value in each.inputs
            ]
            is_plain = len(set(each.inputs)) == len(fates)
            key = (each.segment, each.device, bytes(fates)) if is_plain else index
            if key not in known:
                known[key] = _donations(each, ending, given)
            each = each._replace(donated=known[key])
            # A buffer that the caller gave up is reused however small, by one run after another.
            reused = {each.inputs[at].type for at in each.donated if each.inputs[at] in given}
            if reused:
                given.update(value for value in each.outputs if value.type in reused)
        instructions.append(each)
        if isinstance(each, Exchange):
            instructions += [Free(device, (value,), each.phase) for value, device in reads(each)]
        elif isinstance(each, Loop):
            homes = dict((*reads(each), *writes(each)))
            instructions += [Free(homes[value], (value,), each.phase) for value in dead]
        elif dead:
            device = each.source if isinstance(each, Copy) else each.device
            instructions.append(Free(device, tuple(dead), each.phase))
    return instructions


def _donations(run: Run, dead: Collection[Value], given: Collection[Value]) -> tuple[int, ...]:
    """The dead inputs for which the run has an output of the same shape, type and sharding."""

    def buffer(value: Value) -> Hashable:
        is_sharded = isinstance(run.device, Mesh)
        return (value.type[:2], spec_on(value, run.device)) if is_sharded else value.type[:2]

    wanted = Counter(map(buffer, run.outputs if dead else ()))
    donated, uses = [], Counter(run.inputs)
    for position, value in enumerate(run.inputs):
        if value in dead and wanted[kind := buffer(value)]:
            is_worthwhile = (
                value in given or value.offload or value.type.nbytes >= _SMALLEST_DONATION
            )
            if is_worthwhile and uses[value] == 1:
                wanted[kind] -= 1
                donated.append(position)
    return tuple(donated)
