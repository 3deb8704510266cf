"""Which graphs can be split: the axis rules against MXNet's results, libraries, and mixing."""

import re

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import placement as pl
from placement import sym
from tests import corpus
from tests.compiler.batch.helpers import (
    assert_close,
    assert_same_step,
    cpus,
    dense,
    findings,
    message,
    stages_on,
    transfers,
)
from tests.libraries import nnx_or_skip

# An operator for each of the less obvious rules.
SAMPLE = "Convolution-05 Deconvolution-01 Pad-03 Pooling-01 pick-01 prod-04 topk-01".split()
X, LABELS = np.linspace(-1, 1, 72, dtype="f").reshape(6, 3, 4), np.arange(18).reshape(6, 3) % 3


@pytest.mark.parametrize("name", SAMPLE)
def test_an_operator_in_two_parts_gives_mxnets_results(name):
    (case,) = [case for case in corpus.operator_cases() if case.name == name]
    settings = case.settings() | {"ctx": cpus(0, 0)}
    shapes, dtypes = settings.pop("shapes"), settings.pop("dtypes")
    executor = case.load_symbol().simple_bind(**settings, type_dict=dtypes, **shapes)
    assert "idle_replicas" not in findings(executor.report())
    case.fill(executor)
    case.step(executor)
    case.assert_matches(executor)


MIXERS = {
    "slice": lambda x: sym.slice_axis(x, axis=0, begin=0, end=4, name="culprit"),
    "reshape": lambda x: sym.reshape(x, shape=(4, 6), name="culprit"),
    "reverse": lambda x: sym.reverse(x, axis=0, name="culprit"),
    "softmax": lambda x: sym.softmax(x, axis=0, name="culprit"),
    "centre": lambda x: sym.broadcast_sub(x, sym.mean(x, axis=0, keepdims=True, name="culprit")),
    "pairs": lambda x: sym.dot(x, x, transpose_b=True, name="culprit"),
    "sort": lambda x: sym.sort(x, axis=0, name="culprit"),
}


@pytest.mark.parametrize("split", [{"ctx": cpus(0, 1)}, {"microbatches": 2}])
@pytest.mark.parametrize("kind", MIXERS)
def test_mixing_rows_is_exact_and_named(kind, split):
    net = sym.MakeLoss(sym.sin(MIXERS[kind](dense(sym.var("data"), "fc"))))
    executor = assert_same_step(net, {"data": (6, 3)}, **split)
    assert re.search(r"because \w+ 'culprit'", message(executor.report(), "joined_batch"))


@pytest.mark.parametrize(
    "mix",
    [
        lambda h: jnp.cumsum(h, axis=0),
        lambda h: h[jnp.arange(6)[::-1], 0],
        lambda h: jax.lax.scan(lambda total, row: (total + row,) * 2, h[0] * 0, h)[1],
        lambda h: jax.lax.fori_loop(0, 2, lambda _, h: h - h.mean(0), h),
        lambda h: jax.lax.cond(True, lambda: h / h.sum(0), lambda: h),
    ],
)
def test_a_function_that_mixes_rows_is_exact_and_its_line_is_named(mix):
    def loss(w, x):
        return jnp.sum(jnp.sin(mix(jnp.exp(x @ w))))

    placed, arguments = pl.value_and_grad(loss, ctx=cpus(0, 1)), (X[0, :2].T, X[:, 0])
    assert_close(placed(*arguments), jax.jit(jax.value_and_grad(loss))(*arguments))
    assert re.search(r"test_analysis.py:\d+", message(placed.report(*arguments), "joined_batch"))


def contrastive(h):
    scores, labels = h @ jnp.cos(h).T, jnp.arange(len(h))
    losses = (
        optax.softmax_cross_entropy_with_integer_labels(s, labels) for s in (scores, scores.T)
    )
    return sum(losses).mean()


def routed(h):
    order = jnp.argsort(h.argmax(-1))
    return (jnp.cumsum(h[order], 0)[jnp.argsort(order)] * h).mean()


@pytest.mark.parametrize("tail", [contrastive, routed, lambda h: jnp.sin(h / abs(h).max()).sum()])
def test_the_layers_around_work_that_mixes_rows_stay_split(tail):
    def loss(params, x):
        for stage, w in enumerate(params):
            with pl.AttrScope(ctx_group=f"s{stage}"):
                x = jnp.tanh(x @ w)
        return tail(x)

    generator = np.random.default_rng(0)
    params, x = list(generator.normal(size=(2, 5, 5)).astype("f")), X[:, :2].reshape(6, 8)[:, :5]
    placed = pl.value_and_grad(loss, stages_on(0, 1), options=pl.Options(microbatches=3))
    assert_close(placed(params, x), jax.jit(jax.value_and_grad(loss))(params, x))
    report = placed.report(params, x)
    assert [(row["shape"], row["count"]) for row in transfers(report)] == [([2, 5], 3)] * 2
    assert "joined_batch" in findings(report)


def test_batch_norm_that_only_the_backward_pass_runs_is_warned_of():
    def batch_norm(h):
        return (h - h.mean(0)) / jnp.sqrt(h.var(0) + 1e-5)

    gradient = jax.grad(jax.checkpoint(lambda w, x: jnp.sin(batch_norm(x @ w)).sum()))
    with pytest.warns(pl.PlacementWarning, match="BatchNorm"):
        pl.jit(gradient, options=pl.Options(microbatches=2))(X[0, :2].T, X[:, 0])


def assert_data_parallel(loss, params, *batch):
    """The loss plans on two replicas, which do the same amount of work and send no activation."""
    report = pl.value_and_grad(loss, ctx=cpus(0, 1)).report(params, *batch)
    first, second = (device["flops"] for device in report.to_dict()["devices"].values())
    assert second > 0.8 * first
    assert not transfers(report, phase="backward")
    return report


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        x = nn.MultiHeadAttention(2, dropout_rate=0.1, deterministic=False)(nn.LayerNorm()(x))
        return nn.WeightNorm(nn.Dense(4))(x), None


class Tower(nn.Module):
    @nn.compact
    def __call__(self, ids):
        x = nn.max_pool(nn.Conv(4, (2,), feature_group_count=2)(nn.Embed(3, 4)(ids)), (1,))
        x = nn.RNN(nn.OptimizedLSTMCell(4))(x, seq_lengths=ids[:, 0] + 1)
        rngs = {"params": True, "dropout": True}
        return nn.scan(Layer, variable_axes={"params": 0}, split_rngs=rngs, length=2)()(x, None)[0]


def test_flax_layers_and_an_optax_loss_can_be_split():
    def loss(params, ids, key):
        scores = Tower().apply(params, ids, rngs={"dropout": key})
        return optax.softmax_cross_entropy_with_integer_labels(scores, ids).mean()

    key = jax.random.key(0)
    assert_data_parallel(loss, jax.eval_shape(Tower().init, key, LABELS), LABELS, key)


def test_batch_norm_is_recognised_in_equinox():
    layer, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(3, "batch", mode="batch")
    arrays, rest = eqx.partition(layer, eqx.is_inexact_array)

    def with_equinox(arrays, x):
        normalise = jax.vmap(eqx.combine(arrays, rest), (0, None), (0, None), axis_name="batch")
        return jnp.tanh(normalise(x, state)[0]).mean()

    assert "batch_norm_per_part" in findings(assert_data_parallel(with_equinox, arrays, X))


def test_batch_norm_is_recognised_in_nnx():
    nnx = nnx_or_skip()
    structure, params, others = nnx.split(nnx.BatchNorm(4, rngs=nnx.Rngs(0)), nnx.Param, ...)

    def with_nnx(params, x):
        return jnp.tanh(nnx.merge(structure, params, others, copy=True)(x)).mean()

    assert "batch_norm_per_part" in findings(assert_data_parallel(with_nnx, params, X))


def test_indexing_by_row_number_and_weights_that_a_loop_changes():
    def loss(weight, x, labels):
        def step(h, _):
            return jnp.tanh(h @ jnp.concatenate([weight, jnp.sin(weight)], 1)), None

        hidden = jax.lax.scan(step, x, length=2)[0]
        flat = hidden.reshape(18, 4)[jnp.arange(18), labels.ravel()]
        return hidden[np.arange(6), labels[:, 0]].prod(1).sum() + jnp.tile(flat[:, None], 2).mean()

    arguments = X[0, :2].T, X, LABELS
    expected = jax.jit(jax.value_and_grad(loss))(*arguments)
    assert_close(pl.value_and_grad(loss, ctx=cpus(0, 0))(*arguments), expected)
