"""What the busiest device spends a step on."""

from collections import defaultdict
from collections.abc import Hashable, Iterator

from placement.compiler.plan import Copy, Exchange, Run
from placement.cost.collectives import Fabric
from placement.cost.forecast import Forecast
from placement.cost.kernels import segment_work
from placement.cost.timeline import Activity, Span
from placement.cost.topology import device_in
from placement.devices import Context, home, members
from placement.ir.sharding import DATA, FSDP

_COMPUTING = "computing"


def causes(forecast: Forecast, device: Context) -> dict[str, float]:
    """The step's seconds by what the device is doing, most first.

    While it is idle, it is waiting for whatever is then on the critical path.
    """
    plan, timeline = forecast.plan, forecast.timeline
    sites = [site for site in plan.sites if device in members(site)]
    lanes = set(map(str, sites))
    alike: dict[Hashable, list[Span]] = defaultdict(list)
    for span in timeline.spans:
        if span.activity is Activity.COMPUTE and span.lane in lanes:
            run = plan.step[span.position]
            assert isinstance(run, Run)
            alike[run.segment, span.lane, run.phase].append(span)
    seconds: dict[str, float] = defaultdict(float)
    fabric = Fabric(forecast.topology)
    for spans in alike.values():
        run = plan.step[spans[0].position]
        assert isinstance(run, Run)
        for cause, share in _shares(forecast, fabric, run):
            seconds[cause] += share * sum(span.seconds for span in spans)

    holding_up: dict[str, list[Span]] = defaultdict(list)
    for span in timeline.critical_path:
        if span.lane not in lanes:
            holding_up[_awaited(forecast, span)].append(span)
    for what, spans in holding_up.items():
        whole = sum(span.seconds for span in spans)
        hidden = (whole - timeline.exposed_seconds((s, site) for s in spans) for site in sites)
        seconds[f"waiting for {what}"] = max(0.0, whole - sum(hidden))
    return dict(sorted(seconds.items(), key=lambda each: -each[1]))


def _shares(forecast: Forecast, fabric: Fabric, run: Run) -> Iterator[tuple[str, float]]:
    """A run's time as its computation, and what the collectives over each set of axes add."""
    if forecast.timed or not run.collectives:
        yield _COMPUTING, 1.0
        return
    computing = segment_work(run.segment, device_in(forecast.topology, home(run.device))).seconds
    whole, before = fabric.run_seconds(run, computing) or 1.0, computing
    yield _COMPUTING, computing / whole
    # Those that may overlap with the rest come last, so that they count only for what they add.
    order = sorted(sorted({each.axes for each in run.collectives}), key={DATA, FSDP}.issuperset)
    for count, axes in enumerate(order, 1):
        some = tuple([each for each in run.collectives if each.axes in order[:count]])
        after = fabric.run_seconds(run._replace(compiled=some), computing)
        yield f"in collectives over {' and '.join(map(repr, axes))}", (after - before) / whole
        before = after


def _awaited(forecast: Forecast, span: Span) -> str:
    if span.activity is not Activity.COPY:
        return "dispatch" if span.activity is Activity.DISPATCH else "other devices"
    each = forecast.plan.step[span.position]
    if isinstance(each, Exchange):
        return "all-reduces"
    return "the host's memory" if isinstance(each, Copy) and each.offloads else "copies"
