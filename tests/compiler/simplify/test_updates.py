"""An update that spans places keeps no wide copy of the gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import placement as pl


def loss(params, x):
    for w in params:
        x = jnp.tanh(x @ w)
    return x.astype("float32").sum()


def step(params, x):
    wide = [each.astype("float32") for each in jax.grad(loss)(params, x)]
    scale = 1 / optax.tree.norm(wide)
    return [(w - scale * g).astype(w.dtype) for w, g in zip(params, wide, strict=True)]


def placed(device, **settings):
    tags = {f"params/{n}": "ab"[n // 4] for n in range(8)}
    return pl.jit(step, {"a": device(0), "b": device(1)}, tags=tags, **settings)


def test_a_global_norm_holds_little_more_than_the_gradients():
    weight = jax.ShapeDtypeStruct((4096, 4096), "bfloat16")
    report = placed(pl.gpu, donate_argnums=0).report([weight] * 8, weight.update(shape=(8, 4096)))
    peak = max(device["peak_bytes"] for device in report.to_dict()["devices"].values())
    weights = 4 * 2 * weight.size
    assert peak < 2.6 * weights


def test_the_update_is_the_same():
    draw = np.random.default_rng(0)
    params, x = list(draw.normal(0, 0.3, (8, 16, 16)).astype("f")), np.ones((4, 16), "f")
    np.testing.assert_allclose(placed(pl.cpu)(params, x), jax.jit(step)(params, x), atol=1e-6)
