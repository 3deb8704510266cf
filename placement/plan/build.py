"""The passes, in order: from a placed graph to its plan."""

from collections.abc import Iterable

from placement.core.findings import Finding
from placement.core.options import Options
from placement.graph.ir import Graph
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


def build_plan(graph: Graph, options: Options, findings: Iterable[Finding] = ()) -> Plan:
    """The checked plan of a graph whose nodes and inputs all have devices."""
    graph = prune(graph)
    graph = regroup_sums(graph)
    graph = inline_constants(graph)
    graph = insert_copies(graph)
    graph = choose_residuals(graph, options)
    setup, step = order_instructions(graph, cut_segments(graph, options))
    instructions = tuple(end_lifetimes(graph, step))
    plan = Plan(graph.inputs, tuple(setup), instructions, graph.outputs, options, tuple(findings))
    check(plan)
    return plan
