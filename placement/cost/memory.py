"""Memory: what each device holds as a plan runs.

`changes` is the one walk. Summed in order it is memory over time, and `peaks` reads the worst
moment of each device from it.
"""

import copy
import enum
import functools
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from placement.compiler.lower.unrolling import unrolled
from placement.compiler.plan import Copy, Exchange, Free, Plan, Run, writes
from placement.cost.buffers import gpu_temporary_bytes
from placement.cost.temporaries import temporary_bytes
from placement.devices import Context, Site, home
from placement.ir.graph import Graph, Lifetime, Phase, Role, Value
from placement.ir.sharding import bytes_on
from placement.util.system import collector_paused


class Kind(enum.StrEnum):
    """What memory is spent on. States, such as moving means, count as parameters."""

    PARAMETERS = "parameters"
    GRADIENTS = "gradients"
    OPTIMIZER_STATE = "optimizer state"
    INPUTS = "inputs"
    ACTIVATIONS = "activations"
    COPIES = "copies"


KIND_OF_INPUT = {
    Role.DATA: Kind.INPUTS,
    Role.KEY: Kind.INPUTS,
    Role.PARAMETER: Kind.PARAMETERS,
    Role.FROZEN: Kind.PARAMETERS,
    Role.STATE: Kind.PARAMETERS,
    Role.GRADIENT: Kind.GRADIENTS,
    Role.OPTIMIZER: Kind.OPTIMIZER_STATE,
}


class Change(NamedTuple):
    """Bytes that a device and each of its peers take, or give back if negative.

    Attributes:
        position: The index in `plan.step` of the instruction, or -1 for what is there before it.
    """

    position: int
    device: Context
    kind: Kind
    nbytes: int


_AtSite: TypeAlias = tuple[int, Site, Kind, int]


def scratch_bytes(graph: Graph, is_cpu: bool, donated: tuple[int, ...] = ()) -> int:
    """An estimate of what XLA takes to run a graph, beyond its inputs and outputs."""
    return temporary_bytes(graph) if is_cpu else gpu_temporary_bytes(graph, donated)


def changes(plan: Plan) -> Iterator[Change]:
    """Every allocation and release of a steady step, in order."""
    leaders = plan.leaders
    for position, site, kind, nbytes in _changes_at_sites(plan):
        for device in leaders[site]:
            yield Change(position, device, kind, nbytes)


def _changes_at_sites(plan: Plan, on_host: bool = False) -> Iterator[_AtSite]:
    held: dict[Value, Kind] = {}
    given = {p.value for p in plan.inputs if not (p.donated and p.value.on_host)}
    results = {p.value: KIND_OF_INPUT[p.role] for p in plan.outputs if p.role is not Role.DATA}
    estimate = functools.cache(scratch_bytes)

    def take(position: int, device: Site, value: Value, kind: Kind) -> _AtSite:
        if value.is_gradient and kind in (Kind.ACTIVATIONS, Kind.COPIES):
            kind = Kind.GRADIENTS
        held[value] = kind
        return position, device, kind, bytes_on(value, device) if value.on_host is on_host else 0

    def release(position: int, device: Site, value: Value) -> _AtSite:
        nbytes = bytes_on(value, device) if value.on_host is on_host else 0
        return position, device, held.pop(value), -nbytes

    for port in plan.inputs:
        # A loss's own gradient, or a key, is only made if something reads it.
        if port.value in plan.used or port.role not in (Role.GRADIENT, Role.KEY):
            yield take(-1, port.site, port.value, KIND_OF_INPUT[port.role])
    yield from (take(-1, device, value, Kind.COPIES) for value, device in plan.kept.items())
    # The last step's outputs stay until this step's replace them, and its gradients until backward.
    stale = {copy.copy(p.value): p for p in plan.outputs if p.lifetime is Lifetime.KEPT}
    for value, port in stale.items():
        yield take(-1, port.site, value, results.get(port.value, Kind.ACTIVATIONS))
    replaced_at = max(
        (i for i, each in enumerate(plan.step) if each.phase is not Phase.UPDATE), default=-1
    )
    old_gradients = [value for value, port in stale.items() if port.role is Role.GRADIENT]

    for position, instruction in enumerate(plan.step):
        device = instruction.device
        while old_gradients and instruction.phase is not Phase.FORWARD:
            value = old_gradients.pop()
            yield release(position, stale.pop(value).site, value)
        if isinstance(instruction, Free):
            # What was donated has gone already, and the caller still holds the other inputs.
            freed = (value for value in instruction.inputs if value in held and value not in given)
            yield from (release(position, device, value) for value in freed)
        elif isinstance(instruction, Copy):
            if not instruction.remembered:
                for sent, value in zip(instruction.inputs, instruction.outputs, strict=True):
                    kind = held[sent] if instruction.offloads else Kind.COPIES
                    yield take(position, device, value, results.get(value, kind))
        elif isinstance(instruction, Exchange):
            yield from (take(position, at, v, Kind.COPIES) for v, at in writes(instruction))
        elif isinstance(instruction, Run):
            for donated in instruction.donated:
                yield release(position, device, instruction.inputs[donated])
            for value in instruction.outputs:
                yield take(position, device, value, results.get(value, Kind.ACTIVATIONS))
            scratch = 0 if on_host else instruction.scratch
            if scratch is None:
                is_cpu = home(device).device_type == "cpu"
                scratch = estimate(instruction.segment.local, is_cpu, instruction.donated)
            yield position, device, Kind.ACTIVATIONS, scratch
            yield position, device, Kind.ACTIVATIONS, -scratch
        if position == replaced_at:
            yield from (release(position, port.site, value) for value, port in stale.items())


@collector_paused()
def peaks(plan: Plan, on_host: bool = False) -> dict[Context, Counter[Kind]]:
    """The bytes of each kind that each device holds when it is fullest, or the host for it."""
    plan = unrolled(plan, most=1)
    ledgers = {first: _Ledger() for first in plan.peers.values()}
    at = {site: [ledgers[first] for first in firsts] for site, firsts in plan.leaders.items()}
    for _, site, kind, nbytes in _changes_at_sites(plan, on_host):
        for ledger in at[site]:
            ledger.add(kind, nbytes)
    for ledger in ledgers.values():
        ledger.add(Kind.INPUTS, -1)
    return {device: ledgers[first].fullest for device, first in plan.peers.items()}


class _Ledger:
    """A run of allocations is fullest at its end, so a peak is noted only at the next release."""

    def __init__(self) -> None:
        self.fullest = Counter[Kind]()
        self._now = dict.fromkeys(Kind, 0)
        self._total = self._most = 0

    def add(self, kind: Kind, nbytes: int) -> None:
        if nbytes < 0 and self._total > self._most:
            self._most, self.fullest = self._total, Counter(self._now)
        self._now[kind] += nbytes
        self._total += nbytes
