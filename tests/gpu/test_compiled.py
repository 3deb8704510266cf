"""`Report.compiled` for GPUs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import placement as pl
from tests.compiler.sharding.test_meshes import meshes, mlp, mlp_arguments
from tests.util.test_backend import run

MIB = 2**20
MATRIX = jax.ShapeDtypeStruct((1024, 1024), "float32")


def peak(function, *arguments, topology="h100-nvlink"):
    report = pl.jit(function, ctx=pl.gpu(0)).report(*arguments).on(topology).compiled()
    return report.to_dict()["devices"]["gpu(0)"]["peak_bytes"]


@pytest.mark.parametrize("preset", ["t4-pcie", "a100-pcie", "l4-pcie", "b200-nvlink"])
def test_every_generation_has_room_for_the_result_between_two_products(preset):
    assert 12 * MIB <= peak(lambda x: jnp.tanh(x @ x) @ x, MATRIX, topology=preset) <= 64 * MIB


def test_a_pipeline_of_meshes():
    options, group2ctx = pl.Options(microbatches=2), meshes(2, pl.gpu, fsdp=2, model=2)
    placed = pl.value_and_grad(mlp, group2ctx, options=options)
    report = placed.report(*mlp_arguments(2)).on("h100-nvlink").compiled().to_dict()
    assert report["basis"] == "compiled"
    found = {(each["kind"], *each["axes"]) for each in report["collectives"]}
    assert ("all_gather", "fsdp") in found


def test_fused_attention_holds_no_scores():
    def gradient(implementation):
        def attend(x):
            mixed = jax.nn.dot_product_attention(x, x, x, implementation=implementation)
            return mixed.astype("float32").sum()

        return jax.grad(attend)

    heads, scores = jax.ShapeDtypeStruct((1, 2048, 8, 64), "bfloat16"), 8 * 2048 * 2048 * 2
    assert peak(gradient("cudnn"), heads) < scores < peak(gradient("xla"), heads)


def test_callbacks_are_compiled_around():
    def noisy(x):
        jax.debug.print("{}", x.sum())
        return jax.pure_callback(np.sin, MATRIX, x) @ x

    assert peak(noisy, MATRIX) >= 12 * MIB


@pytest.mark.parametrize("first", ["", "jax.devices()"])
def test_jax_is_left_as_it_was(first):
    script = f"""
        import os
        from jax._src import xla_bridge
        net = pl.sym.FullyConnected(pl.sym.Variable("data"), num_hidden=8)
        report = pl.cost_report(net, {{"data": (8, 8)}}, ctx=pl.gpu(0))
        {first}
        def state():
            return xla_bridge.backends_are_initialized(), dict(os.environ), jax.config.jax_platforms
        before = state()
        print(report.compiled().to_dict()["basis"], state() == before, jax.default_backend())
    """
    assert run(script, JAX_PLATFORMS="") == ["compiled True cpu"]


def test_a_tied_weights_gradients_are_added_before_they_are_reduced():
    def loss(table, tokens):
        return jnp.square(jnp.tanh(table[tokens]) @ table.T).mean()

    placed = pl.value_and_grad(loss, ctx=pl.Mesh([pl.gpu(0), pl.gpu(1)], data=2))
    report = placed.report(MATRIX, jax.ShapeDtypeStruct((4096,), "int32")).on("h100-nvlink")
    for each in report, report.compiled():
        assert each.to_dict()["totals"]["collective_bytes"] == pytest.approx(8 * MIB, rel=0.01)
