"""Summing gradients over replicas, in buckets, with no device as the hub.

Each replica packs its gradients into one vector and cuts it into n equal chunks. Replica j sums
chunk j of every replica, and then all gather the sums. So each receives 2(n-1)/n of the bucket, and
since every number is summed and rounded in one place, the replicas get identical results.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp

from placement.compiler.plan import Exchange
from placement.devices import Place, Replicas, Site, members
from placement.ir import ops
from placement.ir.graph import Node, Op, Origin, Phase, TensorType, Value

ALL_REDUCE = Origin("all-reduce", "all-reduce")
# Each chunk is a copy of its own, so a bucket grows with the replicas.
_CHUNK_BYTES = 8 << 20


def bucket_bytes(place: Place) -> int:
    """A bucket is sent once it holds this much, unless `bulk_backward` sends it sooner."""
    return _CHUNK_BYTES * len(members(place))


class Bucket:
    """Gradients of one element type, on some distinct devices.

    Attributes:
        shares: For each gradient, every device's share of it, which may be of a wider type.
    """

    def __init__(self, devices: Sequence[Site]) -> None:
        self.replicas = Replicas(devices)
        self.shares: dict[Value, Sequence[Value]] = {}
        self.origins: set[Origin] = set()
        self.nbytes = 0
        self._received: tuple[Value, ...] = ()

    @property
    def is_sent(self) -> bool:
        return bool(self._received)

    def add(self, gradient: Value, shares: Sequence[Value], origin: Origin) -> None:
        """Put a gradient in."""
        self.shares[gradient] = shares
        self.origins.add(origin)
        self.nbytes += gradient.type.nbytes

    def send(self) -> Iterator[Node | Exchange]:
        """The work that packs the bucket on each replica, and sends its chunks off."""
        devices, largest = self.replicas.members, max(self.shares, key=lambda each: each.type.size)
        count = len(devices)
        length = math.ceil(sum(gradient.type.size for gradient in self.shares) / count)
        others = f" and {len(self.shares) - 1} more" if len(self.shares) > 1 else ""
        kind = TensorType((count, length), self.shares[largest][0].type.dtype)
        stack = Value(kind, f"all-reduce of {largest.name}{others}", is_gradient=True)
        packed, self._received = (tuple([stack.twin() for _ in devices]) for _ in range(2))
        op = ops.make("pack", _pack, count=count, length=length)
        columns = zip(*self.shares.values(), strict=True)
        for device, shares, result in zip(devices, columns, packed, strict=True):
            yield Node(op, shares, (result,), ALL_REDUCE, Phase.BACKWARD, device)
        yield Exchange("all_to_all", self.replicas, packed, self._received)

    def receive(self, totals: dict[Value, dict[Site, Value]]) -> Iterator[Node | Exchange]:
        """The work that finishes the sum. It notes each gradient's total on each device."""
        devices, like = self.replicas.members, self._received[0]
        dtype = next(iter(self.shares)).type.dtype
        sums = tuple([like.twin(TensorType(like.type.shape[1:], dtype)) for _ in devices])
        stacks = tuple([like.twin(TensorType(like.type.shape, dtype)) for _ in devices])
        add = ops.make("sum_chunks", _sum, dtype=dtype)
        for device, chunks, total in zip(devices, self._received, sums, strict=True):
            yield Node(add, (chunks,), (total,), ALL_REDUCE, Phase.REDUCE, device)
        yield Exchange("all_gather", self.replicas, sums, stacks)
        shapes = tuple(gradient.type.shape for gradient in self.shares)
        op = Op("unpack", lambda node, stack: _unpack(stack, shapes), key=shapes)
        for device, stack in zip(devices, stacks, strict=True):
            results = tuple([gradient.twin() for gradient in self.shares])
            for gradient, result in zip(self.shares, results, strict=True):
                totals.setdefault(gradient, {})[device] = result
            yield Node(op, (stack,), results, ALL_REDUCE, Phase.REDUCE, device)


# A stack's chunks travel as arrays of their own. XLA cancels each `stack` against an `unstack`.


def _pack(*arrays: Any, count: int, length: int) -> Any:
    vector = jnp.concatenate([jnp.ravel(array) for array in arrays])
    return jnp.stack(jnp.split(jnp.pad(vector, (0, count * length - vector.size)), count))


def _sum(stack: Any, dtype: Any) -> Any:
    return functools.reduce(jnp.add, jnp.unstack(stack)).astype(dtype)


def _unpack(stack: Any, shapes: Sequence[tuple[int, ...]]) -> list[Any]:
    vector = jnp.concatenate(jnp.unstack(stack))
    ends = itertools.pairwise(itertools.accumulate(map(math.prod, shapes), initial=0))
    return [vector[start:stop].reshape(s) for (start, stop), s in zip(ends, shapes, strict=True)]
