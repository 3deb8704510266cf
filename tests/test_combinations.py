"""Whatever is combined, the answer is plain JAX's and the report is what moves.

A few cases are run, and many more are only planned. For a long run, PLACEMENT_TEST_DRAWS sets the
number that are run, and `--hypothesis-profile fresh` draws new ones.
"""

import contextlib
import dataclasses
import os
import warnings
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import Phase, assume, event, given, settings

import placement as pl
from placement.compiler.lower.exchanges import as_copies
from placement.cost.memory import changes
from placement.cost.transfers import tally, volume
from placement.errors import MemoryLimitError, PlacementWarning
from placement.options import limits_of
from tests import random_programs
from tests.compiler.batch.helpers import results
from tests.random_cases import FUNCTION_USES, Case, cases
from tests.random_graphs import GROUPS, INPUTS
from tests.transfers import assert_reported, logged_transfers

DRAWS = int(os.environ.get("PLACEMENT_TEST_DRAWS", "8"))
RATE, MOMENTUM = 0.125, 0.5
_MESH_UNUSED = "no group is on such a mesh"
# Of an array's largest element, or of 1. In 16 bits it is eight roundings.
TOLERANCES = {"float64": 1e-12, "float32": 2e-5, "float16": 2**-8, "bfloat16": 2**-5}


def typed(case, tree):
    """Arrays in the case's element type."""
    return jax.tree.map(lambda array: np.asarray(array).astype(case.dtype), tree)


def widened(tree):
    """Arrays in at least float32."""
    return jax.tree.map(lambda a: np.asarray(a, jnp.promote_types(a.dtype, "float32")), tree)


def assert_close(case, actual, expected, rival=None):
    """To rounding, or in 16 bits, to that and twice the error of `rival`, which is one device."""

    def compare(path, ours, exact, theirs):
        tolerance = TOLERANCES[case.dtype] * max(1, np.abs(exact).max())
        tolerance += 2 * np.abs(theirs - exact).max()
        np.testing.assert_allclose(ours, exact, 0, tolerance, err_msg=str(path), strict=True)

    trees = actual, expected, expected if rival is None else rival
    jax.tree.map_with_path(compare, *map(widened, trees))


def assert_moved(report, logged, first, written=()):
    """A parameter that is `written` from outside goes to its replicas again, as in the setup."""
    limits = limits_of(report._forecast.plan.options, report._forecast.peaks)
    report = report.to_dict()
    assert all(report["devices"][str(d)]["peak_bytes"] <= most for d, most in limits.items())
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


def arrays_of(case):
    """Its arguments, states and head gradients. As in MXNet, BatchNorm has no 16-bit arrays."""
    arguments, states, heads = typed(case, case.model.arrays(case.rows))
    own = {name: array for name, array in arguments.items() if name.endswith(("gamma", "beta"))}
    return arguments | widened(own), widened(states), heads


def one_device(case, run):
    """What a symbol gives there in 16 bits, whose error a placement is not to exceed by much."""
    alone = case._replace(ctx=pl.cpu(0), group2ctx={}, options=pl.Options())
    return run(alone) if case.dtype.endswith("16") else None


def requests_of(case, arguments):
    if case.use == "inference":
        return dict.fromkeys(arguments, "null")
    return {name: case.requests[i % len(case.requests)] for i, name in enumerate(arguments)}


def run_executor(case):
    arguments, states, heads = arrays_of(case)
    executor = case.model.symbol().simple_bind(
        case.ctx,
        requests_of(case, arguments),
        {name: array.dtype for name, array in arguments.items()},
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
        assert {np.dtype(each.dtype).name for each in executor.outputs} == {case.dtype}
        return results(executor)

    return twice(step, executor.report, written)


def check_executor(case):
    if plainer := case.plainer():
        return assert_close(case, run_executor(case), run_executor(plainer))
    arguments, states, heads = widened(arrays_of(case))
    expected = []
    for count in (1, 2):
        outputs, gradients, states = case.model.reference(arguments, states, heads)
        gradients = {
            name: gradients[name] * (count if request == "add" else 1)
            for name, request in requests_of(case, arguments).items()
            if request != "null"
        }
        expected.append((outputs, gradients, states))
    return assert_close(case, run_executor(case), expected, one_device(case, run_executor))


def run_module(case):
    arguments, states, _ = arrays_of(case)
    inputs = {name: arguments.pop(name) for name in INPUTS if name in arguments}
    net = pl.sym.Group([pl.sym.MakeLoss(head) for head in case.model.symbol()])
    module = pl.mod.Module(
        net, list(inputs), None, context=case.ctx, group2ctxs=case.group2ctx, options=case.options
    )
    module.bind([pl.io.DataDesc(name, each.shape, each.dtype) for name, each in inputs.items()])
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
        return assert_close(case, run_module(case), run_module(plainer))
    arguments, states, heads = widened(arrays_of(case))
    velocity = {name: 0 for name in arguments if name not in INPUTS}
    expected = []
    for _ in range(2):
        _, gradients, states = case.model.reference(arguments, states, [*map(np.ones_like, heads)])
        for name in velocity:
            velocity[name] = MOMENTUM * velocity[name] - RATE * gradients[name] / case.rows
            arguments[name] = arguments[name] + velocity[name]
        expected.append(({name: arguments[name] for name in velocity}, states))
    return assert_close(case, run_module(case), expected, one_device(case, run_module))


# Functions


def function_of(case):
    """The placed function, the same in plain JAX, and their arguments."""
    program, placement = case.model, (case.group2ctx, case.ctx, case.options)
    made = random_programs.stacked_arguments if case.tags else random_programs.arguments
    params, x = typed(case, made(case.rows))

    def loss(params, x, key):
        with pl.AttrScope(ctx_group=GROUPS[0]):
            x = (x + params["shared" if case.tags else 0][0]) * jax.random.bernoulli(
                key, 0.75, x.shape
            )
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

    tags = case.tags
    if case.use == "jit":
        placed, plain = pl.jit(loss, *placement, tags=tags), loss
    elif case.use == "value_and_grad":
        placed = pl.value_and_grad(loss, *placement, tags=tags, has_aux=True)
        plain = jax.value_and_grad(loss, has_aux=True)
    else:
        placed = pl.jit(training(pl.value_and_grad), *placement, tags=tags, donate_argnums=0)
        velocity = typed(case, jax.tree.map(lambda w: w / 8, params))
        plain, params = training(jax.value_and_grad), (params, velocity)
    return placed, jax.jit(plain), (params, x, jax.random.key(3))


def check_function(case):
    placed, plain, (params, x, key) = function_of(case)
    ours, *batch = placed.place(params, x, key)
    exact = widened(params)
    for first in (True, False):
        with logged_transfers() as logged:
            actual = placed(ours, *batch)
        assert_moved(placed.report(ours, *batch), logged, first)
        theirs, expected = plain(params, x, key), plain(exact, widened(x), key)
        assert [e.dtype for e in jax.tree.leaves(actual)] == [
            e.dtype for e in jax.tree.leaves(theirs)
        ]
        assert_close(case, actual, expected, theirs)
        if case.use == "training":
            ours, params, exact = actual[0], theirs[0], expected[0]


def report_of(case):
    if case.use in FUNCTION_USES:
        placed, _, arguments = function_of(case)
        return placed.report(*arguments)
    arguments, _, _ = arrays_of(case)
    return pl.cost_report(
        case.model.symbol(),
        {name: array.shape for name, array in arguments.items()},
        dtypes={name: array.dtype for name, array in arguments.items()},
        ctx=case.ctx,
        group2ctx=case.group2ctx,
        grad_req=requests_of(case, arguments),
        options=case.options,
    )


def attempt(check, case):
    """Check it under its memory limit, if it has one and can meet it, or else without."""
    with warnings.catch_warnings(), jax.enable_x64(case.dtype == "float64"):
        warnings.filterwarnings("ignore", "The batch is split, so BatchNorm", PlacementWarning)
        try:
            if case.squeeze:
                peak = max(each.total() for each in report_of(case)._forecast.peaks.values())
                limited = dataclasses.replace(case.options, memory_limit=int(case.squeeze * peak))
                with contextlib.suppress(MemoryLimitError):
                    check(case._replace(options=limited))
                    return "within a limit"
            check(case)
        except pl.PlacementError as error:
            assume(_MESH_UNUSED not in str(error))
            raise
    return "with no limit"


def check_answer(case):
    if case.use in FUNCTION_USES:
        return check_function(case)
    return check_module(case) if case.use == "module" else check_executor(case)


# A case takes seconds to compile, so a failing one is printed as drawn, without shrinking.
@settings(max_examples=DRAWS, phases=[Phase.generate])
@given(cases())
def test_any_combination(case):
    for drawn in case.use, case.dtype, type(case.model).__name__, attempt(check_answer, case):
        event(drawn)


def check_plan(case):
    """Planning ends with the plan's checker, and so does lowering its exchanges to copies."""
    forecast = report_of(case)._forecast
    plan = as_copies(forecast.plan)
    assert volume(tally(plan.step)) == volume(tally(forecast.plan.step))
    held = Counter()
    for change in changes(plan):
        held[change.device] += change.nbytes
        assert held[change.device] >= 0
    assert all(busy <= 1 + 1e-9 for busy in forecast.timeline.busy.values())


@settings(max_examples=30 * DRAWS)
@given(cases())
def test_any_combination_has_a_sound_plan(case):
    attempt(check_plan, case)


def test_a_loop_may_span_meshes_that_lack_some_axes():
    body = [random_programs.Operation(group, "dense", 0, 0, 0) for group in GROUPS[:2]]
    program = random_programs.Program([random_programs.Block(None, "while", body)])
    mesh = pl.Mesh([pl.cpu(0), pl.cpu(1)], fsdp=2)
    check_answer(Case("jit", program, 4, mesh, {"a": mesh, "b": pl.cpu(2)}, pl.Options()))


def test_a_scan_that_spans_devices_is_split_too():
    body = [random_programs.Operation(group, "dense", 0, 0, 0) for group in GROUPS[:2]]
    program = random_programs.Program([random_programs.Block(None, "scan", body)])
    apart = {group: pl.cpu(number % 2) for number, group in enumerate(GROUPS)}
    check_answer(Case("value_and_grad", program, 4, pl.cpu(0), apart, pl.Options(microbatches=2)))
