"""What a report says of the host's memory."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from placement.compiler.plan import Copy
from placement.cost.forecast import Forecast
from placement.cost.memory import peaks
from placement.cost.simulation import offload_wait_seconds
from placement.cost.topology import host_of
from placement.cost.transfers import Transfer, host_traffic, tally, volume
from placement.devices import Context
from placement.util.text import duration, size


class Offloaded(NamedTuple):
    """What offloading costs a step.

    Attributes:
        fetches, stores: Between each device and the host's memory beside it.
        streamed_bytes: What GPUs fetch of a CPU device's weights, which is among the transfers.
        held: The most that the host holds for each device.
        host_peak_bytes: The sum of those on the fullest host, with what its CPUs hold for GPUs.
        wait_seconds: The time of the copies that computation does not hide.
    """

    fetches: Sequence[Transfer] = ()
    stores: Sequence[Transfer] = ()
    streamed_bytes: int = 0
    held: Mapping[Context, int] = {}
    host_peak_bytes: int = 0
    wait_seconds: float = 0.0

    def plain(self) -> dict[str, float]:
        """As `Report.to_dict` has it."""
        return {
            "fetched_bytes": volume(self.fetches) + self.streamed_bytes,
            "stored_bytes": volume(self.stores),
            "host_peak_bytes": self.host_peak_bytes,
            "wait_seconds": self.wait_seconds,
        }

    def __str__(self) -> str:
        return (
            f"A step fetches {size(volume(self.fetches) + self.streamed_bytes)} from the host's "
            f"memory and stores {size(volume(self.stores))} there. The host holds at most "
            f"{size(self.host_peak_bytes)}. Computation hides all but "
            f"{duration(self.wait_seconds)} of the copying."
        )


def offloaded(forecast: Forecast) -> Offloaded:
    """The figures of the forecast's plan."""
    plan = forecast.plan
    copies = [each for each in plan.step if isinstance(each, Copy) and each.offloads]
    if not copies and not any(port.value.on_host for port in plan.inputs):
        return Offloaded()
    held = {device: peak.total() for device, peak in peaks(plan, on_host=True).items()}
    has_gpus, hosts = any(device.device_type != "cpu" for device in held), Counter[int]()
    for device, nbytes in held.items():
        own = forecast.peaks[device].total() if has_gpus and device.device_type == "cpu" else 0
        hosts[host_of(forecast.topology, device)] += nbytes + own
    waits = offload_wait_seconds(plan, forecast.timeline)
    return Offloaded(
        *host_traffic(plan.step), volume(tally(copies)), held, max(hosts.values()), waits
    )
