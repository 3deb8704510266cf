"""Finding the batch: which inputs hold it, and along which axis."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping

from placement.core.findings import Finding
from placement.graph.ir import Graph, Node, Phase, Value
from placement.plan.batch.analysis import SUMMED, Analysis, MixesRows, analyse
from placement.plan.batch.axes import Rows


def find_batch(
    graph: Graph, inputs: Mapping[Value, int | None], is_split: Callable[[Node], bool]
) -> tuple[Analysis | None, list[Finding]]:
    """The analysis for the first choice of batch axis that works; `None` if nothing has an axis.

    A finding says when that was not the first choice.

    Args:
        inputs: The values that may hold the batch, with its axis where the user stated it.
    """
    inputs = {v: axis for v, axis in inputs.items() if v.type.shape and v in graph.readers}
    refusal = None
    for seeds, batch, is_guess in _choices(inputs):
        try:
            analysis = analyse(graph, seeds, batch, is_split)
        except MixesRows as error:
            refusal = refusal or error
            continue
        if not is_guess:
            return analysis, []
        if not _is_contracted(analysis):
            assert refusal is not None
            message = (
                f"The inputs are split along axis {next(iter(seeds.values())).axis}, as time-major "
                f"data is. Along axis 0, {refusal.reason}."
            )
            return analysis, [Finding("batch_axis", message)]
    if refusal:
        raise refusal
    return None, []


def _choices(inputs: Mapping[Value, int | None]) -> Iterator[tuple[dict[Value, Rows], int, bool]]:
    """Axis 0 of the main input, and then its other axes, as time-major data needs."""
    if not inputs:
        return
    sizes = Counter(value.type.shape[axis or 0] for value, axis in inputs.items())
    main = max(
        inputs,
        key=lambda v: (
            inputs[v] is not None,
            v.name == "data",
            sizes[v.type.shape[inputs[v] or 0]],
            v.type.size,
        ),
    )
    stated = inputs[main]
    for attempt, axis in enumerate(range(len(main.type.shape)) if stated is None else [stated]):
        batch = main.type.shape[axis]
        axes = {value: axis if at is None else at for value, at in inputs.items()}
        seeds = {v: Rows(at) for v, at in axes.items() if v.type.shape[at : at + 1] == (batch,)}
        if batch > 1 or not attempt:
            yield seeds, batch, attempt > 0
            # Another input may have that size by chance. If not, its readers will cut it anyway.
            if len(seeds) > 1:
                yield {main: seeds[main]}, batch, attempt > 0


def _is_contracted(analysis: Analysis) -> bool:
    """Whether a layer sums over the axis, which shows it to be features and not examples."""
    return any(
        node.phase is Phase.FORWARD
        and node.op.name in ("dot_general", "conv_general_dilated")
        and analysis.labels.get(node.outputs[0]) == SUMMED
        for node in analysis.nodes
    )
