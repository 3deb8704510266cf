"""What each unit costs at a place, for a number of micro-batches: a profile, scaled and priced."""

import functools
import math
from collections.abc import Hashable, Iterable
from typing import NamedTuple

import numpy as np

from placement.auto.line import Floats
from placement.auto.profile import BACKWARD, FORWARD, UPDATE, WEIGHTS, Profile
from placement.auto.sizes import Tally
from placement.compiler.sharding.local import Collective
from placement.cost.collectives import Fabric
from placement.cost.topology import Topology, device_in, host_of, route
from placement.devices import Context, Mesh, Place, Replicas, home, members
from placement.ir import timing
from placement.ir.sharding import DATA, FSDP, MODEL

# A micro-batch's gradient is written wide, read, and added to a total that is read and written.
_ADDING_PASSES = 3
# About so many arrays like a unit's largest are alive while it is differentiated.
_WORKING_SET = 3
# Backward needs no block's last product, so only about this share of them is ever done again.
_REDONE = 0.8
# How often the host handles a gradient or a residual: in one batch, in parts, and on replicas.
_HANDLINGS = (2, 6, 9)


class Costs(NamedTuple):
    """Amounts on one device of a place. Times are those of one micro-batch, but for `once`.

    Attributes:
        forward, backward, weights: The seconds of a pipeline's F, B and W tasks.
        looped: Those of W that are in a stack's scan, and so in B if that recomputes too much.
        gathering, reducing: Those of the collectives that overlap with F, and with B.
        exchanging: Those of F and B that are for collectives over `model`.
        cheap: Those that it takes to redo all of F but its products.
        cores: The seconds of all a host's cores, where devices share them.
        once: The seconds of summing gradients and of the update.
        held: The bytes that are there all through a step.
        spare: Those of them that may be offloaded.
        kept, mirrored, checkpointed: The bytes that a micro-batch keeps for its backward pass, with
            no recomputation, with that of what is cheap, and with that of everything.
        put_off: Those that such a scan keeps from B to W.
        arrays: How many the host hands to segments.
    """

    forward: Floats
    backward: Floats
    weights: Floats
    looped: Floats
    gathering: Floats
    reducing: Floats
    exchanging: Floats
    cheap: Floats
    cores: Floats
    once: Floats
    held: Floats
    spare: Floats
    kept: Floats
    mirrored: Floats
    checkpointed: Floats
    put_off: Floats
    arrays: Floats

    def redone(self, effort: Floats | float) -> Floats:
        """The seconds of recomputing: at 1 what is cheap, and at 2 everything."""
        costly = _REDONE * (self.forward - self.cheap)
        return np.asarray(np.clip(effort, 0, 1) * self.cheap + np.clip(effort - 1, 0, 1) * costly)


class Table(NamedTuple):
    """The units' costs at a place, the same as running totals along the line, and working sets."""

    by_unit: Costs
    totals: Floats
    working: Floats


class Shape(NamedTuple):
    """The sizes of a place's axes. Replicas count as a `data` axis."""

    data: int = 1
    fsdp: int = 1
    model: int = 1
    is_replicated: bool = False

    @classmethod
    def of(cls, place: Place) -> "Shape":
        if isinstance(place, Mesh):
            return cls(
                **{axis: place.shape.get(axis, 1) for axis in (DATA, FSDP, MODEL)},
                is_replicated=False,
            )
        return cls(len(members(place)), is_replicated=isinstance(place, Replicas))

    @property
    def shards(self) -> int:
        """Into how many parts it cuts the batch."""
        return self.data * self.fsdp

    @property
    def width(self) -> int:
        return self.shards * self.model


class Rates:
    """Prices a profile on a topology. Places that are alike are priced once."""

    def __init__(self, profile: Profile, topology: Topology, offload: Iterable[str]) -> None:
        self.profile, self.topology, self.offload = profile, topology, frozenset(offload)
        self.priced = 0  # How many kernels, units and hops have been, as a measure of effort.
        self._fabric = Fabric(topology)
        self._standing: dict[Hashable, Place] = {}
        self.like = functools.cache(self._like)
        self.link = functools.cache(self._link)
        self._tables = functools.cache(self._table)
        self._kernels = functools.cache(self._kernel_seconds)
        self._rings = functools.cache(self._ring)

    def table(
        self, place: Place, microbatches: int = 1, shards_optimizer: bool | None = None
    ) -> Table:
        """What the units cost there."""
        return self._tables(self.like(place), microbatches, bool(shards_optimizer))

    def _like(self, place: Place) -> Place:
        """The first place that was seen with the same figures, shape and number of hosts."""
        first, last = members(place)[0], members(place)[-1]
        hosts = host_of(self.topology, last) - host_of(self.topology, first)
        key = repr(device_in(self.topology, first)), Shape.of(place), hosts
        return self._standing.setdefault(key, place)

    def _link(self, source: Place, target: Place) -> tuple[float, float]:
        """The latency of a copy between two places, and its bandwidth over all their devices."""
        pairs = list(zip(members(source), members(target), strict=False))
        sample = [route(self.topology, *pair) for pair in pairs[: self.topology.host.gpus]]
        lanes = len({each.channels for each in sample}) * len(pairs) / len(sample)
        self.priced += len(sample)
        return sample[0].link.latency_seconds, lanes * sample[0].link.bandwidth

    def _kernel_seconds(self, device: Context, rows: float, model: int) -> Floats:
        """By kind of work and unit: the seconds, those of the cores, and those that are cheap."""
        figures, kernels = device_in(self.topology, device), self.profile.kernels
        work = [timing.work(each.scaled(rows, model), figures) for each in kernels]
        seconds, cores = np.reshape(work, (-1, 2)).T
        cheap = seconds * [_cheapness(each.kernel) for each in kernels]
        self.priced += len(kernels)
        prices = np.array([seconds, cores / (figures.cores or math.inf), cheap], np.float32)
        return np.asarray(np.moveaxis(self.profile.runs @ prices.T, -1, 0), np.float64)

    def _table(self, place: Place, parts: int, shards_optimizer: bool) -> Table:
        profile, shape = self.profile, Shape.of(place)
        device = device_in(self.topology, home(place))
        rows = math.ceil(profile.batch / parts / shape.shards) / profile.batch
        seconds, cores, cheap = self._kernels(self.like(home(place)), rows, shape.model)
        trains, is_cpu = profile.graph.has_backward, home(place).device_type == "cpu"

        def local(tally: Tally, *shards: int) -> Floats:
            return tally.nbytes(rows, shape.model, shards)

        def over(axis: str, counts: Floats, nbytes: Floats, passes: int = 1) -> Floats:
            return self._collective_seconds(place, axis, counts, nbytes, passes)

        summed = profile.totals if parts > 1 or shape.is_replicated else profile.gradients
        gradients, counts = local(summed, shape.fsdp), summed.counts * profile.line.layers
        adding = _ADDING_PASSES * gradients / device.memory_bandwidth
        adding = (adding + summed.counts * device.kernel_seconds) * (parts > 1)
        gathering = over(FSDP, profile.multiplied.counts, local(profile.multiplied))
        reducing = gathering + over(FSDP, counts, local(summed), 1 + is_cpu)
        syncing = over(
            DATA, counts if parts == 1 else summed.counts, gradients, 2 - shards_optimizer
        )
        across = FSDP if shape.fsdp > 1 or parts > 1 or shape.is_replicated else DATA
        pooling = over(across, profile.statistics.counts, local(profile.statistics), 2)
        early, late = (over(MODEL, each.counts, local(each)) for each in profile.exchanged)
        owners = shape.fsdp, shape.data if shards_optimizer else 1
        weights, state = local(profile.weights, shape.fsdp), local(profile.optimizer, *owners)
        updaters = (local(profile.weights) + 1) / (local(profile.weights, *owners) + 1)
        updaters = np.where(weights > 0, updaters, math.prod(owners))
        batch = profile.data.nbytes(1 / shape.shards, shape.model)
        if shape.is_replicated:  # The parts of a result are joined on the first.
            batch = batch + 2 * profile.results.nbytes()
        elif parts > 1:
            own = profile.results.nbytes(1 / shape.shards, shape.model)
            moved = profile.results.nbytes(1, shape.model, (shape.shards,))
            # A mesh reshards the parts and joins them, about half of that in the result's buffer.
            batch = batch + (own if shape.shards == 1 else 2 * moved + own / 2)
        stacked, no = profile.line.layers > 1, np.zeros_like(weights)
        kept, mirrored, checkpointed = map(local, profile.kept)
        sharing = over(DATA, summed.counts, local(profile.gradients, shape.fsdp)) * shards_optimizer
        handled = _HANDLINGS[2 if shape.is_replicated else parts > 1]
        costs = Costs(
            forward=seconds[FORWARD] + early,
            backward=seconds[BACKWARD] + late + adding * stacked,
            weights=seconds[WEIGHTS] + adding * ~stacked,
            looped=seconds[WEIGHTS] * stacked,
            gathering=gathering + pooling,
            reducing=(reducing + pooling + syncing * (parts == 1)) * trains,
            exchanging=early + late,
            cheap=cheap[FORWARD].clip(0),
            cores=(cores[:UPDATE].sum(0) + cores[UPDATE] / updaters / parts) * shape.width,
            once=seconds[UPDATE] / updaters + syncing * (parts > 1) + sharing,
            held=weights + state + gradients + batch,
            spare=no
            + weights * ("parameters" in self.offload)
            + state * ("optimizer" in self.offload),
            kept=kept,
            mirrored=np.minimum(mirrored, kept),
            checkpointed=np.minimum(checkpointed, kept),
            put_off=local(profile.put_off),
            arrays=profile.weights.counts + handled * (summed.counts + profile.kept[0].counts),
        )
        gathered = local(profile.multiplied) / profile.line.layers * (shape.fsdp > 1)
        working = (_WORKING_SET * local(profile.largest) + gathered) * (2 if trains else 1) / 2
        self.priced += len(weights)
        return Table(costs, profile.line.totals(np.array(costs)), working)

    def _collective_seconds(
        self, place: Place, axis: str, counts: Floats, nbytes: Floats, passes: int
    ) -> Floats:
        """For each unit, that of so many collectives on so many bytes in all."""
        if (ring := self._rings(place, axis)) is None:
            return np.zeros_like(nbytes)
        each = passes * (1 - 1 / ring.shape[axis]) * nbytes / np.maximum(counts, 1)
        sizes, which = np.unique(each, return_inverse=True)
        kind = "all_reduce" if passes > 1 else "all_gather"
        asked = (Collective(kind, (axis,), "", 1, size) for size in sizes.tolist())
        seconds = np.array([self._fabric.seconds(collective, ring) for collective in asked])
        return np.asarray(counts * seconds[which])

    def _ring(self, place: Place, axis: str) -> Mesh | None:
        """As much of a place as it takes to price an axis: itself, and those that run faster."""
        sizes = place.shape if isinstance(place, Mesh) else {DATA: len(members(place))}
        if sizes.get(axis, 1) == 1:
            return None
        stride = math.prod(list(sizes.values())[list(sizes).index(axis) + 1 :])
        self.priced += stride * sizes[axis]
        return Mesh(members(place)[: stride * sizes[axis]], **{axis: sizes[axis], "": stride})


def _cheapness(kernel: timing.Kernel) -> int:
    """How many more times it runs when what is cheap is redone. A scan then stacks less."""
    if kernel.kind == "dynamic_update_slice":
        return -1
    return int(not kernel.products and kernel.kind != "dynamic_slice")
