"""Every figure of a report, read from a plan."""

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from placement.compiler.plan import Plan, Run
from placement.cost.forecast import Forecast
from placement.cost.memory import KIND_OF_INPUT, Kind
from placement.cost.topology import host_of
from placement.cost.transfers import Transfer, host_traffic, tally, volume, volumes_between
from placement.devices import Context
from placement.errors import Finding, listed
from placement.ir import primitives
from placement.ir.graph import Phase, Role
from placement.ir.sharding import bytes_on
from placement.options import Options
from placement.report.findings import ALL_IS_WELL, findings_of
from placement.report.offload import Offloaded, offloaded
from placement.report.rows import Rows
from placement.util.system import collector_paused


class Totals(NamedTuple):
    """Bytes moved in a step, and apart from them those of the setup. A TPU counts as a GPU."""

    bytes: int
    forward_bytes: int
    backward_bytes: int
    gpu_to_gpu_bytes: int
    host_gpu_bytes: int
    between_hosts_bytes: int
    setup_bytes: int
    collective_bytes: int


class Load(NamedTuple):
    """What one device holds and does. `peak` is the bytes of each kind when it is fullest."""

    parameter_bytes: int
    peak: Counter[Kind]
    flops: int


class Summary(NamedTuple):
    """What a step costs."""

    phases: Sequence[Phase]
    transfers: Sequence[Transfer]
    setup: Sequence[Transfer]
    totals: Totals
    devices: Mapping[Context, Load]
    options: Options
    findings: Sequence[Finding]
    forecast: Forecast
    rows: Rows
    offloaded: Offloaded

    @property
    def notable(self) -> list[Finding]:
        """The findings that people are shown."""
        return [finding for finding in self.findings if finding.kind not in ALL_IS_WELL]

    @property
    def step(self) -> str:
        """What is reported on, to begin a sentence."""
        return "A step" if len(self.phases) > 1 else "A forward pass"

    @property
    def kinds(self) -> list[Kind]:
        """The kinds of memory that some device holds at its peak."""
        return [kind for kind in Kind if any(load.peak[kind] for load in self.devices.values())]


@collector_paused()
def summarise(forecast: Forecast) -> Summary:
    """The figures of the forecast's plan, in time proportional to its size."""
    plan = forecast.plan
    transfers, setup = forecast.transfers, tally(plan.setup)
    by_type = volumes_between(transfers, lambda device: device.device_type == "cpu")
    by_host = volumes_between(transfers, functools.partial(host_of, forecast.topology))
    collective_bytes = sum(each.nbytes for each in forecast.collectives)
    host = offloaded(forecast)
    moved = [*transfers, *host.fetches, *host.stores]
    totals = Totals(
        bytes=volume(moved) + collective_bytes,
        forward_bytes=volume(each for each in moved if each.phase is Phase.FORWARD),
        backward_bytes=volume(each for each in moved if each.phase is Phase.BACKWARD),
        gpu_to_gpu_bytes=by_type[False, False],
        host_gpu_bytes=by_type[False, True]
        + by_type[True, False]
        + volume(moved[len(transfers) :]),
        between_hosts_bytes=sum(size for (one, other), size in by_host.items() if one != other),
        setup_bytes=volume(setup) + sum(map(volume, host_traffic(plan.setup))),
        collective_bytes=collective_bytes,
    )
    present = {Phase.FORWARD, *(instruction.phase for instruction in plan.step)}
    phases = [phase for phase in Phase if phase in present]
    findings = findings_of(forecast, [*plan.findings, *_no_parameters(plan)])
    loads, rows = _loads(forecast), Rows(forecast)
    return Summary(
        phases, transfers, setup, totals, loads, plan.options, findings, forecast, rows, host
    )


def _loads(forecast: Forecast) -> dict[Context, Load]:
    plan = forecast.plan
    parameters, flops = Counter[Context](), Counter[Context]()
    for port in plan.inputs:
        if KIND_OF_INPUT[port.role] is Kind.PARAMETERS:
            parameters.update(
                dict.fromkeys(plan.leaders[port.site], bytes_on(port.value, port.site))
            )
    per_run = {
        each: sum(map(primitives.flops, (each.whole or each.local).nodes)) for each in plan.segments
    }
    moved = (each for each in plan.setup if isinstance(each, Run) and each.segment.whole)
    for run in (*moved, *plan.step):
        if isinstance(run, Run):
            flops.update(dict.fromkeys(plan.leaders[run.device], per_run[run.segment]))
    return {
        d: Load(parameters[plan.peers[d]], peak, flops[plan.peers[d]])
        for d, peak in forecast.peaks.items()
    }


def _no_parameters(plan: Plan) -> list[Finding]:
    inputs = [port.name for port in plan.inputs if port.role is Role.DATA]
    if not inputs or any(port.role in (Role.PARAMETER, Role.FROZEN) for port in plan.inputs):
        return []
    message = (
        f"No parameter was found: {listed(inputs)} "
        f"{'was taken as an input' if len(inputs) == 1 else 'were taken as inputs'}, "
        "and an input has a gradient only if one is asked for."
    )
    return [Finding("no_parameters", message)]
