"""Files that the first release wrote still open, and mean what they did."""

import json
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest

import placement as pl
from tests.formats import samples

HERE = Path(__file__).parent


def keys(data, path=()):
    """Each path of keys through some JSON, with the type at its end."""
    if isinstance(data, dict):
        return {key for name, value in data.items() for key in keys(value, (*path, name))}
    if isinstance(data, list):
        return {key for value in data for key in keys(value, path)}
    return {(*path, float if type(data) is int else type(data))}


def test_the_symbol_opens_with_its_tags():
    net = pl.sym.load(HERE / "run-symbol.json")
    assert net.infer_shape(**samples.SHAPES) == samples.model().infer_shape(**samples.SHAPES)
    tags = {name: attributes["__ctx_group__"] for name, attributes in net.attr_dict().items()}
    assert (tags["fc1"], tags["norm_moving_mean"], tags["fc2"]) == ("front", "front", "back")


@pytest.mark.parametrize("name", ["arrays.params", "arrays.safetensors"])
def test_the_arrays_open(name):
    loaded, expected = pl.nd.load(HERE / name), samples.arrays()
    assert loaded.keys() == expected.keys()
    for key, array in loaded.items():
        np.testing.assert_array_equal(array.asnumpy(), expected[key], strict=True)


def test_the_checkpoint_resumes_as_the_unbroken_run_went_on(tmp_path):
    for file in HERE.glob("run-*"):
        shutil.copy(file, tmp_path)
    module = pl.mod.Module.load(str(tmp_path / "run"), 1, load_optimizer_states=True)
    module.fit(samples.batches(), begin_epoch=1, num_epoch=2, **samples.TRAINING)
    _, *expected = pl.model.load_checkpoint(str(tmp_path / "run"), 2)
    for got, wanted in zip(module.get_params(), expected, strict=True):
        assert got.keys() == wanted.keys() != set()
        for name, array in got.items():
            np.testing.assert_allclose(array.asnumpy(), wanted[name].asnumpy(), atol=1e-4)


def test_the_topology_opens_with_every_figure(tmp_path):
    pl.Topology.load(HERE / "topology.toml").save(tmp_path / "again.toml")
    old, new = (
        tomllib.loads(f.read_text()) for f in (HERE / "topology.toml", tmp_path / "again.toml")
    )
    assert new == old


def test_a_report_keeps_its_keys_and_its_bytes():
    old = json.loads((HERE / "report.json").read_text())
    new = json.loads(json.dumps(samples.report(HERE / "topology.toml")))
    assert keys(old) <= keys(new)
    assert new["format"] == old["format"]
    assert old["totals"].items() <= new["totals"].items()


def test_a_comparison_keeps_its_keys(capsys):
    samples.compare(HERE / "run-symbol.json")
    old = json.loads((HERE / "comparison.json").read_text())
    assert keys(old) <= keys(json.loads(capsys.readouterr().out))
