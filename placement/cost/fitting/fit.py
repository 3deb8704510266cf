"""`fit_plan`."""

import dataclasses

from placement.compiler.driver import Source, build_plan
from placement.compiler.offload.marks import offloads
from placement.compiler.plan import Plan
from placement.cost.fitting.limits import Measure
from placement.cost.fitting.offloading import Offloading, offloadable
from placement.cost.fitting.recomputing import Recomputing
from placement.errors import MemoryLimitError


def fit_plan(source: Source, measure: Measure | None = None, advises: bool = False) -> Plan:
    """As `build_plan`, but with what is to be offloaded, and within the `memory_limit`.

    Args:
        measure: Gives a plan XLA's own figures, to check the limit by.
        advises: Whether, if nothing fits, to find out for the error if more offloading would.
    """
    try:
        if offloads(source.graph, source.options):
            return Offloading(source, measure).best()
        if source.options.memory_limit is None:
            return build_plan(source)
        return Recomputing(source, measure).best()
    except MemoryLimitError as error:
        if not advises:
            raise
        raise MemoryLimitError(f"{error} {_advice(source)}".strip()) from None


def _advice(source: Source) -> str:
    """Whether a model that does not fit would with more offloaded."""
    if not (wanted := offloadable(source.graph)):
        return ""
    if set(wanted).issubset(source.options.offload):
        return "All that can be is offloaded, and the rest is needed at once."
    options = dataclasses.replace(source.options, offload=wanted)
    other = source.under(options) if source.under else source.but(offload=wanted)
    if Offloading(other, None).could_fit():
        return f"It would fit with Options(offload={wanted!r}), which uses the host's memory."
    return "Offloading to the host's memory would not be enough."
