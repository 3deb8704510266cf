"""A model as units that can each go to any stage, and how a choice becomes ordinary tags.

The model is placed once, by the usual rules, with every unit on a stand-in device of its own. That
graph is what estimates are made from. A stack of layers is one unit in it, and so is costed once.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from placement.devices import Context, Place
from placement.errors import BadTypeError
from placement.ir.graph import Graph, Value
from placement.options import Options
from placement.program import Program

# The unit of whatever the rules leave on the default context. No user's group has this name.
REST = "\0rest"

# For each unit, the stage of each of its layers.
Stages: TypeAlias = Mapping[str, Sequence[int]]


class Inputs(NamedTuple):
    """The arguments of `auto_place` that describe a step. A front end refuses those of another."""

    args: Any
    shapes: Any
    dtypes: Any
    grad_req: Any
    optimizer: Any


class Realised(NamedTuple):
    """A choice, as a user would write it, and its program.

    Attributes:
        function: For a JAX function, gives it placed so, with any options.
    """

    group2ctx: dict[str, Place]
    ctx: Place
    program: Program
    symbol: Any = None
    function: Callable[[Options], Any] | None = None
    tags: dict[str, Any] | None = None


@dataclasses.dataclass(frozen=True)
class Units:
    """A model in units.

    Attributes:
        stand_ins: The device of `graph` that stands for each unit.
        groups: The units that are the user's own groups.
        realise: Applies the units' stages, the stages' places, a default context and options.
        options: The model's own, if it has any.
        layers: For each unit that is a stack, how many it has.
        axes: Those that its annotations name, with the size that each must have, if any.
        needs_mesh: Whether it can be traced only under a mesh.
    """

    graph: Graph
    batch: Mapping[Value, int | None]
    stand_ins: Mapping[str, Context]
    groups: Sequence[str]
    realise: Callable[[Stages, Sequence[Place], Place, Options], Realised]
    options: Options | None = None
    layers: Mapping[str, int] = dataclasses.field(default_factory=dict)
    axes: Mapping[str, int | None] = dataclasses.field(default_factory=dict)
    needs_mesh: bool = False


@functools.singledispatch
def units_of(model: Any, inputs: Inputs, groups_only: bool) -> Units:
    """The model in units. Each front end registers a function for its own type of model."""
    raise BadTypeError(f"The model is {model!r}; expected a Symbol or a JAX function.")


def stand_ins_for(units: Iterable[str]) -> dict[str, Context]:
    """A device of its own for each unit, and for `REST`."""
    numbered = {unit: Context("gpu", n) for n, unit in enumerate(dict.fromkeys(units), 1)}
    return {**numbered, REST: Context("gpu", 0)}


def named_groups(
    stages: Stages, places: Sequence[Place], groups: Sequence[str]
) -> tuple[dict[str, list[str]], dict[str, Place]]:
    """The group of each layer of each unit, and `group2ctx`.

    The user's groups keep their names, and the other units of a stage become one group.
    """
    used = sorted({s for unit, own in stages.items() if unit not in (*groups, REST) for s in own})
    free = (name for number in itertools.count() if (name := f"stage{number}") not in groups)
    numbered = dict(zip(used, free, strict=False))
    names = {
        unit: [unit if unit in groups else numbered[stage] for stage in own]
        for unit, own in stages.items()
        if unit != REST
    }
    pairs = {pair for unit, own in names.items() for pair in zip(stages[unit], own, strict=True)}
    return names, {name: places[stage] for stage, name in sorted(pairs)}
