"""Offloading in functions: where arrays live, what moves, and that the answer stays."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import placement as pl
from benchmarks.live_memory import Meter
from placement.function.jit import trace_of
from placement.models import decoder
from placement.models.config import read_config
from placement.models.pretrained import load
from placement.options import OFFLOAD_NAMES
from tests.compiler.offload.models import (
    LAYER,
    LAYERS,
    LIST,
    STACK,
    X,
    assert_close,
    layer,
    listed,
    memories,
    run,
    scanned,
    state_of,
    training,
)
from tests.function.checks import group
from tests.models.test_decoder import RECORDED
from tests.transfers import logged_transfers

HOST, DEVICE = {"pinned_host"}, {"device"}


def on_host(tree):
    device = jax.devices()[0]
    return jax.device_put(
        tree, jax.sharding.make_single_device_sharding(device, memory_kind="pinned_host")
    )


@pytest.mark.parametrize(("forward", "params"), [(scanned, STACK), (listed, LIST)])
def test_with_no_limit_each_weight_is_fetched_once(forward, params):
    placed = pl.jit(forward, options=pl.Options(offload="parameters"))
    given, result, report = run(placed, forward, params, X)
    assert (memories(given[0]), memories(result)) == (HOST, DEVICE)
    assert report["totals"]["host_gpu_bytes"] == LAYERS * LAYER
    assert report["offload"]["host_peak_bytes"] == LAYERS * LAYER
    assert len(trace_of(placed, given).program.plan().segments) == 1
    # One layer is read while the next arrives.
    assert report["devices"]["cpu(0)"]["peak_bytes_by_kind"]["parameters"] == 2 * LAYER


def test_only_the_kinds_that_are_named_move():
    step = training(listed)
    placed = pl.jit(step, options=pl.Options(offload="optimizer"))
    given, results, report = run(placed, step, LIST, state_of(LIST), X)
    assert [*map(memories, (*given[:2], *results))] == [DEVICE, HOST, DEVICE, HOST]
    assert report["offload"]["fetched_bytes"] == report["offload"]["stored_bytes"] == LAYERS * LAYER


def test_a_pipeline_of_meshes():
    step, devices = training(scanned), [pl.cpu(number) for number in range(4)]
    meshes = {"a": pl.Mesh(devices[:2], fsdp=2), "b": pl.Mesh(devices[2:], model=2)}
    options = pl.Options(offload=OFFLOAD_NAMES, microbatches=2)
    placed = pl.jit(step, meshes, options=options, tags={"params": ["a", "b"]})
    given, results, _ = run(placed, step, STACK, state_of(STACK), X)
    assert memories((given[:2], results)) == HOST


def test_replicas_sum_their_gradients_a_few_at_a_time():
    def gradient(params, x):
        return jax.grad(lambda params: scanned(params, x).mean())(params)

    limit = 6 * LAYER
    options = pl.Options(offload="parameters", memory_limit=limit, microbatches=2)
    placed = pl.jit(gradient, ctx=[pl.cpu(0), pl.cpu(1)], options=options)
    meter = Meter()
    given, _, _ = run(placed, gradient, STACK, X)
    assert max(meter.peak(lambda: placed(*given)).values()) <= limit


def test_a_function_with_no_scan_takes_an_offloaded_stack_a_layer_at_a_time():
    def update(params, gradients):
        return jax.tree.map(lambda w, g: w - g / 2, params, gradients)

    placed = pl.jit(scanned, options=pl.Options(offload="parameters"))
    (params, _), (gradients, _) = placed.place(STACK, X), placed.place(STACK, X)
    options = pl.Options(memory_limit=4 * LAYER)
    placed = pl.jit(update, options=options, roles={"params": "parameter"})
    _, results, _ = run(placed, update, params, gradients)
    assert memories(results) == HOST


def test_arrays_that_lie_as_a_plan_chose_stay_so_when_it_is_made_again():
    def homes(*arguments):
        options = pl.Options(offload=OFFLOAD_NAMES, memory_limit=limit)
        placed = pl.jit(training(listed), options=options, donate_argnums=(0, 1))
        return [port.value.on_host for port in trace_of(placed, arguments).program.inputs()]

    leaves, tree = jax.tree.flatten((LIST, state_of(LIST), X))
    for limit in (9 * LAYER, 12 * LAYER, 15 * LAYER):
        first = homes(*tree.unflatten(leaves))
        laid = [on_host(leaf) if away else leaf for leaf, away in zip(leaves, first, strict=True)]
        assert homes(*tree.unflatten(laid)) == first, limit


def test_a_donated_array_is_given_back_as_it_is_replaced():
    options = pl.Options(offload=("optimizer", "parameters"))
    placed = pl.jit(training(listed), options=options, donate_argnums=(0, 1))
    given = placed.place(LIST, state_of(LIST), X)
    assert placed.report(*given).to_dict()["offload"]["host_peak_bytes"] <= 3 * LAYERS * LAYER
    placed(*given)
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(given[:2]))


@pytest.mark.parametrize(("forward", "params"), [(scanned, STACK), (listed, LIST)])
def test_a_loop_streams_its_weights_at_every_turn(forward, params):
    def repeated(params, x):
        def turn(carry):
            return forward(params, carry[0]), carry[1] + 1

        return jax.lax.while_loop(lambda carry: carry[1] < 3, turn, (x, 0))[0]

    limit = 4 * LAYER
    placed = pl.jit(repeated, options=pl.Options(offload="parameters", memory_limit=limit))
    meter = Meter()
    given = placed.place(params, X)
    assert meter.peak(lambda: placed(*given))["cpu(0)"] <= limit
    assert_close(placed(*given), jax.jit(repeated)(params, X), 1e-4)


def test_arguments_and_results_keep_their_memory_kinds():
    def function(params, x):
        result = listed(params, x)
        return jax.tree.map(lambda w: 2 * w, params), jax.device_put(result, jax.memory.Space.Host)

    placed = pl.jit(function)
    results = placed(on_host(LIST), X)
    assert memories(results) == HOST
    assert_close(results, (jax.tree.map(lambda w: 2 * w, LIST), jax.jit(listed)(LIST, X)))
    assert [*map(memories, placed(jax.device_put(LIST), X))] == [DEVICE, HOST]


def test_a_checkpoint_policy_offloads_inside_a_scan():
    policy = jax.checkpoint_policies.offload_dot_with_no_batch_dims("device", "pinned_host")

    def gradient(layer):
        return jax.grad(lambda params, x: scanned(params, x, layer).mean())

    placed = pl.jit(gradient(jax.checkpoint(layer, policy=policy)))
    _, results, report = run(placed, gradient(layer), STACK, X)
    assert report["offload"]["stored_bytes"] == LAYERS * X.nbytes
    assert memories(results) == DEVICE


def test_a_stack_that_is_indexed_and_cast_streams_too():
    def forward(params, x):
        wide = params["w"].astype("float32")
        return listed([{"w": wide[number]} for number in range(LAYERS)], x)

    params = {"w": STACK["w"].astype("float16")}
    placed = pl.jit(forward, options=pl.Options(offload="parameters", memory_limit=3 * LAYER))
    _, _, report = run(placed, forward, params, X)
    assert report["offload"]["stored_bytes"] == 0


def test_an_initialiser_makes_a_layer_at_a_time():
    def make():
        return ({"w": jnp.sin(jnp.arange(LAYERS)[:, None, None] + STACK["w"][0])},)

    placed, made = pl.jit(scanned, options=pl.Options(offload="parameters")), []

    def initialize():
        made[:] = placed.initialize(make, X)

    assert Meter().peak(initialize)["cpu(0)"] < 5 * LAYER
    assert memories(made) == HOST
    assert_close(made[0], jax.jit(make)()[0])


def test_a_checkpoint_is_loaded_into_the_host():
    config = read_config(RECORDED / "llama")
    forward = pl.jit(
        lambda params, x: decoder.forward(config, params, x),
        options=pl.Options(offload="parameters"),
    )
    like, _ = forward.place(decoder.shapes(config), np.zeros((1, 4), "int32"))
    params = load(RECORDED / "llama", config, like)
    assert memories(params) == HOST
    assert_close(params, load(RECORDED / "llama", config))


def test_a_cpu_s_weights_are_streamed_to_a_gpu_under_a_limit(second_client):
    def forward(params, x):
        with group("gpu"):
            return scanned(params, x)

    options = pl.Options(memory_limit={pl.gpu(0): 4 * LAYER})
    devices = {"gpu": pl.gpu(0), "host": pl.cpu(0)}
    placed = pl.jit(forward, devices, options=options, tags={"params": "host"})
    given = placed.place(STACK, X)
    assert_close(placed(*given), jax.jit(scanned)(STACK, X))
    report = placed.report(*given).to_dict()
    assert report["devices"]["gpu(0)"]["peak_bytes"] <= 4 * LAYER
    assert report["totals"]["host_gpu_bytes"] + report["totals"]["setup_bytes"] == LAYERS * LAYER
    assert report["findings"] == [
        each for each in report["findings"] if each["kind"] != "weight_crosses"
    ]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("weights", "offload is 'weights'; expected one of"),
        (["optimiser"], "Did you mean 'optimizer'"),
        (True, "offload is True"),
    ],
)
def test_a_bad_kind_is_refused(given, message):
    with pytest.raises(pl.PlacementError, match=message):
        pl.Options(offload=given)


@pytest.mark.parametrize("limit", [None, "1GiB"])
def test_a_kind_that_the_step_lacks_is_a_finding(limit):
    options = pl.Options(offload=OFFLOAD_NAMES, memory_limit=limit)
    report = pl.jit(listed, options=options).report(LIST, X).to_dict()
    (message,) = (
        each["message"] for each in report["findings"] if each["kind"] == "nothing_to_offload"
    )
    assert "'optimizer', 'activations'" in message.replace(" and", ",")


def test_a_stack_in_the_host_is_streamed_by_a_function_that_has_seen_it_on_the_device():
    placed, offloading = pl.jit(scanned), pl.jit(scanned, options=pl.Options(offload="parameters"))
    expected = placed(jax.device_put(STACK), X)
    stack, x = offloading.place(STACK, X)
    with logged_transfers() as logged:
        assert_close(placed(stack, x), expected)
    assert [each.bytes for each in logged] == [LAYER] * LAYERS
