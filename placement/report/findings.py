"""What a forecast has to tell the user.

A rule is a function in `_RULES`. It yields findings, each with the seconds of a step at stake.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeAlias

from placement.compiler.batch.canonical import respell
from placement.compiler.batch.seeds import find_batch
from placement.compiler.plan import Copy, Run
from placement.compiler.sharding.partition import Collective
from placement.compiler.simplify.dce import prune
from placement.cost.collectives import Fabric, rings
from placement.cost.forecast import Forecast
from placement.cost.kernels import unknown_costs
from placement.cost.memory import Kind
from placement.cost.simulation import copy_seconds
from placement.cost.timeline import Activity
from placement.cost.topology import device_in, host_of
from placement.cost.transfers import Transfer, volume
from placement.devices import Context, Mesh, Replicas, members
from placement.errors import Finding, listed
from placement.ir.graph import Graph, Phase, Role, Value
from placement.ir.sharding import MODEL
from placement.report.attention import plain_attention
from placement.util.text import duration, size

_Costed: TypeAlias = Iterator[tuple[float, Finding]]

# A smaller ratio of times is within the error of any forecast.
_NOTICEABLE = 1.05
_IDLE = 0.4
_MICROBATCHES = 8
# These say only that all is well. Programs may look for them, but people are not shown them.
ALL_IS_WELL = frozenset({"not_dispatch_bound"})


def findings_of(forecast: Forecast, others: Iterable[Finding] = ()) -> list[Finding]:
    """The findings, most costly first. `others` have no cost in time, and keep their order."""
    found = [(0.0, finding) for finding in others]
    found += [costed for rule in _RULES for costed in rule(forecast)]
    return [finding for _, finding in sorted(found, key=lambda costed: -costed[0])]


def _out_of_memory(forecast: Forecast) -> _Costed:
    overflows = forecast.overflows
    if not overflows:
        return
    worst = max(overflows, key=lambda device: overflows[device][0] - overflows[device][1])
    peak, capacity = overflows[worst]
    others = [device for device in overflows if device != worst]
    message = (
        f"{worst} will run out of memory: it needs {size(peak)} and has {size(capacity)}. "
        + (f"So will {listed(others)}. " if others else "")
        + _how_to_fit(forecast, worst, capacity)
    )
    yield math.inf, Finding("out_of_memory", message)


def _how_to_fit(forecast: Forecast, device: Context, capacity: int) -> str:
    peak = forecast.peaks[device]
    held = peak[Kind.PARAMETERS] + peak[Kind.OPTIMIZER_STATE]
    held += min(peak[Kind.GRADIENTS], peak[Kind.PARAMETERS])  # Any others are the batch's.
    if held >= capacity:
        ways = "Spread the model further" + ", or offload it" * (not forecast.plan.options.offload)
        return f"{ways}: {size(held)} of that does not depend on the batch."
    if forecast.source.graph.has_backward and forecast.plan.options.memory_limit is None:
        return "Spread the model further, use a smaller batch, or set memory_limit to recompute."
    return "Spread the model further, or use a smaller batch."


def _slower_than_one_device(forecast: Forecast) -> _Costed:
    step, alone = forecast.step_seconds, forecast.single_device
    if not alone or len(forecast.plan.devices) < 2 or step < _NOTICEABLE * alone.step_seconds:
        return
    message = (
        f"This placement is {step / alone.step_seconds:.2f} times as slow as "
        f"{alone.device} alone: {duration(step)} against {duration(alone.step_seconds)}."
    )
    if alone.overflow:
        peak, capacity = alone.overflow
        message += f" But one device would need {size(peak)}, and has {size(capacity)}."
    waits = forecast.timeline.critical_seconds
    message += (
        f" The step waits {duration(waits[Activity.COPY])} for copies and "
        f"{duration(waits[Activity.DISPATCH])} for dispatch."
    )
    by_name = defaultdict(list)
    for transfer in forecast.transfers:
        by_name[transfer.tensor].append(transfer)
    costliest = sorted(by_name, key=lambda name: -_seconds(forecast, by_name[name]))[:3]
    if costliest:
        tensors = (
            f"{name!r} ({size(volume(by_name[name]))}, "
            f"{duration(_seconds(forecast, by_name[name]))})"
            for name in costliest
        )
        rest = len(by_name) - len(costliest)
        message += f" What crosses: {', '.join(tensors)}{f' and {rest:,} more' if rest else ''}."
    yield step - alone.step_seconds, Finding("slower_than_one_device", message)


def _crossing_weights(forecast: Forecast) -> _Costed:
    """One finding for each home of weights and each remedy, however many devices read them."""
    plan = forecast.plan
    weights = {port.value for port in plan.inputs if port.role is Role.PARAMETER}
    read_at_home = {
        value
        for run in plan.step
        if isinstance(run, Run) and run.phase is not Phase.UPDATE
        for value in run.inputs
    }
    readers: dict[tuple[Context, Value], set[Context]] = defaultdict(set)
    for copy in plan.step:
        if isinstance(copy, Copy) and not copy.offloads:
            for value in filter(weights.__contains__, copy.inputs):
                readers[members(copy.source)[0], value].update(members(copy.device))
    names: dict[tuple[Context, frozenset[Context], str], dict[str, None]] = defaultdict(dict)
    for (home, value), those in readers.items():
        if value in read_at_home or len(those) > 1:
            fix = "Several devices read {it}; to spare that, put the readers on one."
        else:
            fix = "Only {readers} reads {it}, so tag {it} with the reader's group."
        names[home, frozenset(those), fix][value.name] = None

    by_name = defaultdict(list)
    for transfer in forecast.transfers if names else ():
        by_name[transfer.tensor].append(transfer)
    for (home, others, fix), named in names.items():
        # A weight's gradient comes back under the same name.
        moved = [
            each
            for name in named
            for each in by_name[name]
            if home in (each.source, each.destination)
            and not others.isdisjoint((each.source, each.destination))
        ]
        seconds, to = _seconds(forecast, moved), listed(sorted(others), 2)
        noun, verb, it = (
            ("weight", "crosses", "it") if len(named) == 1 else ("weights", "cross", "them")
        )
        message = (
            f"The {noun} {listed(named, 3)} {verb} from {home} to {to} at every step, which moves "
            f"{size(volume(moved))} and takes {duration(seconds)}. {fix.format(it=it, readers=to)}"
        )
        yield seconds, Finding("weight_crosses", message)


def _forced_reshards(forecast: Forecast) -> _Costed:
    forced = [each for each in forecast.collectives if each.is_forced]
    nbytes = sum(each.nbytes for each in forced)
    if nbytes > (_NOTICEABLE - 1) * sum(each.nbytes for each in forecast.collectives):
        names, axes = dict.fromkeys(e.tensor for e in forced), {a for e in forced for a in e.axes}
        message = (
            f"{size(nbytes)} a step is gathered or resharded over {listed(sorted(axes))} for "
            f"{listed(names, 3)}, where an operation cannot work on the shards that it is given. "
            "Check the annotations there, or avoid slicing, sorting or reshaping across that axis."
        )
        yield (
            _collective_seconds(forecast, lambda mesh, each: each.is_forced),
            Finding("forced_reshard", message),
        )


def _model_axis_across_hosts(forecast: Forecast) -> _Costed:
    topology = forecast.topology
    meshes = [
        mesh
        for mesh in dict.fromkeys(e.mesh for e in forecast.collectives if MODEL in e.axes)
        if any(len({host_of(topology, d) for d in ring}) > 1 for ring in rings(mesh, (MODEL,)))
    ]
    if meshes:
        seconds = _collective_seconds(
            forecast, lambda mesh, e: mesh == meshes[0] and MODEL in e.axes
        )
        message = (
            f"The 'model' axis of {listed(meshes, 2)} crosses hosts, so each layer waits for the "
            f"network: {duration(seconds)} a step. Make 'model' the last axis, and no larger than "
            "a host."
        )
        yield seconds, Finding("model_axis_crosses_hosts", message)


def _collective_seconds(forecast: Forecast, counts: Callable[[Mesh, Collective], bool]) -> float:
    fabric = Fabric(forecast.topology)
    return sum(
        fabric.seconds(each, run.device)
        for run in forecast.plan.step
        if isinstance(run, Run) and isinstance(run.device, Mesh)
        for each in run.collectives
        if counts(run.device, each)
    )


def _idle_device(forecast: Forecast) -> _Costed:
    plan = forecast.plan
    working = {plan.leaders[run.device][0] for run in plan.step if isinstance(run, Run)}
    if len(working) < 2 or _is_dispatch_bound(forecast):
        return
    busy = forecast.timeline.busy
    device = min(sorted(working), key=busy.__getitem__)
    if 1 - busy[device] < _IDLE:
        return
    saved, advice = _more_microbatches(forecast)
    message = f"{device} idles {1 - busy[device]:.0%} of the time. {advice}"
    if not saved and all(device_in(forecast.topology, each).cores for each in working):
        message += " These devices share their cores, and a large operator uses them all."
    yield saved, Finding("idle_device", message)


def _more_microbatches(forecast: Forecast) -> tuple[float, str]:
    """The seconds that more micro-batches would save, and a sentence."""
    now, step = forecast.plan.options.microbatches, forecast.step_seconds
    count = max(_MICROBATCHES, 2 * now)
    seconds, caveat = forecast.seconds_with_microbatches(count), "."
    if _NOTICEABLE * seconds <= step:
        graph = respell(prune(forecast.source.graph))
        analysis, _ = find_batch(graph, forecast.source.batch, lambda node: True)
        if analysis is None:
            return 0.0, "No input has a batch to split into micro-batches."
        for mixing in analysis.mixing.values():
            return 0.0, f"Micro-batches would wait for each other, because {mixing.reason}."
        most = _fewest_rows(graph, analysis.batch)
        if most <= now:
            return 0.0, "The batch has too few rows for more micro-batches."
        if most < count:
            count, seconds = most, forecast.seconds_with_microbatches(most)
        if analysis.normalizers:
            caveat = ", but BatchNorm would see each part's statistics."
    if _NOTICEABLE * seconds > step:
        return 0.0, (
            f"{count} micro-batches would not help: a step would take about {duration(seconds)}."
        )
    return step - seconds, (
        f"With {count} micro-batches a step would take about {duration(seconds)}, "
        f"{step / seconds:.2f} times as fast{caveat}"
    )


def _fewest_rows(graph: Graph, batch: int) -> int:
    """The rows that the replica with the least share has."""
    replicas = (place for place in set(graph.places.values()) if isinstance(place, Replicas))
    least = min((min(each.shares) / sum(each.shares) for each in replicas), default=1)
    return int(batch * least + 1e-9)


def _dispatch(forecast: Forecast) -> _Costed:
    if len(forecast.plan.devices) < 2:
        return
    held_up = forecast.timeline.critical_seconds[Activity.DISPATCH]
    share = f"{duration(held_up)} of the step's {duration(forecast.step_seconds)}"
    if _is_dispatch_bound(forecast):
        parts = ", fewer micro-batches" if forecast.plan.options.microbatches > 1 else ""
        message = (
            f"Dispatch is the bottleneck: devices wait for the host for {share}. "
            f"A larger batch{parts} or fewer cuts would help."
        )
        yield held_up, Finding("dispatch_bound", message)
    else:
        message = f"Dispatch is not the bottleneck ({share}), so threads will not help."
        yield 0.0, Finding("not_dispatch_bound", message)


def _is_dispatch_bound(forecast: Forecast) -> bool:
    return forecast.timeline.critical_seconds[Activity.DISPATCH] > forecast.step_seconds / 2


def _seconds(forecast: Forecast, transfers: Sequence[Transfer]) -> float:
    """The time for which these transfers occupy their links, one after another."""
    return sum(
        (each.times // len(each.among.members) if each.among else each.times)  # Side by side.
        * copy_seconds(forecast.topology, each.source, each.destination, each.size)
        for each in transfers
    )


def _unknown_cost(forecast: Forecast) -> _Costed:
    if not forecast.timed:
        yield from ((0.0, finding) for finding in unknown_costs(forecast.source.graph))


_RULES: Sequence[Callable[[Forecast], _Costed]] = (
    _out_of_memory,
    _slower_than_one_device,
    _crossing_weights,
    _forced_reshards,
    _model_axis_across_hosts,
    _idle_device,
    _dispatch,
    _unknown_cost,
    plain_attention,
)
