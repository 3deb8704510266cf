"""The limits that a plan is fitted to, and the error if it cannot be."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import TypeAlias

from placement.compiler.driver import Draft, Source
from placement.compiler.lower.unrolling import unrolled
from placement.compiler.plan import Plan, Run
from placement.compiler.room import room_in_batch
from placement.cost.memory import Kind, peaks
from placement.devices import Context, members
from placement.errors import BadValueError, Finding, MemoryLimitError, listed
from placement.ir.graph import Offload
from placement.ir.sharding import bytes_on
from placement.options import Options, limits_of
from placement.util.text import size

# Gives a plan XLA's own figures.
Measure: TypeAlias = Callable[[Plan], Plan]

# How many times a search may start again from estimates that the compiler has corrected.
CORRECTIONS = 3
_MOST_LISTED = 4


def used_limits(draft: Draft) -> tuple[dict[Context, int], list[Finding]]:
    """The limit of each device that has one and is used."""
    given, places = draft.options.memory_limit, set(draft.graph.places.values())
    used = sorted({device for place in places for device in members(place)})
    limits = limits_of(draft.options, used)
    if not isinstance(given, tuple):
        return limits, []
    unused = [device for device, _ in given if device not in used]
    message = f"memory_limit names {listed(unused)}, but the model is on {listed(used)}."
    if not limits:
        raise BadValueError(f"{message} Name those devices, or give one limit for all.")
    return limits, [Finding("unused_limit", message)] if unused else []


def peak_bytes(plan: Plan) -> Counter[Context]:
    """Each device's peak. A replica that a short batch leaves no rows for has none."""
    return Counter({device: peak.total() for device, peak in peaks(plan).items()})


def refusal(source: Source, plan: Plan, limits: Mapping[Context, int]) -> MemoryLimitError:
    """The error for the leanest plan, whose devices are still over these limits."""
    fullest = peaks(plan)
    short = sorted(limits, key=lambda device: limits[device] - fullest[device].total())
    lines = []
    for device in short[:_MOST_LISTED]:
        peak, limit = fullest[device], limits[device]
        parts = ", ".join(f"{kind} {size(n)}" for kind, n in peak.most_common() if n)
        lines.append(
            f"{device} is short by {size(peak.total() - limit)}: it needs "
            f"{size(peak.total())} ({peak.total():,} bytes) and its memory_limit is "
            f"{size(limit)}. It holds {parts}."
        )
    advice = [f"Other devices are short too: {len(short[_MOST_LISTED:]):,} of them."]
    advice *= len(short) > _MOST_LISTED
    advice += _read_at_once(plan, short[0], limits[short[0]])
    advice += ["That is with as much recomputation as helps."] * source.graph.has_backward
    advice.append("Raise the limit, or spread the model over more devices.")
    worst = fullest[short[0]]
    if worst[Kind.PARAMETERS] + worst[Kind.OPTIMIZER_STATE] < limits[short[0]]:
        advice += _for_the_batch(source)
    return MemoryLimitError("\n".join([*lines, " ".join(advice)]))


def _read_at_once(plan: Plan, device: Context, limit: int) -> Iterator[str]:
    """The work whose fetched weights alone are over the limit, as those of a branch may be."""
    for run in unrolled(plan, most=1).step:
        if not isinstance(run, Run) or device not in members(run.device):
            continue
        graph = run.segment.graph
        given = zip(graph.inputs, run.inputs, strict=True)
        weights = {port.value: value for port, value in given if value.offload is Offload.WEIGHT}
        if (total := sum(bytes_on(value, run.device) for value in weights.values())) > limit:
            largest = max(weights, key=lambda value: value.type.nbytes)
            reader = run.origins[graph.nodes.index(graph.readers[largest][0])]
            yield f"The {reader} reads {size(total)} at once, {weights[largest].name!r} among them."
            return


def _for_the_batch(source: Source) -> Iterator[str]:
    room, options = room_in_batch(source), source.options
    if room.microbatches > options.microbatches and not room.obstacle:
        yield f"A smaller batch, or more microbatches (at most {room.microbatches:,}), holds less."
    elif room.microbatches > 1:
        yield "A smaller batch holds less."
    if options.schedule != Options.schedule and options.microbatches > 1:
        yield f"The schedule {Options.schedule!r} holds the fewest activations."
