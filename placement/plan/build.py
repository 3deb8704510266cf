"""The passes, in order: from a placed graph to its plan."""

from collections.abc import Iterable, Mapping

from placement.core.findings import Finding
from placement.core.options import Options
from placement.graph.ir import Graph, Value
from placement.plan.batch.split import split_batch
from placement.plan.check import check
from placement.plan.constants import inline_constants
from placement.plan.copies import insert_copies
from placement.plan.lifetimes import end_lifetimes
from placement.plan.order import order_instructions
from placement.plan.plan import Plan
from placement.plan.prune import prune
from placement.plan.residuals import choose_residuals
from placement.plan.segments import cut_segments
from placement.plan.sums import regroup_sums


def build_plan(
    graph: Graph,
    options: Options,
    findings: Iterable[Finding] = (),
    batch: Mapping[Value, int | None] | None = None,
) -> Plan:
    """The checked plan of a graph whose nodes and inputs all have devices.

    Args:
        batch: The values that may hold the batch, with its axis where the user stated it.
    """
    graph = prune(graph)
    graph = regroup_sums(graph)
    graph = inline_constants(graph)
    graph, remarks = split_batch(graph, batch or {}, options)
    graph = insert_copies(graph)
    graph = choose_residuals(graph, options)
    setup, step = order_instructions(graph, cut_segments(graph, options))
    instructions = tuple(end_lifetimes(graph, step))
    plan = Plan(
        graph.inputs, tuple(setup), instructions, graph.outputs, options, (*findings, *remarks)
    )
    check(plan)
    return plan
