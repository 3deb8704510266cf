"""Advice is given only where it can be followed, and following it does what it says."""

import ast
import re

import jax
import jax.numpy as jnp
import optax
import pytest

import placement as pl
from tests.cost.machines import BATCH, WIDTH, chain, dense, findings, machine, report

GPUS = [pl.gpu(number) for number in range(32)]
WEIGHT = 4 * WIDTH * WIDTH


def placed(net, places, rows=BATCH, topology=None, train=False, **options):
    return pl.cost_report(
        net,
        {"data": (rows, WIDTH)},
        ctx=places[0],
        group2ctx={str(number): place for number, place in enumerate(places)},
        grad_req=None if train else "null",
        options=pl.Options(**options),
        topology=topology or machine(),
    )


def training(place, capacity, **options):
    """The report of Adam on eight layers, with a batch that takes next to no memory."""
    adam = optax.adam(0.1)

    def loss(params, x):
        for weight in params:
            x = jnp.tanh(x @ weight)
        return x.sum()

    def step(params, state, x):
        updates, state = adam.update(jax.grad(loss)(params, x), state)
        return optax.apply_updates(params, updates), state

    params = [jax.ShapeDtypeStruct((1024, 1024), "float32")] * 8
    arguments = (
        params,
        jax.eval_shape(adam.init, params),
        jax.ShapeDtypeStruct((4, 1024), "float32"),
    )
    step = pl.jit(step, ctx=place, options=pl.Options(**options), donate_argnums=(0, 1))
    link = {"between": ["cpu" if place == GPUS[0] else "gpu", "gpu"]}
    return step.report(*arguments).on(machine(link=link, memory_bytes=capacity << 20))


def test_the_offload_that_is_advised_makes_it_fit_and_is_not_advised_again():
    message = findings(training(GPUS[0], 90))["out_of_memory"]
    assert "does not depend on the batch" in message and "smaller batch" not in message
    kinds = ast.literal_eval(re.search(r"offload=(\(.*?\))", message)[1])
    assert "out_of_memory" not in findings(training(GPUS[0], 90, offload=kinds))
    assert "offload" not in findings(training(GPUS[0], 1, offload=kinds))["out_of_memory"]


def test_what_is_held_twice_is_advised_to_be_sharded():
    message = findings(training(GPUS[:4], 90))["out_of_memory"]
    assert message.startswith("gpu(0..3) will run out") and "a mesh with an 'fsdp'" in message
    assert "batch:" in message and "memory_limit" not in message
    assert "out_of_memory" not in findings(training(pl.Mesh(GPUS[:4], fsdp=4), 90))
    mesh = pl.Mesh(GPUS[:4], data=4)
    assert "shard_optimizer" in findings(training(mesh, 20))["out_of_memory"]
    sharded = findings(training(mesh, 20, shard_optimizer=True))["out_of_memory"]
    assert "shard_optimizer" not in sharded and "'data' axis into 'fsdp'" in sharded


def deep():
    net = pl.sym.Variable("data")
    for _ in range(16):
        net = pl.sym.tanh(dense(net, 0), ctx_group="0")
    return pl.sym.SoftmaxOutput(net, ctx_group="0")


def test_the_limit_and_the_microbatches_that_are_advised_make_it_fit():
    def overflow(**options):
        small = machine(memory_bytes=30 << 20)
        found = findings(placed(deep(), GPUS[:1], 4096, small, True, **options))
        return found.get("out_of_memory")

    assert "more micro-batches (at most 4,096), use a smaller batch" in overflow()
    assert not overflow(memory_limit=int(re.search(r"memory_limit=(\d+)", overflow())[1]))
    assert not overflow(microbatches=4)
    assert "micro-batches" not in overflow(microbatches=2, schedule="gpipe")
    assert "memory_limit" not in overflow(recompute="stage")
    assert not overflow(recompute="mirror", memory_limit=30 << 20)


@pytest.mark.parametrize(
    ("rows", "weights", "advice"),
    [
        (BATCH, 0.9, "on the batch: set offload=('parameters',), or spread the model further."),
        (BATCH, 1.1, "that, use more micro-batches (at most 64), use a smaller batch, or spread"),
        (1, 1.001, "To lower that, spread the model further."),
    ],
)
def test_a_forward_pass_is_not_told_to_recompute_nor_one_row_to_shrink(rows, weights, advice):
    small = machine(memory_bytes=int(weights * WEIGHT))
    message = findings(placed(chain(0, 1), GPUS[:2], rows, small))["out_of_memory"]
    assert advice in message and "memory_limit" not in message


@pytest.mark.parametrize("stage", [list, lambda devices: pl.Mesh(devices, data=2, fsdp=2)])
def test_each_shard_of_the_batch_is_left_a_row_of_every_microbatch(stage):
    def advice(rows, **options):
        places = [stage(GPUS[start : start + 4]) for start in range(0, 16, 4)]
        return findings(placed(chain(0, 1, 2, 3), places, rows, **options))

    assert "With 3 micro-batches" in advice(12)["idle_device"]
    followed = advice(12, microbatches=3)
    assert "short_batch" not in followed and "too few rows" in followed["idle_device"]


def test_fewer_than_eight_microbatches_are_advised_if_they_are_better():
    slow = machine(launch_seconds=0.08)
    message = findings(report(chain(0, 1), slow))["idle_device"]
    count = int(re.search(r"With (\d+) micro", message)[1])
    steps = {n: report(chain(0, 1), slow, microbatches=n).step_seconds for n in (1, count, 8)}
    assert count < 8 and min(steps, key=steps.get) == count


def test_dispatch_is_blamed_only_on_what_is_there():
    def advice(net, places, **options):
        slow = machine({"run_seconds": 5})
        return findings(placed(net, places, topology=slow, **options))["dispatch_bound"]

    assert "A larger batch or fewer cuts would" in advice(chain(0, 1), GPUS[:2])
    assert "in place of replicas or fewer devices would" in advice(chain(0), [GPUS[:2]])
    slow, places = machine({"run_seconds": 5}), (GPUS[:4], pl.Mesh(GPUS[:4], data=4))
    replicas, mesh = (placed(chain(0), [place], topology=slow).step_seconds for place in places)
    assert mesh < replicas / 2
    both = advice(chain(0, 1), GPUS[:2], microbatches=2, bulk_forward=1)
    assert "fewer micro-batches, no limit on bulk" in both


def test_a_weight_that_one_mesh_reads_is_to_be_tagged_with_it():
    def found(group):
        data, weight = pl.sym.Variable("data"), pl.sym.Variable("far_weight", ctx_group=group)
        net = pl.sym.FullyConnected(data, weight, num_hidden=WIDTH, no_bias=True, ctx_group="1")
        meshes = [pl.Mesh(GPUS[:2], fsdp=2), pl.Mesh(GPUS[2:4], fsdp=2)]
        return findings(placed(net, meshes, train=True))

    message = found("0")["weight_crosses"]
    assert "from gpu(0..1) to gpu(2..3) at every step, which moves 128 KiB" in message
    assert "so tag it" in message and "weight_crosses" not in found("1")


@pytest.mark.parametrize(
    ("mesh", "advice"),
    [
        (pl.Mesh(GPUS[:16], model=4, data=4), "Make 'model' the last axis."),
        (pl.Mesh(GPUS, data=2, model=16), "Make 'model' a size that divides 8,"),
        (pl.Mesh(GPUS[4:12], model=8), "Make 'model' a size that divides 4,"),
        (pl.Mesh(GPUS[0:16:8] + GPUS[1:16:8], data=2, model=2), "List the devices host by host."),
        (pl.Mesh(GPUS[0:16:8], model=2), "use stages or 'fsdp'"),
    ],
)
def test_a_model_axis_across_hosts_is_told_only_what_is_not_so_yet(mesh, advice):
    given = placed(chain(0, 0), [mesh], topology="h100-nvlink")
    assert advice in findings(given)["model_axis_crosses_hosts"]


def test_per_part_is_advised_to_functions_and_not_to_symbols():
    net = dense(pl.sym.softmax(chain(0), axis=0), 1)
    assert "per_part" not in findings(report(net, machine(), microbatches=2))["joined_batch"]
    mixing = pl.jit(lambda x: jnp.sort(x, axis=0), options=pl.Options(microbatches=2))
    assert "pl.per_part" in findings(mixing.report(jnp.ones(4)))["joined_batch"]


def test_a_forced_gather_is_blamed_on_a_size_that_does_not_divide_only_if_there_is_one():
    def advice(rows):
        def ranked(up, odd, x):
            return jnp.sort(x @ up), odd * 2

        options = pl.Options(shardings={"up": jax.P(None, "model"), "odd": jax.P("model")})
        shapes = (jax.ShapeDtypeStruct(each, "float32") for each in ((8, 8), (rows,), (4, 8)))
        step = pl.jit(ranked, ctx=pl.Mesh(GPUS[:2], model=2), options=options)
        return findings(step.report(*shapes))["forced_reshard"]

    assert "Avoid slicing, sorting" in advice(4) and "does not divide" in advice(3)


def test_a_symbol_can_offload_as_it_is_advised():
    small = machine(link={"between": ["cpu", "gpu"]}, memory_bytes=10 * WEIGHT)
    message = findings(placed(deep(), GPUS[:1], 1, small, True))["out_of_memory"]
    assert "set offload=('parameters',)" in message
    followed = placed(deep(), GPUS[:1], 1, small, True, offload=("parameters",))
    assert "out_of_memory" not in findings(followed)
