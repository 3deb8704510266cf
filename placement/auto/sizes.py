"""Arrays and kernels of the whole batch, in a form that scales to any mesh and micro-batch."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from placement.auto.line import Floats
from placement.ir.graph import Value
from placement.ir.precision import packed_bytes
from placement.ir.sharding import DATA, MODEL
from placement.ir.timing import Kernel


class Array(NamedTuple):
    """A value's size, whether it has the batch's rows, and the length that `model` splits, or 1.

    Attributes:
        lengths: For a weight or its state, those that `fsdp` or a sharded optimiser may split.
            For a result, those that can take the rows' shards while its parts are joined.
    """

    nbytes: int
    has_rows: bool
    split: int
    lengths: tuple[int, ...] = ()

    @classmethod
    def of(cls, value: Value) -> "Array":
        pairs = list(zip(value.spec or (), value.type.shape, strict=False))
        split = next((length for axes, length in pairs if MODEL in axes), 1)
        return cls(packed_bytes(value.type), any(DATA in axes for axes, _ in pairs), split)

    def share(self, rows: float, model: int, shards: Sequence[int] = ()) -> float:
        """The part of it that a device has, with that share of the batch and that `model` axis.

        Each of the other axes, of the sizes `shards`, splits it only if it divides a length.
        """
        ways, lengths = 1 if self.split % model else model, list(self.lengths)
        if self.split in lengths:
            lengths[lengths.index(self.split)] //= ways
        for size in shards:
            if length := max((each for each in lengths if each % size == 0), default=0):
                lengths[lengths.index(length)] //= size
                ways *= size
        return (rows if self.has_rows else 1) / ways


class Scalable(NamedTuple):
    """A kernel for the whole batch on one device, and the arrays of the node that it ends with."""

    kernel: Kernel
    arrays: tuple[Array, ...]

    def scaled(self, rows: float, model: int) -> Kernel:
        """What one device runs."""
        _, _, products, operations, nbytes = self.kernel
        whole = sum(each.nbytes for each in self.arrays)
        local = sum(each.nbytes * each.share(rows, model) for each in self.arrays)
        share = rows if any(each.has_rows for each in self.arrays) else 1
        share *= min((each.share(1, model) for each in self.arrays), default=1)
        nbytes = round(nbytes * local / whole) if whole else nbytes
        return self.kernel._replace(
            products=round(products * share), operations=round(operations * share), nbytes=nbytes
        )


class Tally:
    """Some arrays of each unit: how many, and their bytes."""

    def __init__(self, units: int) -> None:
        self.counts: Floats = np.zeros(units)
        self._bytes: dict[Array, Floats] = defaultdict(lambda: np.zeros(units))

    def add(self, unit: int, array: Array, times: float = 1) -> None:
        self.counts[unit] += times
        self._bytes[array._replace(nbytes=0)][unit] += times * array.nbytes

    def nbytes(self, rows: float = 1, model: int = 1, shards: Sequence[int] = ()) -> Floats:
        """Each unit's bytes on a device."""
        shares = (sizes * like.share(rows, model, shards) for like, sizes in self._bytes.items())
        return sum(shares, np.zeros_like(self.counts))
