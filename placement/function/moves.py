"""Putting an array on a site, from wherever it is."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from placement.devices import Site
from placement.ir.graph import Spec, TensorType, Value
from placement.runtime.meshes import layout_of, resharder, sharding_of


def put(array: Any, value: Value, site: Site) -> jax.Array:
    """An array of this process, sharded as `value` is at a site. It goes there shard to shard."""
    wanted, held = sharding_of(value, site), getattr(array, "sharding", None)
    is_on_mesh = isinstance(held, jax.NamedSharding) and held.mesh.size > 1 and array.ndim
    with jax.ensure_compile_time_eval():
        if (
            is_on_mesh
            and array.is_fully_addressable
            and not wanted.is_equivalent_to(array.sharding, array.ndim)
        ):
            sent, source = layout_of(array)
            ends = (sent.spec, sent.on_host), (value.spec, value.on_host)
            placed: jax.Array = _route(sent.type, source, site, *ends)(array)
        else:
            placed = jax.device_put(array, wanted)
    return placed


@functools.lru_cache(maxsize=256)
def _route(
    kind: TensorType, source: Site, target: Site, *ends: tuple[Spec | None, bool]
) -> Callable[[Any], Any]:
    sent, received = (Value(kind, spec=spec, on_host=on_host) for spec, on_host in ends)
    return resharder(source, sent, target, received)
