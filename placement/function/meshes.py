"""JAX's meshes around a function: the one that it is traced under, and its arguments' own."""

import contextlib
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax

from placement.devices import Mesh
from placement.errors import BadValueError, Finding, PlacementError, listed
from placement.function import nnx
from placement.function.arguments import Call
from placement.function.settings import Settings
from placement.function.shares import shares_like
from placement.function.stacks import Leaves
from placement.ir.constraints import OpenSpec, closed, spec_of
from placement.ir.graph import Graph, Port, Spec, Value
from placement.ir.sharding import fit, spec_on, without

_Result = TypeVar("_Result")
_LIBRARIES = ("contextlib", "flax", "jax", "placement")


class _Offer(threading.local):
    # Whether a function with meshes is traced under one, and the last that was.
    is_open = True
    taken: Any = None


_offer = _Offer()


@contextlib.contextmanager
def under_own_mesh(settings: Settings) -> Iterator[None]:
    """Within this, a bare `PartitionSpec` can name the axes of the settings' meshes."""
    sizes: dict[str, int] = {}
    for place in (*settings.group2ctx.values(), settings.ctx):
        for axis, size in place.shape.items() if isinstance(place, Mesh) else ():
            sizes[axis] = size if sizes.get(axis, 1) == 1 else sizes[axis]
    if not (sizes and _offer.is_open and jax.sharding.get_abstract_mesh().empty):
        yield
        return
    kinds = (jax.sharding.AxisType.Auto,) * len(sizes)
    _offer.taken = mesh = jax.sharding.AbstractMesh(tuple(sizes.values()), tuple(sizes), kinds)
    with jax.sharding.use_abstract_mesh(mesh):
        yield


def with_any_mesh(trace: Callable[[], _Result]) -> _Result:
    """`trace()`, and again without `under_own_mesh` if the model turns out to bring its own.

    JAX refuses to mix two meshes in one trace, and tells of that only in its message.
    """
    _offer.taken = None
    try:
        return trace()
    except (ValueError, TypeError) as error:
        if _offer.taken is None or not _is_about_meshes(error):
            raise
        first, axes = error, _offer.taken.axis_names
    _offer.is_open = False
    try:
        return trace()
    except (ValueError, TypeError, RuntimeError) as error:
        if not _is_about_meshes(error):
            raise
        raise BadValueError(
            f"The annotation{_line_of(first)} does not suit its array or the function's meshes, "
            f"whose axes are {listed(axes)}. Give it at most one entry for each axis of the array, "
            "and only those names, or call the function under jax.set_mesh with the mesh that "
            f"the model was written for. JAX says: {first}"
        ) from first
    finally:
        _offer.is_open = True


def _line_of(error: Exception) -> str:
    """The innermost line that led to an error, of those that are not JAX's, Flax's or ours."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES:
            return f" at {Path(frame.f_code.co_filename).name}:{line}"
    return ""


def _is_about_meshes(error: Exception) -> bool:
    return not isinstance(error, PlacementError) and "mesh" in str(error).lower()


def typed_sharding(leaf: Any) -> Any:
    """An argument's sharding, if that is part of its type: if it has explicit axes."""
    sharding, current = getattr(leaf, "sharding", None), jax.sharding.get_abstract_mesh()
    if not isinstance(sharding, jax.NamedSharding) or not sharding.mesh.explicit_axes:
        return None
    mesh = sharding.mesh.abstract_mesh
    return jax.NamedSharding(mesh, sharding.spec) if current.empty or current == mesh else None


class _Layout(NamedTuple):
    """How an array is sharded, on whichever devices. `sizes` are the axes of more than one."""

    spec: Spec
    sizes: dict[str, int]


def _layout(array: Any) -> _Layout | None:
    sharding = getattr(array, "sharding", None)
    if not isinstance(sharding, jax.NamedSharding) or sharding.mesh.size == 1 or not array.shape:
        return None
    spec = closed(spec_of(sharding.spec, len(array.shape)))
    return _Layout(spec, _cutting(sharding.mesh.shape))


def _cutting(sizes: Any) -> dict[str, int]:
    return {axis: size for axis, size in sizes.items() if size > 1}


class OwnShardings:
    """The shardings that arguments on meshes came with, or that NNX declares for them.

    Args:
        graph: Placed. Its first inputs are the `arguments`' ports.
    """

    def __init__(self, graph: Graph, arguments: Leaves, call: Call) -> None:
        self._arguments, ports = arguments, graph.inputs[: arguments.count]
        self._meshes = {i: p.place for i, p in enumerate(ports) if isinstance(p.place, Mesh)}
        self._layouts = self._of(call.leaves)
        self._declared: dict[int, OpenSpec] = {}
        if self._meshes:
            specs = nnx.declared_specs(call.tree.unflatten(range(len(call.leaves))))
            for number, (kind, spread, span) in enumerate(arguments):
                # Optimiser state has its parameter's metadata, whatever its own shape.
                if number in specs and len(entries := specs[number]) <= len(kind.shape):
                    layers = [None] * bool(spread and len(entries) < len(kind.shape))
                    spec = spec_of(jax.P(*layers, *entries), len(kind.shape))
                    self._declared.update(dict.fromkeys(range(span.start, span.stop), spec))
        # The shardings of the last call that suited, which the next is likely to have.
        self._last: list[Any] | None = None

    def annotated(self, inputs: Sequence[Port]) -> tuple[dict[Value, Value], list[Finding]]:
        """For some inputs, values with them as specs; and the finding that others have none."""
        new, foreign = {}, []
        known = {axis for mesh in self._meshes.values() for axis in mesh.shape}
        for position, layout in self._layouts.items():
            if layout is None:
                if position in self._declared:
                    value = inputs[position].value
                    new[value] = value.sharded(self._declared[position])  # type: ignore[arg-type]
                continue
            port, used = inputs[position], {a for own in layout.spec for a in own} & {*layout.sizes}
            spec: OpenSpec = without(layout.spec, {a for own in layout.spec for a in own} - known)
            if not used <= known:
                foreign.append(port.name)
                continue
            if not _cutting(self._meshes[position].shape).keys() <= layout.sizes.keys():
                # It has no word on the axes that its own mesh lacks.
                spec = tuple([axes or None for axes in spec])
            new[port.value] = port.value.sharded(spec)  # type: ignore[arg-type]
        message = (
            f"{listed(dict.fromkeys(foreign), 4)} came sharded over axes that no mesh here has, "
            "and will be resharded at every call. Move them once, with place."
        )
        return new, [Finding("resharded_argument", message)] if foreign else []

    def suit(self, leaves: Sequence[Any], inputs: Callable[[], Sequence[Port]]) -> bool:
        """Whether each leaf is sharded as it was, or as the plan with these `inputs` chose."""
        if not self._meshes:
            return True
        shardings = [
            [s.sharding for s in own]
            if (own := shares_like(leaf))
            else getattr(leaf, "sharding", None)
            for leaf in leaves
        ]
        if shardings == self._last:
            self._last = shardings  # The very same objects compare fastest.
            return True
        for position, layout in self._of(leaves).items():
            if layout != self._layouts[position] and not _is_chosen(layout, inputs()[position]):
                return False
        self._last = shardings
        return True

    def _of(self, leaves: Sequence[Any]) -> dict[int, _Layout | None]:
        if not self._meshes:
            return {}
        arrays = self._arguments.each(leaves)
        return {position: _layout(arrays[position]) for position in self._meshes}


def _is_chosen(layout: _Layout | None, port: Port) -> bool:
    assert isinstance(port.place, Mesh)
    if layout is None or layout.sizes != _cutting(port.place.shape):
        return False
    return fit(layout.spec, port.value.type.shape, layout.sizes) == spec_on(port.value, port.place)
