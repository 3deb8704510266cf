"""A Hypothesis strategy for a model with everything that can be combined with it."""

from typing import NamedTuple

from hypothesis import strategies as st

import placement as pl
from placement.options import OFFLOAD_NAMES, RECOMPUTE_NAMES, SCHEDULE_NAMES
from tests import random_graphs, random_programs
from tests.random_graphs import GROUPS, INPUTS

FUNCTION_USES = ("training", "value_and_grad", "jit")
SYMBOL_USES = ("together", "module", "apart", "inference")


class Case(NamedTuple):
    """A model, how it is used, and where.

    `requests` go round the arguments of a symbol, and `tags` spread a function's stack. With a
    `squeeze`, the memory limit is that share of the peak without one.
    """

    use: str
    model: object
    rows: int
    ctx: object
    group2ctx: dict
    options: pl.Options
    requests: tuple = ("write",)
    dtype: str = "float32"
    tags: dict | None = None
    squeeze: float | None = None

    @property
    def is_split(self):
        places = [self.ctx, *self.group2ctx.values()]
        return self.options.microbatches > 1 or any(isinstance(each, list) for each in places)

    def plainer(self):
        """The case that a symbol is held to where plain JAX cannot say: for dropout's draws, one
        device, and for BatchNorm in parts of a batch, the same parts with no other option."""
        if self.is_split and any(step.kind == "norm" for step in self.model.steps):
            options = pl.Options(microbatches=self.options.microbatches)
            return self._replace(options=options, squeeze=None)
        if self.model.is_random or self.use == "inference":
            return self._replace(ctx=pl.cpu(0), group2ctx={}, options=pl.Options(), squeeze=None)
        return None


def is_trainable(model):
    """Whether the model reads a batch and has a weight."""
    names = set(model.symbol().list_arguments())
    return names & set(INPUTS) and names - set(INPUTS)


def size(part):
    """Roughly what a program costs to compile, in operations."""
    if isinstance(part, random_programs.Operation):
        return 1
    if isinstance(part, random_programs.Stacked):
        return 2 * size(part.layer)
    return sum(map(size, part.steps)) * (2 if "scan" in getattr(part, "wrapper", "") else 1)


def functions(use):
    """Programs, with branches, loops or a stack, each with its `tags`."""
    # A `while_loop` has no gradient.
    control = ["while", "taken cond"] if use == "jit" else ["cond"]
    flat = random_programs.programs(GROUPS) | random_programs.programs(GROUPS, control)
    drawn = st.tuples(flat, st.none()) | random_programs.stacks(GROUPS)
    return drawn.filter(lambda each: size(each[0]) <= 6)


@st.composite
def cases(draw):
    use, tags = draw(st.sampled_from([*FUNCTION_USES, *SYMBOL_USES, *FUNCTION_USES[:2]])), None
    if use in FUNCTION_USES:
        model, tags = draw(functions(use))
    else:
        kinds = {**random_graphs.ROW_WISE, "dropout": 1, "norm": 1}
        model = draw(random_graphs.models(kinds, max_steps=8).filter(is_trainable))

    devices, replicas = random_graphs.contexts(), draw(st.sampled_from([2, 1, 1, 3]))
    # A module's lists all have one length. Elsewhere, each group has replicas of its own.
    fewest = replicas if use == "module" else 2
    lists = st.lists(devices, min_size=fewest, max_size=replicas) if replicas > 1 else devices
    ctx = draw(lists if use == "module" else devices | lists)
    group2ctx = {name: draw(st.just(home) | lists) for name, home in draw(_homes).items()}
    if draw(st.booleans()):
        meshes = st.sampled_from(draw(st.lists(random_graphs.meshes(), min_size=1, max_size=3)))
        group2ctx = {name: draw(meshes | st.just(place)) for name, place in group2ctx.items()}
        # A module's lists of replicas go with those of its context.
        ctx = ctx if use == "module" and replicas > 1 else draw(meshes | st.just(ctx))
    has_data = any("data" in getattr(each, "shape", ()) for each in (ctx, *group2ctx.values()))

    bulks = st.none() | st.integers(1, 4)
    trains = use not in ("inference", "jit")
    options = pl.Options(
        microbatches=draw(st.sampled_from([2, 1, 3, 4])),
        schedule=draw(st.sampled_from(SCHEDULE_NAMES)),
        recompute=draw(st.sampled_from([*RECOMPUTE_NAMES, None])) if trains else None,
        shard_optimizer=has_data and use in ("module", "training") and draw(st.booleans()),
        offload=draw(st.just(()) | st.sets(st.sampled_from(OFFLOAD_NAMES), min_size=1)),
        bulk_forward=draw(bulks),
        bulk_backward=draw(bulks) if trains else None,
    )
    # Some batches divide unevenly, some are as long as the models are wide, and some are short.
    rows = draw(st.sampled_from([12, 13, 8, 4, 3]))
    others = draw(st.lists(st.sampled_from(["write", "add", "null"]), max_size=3))
    requests = draw(st.permutations([draw(st.sampled_from(["write", "add"])), *others[:1]]))
    dtype = draw(st.sampled_from(["float32", "bfloat16", "float32", "float64", "float16"]))
    squeeze = draw(st.sampled_from([None, None, None, 0.95, 0.8]))
    placed = ctx, group2ctx, options
    return Case(use, model, rows, *placed, (*requests, *others[1:]), dtype, tags, squeeze)


_homes = random_graphs.group_maps()
