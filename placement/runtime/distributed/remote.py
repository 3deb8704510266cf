"""Arrays of other processes, and the transport between processes.

Where one process holds an array, each of the others holds a stand-in: a JAX array with the same
shape, type and device, and no numbers. JAX computes on stand-ins by making more of them.

A copy between processes is a `ppermute` over a mesh of its two devices. Both ends launch it, and
all processes launch copies in one order, so none can wait for another that waits for it.
"""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from placement.devices import Context, cpu, device_of
from placement.errors import ProcessError
from placement.ir import jax_internals
from placement.ir.constraints import is_in_host_memory
from placement.ir.graph import TensorType
from placement.runtime.distributed import processes
from placement.runtime.mirrors import mirrors_of

Array = TypeVar("Array", bound=Any)

_AXIS = "ends"
# The CPU backend runs a program of under 1,000 operations on the calling thread, where a copy
# would hold up the host until its other end came. So each copy also adds up this many numbers.
_BALLAST = TensorType((2048,), np.dtype(np.float32))

_queues = itertools.count(1)
_zeros: weakref.WeakValueDictionary[Any, jax.Array] = weakref.WeakValueDictionary()


def type_of(array: jax.Array) -> TensorType:
    """The type of an array or of a stand-in."""
    return TensorType(array.shape, array.dtype, jax.typeof(array).weak_type)


def home_of(array: jax.Array) -> Context:
    """The device of an array or of a stand-in, or the first of several."""
    return min(map(Context, array.sharding.device_set))


def is_elsewhere(array: Any) -> bool:
    """Whether `array` is a stand-in, or is on a mesh that is partly another process's."""
    return isinstance(array, jax.Array) and not array.is_fully_addressable


def stand_ins(kind: TensorType, context: Context) -> Callable[[], jax.Array]:
    """A function that makes a new stand-in for an array of another process."""
    return jax_internals.absent_arrays(kind, device_of(context))


def held_here(array: Any) -> Any:
    """`array`, or for a stand-in, this process's copy of it. `None` if there is none."""
    if not is_elsewhere(array):
        return array
    if array.sharding.addressable_devices and array.is_fully_replicated:
        return array.addressable_data(0)
    return next((copy for copy in mirrors_of(array).values() if not is_elsewhere(copy)), None)


def readable(array: Array, what: str) -> Array:
    """As `held_here`, but it is an error if there is none."""
    held: Array | None = held_here(array)
    if held is None:
        raise ProcessError(
            f"{what} is on {home_of(array)}, so process {processes.current()} cannot read it. "
            "Call placement.fetch on it in every process, which gives each its numbers."
        )
    return held


def move(array: jax.Array, source: Context, target: Context) -> jax.Array:
    """An array of one process on a device of another. Both must call this; others may."""
    kind, me = type_of(array), processes.current()
    if me == source.process and is_in_host_memory(array.sharding):
        with jax.enable_x64(True):
            array = jax.device_put(
                array, jax.sharding.make_single_device_sharding(device_of(source))
            )
    if me in (source.process, target.process):
        received = crossing(source, target, kind)(array)
        if me == target.process:
            return received
    return stand_ins(kind, target)()


def crossing(source: Context, target: Context, kind: TensorType) -> Callable[[Any], jax.Array]:
    """This process's end of a copy. It starts the copy, and returns without waiting.

    The sender gives it the array, and what it gets only tells when that has gone. The receiver
    gives it anything, and gets the array.
    """
    end = route_of(source, target).end(kind)
    if device_of(source).platform == device_of(target).platform:
        return end
    if processes.current() == source.process:
        return lambda array: end(jax.device_put(array, device_of(cpu(0, process=source.process))))
    return lambda nothing: jax.device_put(end(nothing), device_of(target))


def route_of(source: Context, target: Context) -> "Route":
    """The route that copies take. Both of its processes must ask for it first at the same point."""
    if device_of(source).platform == device_of(target).platform:
        return _route(source, target)
    # A mesh has one kind of device, so arrays go by way of the hosts.
    return _route(cpu(0, process=source.process), cpu(0, process=target.process))


class Route:
    """One direction between two devices.

    Its copies have a queue of their own. In the device's, a receive that was launched early would
    hold up all the work behind it, and so would a send whose receiver was busy.

    Attributes:
        device: This process's end.
        ballast: What a program adds up there, so as not to run on the calling thread.
    """

    def __init__(self, source: Context, target: Context) -> None:
        self._sends = processes.current() == source.process
        self.device = device_of(source if self._sends else target)
        mesh = jax.sharding.Mesh(np.array([device_of(source), device_of(target)]), (_AXIS,))
        # Calling the two ends' arrays replicas of one spares them any change of shape.
        self._sharding = jax.sharding.NamedSharding(mesh, jax.P())
        self._model = jax.jit(
            jax.shard_map(_permute, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
        )
        self._compiled = functools.cache(self._compile)
        self._queue = next(_queues)
        self.ballast = self._blank(_BALLAST)
        self._ballast = self._on_mesh(self.ballast)
        # The first copy connects the ends, and gives up soon unless they come to it together.
        first = self.end(_BALLAST)
        processes.exchange(
            f"connecting {source} to {target}", None, (source.process, target.process)
        )
        first(self.ballast).block_until_ready()

    def in_turn(self) -> contextlib.AbstractContextManager[None]:
        """Within this, a launch comes after the copies so far, and before those to come."""
        return jax_internals.queue(self._queue)

    def end(self, kind: TensorType) -> Callable[[Any], jax.Array]:
        """As `crossing`."""
        if not isinstance(kind.dtype, np.dtype):
            return self._end_for_keys(kind)
        executable = self._compiled(kind)
        # Both ends must run the very same program, so the receiver too needs an array to give it.
        blank = None if self._sends else self._blank(kind)

        def launch(array: Any) -> jax.Array:
            operand = self._on_mesh(array if blank is None else blank)
            with jax.enable_x64(True), self.in_turn():
                result: jax.Array = executable(operand, self._ballast)[0].addressable_data(0)
            return result

        return launch

    def _end_for_keys(self, kind: TensorType) -> Callable[[Any], jax.Array]:
        bits = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(kind.shape, kind.dtype))
        end = self.end(TensorType(bits.shape, bits.dtype))
        if self._sends:
            return lambda keys: end(jax.random.key_data(keys))
        return lambda nothing: jax.random.wrap_key_data(end(nothing), dtype=kind.dtype)

    def _compile(self, kind: TensorType) -> Any:
        example = jax.ShapeDtypeStruct(*kind[:2], weak_type=kind.weak, sharding=self._sharding)
        # JAX 0.12 pairs the ends by their programs' fingerprints, which would cover the callers.
        with jax.enable_x64(True), jax.disable_jit(False), jax_internals.without_tracebacks():
            return self._model.lower(example, self._ballast).compile()

    def _blank(self, kind: TensorType) -> jax.Array:
        key = kind[:2], self.device
        if (blank := _zeros.get(key)) is None:
            with jax.enable_x64(True), jax.core.eval_context():
                blank = _zeros[key] = jax.device_put(np.zeros(*kind[:2]), self.device)
        return blank

    def _on_mesh(self, array: jax.Array) -> jax.Array:
        return jax.make_array_from_single_device_arrays(array.shape, self._sharding, [array])


_route = functools.cache(Route)


def _permute(array: jax.Array, ballast: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jax.lax.ppermute(array, _AXIS, [(0, 1)]), ballast + 1
