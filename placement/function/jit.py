"""`jit` and `value_and_grad`: JAX functions that run across devices."""

from __future__ import annotations

import copy
import dataclasses
import functools
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from operator import attrgetter
from typing import Any, overload

import jax

from placement.devices import ContextLike, Place, current_context
from placement.errors import BadTypeError
from placement.function import nnx
from placement.function.arguments import Call, Signature, type_of
from placement.function.call import Caller, moved_leaf
from placement.function.capture import Capture, capture
from placement.function.constants import under_transformation
from placement.function.gradient import differentiated
from placement.function.meshes import typed_sharding, under_own_mesh, with_any_mesh
from placement.function.per_part import traced_for_parts
from placement.function.settings import Settings, checked_settings
from placement.function.shares import abstract
from placement.function.stacks import Tags
from placement.function.trace import Trace
from placement.ir import jax_internals
from placement.options import Options
from placement.report.report import Report


class PlacedFunction:
    """A function with a placement. `jit` and `value_and_grad` make one.

    It is planned and compiled once for each signature. An argument that is not on its device is
    moved there on every call; `place` moves it once.
    """

    def __init__(self, fn: Callable[..., Any], signature: Signature, settings: Settings) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._function, self._signature, self._settings = fn, signature, settings
        # A signature has several if its arguments have come with different shardings.
        self._traces: dict[Hashable, list[Trace]] = {}
        self._callers: dict[Trace, Caller] = {}
        # The callers of the signatures that have none of NNX's objects among their arguments.
        self._direct: dict[Hashable, Caller] = {}
        self._lock = threading.RLock()
        # The instance, if this is a method that was looked up on one.
        self._bound: tuple[Any, ...] = ()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        args = (*self._bound, *args)
        if (scope := self._settings.scope()) is not None:
            with jax.named_scope(scope), under_own_mesh(self._settings):
                return self._function(*args, **kwargs)
        if self._direct:
            call = self._signature.flatten(args, kwargs)
            if (
                (caller := self._direct.get(_key(call)))
                and not _tracers(call)
                and caller.suits(call.leaves)
            ):
                return caller(call.leaves)
        with self._signature.opened(args, kwargs) as call:
            trace = self._traced(call)
            if tracers := _tracers(call):
                name = repr(getattr(self, "__name__", "A placed function"))
                types = tuple(port.value.type for port in trace.graph.outputs)
                refusal = functools.partial(under_transformation, name)
                outputs = jax_internals.only_shapes(tracers, types, refusal)
                return trace.results.rebuilt(outputs, call.leaves)
            with self._lock:
                caller = self._callers[trace] = self._callers.get(trace) or Caller(trace)
            if not call.has_objects:
                self._direct[_key(call)] = caller
            return caller(call.leaves)

    def __get__(self, instance: object, owner: type | None = None) -> PlacedFunction:
        if instance is None or self._bound:
            return self
        method = copy.copy(self)
        method._bound = (instance,)
        return method

    def report(self, /, *args: Any, **kwargs: Any) -> Report:
        """What a call would cost. Arguments may be `jax.ShapeDtypeStruct`s; no device is needed.

        For the times on other machines, write `f.report(*args).on(topology)`.
        """
        return trace_of(self, args, kwargs).program.report()

    def place(self, /, *args: Any) -> tuple[Any, ...]:
        """The arguments, with each leaf on the device where it lives.

        A `jax.ShapeDtypeStruct` comes back with that device as its `sharding`, for a loader to use.
        """
        with self._signature.opened((*self._bound, *args), {}) as call:
            trace = self._traced(call)
        leaves, ports = [], trace.program.settled_inputs()
        for leaf, (kind, spread, span) in zip(call.leaves, trace.arguments, strict=True):
            if not isinstance(leaf, jax.ShapeDtypeStruct):
                with jax_internals.outside_mesh():
                    leaves.append(moved_leaf(leaf, kind, spread, ports[span]))
            else:
                leaves.append(abstract(kind._replace(dtype=leaf.dtype), spread, ports[span]))
        return tuple(call.rebuilt(leaves)[0][len(self._bound) :])

    def initialize(self, make: Callable[[], tuple[Any, ...]], /, *rest: Any) -> tuple[Any, ...]:
        """Run an initialiser so that each array is created on the device where it will live.

            params, state = step.initialize(lambda: init(key), example_batch)

        Args:
            make: Returns the leading arguments of this function, as a tuple.
            rest: Examples of its other arguments, as arrays or `jax.ShapeDtypeStruct`s.
        """
        leading = _shapes_of(make, self._settings)
        if not isinstance(leading, tuple):
            raise BadTypeError(
                f"The initialiser returned a {type(leading).__name__}; expected a tuple of the "
                "function's leading arguments. For one argument, return (params,)."
            )
        user = trace_of(self, (*leading, *rest))
        with self._signature.opened(self._bound, {}) as bound:
            first = len(bound.leaves)
        settings = Settings(user.settings.group2ctx, user.groups.default, Options())
        homes = [
            spread or user.graph.inputs[span.start].where for _, spread, span in user.arguments
        ][first:]
        signature = Signature(make)
        trace = Trace(make, signature, signature.flatten((), {}), settings, homes)
        starts = [span.start for _, _, span in user.arguments][first:]
        trace.hold_outputs_like(user.program.settled_inputs()[starts[0] :] if starts else ())
        return tuple(Caller(trace)([]))

    def _traced(self, call: Call) -> Trace:
        key = _key(call)
        with self._lock:
            if key not in self._traces:
                # An array's `aval` has its mesh and its memory, which alone make no difference.
                plain = _key(call, tuple(map(_kind, call.leaves)))
                self._traces[key] = self._traces.setdefault(plain, [])
            traces = self._traces[key]
            trace = next((each for each in traces if each.serves(call.leaves)), None)
            if trace is None:
                trace = traced_for_parts(
                    lambda: Trace(self._function, self._signature, call, self._settings)
                )
                traces.append(trace)
        return trace


def trace_of(
    placed: PlacedFunction, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None
) -> Trace:
    """The function, traced and placed for these arguments."""
    with placed._signature.opened((*placed._bound, *args), dict(kwargs or {})) as call:
        return placed._traced(call)


def capture_of(placed: PlacedFunction, args: Sequence[Any]) -> Capture:
    """The function, traced for these arguments, and not yet placed."""
    with placed._signature.opened((*placed._bound, *args), {}) as call:
        return capture(placed._function, placed._signature, call, placed._settings)


def trace_from(placed: PlacedFunction, args: Sequence[Any], captured: Capture) -> Trace:
    """As `trace_of`, from an earlier capture, and with the settings that it holds."""
    with placed._signature.opened((*placed._bound, *args), {}) as call:
        return Trace(placed._function, placed._signature, call, captured.settings, None, captured)


def settings_of(placed: PlacedFunction) -> Settings:
    """What the function was given."""
    return placed._settings


def with_devices(
    fn: Callable[..., Any], group2ctx: Mapping[str, Place], ctx: Place | None, **options: Any
) -> PlacedFunction:
    """`fn` placed on these devices and with these options, which override any that it had."""
    placed = fn if isinstance(fn, PlacedFunction) else jit(fn)
    old = placed._settings
    return with_settings(
        placed,
        group2ctx={**old.group2ctx, **group2ctx},
        ctx=ctx or old.ctx,
        options=dataclasses.replace(old.options, **options),
    )


def with_settings(placed: PlacedFunction, **changes: Any) -> PlacedFunction:
    """The same function, with some fields of its `Settings` replaced."""
    settings = dataclasses.replace(placed._settings, **changes)
    result = PlacedFunction(placed._function, placed._signature, settings)
    result._bound = placed._bound
    return result


def _key(call: Call, kinds: tuple[Hashable, ...] = ()) -> Hashable:
    """All that a trace depends on."""
    try:
        kinds = kinds or tuple(map(attrgetter("aval"), call.leaves))
    except AttributeError:
        kinds = tuple([getattr(leaf, "aval", None) or _kind(leaf) for leaf in call.leaves])
    return call.tree, call.static, kinds, jax_internals.trace_settings(), current_context()


def _tracers(call: Call) -> list[Any]:
    if not any(issubclass(kind, jax.core.Tracer) for kind in set(map(type, call.leaves))):
        return []
    return [leaf for leaf in call.leaves if isinstance(leaf, jax.core.Tracer)]


def _shapes_of(make: Callable[[], Any], settings: Settings) -> Any:
    """`jax.eval_shape(make)`, in which what NNX's objects share stays shared."""

    def packed() -> Any:
        with under_own_mesh(settings):
            return nnx.pack(made) if nnx.holds_objects(made := make()) else made

    def plain(leaf: Any) -> Any:
        return leaf.update(sharding=typed_sharding(leaf))  # Any other only names a mesh.

    shapes = jax.tree.map(plain, with_any_mesh(lambda: jax.eval_shape(packed)))
    is_packed = any(map(nnx.is_packed, jax.tree.leaves(shapes, nnx.is_packed)))
    return nnx.unpack(shapes) if is_packed else shapes


def _kind(leaf: Any) -> Hashable:
    """What `aval` would be on the JAX array that `leaf` stands for."""
    try:
        shape, dtype, weak = type_of(leaf, "")
    except BadTypeError:
        return None  # Tracing reports it, with its path.
    kind: Hashable = jax.typeof(jax.ShapeDtypeStruct(shape, dtype, weak_type=weak))
    return kind


def _check_callable(fn: object) -> None:
    if not callable(fn):
        raise BadTypeError(
            f"Expected a function to place; got {fn!r}. A decorator takes its settings by name, "
            "as in @pl.jit(group2ctx=...)."
        )


@overload
def jit(fn: Callable[..., Any], *placement: Any, **settings: Any) -> PlacedFunction: ...
@overload
def jit(fn: None = None, **settings: Any) -> Callable[[Callable[..., Any]], PlacedFunction]: ...
def jit(  # type: ignore[misc]  # The overloads do not repeat the keywords.
    fn: Callable[..., Any] | None = None,
    group2ctx: Mapping[str, ContextLike] | None = None,
    ctx: ContextLike = None,
    options: Options | None = None,
    *,
    tags: Tags | None = None,
    roles: Mapping[str, str] | None = None,
    batch_axes: Mapping[str, int | None] | None = None,
    static_argnums: int | Sequence[int] | None = None,
    static_argnames: str | Sequence[str] | None = None,
    donate_argnums: int | Sequence[int] | None = None,
    donate_argnames: str | Sequence[str] | None = None,
) -> Any:
    """Like `jax.jit`, but with each tagged part of `fn` on its group's device. Also a decorator.

    Args:
        group2ctx: The device of each group.
        ctx: The device for what nothing else places; by default the current context.
        tags: Groups for a model that has no `AttrScope`s, as patterns over the arguments' paths
            or over name scopes: `{"blocks/[0-3]": "front", "blocks/[4-7]": "back"}`. A list
            of groups, or a dict of counts, spreads a stack's layers: `{"layers": ["s0", "s1"]}`.
        roles: What some arguments are, by patterns over their paths: `"data"`, `"parameter"`,
            `"frozen"`, `"state"` or `"optimizer"`. The rest are guessed, as the report says.
        batch_axes: The axis along which some arguments hold the batch, or `None` if they do not.
        static_argnums, static_argnames, donate_argnums, donate_argnames: As for `jax.jit`.
    """

    def place(fn: Callable[..., Any]) -> PlacedFunction:
        _check_callable(fn)
        settings = checked_settings(group2ctx, ctx, options, tags, roles, batch_axes)
        signature = Signature(
            fn,
            static_argnums=static_argnums,
            static_argnames=static_argnames,
            donate_argnums=donate_argnums,
            donate_argnames=donate_argnames,
        )
        return PlacedFunction(fn, signature, settings)

    return place if fn is None else place(fn)


def value_and_grad(
    loss: Callable[..., Any],
    group2ctx: Mapping[str, ContextLike] | None = None,
    ctx: ContextLike = None,
    options: Options | None = None,
    *,
    tags: Tags | None = None,
    roles: Mapping[str, str] | None = None,
    batch_axes: Mapping[str, int | None] | None = None,
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
) -> PlacedFunction:
    """Like `jax.value_and_grad` of `loss(params, *batch)`, placed as `jit` places.

    Each gradient comes back on its parameter's device. Called inside a function given to `jit`, it
    becomes part of that function's plan.
    """
    _check_callable(loss)
    settings = checked_settings(group2ctx, ctx, options, tags, roles, batch_axes)
    numbers = argnums if isinstance(argnums, list | tuple) else [argnums]
    if not numbers or not all(isinstance(number, int) for number in numbers):
        raise BadTypeError(
            f"argnums is {argnums!r}; expected an argument's position, or several, as in (0, 1)."
        )
    function = differentiated(loss, argnums, has_aux)
    return PlacedFunction(function, Signature(loss, argnums), settings)
