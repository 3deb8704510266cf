"""Putting arrays on devices, and copying them between devices."""

from collections.abc import Callable, Sequence
from operator import methodcaller
from typing import Any

import jax
import numpy as np
from jax.sharding import make_single_device_sharding

from placement.devices import Context, device_of
from placement.ir import jax_internals
from placement.ir.graph import TensorType
from placement.runtime.distributed import processes, remote
from placement.runtime.distributed.digests import noted

_is_deleted = methodcaller("is_deleted")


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


def copier(
    source: Context, target: Context, types: Sequence[TensorType]
) -> Callable[[Sequence[jax.Array]], Sequence[jax.Array]]:
    """A function that starts copying arrays of these types, and unless it `waits`, returns."""
    device = device_of(target)
    plain = all(isinstance(each.dtype, np.dtype) for each in types)
    direct = plain and not waits(source, target)
    fast = jax_internals.fast_copier(device, len(types)) if direct else None

    def copy(arrays: Sequence[jax.Array]) -> Sequence[jax.Array]:
        # Given a deleted array, the fast copy crashes the process. The public one raises.
        if fast is not None and not any(map(_is_deleted, arrays)):
            try:
                return fast(arrays)
            except jax.errors.JaxRuntimeError:
                pass  # A transfer guard takes the fast copy for an implicit one, and may refuse it.
        copies: Sequence[jax.Array] = jax.device_put(arrays, device)
        return copies

    return copy
