"""Memory limits, from the forms that a user writes them in."""

import numbers
import re
from collections.abc import Mapping
from fractions import Fraction
from typing import Any, TypeAlias

from placement.core.context import Context, parse_context
from placement.core.errors import BadTypeError, BadValueError

# Bytes for every device, or for each of some devices.
Limits: TypeAlias = int | tuple[tuple[Context, int], ...]

_SIZE = re.compile(r"([0-9]{1,20}(?:\.[0-9]{1,20})?) *(?:([kKMGT])(i?)B|B?)")


def as_limits(given: Any) -> Limits:
    """The `memory_limit` option in bytes, in a form that is hashable and is accepted again."""
    if isinstance(given, Mapping):
        given = tuple(given.items())
    if not (isinstance(given, tuple) and all(type(x) is tuple and len(x) == 2 for x in given)):
        return as_bytes(given, "memory_limit")
    limits: dict[Context, int] = {}
    for key, size in given:
        device = parse_context(key) if isinstance(key, str) else Context(key)
        if device in limits:
            raise BadValueError(f"memory_limit names {device} twice; give it one limit.")
        limits[device] = as_bytes(size, f"memory_limit for {device}")
    if not limits:
        raise BadValueError("memory_limit names no device. For no limit, pass None.")
    return tuple(sorted(limits.items()))


def as_bytes(given: Any, what: str) -> int:
    """A number of bytes or a size such as `"16GiB"`. `what` names it in the error."""
    expected = "expected a positive whole number of bytes, or a size such as '16GiB' or '500MB'."
    size: Any = given
    if isinstance(given, str):
        size = 0
        if match := _SIZE.fullmatch(given.strip()):
            power = "KMGT".index(match[2].upper()) + 1 if match[2] else 0
            size = Fraction(match[1]) * (1024 if match[3] else 1000) ** power
            size = int(size) if power else size
    elif isinstance(given, bool) or not isinstance(given, numbers.Real):
        raise BadTypeError(f"{what} is {given!r}; {expected}")
    if not (size >= 1 and size % 1 == 0):
        raise BadValueError(f"{what} is {given!r}; {expected}")
    return int(size)
