"""The passes, in order: from a placed graph to its plan."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

from placement.compiler.batch.split import Batching, split_batch
from placement.compiler.check import check
from placement.compiler.lower.copies import insert_copies, mark_crossings
from placement.compiler.lower.lifetimes import end_lifetimes
from placement.compiler.lower.order import by_start_time, with_waits
from placement.compiler.lower.segments import cut_segments
from placement.compiler.lower.setup import hoist
from placement.compiler.offload.marks import in_order_of_need, mark_offloads, recast_weights
from placement.compiler.pipeline.stamp import stamp
from placement.compiler.pipeline.weight_scans import split_weight_scans
from placement.compiler.plan import Loop, Plan
from placement.compiler.remat.policies import Chooser, scan_effort, with_user_checkpoints
from placement.compiler.remat.residuals import Block, choose_residuals, recompute
from placement.compiler.remat.scans import recompute_in_scans
from placement.compiler.sharding.specs import shard
from placement.compiler.simplify.constants import inline_constants
from placement.compiler.simplify.dce import prune
from placement.compiler.simplify.slices import slice_where_read
from placement.compiler.simplify.sums import regroup_sums
from placement.compiler.simplify.updates import remake_in_updates
from placement.devices import Context, members
from placement.errors import Finding
from placement.ir.check import check_graph
from placement.ir.graph import Graph, Phase, Value
from placement.options import Options
from placement.util.system import collector_paused


@dataclasses.dataclass(frozen=True, eq=False)
class Source:
    """All that a plan is made from.

    Attributes:
        graph: Its nodes and inputs have places, and its ports roles, lifetimes and aliases.
        batch: The values that may hold the batch, with its axis where that is known.
        findings: What the front end noticed, and what it assumed.
        under: The same model under other options, if the front end's own work depends on them.
        is_turn: Whether it is the body of a loop across places.
        bystanders: The bytes on each device of the model's arrays that this step has no port for.
            Offloading would otherwise fill their room.
    """

    graph: Graph
    options: Options = dataclasses.field(default_factory=Options)
    batch: Mapping[Value, int | None] = dataclasses.field(default_factory=dict)
    findings: tuple[Finding, ...] = ()
    under: "Callable[[Options], Source] | None" = None
    is_turn: bool = False
    bystanders: Mapping[Context, int] = dataclasses.field(default_factory=dict)

    def but(self, graph: Graph | None = None, **options: object) -> "Source":
        """The same model placed as in `graph`, with these options changed."""
        changed = dataclasses.replace(self.options, **options)  # type: ignore[arg-type]
        return Source(graph or self.graph, changed, self.batch)


class Draft(NamedTuple):
    """The whole batch's graph, marked and in order. What to recompute is still open.

    Attributes:
        offloads: Whether its plan is to be ready for offloading: marked, and cut finely.
    """

    graph: Graph
    batching: Batching
    options: Options
    findings: tuple[Finding, ...]
    offloads: bool = False

    def chooser(self) -> Chooser:
        """What can say which blocks to recompute."""
        return Chooser(self.graph, self.options.recompute, self.batching.in_flight)


def build_plan(source: Source) -> Plan:
    """The checked plan, with everything on the devices, whatever memory that takes."""
    draft = make_draft(source)
    return finish(draft, draft.chooser().blocks({}))


@collector_paused()
def make_draft(source: Source, levels: Mapping[Context, int] = {}, offloads: bool = False) -> Draft:
    """The first half of `build_plan`. A scan recomputes as its devices' `levels` say."""
    graph = prune(source.graph)
    check_graph(graph)
    graph = recompute_in_scans(graph, partial(scan_effort, source.options.recompute, levels))
    graph = split_weight_scans(graph, source.options)
    graph = regroup_sums(graph)
    if offloads:
        graph = in_order_of_need(graph, source.options)
    graph = inline_constants(graph)
    graph, batch, on_meshes = shard(graph, source.batch, source.options, is_turn=source.is_turn)
    graph, batching, remarks = split_batch(graph, batch, source.options)
    graph = slice_where_read(graph)
    graph = remake_in_updates(graph)
    graph = mark_crossings(graph)
    graph = with_user_checkpoints(graph)
    findings = (*source.findings, *on_meshes, *remarks)
    return Draft(graph, batching, source.options, findings, offloads)


@collector_paused()
def finish(draft: Draft, blocks: Sequence[Block], sparing: Collection[Context] = ()) -> Plan:
    """The second half of `build_plan`, with these blocks recomputed.

    The devices in `sparing` have no room to keep the results of their parameters alone.
    """
    graph, batching, options, findings, offloads = draft
    graph = recompute(graph, blocks, Phase.RECOMPUTE)
    if offloads and graph.has_backward:
        graph = recompute(graph, recast_weights(graph, options), Phase.BACKWARD)
        graph = mark_offloads(graph, options)  # For the cuts, on which the residuals depend.
    graph = choose_residuals(graph, options)
    if offloads:
        graph = mark_offloads(graph, options)
    # Up to here the work has not depended on the number of micro-batches or replicas.
    planner = partial(_plan_turn, together=batching.together)
    work, outputs = stamp(graph, cut_segments(graph, options), batching, options, planner)
    turns = (each.turn for each in work if isinstance(each, Loop))
    findings = tuple(dict.fromkeys(chain(findings, *(turn.findings for turn in turns))))
    copies, whole_step, outputs = insert_copies(graph.inputs, by_start_time(work), outputs)
    setup, step = hoist(graph.inputs, copies, whole_step, outputs, sparing)
    instructions = with_waits(end_lifetimes(graph.inputs, step, outputs))
    plan = Plan(graph.inputs, tuple(setup), tuple(instructions), outputs, options, findings)
    check(plan)
    return plan


def _plan_turn(
    graph: Graph, options: Options, batch: Mapping[Value, int | None], together: int
) -> Plan:
    """Its setup is done before each loop, and so holds only copies."""
    offloads = any(port.value.offload for port in graph.inputs)
    draft = make_draft(Source(graph, options, batch, is_turn=True), offloads=offloads)
    draft = draft._replace(batching=draft.batching._replace(together=together))
    devices = {device for place in draft.graph.places.values() for device in members(place)}
    return finish(draft, draft.chooser().blocks({}), sparing=devices)
