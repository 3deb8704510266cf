"""Whatever is combined, the answer is plain JAX's and the report is what moves.

A few cases are run, and many more are only planned. For a long run, PLACEMENT_TEST_DRAWS sets the
number that are run, and `--hypothesis-profile fresh` draws new ones.
"""

import os
import warnings
from collections import Counter
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import Phase, assume, event, given, settings
from hypothesis import strategies as st

import placement as pl
from placement.compiler.lower.exchanges import as_copies
from placement.cost.memory import changes
from placement.cost.transfers import tally, volume
from placement.errors import PlacementWarning
from placement.options import OFFLOAD_NAMES, RECOMPUTE_NAMES, SCHEDULE_NAMES
from tests import random_graphs, random_programs
from tests.compiler.batch.helpers import assert_close, results
from tests.random_graphs import GROUPS, INPUTS
from tests.transfers import assert_reported, logged_transfers

DRAWS = int(os.environ.get("PLACEMENT_TEST_DRAWS", "8"))
RATE, MOMENTUM = 0.125, 0.5
_MESH_UNUSED = "no group is on such a mesh"


class Case(NamedTuple):
    """`use` is a key of `USES`. `requests` go round the arguments of a symbol."""

    use: str
    model: object
    rows: int
    ctx: object
    group2ctx: dict
    options: pl.Options
    requests: tuple = ("write",)

    @property
    def is_split(self):
        places = [self.ctx, *self.group2ctx.values()]
        return self.options.microbatches > 1 or any(isinstance(each, list) for each in places)

    def plainer(self):
        """The case that a symbol is held to where plain JAX cannot say: for dropout's draws, one
        device, and for BatchNorm in parts of a batch, the same parts with no other option."""
        if self.is_split and any(step.kind == "norm" for step in self.model.steps):
            return self._replace(options=pl.Options(microbatches=self.options.microbatches))
        if self.model.is_random or self.use == "inference":
            return self._replace(ctx=pl.cpu(0), group2ctx={}, options=pl.Options())
        return None


def assert_moved(report, logged, first, written=()):
    """A parameter that is `written` from outside goes to its replicas again, as in the setup."""
    report = report.to_dict()
    again = [row for row in report["setup_transfers"] if row["tensor"] in written and not first]
    report["transfers"] += again
    report["totals"]["bytes"] += sum(row["bytes"] for row in again)
    assert_reported(report, logged, first)


def twice(step, report, written=()):
    """The results of two steps, whose copies must be those in the report."""
    pl.random.seed(7)
    outcomes = []
    for first in (True, False):
        with logged_transfers() as logged:
            outcome = step()
        assert_moved(report(), logged, first, written)
        outcomes.append(jax.tree.map(np.asarray, outcome))
    return outcomes


# Symbols


def requests_of(case, arguments):
    if case.use == "inference":
        return dict.fromkeys(arguments, "null")
    return {name: case.requests[i % len(case.requests)] for i, name in enumerate(arguments)}


def run_executor(case):
    arguments, states, heads = case.model.arrays(case.rows)
    executor = case.model.symbol().simple_bind(
        case.ctx,
        requests_of(case, arguments),
        group2ctx=case.group2ctx,
        options=case.options,
        **{name: array.shape for name, array in arguments.items()},
    )
    executor.copy_params_from(arguments, states)
    # A steady step is one whose inputs and trained parameters have changed.
    written = [n for n in arguments if n in INPUTS or executor.grad_dict[n] is not None]

    def step():
        executor.arg_dict.update({name: arguments[name] for name in written})
        if case.use == "together":
            executor.forward_backward(heads)
        else:
            executor.forward(is_train=case.use == "apart")
            executor.backward(heads)
        return results(executor)

    return twice(step, executor.report, written)


def check_executor(case):
    if plainer := case.plainer():
        return assert_close(run_executor(case), run_executor(plainer))
    arguments, states, heads = case.model.arrays(case.rows)
    expected = []
    for count in (1, 2):
        outputs, gradients, states = case.model.reference(arguments, states, heads)
        gradients = {
            name: gradients[name] * (count if request == "add" else 1)
            for name, request in requests_of(case, arguments).items()
            if request != "null"
        }
        expected.append((outputs, gradients, states))
    return assert_close(run_executor(case), expected)


def run_module(case):
    arguments, states, _ = case.model.arrays(case.rows)
    inputs = {name: arguments.pop(name) for name in INPUTS if name in arguments}
    net = pl.sym.Group([pl.sym.MakeLoss(head) for head in case.model.symbol()])
    module = pl.mod.Module(
        net, list(inputs), None, context=case.ctx, group2ctxs=case.group2ctx, options=case.options
    )
    module.bind([(name, array.shape) for name, array in inputs.items()])
    module.set_params(arguments, states)
    module.init_optimizer(optimizer_params={"learning_rate": RATE, "momentum": MOMENTUM})
    executor = module._bound.executor

    def step():
        # Fed from the host, the inputs add nothing to the log.
        module.forward_backward(pl.io.DataBatch([*inputs.values()]))
        module.update()
        return {name: executor.arg_dict[name] for name in arguments}, dict(executor.aux_dict)

    return twice(step, module.report)


def check_module(case):
    if plainer := case.plainer():
        return assert_close(run_module(case), run_module(plainer))
    arguments, states, heads = case.model.arrays(case.rows)
    velocity = {name: 0 for name in arguments if name not in INPUTS}
    expected = []
    for _ in range(2):
        _, gradients, states = case.model.reference(arguments, states, [*map(np.ones_like, heads)])
        for name in velocity:
            velocity[name] = MOMENTUM * velocity[name] - RATE * gradients[name] / case.rows
            arguments[name] = arguments[name] + velocity[name]
        expected.append(({name: arguments[name] for name in velocity}, states))
    return assert_close(run_module(case), expected)


# Functions


def check_function(case):
    program, placement = case.model, (case.group2ctx, case.ctx, case.options)
    params, x = random_programs.arguments(case.rows)

    def loss(params, x, key):
        with pl.AttrScope(ctx_group=GROUPS[0]):
            x = (x + params[0][0]) * jax.random.bernoulli(key, 0.75, x.shape)
        last, middle = program(params, x)
        with pl.AttrScope(ctx_group=GROUPS[1]):
            noise = jax.random.uniform(jax.random.fold_in(key, 1), x.shape)
        return (jnp.sin(last + x) + middle * noise).mean(), middle

    def training(value_and_grad):
        def step(state, x, key):
            params, velocity = state
            (value, _), gradients = value_and_grad(loss, has_aux=True)(params, x, key)
            velocity = jax.tree.map(lambda v, g: MOMENTUM * v - RATE * g, velocity, gradients)
            return (jax.tree.map(jnp.add, params, velocity), velocity), value

        return step

    if case.use == "jit":
        placed, plain = pl.jit(loss, *placement), loss
    elif case.use == "value_and_grad":
        placed = pl.value_and_grad(loss, *placement, has_aux=True)
        plain = jax.value_and_grad(loss, has_aux=True)
    else:
        placed = pl.jit(training(pl.value_and_grad), *placement, donate_argnums=0)
        plain, params = training(jax.value_and_grad), (params, [w / 8 for w in params])

    plain, key = jax.jit(plain), jax.random.key(3)
    ours, *batch = placed.place(params, x, key)
    for first in (True, False):
        with logged_transfers() as logged:
            actual = placed(ours, *batch)
        assert_moved(placed.report(ours, *batch), logged, first)
        expected = plain(params, x, key)
        assert_close(actual, expected)
        if case.use == "training":
            ours, params = actual[0], expected[0]


USES = {
    "together": check_executor,
    "training": check_function,
    "module": check_module,
    "value_and_grad": check_function,
    "apart": check_executor,
    "jit": check_function,
    "inference": check_executor,
}


def is_trainable(model):
    """Whether the model reads a batch and has a weight."""
    names = set(model.symbol().list_arguments())
    return names & set(INPUTS) and names - set(INPUTS)


def size(part):
    """Roughly what a program costs to compile, in operations."""
    if isinstance(part, random_programs.Operation):
        return 1
    return sum(map(size, part.steps)) * (2 if "scan" in getattr(part, "wrapper", "") else 1)


@st.composite
def cases(draw):
    use = draw(st.sampled_from(list(USES)))
    if USES[use] is check_function:
        model = draw(random_programs.programs(GROUPS).filter(lambda each: size(each) <= 6))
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
    return Case(use, model, rows, ctx, group2ctx, options, (*requests, *others[1:]))


_homes = random_graphs.group_maps()


def check(case):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The batch is split, so BatchNorm", PlacementWarning)
        try:
            USES[case.use](case)
        except pl.PlacementError as error:
            assume(_MESH_UNUSED not in str(error))
            raise


# A case takes seconds to compile, so a failing one is printed as drawn, without shrinking.
@settings(max_examples=DRAWS, phases=[Phase.generate])
@given(cases())
def test_any_combination(case):
    event(case.use)
    check(case)


def report_of(case):
    if USES[case.use] is check_function:
        params, x = random_programs.arguments(case.rows)
        place = pl.jit if case.use == "jit" else pl.value_and_grad
        return place(case.model.loss, case.group2ctx, case.ctx, case.options).report(params, x)
    arguments, _, _ = case.model.arrays(case.rows)
    return pl.cost_report(
        case.model.symbol(),
        {name: array.shape for name, array in arguments.items()},
        ctx=case.ctx,
        group2ctx=case.group2ctx,
        grad_req=requests_of(case, arguments),
        options=case.options,
    )


@settings(max_examples=30 * DRAWS)
@given(cases())
def test_any_combination_has_a_sound_plan(case):
    """Planning ends with the plan's checker, and so does lowering its exchanges to copies."""
    try:
        forecast = report_of(case)._forecast
    except pl.PlacementError as error:
        refusals = "no input has a batch", "no gradient", _MESH_UNUSED
        assume(not any(each in str(error) for each in refusals))
        raise
    plan = as_copies(forecast.plan)
    assert volume(tally(plan.step)) == volume(tally(forecast.plan.step))
    held = Counter()
    for change in changes(plan):
        held[change.device] += change.nbytes
        assert held[change.device] >= 0
    assert all(busy <= 1 + 1e-9 for busy in forecast.timeline.busy.values())


def test_a_scan_that_spans_devices_is_split_too():
    body = [random_programs.Operation(group, "dense", 0, 0, 0) for group in GROUPS[:2]]
    program = random_programs.Program([random_programs.Block(None, "scan", body)])
    apart = {group: pl.cpu(number % 2) for number, group in enumerate(GROUPS)}
    check(Case("value_and_grad", program, 4, pl.cpu(0), apart, pl.Options(microbatches=2)))
