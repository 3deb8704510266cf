"""JAX functions on replicas and in micro-batches."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import placement as pl
from placement.errors import PlacementWarning
from tests.compiler.batch.helpers import (
    SCHEDULES,
    assert_close,
    cpus,
    findings,
    group,
    message,
    transfers,
)
from tests.transfers import assert_reported, logged_transfers

GENERATOR = np.random.default_rng(0)
X, Y = GENERATOR.normal(size=(8, 3)).astype("f"), GENERATOR.integers(0, 3, 8, dtype="i")
PARAMS = {name: GENERATOR.normal(size=(3, 3)).astype("f") for name in ("first", "second")}
APART = {"front": pl.cpu(0), "back": pl.cpu(1)}
MIXED = {"front": cpus(0, 1), "back": pl.cpu(2)}


def loss(params, x, y):
    with group("front"):
        hidden = jnp.tanh(x @ params["first"])
    with group("back"):
        logp = jax.nn.log_softmax((hidden @ params["second"]) @ params["first"].T + x)
        picked = logp[jnp.arange(len(y)), y]
        return -jnp.sum(picked * (y > 0)) / jnp.sum(y > 0), (logp, (logp.argmax(1) == y).mean())


def assert_same(function, *args, has_aux=False, ctx=None, group2ctx=None, **options):
    placed = pl.value_and_grad(function, group2ctx, ctx, pl.Options(**options), has_aux=has_aux)
    expected = jax.jit(jax.value_and_grad(function, has_aux=has_aux))(*args)
    args = placed.place(*args)
    with logged_transfers() as logged:
        actual = placed(*args)
    assert_reported(placed.report(*args).to_dict(), logged, first=True)
    assert_close(actual, expected)
    return placed.report(*args)


@pytest.mark.parametrize(
    ("places", "microbatches", "schedule"),
    [(APART, 3, "zero_bubble"), (MIXED, 2, "1f1b")],
)
def test_a_masked_mean_with_aux_is_that_of_the_whole_batch(places, microbatches, schedule):
    split = {"group2ctx": places, "microbatches": microbatches, "schedule": schedule}
    assert_same(loss, PARAMS, X, Y, has_aux=True, **split)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_masked_mean_needs_no_barrier(schedule):
    options = pl.Options(microbatches=4, schedule=schedule)
    placed = pl.value_and_grad(loss, APART, options=options, has_aux=True)
    assert "pipeline_barrier" not in findings(placed.report(PARAMS, X, Y))


@pytest.mark.parametrize(
    "split", [{"ctx": cpus(1, 2, 3)}, {"group2ctx": MIXED, "options": pl.Options(microbatches=2)}]
)
def test_training_with_optax_keeps_the_parameters_on_the_replicas(split):
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(1e-3))

    def stepping(differentiated):
        def step(params, state, x, y):
            (value, _), gradients = differentiated(params, x, y)
            updates, state = optimizer.update(gradients, state, params)
            return optax.apply_updates(params, updates), state, value

        return step

    placed = pl.jit(stepping(pl.value_and_grad(loss, has_aux=True)), **split)
    plain = jax.jit(stepping(jax.value_and_grad(loss, has_aux=True)))
    theirs = PARAMS, optimizer.init(PARAMS)
    *ours, x, y = placed.place(*theirs, X, Y)
    for _ in range(100):
        *ours, _ = placed(*ours, x, y)
        *theirs, _ = plain(*theirs, X, Y)
    assert_close(ours, theirs)
    with logged_transfers() as logged:
        placed(*ours, x, y)
    report = placed.report(*ours, x, y)
    assert_reported(report.to_dict(), logged)
    sent = {(row["tensor"], row["dst"]) for row in transfers(report, phase="forward")}
    tied = {("params/first", "cpu(2)")} if "group2ctx" in split else set()
    assert {each for each in sent if each[0].startswith("params")} == tied


def test_loops_and_branches_are_split_inside():
    def recurrent(params, x, key, flag):
        def step(carry, key):
            hidden, total = carry
            hidden = jnp.tanh(hidden @ params["first"] + x) * jax.random.bernoulli(
                key, 0.7, x.shape
            )
            hidden = jax.lax.cond(flag, lambda: hidden @ params["second"], lambda: jnp.ones_like(x))
            return (hidden, total + jnp.mean(hidden**2)), None

        return jax.lax.scan(step, (jnp.zeros_like(x), 0.0), jax.random.split(key, 2))[0][1]

    assert_same(recurrent, PARAMS, X, jax.random.key(0), True, microbatches=4)


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_random_numbers_are_those_of_the_whole_batch(impl):
    def noisy(x, key):
        steps = jax.vmap(lambda key: jax.random.uniform(key, (2, *x.shape)))(jax.random.split(key))
        return x + steps, x * jax.random.bits(key, x.shape, "uint8")

    key = jax.random.key(1, impl=impl)
    assert_close(pl.jit(noisy, ctx=cpus(0, 0, 0))(X, key), jax.jit(noisy)(X, key))


def test_a_print_sees_the_whole_batch_once():
    seen = []

    def looking(x):
        jax.debug.callback(seen.append, 2 * x)
        return x + 1

    pl.jit(looking, ctx=cpus(0, 1))(X)
    jax.effects_barrier()
    assert_close(seen, [2 * X])


class Normalised(nn.Module):
    @nn.compact
    def __call__(self, x, train=True):
        return nn.Dense(2)(nn.tanh(nn.BatchNorm(not train)(nn.Dense(4)(x))))


def shaped_like(tree):
    return jax.tree.map(lambda x: GENERATOR.uniform(0.5, 1, x.shape).astype(x.dtype), tree)


def test_flax_batch_norm_sees_each_part_and_warns_once():
    variables = shaped_like(jax.eval_shape(Normalised().init, jax.random.key(0), X))

    def normalised(params, x):
        scores, state = Normalised().apply(
            {**variables, "params": params}, x, mutable=["batch_stats"]
        )
        return jnp.mean(scores**2), state

    def by_halves(params, x):
        halves = jax.vmap(normalised, (None, 0))(params, x.reshape(2, 4, 3))
        return jax.tree.map(lambda each: each.mean(0), halves)

    placed = pl.value_and_grad(normalised, ctx=cpus(0, 1), has_aux=True)
    with pytest.warns(PlacementWarning, match="BatchNorm") as caught:
        actual = [placed(variables["params"], X) for _ in range(2)][-1]
    assert len(caught) == 1
    assert_close(
        actual, jax.jit(jax.value_and_grad(by_halves, has_aux=True))(variables["params"], X)
    )


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg", "unsafe_rbg"])
@pytest.mark.parametrize("draw", ["gamma", "a key a row", "folded keys"])
def test_draws_that_serve_all_rows_from_one_key_are_made_whole(impl, draw):
    def noisy(x, key):
        if draw == "gamma":
            return x * jax.random.gamma(key, 2.0, x.shape)
        if draw == "a key a row":
            keys = jax.random.split(key, len(x))
        else:
            keys = jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(len(x)))
        return x * jax.vmap(lambda each: jax.random.uniform(each, (3,)))(keys)

    key = jax.random.key(1, impl=impl)
    assert_close(pl.jit(noisy, ctx=cpus(0, 0))(X, key), jax.jit(noisy)(X, key))


def test_a_gamma_draw_that_depends_on_the_rows_is_made_on_the_whole_batch():
    placed = pl.jit(lambda x: jax.random.gamma(jax.random.key(0), x * x), ctx=cpus(0, 1))
    assert "random_gamma" in message(placed.report(X), "joined_batch")


def crossing(report):
    return [(row["shape"], row["count"]) for row in transfers(report)]


def test_frozen_weights_are_not_taken_for_the_batch():
    def adapted(low_rank, base, x):
        with group("front"):
            hidden = jnp.tanh(x @ base["first"] + x @ low_rank @ low_rank.T)
        with group("back"):
            return jnp.square(hidden @ base["second"]).mean()

    report = assert_same(adapted, X[:3, :2], PARAMS, X, group2ctx=APART, microbatches=2)
    assert crossing(report) == [([4, 3], 2)] * 2


@pytest.mark.parametrize(
    "function",
    [
        lambda batch, params: loss(params, **batch)[0],
        lambda model_inputs, params: loss(params, **model_inputs)[0],
    ],
)
def test_a_batch_that_comes_first_is_not_taken_for_parameters(function):
    placed = pl.jit(function, APART, options=pl.Options(microbatches=2))
    _, params = placed.place({"x": X, "y": Y}, PARAMS)
    for x in (X, 2 * X):
        batch, _ = placed.place({"x": x, "y": Y}, params)
        with logged_transfers() as logged:
            actual = placed(batch, params)
        assert_close(actual, loss(PARAMS, x, Y)[0])
    assert_reported(placed.report(batch, params).to_dict(), logged)


def test_gradients_accumulated_by_a_scan_have_a_backward_pass():
    def accumulated(params, xs, ys):
        def step(total, batch):
            gradients, _ = jax.grad(loss, has_aux=True)(params, *batch)
            return jax.tree.map(jnp.add, total, gradients), None

        return jax.lax.scan(step, jax.tree.map(jnp.zeros_like, params), (xs, ys))[0]

    args = PARAMS, X.reshape(2, 4, 3), Y.reshape(2, 4)
    placed = pl.jit(accumulated, APART, options=pl.Options(microbatches=2, recompute="stage"))
    assert_close(placed(*args), jax.jit(accumulated)(*args))
    assert transfers(placed.report(*args), phase="backward")


def test_work_on_the_batch_after_the_gradient_is_told_of():
    def report(then):
        def step(params, x, y):
            (_, (logp, accuracy)), grads = jax.value_and_grad(loss, has_aux=True)(params, x, y)
            params = jax.tree.map(jnp.subtract, params, grads)
            return params, accuracy, then(params, x, logp)

        return pl.jit(step, APART, options=pl.Options(microbatches=2)).report(PARAMS, X, Y)

    assert "after_gradient" not in findings(report(lambda params, x, logp: x.mean()))
    assert "after_gradient" in findings(report(lambda params, x, logp: x @ params["first"]))
    metric = report(lambda params, x, logp: logp.argmax(1))
    assert f"{X.nbytes} B of rows are joined" in message(metric, "after_gradient")


def test_work_on_a_gradients_total_does_not_cut_the_bucket():
    def scaled(params, x):
        def one(row):
            for layer in params:
                row = jnp.tanh(layer["w"] @ row + layer["b"]) * jnp.exp(layer["log_scale"])
            return row

        return jax.vmap(one)(x).mean()

    params = [{"w": PARAMS["first"], "b": X[n], "log_scale": X[n + 3]} for n in range(3)]
    report = assert_same(scaled, params, X, ctx=cpus(0, 1))
    sums = [row for row in report.to_dict()["transfers"] if "all-reduce" in row["tensor"]]
    assert len({row["tensor"] for row in sums}) == 1
    assert sum(row["count"] for row in sums) == 4
