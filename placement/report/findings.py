"""What a forecast has to tell the user.

A rule is a function in `_RULES`. It yields findings, each with the seconds of a step at stake.
"""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeAlias

from placement.compiler.plan import Copy, Run
from placement.compiler.room import room_in_batch
from placement.compiler.sharding.local import Collective
from placement.cost.collectives import Fabric, rings
from placement.cost.forecast import Forecast
from placement.cost.kernels import unknown_costs
from placement.cost.simulation import copy_seconds
from placement.cost.timeline import Activity
from placement.cost.topology import device_in, host_of
from placement.cost.transfers import Transfer, volume
from placement.devices import Context, Mesh, Replicas, Site, members
from placement.errors import Finding, listed
from placement.ir.graph import Phase, Role, Value
from placement.ir.sharding import MODEL
from placement.report.attention import plain_attention
from placement.report.folding import fold_names
from placement.report.overflow import out_of_memory
from placement.report.rows import Rows, spelled
from placement.util.text import duration, size

_Costed: TypeAlias = Iterator[tuple[float, Finding]]

# A smaller ratio of times is within the error of any forecast.
_NOTICEABLE = 1.05
_IDLE, _UNEVEN = 0.4, 1.25
_MICROBATCHES = (4, 8)
# These say only that all is well. Programs may look for them, but people are not shown them.
ALL_IS_WELL = frozenset({"not_dispatch_bound"})


def findings_of(forecast: Forecast, others: Iterable[Finding] = ()) -> list[Finding]:
    """The findings, most costly first. `others` have no cost in time, and keep their order."""
    # Guessed roles are usually right, so they come last.
    found = [(-float(finding.kind == "assumed_roles"), finding) for finding in others]
    found += [costed for rule in _RULES for costed in rule(forecast)]
    return [finding for _, finding in sorted(found, key=lambda costed: -costed[0])]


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
    by_name = defaultdict(list)
    for transfer in forecast.transfers:
        by_name[transfer.tensor].append(transfer)
    alike = {
        name: [each for one in names for each in by_name[one]]
        for name, names in fold_names(by_name).items()
    }
    seconds = {name: _seconds(forecast, transfers) for name, transfers in alike.items()}
    if costliest := sorted(alike, key=lambda name: -seconds[name])[:3]:
        tensors = (f"{n!r} ({size(volume(alike[n]))}, {duration(seconds[n])})" for n in costliest)
        rest = len(alike) - len(costliest)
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
    readers: dict[tuple[Site, Value], set[Context]] = defaultdict(set)
    for copy in plan.step:
        if isinstance(copy, Copy) and not copy.offloads:
            for value in filter(weights.__contains__, copy.inputs):
                readers[copy.source, value].update(members(copy.device))
    places = {frozenset(members(each)) for each in set(forecast.source.graph.places.values())}
    names: dict[tuple[Site, frozenset[Context], str], dict[str, None]] = defaultdict(dict)
    for (home, value), those in readers.items():
        if value in read_at_home or those not in places:
            fix = "Several devices read {it}; to spare that, map their groups to the same place."
        else:
            fix = "Only {readers} reads {it}, so tag {it} with the reader's group."
        names[home, frozenset(those), fix][value.name] = None

    by_name = defaultdict(list)
    for transfer in forecast.transfers if names else ():
        by_name[transfer.tensor].append(transfer)
    for (home, others, fix), named in names.items():
        owners = set(members(home))
        # A weight's gradient comes back under the same name.
        moved = [
            each
            for name in named
            for each in by_name[name]
            if not owners.isdisjoint((each.source, each.destination))
            and not others.isdisjoint((each.source, each.destination))
        ]
        seconds, to = _seconds(forecast, moved), spelled(others)
        noun, verb, it = (
            ("weight", "crosses", "it") if len(named) == 1 else ("weights", "cross", "them")
        )
        message = (
            f"The {noun} {listed(named, 3)} {verb} from {spelled(owners)} to {to} at every step, "
            f"which moves {size(volume(moved))} and takes {duration(seconds)}. "
            f"{fix.format(it=it, readers=to)}"
        )
        yield seconds, Finding("weight_crosses", message)


def _forced_reshards(forecast: Forecast) -> _Costed:
    forced = [each for each in forecast.collectives if each.is_forced]
    nbytes = sum(each.nbytes for each in forced)
    if nbytes > (_NOTICEABLE - 1) * sum(each.nbytes for each in forecast.collectives):
        names, axes = fold_names(e.tensor for e in forced), {a for e in forced for a in e.axes}
        fix = "Avoid slicing, sorting or reshaping along a sharded axis there, or shard another."
        if any(each.kind == "stays_whole" for each in forecast.plan.findings):
            fix = "Start with the axis whose size does not divide the arrays."
        message = (
            f"{size(nbytes)} a step is gathered or resharded over {listed(sorted(axes))} for "
            f"{listed(names, 3)}, where an operation cannot work on the shards that it is given. "
        ) + fix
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
        devices = spelled({device for mesh in meshes for device in mesh.devices})
        message = (
            f"The 'model' axis on {devices} crosses hosts, so each layer waits for the "
            f"network: {duration(seconds)} a step. {_into_a_host(forecast, meshes[0])}"
        )
        yield seconds, Finding("model_axis_crosses_hosts", message)


def _into_a_host(forecast: Forecast, mesh: Mesh) -> str:
    """How to keep each ring of the mesh's `model` axis within a host."""
    together = math.gcd(*Counter(host_of(forecast.topology, d) for d in mesh.devices).values())
    if together == 1:
        return "No size would keep it within a host: use stages or 'fsdp' between these devices."
    ways = []
    if [axis for axis, count in mesh.shape.items() if count > 1][-1] != MODEL:
        ways.append("the last axis")
    if together % mesh.shape[MODEL]:
        ways.append(f"a size that divides {together}, to stay within a host")
    return f"Make 'model' {' and '.join(ways)}." if ways else "List the devices host by host."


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
    idlest, busiest = (pick(sorted(working), key=busy.__getitem__) for pick in (min, max))
    if 1 - busy[idlest] < _IDLE:
        return
    rows = Rows(forecast)
    message = f"{rows.name(idlest)} idles {1 - busy[idlest]:.0%} of the time"
    if busy[busiest] > _UNEVEN * busy[idlest]:
        message += f", against {1 - busy[busiest]:.0%} for {rows.name(busiest)}"
    saved, advice = _more_microbatches(forecast)
    message += f". {advice}"
    if not saved and all(device_in(forecast.topology, each).cores for each in working):
        message += " These devices share their cores, and a large operator uses them all."
    yield saved, Finding("idle_device", message)


def _more_microbatches(forecast: Forecast) -> tuple[float, str]:
    """The seconds that more micro-batches would save, and a sentence."""
    now, step = forecast.plan.options.microbatches, forecast.step_seconds
    seconds = functools.cache(forecast.seconds_with_microbatches)
    counts = [count for count in _MICROBATCHES if count > 2 * now] + [2 * now]
    no_help = 0.0, "More micro-batches would not help."
    if _NOTICEABLE * min(map(seconds, counts)) > step:
        return no_help
    room = room_in_batch(forecast.source)
    if room.obstacle or room.microbatches <= now:
        return 0.0, room.obstacle or "The batch has too few rows for more micro-batches."
    count = min((min(each, room.microbatches) for each in counts), key=seconds)
    if _NOTICEABLE * seconds(count) > step:
        return no_help
    caveat = ", but BatchNorm would see each part's statistics" * room.has_batch_norm
    return step - seconds(count), (
        f"With {count} micro-batches a step would take about {duration(seconds(count))}, "
        f"{step / seconds(count):.2f} times as fast{caveat}."
    )


def _dispatch(forecast: Forecast) -> _Costed:
    if len(forecast.plan.devices) < 2:
        return
    held_up = forecast.timeline.critical_seconds[Activity.DISPATCH]
    share = f"{duration(held_up)} of the step's {duration(forecast.step_seconds)}"
    if _is_dispatch_bound(forecast):
        options, places = forecast.plan.options, set(forecast.source.graph.places.values())
        parts = ", fewer micro-batches" * (options.microbatches > 1)
        parts += ", no limit on bulk" * bool(options.bulk_forward or options.bulk_backward)
        if any(isinstance(place, Replicas) for place in places):
            parts += ", a mesh with a 'data' axis in place of replicas"
        message = (
            f"Dispatch is the bottleneck: the host takes {share} to launch the work. "
            f"A larger batch{parts} or fewer {'cuts' if len(places) > 1 else 'devices'} would help."
        )
        yield held_up, Finding("dispatch_bound", message)
    else:
        message = f"Dispatch is not the bottleneck ({share}), so threads will not help."
        yield 0.0, Finding("not_dispatch_bound", message)


def _is_dispatch_bound(forecast: Forecast) -> bool:
    return forecast.timeline.critical_seconds[Activity.DISPATCH] > forecast.step_seconds / 2


def _seconds(forecast: Forecast, transfers: Sequence[Transfer]) -> float:
    """The time for which these transfers occupy their links, one after another.

    The devices of a mesh receive their pieces side by side, and so do replicas in an all-reduce.
    """
    received: dict[Context, float] = defaultdict(float)
    for each in transfers:
        times = each.times // len(each.among.members) if each.among else each.times
        one = copy_seconds(forecast.topology, each.source, each.destination, each.size)
        received[each.destination] += times * one
    longest: dict[Context, float] = defaultdict(float)
    for device, seconds in received.items():
        peer = forecast.plan.peers[device]
        longest[peer] = max(longest[peer], seconds)
    return sum(longest.values())


def _unknown_cost(forecast: Forecast) -> _Costed:
    if not forecast.timed:
        yield from ((0.0, finding) for finding in unknown_costs(forecast.source.graph))


_RULES: Sequence[Callable[[Forecast], _Costed]] = (
    out_of_memory,
    _slower_than_one_device,
    _crossing_weights,
    _forced_reshards,
    _model_axis_across_hosts,
    _idle_device,
    _dispatch,
    _unknown_cost,
    plain_attention,
)
