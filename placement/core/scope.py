"""`AttrScope`: the one way to tag part of a model."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Mapping

import jax

from placement.core.errors import BadValueError

# The attributes that have two spellings. The underscored one is stored.
TWO_SPELLINGS = ("ctx_group", "lr_mult", "wd_mult", "force_mirroring", "mirror_stage")
GROUP = "__ctx_group__"

# What a JAX name scope starts with when it carries a group.
GROUP_SCOPE = "ctx_group="
# The same for one that carries a note from a placed function to the engine.
MARK_SCOPE = "placement_mark="
# The attributes that say what to recompute. They reach the engine as marks, `name=value`.
FORCE_MIRRORING, MIRROR_STAGE = "force_mirroring", "mirror_stage"


class _Open(threading.local):
    def __init__(self) -> None:
        self.stack: list[tuple[dict[str, str], contextlib.ExitStack]] = []


_open = _Open()


class AttrScope(contextlib.ContextDecorator):
    """Tag everything that is built inside the block.

        with AttrScope(ctx_group="front"):
            hidden = sym.FullyConnected(data, num_hidden=128)

    Values are strings. Scopes nest, the inner value winning, and belong to their thread. A scope
    can be entered again, and can decorate a function.
    """

    def __init__(self, **attributes: str) -> None:
        self._attributes = stored_attributes(attributes, "AttrScope")

    def __enter__(self) -> AttrScope:
        exits = contextlib.ExitStack()
        if GROUP in self._attributes:
            exits.enter_context(jax.named_scope(GROUP_SCOPE + self._attributes[GROUP]))
        for mark in mirror_marks(self._attributes):
            exits.enter_context(jax.named_scope(MARK_SCOPE + mark))
        _open.stack.append(({**current_attributes(), **self._attributes}, exits))
        return self

    def __exit__(self, *exception: object) -> None:
        _open.stack.pop()[1].close()


def current_attributes() -> Mapping[str, str]:
    """The attributes of this thread's open scopes, under their stored keys."""
    return _open.stack[-1][0] if _open.stack else {}


def mirror_marks(attributes: Mapping[str, str]) -> tuple[str, ...]:
    """The marks that stand for those of these stored attributes that say what to recompute."""
    keys = (key for key in (FORCE_MIRRORING, MIRROR_STAGE) if stored_key(key) in attributes)
    return tuple(f"{key}={attributes[stored_key(key)]}" for key in keys)


def stored_key(key: str) -> str:
    """The spelling under which an attribute is stored: `ctx_group` is `__ctx_group__`."""
    return f"__{key}__" if key in TWO_SPELLINGS else key


def stored_attributes(attributes: Mapping[str, object], owner: str) -> dict[str, str]:
    """`attributes` under their stored keys, checked to be strings. `owner` is for the error."""
    stored = {}
    for key, value in attributes.items():
        if not isinstance(value, str):
            raise BadValueError(
                f"{owner} was given {key}={value!r}, but attribute values are strings. "
                f"Write {key}={str(value)!r}."
            )
        stored[stored_key(key)] = value
    return stored
