import importlib.metadata
import json
import os
import subprocess
import sys

import pytest

import placement as pl
from placement.cli.main import main
from tests.report.nets import mlp, mlp_report

MAPS = ["--map", "front=gpu:0", "--map", "back=gpu:1"]
PLACED = ["--shape", "data=64,784", *MAPS]

MODELS = """\
import placement as pl
from widths import WIDTH

print("loading")

def untagged():
    net = pl.sym.FullyConnected(pl.sym.Variable("data"), num_hidden=WIDTH, name="fc1")
    return pl.sym.FullyConnected(net, num_hidden=2, name="fc2")

def broken():
    return 1 / 0

def quits():
    raise SystemExit(0)

def needs(width):
    pass

def number():
    return 3

if __name__ == "__main__":
    raise RuntimeError("not to be run as a script")
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    mlp().save("net-symbol.json")
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "models.py").write_text(MODELS)
    (tmp_path / "code" / "widths.py").write_text("WIDTH = 5")
    (tmp_path / "typo.py").write_text("\ndef build(:")
    (tmp_path / "half.json").write_text('{"nodes": [')
    yield
    sys.modules.pop("widths", None)


@pytest.fixture
def report(capsys):
    def run(*arguments):
        status = main(["report", *arguments, "--format", "json"])
        out, err = capsys.readouterr()
        assert status == 0, err
        return json.loads(out)

    return run


def command(*arguments, **keywords):
    keywords = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **keywords}
    return subprocess.run([sys.executable, "-m", "placement", *arguments], **keywords)


def crossings(report):
    return [(each["tensor"], each["src"], each["dst"]) for each in report["transfers"]]


def test_text_is_the_printed_report(capsys):
    assert main(["report", "net-symbol.json", *PLACED]) == 0
    assert capsys.readouterr() == (f"{mlp_report()}\n", "")


@pytest.mark.parametrize(
    ("model", "shape", "device"),
    [
        ("net-symbol.json", "64,784", "gpu:1"),
        ("net", "(64, 784)", "gpu(1)"),
        ("./net", "64x784", "GPU1"),
        ("net", " [64, 784,] ", " gpu : 1"),
    ],
)
def test_spellings(report, model, shape, device):
    given = report(model, f"--shape=data={shape}", "--map=front=gpu:0", f"--map=back={device}")
    assert given == mlp_report().to_dict()


def test_inference_and_types(report):
    expected = mlp_report(grad_req="null", dtypes={"data": "float16"}).to_dict()
    assert report("net", *PLACED, "--inference", "--dtype", "data=float16") == expected
    assert expected["totals"]["bytes"] == 64 * 128 * 2


def test_a_function_in_a_file_is_cut(report):
    stages = ["--cut", "fc1", "--map", "stage0=gpu:0", "--map", "stage1=gpu:1"]
    result = report("code/models.py:untagged", "--shape", "data=4,3", *stages)
    assert result["totals"]["gpu_to_gpu_bytes"] == 2 * 4 * 5 * 4


def test_a_list_as_ctx_replicates_an_untagged_model(report):
    found = report("code/models.py:untagged", "--shape", "data=4,3", "--ctx", "gpu:0-1")
    assert list(found["devices"]) == ["gpu(0)", "gpu(1)"]
    assert "reduce" in {transfer["phase"] for transfer in found["transfers"]}


def test_ctx_holds_untagged_inputs_and_grad_asks_for_their_gradients(report):
    first = pl.sym.Variable("data", ctx_group="front")
    pl.sym.FullyConnected(first, num_hidden=2, ctx_group="back").save("tagged.json")
    there, back = ("data", "gpu(0)", "gpu(1)"), ("data", "gpu(1)", "gpu(0)")
    assert crossings(report("tagged.json", *PLACED))[:1] == [there]
    assert back not in crossings(report("tagged.json", *PLACED))
    asked = report("tagged.json", *PLACED, "--grad", "data")
    assert back in crossings(asked)
    assert asked["devices"]["gpu(1)"]["flops"] >= 3 * 2 * 64 * 784 * 2  # The weight's too.
    untagged = report("code/models.py:untagged", "--shape", "data=4,3", "--ctx", "gpu:5")
    assert list(untagged["devices"]) == ["gpu(5)"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "required: MODEL"),
        (["net", "--shapes", "data=1"], "unrecognized arguments"),
        (["net", *PLACED, "--format", "xml"], "invalid choice"),
        (["net", *PLACED, "--inference", "--grad", "data"], "not allowed with"),
        (["missing.json"], "No such file"),
        (["half.json"], "'half.json'"),
        (["code"], "'code'"),
        (["net", *MAPS], "'data'"),
        (["net", "--shape", "64,784"], "as in --shape data=64,784"),
        (["net", "--shape", "data=64,-1"], "not a shape"),
        (["net", "--shape", "data=64,,784"], "not a shape"),
        (["net", "--shape", "dta=64,784"], "Did you mean 'data'"),
        (["net", *PLACED, "--shape", "data=1,2"], "twice"),
        (["net", *PLACED, "--shape", "fc1_weight=3,3"], "fc1"),
        (["net", *PLACED, "--dtype", "data=float7"], "float7"),
        (["net", *PLACED, "--grad", "dta"], "Did you mean 'data'"),
        (["net", *PLACED, "--ctx", "\x1b[2J"], "not a device"),
        (["net", *PLACED, "\x1b[2J"], "unrecognized"),
        (["net", *PLACED, "--cut", "fc1"], "already has groups"),
        (["net", *PLACED[:4]], "Map 'back' to a device"),
        (["net", "--map", "front=gpo:0"], "'gpo'"),
        (["code/models.py"], "name the function"),
        (["absent.py:build"], "No such file"),
        (["typo.py:build"], "line 2"),
        (["code/models.py:untaged"], "Did you mean 'untagged'"),
        (["code/models.py:WIDTH"], "expected a function"),
        (["code/models.py:broken"], "line 11: ZeroDivisionError"),
        (["code/models.py:quits"], "SystemExit"),
        (["code/models.py:needs"], "'width'"),
        (["code/models.py:number"], "expected a Symbol"),
        (["code/models.py:untagged", "--cut", "fc11"], "Did you mean 'fc1'"),
    ],
)
def test_an_error_is_one_message_and_status_2(capsys, arguments, message):
    assert main(["report", *arguments]) == 2
    out, err = capsys.readouterr()
    (line,) = err.removeprefix("loading\n").splitlines()
    assert out == ""
    assert line.startswith("placement: error: ")
    assert message in line
    assert line.isprintable()


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"placement {importlib.metadata.version('jax-placement')}\n"


def test_the_process_exits_with_status_2():
    result = command()
    assert (result.returncode, result.stdout, result.stderr.count(b"\n")) == (2, b"", 1)


def test_an_ascii_terminal():
    mlp("層").save("net-symbol.json")
    result = command("report", "net", *PLACED, env={**os.environ, "PYTHONIOENCODING": "ascii"})
    assert (result.returncode, result.stderr) == (0, b"")
    assert b"\\u5c64_output" in result.stdout
    assert b"--------" in result.stdout


def test_a_closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        result = command("report", "net", *PLACED, stdout=pipe)
    assert (result.returncode, result.stderr) == (0, b"")


def test_resnet18_over_four_gpus(report, real_models):
    path = real_models / "resnet18_v1_gluon-symbol.json"
    net = pl.sym.load(path)
    outputs = net.get_internals().list_outputs()
    cuts = [next(n for n in outputs if f"stage{i}_activation1" in n) for i in (1, 2, 3)]
    result = report(
        str(path),
        "--shape=data=64,3,224,224",
        *(f"--cut={name}" for name in cuts),
        *(f"--map=stage{i}=gpu:{i}" for i in range(4)),
    )
    shapes = [[64, 64, 56, 56], [64, 128, 28, 28], [64, 256, 14, 14]]
    assert [(each["tensor"], each["shape"]) for each in result["transfers"]] == [
        pair for pair in zip(cuts, shapes, strict=True) for _ in ("forward", "backward")
    ]
    devices = result["devices"].values()
    # The published counts: 11,689,512 weights, and 1.8 G multiply-adds an image going forward.
    moving_statistics = 9600
    assert sum(each["parameter_bytes"] for each in devices) == 4 * (11_689_512 + moving_statistics)
    assert sum(each["flops"] for each in devices) == pytest.approx(64 * 3 * 2 * 1.8e9, rel=0.05)
