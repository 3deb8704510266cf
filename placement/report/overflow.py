"""Finding that a model does not fit, and those remedies that apply to it."""

import math
from collections.abc import Iterator

from placement.compiler.room import room_in_batch
from placement.cost.forecast import Forecast
from placement.cost.memory import Kind
from placement.devices import Context, Mesh, Replicas, members
from placement.errors import Finding
from placement.ir.graph import Role
from placement.ir.sharding import DATA, bytes_on
from placement.report.rows import spelled
from placement.util.text import size, size_argument


def out_of_memory(forecast: Forecast) -> Iterator[tuple[float, Finding]]:
    """One finding, for the device that is shortest."""
    overflows = forecast.overflows
    if not overflows:
        return
    worst = max(overflows, key=lambda device: overflows[device][0] - overflows[device][1])
    peak, capacity = overflows[worst]
    message = f"{spelled(overflows)} will run out of memory: "
    message += f"{worst if len(overflows) > 1 else 'it'} needs {size(peak)}"
    message += f" and has {size(capacity)}. "
    held, further = _held(forecast, worst), "spread the model further"
    if held < capacity:
        message += f"To lower that, {_either(*_for_batch(forecast, worst), further)}."
    else:
        ways = _either(*_for_weights(forecast, worst), further)
        message += f"Of that, {size(held)} does not depend on the batch: {ways}."
        if peak - held >= capacity and (others := list(_for_batch(forecast, worst))):
            message += f" For the rest, {_either(*others)}."
    yield math.inf, Finding("out_of_memory", message)


def _either(*ways: str) -> str:
    return f"{', '.join(ways[:-1])}, or {ways[-1]}" if len(ways) > 1 else ways[0]


def _held(forecast: Forecast, device: Context) -> int:
    """The part of the device's peak that no smaller batch would lower."""
    plan, peak = forecast.plan, forecast.peaks[device]
    # A parameter's gradient may be summed in float32. Any other gradients are the batch's.
    gradients = sum(
        bytes_on(port.value, port.site) * max(1, 4 // port.value.type.dtype.itemsize)
        for port in plan.inputs
        if port.role is Role.PARAMETER and device in members(port.place or port.site)
    )
    kept = sum(bytes_on(v, site) for v, site in plan.kept.items() if device in members(site))
    held = peak[Kind.PARAMETERS] + peak[Kind.OPTIMIZER_STATE] + min(peak[Kind.COPIES], kept)
    return held + min(peak[Kind.GRADIENTS], gradients)


def _for_weights(forecast: Forecast, device: Context) -> Iterator[str]:
    options, graph = forecast.plan.options, forecast.source.graph
    places = [place for place in set(graph.places.values()) if device in members(place)]
    has_optimizer = forecast.peaks[device][Kind.OPTIMIZER_STATE] > 0
    if any(isinstance(place, Replicas) for place in places):
        yield "make the replicas a mesh with an 'fsdp' axis"
        return
    if any(isinstance(place, Mesh) and place.shape.get(DATA, 1) > 1 for place in places):
        if has_optimizer and not options.shard_optimizer:
            yield "set shard_optimizer"
        yield "turn the 'data' axis into 'fsdp'"
    present = ("optimizer", "parameters") if has_optimizer else ("parameters",)
    kinds = [kind for kind in present if kind not in options.offload]
    if kinds and device.device_type != "cpu":  # A CPU's memory is the host's.
        yield f"set offload={(*options.offload, *kinds)!r}"


def _for_batch(forecast: Forecast, device: Context) -> Iterator[str]:
    options, has_backward = forecast.plan.options, forecast.source.graph.has_backward
    if has_backward and options.recompute != "stage":
        yield f"set memory_limit={size_argument(forecast.overflows[device][1])!r} to recompute"
    room = room_in_batch(forecast.source)
    holds_all = has_backward and options.schedule == "gpipe"
    holds_all |= any(each.kind == "pipeline_barrier" for each in forecast.plan.findings)
    if room.microbatches > options.microbatches and not (room.obstacle or holds_all):
        yield f"use more micro-batches (at most {room.microbatches:,})"
    if room.microbatches > 1:
        yield "use a smaller batch"
