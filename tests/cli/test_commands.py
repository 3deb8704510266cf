import itertools
import json
import sys

import pytest
from jax import P

import placement as pl
from placement.cli import probes
from placement.cli.main import main
from tests.report.nets import mlp, mlp_report

MODEL = ["net-symbol.json", "--shape", "data=64,784"]
TWO = ["--map", "front=gpu:0", "--map", "back=gpu:1"]
ONE = ["--map", "front=gpu:0", "--map", "back=gpu:0"]

FUNCTION = """\
import jax, placement as pl

def loss(params, x):
    with pl.AttrScope(ctx_group="front"):
        x = x @ params[0]
    with pl.AttrScope(ctx_group="back"):
        return (x @ params[1]).mean()

def example():
    square = jax.ShapeDtypeStruct((8, 8), "float32")
    step = pl.value_and_grad(loss, options=pl.Options(schedule="gpipe"))
    return step, ([square, square], square)
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    mlp().save("net-symbol.json")
    (tmp_path / "model.py").write_text(FUNCTION)

    def run(*arguments):
        return main(arguments), *capsys.readouterr()

    return run


def test_flags_reach_the_options_the_replicas_and_the_topology(run):
    flags = "--microbatches 2 --schedule gpipe --recompute stage --memory-limit 1GiB --format json"
    places = "--map front=gpu:0-1 --map back=gpu:2,gpu(3) --topology h100-nvlink"
    _, output, _ = run("report", *MODEL, *flags.split(), *places.split())
    expected = mlp_report(
        group2ctx={"front": [pl.gpu(0), pl.gpu(1)], "back": [pl.gpu(2), pl.gpu(3)]},
        options=pl.Options(microbatches=2, schedule="gpipe", recompute="stage", memory_limit=2**30),
        topology="h100-nvlink",
    )
    assert json.loads(output) == expected.to_dict()


def test_flags_add_to_a_functions_own_options(run):
    _, output, _ = run("report", "model.py:example", *TWO, "--microbatches=2", "--format=json")
    options = json.loads(output)["options"]
    assert (options["microbatches"], options["schedule"]) == (2, "gpipe")


def test_flags_make_meshes_and_shardings(run):
    places = "--map front=gpu:0-3/fsdp=2,model=2 --ctx gpu:0-1@1/data=2 --map back=GPU4,gpu(5)/a=2"
    flags = "--sharding fc1_weight=None,fsdp+model --format json"
    _, output, _ = run("report", *MODEL, *flags.split(), *places.split())
    gpus = [pl.gpu(number) for number in range(6)]
    expected = mlp_report(
        ctx=pl.Mesh([pl.gpu(0, process=1), pl.gpu(1, process=1)], data=2),
        group2ctx={"front": pl.Mesh(gpus[:4], fsdp=2, model=2), "back": pl.Mesh(gpus[4:], a=2)},
        options=pl.Options(shardings={"fc1_weight": P(None, ("fsdp", "model"))}),
    )
    assert json.loads(output) == expected.to_dict()


def test_each_case_has_its_own_mesh_and_options(run):
    cases = "--case --ctx gpu:0-1/data=2 --shard-optimizer --case --ctx gpu:0-3/model=4"
    _, output, _ = run("compare", "model.py:example", "--format=json", *cases.split())
    reports = [case["report"] for case in json.loads(output)["cases"]]
    found = [(len(each["devices"]), each["options"]["shard_optimizer"]) for each in reports]
    assert found == [(2, True), (4, None)]


def test_offloading_is_reported_and_compared(run):
    cases = "--case --case --offload parameters,activations"
    _, output, _ = run("compare", *MODEL, *ONE, "--format=json", *cases.split())
    kept, offloaded = (case["report"] for case in json.loads(output)["cases"])
    assert offloaded["options"]["offload"] == ["parameters", "activations"]
    assert offloaded["offload"]["fetched_bytes"] > kept["offload"]["fetched_bytes"] == 0
    status, _, error = run("report", *MODEL, "--offload", "weights")
    assert status and "offload is 'weights'; expected one of" in error


def test_a_budget_fails_only_when_it_is_passed(run):
    peak = mlp_report().to_dict()["devices"]["gpu(0)"]["peak_bytes"]
    assert run("report", *MODEL, *TWO, "--max-bytes=64KiB", f"--max-memory={peak}")[::2] == (0, "")
    assert run("report", *MODEL, *ONE, "--max-bytes=0")[0] == 0
    for budget, reason in (("bytes=65535", "a step moves"), (f"memory={peak - 1}", "gpu(0) peaks")):
        status, output, error = run("report", *MODEL, *TWO, f"--max-{budget}", "--format=json")
        assert (status, json.loads(output)["format"], error.count("\n")) == (1, 1, 1)
        assert reason in error


def test_compare_sets_the_reports_side_by_side(run):
    command = "compare", *MODEL, "--case", *TWO, "--case", *ONE
    assert run(*command)[1].startswith("Case 2 is the fastest")
    first, second = json.loads(run(*command, "--format", "json")[1])["cases"]
    assert first == {"case": " ".join(TWO), "report": mlp_report().to_dict()}
    assert second["report"]["totals"]["bytes"] == 0


def test_compare_does_not_choose_what_does_not_fit(run):
    huge = "net-symbol.json", "--shape", "data=1,30000000", "--topology"
    _, output, _ = run("compare", *TWO, "--case", *huge, "v100-pcie", "--case", *huge, "a100-pcie")
    assert output.startswith("Case 2 is the fastest of those that fit")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["compare", *MODEL, "--case", *TWO], "nothing to compare"),
        (["compare", "--case", *MODEL, "--case"], "In case 2: no model"),
        (["compare", *MODEL, "--case", "--case", "--cuts"], "In case 2: unrecognized"),
        (["report", *MODEL, "--max-bytes", "much"], "--max-bytes is 'much'"),
        (["report", *MODEL, "--map", "front=gpu:3-1"], "Write gpu:1-3"),
        (["report", *MODEL, "--map", "front=gpu:0-3/data=3"], "'front': A mesh of 4 devices has"),
        (["report", *MODEL, "--map", "front=gpu:0-3/data"], "'data' is not an axis with its size"),
        (["report", *MODEL, "--map", "front=gpu:0-3,data=4"], "Write a mesh like"),
        (["report", *MODEL, "--ctx", "gpu:0-3/data=2,data=2"], "names the axis 'data' twice"),
        (["report", *MODEL, "--sharding", "fc1_weight=model;"], "'model;' is not a spec"),
        (["report", *MODEL, "--shard-optimizer"], "A symbol's report has no optimiser"),
        (["report", *MODEL, "--topology", "lab.toml"], "neither a file nor"),
        (["report", *MODEL, "--timed", "--ctx", "tpu:0"], "no tpu(0) here"),
        (["calibrate", "-o", "model.py"], "--force"),
        (["calibrate", "-o", "absent/lab.toml"], "folder that exists"),
    ],
)
def test_mistakes(run, arguments, message):
    status, output, error = run(*arguments)
    assert (status, output) == (2, "")
    assert message in error


def test_calibrate_writes_a_topology_that_a_report_takes(run, monkeypatch):
    every = probes._probes
    monkeypatch.setattr(probes, "_probes", lambda pair: itertools.islice(every(pair), 2))
    monkeypatch.setattr(probes, "_ROUNDS", 1)
    assert run("calibrate")[0] == 0
    assert "calibrated (measured on" in run("report", *MODEL, "--topology", "topology.toml")[1]


def test_a_group_on_another_host_pays_for_the_network(run):
    def seconds(device):
        places = "--map", "front=gpu:0", "--map", f"back={device}"
        return json.loads(run("report", *MODEL, *places, "--format=json")[1])["step_seconds"]

    assert seconds("gpu(0, process=1)") > seconds("gpu:1")


@pytest.mark.parametrize(
    "flags",
    [
        ["plan", "--devices", "gpu:0-999999999999"],
        ["report", "--ctx", "gpu:0-999999999999"],
        ["report", "--map", "front=cpu:0,gpu:1-999999999999"],
    ],
)
def test_a_range_of_too_many_devices_is_refused_before_it_is_expanded(run, flags):
    status, _, errors = run(flags[0], *MODEL, *flags[1:])
    assert status == 2
    assert "has 1,000,000,000,000 devices; the limit is 65,536" in " ".join(errors.split())
