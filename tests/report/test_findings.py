import runpy

import pytest

import placement as pl
from placement.compiler.plan import Plan
from tests.cost.machines import ACTIVATION, WIDTH, chain, dense, findings, machine, report
from tests.paths import ROOT

SLOW_LINK = {"bandwidth": ACTIVATION}


@pytest.mark.parametrize("preset", ["v100-pcie", "a100-pcie", "h100-nvlink"])
def test_splitting_every_convolution_is_slower_than_one_cut(preset):
    example = runpy.run_path(str(ROOT / "examples" / "convnet.py"))
    split, cut = (
        pl.cost_report(
            example[name](),
            example["SHAPES"],
            ctx=pl.gpu(0),
            group2ctx={group: pl.gpu(number) for number, group in enumerate(groups)},
            topology=preset,
        )
        for name, groups in (
            ("filters_split", ("left", "right")),
            ("cut_once", ("stage0", "stage1")),
        )
    )
    assert split.step_seconds > cut.step_seconds


def test_a_slow_split_names_the_tensors_that_cross():
    message = findings(report(chain(0, 1), machine(link=SLOW_LINK)))["slower_than_one_device"]
    assert "1.50 times as slow as gpu(0) alone: 3.00 s against 2.00 s" in message
    assert "'fc0_output' (32.0 KiB, 1.00 s)" in message
    assert "slower_than_one_device" not in findings(report(chain(0, 1), machine()))


def test_a_slow_split_is_excused_when_one_device_is_too_small():
    peaks = report(chain(0, 0, 1, 1), machine()).to_dict()["devices"].values()
    room = max(each["peak_bytes"] for each in peaks)
    fitting = findings(report(chain(0, 0, 1, 1), machine(link=SLOW_LINK, memory_bytes=room)))
    assert "But one device would need" in fitting["slower_than_one_device"]
    assert "out_of_memory" not in fitting
    over = findings(report(chain(0, 0, 1, 1), machine(link=SLOW_LINK, memory_bytes=room - 1)))
    assert next(iter(over)) == "out_of_memory"


@pytest.mark.parametrize(("readers", "fix"), [([1], "so tag it"), ([0, 1], "Several devices")])
def test_a_weight_that_crosses(readers, fix):
    net, weight = pl.sym.Variable("data"), pl.sym.Variable("far_weight", ctx_group="0")
    for reader in readers:
        net = pl.sym.FullyConnected(
            net, weight, num_hidden=WIDTH, no_bias=True, ctx_group=str(reader)
        )
    topology = machine(link=SLOW_LINK)
    message = findings(report(net, topology, train=True))["weight_crosses"]
    assert "'far_weight' crosses from gpu(0) to gpu(1)" in message
    assert "128 KiB and takes 4.00 s" in message
    assert fix in message
    assert "weight_crosses" not in findings(report(net, topology))


def test_a_weight_that_many_devices_read_is_one_finding():
    net, weight = pl.sym.Variable("data"), pl.sym.Variable("far_weight", ctx_group="0")
    for reader in "1234":
        net = pl.sym.FullyConnected(net, weight, num_hidden=WIDTH, no_bias=True, ctx_group=reader)
    found = report(net, machine(), train=True).to_dict()["findings"]
    (message,) = [each["message"] for each in found if each["kind"] == "weight_crosses"]
    assert "to gpu(1..4) at every step, which moves 512 KiB" in message


def test_idle_devices_are_told_what_microbatches_give():
    message = findings(report(chain(0, 1, 2, 3), machine()))["idle_device"]
    assert "idles 75% of the time. With 8 micro-batches a step would take about 1.38 s" in message
    assert "idle_device" not in findings(report(chain(0, 1, 2, 3), machine(), microbatches=8))


def test_microbatches_are_not_promised_where_they_fail():
    assert "share their cores" in findings(report(chain(0, 1), machine(cores=4)))["idle_device"]
    mixing = dense(pl.sym.softmax(chain(0), axis=0), 1)
    message = findings(report(mixing, machine()))["idle_device"]
    assert "With 8" not in message and "wait for each other, because softmax" in message


def test_no_more_microbatches_are_advised_than_the_batch_has_rows():
    def advice(rows):
        gpus = {str(number): pl.gpu(number) for number in range(4)}
        settings = {"ctx": pl.gpu(0), "group2ctx": gpus, "grad_req": "null", "topology": machine()}
        return findings(pl.cost_report(chain(0, 1, 2, 3), {"data": (rows, WIDTH)}, **settings))

    assert "With 3 micro-batches" in advice(3)["idle_device"]
    assert "too few rows" in advice(1)["idle_device"]


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize(
    "topology",
    [
        machine(),
        machine(link={"bandwidth": 2 * ACTIVATION}),
        machine(link={"bandwidth": ACTIVATION, "shared": True}),
        machine({"run_seconds": 0.1}),
        machine(launch_seconds=0.1),
    ],
)
def test_the_estimates_of_other_ways_are_near_their_plans(topology, train):
    net = chain(0, 1, 2, 3)
    given = report(net, topology, train)
    alone, piped = (
        report(chain(0, 0, 0, 0), topology, train),
        report(net, topology, train, microbatches=8),
    )
    assert given.to_dict()["single_device_seconds"] == pytest.approx(alone.step_seconds, rel=0.05)
    estimate = given._forecast.seconds_with_microbatches(8)
    assert estimate == pytest.approx(piped.step_seconds, rel=0.25)


def test_a_report_builds_one_plan_however_it_is_read(monkeypatch):
    built, build = [], Plan.__init__
    monkeypatch.setattr(Plan, "__init__", lambda *a, **k: built.append(build(*a, **k)))
    given = report(chain(0, 1, 2, 3), machine(link=SLOW_LINK), train=True)
    planned = len(built)
    assert {"idle_device", "slower_than_one_device"} <= set(findings(given))
    assert "alone" in str(given) and "alone" in given.to_html()
    assert len(built) == planned <= 2  # The second is the first, with XLA's figures filled in.


def test_people_are_not_told_that_all_is_well():
    given = report(chain(0, 1), machine())
    assert "not the bottleneck" in findings(given)["not_dispatch_bound"]
    assert "bottleneck" not in str(given) + given.to_html()


def test_dispatch_is_or_is_not_the_bottleneck():
    assert "will not help" in findings(report(chain(0, 1), machine()))["not_dispatch_bound"]
    assert "dispatch_bound" in findings(report(chain(0, 1), machine({"run_seconds": 5})))
    assert set(findings(report(chain(0, 0), machine()))) == {"assumed_roles"}


@pytest.mark.parametrize(
    ("latency", "first"), [(0.15, "idle_device"), (10, "slower_than_one_device")]
)
def test_the_most_costly_finding_is_first(latency, first):
    found = findings(report(chain(0, 1), machine(link={"latency_seconds": latency})))
    assert {"idle_device", "slower_than_one_device"} <= set(found)
    assert next(iter(found)) == first
