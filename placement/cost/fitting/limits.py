"""The limits that a plan is fitted to, and the error if it cannot be."""

from collections.abc import Callable, Mapping
from typing import TypeAlias

from placement.compiler.driver import Draft
from placement.compiler.plan import Plan
from placement.cost.memory import peaks
from placement.devices import Context, members
from placement.errors import BadValueError, Finding, MemoryLimitError, listed
from placement.options import Options, limits_of
from placement.util.text import size

# Gives a plan XLA's own figures.
Measure: TypeAlias = Callable[[Plan], Plan]

# How many times a search may start again from estimates that the compiler has corrected.
CORRECTIONS = 3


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


def refusal(plan: Plan, limits: Mapping[Context, int], top: int) -> MemoryLimitError:
    lines, fullest = [], peaks(plan)
    for device, limit in limits.items():
        peak = fullest[device]
        parts = ", ".join(f"{kind} {size(n)}" for kind, n in peak.most_common() if n)
        lines.append(
            f"{device} is short by {size(peak.total() - limit)}: it needs "
            f"{size(peak.total())} ({peak.total():,} bytes) and its memory_limit is "
            f"{size(limit)}. It holds {parts}."
        )
    even = "That is with as much recomputation as helps. " if top else ""
    advice = "Raise the limit, move layers to another device, or use a smaller batch"
    advice += " or more microbatches."
    if plan.options.schedule != Options.schedule:
        advice += f" The schedule {Options.schedule!r} holds the fewest activations."
    return MemoryLimitError("\n".join([*lines, even + advice]))
