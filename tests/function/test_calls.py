"""The arguments and results of placed functions."""

import functools
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import placement as pl
from tests.function.checks import GROUPS, assert_same, check, group, homes, numbers

X = numbers(3, 4)


def two(x, y=2):
    with group("a"):
        x = x * y
    with group("b"):
        return x + y


def test_one_trace_for_each_signature():
    traced = []

    @pl.jit(group2ctx=GROUPS)
    def fn(x):
        """Its docstring."""
        traced.append(x.shape)
        return two(x)

    fn.report(jax.ShapeDtypeStruct(X.shape, X.dtype))
    for x in (X, jnp.asarray(X), X.astype(np.float64), *fn.place(X), X[0], X):
        assert_same(fn(x), two(jnp.asarray(x)))
    assert traced == [(3, 4), (4,)]
    assert (fn.__name__, fn.__doc__) == ("fn", "Its docstring.")


@pytest.mark.parametrize(
    "y", [2, 2.5, True, 1j, np.float16(2), np.int64(3), np.arange(4)], ids=repr
)
def test_types_are_promoted_as_jax_does(y):
    check(two, X.astype(jnp.bfloat16), y)
    check(two, y, y)


def test_64_bits():
    placed, x = pl.jit(two, GROUPS), np.full(2, 1 + 1e-12)
    assert placed(x).dtype == np.float32
    with jax.enable_x64(True):
        assert_same(placed(x), jax.jit(two)(x), 1e-15)
        check(two, X, 2.5)
        check(two, 2, 2**40)
        check(lambda x: two(jax.random.normal(jax.random.key(0), (4,), jnp.float32) + x), X)
        check(group("a")(lambda x: (x, jnp.argmax(x))), x)
    assert placed(x).dtype == np.float32


def test_jaxs_settings_are_part_of_the_signature():
    placed = pl.jit(two, GROUPS)
    placed(X, X[0])
    with jax.numpy_rank_promotion("raise"), pytest.raises(ValueError, match="rank_promotion"):
        placed(X, X[0])


def test_keywords_and_static_arguments():
    def fn(x, times, *, how="add", y=1.0):
        return functools.reduce(getattr(jnp, how), [two(x, y)] * times)

    static = {"static_argnums": 1, "static_argnames": "how"}
    placed, plain = pl.jit(fn, GROUPS, **static), jax.jit(fn, static_argnames=["times", "how"])
    for args, kwargs in [
        ((X, 2), {}),
        ((X, 3), {"how": "multiply", "y": X}),
        ((), {"times": 2, "x": X}),
    ]:
        assert_same(placed(*args, **kwargs), plain(*args, **kwargs))
    assert placed.place(X, 2)[1] == 2


def test_static_arguments_counted_from_the_end():
    placed = pl.jit(lambda *args: two(args[0], len(args[-1])), GROUPS, static_argnums=-1)
    assert_same(placed(X, X, "abc"), two(jnp.asarray(X), 3))


def test_a_method():
    class Scale:
        def __init__(self, factor):
            self.factor = factor

        @pl.jit(group2ctx=GROUPS, static_argnums=0)
        def apply(self, x):
            return two(x, self.factor)

    for factor in (2, 3):
        assert_same(Scale(factor).apply(X), two(jnp.asarray(X), factor))
    assert Scale(2).apply.report(X).to_dict()["totals"]["bytes"] == X.nbytes
    assert homes(Scale(2).apply.place(X)) == (pl.cpu(1),)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x,
        lambda x: (x, x, two(x), 1, 2.5, np.arange(3), jnp.zeros(2)),
        lambda x: [two(x)] * 2,
        lambda x: None,
        lambda x: {"none": None, "empty": (), "y": two(x[:0])},
        functools.partial(two, y=3),
        jnp.sin,
    ],
)
def test_unusual_results(fn):
    check(fn, X)


def test_unusual_arguments():
    check(lambda: two(jnp.ones(3)))
    check(lambda empty, unused, x: two(x), {"a": None, "b": []}, X, np.zeros((0, 3), np.float32))
    check(jax.grad(lambda x: two(x).sum()), np.zeros((2, 0), np.float32))


def test_the_gradient_of_an_integer():
    grads = pl.jit(jax.grad(lambda p: two(*p).sum(), allow_int=True), GROUPS)((X, np.arange(4)))
    assert grads[1].dtype == jax.dtypes.float0


def test_a_numpy_argument_may_be_changed_after_the_call():
    x = np.ones(4096, np.float32)
    result = pl.jit(lambda x: x)(x)
    x[:] = 0
    assert result.min() == 1


def test_a_sharded_argument_is_gathered():
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "i")
    x = jax.device_put(X, jax.NamedSharding(mesh, jax.P(None, "i")))
    with pytest.warns(pl.PlacementWarning, match="'x' is sharded over 2 devices.* gathered"):
        assert_same(pl.jit(two, GROUPS)(x), two(jnp.asarray(X)))


def test_donation():
    step = pl.jit(lambda w, x: (w - two(w * x).sum(), x), GROUPS, donate_argnames="w")
    w, x = step.place(X, X)
    new, _ = step(w, x)
    assert homes(new) == homes(w)
    assert w.is_deleted()
    assert not x.is_deleted()
    with pytest.raises(pl.PlacementError, match="'w' was donated"):
        step(w, x)


def test_an_array_that_is_donated_and_also_read_is_refused_and_kept():
    def fn(w, old):
        with group("a"):
            w = w * 2
        return two(two(w)) + group("a")(jnp.sin)(old), w

    step = pl.jit(fn, GROUPS, donate_argnums=0)
    w, _ = step.place(X, X)
    with pytest.raises(pl.PlacementError, match=r"'w'.*'old'"):
        step(w, w)
    np.testing.assert_array_equal(w, X)


def test_an_array_that_is_closed_over_and_donated():
    closed = jax.device_put(X, jax.devices()[1])
    step = pl.jit(group("a")(lambda w: w + closed), GROUPS, donate_argnums=0)
    reader = pl.jit(group("a")(lambda: closed + 1), GROUPS)
    reader()
    np.testing.assert_array_equal(step(step(closed)), X + X + X)
    with pytest.raises(pl.PlacementError, match="closes over was donated"):
        reader()


@pytest.mark.parametrize("dtype", [jnp.int4, jnp.uint2, jnp.float4_e2m1fn])
def test_elements_of_under_a_byte_change_device(dtype):
    def fn(given, x):
        with group("a"):
            made = x.astype(dtype)
        with group("b"):
            return given.astype(np.float32) + made.astype(np.float32), made

    x = np.arange(15, dtype=np.float32).reshape(3, 5) % 4
    placed = pl.jit(fn, GROUPS)
    for given in (x.astype(dtype), jax.device_put(x.astype(dtype), jax.devices()[3])):
        total, made = placed(given, x)
        np.testing.assert_array_equal(total, 2 * x)
        np.testing.assert_array_equal(np.asarray(made).astype(np.float32), x)


def test_a_masked_array_is_refused_even_after_a_plain_one():
    placed = pl.jit(two, GROUPS)
    placed(X)
    with pytest.raises(pl.PlacementError, match="'x' is a masked array"):
        placed(np.ma.masked_less(X, 0))


def test_donating_one_of_two_equal_results_leaves_the_other():
    step = pl.jit(group("a")(lambda x: [x + 1] * 2), GROUPS)
    first, second = step(X)
    pl.jit(group("a")(lambda x: x * 2), GROUPS, donate_argnums=0)(first)
    np.testing.assert_array_equal(second, X + 1)


def test_threads_share_one_plan():
    traced = []
    placed = pl.jit(lambda x: (traced.append(1), two(x))[1], GROUPS)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda i: placed(X + i), range(16)))
    assert_same(results, [two(jnp.asarray(X + i)) for i in range(16)])
    assert traced == [1]


@pytest.mark.parametrize(
    "transform",
    [
        jax.jit,
        jax.vmap,
        jax.checkpoint,
        lambda fn: jax.grad(lambda x: fn(x).sum()),
        lambda fn: lambda x: jax.lax.map(fn, x),
        lambda fn: jax.jit(lambda x: pl.jit(lambda y: two(x, y), GROUPS)(1.0)),
    ],
)
def test_under_a_jax_transformation_it_says_what_to_write(transform):
    with pytest.raises(pl.PlacementError, match=r"pl\.jit\(jax\.grad"):
        transform(pl.jit(two, GROUPS))(X)


def test_under_jax_jit_with_known_arguments_it_just_runs():
    assert_same(jax.jit(lambda: pl.jit(two, GROUPS)(X))(), two(jnp.asarray(X)))


def test_a_placed_function_inside_another_brings_its_groups():
    inner = pl.jit(two, GROUPS)
    cached = jax.jit(lambda x: jax.lax.map(inner, x))
    for _ in range(2):
        result = pl.jit(lambda x: cached(x) * 2)(X)
        assert_same(result, two(jnp.asarray(X)) * 2)
        assert homes(result) == pl.cpu(2)
    with pytest.raises(pl.PlacementError, match=r"disagree: 'a' is cpu\(3\)"):
        pl.jit(inner, {"a": pl.cpu(3)})(X)


def test_the_default_context():
    assert homes(pl.jit(jnp.sin, ctx=pl.cpu(3))(X)) == pl.cpu(3)
    placed = pl.jit(two)
    for context in (pl.cpu(2), pl.cpu(1)):
        with context:
            assert homes(placed(X)) == context


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pl.jit(3), "Expected a function"),
        (lambda: pl.jit(GROUPS), "group2ctx="),
        (lambda: pl.jit(two, static_argnums=2), "'x', 'y'"),
        (lambda: pl.jit(two, static_argnames="z"), "'x', 'y'"),
        (lambda: pl.jit(two, static_argnums=1, donate_argnames="y"), "both static and donated"),
        (lambda: pl.jit(two, static_argnums=1)(X, [1]), "'y' is a list"),
        (lambda: pl.jit(two)({"name": "text"}), "'x/name' has type str.*the arrays of 'x'"),
        (lambda: pl.jit(two)(np.array(["text"])), "'x' has type array of <U4"),
        (lambda: pl.jit(lambda x: {"name": "text"})(X), "'output/name' has type str"),
        (lambda: pl.jit(two)(jax.ShapeDtypeStruct((2,), np.float32)), "its report method"),
        (lambda: pl.jit(two, {"a": pl.cpu(0)})(X), r"test_calls.py:\d+ is in group 'b'"),
        (lambda: pl.jit(two, tags=["x"]), "patterns mapped to groups"),
        (lambda: pl.jit(lambda ref: ref[...])(jax.new_ref(X)), "'ref' is a jax.Ref"),
        (lambda: pl.jit(lambda x: jax.new_ref(x)[...])(X), r"test_calls.py:\d+ uses a jax.Ref"),
        (lambda: pl.jit(pl.jit(two, ctx=pl.cpu(1)), ctx=pl.cpu(2))(X), "default devices disagree"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(pl.PlacementError, match=message):
        call()
