"""Sharding constraints as the user's model has them: by the names of axes, and for no one mesh."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import jax

from placement.ir import ops
from placement.ir.graph import Node, Op, Spec

# A spec in which `None` leaves an axis of the array for the engine to choose.
OpenSpec: TypeAlias = tuple[tuple[str, ...] | None, ...]


def spec_of(entries: Any, rank: int) -> OpenSpec:
    """What one of JAX's `PartitionSpec`s says of an array."""

    def axes(entry: Any) -> tuple[str, ...] | None:
        if entry is jax.P.UNCONSTRAINED:
            return None
        return entry if isinstance(entry, tuple) else (entry,) * (entry is not None)

    spec = tuple(map(axes, entries.partitions))
    return spec + ((),) * (rank - len(spec))


def closed(spec: OpenSpec) -> Spec:
    """The spec with nothing chosen where it is open."""
    return tuple([axes or () for axes in spec])


def constraint(sharding: Any, rank: int, is_type: bool = False) -> Op | None:
    """The op that asks for a sharding, if that says anything.

    Args:
        is_type: Whether it is part of an array's type, and so tells only of explicit axes.
    """
    if not isinstance(sharding, jax.NamedSharding) or not rank:
        return None
    spec, mesh = spec_of(sharding.spec, rank), sharding.mesh
    if is_type and not mesh.explicit_axes:
        return None
    if is_type and mesh.auto_axes:
        spec = tuple([axes or None for axes in spec])
    # An axis of one device did nothing on the user's mesh, so ours need not have it.
    idle = tuple([axis for axis, size in mesh.shape.items() if size == 1])
    return ops.with_params(ops.CONSTRAINT, spec=spec, idle=idle)


def is_in_host_memory(sharding: Any) -> bool:
    """Whether a sharding has one of the host's memory kinds."""
    return getattr(sharding, "memory_kind", None) in ("pinned_host", "unpinned_host")


def asked(node: Node) -> OpenSpec | None:
    """The spec that a constraint gives its result."""
    is_constraint = node.op.name == ops.CONSTRAINT.name
    return node.op.params.get("spec", node.outputs[0].spec) if is_constraint else None


def result_sharding(params: Mapping[str, Any]) -> tuple[Mapping[str, Any], Any]:
    """A primitive's parameters without the sharding of its result, and that, if it splits any."""
    for key in ("out_sharding", "sharding"):
        if isinstance(sharding := params.get(key), jax.NamedSharding):
            return {**params, key: None}, sharding if any(sharding.spec.partitions) else None
    return params, None


def shown(spec: OpenSpec) -> str:
    """A spec as the user would write it."""
    entries = (
        "P.UNCONSTRAINED" if axes is None else repr(axes if len(axes) > 1 else [*axes, None][0])
        for axes in spec
    )
    return f"P({', '.join(entries)})"
