"""Finding the stacks that are to be offloaded a layer at a time, and so have a share for each."""

from collections.abc import Iterator, Mapping

from placement.compiler.stacks import windows
from placement.compiler.stacks.passages import Web
from placement.compiler.stacks.seeds import uses
from placement.compiler.stacks.spread import Spread
from placement.ir.graph import Value


def by_layer(
    web: Web, seeds: Mapping[Value, Spread], streamed: Mapping[Value, int]
) -> dict[Value, Spread]:
    """The seeds, with a share for each layer of the `streamed` inputs and of those spread alike.

    One that the model does not take apart keeps the number of shares that it came in. A share
    that no tag has put anywhere has no place yet.
    """
    counts = {value: max(_turns(web, value), default=given) for value, given in streamed.items()}
    counts = {value: count for value, count in counts.items() if count > 1}
    found = {value: Spread((1,) * n, (None,) * n, (None,) * n) for value, n in counts.items()}
    finer = {seeds[value]: count for value, count in counts.items() if value in seeds}
    for value, spread in seeds.items():
        count = counts.get(value) or finer.get(spread, 1)
        if count % sum(spread.units) or value.type.shape[spread.axis] % count:
            found[value] = spread
            continue
        shares = zip(spread.ranges([count]), spread.places, spread.groups, strict=True)
        found[value] = Spread.of([(1, at, group) for own, at, group in shares for _ in own])
    return found


def _turns(web: Web, stack: Value) -> Iterator[int]:
    """Into how many pieces the model takes a stack apart: by scans, or by indexing each layer."""
    taken: set[range] = set()
    for node in uses(web, stack) if stack.type.shape else ():
        if node.op.name == "scan":
            yield node.op.params["length"]
        elif node.op.name == "reshape":  # Into blocks of layers.
            yield from (
                n for n in _turns(web, node.outputs[0]) if n and not stack.type.shape[0] % n
            )
        else:
            taken.update(windows.taken(node, 0) or ())
    if len(stack.type.shape) > 1 and taken == {
        range(at, at + 1) for at in range(stack.type.shape[0])
    }:
        yield len(taken)
