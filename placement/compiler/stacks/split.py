"""Pass: spread stacks over places. It comes before untagged work is given its own."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from placement.compiler.stacks.analysis import Analysis, analyse
from placement.compiler.stacks.layers import by_layer
from placement.compiler.stacks.passages import Web
from placement.compiler.stacks.seeds import spread_by_slices
from placement.compiler.stacks.splitter import Forms, Splitter
from placement.compiler.stacks.spread import Spread
from placement.errors import Finding, listed
from placement.ir.graph import Alias, Graph, Node, Origin, Value
from placement.ir.primitives import PRODUCTS
from placement.util.text import size


class SplitStacks(NamedTuple):
    """The new graph, and the form in which it has each of the old one's ports."""

    graph: Graph
    inputs: Forms
    outputs: Forms
    findings: Sequence[Finding] = ()


def split_stacks(
    graph: Graph,
    tagged: Mapping[Value, Spread],
    data: Collection[Value],
    wanted: Forms = (),
    streamed: Mapping[Value, int] = {},
) -> SplitStacks:
    """The graph with each spread port as several, and the work on a share at that share's place.

    Args:
        tagged: The inputs that the user has spread.
        data: The inputs that are no stacks of layers, however they are sliced.
        wanted: The outputs' forms, if they are not left to the rules.
        streamed: The inputs that, if they are stacks, are to have a share for each layer, with
            the number of shares that each comes in.
    """
    web, seeds = Web(graph), dict(tagged)
    for port in graph.inputs:
        is_free = not port.place and port.value not in seeds and port.value not in data
        if is_free and (found := spread_by_slices(web, port.value)):
            seeds[port.value] = found
    seeds = by_layer(web, seeds, streamed) if streamed else seeds
    seeds |= {port.value: form for port, form in zip(graph.outputs, wanted, strict=False) if form}
    if not seeds:
        return SplitStacks(graph, [None] * len(graph.inputs), [None] * len(graph.outputs))

    analysis = analyse(graph, web, seeds)
    inputs = [analysis.spreads.get(port.value) for port in graph.inputs]
    outputs = wanted or [
        analysis.spreads.get(port.value) if port.replaces is None else inputs[port.replaces]
        for port in graph.outputs
    ]
    splitter = Splitter(graph, analysis)
    split = splitter.split(inputs, outputs)
    firsts = list(itertools.accumulate(map(port_count, inputs), initial=0))
    aliases = (
        None if port.replaces is None else Alias("input", firsts[port.replaces] + share)
        for port, form in zip(graph.outputs, outputs, strict=True)
        for share in range(port_count(form))
    )
    ports = tuple(port._replace(alias=to) for port, to in zip(split.outputs, aliases, strict=True))
    findings = (*_gathered(splitter.joins), *_unlayered(graph, analysis, tagged))
    return SplitStacks(Graph(split.inputs, split.nodes, ports), inputs, outputs, findings)


def port_count(form: Spread | None) -> int:
    """How many ports hold an array of this form."""
    return len(form.units) if form else 1


def _unlayered(graph: Graph, analysis: Analysis, tagged: Collection[Value]) -> Iterator[Finding]:
    if (
        tagged
        and not analysis.staged
        and not analysis.takers
        and any(n.op.name in PRODUCTS for n in analysis.cuts)
    ):
        names = (port.name for port in graph.inputs if port.value in tagged)
        yield Finding(
            "not_a_stack",
            f"tags spreads the first axis of {listed(names, 3)}, but no scan runs over it, so "
            "single products are cut. For a Python list of layers, give each pattern one group: "
            "{'layers/[0-3]': 'front'}.",
        )


def _gathered(joins: Sequence[Node]) -> Iterator[Finding]:
    by_reader: dict[Origin, list[Value]] = {}
    for node in joins:
        (stack,) = node.outputs
        if stack.type.size > stack.type.shape[node.op.params["dimension"]]:  # Not mere scalars.
            by_reader.setdefault(node.origin, []).append(stack)
    if by_reader:
        stacks = [stack for each in by_reader.values() for stack in each]
        total, names = sum(s.type.nbytes for s in stacks), dict.fromkeys(s.name for s in stacks)
        yield Finding(
            "stack_gathered",
            f"Layers from several groups are put together in one place, {size(total)} of "
            f"{listed(names, 3)}, because the {next(iter(by_reader))} needs them at once. "
            "Give a stack to lax.scan as what it scans over, or slice it at fixed positions, and "
            "spread alike the stacks that are used together.",
        )
