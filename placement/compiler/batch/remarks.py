"""What the user should know about a split of the batch."""

from collections.abc import Iterator

from placement.compiler.batch.analysis import Analysis
from placement.compiler.batch.axes import Rows
from placement.compiler.pipeline.stages import LAYERS
from placement.devices import Mesh, Place, Replicas, members
from placement.errors import BATCH_NORM_PER_PART, Finding, listed
from placement.ir import per_part, primitives
from placement.ir.graph import Graph, Phase, Value
from placement.ir.sharding import DATA, FSDP, ways
from placement.util.text import size


def remarks(graph: Graph, analysis: Analysis, microbatches: int) -> list[Finding]:
    """The findings about this analysis of the graph."""
    findings = []
    if analysis.normalizers:
        names = listed(dict.fromkeys(each.name or each.source for each in analysis.normalizers))
        message = (
            f"The batch is split, so BatchNorm ({names}) normalises each part by that part's own "
            "statistics, and training will differ from that on the whole batch."
        )
        findings.append(Finding(BATCH_NORM_PER_PART, message))
    if calls := dict.fromkeys(_per_part_calls(analysis)):
        message = (
            f"Each part of the batch goes through per_part ({listed(calls)}) by itself. If that "
            "function mixes rows, the answer depends on how the batch is split."
        )
        findings.append(Finding("per_part", message))
    if analysis.mixing:
        findings.append(_joined(graph, analysis, microbatches))
    findings += _after_the_gradient(graph, analysis)
    busy = {node.place for node in analysis.nodes}
    busy.update(n.place for loop in analysis.loops for n in primitives.every_node(loop.bodies[0]))
    for place in dict.fromkeys(n.place for n in graph.nodes if n.phase is Phase.FORWARD):
        if isinstance(place, Replicas) and place not in busy:
            message = (
                f"Nothing on the replicas {listed(place.members, 4)} works on the batch, so they "
                "gain nothing."
            )
            findings.append(Finding("idle_replicas", message))
    asked = microbatches * max((_batch_shards(place) for place in busy if place), default=0)
    if analysis.batch < asked:
        message = (
            f"The batch has {analysis.batch:,} rows, too few for {asked:,} parts, so it runs on "
            "fewer."
        )
        findings.append(Finding("short_batch", message))
    return findings


def _batch_shards(place: Place) -> int:
    return ways((DATA, FSDP), place.shape) if isinstance(place, Mesh) else len(members(place))


def _per_part_calls(analysis: Analysis) -> Iterator[str]:
    for node, split in analysis.nodes.items():
        if node.op.name in per_part.NAMES:
            yield node.origin.source or node.origin.name
        for inner in split.bodies:
            yield from _per_part_calls(inner)


def _joined(graph: Graph, analysis: Analysis, microbatches: int) -> Finding:
    """What it costs that some work mixes rows."""
    split = {value for node in analysis.nodes for value in node.outputs}
    tainted = {value for node in analysis.mixing for value in node.outputs}
    joined, whole = set[Value](), 0
    for node in graph.nodes:
        follows = node.phase is not Phase.UPDATE and not tainted.isdisjoint(node.inputs)
        if node not in analysis.nodes and (follows or node in analysis.mixing):
            tainted.update(node.outputs)
            whole += primitives.flops(node)
            joined.update(v for v in node.inputs if isinstance(analysis.labels.get(v), Rows))
    share = whole / max(1, sum(map(primitives.flops, graph.nodes)))
    first, *others = dict.fromkeys(error.reason for error in analysis.mixing.values())
    message = f"Some work needs the whole batch, because {first}"
    message += f" (and so does work in {len(others)} more places). " if others else ". "
    message += (
        f"The answer is exact, but {size(sum(value.type.nbytes for value in joined & split))} of "
        f"rows are joined, and {share:.0%} of the FLOPs are not split."
    )
    if microbatches > 1:
        message += (
            " Every micro-batch must come that far before any goes on, and is held till then."
        )
    if any(node.origin.source for node in analysis.mixing):  # A symbol has no lines to wrap.
        message += " If each part may go alone, use pl.per_part."
    return Finding("joined_batch", message)


def _after_the_gradient(graph: Graph, analysis: Analysis) -> Iterator[Finding]:
    """The update is never split. One number a row, such as a loss, costs too little to tell of."""
    rows = {
        value
        for value, label in analysis.labels.items()
        if isinstance(label, Rows) and value.type.size > analysis.batch
    }
    made = {value for node in analysis.nodes for value in node.outputs}
    joined, costly = set[Value](), []
    for node in graph.nodes if analysis.nodes else ():
        if node.phase is Phase.UPDATE and (read := rows.intersection(node.inputs)):
            rows.update(node.outputs)
            joined |= read & made
            if read & made or node.op.name in LAYERS:
                costly.append(node)
    if costly:
        share = sum(map(primitives.flops, costly)) / max(1, sum(map(primitives.flops, graph.nodes)))
        message = (
            f"Work that follows the last gradient runs on the whole batch, as {costly[0].origin} "
            f"does. The answer is exact, but {size(sum(value.type.nbytes for value in joined))} "
            f"of rows are joined for it, and {share:.0%} of the FLOPs are not split. Compute a "
            "metric inside the function that is differentiated, or in a step of its own."
        )
        yield Finding("after_gradient", message)
