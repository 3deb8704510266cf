"""Transfers: a plan's copies, tallied by tensor and route."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple, TypeVar

from placement.compiler.plan import Copy, Exchange, Instruction
from placement.devices import Context, Mesh, Replicas, Site, home, members
from placement.ir.graph import Phase, Spec, TensorType, Value
from placement.ir.precision import bytes_at
from placement.ir.sharding import pieces, shard_type, sizes_of, spec_on

K = TypeVar("K")


class Transfer(NamedTuple):
    """`times` copies of a tensor along one route.

    Attributes:
        among: Replicas, if the copies are spread evenly over all their ordered pairs. The route is
            then that from the first to the last, which stands for the others.
    """

    tensor: str
    source: Context
    destination: Context
    phase: Phase
    type: TensorType
    times: int
    among: Replicas | None = None

    @property
    def size(self) -> int:
        """The bytes of one copy."""
        return bytes_at(self.type, self.source, self.destination)

    @property
    def nbytes(self) -> int:
        """The bytes of all the copies."""
        return self.times * self.size


def tally(instructions: Iterable[Instruction]) -> list[Transfer]:
    """The copies among `instructions`: largest first, and otherwise in the order they are made."""
    counts = Counter[tuple[str, Context, Context, Phase, TensorType, Replicas | None]]()
    # The copies of one tensor between meshes are alike, so only one is taken apart into shards.
    sharded: dict[tuple[str, Site, Site, Phase, TensorType, Hashable], list[Value]] = {}
    for each in instructions:
        if isinstance(each, Copy) and each.is_local:
            continue
        if isinstance(each, Copy) and (
            isinstance(each.source, Mesh) or isinstance(each.device, Mesh)
        ):
            for sent, received in zip(each.inputs, each.outputs, strict=True):
                specs = sent.spec, received.spec
                alike = sent.name, each.source, each.device, each.phase, sent.type, specs
                sharded.setdefault(alike, [sent]).append(received)
        elif isinstance(each, Copy):
            for value in each.inputs:
                kind = value.type._replace(weak=False) if value.type.weak else value.type
                counts[
                    value.name, home(each.source), home(each.device), each.phase, kind, None
                ] += 1
        elif isinstance(each, Exchange):
            chunk, among, count = each.chunk, each.replicas, len(each.inputs)
            key = chunk.name, among.members[0], among.members[-1], each.phase, chunk.type, among
            counts[key] += count * (count - 1)
    for (name, source, target, phase, kind, _), (sent, *copies) in sharded.items():
        for piece in pieces(source, sent, target, copies[0]):
            if piece.source != piece.target:
                shard = TensorType(piece.shape, kind.dtype)
                counts[name, piece.source, piece.target, phase, shard, None] += len(copies)
    return largest_first(Transfer(*key[:-1], times, key[-1]) for key, times in counts.items())


def host_traffic(instructions: Iterable[Instruction]) -> tuple[list[Transfer], list[Transfer]]:
    """The fetches and the stores, which `tally` leaves out. A device is both ends of its own."""
    ways = [Counter[tuple[str, Site, Phase, TensorType, Spec]]() for _ in range(2)]
    for each in instructions:
        if isinstance(each, Copy):
            ends = zip(ways, (each.source, each.device), (each.inputs, each.outputs), strict=True)
            for counts, site, values in ends:
                for v in filter(lambda value: value.on_host, values):
                    counts[
                        v.name, site, each.phase, v.type._replace(weak=False), spec_on(v, site)
                    ] += 1
    fetches, stores = (
        largest_first(
            Transfer(name, device, device, phase, shard_type(kind, spec, sizes_of(site)), times)
            for (name, site, phase, kind, spec), times in counts.items()
            for device in members(site)
        )
        for counts in ways
    )
    return fetches, stores


def routes(
    transfers: Iterable[Transfer], kind_of: Callable[[Context], K]
) -> Iterator[tuple[Transfer, K, K, int]]:
    """Each transfer's number of copies from one kind of device to another, for each such pair."""

    @functools.cache
    def pairs(replicas: Replicas) -> list[tuple[K, K, int]]:
        kinds = Counter(map(kind_of, replicas.members))
        return [(a, b, kinds[a] * (kinds[b] - (a == b))) for a in kinds for b in kinds]

    for each in transfers:
        if each.among is None:
            yield each, kind_of(each.source), kind_of(each.destination), each.times
        else:
            times = each.times // math.perm(len(each.among.members), 2)
            yield from ((each, a, b, times * n) for a, b, n in pairs(each.among) if n)


def volumes_between(
    transfers: Iterable[Transfer], kind_of: Callable[[Context], K]
) -> Counter[tuple[K, K]]:
    """The bytes that go from each kind of device to each."""
    found = Counter[tuple[K, K]]()
    for transfer, source, target, times in routes(transfers, kind_of):
        found[source, target] += times * transfer.size
    return found


def largest_first(transfers: Iterable[Transfer]) -> list[Transfer]:
    """The transfers by falling size. Equal ones keep their order."""
    return sorted(transfers, key=lambda transfer: -transfer.nbytes)


def volume(transfers: Iterable[Transfer]) -> int:
    """The bytes of the transfers together."""
    return sum(transfer.nbytes for transfer in transfers)
