"""Folding repeats, such as the time steps of a recurrent network, into one row."""

import itertools
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

from placement.cost.collectives import Traffic
from placement.cost.transfers import Transfer, largest_first

_NUMBER = re.compile("([0-9]{1,18})")
_LAYERS = re.compile(r"\[([0-9]{1,18}):([0-9]{1,18})\]")


def fold(transfers: Iterable[Transfer]) -> list[Transfer]:
    """One transfer for all that differ only in the numbers in their names, largest first.

    Its name shows the numbers as a shell would write them: `lstm_t{0..34}_out`.
    """
    repeats: dict[Hashable, list[Transfer]] = defaultdict(list)
    for transfer in transfers:
        words = tuple(_NUMBER.split(transfer.tensor)[::2])
        repeats[words, transfer._replace(tensor="", times=0)].append(transfer)
    return largest_first(map(_merged, repeats.values()))


def fold_collectives(collectives: Iterable[Traffic]) -> list[Traffic]:
    """As `fold`. Those of different meshes are added up too."""
    repeats: dict[Hashable, list[Traffic]] = defaultdict(list)
    for each in collectives:
        repeats[tuple(_NUMBER.split(each.tensor)[::2]), each.kind, each.axes, each.phase].append(
            each
        )
    folded = (
        alike[0]._replace(
            tensor=_name(each.tensor for each in alike),
            times=sum(each.times for each in alike),
            nbytes=sum(each.nbytes for each in alike),
        )
        for alike in repeats.values()
    )
    return sorted(folded, key=lambda each: -each.nbytes)


def fold_names(names: Iterable[str]) -> dict[str, list[str]]:
    """The names that differ only in numbers, by one that stands for them."""
    repeats: dict[Hashable, list[str]] = defaultdict(list)
    for name in names:
        repeats[tuple(_NUMBER.split(name)[::2])].append(name)
    return {_name(alike): alike for alike in repeats.values()}


def _merged(alike: Sequence[Transfer]) -> Transfer:
    name, times = _name(each.tensor for each in alike), sum(each.times for each in alike)
    return alike[0]._replace(tensor=name, times=times)


def _name(names: Iterable[str]) -> str:
    pieces = map(_NUMBER.split, _with_layers_joined(list(names)))
    return "".join(map(_choices, zip(*pieces, strict=True)))


def _with_layers_joined(names: list[str]) -> list[str]:
    """Shares of a stack that follow each other, `w[0:4]` and `w[4:8]`, are each `w[0:8]`."""
    shares = sorted({(int(a), int(b)) for name in names for a, b in _LAYERS.findall(name)})
    if len(shares) < 2 or any(one[1] != other[0] for one, other in itertools.pairwise(shares)):
        return names
    return [_LAYERS.sub(f"[{shares[0][0]}:{shares[-1][1]}]", name) for name in names]


def _choices(pieces: Sequence[str]) -> str:
    """What the names have at one place: the same text, or various numbers."""
    distinct = list(dict.fromkeys(pieces))
    if len(distinct) == 1:
        return distinct[0]
    distinct.sort(key=int)
    steps = {int(later) - int(earlier) for earlier, later in itertools.pairwise(distinct)}
    if len(distinct) > 2 and steps == {1}:
        return f"{{{distinct[0]}..{distinct[-1]}}}"
    if len(distinct) > 4:
        distinct = [*distinct[:2], "...", distinct[-1]]
    return f"{{{','.join(distinct)}}}"
