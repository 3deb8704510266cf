"""A report's rows of devices. Where there are many, those that are alike share one."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence

from placement.cost.forecast import Forecast
from placement.cost.transfers import Transfer, largest_first, routes
from placement.devices import Context, Mesh, Replicas, Site, members
from placement.ir.graph import Phase, TensorType

# With more devices than the first, replicas share rows. With more rows than the second, so do any
# devices that hold the same bytes and work as long.
_MOST_DEVICES, MOST_ROWS = 8, 32
_MOST_RANGES = 6


class Rows:
    """The fullest device of each row stands for the row.

    Attributes:
        names: The name of each row, in order, by the device that stands for it.
        of: For every device, the one that stands for its row.
    """

    def __init__(self, forecast: Forecast) -> None:
        self._members = {
            max(alike, key=lambda device: forecast.peaks[device].total()): alike
            for alike in _alike(forecast)
        }
        self.names = {device: _name(alike) for device, alike in self._members.items()}
        self.of = {each: device for device, alike in self._members.items() for each in alike}

    @property
    def note(self) -> str:
        """How to read the rows, if any is for several devices."""
        if len(self.names) == len(self.of):
            return ""
        note = "A row for several devices has the figures of the fullest, and the copies of all."
        for device, alike in self._members.items():
            if len(_ranges(alike)) > 1:
                note += f" {self.names[device]} is {spelled(alike)}."
        return note

    def name(self, device: Context) -> str:
        """That of the device's row."""
        return self.names[self.of[device]]

    def shown_for(self, site: Site) -> list[Context]:
        """Those of a site's devices that stand for rows."""
        return [device for device in members(site) if device in self.names]

    def listing(self, transfers: Sequence[Transfer]) -> list[Transfer]:
        """As `between`, but an all-reduce stays one transfer among its replicas."""
        direct = self.between(each for each in transfers if each.among is None)
        return largest_first([*direct, *(each for each in transfers if each.among)])

    def between(self, transfers: Iterable[Transfer]) -> list[Transfer]:
        """The transfers, added up by the rows of their ends. Both may be in one row."""
        times = Counter[tuple[str, Context, Context, Phase, TensorType]]()
        for each, source, destination, count in routes(transfers, self.of.__getitem__):
            times[each.tensor, source, destination, each.phase, each.type] += count
        return largest_first(Transfer(*key, count) for key, count in times.items())


def _alike(forecast: Forecast) -> list[list[Context]]:
    devices = forecast.plan.devices
    # A first replica keeps a row of its own, as it holds the group's inputs and results.
    parts: dict[Context, list[Hashable]] = defaultdict(list)
    if len(devices) > _MOST_DEVICES or any(isinstance(s, Mesh) for s in forecast.plan.sites):
        for place in dict.fromkeys(forecast.source.graph.places.values()):
            if isinstance(place, Replicas):
                for rank, (device, share) in enumerate(
                    zip(place.members, place.shares, strict=True)
                ):
                    parts[device].append((id(place), share, device.device_type, rank == 0))
            else:
                for device in members(place):
                    parts[device].append(place)
    keys: dict[Context, Hashable] = {device: tuple(parts[device]) or device for device in devices}
    if len(sizes := Counter(keys.values())) > MOST_ROWS:
        for device, busy in forecast.timeline.busy.items():
            if sizes[keys[device]] == 1:
                keys[device] = device.device_type, forecast.peaks[device].total(), f"{busy:.3g}"
    return _grouped(keys)


def _grouped(keys: Mapping[Context, Hashable]) -> list[list[Context]]:
    groups = defaultdict(list)
    for device, key in keys.items():
        groups[key].append(device)
    return list(groups.values())


def spelled(devices: Iterable[Context]) -> str:
    """Devices for a sentence, as a few runs of numbers."""
    ranges = _ranges(sorted(devices))
    return ", ".join(ranges[:_MOST_RANGES]) + ", ..." * (len(ranges) > _MOST_RANGES)


def _name(devices: Sequence[Context]) -> str:
    ranges = _ranges(devices)
    return ranges[0] if len(ranges) == 1 else f"{devices[0]} +{len(devices) - 1:,}"


def _ranges(devices: Sequence[Context]) -> list[str]:
    """The devices as runs of numbers, such as `gpu(1..7)` or `gpu(0..7, process=1..3)`."""
    owners = defaultdict(list)
    for (process, kind), own in itertools.groupby(devices, lambda d: (d.process, d.device_type)):
        for numbers in _runs(device.device_id for device in own):
            owners[kind, numbers].append(process)
    return [
        f"{kind}({numbers})" if some == "0" else f"{kind}({numbers}, process={some})"
        for (kind, numbers), processes in owners.items()
        for some in _runs(processes)
    ]


def _runs(numbers: Iterable[int]) -> list[str]:
    together = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    runs = ([number for _, number in pairs] for _, pairs in together)
    return [f"{run[0]}..{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
