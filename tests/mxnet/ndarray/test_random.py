import math

import jax
import numpy as np
import pytest
from scipy import stats

import placement as pl
from placement import nd
from placement.mxnet.ndarray import draws
from placement.util.seed import next_key


@pytest.mark.parametrize("draw", [pl.random.uniform, nd.random.normal])
def test_draws_depend_on_the_seed_and_not_on_the_device(draw):
    def two(seed, ctx):
        pl.random.seed(seed)
        return [draw(shape=8, ctx=ctx).asnumpy().tolist() for _ in range(2)]

    first, second = two(1, pl.cpu(0))
    assert first != second
    assert two(1, pl.cpu(3)) == [first, second]
    assert two(2, pl.cpu(0))[0] != first


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_the_distributions(dtype):
    pl.random.seed(0)
    for sample, reference in [
        (nd.random.uniform(-1, 3, 4000, dtype), stats.uniform(-1, 4)),
        (nd.random.normal(1, 3, 4000, dtype), stats.norm(1, 3)),
    ]:
        assert sample.asjax().dtype == dtype
        assert stats.kstest(sample.asnumpy().astype(float), reference.cdf).pvalue > 0.001


def test_out_gives_the_shape_type_and_device():
    whole = nd.zeros((2, 50), pl.cpu(1), "float64")
    row = whole[1]
    assert nd.random.uniform(2, 3, out=row) is row
    assert np.floor(whole.asnumpy()).tolist() == [[0] * 50, [2] * 50]
    assert nd.random.uniform().shape == (1,)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: nd.random.uniform(2, 1), "low <= high"),
        (lambda: nd.random.uniform((2, 3)), r"low is \(2, 3\)"),
        (lambda: nd.random.uniform(0, 1e6, dtype="float16"), "wider dtype"),
        (lambda: nd.random.normal(scale=-1), "cannot be negative"),
        (lambda: nd.random.exponential(0), "scale is 0; expected a number above 0"),
        (lambda: pl.sym.random.exponential("1"), "scale is '1'; expected a number above 0"),
        (lambda: nd.random.normal(dtype="int32"), "draw floats"),
        (lambda: nd.random.normal(shape=3, out=nd.zeros(2)), r"shape is 3, but out has \(2,\)"),
        (lambda: nd.random.normal(ctx=pl.cpu(1), out=nd.zeros(2)), r"out has cpu\(0\)"),
        (lambda: pl.random.seed(0.5), "expected an int"),
    ],
)
def test_mistakes(action, message):
    with pytest.raises(pl.PlacementError, match=message):
        action()


COUNTS = [
    ("poisson", (3.5,), stats.poisson(3.5)),
    ("negative_binomial", (3, 0.4), stats.nbinom(3, 0.4)),
    ("generalized_negative_binomial", (2, 0.5), stats.nbinom(2, 0.5)),
    ("randint", (-2, 5), stats.randint(-2, 5)),
    ("exponential", (2,), stats.expon(scale=2)),
    ("gamma", (2, 3), stats.gamma(2, scale=3)),
]


@pytest.mark.parametrize(("name", "parameters", "reference"), COUNTS, ids=[c[0] for c in COUNTS])
def test_the_other_distributions(name, parameters, reference):
    pl.random.seed(0)
    sample = getattr(nd.random, name)(*parameters, shape=4000).asnumpy()
    points = reference.ppf([0.1, 0.3, 0.5, 0.7, 0.9])
    below = (sample[:, None] <= points).mean(0)
    np.testing.assert_allclose(below, reference.cdf(points), atol=0.03)


def test_arrays_as_parameters_give_draws_for_each_element():
    drawn = nd.random.uniform(nd.array([0, 10]), nd.array([1, 11]), shape=(3, 2)).asnumpy()
    assert np.floor(drawn).tolist() == [[[0, 0]] * 3, [[10, 10]] * 3]


def test_classes_are_drawn_by_their_probabilities():
    pl.random.seed(0)
    chances = np.array([[0, 0.25, 0.75], [0.5, 0.5, 0]])
    classes, logs = nd.random.multinomial(nd.array(chances), shape=2000, get_prob=True)
    shares = [np.bincount(row, minlength=3) / 2000 for row in classes.asnumpy()]
    np.testing.assert_allclose(shares, chances, rtol=0.15)
    expected = np.take_along_axis(chances, classes.asnumpy(), 1)
    np.testing.assert_allclose(np.exp(logs.asnumpy()), expected, rtol=1e-6)


def test_a_symbol_draws_anew_at_each_step_in_an_inferred_shape():
    executor = (pl.sym.var("x") + pl.sym.random.uniform(2, 3)).simple_bind(pl.cpu(), x=(4, 5))
    first, second = (executor.forward()[0].asnumpy() for _ in range(2))
    assert np.floor(first).tolist() == [[2] * 5] * 4
    assert len({*first.flat, *second.flat}) == 40


@pytest.mark.parametrize("shape", [(2, 3, 2, 2), (130, 130)])
def test_a_draw_is_jax_s_for_its_key_however_often_its_shape_comes(shape, monkeypatch):
    pl.random.seed(5)
    key = jax.random.wrap_key_data(next_key())
    expected = jax.random.uniform(key, (math.prod(shape),)).reshape(shape)
    for patience in (draws._PATIENCE, -1):
        monkeypatch.setattr(draws, "_PATIENCE", patience)
        pl.random.seed(5, ctx=pl.cpu())
        np.testing.assert_array_equal(nd.random.uniform(shape=shape).asnumpy(), expected)
