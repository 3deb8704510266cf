"""Where an array's numbers are: whole on one device, in shards on a mesh, or offloaded."""

import functools
from typing import Any, NamedTuple, TypeAlias, cast

import jax
import numpy as np

from placement.compiler.sharding.partition import named_sharding
from placement.devices import Context, Mesh, Site, device_of, home, members
from placement.ir.graph import Port, Spec, TensorType, Value
from placement.ir.sharding import spec_on
from placement.runtime import meshes
from placement.runtime.distributed import processes
from placement.runtime.transport import put


class Shards(NamedTuple):
    """A mesh and a spec that fits it; or, for an array in the host's memory, any site."""

    site: Site
    spec: Spec
    on_host: bool = False


Layout: TypeAlias = Context | Shards


def layout_at(port: Port) -> Layout:
    """How a plan takes or gives the array of one of its ports."""
    site, on_host = port.site, port.value.on_host
    if isinstance(site, Mesh) or on_host:
        return Shards(site, spec_on(port.value, site), on_host)
    return site


def is_on_host(layout: Layout) -> bool:
    """Whether it is in the host's memory."""
    return isinstance(layout, Shards) and layout.on_host


def on_devices(layout: Layout) -> Layout:
    """The same layout in the devices' own memory."""
    if not isinstance(layout, Shards):
        return layout
    return layout._replace(on_host=False) if isinstance(layout.site, Mesh) else layout.site


def site_of(layout: Layout) -> Site:
    """The mesh, or the device."""
    return layout.site if isinstance(layout, Shards) else layout


def context_of(layout: Layout) -> Context:
    """The device, or the first of the mesh."""
    return home(site_of(layout))


@functools.lru_cache(maxsize=1 << 10)
def sharding(layout: Layout) -> jax.sharding.Sharding:
    """JAX's form of a layout."""
    site, found = (
        site_of(layout),
        jax.sharding.make_single_device_sharding(device_of(context_of(layout))),
    )
    if isinstance(layout, Shards) and isinstance(site, Mesh):
        found = named_sharding(meshes.jax_mesh(site), layout.spec)
    return cast(
        jax.sharding.Sharding,
        found.with_memory_kind(meshes.HOST_MEMORY) if is_on_host(layout) else found,
    )


def destination(layout: Layout) -> Any:
    """What to tell `jax.device_put`."""
    return sharding(layout) if isinstance(layout, Shards) else device_of(layout)


def laid_out(array: Any, layout: Layout) -> jax.Array:
    """As `put`, for any layout. Every process with a device at either end must make the call."""
    is_placed = isinstance(array, jax.Array) and array.committed
    if not isinstance(layout, Shards) and not (is_placed and len(array.sharding.device_set) > 1):
        return put(array, layout)
    if is_placed and array.sharding == sharding(layout):
        return cast(jax.Array, array)
    # JAX may alias host memory, so it gets a private copy.
    array = array if isinstance(array, jax.Array) else np.array(array, order="C")
    with jax.enable_x64(True), jax.core.eval_context():
        if not processes.several():
            return cast(jax.Array, jax.device_put(array, destination(layout)))
        if is_on_host(layout):
            array = laid_out(array, on_devices(layout))
            is_here = meshes.is_here(site_of(layout))
            return cast(jax.Array, jax.device_put(array, sharding(layout)) if is_here else array)
        spec = layout.spec if isinstance(layout, Shards) else None
        wanted, target = Value(TensorType(array.shape, array.dtype), spec=spec), site_of(layout)
        if isinstance(target, Mesh) and not is_placed:
            return meshes.put_shards(array, wanted, target)
        value, source = meshes.layout_of(array)
        if meshes.is_here(source) or meshes.is_here(target):
            return cast(jax.Array, meshes.resharder(source, value, target, wanted)(array))
        return meshes.stand_ins(wanted, target)()


def processes_of(layout: Layout) -> set[int]:
    """The processes that hold any of such an array."""
    return {device.process for device in members(site_of(layout))}


def fitted(array: jax.Array, layout: Layout) -> jax.Array:
    """As `laid_out`, for an array that needs no moving if the layout is one device."""
    return laid_out(array, layout) if isinstance(layout, Shards) else array
