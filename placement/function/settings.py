"""A placed function's settings, and how those of an inner one reach the outer one's plan.

A placed function that is called while another is being traced just becomes part of it. JAX caches
traces, so the inner one leaves its mark in the trace itself, as a name scope.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import numbers
import threading
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from placement.devices import ContextLike, Place, as_place
from placement.errors import BadTypeError, BadValueError, did_you_mean, listed
from placement.function.stacks import Tags, checked_stages
from placement.ir.graph import Graph
from placement.options import Options, as_options, changed_options
from placement.tags import MARK_SCOPE, GroupMap

_ROLES = ("data", "parameter", "frozen", "state", "optimizer")
_numbers = itertools.count()
_by_mark: weakref.WeakValueDictionary[str, Settings] = weakref.WeakValueDictionary()


class _Tracing(threading.local):
    # The settings met in the trace that is under way, which it keeps alive. `None` outside one.
    met: list[Settings] | None = None


_tracing = _Tracing()


@dataclasses.dataclass(frozen=True, eq=False)
class Settings:
    """The arguments that `jit` and `value_and_grad` share, checked. `None` is "not given"."""

    group2ctx: Mapping[str, Place]
    ctx: Place | None
    options: Options
    tags: Tags = dataclasses.field(default_factory=dict)
    roles: Mapping[str, str] = dataclasses.field(default_factory=dict)
    batch_axes: Mapping[str, int | None] = dataclasses.field(default_factory=dict)
    mark: str = dataclasses.field(default_factory=lambda: str(next(_numbers)), init=False)

    def scope(self) -> str | None:
        """The name scope to run under as part of an outer placed function, if there is one."""
        if _tracing.met is None:
            return None
        _tracing.met.append(self)
        _by_mark[self.mark] = self
        return MARK_SCOPE + self.mark


def checked_settings(
    group2ctx: Mapping[str, ContextLike] | None,
    ctx: ContextLike,
    options: Options | None,
    tags: Tags | None,
    roles: Mapping[str, str] | None,
    batch_axes: Mapping[str, int | None] | None,
) -> Settings:
    """The settings that a user's arguments mean."""
    example = "groups, such as {'blocks/[0-3]': 'front'} or {'layers': ['front', 'back']}"
    tags = _by_pattern(tags, str | list | tuple | Mapping, "tags", example)
    tags = {pattern: checked_stages(pattern, given) for pattern, given in tags.items()}
    roles = _by_pattern(roles, str, "roles", "roles, such as {'base': 'frozen'}")
    example = "axes or None, such as {'positions': 1, 'table': None}"
    batch_axes = _by_pattern(batch_axes, numbers.Integral | None, "batch_axes", example)
    for pattern, role in roles.items():
        if role not in _ROLES:
            raise BadValueError(
                f"roles gives {pattern!r} the role {role!r}; expected one of {listed(_ROLES)}."
                + did_you_mean(role, _ROLES)
            )
    default = None if ctx is None else as_place(ctx, "ctx")
    groups = GroupMap(group2ctx, ctx).devices
    return Settings(groups, default, as_options(options), tags, roles, batch_axes)


def _by_pattern(given: Any, kind: Any, what: str, expected: str) -> dict[str, Any]:
    given = {} if given is None else given
    if not isinstance(given, Mapping) or not all(
        isinstance(pattern, str) and isinstance(meaning, kind) and not isinstance(meaning, bool)
        for pattern, meaning in given.items()
    ):
        raise BadTypeError(f"{what} is {given!r}; expected patterns mapped to {expected}.")
    return dict(given)


@contextlib.contextmanager
def tracing() -> Iterator[list[Settings]]:
    """The time during which a placed function is traced. Keep the result until `merged` is done."""
    outer, _tracing.met = _tracing.met, []
    try:
        yield _tracing.met
    finally:
        _tracing.met = outer


def merged(outer: Settings, graph: Graph) -> Settings:
    """`outer`, with the settings of the placed functions inside its graph."""
    groups, tags = dict(outer.group2ctx), dict(outer.tags)
    roles, batch_axes = dict(outer.roles), dict(outer.batch_axes)
    default = {"ctx": outer.ctx} if outer.ctx else {}
    options = changed_options(outer.options)
    for mark in dict.fromkeys(_marks(graph)):
        if (inner := _by_mark.get(mark)) is not None:
            _merge(groups, inner.group2ctx, "group2ctx")
            _merge(tags, inner.tags, "tags")
            _merge(roles, inner.roles, "roles")
            _merge(batch_axes, inner.batch_axes, "batch_axes")
            _merge(options, changed_options(inner.options), "options")
            _merge(default, {"ctx": inner.ctx} if inner.ctx else {}, "default devices")
    return Settings(groups, default.get("ctx"), Options(**options), tags, roles, batch_axes)


def calls_placed_functions(graph: Graph) -> bool:
    """Whether a graph has the mark of another placed function."""
    return any(mark.isdigit() for mark in _marks(graph))


def _marks(graph: Graph) -> Iterator[str]:
    for node in graph.nodes:
        yield from node.origin.marks
        for body in node.bodies:
            yield from _marks(body)


def _merge(into: dict[str, Any], inner: Mapping[str, Any], what: str) -> None:
    for key, value in inner.items():
        if into.setdefault(key, value) != value:
            raise BadValueError(
                f"One placed function calls another, and their {what} disagree: {key!r} is "
                f"{into[key]!r} in one and {value!r} in the other. Give it only once."
            )
