"""Patterns over a model's paths and name scopes: the keys of `tags`, `roles` and `batch_axes`."""

import fnmatch
import functools
import re
from collections.abc import Iterable, Mapping
from typing import Generic, TypeVar

from placement.errors import GraphError, listed, nearest

_Meaning = TypeVar("_Meaning")


class Patterns(Generic[_Meaning]):
    """The argument called `what`, which maps patterns to meanings. The first to match wins.

    A pattern matches any run of a path's parts, each part with shell wildcards, so `blocks/[0-3]`
    matches `params/blocks/2/kernel`. A dot separates parts as a slash does.
    """

    def __init__(self, meanings: Mapping[str, _Meaning], what: str) -> None:
        self.meanings, self.what = meanings, what
        self._seen: dict[str, list[str]] = {}
        # The parts without wildcards rule most paths out at once.
        self._plain = [
            (pattern, {part for part in _parts(pattern) if not re.search(r"[*?[]", part)})
            for pattern in meanings
        ]

    def match(self, paths: Iterable[str]) -> str | None:
        """The pattern for something that has these paths, if there is one."""
        matched = set()
        for path in paths:
            if path not in self._seen:
                parts = set(_parts(path))
                likely = (pattern for pattern, plain in self._plain if plain <= parts)
                self._seen[path] = [pattern for pattern in likely if _matches(pattern, path)]
            matched.update(self._seen[path])
        return next((each for each in self.meanings if each in matched), None) if matched else None

    def meaning(self, paths: Iterable[str]) -> _Meaning | None:
        """What the pattern for these paths says, if there is one."""
        pattern = self.match(paths)
        return None if pattern is None else self.meanings[pattern]

    def check_all_matched(self, candidates: str = "no argument's path") -> None:
        """Refuse a pattern that matched none of the paths asked about."""
        matched = {pattern for patterns in self._seen.values() for pattern in patterns}
        paths = [path for path in self._seen if path]
        for pattern in self.meanings:
            if pattern not in matched:
                raise GraphError(
                    f"The pattern {pattern!r} in {self.what} matches {candidates}. The nearest is "
                    f"{nearest(pattern, paths, cutoff=0)!r}, of {listed(paths, limit=6)}."
                )


@functools.lru_cache(maxsize=1024)
def _parts(path: str) -> list[str]:
    return [part for part in re.split(r"[/.]", path) if part]


def _matches(pattern: str, path: str) -> bool:
    wanted, parts = _parts(pattern), _parts(path)
    return bool(wanted) and any(
        all(map(fnmatch.fnmatchcase, parts[start:], wanted))
        for start in range(len(parts) - len(wanted) + 1)
    )
