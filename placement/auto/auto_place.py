"""`auto_place`."""

import contextlib
import dataclasses
import math
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TimeElapsedColumn

from placement.auto.answer import Placement
from placement.auto.bound import least_seconds
from placement.auto.profile import Profile
from placement.auto.reasons import alternatives
from placement.auto.search import Search
from placement.auto.shortfall import refusal
from placement.auto.space import Space, speed
from placement.auto.units import Inputs, Units, units_of
from placement.cost.topology import Topology, TopologyLike, as_topology, device_in
from placement.devices import (
    Context,
    ContextLike,
    Place,
    Replicas,
    as_context,
    check_device_count,
    members,
)
from placement.errors import BadTypeError, BadValueError, did_you_mean, listed
from placement.options import DefaultCount, Options, as_options, check_recompute, limits_of
from placement.report.report import Report
from placement.runtime.absent import Compiler
from placement.tags import GroupMap
from placement.util import checks
from placement.util.system import collector_paused
from placement.util.text import duration

_MOST_MICROBATCHES = DefaultCount(64)


def auto_place(
    model: Callable[..., Any],
    shapes: Mapping[str, Sequence[int]] | None = None,
    *,
    devices: Sequence[ContextLike],
    args: Sequence[Any] | None = None,
    dtypes: Mapping[str, Any] | None = None,
    grad_req: str | Sequence[str] | Mapping[str, str] | None = None,
    optimizer: Any = None,
    group2ctx: Mapping[str, ContextLike] | None = None,
    groups_only: bool = False,
    options: Options | None = None,
    max_microbatches: int = _MOST_MICROBATCHES,
    topology: TopologyLike | None = None,
    time_limit: float = 10.0,
    seed: int = 0,
    compiled: bool = False,
) -> Placement:
    """Find the placement with the shortest simulated step that fits in memory.

        best = auto_place(net, {"data": (64, 784)}, devices=[gpu(0), gpu(1)])
        best.symbol.simple_bind(best.ctx, group2ctx=best.group2ctx, options=best.options, ...)

    It chooses the stages and their cuts, each stage's mesh, the micro-batches, the schedule and the
    recomputation. What is in one group stays together. The devices need not exist.

    Args:
        model: A symbol, with `shapes`, `dtypes` and `grad_req` as for `cost_report`; or a JAX
            function, with example `args`, which may be `jax.ShapeDtypeStruct`s.
        optimizer: For a symbol, an optax transformation whose state and update are to be counted.
        group2ctx: Groups that are pinned to devices, replicas or meshes.
        groups_only: Add no tags, and only choose a device for each of the model's own groups.
        options: What is given is kept. `memory_limit` overrides the topology's memory sizes, and
            `offload` says what may be. By default a placed function's own; its devices are always
            chosen anew.
        max_microbatches: 1 keeps the batch whole, and so BatchNorm's statistics unchanged. By
            default it is 64, or as many as `options` has.
        time_limit: In seconds, after tracing. It sets the amount of work and no clock is read, so a
            `seed` repeats its result. However short it is, a few plans are made until one fits.
        compiled: Take only a choice that fits by XLA's own figures, as `Report.compiled` has them.
    """
    contexts = _contexts(devices)
    if not (isinstance(time_limit, numbers.Real) and 0 < time_limit < math.inf):
        raise BadValueError(f"time_limit is {time_limit!r}; expected a positive number of seconds.")
    seed = checks.whole("seed", seed, 0)
    machines = as_topology(topology, contexts)
    units = units_of(model, Inputs(args, shapes, dtypes, grad_req, optimizer), groups_only)
    if groups_only and not units.groups:
        raise BadValueError("groups_only was given, but the model has no groups. Leave it out.")
    options = as_options(units.options if options is None else options)
    if max_microbatches is _MOST_MICROBATCHES:
        max_microbatches = max(_MOST_MICROBATCHES, options.microbatches)
    max_microbatches = checks.whole("max_microbatches", max_microbatches, options.microbatches)
    pins = _pins(group2ctx, units, contexts)
    limits = _limits(options, contexts, machines)
    check_recompute(options, units.graph.has_backward)
    named = (axis for _, spec in options.shardings or () for axes in spec for axis in axes)
    units = dataclasses.replace(units, axes={**dict.fromkeys(named), **units.axes})
    with _progress() as progress, collector_paused():
        fastest = max(contexts, key=lambda device: speed(machines, device))
        profile = Profile(units, fastest.device_type, options)
        space = Space(units, profile, machines, contexts, pins, limits, options, max_microbatches)
        search = Search(space, time_limit, seed, progress)
        search.run()
        # A CPU's compiler is at hand, and the first step would hold the limit against it anyway.
        if search.best and (compiled or (options.memory_limit and fastest.device_type == "cpu")):
            search.confirm(Compiler(machines).measured, keeps_figures=compiled)
        if not search.best:
            raise refusal(search, seed)
        trial, result, forecast = search.best
        return Placement(
            result.symbol,
            result.function and result.function(trial.options),
            result.tags,
            {group: _public(place) for group, place in result.group2ctx.items()},
            _public(result.ctx),
            trial.options,
            Report(forecast, compiles=compiled),
            least_seconds(units.graph, contexts, machines),
            alternatives(search),
        )


def _public(place: Place) -> Any:
    return place.members if isinstance(place, Replicas) else place


def _contexts(devices: Sequence[ContextLike]) -> list[Context]:
    if not isinstance(devices, list | tuple) or not devices or None in devices:
        raise BadTypeError(f"devices is {devices!r}; expected a list such as [gpu(0), gpu(1)].")
    check_device_count(len(devices), "devices")
    contexts = [as_context(device, "An item of devices") for device in devices]
    if len(set(contexts)) < len(contexts):
        raise BadValueError(f"devices is {contexts}, which names a device twice. Give each once.")
    return contexts


def _pins(
    group2ctx: Mapping[str, ContextLike] | None, units: Units, devices: Sequence[Context]
) -> dict[str, Place]:
    pins = GroupMap(group2ctx, None).devices
    for group, device in pins.items():
        if group not in units.groups:
            raise BadValueError(
                f"group2ctx pins {group!r}, but the model's groups are {listed(units.groups)}."
                + did_you_mean(group, units.groups)
            )
        if not set(members(device)) <= set(devices):
            raise BadValueError(
                f"group2ctx pins {group!r} to {device}; expected one of {listed(devices)}."
            )
    return dict(pins)


def _limits(options: Options, devices: Sequence[Context], topology: Topology) -> dict[Context, int]:
    limits = {d: size for d in devices if (size := device_in(topology, d).memory_bytes)}
    named = options.memory_limit if isinstance(options.memory_limit, tuple) else ()
    if strays := [device for device, _ in named if device not in devices]:
        raise BadValueError(f"memory_limit names {strays}; expected only {listed(devices)}.")
    return limits | limits_of(options, devices)


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[float, float], None]]:
    """A bar on standard error, if that is a terminal."""
    console = Console(stderr=True)
    columns = ("Placing", BarColumn(), TimeElapsedColumn(), "{task.description}")
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("estimating", total=1.0)

        def show(done: float, best: float) -> None:
            text = f"best step {duration(best)}" if math.isfinite(best) else "nothing fits yet"
            bar.update(task, completed=done, description=text)

        yield show
