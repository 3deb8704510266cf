"""What the search believes before it plans, and what it does when plans are dear."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import optax
import pytest

import placement as pl
from placement.auto.rates import Shape
from placement.auto.search import Search
from placement.auto.trials import planned
from placement.cli.main import main

Array = jax.ShapeDtypeStruct
GPUS = [pl.gpu(number) for number in range(6)]


def loss(params, x):
    def layer(x, weights):
        return x + jnp.square(x @ weights["up"]) @ weights["down"], None

    return jax.lax.scan(layer, x @ params["first"], params["layers"])[0].mean()


def arguments(batch, layers=8, width=1024, first=1024):
    shapes = {"up": (layers, width, 3 * width), "down": (layers, 3 * width, width)}
    stack = {name: Array(shape, "float32") for name, shape in shapes.items()}
    params = {"first": Array((first, width), "float32"), "layers": stack}
    return params, Array((batch, first), "float32")


def placed(args, count, time_limit=0.5, **options):
    settings = {"topology": "h100-nvlink", "options": pl.Options(**options)}
    step = pl.value_and_grad(loss)
    return pl.auto_place(step, args=args, devices=GPUS[:count], time_limit=time_limit, **settings)


@pytest.fixture
def searches(monkeypatch):
    seen, start = [], Search.__init__

    def spied(search, *arguments):
        seen.append(search)
        start(search, *arguments)

    monkeypatch.setattr(Search, "__init__", spied)
    return seen


def estimated(search, shapes, **options):
    return search.candidates._roughly(search.space.places(shapes), pl.Options(**options))[0]


def real_peak(search, candidate):
    result = planned(search.space, candidate, candidate.layout.options)
    return getattr(result, "trial", result).peak


def test_a_weight_that_fsdp_cannot_divide_is_counted_whole(searches):
    placed(arguments(6, layers=3, first=8192), 3, 0.01)
    candidate = estimated(searches[0], [Shape(fsdp=3)])
    assert candidate.peak == pytest.approx(real_peak(searches[0], candidate), rel=0.25)


def test_putting_off_a_stacks_weight_gradients_costs_memory_and_recomputing_undoes_it(searches):
    placed(arguments(1 << 17), 2, 0.01)

    def pair(recompute):
        options = {"microbatches": 8, "recompute": recompute}
        names = "1f1b", "zero_bubble"
        return [estimated(searches[0], [Shape()] * 2, schedule=n, **options) for n in names]

    plain, split = pair("mirror")
    more = real_peak(searches[0], split) - real_peak(searches[0], plain)
    assert split.peak - plain.peak == pytest.approx(more, rel=0.5)
    plain, split = pair("sqrt")
    assert split.peak < 1.5 * plain.peak


@pytest.mark.parametrize("count", [4, 100])
def test_fixed_micro_batches_are_not_undone_by_a_mesh_or_by_the_default_most(count):
    best = placed(arguments(4, layers=2, width=8192), 4, microbatches=count)
    assert best.options.microbatches == count
    assert all("4 micro-batches" in each.layout for each in best.alternatives)
    assert not any(re.search("data|fsdp|replicas", each.layout) for each in best.alternatives)


def test_no_verdict_blames_more_time_than_the_layout_lost():
    choice, *others = placed(arguments(8192, layers=5), 3, 1).alternatives
    units = {"s": 1, "ms": 1e-3, "us": 1e-6}
    blamed = [(each, re.search(r"\(\+([\d.]+) (\w+)\)", each.verdict)) for each in others]
    assert any(found for _, found in blamed)
    for each, found in blamed:
        lost = found and each.step_seconds - choice.step_seconds
        assert not found or float(found[1]) * units[found[2]] <= 1.01 * lost


def test_with_no_time_to_offload_the_one_plan_is_of_a_layout_that_fits(searches):
    def step(params, state, x):
        updates, state = optax.adam(0.1).update(jax.grad(loss)(params, x), state)
        return optax.apply_updates(params, updates), state

    params, x = arguments(8, layers=3)
    best = pl.auto_place(
        pl.jit(step, donate_argnums=(0, 1)),
        args=(params, jax.eval_shape(optax.adam(0.1).init, params), x),
        devices=GPUS[:2],
        options=pl.Options(memory_limit="130MiB", offload="optimizer"),
        time_limit=0.2,
    )
    assert best.options.offload == ("optimizer",)
    assert len(searches[0].trials) == 1
    effort, options = searches[0].effort, best.options
    resident = dataclasses.replace(options, offload=())
    assert effort.of_fitting(GPUS[:1], options) > effort.of_fitting(GPUS[:1], resident)


def test_counting_the_devices_that_would_do_takes_few_and_plain_plans(searches):
    with pytest.raises(pl.PlacementError, match=r"\d+ such devices would be enough"):
        placed(arguments(64, layers=32), 1, memory_limit="100MiB")
    others = [each.effort for each in searches[1:]]
    assert sum(each.planning + each.estimating for each in others) < 3


@pytest.mark.parametrize("width", [1 << 15, 3 << 13], ids=["gathered", "resharded"])
def test_a_large_result_is_counted_once_and_again_where_its_parts_are_joined(searches, width):
    args = Array((64, width), "float32"), Array((3 << 14, 64), "float32")
    settings = {"options": pl.Options(memory_limit="2.25GiB"), "time_limit": 0.2}
    best = pl.auto_place(lambda params, x: x @ params, args=args, devices=GPUS[:3], **settings)
    assert best.options.microbatches == 1
    whole, parts = (estimated(searches[0], [Shape(data=3)], microbatches=n) for n in (1, 4))
    assert whole.peak == pytest.approx(real_peak(searches[0], whole), rel=0.1)
    assert parts.peak == pytest.approx(real_peak(searches[0], parts), rel=0.1)


def test_no_estimate_alone_can_refuse_the_plainest_layout(monkeypatch):
    monkeypatch.setattr(Search, "inflation", lambda search, family: 1e6)
    monkeypatch.setattr(Search, "leanest", lambda search: [])
    assert len(placed(arguments(8, layers=2), 2).group2ctx) == 1


def test_the_command_shards_no_optimiser_in_inference(capsys):
    assert main(["plan", "net", "--devices=gpu:0-1", "--inference", "--shard-optimizer"]) == 2
    assert "--shard-optimizer is not allowed with --inference" in capsys.readouterr().err


def test_a_device_that_is_pinned_at_both_ends_does_not_take_all_between():
    def headed(params, x):
        return loss(params, x) * params["last"].sum()

    params, x = arguments(1 << 16)
    args = {**params, "last": Array((8,), "float32")}, x
    step = pl.value_and_grad(headed, tags={"first": "in", "last": "out"})
    pins = dict.fromkeys(("in", "out"), GPUS[0])
    settings = {"topology": "h100-nvlink", "time_limit": 1, "group2ctx": pins}
    best = pl.auto_place(step, args=args, devices=GPUS[:5], **settings)
    assert pins.items() <= best.group2ctx.items()
    assert best.report.step_seconds < 0.4 * best.report.to_dict()["single_device_seconds"]
