"""Flax NNX's objects behave as under `nnx.jit`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import placement as pl
from tests.function.checks import GROUPS, assert_same, homes, numbers
from tests.libraries import nnx_or_skip
from tests.transfers import assert_reported, logged_transfers

nnx = nnx_or_skip()
X = numbers(6, 4)
TAGS = {"first": "a", "second": "b"}


class Layer(nnx.Module):
    def __init__(self, seed):
        self.kernel = nnx.Param(jnp.asarray(numbers(4, 4, seed=seed)))
        self.calls = nnx.Variable(jnp.int32(0))

    def __call__(self, x):
        self.calls[...] += 1
        return jnp.tanh(x @ self.kernel[...])


class Model(nnx.Module):
    """Its last layer has the weight of its first."""

    def __init__(self):
        self.first, self.second, self.third = Layer(0), Layer(1), Layer(2)
        self.third.kernel = self.first.kernel

    def __call__(self, x):
        return self.third(self.second(self.first(x)))


def create():
    model = Model()
    return model, nnx.Optimizer(model, optax.sgd(0.1, momentum=0.5), wrt=nnx.Param)


def loss(model, x):
    return jnp.square(model(x)).mean()


def step(model, optimizer, x):
    value, gradients = nnx.value_and_grad(loss)(model, x)
    optimizer.update(model, gradients)
    return value


def placed_gradient_step(model, optimizer, x):
    value, gradients = pl.value_and_grad(loss)(model, x)
    optimizer.update(model, gradients)
    return value


def trained(function, model, optimizer):
    return [function(model, optimizer, X) for _ in range(3)], nnx.state((model, optimizer))


@pytest.fixture(scope="module")
def expected():
    return trained(nnx.jit(step), *create())


@pytest.mark.parametrize(
    ("function", "settings"),
    [
        (step, {}),
        (step, {"donate_argnums": (0, 1), "options": pl.Options(microbatches=2)}),
        (placed_gradient_step, {}),
    ],
)
def test_a_step_trains_in_place_and_keeps_weights_tied(function, settings, expected):
    placed = pl.jit(function, GROUPS, tags=TAGS, **settings)
    model, optimizer = create()
    assert_same(trained(placed, model, optimizer), expected)
    assert model.third.kernel is model.first.kernel
    assert homes([model.first.kernel[...], model.second.kernel[...]]) == [pl.cpu(1), pl.cpu(2)]


@pytest.mark.parametrize("made_by", ["initialize", "place"])
def test_objects_made_in_place_move_only_what_is_reported(made_by, expected):
    placed = pl.jit(step, GROUPS, tags=TAGS)
    made = placed.initialize(create, X) if made_by == "initialize" else placed.place(*create(), X)
    model, optimizer = made[:2]
    assert model.third.kernel is model.first.kernel
    report = placed.report(model, optimizer, X).to_dict()
    assert model.first.calls[...] == 0
    with logged_transfers() as logged:
        assert_same(placed(model, optimizer, X), expected[0][0])
    assert_reported(report, logged)
    assert report["devices"]["cpu(2)"]["peak_bytes_by_kind"]["optimizer_state"] == 4 * 4 * 4


def test_value_and_grad_adds_up_a_tied_weight_and_keeps_other_changes():
    model = Model()
    value, gradients = pl.value_and_grad(loss, GROUPS, tags=TAGS)(model, X)
    assert_same((value, nnx.state(gradients, nnx.Param)), nnx.value_and_grad(loss)(Model(), X))
    assert homes(gradients.second.kernel[...]) == pl.cpu(2)
    assert model.second.calls[...] == 1


def test_a_shared_variable_is_matched_by_any_of_its_paths():
    placed = pl.jit(loss, GROUPS, tags={"third/kernel": "c"})
    assert homes(placed.place(Model(), X)[0].first.kernel[...]) == pl.cpu(3)


def test_a_returned_object_is_the_one_given_and_keeps_what_it_gained():
    def fn(model, again, x):
        model.seen = nnx.Intermediate(again(x))
        return model

    model, reference = Model(), Model()
    assert pl.jit(fn, GROUPS, tags=TAGS)(model, model, X) is model
    assert_same(model.seen[...], reference(X))


def test_weights_that_do_not_change_are_frozen_and_survive_donation():
    model, placed = Model(), pl.jit(loss, GROUPS, tags=TAGS, donate_argnums=0)
    model, x = placed.place(model, X)
    kernel = model.second.kernel.get_raw_value()
    assert placed(model, x) == placed(model, x)
    assert model.second.kernel.get_raw_value() is kernel
    np.testing.assert_array_equal(kernel, numbers(4, 4, seed=1))


def test_random_state_advances_after_a_call_without_objects():
    layers = [nnx.Dropout(0.5, rngs=nnx.Rngs(0)) for _ in range(2)]
    placed = pl.jit(lambda layer, x: x if layer is None else layer(x))
    placed(None, X)
    assert_same([placed(layers[0], X) for _ in range(2)], [layers[1](X) for _ in range(2)])


def test_eval_shape_changes_nothing():
    model = Model()
    assert jax.eval_shape(pl.jit(loss, GROUPS, tags=TAGS), model, X).shape == ()
    assert model.first.calls[...] == 0
