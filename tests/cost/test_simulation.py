import itertools

import jax
import jax.numpy as jnp
import pytest
from pytest import approx

import placement as pl
from placement.compiler.plan import Run, Wait
from placement.cost.timeline import Activity
from tests.cost.machines import ACTIVATION, BATCH, RATE, WIDTH, chain, dense, machine, report


def branches():
    left, right = pl.sym.Variable("data0", ctx_group="0"), pl.sym.Variable("data1", ctx_group="1")
    return pl.sym.Group([dense(left, 0), dense(right, 1)])


def test_a_chain_takes_the_sum_of_its_products_and_copies():
    link = {"bandwidth": ACTIVATION / 2, "latency_seconds": 0.25}
    figures = report(chain(0, 0, 0, 1), machine(link=link)).to_dict()
    assert figures["step_seconds"] == approx(3 + 2.25 + 1)
    assert figures["single_device_seconds"] == approx(4)
    assert figures["devices"]["gpu(0)"]["busy_share"] == approx(3 / 6.25)
    assert figures["devices"]["gpu(1)"]["idle_share"] == approx(5.25 / 6.25)
    path = [each for each in figures["critical_path"] if each["seconds"]]
    assert [(each["on"], each["seconds"], each["names"][-1]) for each in path] == [
        ("gpu(0)", approx(3), "fc2"),
        ("gpu(0) -> gpu(1)", approx(2.25), "fc2_output"),
        ("gpu(1)", approx(1), "fc3"),
    ]


def test_independent_branches_overlap():
    figures = report(branches(), machine()).to_dict()
    assert (figures["step_seconds"], figures["single_device_seconds"]) == approx((1, 2))


@pytest.mark.parametrize(("grain", "together", "alone"), [(0.01, 1, 1), (10, 1, 2)])
def test_devices_that_share_cores_gain_only_on_small_operators(grain, together, alone):
    figures = report(branches(), machine(cores=2, grain_seconds=grain)).to_dict()
    assert (figures["step_seconds"], figures["single_device_seconds"]) == approx((together, alone))


@pytest.mark.parametrize(("stages", "parts"), [(2, 4), (4, 8)])
def test_a_pipeline_has_the_textbook_bubble(stages, parts):
    piped = report(chain(*range(stages)), machine(), microbatches=parts)
    assert piped.step_seconds == approx((parts + stages - 1) / parts)
    assert piped.to_dict()["single_device_seconds"] == approx(stages)


@pytest.mark.parametrize(
    ("routes", "shared", "seconds"),
    [([(0, 1), (2, 3)], False, 1), ([(0, 1), (2, 3)], True, 2), ([(0, 1), (2, 1)], False, 2)],
)
def test_copies_contend_for_a_shared_link_and_for_a_port(routes, shared, seconds):
    ends = [
        pl.sym.sin(pl.sym.Variable(f"data{source}", ctx_group=str(source)), ctx_group=str(target))
        for source, target in routes
    ]
    topology = machine(link={"bandwidth": ACTIVATION, "shared": shared})
    assert report(pl.sym.Group(ends), topology).step_seconds == approx(seconds)


@pytest.mark.parametrize(("dispatch", "seconds"), [(0.25, 0.25 + 4), (3, 4 * 3 + 1)])
def test_dispatch_is_hidden_behind_work_until_it_is_slower(dispatch, seconds):
    topology = machine(host={"run_seconds": dispatch})
    assert report(chain(0, 0, 0, 0), topology, bulk_forward=1).step_seconds == approx(seconds)


def test_a_timeline_keeps_every_order_that_the_runtime_does():
    net = pl.sym.MakeLoss(chain(0, 1, 2))
    topology = machine({"run_seconds": 0.01}, {"bandwidth": 4 * ACTIVATION}, cores=2)
    forecast = report(net, topology, train=True, microbatches=8)._forecast
    plan, timeline = forecast.plan, forecast.timeline
    sent = {s.position: s for s in timeline.spans if s.activity is Activity.DISPATCH}
    done = {s.position: s for s in timeline.spans if s.activity is not Activity.DISPATCH}
    made = {value: span.end for at, span in done.items() for value in plan.step[at].outputs}
    for at, span in done.items():
        assert span.start >= max([sent[at].end, *(made.get(v, 0) for v in plan.step[at].inputs)])
    runs = {at: each for at, each in enumerate(plan.step) if isinstance(each, Run)}
    ends = {(run.device, run.task): done[at].end for at, run in runs.items()}
    waits = {at: each for at, each in enumerate(plan.step) if isinstance(each, Wait)}
    assert waits
    assert all(sent[at].start >= ends[wait.device, wait.task] for at, wait in waits.items())
    for lane in timeline.lane_seconds:
        spans = [span for span in timeline.spans if span.lane == lane]
        assert all(a.end <= b.start for a, b in itertools.pairwise(spans))
    assert all(a.end == b.start for a, b in itertools.pairwise(timeline.critical_path))
    assert timeline.critical_path[0].start == 0
    assert timeline.step_seconds == max(span.end for span in timeline.spans)


def test_fused_operators_pass_over_memory_once():
    net = pl.sym.Variable("data")
    for _ in range(5):
        net = pl.sym.sin(net, ctx_group="0")
    topology = machine(memory_bandwidth=ACTIVATION)
    assert report(net, topology).step_seconds == approx(2)
    assert report(net, topology, bulk_forward=1).step_seconds == approx(10)


def test_a_function_is_costed_by_type_and_by_the_turns_of_its_loops():
    def loop(x, w):
        return jax.lax.scan(lambda x, _: (x @ w, None), x, length=7)[0]

    placed = pl.jit(loop, ctx=pl.gpu(0))
    topology = machine(flops={"float32": RATE, "bfloat16": 7 * RATE})
    for dtype, seconds in ((jnp.float32, 7), (jnp.bfloat16, 1)):
        arguments = (jax.ShapeDtypeStruct((rows, WIDTH), dtype) for rows in (BATCH, WIDTH))
        costs = placed.report(*arguments).on(topology)
        assert costs.step_seconds == approx(seconds)


def test_timed_segments_replace_the_topologys_rates(tmp_path):
    path = tmp_path / "slow.toml"
    path.write_text("format = 1\n[devices.cpu]\nflops = {float32 = 1}\nmemory_bandwidth = 1")

    def step(w, key):
        return w + jax.random.normal(key, w.shape) @ w

    arguments = jax.ShapeDtypeStruct((64, 64), "float32"), jax.eval_shape(jax.random.key, 0)
    guessed = pl.jit(step, donate_argnums=0).report(*arguments).on(path)
    timed = guessed.timed()
    assert 0 < timed.step_seconds < guessed.step_seconds / 1000
    assert timed.to_dict()["timed_segments"]
    assert "timed here" in " ".join(str(timed).split())
