"""The report of a plan."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

from rich.console import RenderableType

from placement.compiler.lower.unrolling import unrolled
from placement.compiler.plan import HOST
from placement.cost.collectives import Traffic
from placement.cost.fitting.fit import fit_plan
from placement.cost.forecast import Forecast
from placement.cost.memory import Kind
from placement.cost.topology import TopologyLike, as_topology, device_in
from placement.cost.transfers import Transfer, host_traffic, routes
from placement.options import plain_options
from placement.report import text
from placement.report.html.render import framed, page
from placement.report.loops import turns_of
from placement.report.summary import Summary, summarise
from placement.report.times import assumption, plain_times
from placement.report.trace import chrome_trace
from placement.runtime.absent import Compiler
from placement.runtime.stopwatch import time_segments

FORMAT = 1


class Report:
    """What one step of a placed model costs: its time, the bytes moved, and each device's memory.

    `Executor.report` and `cost_report` make one. Print it for tables, or call `to_dict`.
    """

    _compiles = False

    def __init__(self, forecast: Forecast, compiles: bool = False) -> None:
        self._forecast, self._compiles = forecast, compiles
        for device in forecast.plan.devices:
            device_in(forecast.topology, device)

    @functools.cached_property
    def _summary(self) -> Summary:
        return summarise(self._forecast)

    @property
    def step_seconds(self) -> float:
        """The predicted time of a step."""
        return self._forecast.step_seconds

    def on(self, topology: TopologyLike) -> "Report":
        """The same report for other machines: a `Topology`, a preset's name or a file's path."""
        machines = as_topology(topology, self._forecast.plan.devices)
        report = Report(dataclasses.replace(self._forecast, topology=machines))
        return report.compiled() if self._compiles else report

    def compiled(self) -> "Report":
        """The same report, with XLA's own scratch memory and collectives in place of estimates.

        Each distinct segment is compiled for the topology's devices, which need not exist. GPUs
        need the `cuda` extra. Under a `memory_limit`, the plan is fitted to XLA's figures.
        """
        forecast, measured = self._forecast, Compiler(self._forecast.topology).measured
        if forecast.source.options.memory_limit is None:
            plan = measured(forecast.plan)
        else:
            plan = unrolled(fit_plan(forecast.source, measured, advises=True))
        return Report(dataclasses.replace(forecast, plan=plan), compiles=True)

    def timed(self) -> "Report":
        """The same report, with each segment compiled and timed here, on made-up inputs.

        The devices must exist, and have room for the model.
        """
        return Report(dataclasses.replace(self._forecast, timed=time_segments))

    def to_dict(self) -> dict[str, Any]:
        """The figures as plain data, which is also the JSON of `placement report`."""
        summary, busy = self._summary, self._forecast.timeline.busy
        host = summary.offloaded
        return {
            "format": FORMAT,
            "transfers": _entries(summary.transfers, host.fetches, host.stores),
            "setup_transfers": _entries(summary.setup, *host_traffic(self._forecast.plan.setup)),
            "collectives": [_collective(each) for each in self._forecast.collectives],
            "basis": "compiled" if self._forecast.plan.is_compiled else "estimated",
            "mfu": self._forecast.mfu,
            "totals": summary.totals._asdict(),
            "devices": {
                str(device): {
                    "parameter_bytes": load.parameter_bytes,
                    "peak_bytes": load.peak.total(),
                    "peak_bytes_by_kind": {kind.name.lower(): load.peak[kind] for kind in Kind},
                    "host_peak_bytes": host.held.get(device, 0),
                    "flops": load.flops,
                    "busy_share": busy[device],
                    "idle_share": 1 - busy[device],
                }
                for device, load in summary.devices.items()
            },
            "offload": host.plain(),
            **plain_times(self._forecast),
            "loops": [turn._asdict() for turn in turns_of(self._forecast)],
            "options": plain_options(summary.options),
            "findings": [finding._asdict() for finding in summary.findings],
        }

    def to_html(self) -> str:
        """The report as one web page, with pictures. It needs no other file and no network."""
        return page(self._summary)

    def to_trace(self) -> dict[str, Any]:
        """The predicted timeline as a Chrome trace. Save it with `json.dump`, for Perfetto."""
        plan, timeline = self._forecast.plan, self._forecast.timeline
        title = f"Predicted on {assumption(self._forecast)}"
        return chrome_trace(title, plan.step, timeline.spans, timeline.critical_path)

    def _repr_html_(self) -> str:
        return framed(self.to_html())

    def __rich__(self) -> RenderableType:
        return text.Page(self._summary)

    def __repr__(self) -> str:
        return text.render(self)


def _entries(
    transfers: Iterable[Transfer], fetches: Iterable[Transfer], stores: Iterable[Transfer]
) -> list[dict[str, Any]]:
    """One for each tensor and pair of devices, largest first."""
    name = functools.cache(str)
    ends = [
        *routes(transfers, name),
        *((each, HOST, name(each.destination), each.times) for each in fetches),
        *((each, name(each.source), HOST, each.times) for each in stores),
    ]
    entries: list[dict[str, Any]] = [
        {
            "tensor": transfer.tensor,
            "src": source,
            "dst": target,
            "phase": transfer.phase.value,
            "shape": list(transfer.type.shape),
            "dtype": name(transfer.type.dtype),
            "count": times,
            "bytes": times * transfer.size,
        }
        for transfer, source, target, times in ends
    ]
    return sorted(entries, key=lambda entry: -entry["bytes"])


def _collective(each: Traffic) -> dict[str, Any]:
    return {
        "kind": each.kind,
        "group": each.group,
        "mesh": str(each.mesh),
        "axes": list(each.axes),
        "tensor": each.tensor,
        "phase": each.phase.value,
        "count": each.times,
        "bytes": each.nbytes,
    }
