"""The layouts that there are: which devices make each stage, and how the batch goes through."""

import dataclasses
import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from placement.auto.line import Floats
from placement.auto.profile import FORWARD, Profile
from placement.auto.rates import Shape
from placement.auto.units import REST, Realised, Units
from placement.cost.topology import Topology, device_in, host_of
from placement.devices import Context, Mesh, Place, Replicas, home, members
from placement.ir.graph import Role
from placement.ir.sharding import DATA, FSDP, MODEL
from placement.options import Options, is_given
from placement.schedules import SCHEDULES

# Up to so many devices, every number of stages and every pair of unlike stages is a candidate.
_FEW = 8
# How many stages a place may have, under a schedule that asks for several.
_CHUNKS = (2, 4)
_WIDEST_MODEL_AXIS, _MOST_REPLICAS = 16, 64


class Layout(NamedTuple):
    """The place of each stage, the stage of each slot of the line, and the options."""

    places: tuple[Place, ...]
    stages: tuple[int, ...]
    options: Options

    @property
    def devices(self) -> list[Context]:
        return [device for place in dict.fromkeys(self.places) for device in members(place)]

    @property
    def family(self) -> tuple[Shape, ...]:
        """The shape of each place. Layouts with the same ones differ only in details."""
        return tuple(map(Shape.of, dict.fromkeys(self.places)))


@dataclasses.dataclass(frozen=True, eq=False)
class Space:
    """What the user offers, and what they have fixed.

    Attributes:
        pins: The places of some of the model's groups.
        limits: The memory of each device that has a limit.
        options: The user's. What they have not given is chosen.
    """

    units: Units
    profile: Profile
    topology: Topology
    devices: Sequence[Context]
    pins: Mapping[str, Place]
    limits: Mapping[Context, int]
    options: Options
    max_microbatches: int

    @functools.cached_property
    def pools(self) -> list[list[Context]]:
        """The devices that are not pinned, by kind. The fastest come first, a host at a time."""
        pinned = {device for place in self.pins.values() for device in members(place)}
        hosts = {device: host_of(self.topology, device) for device in self.devices}
        crowd, near = Counter(hosts.values()), {hosts[device] for device in pinned}
        kinds: dict[int, str] = {}
        pools: dict[object, list[Context]] = defaultdict(list)
        for device in sorted(
            set(self.devices) - pinned,
            key=lambda d: (-speed(self.topology, d), hosts[d] not in near, -crowd[hosts[d]], d),
        ):
            figures = device_in(self.topology, device)
            kind = kinds.get(id(figures)) or kinds.setdefault(id(figures), repr(figures))
            pools[device.device_type, kind, self.limits.get(device)].append(device)
        return list(pools.values())

    @functools.cached_property
    def working_slots(self) -> Floats:
        """How many slots have forward work, before each."""
        line = self.profile.line
        return line.totals(line.layers * self.profile.runs[FORWARD].any(1)).round()

    @functools.cached_property
    def anchors(self) -> dict[Place, list[int]]:
        """The slots that each pinned place's stage is to span.

        Its groups over half the line before its last are only visits, or it would take all between.
        """
        line, slots = self.profile.line, defaultdict(list)
        for group, place in self.pins.items():
            slots[place].append(int(line.starts[self.profile.names.index(group)]))
        return {p: [s for s in own if 2 * (max(own) - s) <= len(line)] for p, own in slots.items()}

    @property
    def most_stages(self) -> int:
        return max(1, int(self.working_slots[-1]))

    def arrangements(self) -> Iterator[tuple[Shape, ...]]:
        """The shapes of the places that are not pinned: alike ones, and on few devices, pairs."""
        sizes = [len(pool) for pool in self.pools]
        shapes = list(self._shapes(max(sizes, default=0)))
        if self.pins:
            yield ()
        for shape in shapes:
            filling = [*itertools.accumulate(size // self._width(shape) for size in sizes)]
            most = 1 if shape.is_replicated else min(filling[-1], self.most_stages)
            counts = {*range(1, _FEW + 1), *(1 << n for n in range(most.bit_length())), *filling}
            yield from ((shape,) * count for count in sorted({min(n, most) for n in counts}))
        plain = [shape for shape in shapes if not shape.is_replicated]
        if len(sizes) > 1:  # One place of each kind, as wide as it can be.
            widest = [
                max(s.width for s in plain if s.width <= n)
                for n in sizes[:2]
                if plain[0].width <= n
            ]
            choices = ([shape for shape in plain if shape.width == width] for width in widest)
            yield from (pair for pair in itertools.product(*choices) if len(set(pair)) > 1)
        elif sum(sizes) <= _FEW and self.most_stages > 1:
            pairs = itertools.permutations(plain, 2)
            yield from (pair for pair in pairs if sum(map(self._width, pair)) <= sum(sizes))

    def plainest(self) -> Iterator[tuple[Shape, ...]]:
        """The widest `data` and `fsdp` axes, in all and in a host; one device; a stage on each."""
        most = max(map(len, self.pools), default=0)
        shapes = [shape for shape in self._shapes(most) if not shape.is_replicated]
        for axis, count in itertools.product((DATA, FSDP), (most, self.topology.host.gpus or most)):
            yield from [(s,) for s in shapes if getattr(s, axis) == s.width <= count][-1:]
        if Shape() in shapes:
            yield (Shape(),)
            yield (Shape(),) * min(sum(map(len, self.pools)), self.most_stages)

    def neighbours(self, places: Sequence[Place]) -> Iterator[tuple[Shape, ...]]:
        """The arrangements in which the first or the last place has another shape of its width."""
        shapes = [Shape.of(p) for p in dict.fromkeys(places) if p not in self.pins.values()]
        for at in (0, len(shapes) - 1) if len(shapes) > 1 else ():
            for other in self._shapes(shapes[at].width):
                if other.width == shapes[at].width and not other.is_replicated:
                    yield (*shapes[:at], other, *shapes[at + 1 :])

    def places(self, shapes: Sequence[Shape]) -> tuple[Place, ...]:
        """Places of these shapes, with the pinned ones where their groups are in the line."""
        taken = [0] * len(self.pools)
        places: list[Place] = []
        for shape in shapes:
            width = self._width(shape)
            pool = next(n for n, own in enumerate(self.pools) if taken[n] + width <= len(own))
            places.append(self._place(self.pools[pool][taken[pool] :][:width], shape))
            taken[pool] += width
        count = len(places) + len(self.anchors)
        for place, own in sorted(self.anchors.items(), key=lambda pair: np.mean(pair[1])):
            places.insert(int(np.mean(own) / len(self.profile.line) * count), place)
        return tuple(places)

    def batchings(self, places: Sequence[Place]) -> Iterator[Options]:
        """Options with each number of micro-batches, with the optimiser sharded and then not."""
        given, shapes = self.options, set(map(Shape.of, places))
        grain = math.lcm(*(shape.shards for shape in shapes))
        most = max(1, min(self.max_microbatches, self.profile.batch // grain))
        counts = {1 << n for n in range(most.bit_length())} | {most}
        counts |= {len(places) << n for n in range(most.bit_length()) if len(places) << n < most}
        counts.update(_divisors(self.profile.batch // grain or 1, min(most, _FEW)))
        has_data = any(shape.data > 1 and not shape.is_replicated for shape in shapes)
        is_open = (
            given.shard_optimizer is None and has_data and self.profile.optimizer.nbytes().any()
        )
        if given.shard_optimizer and not any(isinstance(place, Mesh) for place in places):
            return
        if is_given(given, "microbatches"):
            counts = {min(given.microbatches, max(1, self.profile.batch // grain))}
        for count in sorted(counts):
            for shards in (True, None) if is_open else (given.shard_optimizer,):
                yield dataclasses.replace(given, microbatches=count, shard_optimizer=shards)

    def schedules(
        self, places: Sequence[Place], options: Options
    ) -> Iterator[tuple[tuple[Place, ...], Options]]:
        """The stages' places and the options for each schedule, the plainest first."""
        is_pipeline = len(places) > 1 and options.microbatches > 1
        is_open = is_pipeline and self.profile.graph.has_backward
        names = [options.schedule]
        if is_open and not is_given(self.options, "schedule"):
            names += [name for name in SCHEDULES if name != options.schedule]
        tours = [(*places, *places[::-1]), *(tuple(places) * chunks for chunks in _CHUNKS)]
        for name in names:
            layout = SCHEDULES[name].layout
            suited = [t for t in tours if layout and layout.holds(t) and len(t) <= self.most_stages]
            if not (is_open and suited):
                suited = [] if layout and name != options.schedule else [tuple(places)]
            yield from ((tour, dataclasses.replace(options, schedule=name)) for tour in suited)

    def layout(self, places: Sequence[Place], stages: Sequence[int], options: Options) -> Layout:
        """The layout with pinned groups at their places, and with no idle stage."""
        stages = list(stages)
        for group, place in self.pins.items():
            slot = self.profile.line.starts[self.profile.names.index(group)]
            own = [stage for stage, each in enumerate(places) if each == place]
            stages[slot] = min(own, key=lambda stage: abs(stage - stages[slot]))
        used = {stage: number for number, stage in enumerate(sorted(set(stages)))}
        return Layout(tuple(places[s] for s in used), tuple(used[s] for s in stages), options)

    def realise(self, layout: Layout, options: Options) -> Realised:
        """The model, placed so. Its default context is one device, unless more are needed."""
        line, first = self.profile.line, layout.places[0]
        spans = zip(self.profile.names, line.starts.tolist(), line.layers.tolist(), strict=True)
        stages = {name: layout.stages[start : start + layers] for name, start, layers in spans}
        ctx = layout.places[stages[REST][0]]
        if self.units.stand_ins[REST] not in self._used and not isinstance(first, Replicas):
            ctx = home(first)
        return self.units.realise(stages, layout.places, ctx, options)

    @functools.cached_property
    def _used(self) -> set[Place]:
        return set(self.units.graph.places.values())

    def _shapes(self, most: int) -> Iterator[Shape]:
        """Those of at most so many devices, whose axes divide what they split."""
        batch, kernels = self.profile.batch, self.profile.kernels
        lengths = {array.split for each in kernels if each.kernel.products for array in each.arrays}
        models = [
            n
            for n in range(1, _WIDEST_MODEL_AXIS + 1)
            if n == 1 or any(k % n == 0 for k in lengths)
        ]
        weights = (p.value.type for p in self.profile.graph.inputs if p.role is not Role.DATA)
        largest = max((kind.shape for kind in weights), key=math.prod, default=())
        needs_mesh = self.units.needs_mesh or self.options.shardings
        rows = max(1, batch // self.options.microbatches)  # A shard has one of each micro-batch's.
        for model, shards in itertools.product(models, _divisors(batch, min(most, rows))):
            for fsdp in _divisors(shards, shards):
                shape = Shape(shards // fsdp, fsdp, model)
                sizes = zip((DATA, FSDP, MODEL), shape, strict=False)
                is_round = shards <= _FEW or fsdp == shards or fsdp & (fsdp - 1) == 0
                suits = all((self.units.axes.get(axis) or size) == size for axis, size in sizes)
                suits &= fsdp == 1 or any(length % fsdp == 0 for length in largest)
                if is_round and suits and bool(needs_mesh) < self._width(shape) <= most:
                    yield shape
        if not (needs_mesh or self.options.shard_optimizer or self.pins):
            counts = {
                min(most, rows, _MOST_REPLICAS),
                *(n for n in (2, 4, _FEW) if n <= min(most, rows)),
            }
            yield from (Shape(n, is_replicated=True) for n in sorted(counts) if n > 1)

    @functools.cached_property
    def _other_axes(self) -> dict[str, int]:
        own = self.units.axes.items()
        return {axis: size or 1 for axis, size in own if axis not in (DATA, FSDP, MODEL)}

    def _width(self, shape: Shape) -> int:
        return shape.width * math.prod(self._other_axes.values())

    def _place(self, devices: Sequence[Context], shape: Shape) -> Place:
        if len(devices) == 1 or shape.is_replicated:
            return Replicas(devices) if shape.is_replicated else devices[0]
        named = {*self.units.axes, *[DATA] * bool(self.options.shard_optimizer)}
        sizes = zip((DATA, FSDP, MODEL), shape, strict=False)
        axes = {axis: size for axis, size in sizes if size > 1 or axis in named}
        return Mesh(devices, **axes, **self._other_axes)


def speed(topology: Topology, place: Place) -> float:
    """The peak rate of a place's first device, by which devices are ranked."""
    figures = device_in(topology, home(place))
    return figures.flops["float32"] * (figures.cores or 1)


def _divisors(number: int, most: int) -> list[int]:
    return [n for n in range(1, min(number, most) + 1) if number % n == 0]
