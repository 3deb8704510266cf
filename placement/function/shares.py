"""A spread stack as the user holds it: one leaf, whose shares are on their own devices.

Equal shares on devices of their own make a sharded `jax.Array`. JAX has no sharding for any others,
so those are a `Shares`.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from placement.compiler.stacks.spread import Spread, overlap, with_size
from placement.devices import Context, Mesh, Site, cpu, device_of, home, sites
from placement.errors import PlacementWarning, listed
from placement.function.moves import put
from placement.ir import jax_internals
from placement.ir.constraints import closed, is_in_host_memory, spec_of
from placement.ir.graph import Port, TensorType, Value
from placement.ir.sharding import spread as finest
from placement.runtime import meshes
from placement.runtime.distributed import processes, remote

_ON_THE_WHOLE = frozenset(
    "T all any at conj copy flatten imag max mean min ravel real reshape std sum tolist "
    "transpose".split()
)


class Shares:
    """One array, held as consecutive `shares` along `axis`.

    Placed functions take it as it is, arithmetic keeps its shares, and NumPy reads it whole.
    """

    sharding = None
    __array_priority__ = 1000

    def __init__(self, shares: Sequence[jax.Array], axis: int = 0) -> None:
        self.shares, self.axis, first = tuple(shares), axis, shares[0]
        ends = itertools.accumulate((share.shape[axis] for share in shares), initial=0)
        self.ranges = list(itertools.starmap(range, itertools.pairwise(ends)))
        self.type = with_size(
            TensorType(first.shape, first.dtype, first.aval.weak_type), axis, self.ranges[-1].stop
        )
        self.shape, self.dtype, self.ndim = self.type.shape, first.dtype, first.ndim
        self.size, self.nbytes = self.type.size, self.type.nbytes

    @property
    def aval(self) -> Any:
        return _aval(self.type).update(memory_space=self.shares[0].aval.memory_space)

    def __repr__(self) -> str:
        held = (
            f"{r.start}:{r.stop} on {listed(sorted(map(Context, s.sharding.device_set)), 2)}"
            for r, s in zip(self.ranges, self.shares, strict=True)
        )
        return f"Shares({self.type}, axis={self.axis}, {', '.join(held)})"

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        return np.asarray(self)[index]

    def __iter__(self) -> Any:
        return iter(np.asarray(self))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        held = (remote.readable(share, "A share of this stack") for share in self.shares)
        return np.concatenate([np.asarray(share, dtype) for share in held], self.axis)

    def __jax_array__(self) -> jax.Array:
        if isinstance(jax.lax.iota(np.int32, 1), jax.core.Tracer):
            return jnp.concatenate(self.shares, self.axis)  # A placed function undoes this.
        return jnp.asarray(self.gathered())

    def __getattr__(self, name: str) -> Any:
        if name not in _ON_THE_WHOLE:
            raise AttributeError(f"A Shares has no attribute {name!r}.")
        return getattr(self.__jax_array__(), name)

    def gathered(self) -> Any:
        """All of it, for a JAX function that knows nothing of shares."""
        warnings.warn(
            f"A JAX function was given {self!r}, so all of it is put on one device. Call "
            "the function inside pl.jit, which works on each share where it is.",
            PlacementWarning,
            stacklevel=2,
        )
        return np.asarray(self)

    def astype(self, dtype: Any) -> Shares:
        """The same shares, in another element type."""
        return Shares([share.astype(dtype) for share in self.shares], self.axis)

    def devices(self) -> set[Any]:
        """The devices that hold a share."""
        return {device for share in self.shares for device in share.sharding.device_set}

    def block_until_ready(self) -> Shares:
        """Wait until every share is computed."""
        jax.block_until_ready(self.shares)
        return self

    def is_deleted(self) -> bool:
        """Whether it was donated."""
        return any(share.is_deleted() for share in self.shares)

    def __neg__(self) -> Shares:
        return Shares([-share for share in self.shares], self.axis)

    def _with(self, function: Callable[[Any, Any], Any], is_reflected: bool, other: Any) -> Shares:
        """Arithmetic, share by share."""
        along = self.axis - self.ndim + np.ndim(other)
        if np.ndim(other) > self.ndim:
            return NotImplemented  # type: ignore[no-any-return]
        is_cut = along >= 0 and np.shape(other)[along] != 1
        if is_cut and np.shape(other)[along] != self.shape[self.axis]:
            return NotImplemented  # type: ignore[no-any-return]
        results = []
        for share, layers in zip(self.shares, self.ranges, strict=True):
            like, site = meshes.layout_of(share)
            piece = layers_of(other, along, layers, site) if is_cut else other
            if isinstance(piece, jax.Array):
                piece = put(piece, like if piece.shape == share.shape else _whole(piece), site)
            results.append(function(piece, share) if is_reflected else function(share, piece))
        return Shares(results, self.axis)

    __add__ = __radd__ = functools.partialmethod(_with, operator.add, False)
    __sub__ = functools.partialmethod(_with, operator.sub, False)
    __rsub__ = functools.partialmethod(_with, operator.sub, True)
    __mul__ = __rmul__ = functools.partialmethod(_with, operator.mul, False)
    __truediv__ = functools.partialmethod(_with, operator.truediv, False)
    __rtruediv__ = functools.partialmethod(_with, operator.truediv, True)
    __pow__ = functools.partialmethod(_with, operator.pow, False)


jax_internals.accept_as_array(Shares, Shares.gathered)


class AbstractShares(jax.ShapeDtypeStruct):
    """The type of a `Shares`, with its `spread`. Its `sharding` is the host, for other loaders."""

    spread: Spread
    shares: tuple[jax.ShapeDtypeStruct, ...]


@dataclasses.dataclass(frozen=True)
class Outline:
    """A leaf without its numbers: its shape, and where it is."""

    shape: tuple[int, ...]
    sharding: Any
    shares: tuple[Outline, ...]

    @staticmethod
    def of(leaf: Any) -> Outline:
        shares = tuple(map(Outline.of, shares_like(leaf)))
        return Outline(getattr(leaf, "shape", ()), getattr(leaf, "sharding", None), shares)


def shares_like(leaf: Any) -> Sequence[Any]:
    """The shares of a `Shares`, or their types. Any other leaf has none."""
    return leaf.shares if isinstance(leaf, Shares | AbstractShares | Outline) else ()


def abstract(
    kind: TensorType, spread: Spread | None, ports: Sequence[Port]
) -> jax.ShapeDtypeStruct:
    """What stands for an array at one port, or with a share at each, for a loader to fill."""
    if spread is None:
        own = meshes.sharding_of(ports[0].value, ports[0].site)
        return jax.ShapeDtypeStruct(kind.shape, kind.dtype, sharding=own, weak_type=kind.weak)
    if not any(port.value.on_host for port in ports) and (sharding := sharding_of(spread)):
        return jax.ShapeDtypeStruct(kind.shape, kind.dtype, sharding=sharding, weak_type=kind.weak)
    host = jax.sharding.make_single_device_sharding(device_of(cpu(process=processes.current())))
    made = AbstractShares(kind.shape, kind.dtype, sharding=host, weak_type=kind.weak)  # type: ignore[no-untyped-call]
    object.__setattr__(made, "spread", spread)
    object.__setattr__(made, "shares", tuple([abstract(p.value.type, None, [p]) for p in ports]))
    return made


def filled(like: Any, read: Callable[[tuple[slice, ...]], Any]) -> Any:
    """An array of that type and in that place. `read` gives the numbers of one part at a time."""
    everything = (slice(None),) * len(like.shape)
    if not isinstance(like, AbstractShares):
        if like.sharding is None:
            return jnp.asarray(read(everything))
        made = jax.make_array_from_callback(like.shape, like.sharding, read, like.dtype)  # type: ignore[arg-type]
        return jax.block_until_ready(made)
    spread, shares = like.spread, []

    def read_share(layers: range, index: tuple[slice, ...]) -> Any:
        own = layers[index[spread.axis]]
        return read((*index[: spread.axis], slice(own.start, own.stop), *index[spread.axis + 1 :]))

    ranges = spread.ranges(like.shape)
    for layers, share, place in zip(ranges, like.shares, spread.places, strict=True):
        if meshes.is_here(sites(place)[0]):
            shares.append(filled(share, functools.partial(read_share, layers)))
        else:
            spec = getattr(share.sharding, "spec", ())
            value = Value(
                TensorType(share.shape, share.dtype), spec=closed(spec_of(jax.P(*spec), share.ndim))
            )
            shares.append(meshes.stand_ins(value, sites(place)[0])())
    return Shares(shares, spread.axis)


@functools.lru_cache(maxsize=256)
def sharding_of(spread: Spread) -> jax.sharding.NamedSharding | None:
    """JAX's name for a spread, if it has one. Replicas have none: they know a share by identity."""
    devices = {place for place in spread.places if isinstance(place, Context)}
    if len(devices) < sum(spread.units) or len({each.device_type for each in devices}) > 1:
        return None
    mesh = jax.sharding.Mesh(np.array([device_of(home(p)) for p in spread.places]), ("layers",))
    return jax.sharding.NamedSharding(mesh, jax.P(*[None] * spread.axis, "layers"))


def joined(shares: Sequence[jax.Array], spread: Spread, kind: TensorType) -> Any:
    """The leaf that holds these shares. Nothing is copied."""
    sharding = None if kind.weak else sharding_of(spread)
    if sharding and any(is_in_host_memory(share.sharding) for share in shares):
        sharding = None
    if sharding and processes.several():
        # A result that every process is given is no longer where its share belongs.
        if [Context(*share.sharding.device_set) for share in shares] != list(spread.places):
            return Shares(shares, spread.axis)
        shares = [share for share in shares if not remote.is_elsewhere(share)]
    if sharding is None:
        return Shares(shares, spread.axis)
    return jax.make_array_from_single_device_arrays(
        kind.shape, sharding, list(shares), dtype=kind.dtype
    )


def separated(leaf: Any, spread: Spread, kind: TensorType) -> Sequence[Any]:
    """A leaf's shares: the very arrays that it holds, if it has this spread."""
    if isinstance(leaf, jax.ShapeDtypeStruct) or (
        hasattr(leaf, "is_deleted") and leaf.is_deleted()
    ):
        return [leaf] * len(spread.places)  # Moving it says what is wrong.
    if (
        isinstance(leaf, jax.Array)
        and leaf.sharding == sharding_of(spread)
        and leaf.is_fully_addressable
    ):
        return [shard.data for shard in leaf.addressable_shards]
    ranges = spread.ranges(kind.shape)
    if isinstance(leaf, Shares) and (leaf.axis, leaf.ranges) == (spread.axis, ranges):
        return leaf.shares
    targets = (sites(place)[0] for place in spread.places)
    return list(map(functools.partial(layers_of, leaf, spread.axis), ranges, targets))


def layers_of(leaf: Any, axis: int, layers: range, target: Site) -> Any:
    """Some of a leaf's layers. Those from several devices are joined on `target`, and only they."""
    found = []
    for array, own in _held(leaf, axis):
        if common := overlap(own, layers):
            index = (
                *[slice(None)] * axis,
                slice(common.start - own.start, common.stop - own.start),
            )
            if common != own:
                array = remote.readable(array, "A share to cut")
                is_on_host = is_in_host_memory(getattr(array, "sharding", None))
                array = (np.asarray(array) if is_on_host else array)[index]
            found.append(array)
    if len(found) == 1:
        return found[0]
    held = [remote.readable(array, "A share to join") for array in found]
    like = _whole(held[0])
    if isinstance(target, Mesh):  # Each device takes its part of every layer.
        like = like.sharded(finest(Value(with_size(like.type, axis, 1)), target))
    return jnp.concatenate([put(array, like, target) for array in held], axis)


def _whole(array: Any) -> Value:
    return Value(TensorType(array.shape, array.dtype))


def as_shares(leaf: Any) -> Shares | None:
    """A leaf's shares, if it is a stack of either form."""
    if isinstance(leaf, jax.Array) and len(leaf.sharding.device_set) > 1:
        for axis in range(leaf.ndim):
            if len(held := _held(leaf, axis)) > 1:
                return Shares([array for array, _ in held], axis)
    return leaf if isinstance(leaf, Shares) else None


def _held(leaf: Any, axis: int) -> list[tuple[Any, range]]:
    """The arrays that hold a leaf's layers, in order."""
    size = leaf.shape[axis] if hasattr(leaf, "shape") else len(leaf)
    if isinstance(leaf, Shares) and leaf.axis == axis:
        return list(zip(leaf.shares, leaf.ranges, strict=True))
    if not isinstance(leaf, jax.Array):
        return [(np.asarray(leaf), range(size))]
    kind = TensorType(leaf.sharding.shard_shape(leaf.shape), leaf.dtype)
    if kind.shape == leaf.shape or with_size(kind, axis, size).shape != leaf.shape:
        return [(leaf, range(size))]
    local = {shard.device: shard.data for shard in leaf.addressable_shards}
    holders = {
        index[axis].start: d for d, index in leaf.sharding.devices_indices_map(leaf.shape).items()
    }
    return [
        (
            local[d] if d in local else remote.stand_ins(kind, Context(d))(),
            range(start, start + kind.shape[axis]),
        )
        for start, d in sorted(holders.items())
    ]


@functools.lru_cache(maxsize=1024)
def _aval(kind: TensorType) -> Any:
    return jax.typeof(jax.ShapeDtypeStruct(kind.shape, kind.dtype, weak_type=kind.weak))
