"""Symbols in micro-batches."""

import itertools
import re

import numpy as np
import pytest

import placement as pl
from placement import sym
from placement.compiler.batch.body import Body
from placement.compiler.pipeline import stamp
from placement.schedules import SCHEDULES as SCHEDULES_BY_NAME
from tests.compiler.batch.helpers import (
    SCHEDULES,
    assert_close,
    assert_same_step,
    chain,
    cpus,
    dense,
    findings,
    group,
    results,
    stages_on,
    transfers,
)


def bound(net, places, rows, microbatches, schedule="1f1b", shapes=None):
    options = pl.Options(microbatches=microbatches, schedule=schedule)
    shapes = shapes or {"data": (rows, 4)}
    return net.simple_bind(pl.cpu(0), group2ctx=stages_on(*places), options=options, **shapes)


def tasks_on(executor, device):
    """The device's tasks in the plan's order, each as its kind, micro-batch and stage."""
    pattern = rf"cpu\({device}\) .* run segment \d+ for (\w)(\d+) of stage (\d+)"
    found = re.findall(pattern, executor.debug_str())
    return [(kind, int(k), int(stage)) for (kind, k, stage), _ in itertools.groupby(found)]


def segments(executor):
    return len(set(re.findall(r"run segment (\d+)", executor.debug_str())))


@pytest.mark.parametrize("normalization", ["batch", "valid"])
def test_uneven_micro_batches_are_weighted_by_their_rows(normalization):
    net, places = chain(2, normalization), stages_on(0, 1)
    executor = assert_same_step(net, {"data": (8, 3)}, group2ctx=places, microbatches=3)
    together = results(executor)
    executor.grad_dict["fc0_weight"][:] = 0
    executor.forward(is_train=True)
    executor.backward()
    assert_close(results(executor), together)


@pytest.mark.parametrize(
    ("rows", "places", "count"), [(2, (0, 1), 3), (1, (0, 1), 4), (3, ([0, 1, 2, 3], [4, 5]), 2)]
)
def test_a_short_batch_runs_on_fewer_parts(rows, places, count):
    net, group2ctx = chain(2, "batch"), stages_on(*places)
    executor = assert_same_step(net, {"data": (rows, 3)}, group2ctx=group2ctx, microbatches=count)
    assert "short_batch" in findings(executor.report())


def test_the_limits_are_checked_first():
    with pytest.raises(pl.PlacementError, match="the limit is 65,536"):
        pl.Options(microbatches=10**9)
    with pytest.raises(pl.PlacementError, match="65,537 devices; the limit is 65,536"):
        pl.jit(abs, ctx=[pl.cpu(0)] * 65537)


def tangled():
    """A tied table, integers and a skip that cross stages, and a branch."""
    ids, table = sym.var("ids", dtype="int32"), sym.var("table_weight", attr={"ctx_group": "s0"})
    with group("s0"):
        first = sym.Embedding(ids, table, input_dim=3, output_dim=4, name="embed")
        mask = sym.expand_dims(ids > 0, axis=1, name="mask")
    with group("s1"):
        hidden = sym.tanh(first)
    with group("s2"):
        hidden = dense(hidden, "fc")
    with group("s3"):
        hidden = sym.broadcast_mul(hidden + first, mask.astype("float32"))
        scores = dense(hidden, "decode", 3, weight=table, no_bias=True)
        return sym.SoftmaxOutput(scores, normalization="batch", name="softmax")


@pytest.mark.parametrize(
    ("schedule", "places"),
    [
        ("gpipe", (0, 1, 2, 3)),
        ("1f1b", (0, 1, 2, 3)),
        ("zero_bubble", (0, 1, 2, 3)),
        ("interleaved", (0, 1, 0, 1)),
        ("zbv", (0, 1, 1, 0)),
        ("1f1b", ([0, 1], 2, 2, [3, 0])),
    ],
)
def test_skips_ties_and_integers_cross_a_pipeline(schedule, places):
    executor = assert_same_step(
        tangled(), {"ids": (8,)}, group2ctx=stages_on(*places), microbatches=4, schedule=schedule
    )
    assert not {"pipeline_barrier", "not_interleaved", "not_zbv"} & set(findings(executor.report()))
    if places == (0, 1, 2, 3):
        sent = transfers(executor.report(), tensor="embed_output", phase="forward")
        assert sorted((row["dst"], row["count"]) for row in sent) == [("cpu(1)", 4), ("cpu(3)", 4)]
        assert [row["phase"] for row in transfers(executor.report(), dtype="int32")] == ["forward"]
        assert [row["count"] for row in transfers(executor.report(), tensor="table_weight")] == [
            1,
            1,
        ]


@pytest.mark.parametrize("normalization", ["batch", "valid"])
@pytest.mark.parametrize(
    ("schedule", "held"),
    [("gpipe", [16] * 4), ("1f1b", [4, 3, 2, 1]), ("zero_bubble", [4] * 4)],
)
def test_a_plan_holds_the_micro_batches_that_its_schedule_says(schedule, held, normalization):
    executor = bound(chain(4, normalization), range(4), 32, 16, schedule)
    last = "W" if schedule == "zero_bubble" else "B"
    for device in range(4):
        tasks = [task for task in tasks_on(executor, device) if task[0] in ("F", last)]
        assert max(itertools.accumulate(1 if t[0] == "F" else -1 for t in tasks)) == held[device]


def test_stages_on_one_device_interleave():
    tasks = tasks_on(bound(chain(4), (0, 1, 0, 1), 8, 4, "interleaved"), 0)
    assert tasks[:5] == [("F", 0, 0), ("F", 1, 0), ("F", 0, 2), ("F", 1, 2), ("F", 2, 0)]
    assert "not_interleaved" in findings(bound(chain(3), (0, 1, 0), 8, 4, "interleaved").report())


def test_a_v_has_two_stages_on_its_bottom_device_and_holds_what_1f1b_does():
    executor = bound(chain(6), (0, 1, 2, 2, 1, 0), 24, 12, "zbv")
    expected = SCHEDULES_BY_NAME["zbv"]([0, 1, 2, 2, 1, 0], 12)
    for device in range(3):
        tasks = tasks_on(executor, device)
        # Nobody wants the data's gradient but the executor, so the first stage's B is all W.
        wanted = [
            (kind, k, stage) for kind, stage, k in expected[device] if (kind, stage) != ("B", 0)
        ]
        assert tasks == wanted
        assert max(itertools.accumulate((t[0] == "F") - (t[0] == "W") for t in tasks)) == 6
    assert "not_zbv" in findings(bound(chain(3), (0, 1, 2), 8, 4, "zbv").report())


@pytest.mark.parametrize("schedule", ["1f1b", "zbv"])
def test_bodies_are_planned_once_for_each_size_of_part(schedule, monkeypatch):
    built = []
    monkeypatch.setattr(stamp, "Body", lambda *args: built.append(args[-1]) or Body(*args))

    def sizes(rows, count, replicas):
        built.clear()
        gpus = [[pl.gpu(replicas * stage + i) for i in range(replicas)] for stage in (0, 1, 1, 0)]
        group2ctx = {f"s{stage}": place for stage, place in enumerate(gpus)}
        options = pl.Options(microbatches=count, schedule=schedule)
        pl.cost_report(chain(4), {"data": (rows, 4)}, group2ctx=group2ctx, options=options)
        return list(built)

    assert sizes(16, 4, 2) == sizes(1024, 64, 8) != []


def recurrent(dropout=0):
    steps = sym.RNN(sym.var("data"), state_size=2, num_layers=2, mode="gru", p=dropout, name="rnn")
    return sym.MakeLoss(sym.square(steps))


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_more_micro_batches_need_no_more_segments(schedule):
    with group("s0"):
        net = sym.Dropout(dense(sym.var("data"), "first"))
    with group("s1"):
        net = sym.SoftmaxOutput(dense(net, "second"), normalization="valid", name="softmax")
    few, many = (segments(bound(net, (0, 1), 2 * m, m, schedule)) for m in (4, 16))
    assert few == many


def test_under_1f1b_memory_does_not_grow_with_the_micro_batches():
    def peak(schedule, count):
        net = dense(sym.var("data"), "wide", 256, "s0")
        net = sym.MakeLoss(sym.sum(dense(sym.tanh(net), "narrow", 1, "s1")))
        options = pl.Options(microbatches=count, schedule=schedule)
        report = pl.cost_report(
            net, {"data": (64 * count, 1)}, group2ctx=stages_on(0, 1), options=options
        )
        return report.to_dict()["devices"]["cpu(1)"]["peak_bytes"]

    assert peak("1f1b", 16) < 1.05 * peak("1f1b", 4)
    assert peak("gpipe", 16) > 2 * peak("gpipe", 4)


def test_a_loss_that_needs_the_whole_batch_first_is_exact_and_pointed_out():
    hidden = dense(dense(sym.var("data"), "first", tag="s0"), "second", tag="s1")
    net = sym.MakeLoss(sym.sqrt(sym.sum(sym.square(hidden))))
    executor = assert_same_step(net, {"data": (4, 3)}, group2ctx=stages_on(0, 1), microbatches=4)
    assert "pipeline_barrier" in findings(executor.report())
    assert [kind for kind, _, _ in tasks_on(executor, 1)] == list("FFFFBBBB")


def test_dropout_draws_the_whole_batchs_mask_so_parts_differ():
    net = sym.MakeLoss(sym.Dropout(sym.var("data")))
    executor = assert_same_step(net, {"data": (4, 64)}, ctx=cpus(0, 1), microbatches=2)
    assert len(np.unique(executor.outputs[0].asnumpy() == 0, axis=0)) == 4


def test_a_fused_rnn_is_split_along_its_second_axis():
    executor = assert_same_step(recurrent(0.5), {"data": (3, 4, 2)}, microbatches=2)
    assert "batch_axis" in findings(executor.report())


def test_a_layout_states_the_batch_axis():
    def report(layout):
        net = sym.MakeLoss(sym.softmax(sym.var("data", __layout__=layout), axis=0))
        return pl.cost_report(net, {"data": (4, 6)}, ctx=cpus(0, 1))

    assert transfers(report("TN"), tensor="data")[0]["shape"] == [4, 3]
    assert "joined_batch" in findings(report("NT"))


def test_time_steps_that_are_joined_end_to_end_are_split_by_example():
    cell = pl.rnn.RNNCell(3, prefix="cell_")
    steps, _ = cell.unroll(2, sym.var("data"), merge_outputs=False)
    labels = sym.reshape(sym.transpose(sym.var("label", shape=(5, 2))), shape=(-1,))
    net = sym.SoftmaxOutput(dense(sym.concat(*steps, dim=0), "fc"), labels, normalization="batch")
    assert_same_step(net, {"data": (5, 2, 3)}, ctx=cpus(0, 1))


def test_the_report_is_of_the_order_that_last_ran():
    options = pl.Options(microbatches=4)
    executor = chain(2).simple_bind(
        pl.cpu(0), group2ctx=stages_on(0, 1), options=options, data=(8, 4)
    )
    executor.forward(is_train=True)
    executor.backward()
    assert executor.report().to_dict()["options"]["schedule"] == "gpipe"
    executor.forward_backward()
    assert executor.report().to_dict()["options"]["schedule"] == "1f1b"
