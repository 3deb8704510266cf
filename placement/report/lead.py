"""A report's first lines: how long a step takes, whether it fits, and what dominates."""

from collections.abc import Iterator

from placement.cost.topology import device_in
from placement.devices import Context
from placement.report.causes import causes
from placement.report.summary import Summary
from placement.util.text import duration, size


def headline(summary: Summary) -> str:
    """The step's time, and whether it fits if the devices' memory is known."""
    forecast, devices = summary.forecast, summary.devices
    where = f"{len(devices):,} devices" if len(devices) != 1 else next(iter(devices))
    time = f"{duration(forecast.step_seconds)} on {where}"
    if forecast.overflows:
        return f"{summary.step} does not fit in memory; it would take {time}"
    is_known = devices and all(_capacity(summary, device) for device in summary.rows.names)
    return f"{summary.step} takes {time}{', and fits in memory' if is_known else ''}"


def sentences(summary: Summary) -> list[str]:
    """What to know next."""
    if not summary.devices:
        return []
    return [_time(summary), _memory(summary), " ".join(_speed(summary))]


def _time(summary: Summary) -> str:
    forecast, busy = summary.forecast, summary.forecast.timeline.busy
    device = max(busy, key=busy.__getitem__)
    whole = forecast.step_seconds or 1.0
    shares = [f"{n / whole:.0%} {cause}" for cause, n in causes(forecast, device).items()]
    listed = ", ".join(each for each in shares if not each.startswith("0%")) or "none"
    return f"Time on {_subject(summary, device, 'busiest')}: {listed}."


def _memory(summary: Summary) -> str:
    def fullness(device: Context) -> tuple[float, int]:
        held, capacity = summary.devices[device].peak.total(), _capacity(summary, device)
        return held / capacity if capacity else 0.0, held

    device = max(summary.rows.names, key=fullness)
    peak, capacity = summary.devices[device].peak, _capacity(summary, device)
    needs = size(peak.total()) + (f" of {size(capacity)} usable" if capacity else "")
    most = "".join(f", {n / peak.total():.0%} of it {kind}" for kind, n in peak.most_common(1) if n)
    return f"Memory on {_subject(summary, device, 'fullest')}: {needs}{most}."


def _speed(summary: Summary) -> Iterator[str]:
    forecast = summary.forecast
    yield f"Speed: {forecast.mfu:.1%} of the peak FLOP rate (MFU)."
    if (alone := forecast.single_device) and alone.overflow:
        yield f"{alone.device} alone would need {size(alone.overflow[0])}."
    elif alone:
        yield f"{alone.device} alone would take {duration(alone.step_seconds)}."


def _subject(summary: Summary, device: Context, superlative: str) -> str:
    name = summary.rows.name(device)
    name = name if name == str(device) else f"each of {name}"
    return f"{name}, the {superlative}" if len(summary.rows.names) > 1 else name


def _capacity(summary: Summary, device: Context) -> int | None:
    return device_in(summary.forecast.topology, device).memory_bytes
