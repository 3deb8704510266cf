"""The collectives that XLA has put in a compiled segment, read from its HLO."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from placement.compiler.sharding.local import Collective, ring_bytes
from placement.compiler.sharding.partition import TENSOR_SCOPE
from placement.ir.sharding import Sizes

_COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.-]+) [^\n]*\{\n(.*?)^\}", re.M | re.S)
_COLLECTIVE = re.compile(
    r" = (.*?) (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute|"
    r"collective-broadcast)(-start)?\("
)
_CALLED = re.compile(r"\b(body|condition|calls|true_computation|false_computation)=%?([\w.-]+)")
_ARRAY = re.compile(r"\b(pred|[a-z]+([0-9]+)\w*)\[([0-9,]*)\]")


def collectives_in(text: str, sizes: Sizes) -> tuple[Collective, ...]:
    """Those of a module on a mesh with these axes.

    A loop's count for each of its turns, or once if that number is not known. Of a branch's, those
    of the alternative that moves the most count.
    """
    bodies = {name: body.splitlines() for _, name, body in _COMPUTATION.findall(text)}
    (entry,) = (name for is_entry, name, _ in _COMPUTATION.findall(text) if is_entry)

    def inside(name: str) -> Counter[Collective]:
        found = Counter[Collective]()
        for line in bodies[name]:
            if match := _COLLECTIVE.search(line):
                found.update(_collectives(match, line, sizes))
            elif " conditional(" in line:
                listed = re.search(r"branch_computations=\{(.*?)\}", line)
                names = re.findall(r"[\w.-]+", listed[1]) if listed else []
                names += [called for _, called in _CALLED.findall(line)]
                longest = max(map(inside, names), key=_received)
                found.update(longest)
            elif not re.search(r"-(done|update)\(", line):
                known = re.search(r'"known_trip_count":\{"n":"([0-9]+)"', line)
                called = re.findall(r"() call\(.*to_apply=%?([\w.-]+)", line) + _CALLED.findall(
                    line
                )
                for _, other in called:
                    turns = int(known[1]) if known else 1
                    found.update({each: turns * n for each, n in inside(other).items()})
        return found

    return tuple(each._replace(times=times) for each, times in inside(entry).items() if times)


def _received(counts: Counter[Collective]) -> float:
    return sum(each.received * times for each, times in counts.items())


def _collectives(match: re.Match[str], line: str, sizes: Sizes) -> Iterator[Collective]:
    kind, devices = match[2].replace("-", "_"), math.prod(sizes.values())
    arrays = [
        math.ceil(math.prod(_numbers(shape)) * int(bits or 8) / 8)
        for _, bits, shape in _ARRAY.findall(match[1])
    ]
    if match[3] and kind == "collective_permute":
        arrays = arrays[:1]
    elif match[3] and kind != "all_reduce":  # The start of one returns its operands too.
        arrays = arrays[len(arrays) // 2 :]
    nbytes = sum(arrays)
    if kind == "collective_permute":
        listed = re.search(r"source_target_pairs=\{(.*?\})\}", line)
        pairs = np.array(_numbers(listed[1] if listed else ""), int).reshape(-1, 2)
        groups = pairs[pairs[:, 0] != pairs[:, 1]]
        received = nbytes * len(groups) / devices
    else:
        groups = _groups(line, devices)
        count = groups.shape[1]
        received = ring_bytes(kind, nbytes * count if kind == "reduce_scatter" else nbytes, count)
    indices = np.unravel_index(groups, tuple(sizes.values()))
    axes = tuple(axis for axis, at in zip(sizes, indices, strict=True) if np.ptp(at, axis=1).any())
    names = re.findall(re.escape(TENSOR_SCOPE) + "([0-9a-f]*)", line)
    tensor = bytes.fromhex(names[-1]).decode() if names else _primitive(line)
    if axes:
        yield Collective(kind, axes, tensor, 1, received, kind == "all_to_all")


def _groups(line: str, devices: int) -> np.ndarray:
    """Each group's devices, as a row. XLA has three ways of writing them."""
    given = line.partition("replica_groups=")[2]
    if iota := re.match(r"\[([0-9,]+)\]<=\[([0-9,]+)\](?:T\(([0-9,]+)\))?", given):
        return _iota(iota[2], iota[3]).reshape(_numbers(iota[1]))
    if mesh := re.match(r"mesh\[(.*?)\](?:, device_ids=\((.*?)\))? \{(.*?)\}", given):
        return _along(mesh[1], mesh[2], mesh[3])
    rows = [_numbers(row) for row in re.findall(r"\{([0-9,]+)\}", given.partition("}}")[0] + "}")]
    return np.array(rows if given.startswith("{{") else [range(devices)])


def _along(axes: str, order: str | None, chosen: str) -> np.ndarray:
    """Groups along some axes of a mesh. `'x':(2)4` is a factor of 4 that follows one of 2."""
    sizes = {name: int(size) for name, size in re.findall(r"'(\w+)'=([0-9]+)", axes)}
    count = math.prod(sizes.values())
    ids = np.arange(count)
    if order and (iota := re.match(r"\[([0-9,]+)\](?:T\(([0-9,]+))?", order)):
        ids = _iota(iota[1], iota[2]).ravel()
    elif order:
        ids = np.array(_numbers(order))
    at = dict(zip(sizes, np.unravel_index(np.arange(count), tuple(sizes.values())), strict=True))
    width = 1
    for name, before, size in re.findall(r"'(\w+)'(?::\(([0-9]+)\)([0-9]+))?", chosen):
        factor = int(size or sizes[name])
        after = sizes[name] // (int(before or 1) * factor)
        at[name] = at[name] - at[name] // after % factor * after
        width *= factor
    first = np.ravel_multi_index(tuple(at.values()), tuple(sizes.values()))
    return ids[np.argsort(first, kind="stable")].reshape(-1, width)


def _iota(shape: str, order: str | None) -> np.ndarray:
    lengths = _numbers(shape)
    return np.arange(math.prod(lengths)).reshape(lengths).transpose(_numbers(order or "") or None)


def _numbers(text: str) -> Sequence[int]:
    return [int(each) for each in re.findall("[0-9]+", text)]


def _primitive(line: str) -> str:
    """What XLA says that an instruction came from."""
    named = re.search(r'op_name="[^"]*?([^"/]*)"', line)
    return named[1] if named else "resharding"
