"""Arrays on meshes, and copying them shard to shard."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from placement.compiler.sharding.partition import named_sharding
from placement.devices import Context, Mesh, Site, as_place, device_of, members, sites
from placement.ir.constraints import is_in_host_memory
from placement.ir.graph import TensorType, Value
from placement.ir.sharding import Block, Piece, blocks, pieces, spec_on
from placement.runtime.distributed import processes, remote
from placement.runtime.distributed.digests import noted
from placement.runtime.transport import copier

HOST_MEMORY = "pinned_host"
Send: TypeAlias = Callable[[Sequence[Any]], Sequence[Any]]


@functools.cache
def jax_mesh(mesh: Mesh) -> jax.sharding.Mesh:
    """JAX's form of a mesh. This starts JAX's backends."""
    devices = np.array([device_of(each) for each in mesh.devices])
    kinds = (jax.sharding.AxisType.Auto,) * len(mesh.shape)
    return jax.sharding.Mesh(devices.reshape(*mesh.shape.values()), tuple(mesh.shape), kinds)


def sharding_of(value: Value, site: Site) -> jax.sharding.Sharding:
    """Where the array of a value is, at a site."""
    sharding: jax.sharding.Sharding
    if isinstance(site, Mesh):
        sharding = named_sharding(jax_mesh(site), spec_on(value, site))
    else:
        sharding = jax.sharding.make_single_device_sharding(device_of(site))
    return sharding.with_memory_kind(HOST_MEMORY) if value.on_host else sharding


def layout_of(array: jax.Array) -> tuple[Value, Site]:
    """The inverse of `sharding_of`, for an array on one device or with a named sharding."""
    sharding = array.sharding
    value = Value(remote.type_of(array), on_host=is_in_host_memory(sharding))
    if len(sharding.device_set) == 1 or not isinstance(sharding, jax.sharding.NamedSharding):
        return value, remote.home_of(array)
    entries: Any = (*sharding.spec, *[None] * (array.ndim - len(sharding.spec)))
    spec = tuple(each if isinstance(each, tuple) else (each,) * bool(each) for each in entries)
    return dataclasses.replace(value, spec=spec), sites(as_place(sharding.mesh, "A mesh"))[0]


def is_here(site: Site) -> bool:
    """Whether this process has any of a site's devices."""
    return any(device.process == processes.current() for device in members(site))


def stand_ins(value: Value, site: Site) -> Callable[[], jax.Array]:
    """A function that makes a new stand-in for an array of other processes."""
    if not isinstance(site, Mesh):
        return remote.stand_ins(value.type, site)
    (shape, dtype, _), sharding = value.type, sharding_of(value, site)
    return lambda: jax.make_array_from_single_device_arrays(shape, sharding, [], dtype=dtype)


def put_shards(whole: Any, value: Value, mesh: Mesh) -> jax.Array:
    """An array that every process has all of, on a mesh. Each process puts only its own shards.

    JAX's own `device_put` would have all the processes of the job compare their numbers.
    """
    if not is_here(mesh):
        return noted(stand_ins(value, mesh)(), whole)
    whole = whole if hasattr(whole, "shape") else jnp.asarray(whole)
    own = blocks(mesh, spec_on(value, mesh), value.type.shape).items()
    shards = [
        jax.device_put(
            whole[tuple(slice(s.start, s.stop) for s in block)], sharding_of(value, device)
        )
        for device, block in own
        if device.process == processes.current()
    ]
    sharding = sharding_of(value, mesh)
    return noted(jax.make_array_from_single_device_arrays(whole.shape, sharding, shards), whole)


def resharder(source: Site, sent: Value, target: Site, received: Value) -> Callable[[Any], Any]:
    """A function that starts copying an array between sites, and returns without waiting.

    JAX's own `device_put` goes through the host unless both ends are sharded alike. Every process
    with a device at either end must make this, and call it. One with none at the source gives it
    anything, and one with none at the target gets a stand-in.
    """
    if sent.on_host or received.on_host:
        send = sender(source, target, [sent], [received])
        return lambda array: send([array])[0]
    if not isinstance(sent.type.dtype, np.dtype):
        return _for_keys(source, sent, target, received)
    held, me = blocks(source, spec_on(sent, source), sent.type.shape), processes.current()
    takers = []
    for device, own in itertools.groupby(
        pieces(source, sent, target, received), lambda piece: piece.target
    ):
        involved = (piece for piece in own if me in (piece.source.process, device.process))
        parts = [(piece, _sender(piece, held[piece.source], sent.type)) for piece in involved]
        if device.process == me:
            takers.append((_assembling(parts), True))
        else:
            takers += [(send, False) for _, send in parts]
    sharding, shape = sharding_of(received, target), sent.type.shape
    reads, absent = is_here(source), None if is_here(target) else stand_ins(received, target)

    def copy(array: Any) -> Any:
        shards = {shard.device: shard.data for shard in array.addressable_shards} if reads else {}
        results = [(take(shards), is_kept) for take, is_kept in takers]
        made = [result for result, is_kept in results if is_kept]
        if absent or not isinstance(target, Mesh):
            return absent() if absent else made[0]
        return jax.make_array_from_single_device_arrays(shape, sharding, made)

    return copy


def _sender(piece: Piece, block: Block, kind: TensorType) -> Callable[[Any], Any]:
    """From the source's shards by device, to one piece on its target."""
    source, target, kind = piece.source, piece.target, kind._replace(shape=piece.shape)
    device = device_of(source)
    starts = tuple(want.start - have.start for want, have in zip(piece.block, block, strict=True))

    def cut(shards: Any) -> Any:
        # A shard that stays on its device is copied too, since either array may be donated.
        is_as_held = piece.block == block and source != target
        return shards[device] if is_as_held else _cut(shards[device], starts, piece.shape)

    if source.process != target.process:
        end = remote.crossing(source, target, kind)
        return (lambda shards: end(cut(shards))) if is_here(source) else end
    if source == target:
        return cut
    send = copier(source, target, [kind])
    return lambda shards: send([cut(shards)])[0]


def _assembling(parts: Sequence[tuple[Piece, Callable[[Any], Any]]]) -> Callable[[Any], Any]:
    """From the source's shards to one shard of the target, which is made of these pieces."""
    if len(parts) == 1:
        return parts[0][1]
    spans = zip(*(piece.block for piece, _ in parts), strict=True)
    grid = tuple(len(set(along)) for along in spans)
    return lambda shards: _joined([take(shards) for _, take in parts], grid)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _cut(array: Any, starts: tuple[int, ...], shape: tuple[int, ...]) -> Any:
    return jnp.copy(jax.lax.slice(array, starts, list(map(operator.add, starts, shape))))


@functools.partial(jax.jit, static_argnums=1)
def _joined(arrays: Sequence[Any], grid: tuple[int, ...]) -> Any:
    """The arrays, which are in row-major order on this grid, as one."""
    for axis, count in reversed(list(enumerate(grid))):
        starts = range(0, len(arrays), count)
        arrays = [jnp.concatenate(arrays[start : start + count], axis) for start in starts]
    return arrays[0]


def _for_keys(source: Site, sent: Value, target: Site, received: Value) -> Callable[[Any], Any]:
    """Typed keys travel as their bits."""
    shape, dtype, _ = sent.type
    bits = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(shape, dtype))
    kind = TensorType(bits.shape, bits.dtype)
    ends = [
        v.sharded((*spec_on(v, at), ()), kind) for v, at in ((sent, source), (received, target))
    ]
    copy = resharder(source, ends[0], target, ends[1])
    reads, absent = is_here(source), None if is_here(target) else stand_ins(received, target)

    def copy_keys(keys: Any) -> Any:
        copied = copy(jax.random.key_data(keys) if reads else None)
        return absent() if absent else jax.random.wrap_key_data(copied, dtype=dtype)

    return copy_keys


def through_devices(
    send: Send, source: Site, target: Site, sent: Sequence[Value], received: Sequence[Value]
) -> Send:
    """`send`, which goes from device to device, with a fetch before it and a store after it.

    Each is made only for values in the host's memory, and by the processes that have them.
    """
    steps = [send]
    if sent[0].on_host and is_here(source):
        steps.insert(0, _mover([value.twin() for value in sent], source))
    if received[0].on_host and is_here(target):
        steps.append(_mover(received, target))
    return lambda arrays: functools.reduce(lambda held, step: step(held), steps, arrays)


def _mover(values: Sequence[Value], site: Site) -> Send:
    """Arrays at a site, to the memory space of these values. Each shard stays with its device."""
    own = [each for each in members(site) if each.process == processes.current()]
    spaces = [sharding_of(value, device) for value in values for device in own]
    if not isinstance(site, Mesh):
        return lambda arrays: jax.device_put(list(arrays), spaces)
    shardings, devices = [sharding_of(value, site) for value in values], list(map(device_of, own))

    def move(arrays: Sequence[Any]) -> Sequence[Any]:
        held = ({each.device: each.data for each in array.addressable_shards} for array in arrays)
        moved = iter(jax.device_put([shards[at] for shards in held for at in devices], spaces))
        return [
            jax.make_array_from_single_device_arrays(a.shape, to, [next(moved) for _ in own])
            for a, to in zip(arrays, shardings, strict=True)
        ]

    return move


def sender(source: Site, target: Site, sent: Sequence[Value], received: Sequence[Value]) -> Send:
    """As `copier`, between two devices of this process, or where either end is a mesh."""
    if any(value.on_host for value in (*sent, *received)):
        ends = [value.twin() for value in sent], [value.twin() for value in received]
        pairs = zip(sent, received, strict=True)
        is_local = source == target and all(
            spec_on(a, source) == spec_on(b, target) for a, b in pairs
        )
        send = list if is_local else sender(source, target, *ends)
        return through_devices(send, source, target, sent, received)
    if isinstance(source, Context) and isinstance(target, Context):
        return copier(source, target, [value.type for value in sent])
    copies = [resharder(source, a, target, b) for a, b in zip(sent, received, strict=True)]
    return lambda arrays: [copy(array) for copy, array in zip(copies, arrays, strict=True)]
