"""Arguments' paths: which of them make a layer, and the fewest patterns that tag them."""

import glob
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

_MOST_IN_A_LAYER = 6


def layers_of(paths: Sequence[str]) -> list[tuple[str, ...]]:
    """The paths, with a few leaves under one parent, such as a kernel and its bias, together."""
    parents = [path.rpartition("/")[0] for path in paths]
    below = Counter(path.rsplit("/", up)[0] for path in paths for up in range(1, path.count("/")))
    beside = Counter(parents)
    layers: dict[str, list[str]] = defaultdict(list)
    for path, parent in zip(paths, parents, strict=True):
        is_small = below[parent] == beside[parent] <= _MOST_IN_A_LAYER
        layers[parent if is_small else path].append(path)
    return list(map(tuple, layers.values()))


def shortest_tags(meanings: Mapping[str, Any], every_path: Sequence[str]) -> dict[str, Any]:
    """Patterns that give some of the paths their meanings, and match none of the others."""
    under: dict[str, set[str]] = defaultdict(set)
    for path in every_path:
        for prefix in _prefixes(path):
            under[prefix].add(repr(meanings.get(path)))
    tags = {}
    for path, meaning in meanings.items():
        prefix = next((each for each in _prefixes(path) if len(under[each]) == 1), path)
        tags[glob.escape(prefix)] = meaning
    # The longest come first, since a pattern matches any run of a path's parts.
    return dict(sorted(_with_ranges(tags), key=lambda pair: -pair[0].count("/")))


def _prefixes(path: str) -> Iterator[str]:
    return itertools.accumulate(path.split("/"), "{}/{}".format)


def _with_ranges(tags: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Patterns that differ only in their last digit become one, as `layers/1[0-5]`."""
    digits: dict[tuple[str, str], list[str]] = defaultdict(list)
    for pattern, meaning in tags.items():
        if re.search(r"[0-9]\Z", pattern) and isinstance(meaning, str):
            digits[pattern[:-1], meaning].append(pattern[-1])
        else:
            yield pattern, meaning
    for (stem, meaning), own in digits.items():
        run = "".join(sorted(own))
        run = f"{run[0]}-{run[-1]}" if len(run) > 2 and run in "0123456789" else run
        yield stem + (f"[{run}]" if len(own) > 1 else run), meaning
