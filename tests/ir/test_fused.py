"""Fused and opaque kernels: they trace and run, are cut where that is sound, and are costed."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.pallas import mosaic_gpu, tpu

import placement as pl
from placement.ir import primitives
from tests.graphs import traced
from tests.ir.test_axes import assert_cuts_are_sound, letters

X, W = np.random.default_rng(0).normal(size=(2, 4, 4)).astype("float32")
HALVES = pl.Options(microbatches=2)


def shaped(*shape, dtype="bfloat16"):
    return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))


def report(function, *arguments, ctx=None):
    return pl.jit(function, ctx=ctx or pl.gpu(0)).report(*arguments).on("h100-nvlink").to_dict()


def flops(function, *arguments):
    return sum(map(primitives.flops, traced(function, *arguments).nodes))


def unknown(summary):
    return [each["message"] for each in summary["findings"] if each["kind"] == "unknown_cost"]


def assert_stays_split(function, x):
    placed = pl.jit(function, options=HALVES, batch_axes={"x": 0})
    np.testing.assert_allclose(placed(x), jax.jit(function)(x), atol=1e-5)
    assert "joined_batch" not in [each["kind"] for each in placed.report(x).to_dict()["findings"]]


def wrapped_products():
    def product(x, w):
        return x @ w * W[0]

    batched = jax.custom_batching.custom_vmap(product)
    batched.def_vmap(lambda size, is_batched, x, w: (product(x, w), True))
    partitioned = custom_partitioning(lambda x, w: x @ w)
    partitioned.def_partition(partition=print, sharding_rule="i k, k j -> i j")
    repeated = jax.custom_vjp(product)
    repeated.defvjp(
        lambda x, w: (product(x, w), w * 2), lambda w, g: (g @ w.T, None), optimize_remat=True
    )
    gradient = jax.grad(lambda x, w: jnp.sin(repeated(x, w)).sum())
    return [batched, partitioned, lax.composite(product, "our.product"), gradient]


@pytest.mark.parametrize("product", wrapped_products())
def test_a_wrapped_product_is_a_product(product):
    def function(x):
        return product(x, W)[:, :2]

    assert_stays_split(function, X)
    assert flops(function, X) >= 2 * 4**3


def attend(q, k, implementation="cudnn", **keywords):
    return jax.nn.dot_product_attention(q, k, k, implementation=implementation, **keywords)


def product_flops(function, *arguments):
    nodes = traced(function, *arguments).nodes
    return sum(primitives.flops(node) for node in nodes if node.op.name in primitives.PRODUCTS)


def test_cudnn_attention_costs_what_plain_attention_does_but_for_what_it_skips_and_repeats():
    q, k = shaped(2, 256, 8, 256), shaped(2, 512, 2, 256)
    plain = product_flops(functools.partial(attend, implementation="xla"), q, k)
    assert product_flops(attend, q, k) == plain
    assert product_flops(jax.grad(lambda q, k: attend(q, k).sum(), (0, 1)), q, k) == 3.5 * plain
    seen = np.tril(np.ones((256, 512)))
    assert product_flops(functools.partial(attend, is_causal=True), q, k) == plain * seen.mean()
    local = functools.partial(attend, is_causal=True, local_window_size=(31, 0))
    assert product_flops(local, q, k) == plain * np.triu(seen, -31).mean()


def test_cudnn_attention_is_reported_on_replicas_with_no_gpu_and_no_matrix_of_scores():
    def loss(bias, q):
        return attend(q, q, bias=bias[:, :, :1].repeat(1024, 2)).astype("float32").sum()

    arguments = shaped(1, 1, 1024, 1024), shaped(8, 1024, 16, 64)
    summary = pl.value_and_grad(loss, ctx=[pl.gpu(0), pl.gpu(1)]).report(*arguments).to_dict()
    for device in summary["devices"].values():
        assert device["flops"] == pytest.approx(14 * 4 * 16 * 1024**2 * 64, rel=0.01)
        assert device["peak_bytes"] < 4 * 16 * 1024**2 * 2
    assert not unknown(summary)
    # Outside a placed function, JAX has its own checks back.
    if jax.default_backend() == "cpu":
        with pytest.raises(RuntimeError, match="cuDNN is not detected"):
            jax.eval_shape(attend, *[shaped(1, 64, 1, 64)] * 2)


@pytest.mark.parametrize(("key_heads", "grouped"), [(4, []), (2, ["head"])])
def test_attention_heads_can_be_cut_in_the_groups_that_share_keys(key_heads, grouped):
    graph = traced(attend, shaped(4, 4, 4, 64), shaped(4, 4, key_heads, 64))
    (node,) = (each for each in graph.nodes if each.op.name in primitives.PRODUCTS)
    axes = primitives.axes_of(node)
    assert [*axes.inputs[:3], *axes.outputs] == [["batch", None, "head", None]] * 4
    assert list(axes.grouped) == grouped


def test_ragged_and_scaled_products_can_be_cut_and_cost_as_plain_ones():
    sizes, experts = np.int32([1, 0, 2, 1]), np.stack([W, -W, W.T, W * 2])

    def ragged(x, experts):
        return jnp.sin(lax.ragged_dot(x, experts, sizes)).sum()

    def scaled(x, w):
        scales = {"lhs_scale": x[:, :2], "rhs_scale": w[:2]}
        return lax.scaled_dot(x, w, **scales, preferred_element_type=jnp.float32)

    others = primitives.TABLE.keys() - primitives.PRODUCTS
    assert assert_cuts_are_sound(jax.grad(ragged, (0, 1)), X, experts, skipped=others) == 6
    assert assert_cuts_are_sound(scaled, X, W, skipped=others) == 2
    assert product_flops(jax.grad(ragged, (0, 1)), X, experts) == 3 * flops(jnp.dot, X, W)
    assert product_flops(scaled, X, W) == flops(jnp.dot, X, W)


def test_a_scaled_matmul_has_the_axes_and_cost_of_a_product():
    shapes = (2, 128, 64), (2, 256, 64), (2, 128, 2), (2, 256, 2)
    axes = letters(jax.nn.scaled_matmul, *shapes)
    (batch, rows, columns) = axes.outputs[0]
    assert axes.inputs == [[batch, rows, None], [batch, columns, None]] * 2
    assert (
        flops(jax.nn.scaled_matmul, *(shaped(*each) for each in shapes)) == 2 * 2 * 128 * 256 * 64
    )


def by_rows(kernel, x, index=lambda i: (i, 0), **keywords):
    """A Pallas call with a program for each row."""
    return pallas.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct(x.shape, x.dtype),
        grid=x.shape[:1],
        in_specs=[pallas.BlockSpec((1, x.shape[1]), index)],
        out_specs=pallas.BlockSpec((1, x.shape[1]), lambda i: (i, 0)),
        interpret=True,
        **keywords,
    )(x)


def doubling(source, result):
    result[...] = source[...] * 2


def numbering(source, result):
    result[...] = source[...] + pallas.program_id(0)


@pytest.mark.parametrize(
    ("function", "can_be_cut"),
    [
        (functools.partial(by_rows, doubling), True),
        (functools.partial(by_rows, numbering), False),
        (functools.partial(by_rows, doubling, index=lambda i: (3 - i, 0)), False),
        (lambda x: jax.vmap(functools.partial(by_rows, numbering))(x.reshape(4, 2, 2)), True),
    ],
)
def test_a_pallas_grid_is_cut_only_where_its_programs_are_apart(function, can_be_cut):
    others = primitives.TABLE.keys() - {"pallas_call"}
    assert assert_cuts_are_sound(function, X, skipped=others) == can_be_cut


def test_a_kernel_on_a_grid_of_examples_and_blocks_runs_in_micro_batches():
    def kernel(source, weight, result):
        result[...] = source[...] @ weight[...] + pallas.program_id(0)

    def function(x):
        block = pallas.BlockSpec((None, 2, 4), lambda step, example: (example, step, 0))
        specs = {"in_specs": [block, pallas.BlockSpec()], "out_specs": block}
        call = pallas.pallas_call(kernel, x, grid=(2, 4), interpret=True, **specs)
        return call(x, jnp.asarray(W))[..., 0]

    assert_stays_split(function, np.stack([X, W, -X, -W]))


def test_two_kernels_of_one_shape_do_not_share_an_executable():
    placed = [pl.jit(functools.partial(by_rows, kernel)) for kernel in (doubling, numbering)]
    np.testing.assert_allclose([each(X) for each in placed], [X * 2, X + np.c_[:4]], atol=1e-6)


def test_a_kernels_own_estimate_is_its_cost_and_is_shared_between_replicas():
    estimate = pallas.CostEstimate(flops=10**12, transcendentals=0, bytes_accessed=10**6)

    def function(x):
        return by_rows(doubling, x, cost_estimate=estimate)[:, 0]

    summary = report(function, shaped(8, 128), ctx=[pl.gpu(0), pl.gpu(1)])
    assert [device["flops"] for device in summary["devices"].values()] == [5e11, 5e11]
    assert not unknown(summary)
    alone = report(function, shaped(8, 128))
    product = report(jnp.matmul, shaped(10000, 5000), shaped(5000, 10000))
    assert alone["step_seconds"] == pytest.approx(product["step_seconds"], rel=0.15)


def with_scratch(x):
    def kernel(source, result, semaphore):
        def copy(buffer):
            tpu.async_copy(source, buffer, semaphore).wait()
            result[...] = buffer[...] + 1

        pallas.run_scoped(copy, tpu.VMEM(x.shape, x.dtype))

    return pallas.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct(x.shape, x.dtype),
        in_specs=[pallas.BlockSpec(memory_space=pallas.ANY)],
        scratch_shapes=[tpu.SemaphoreType.DMA],
        interpret=True,
    )(x)


def test_a_kernel_with_scratch_memory_and_a_semaphore_runs():
    np.testing.assert_array_equal(pl.jit(with_scratch)(X), X + 1)


LIKE_X = shaped(4, 4, dtype="float32")


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("pallas_call", with_scratch),
        ("doubling", mosaic_gpu.kernel(doubling, out_type=LIKE_X)),
        ("our_kernel", jax.ffi.ffi_call("our_kernel", LIKE_X)),
        ("pure_callback", lambda x: jax.pure_callback(np.sin, LIKE_X, x)),
    ],
)
def test_a_kernel_with_no_estimate_is_named_in_a_finding_even_inside_a_loop(name, function):
    (message,) = unknown(report(lambda x: lax.fori_loop(0, 2, lambda _, x: function(x), x), X))
    assert name in message
    assert "test_fused.py" in message


@pytest.mark.skipif(not hasattr(jax.lax, "dot_general_ext"), reason="This JAX does not have it")
def test_a_block_scaled_product_costs_its_flops():
    def product(x, w, scale):
        scaling = jax.lax.BlockScaling(scale)
        numbers = ((1,), (0,)), ((), ())
        return jax.lax.dot_general_ext(x, w, numbers, None, "float32", rhs_block_scaling=scaling)

    types = {(128, 64): "float8_e4m3fn", (64, 256): "float8_e4m3fn", (2, 256): "float8_e8m0fnu"}
    report = pl.jit(product, ctx=pl.gpu(0)).report(
        *map(jax.ShapeDtypeStruct, types, types.values())
    )
    assert report.to_dict()["devices"]["gpu(0)"]["flops"] == 2 * 128 * 64 * 256
