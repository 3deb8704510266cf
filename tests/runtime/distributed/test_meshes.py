"""Meshes in and across processes. Run as a script, this is one process of the job."""

import pickle
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import placement as pl
from placement.mxnet.formats import states
from tests.runtime.distributed.launching import launched

OPTIMIZER = optax.sgd(0.1, momentum=0.9)


def start():
    keys = jax.random.split(jax.random.key(0), 3)
    shapes = {"up": (4, 8), "down": (8, 4), "head": (4, 8)}
    params = {
        name: jax.random.normal(key, shapes[name]) for name, key in zip(shapes, keys, strict=True)
    }
    return params, OPTIMIZER.init(params)


def loss(params, frozen, x):
    with pl.AttrScope(ctx_group="front"):
        hidden = jnp.tanh(x @ params["up"]) @ params["down"] * frozen["scale"]
    with pl.AttrScope(ctx_group="back"):
        return jnp.sin((hidden * frozen["scale"]) @ params["head"]).mean()


def step(params, state, frozen, x):
    value, gradients = jax.value_and_grad(loss)(params, frozen, x)
    updates, state = OPTIMIZER.update(gradients, state)
    return optax.apply_updates(params, updates), state, value


BATCHES = np.random.default_rng(0).normal(size=(3, 8, 4)).astype("f")
FROZEN = {"scale": np.linspace(0.5, 1, 4, dtype="f")}


def trained(step, params, state, frozen):
    losses = []
    for x in BATCHES:
        params, state, value = step(params, state, frozen, x)
        losses.append(float(value))
    return pl.fetch(params), losses


def fitted(prefix, meshes=None):
    """A module's predictions, its optimiser's file, and the parameters that it loads again."""
    with pl.AttrScope(ctx_group="front"):
        net = pl.sym.FullyConnected(pl.sym.Variable("data"), num_hidden=8, name="up")
    with pl.AttrScope(ctx_group="back"):
        net = pl.sym.FullyConnected(pl.sym.Dropout(net, p=0.25), num_hidden=4, name="down")
        net = pl.sym.SoftmaxOutput(net, name="softmax")
    pl.random.seed(0)
    batches = pl.io.NDArrayIter(BATCHES.reshape(24, 4), np.arange(24) % 4, 8)
    module = pl.mod.Module(net, group2ctxs=meshes)
    module.fit(batches, num_epoch=1, optimizer_params={"momentum": 0.9})
    module.save_checkpoint(prefix, 1, save_optimizer_states=True)
    loaded = pl.mod.Module.load(prefix, 1, group2ctxs=meshes)
    loaded.bind(batches.provide_data, batches.provide_label)
    saved = {name: a.asnumpy() for name, a in states.load(f"{prefix}-0001.states").arrays.items()}
    return pl.fetch((module.get_outputs(), loaded.get_params())), saved


def main(folder):
    jax.distributed.initialize()
    devices = [pl.cpu(0, process=process) for process in range(4)]
    meshes = {"front": pl.Mesh(devices[:2], model=2), "back": pl.Mesh(devices[2:], fsdp=2)}
    options, roles = pl.Options(microbatches=2), {"frozen": "frozen"}
    placed = pl.jit(step, meshes, options=options, roles=roles, donate_argnums=(0, 1))
    params, state = placed.initialize(start, FROZEN, BATCHES[0])
    held = sum(shard.data.size for leaf in params.values() for shard in leaf.addressable_shards)
    result = trained(placed, *placed.place(params, state, FROZEN, BATCHES[0])[:3])
    options = pl.Options(microbatches=2, offload=("optimizer", "parameters"))
    placed = pl.jit(step, meshes, options=options, roles=roles, donate_argnums=(0, 1))
    offloaded = trained(placed, *placed.place(*start(), FROZEN, BATCHES[0])[:3])
    result = [result, offloaded], fitted(Path(folder, "placed"), meshes)
    Path(folder, str(jax.process_index())).write_bytes(pickle.dumps((result, held)))


def test_four_processes_run_two_stages_of_two(tmp_path):
    ended = launched(4, __file__, tmp_path)
    assert ended.returncode == 0, ended.stderr
    expected = [trained(jax.jit(step), *start(), FROZEN)] * 2, fitted(tmp_path / "whole")
    for process, share in enumerate((32, 32, 16, 16)):
        found, held = pickle.loads((tmp_path / str(process)).read_bytes())
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-5, 1e-6), found, expected)
        assert held == share


if __name__ == "__main__":
    main(sys.argv[1])
