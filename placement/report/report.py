"""The report of a plan."""

import dataclasses
from typing import Any

from rich.console import RenderableType

from placement.cost.summary import Summary, summarise
from placement.cost.transfers import Transfer
from placement.plan.plan import Plan
from placement.report import text

FORMAT = 1


class Report:
    """What one step of a placed model costs: the bytes moved, and each device's memory and FLOPs.

    `Executor.report` and `cost_report` make one. Print it for tables, or call `to_dict`.
    """

    def __init__(self, summary: Summary) -> None:
        self._summary = summary

    def to_dict(self) -> dict[str, Any]:
        """The figures as plain data, which is also the JSON of `placement report`."""
        summary = self._summary
        return {
            "format": FORMAT,
            "transfers": [_entry(transfer) for transfer in summary.transfers],
            "setup_transfers": [_entry(transfer) for transfer in summary.setup],
            "totals": summary.totals._asdict(),
            "devices": {
                str(device): {
                    "parameter_bytes": load.parameter_bytes,
                    "peak_bytes": load.peak.total(),
                    "flops": load.flops,
                }
                for device, load in summary.devices.items()
            },
            "options": dataclasses.asdict(summary.options),
            "findings": [finding._asdict() for finding in summary.findings],
        }

    def __rich__(self) -> RenderableType:
        return text.Page(self._summary)

    def __repr__(self) -> str:
        return text.render(self)


def make_report(plan: Plan) -> Report:
    """The report of `plan`."""
    return Report(summarise(plan))


def _entry(transfer: Transfer) -> dict[str, Any]:
    return {
        "tensor": transfer.tensor,
        "src": str(transfer.source),
        "dst": str(transfer.destination),
        "phase": transfer.phase.value,
        "shape": list(transfer.type.shape),
        "dtype": str(transfer.type.dtype),
        "count": transfer.times,
        "bytes": transfer.nbytes,
    }
