"""Putting arrays on devices, and copying them between devices."""

import functools
from collections.abc import Callable, Sequence
from operator import attrgetter, methodcaller
from typing import Any

import jax
import numpy as np
from jax.sharding import make_single_device_sharding

from placement.devices import Context, device_of
from placement.errors import DeviceError
from placement.ir import jax_internals
from placement.ir.graph import TensorType
from placement.runtime.distributed import processes, remote
from placement.runtime.distributed.digests import noted

_is_deleted, _is_committed = methodcaller("is_deleted"), attrgetter("committed")


def put(array: Any, context: Context) -> jax.Array:
    """A NumPy or JAX array on `context`, with its element type kept.

    Among several processes, all have their own of a NumPy array or an uncommitted one. A committed
    one is taken to be one process's, so it is sent, and the receiver must make this call too.
    """
    if not isinstance(array, jax.Array):
        # JAX may alias host memory, or read it after returning, so it gets a private copy.
        array = np.array(array, order="C")
    elif array.committed and processes.several():
        if (home := remote.home_of(array)).process != context.process:
            return remote.move(array, home, context)
        if remote.is_elsewhere(array):
            return remote.stand_ins(remote.type_of(array), context)()
    with jax.enable_x64(True):
        placed: jax.Array = jax.device_put(array, make_single_device_sharding(device_of(context)))
    return noted(placed, array)


def waits(source: Context, target: Context) -> bool:
    """Whether a copy goes between two of JAX's backends, and so returns only when it is done."""
    return device_of(source).client is not device_of(target).client


@functools.cache
def check_route(source: Context, target: Context) -> None:
    """Send a few numbers once. On some hosts, copies between GPUs silently give zeros."""
    sent = np.arange(1, 1025, dtype=np.int32)
    with jax.ensure_compile_time_eval(), jax.transfer_guard("allow"):
        there = jax.device_put(jax.device_put(sent, device_of(source)), device_of(target))
        is_same = np.array_equal(there, sent)
    if not is_same:
        raise DeviceError(
            f"Numbers copied from {source} to {target} arrived changed, so this machine's copies "
            "between them cannot be trusted. Known causes are the IOMMU and PCIe's access control "
            "services. Turn those off, or use devices that are not this pair."
        )


def copier(
    source: Context, target: Context, types: Sequence[TensorType]
) -> Callable[[Sequence[jax.Array]], Sequence[jax.Array]]:
    """A function that starts copying arrays of these types, and unless it `waits`, returns."""
    device = device_of(target)
    plain = all(isinstance(each.dtype, np.dtype) for each in types)
    direct = plain and not waits(source, target)
    fast = jax_internals.fast_copier(device, len(types)) if direct else None
    if device.platform != "cpu" and not waits(source, target):
        check_route(source, target)

    def copy(arrays: Sequence[jax.Array]) -> Sequence[jax.Array]:
        # Given a deleted array, the fast copy crashes the process. The public one raises.
        # It would also leave the copy of an uncommitted array free to move again.
        if fast and not any(map(_is_deleted, arrays)) and all(map(_is_committed, arrays)):
            try:
                return fast(arrays)
            except jax.errors.JaxRuntimeError:
                pass  # A transfer guard takes the fast copy for an implicit one, and may refuse it.
        copies: Sequence[jax.Array] = jax.device_put(arrays, device)
        return copies

    return copy
