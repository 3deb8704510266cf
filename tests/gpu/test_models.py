"""The examples and the conformance models, compiled for H100s."""

import runpy
import sys

import pytest

import placement as pl
from placement.devices import Replicas
from placement.ir.rewrite import moved
from placement.program import Program
from tests import corpus
from tests.libraries import nnx_or_skip
from tests.paths import ROOT

EXAMPLES = (
    "bucketing_lstm char_lstm convnet digits equinox_mlp flax_nnx lstm matrix_factorisation mlp"
)
# A model in an older spelling is the same graph again.
MODELS = [c for c in corpus.models() if c.name != "group_missing" and "legacy" not in c.name]


class Found(BaseException):
    """Ends an example, at the first model that it trains."""


def assert_compiles(report):
    estimated, compiled = report.to_dict(), report.on("h100-nvlink").compiled().to_dict()
    assert (estimated["basis"], compiled["basis"]) == ("estimated", "compiled")
    assert compiled["transfers"] == estimated["transfers"]
    assert compiled["devices"].keys() == estimated["devices"].keys()


def on_gpus(place):
    if isinstance(place, Replicas):
        return Replicas(tuple(map(on_gpus, place.members)), place.shares)
    return pl.gpu(place.device_id)


def assert_compiles_on_gpus(source):
    assert_compiles(Program(source.but(moved(source.graph, on_gpus))).report())


@pytest.mark.parametrize("name", EXAMPLES.split())
def test_an_example(name, monkeypatch):
    if "nnx" in name:
        nnx_or_skip()

    def stop(program, plan=Program.plan):
        if program.source.graph.has_backward:
            raise Found(program.source)
        return plan(program)

    with monkeypatch.context() as patch, pytest.raises(Found) as found:
        patch.setattr(Program, "plan", stop)
        patch.setattr(sys, "argv", [name])
        runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    assert_compiles_on_gpus(*found.value.args)


def test_the_decoders_example():
    step, arguments = runpy.run_path(str(ROOT / "examples" / "decoder.py"))["example"]()
    assert_compiles_on_gpus(step.report(*arguments)._forecast.source)


@pytest.mark.parametrize("case", MODELS, ids=repr)
def test_a_conformance_model(case):
    assert_compiles(pl.cost_report(case.load_symbol(), **case.settings(pl.gpu)))
