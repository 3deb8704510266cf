"""Calls that reach JAX's primitives, on a cube whose first axis is the batch.

Every axis is as long as the batch, so that no rule can be right by telling them by their lengths.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name

N = 4
FLOATS, INTEGERS = ("float32", "bfloat16"), ("int32", "uint8")
NUMBERS = (*FLOATS, *INTEGERS)
TYPES = (*NUMBERS, "bool", "complex64")
SINGLE = ("float32",)


def cube(dtype):
    """Seeded numbers: fractions, or whole numbers large enough for a byte's sums to wrap."""
    real, imaginary = np.random.default_rng(0).uniform(0.1, 0.9, (2, N, N, N))
    kinds = {"bool": real > 0.4, "complex64": real + 1j * imaginary}
    return np.asarray(kinds.get(dtype, real * (200 if dtype in INTEGERS else 1)), jnp.dtype(dtype))


def of_lax(names, arity, types):
    """Those of these functions that this JAX has, given the cube and its transposes."""

    def call(function, x):
        return function(*[x, x.mT, x[:, ::-1]][:arity])

    found = [getattr(lax, name) for name in names.split() if hasattr(lax, name)]
    return [(types, functools.partial(call, function)) for function in found]


def ids(x):
    return (x.real * 7).astype("int32") % N


def weights(x, *shape):
    return jnp.asarray(np.arange(np.prod(shape)).reshape(shape) % 3, x.dtype)


def keys(x):
    return jax.random.wrap_key_data(jax.random.key_data(jax.vmap(jax.random.key)(ids(x)[:, 0, 0])))


def gradient(function):
    return jax.grad(lambda x: jnp.sin(function(x)).sum())


def definite(x):
    return x @ x.mT + jnp.eye(N)


def window(axis):
    return tuple(2 if each == axis else 1 for each in range(3))


def pool(x, axis, start=-np.inf, function=lax.max):
    return lax.reduce_window(x, start, function, window(axis), (1, 1, 1), "SAME")


def convolve(x, kernel, **keywords):
    return lax.conv_general_dilated(x, kernel, (1,), "SAME", **keywords)


def under_vmap(collective, x, axis):
    return jax.vmap(lambda row: collective(row, "i"), axis, None, axis_name="i")(x)


# Each element of these comes from the same place of each operand.
ELEMENTWISE = [
    *of_lax(
        "acos acospi asin asinh asinpi atan atanh atanpi bessel_i0e bessel_i1e cbrt ceil cos cosh "
        "cospi digamma erf erf_inv erfc exp2 exp2m1 expm1 floor is_finite lgamma log1p log2 log2p1 "
        "one_minus_square round sin sinh sinpi tan tanpi",
        1,
        SINGLE,
    ),
    *of_lax("exp log logistic rsqrt sqrt stop_gradient tanh", 1, FLOATS),
    *of_lax("abs neg sign square", 1, (*FLOATS, "int32")),
    *of_lax("bitwise_not clz population_count", 1, INTEGERS),
    *of_lax("conj imag real", 1, ("complex64",)),
    *of_lax("atan2 atan2pi complex igamma igamma_grad_a igammac nextafter pow", 2, SINGLE),
    *of_lax("add div eq ge gt le lt max min mul ne rem sub", 2, NUMBERS),
    *of_lax("bitwise_and bitwise_or bitwise_xor", 2, (*INTEGERS, "bool")),
    *of_lax("mulhi shift_left shift_right_arithmetic shift_right_logical", 2, INTEGERS),
    *of_lax("betainc clamp fma fmuladd", 3, SINGLE),
    (SINGLE, lambda x: (lax.acosh(x + 1), lax.zeta(x + 1, x), lax.polygamma(1.0, x), x**3)),
    (SINGLE, lambda x: (lax.reduce_precision(x, 5, 2), checkpoint_name(x * 2, "kept").copy())),
    (SINGLE, lambda x: jnp.polyval(np.float32([1, 2, 3]), x)),
    (TYPES, lambda x: jnp.where(ids(x) > 1, x, x.mT)),
]

# These work along an axis, so along the first they mix rows.
ALONG = [
    *((TYPES, f) for f in (jnp.sum, jnp.any, jnp.all, jnp.flip)),
    *((NUMBERS, f) for f in (jnp.max, jnp.min, jnp.mean, jnp.argmax, jnp.sort)),
    *((SINGLE, f) for f in (jnp.prod, jnp.var, jnp.argmin, jnp.argsort, jnp.median, jnp.diff)),
    *((SINGLE, f) for f in (lax.cumsum, lax.cumprod, lax.cummax, lax.cummin, lax.cumlogsumexp)),
    *((SINGLE, f) for f in (jax.nn.softmax, jax.nn.logsumexp, jnp.fft.fft, jnp.fft.rfft)),
    (INTEGERS, lambda x, axis: x.sum(axis, x.dtype).astype("float32")),
    (INTEGERS, lambda x, axis: lax.reduce_xor(x, [axis])),
    (TYPES, lambda x, axis: jnp.tensordot(x, weights(x, N, N), (axis, 0)).astype("complex64")),
    (SINGLE, lambda x, axis: lax.reduce(x, 0.0, lambda a, b: a + b + a * b, [axis])),
    (SINGLE, lambda x, axis: [under_vmap(f, x, axis) for f in (lax.psum, lax.pmax, lax.pmin)]),
    (SINGLE, lambda x, axis: jnp.roll(x, 1, axis)),
    (SINGLE, lambda x, axis: jnp.repeat(x, 2, axis)),
    (SINGLE, lambda x, axis: jnp.tile(x, window(axis))),
    (SINGLE, lambda x, axis: jnp.concatenate([x, -x], axis)),
    (SINGLE, lambda x, axis: jnp.stack(jnp.unstack(x, axis=axis)[::-1], axis)),
    (SINGLE, lambda x, axis: jnp.split(x, [1], axis)),
    (SINGLE, lambda x, axis: lax.slice_in_dim(x, 0, N, 2, axis)),
    (SINGLE, lambda x, axis: jnp.pad(x, [(size - 1, 0) for size in window(axis)], "edge")),
    (SINGLE, lambda x, axis: lax.pad(x, 1.0, [(0, 0, size - 1) for size in window(axis)])),
    (SINGLE, lambda x, axis: lax.dynamic_slice_in_dim(x, jnp.int32(1), 2, axis)),
    (
        SINGLE,
        lambda x, axis: lax.dynamic_update_slice_in_dim(x, x.sum(axis, keepdims=True), 1, axis),
    ),
    (TYPES, lambda x, axis: jnp.take_along_axis(x, ids(x), axis)),
    (SINGLE, lambda x, axis: jnp.take(x, np.array([3, 0, 0, 1]), axis)),
    (SINGLE, lambda x, axis: gradient(lambda x: jnp.take_along_axis(x, ids(x), axis))(x)),
    (SINGLE, lambda x, axis: lax.top_k(jnp.moveaxis(x, axis, -1), 2)),
    (SINGLE, lambda x, axis: lax.approx_max_k(x, 2, axis)),
    (SINGLE, lambda x, axis: [pool(x, axis, 0.0, lax.add), pool(x, axis, np.inf, lax.min)]),
    (SINGLE, lambda x, axis: pool(x, axis, 1.0, lax.mul)),
    (SINGLE, lambda x, axis: gradient(lambda x: pool(x, axis))(x)),
    (SINGLE, lambda x, axis: jax.jvp(lambda x: pool(x, axis), (x,), (x * 2,))),
    (SINGLE, lambda x, axis: x * lax.broadcasted_iota(x.dtype, x.shape, axis)),
]

# These treat each row alone.
ROWWISE = [
    (TYPES, lambda x: (x @ x, x.reshape(N * N, N), x.reshape(N, 2, -1), x[:, None, 1])),
    (TYPES, lambda x: (jnp.moveaxis(x, 0, 2), jnp.broadcast_to(x, (N, *x.shape)))),
    (TYPES, lambda x: weights(x, N, N)[ids(x)]),
    (TYPES, lambda x: x[jnp.arange(N), ids(x)[:, 0, 0]]),
    (NUMBERS, lambda x: lax.bitcast_convert_type(x, "uint8")),
    (SINGLE, lambda x: (jnp.einsum("bij,bkj,kl->bil", x, x, weights(x, N, N)), jnp.tril(x))),
    (SINGLE, lambda x: (jax.nn.one_hot(ids(x), N), jnp.trace(x, axis1=1, axis2=2))),
    (SINGLE, lambda x: (lax.optimization_barrier(x), jax.device_put(x * 2))),
    (SINGLE, lambda x: lax.select(x > 0, x, lax.empty(x.shape, x.dtype))),
    (SINGLE, lambda x: gradient(lambda x: convolve(x, weights(x, N, N, 3)))(x)),
    (SINGLE, lambda x: convolve(x, weights(x, N, N, 1))),
    (SINGLE, lambda x: convolve(x, weights(x, N, 1, 3), feature_group_count=N)),
    (SINGLE, lambda x: convolve(weights(x, N, N, N), x)),
    (SINGLE, lambda x: convolve(x, weights(x, N, N, 3), batch_group_count=N)),
    *(
        (SINGLE, lambda x, how=how: getattr(x.at[:, np.array([2, 0])], how)(x[:, 1:3]))
        for how in ("set", "add", "subtract", "multiply", "min", "max")
    ),
    (SINGLE, lambda x: x * jax.random.uniform(jax.random.key(1), x.shape)),
    (SINGLE, lambda x: jax.vmap(lambda k: jax.random.bits(jax.random.split(k)[1], (N,)))(keys(x))),
    (SINGLE, lambda x: jax.random.key_data(jax.vmap(jax.random.fold_in)(keys(x), ids(x)[:, 1, 1]))),
    (SINGLE, lambda x: jax.vmap(jax.random.gamma)(jax.random.clone(keys(x)), x[:, 0, 0])),
    (SINGLE, lambda x: (jnp.linalg.cholesky(definite(x)), jnp.linalg.eigvalsh(definite(x)))),
    (SINGLE, lambda x: (jnp.linalg.solve(definite(x), x), jnp.linalg.det(x), jnp.linalg.qr(x))),
    (SINGLE, lambda x: (jnp.linalg.svdvals(x), jnp.linalg.eigvals(x), lax.linalg.schur(x))),
    (SINGLE, lambda x: (lax.linalg.hessenberg(x), lax.linalg.tridiagonal(definite(x)))),
    (SINGLE, lambda x: lax.linalg.householder_product(x, x[:, 0])),
    (SINGLE, lambda x: lax.linalg.ormqr(x, x[:, 0], x.mT)),
    (SINGLE, lambda x: lax.linalg.lu_pivots_to_permutation(ids(x), N)),
    (SINGLE, lambda x: lax.linalg.tridiagonal_solve(x[:, 0], x[:, 1] + 3, x[:, 2], x)),
    (SINGLE, lambda x: lax.scan(lambda c, row: (c * row, c), x[:, 0], x.swapaxes(0, 1))),
    (SINGLE, lambda x: lax.cond(jnp.int32(1) > 0, jnp.sin, jnp.cos, x)),
    # An empty slice of the batch holds none of its rows, wherever it is taken.
    (SINGLE, lambda x: lax.concatenate([lax.slice_in_dim(x, 1, 1), x, x[N:]], 0)),
    (SINGLE, lambda x: (x + x[2:2].sum(0), lax.split(x, [0, N, 0])[1] * 2)),
    (SINGLE, lambda x: gradient(lambda x: lax.concatenate([x[3:3], x], 0))(x)),
    (SINGLE, lambda x: x + jax.random.key_data(keys(x)[1:1]).sum()),
    (SINGLE, lambda x: jnp.pad(x, ((0, 0), (1, 1), (0, 2)), "wrap")),
]

# These mix rows, or could be taken to.
MIXING = [
    (TYPES, lambda x: (x[:, 0].T @ x[:, 0]).astype("complex64")),
    (TYPES, lambda x: x + x.swapaxes(0, 1)),
    (FLOATS, lambda x: (x * np.float32([2e5, 2e5, -2e5, -2e5])[:, None, None]).sum(0).astype("f2")),
    (SINGLE, lambda x: x[:, 0] @ x[:, 0].T),
    (SINGLE, lambda x: x.reshape(2, -1)),
    (SINGLE, lambda x: lax.reshape(x, (N, N * N), (1, 0, 2))),
    (SINGLE, lambda x: jnp.diagonal(x)),
    (SINGLE, lambda x: x[0] * x),
    (SINGLE, lambda x: x[jnp.arange(N)[::-1], ids(x)[:, 0, 0]]),
    (SINGLE, lambda x: x[jnp.arange(N).astype(bool).astype(int), ids(x)[:, 0, 0]]),
    (SINGLE, lambda x: x[jnp.arange(N).astype("int2").astype(int), ids(x)[:, 0, 0]]),
    (SINGLE, lambda x: jnp.bincount(ids(x).ravel(), length=N)),
    (SINGLE, lambda x: jnp.ones(N).at[ids(x)].add(x)),
    (SINGLE, lambda x: jnp.zeros(N).at[ids(x)].max(x)),
    (SINGLE, lambda x: jnp.linalg.inv(definite(x[:, 0]))),
    (SINGLE, lambda x: convolve(x.swapaxes(0, 2), weights(x, N, N, 3))),
    (SINGLE, lambda x: convolve(x.swapaxes(0, 1), weights(x, N, 1, 3), feature_group_count=N)),
    (SINGLE, lambda x: lax.scan(lambda c, row: (c + row,) * 2, x[0] * 0, x)),
    (SINGLE, lambda x: jax.random.poisson(jax.random.key(0), x * 9)),
    (SINGLE, lambda x: jax.random.permutation(jax.random.key(0), x)),
]


# What follows a function's last gradient is its update, which is not split. So a gradient is last.
_LAST = SINGLE, gradient(jnp.cos)


def _along(axis):
    return [(types, functools.partial(call, axis=axis)) for types, call in ALONG]


def rowwise(dtype):
    return [call for types, call in (*ELEMENTWISE, *ROWWISE, *_along(1), _LAST) if dtype in types]


def structural():
    """The calls whose rules are not those of arithmetic, in float32."""
    return [call for types, call in (*ROWWISE, *_along(1)) if "float32" in types]


def mixing(dtype):
    return [call for types, call in (*MIXING, *_along(0), _LAST) if dtype in types]
