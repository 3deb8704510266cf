"""Building a published run from its configuration."""

import json

import pytest

from benchmarks import published

ROW = {
    "id": "tiny",
    "timed": "step",
    "family": "llama",
    "dtype": "bfloat16",
    "gpu": "H100-SXM",
    "layers": 4,
    "hidden": 256,
    "heads": 4,
    "ffn": 512,
    "vocab": 127,
    "seq": 128,
    "tp": 2,
    "pp": 2,
    "dp": 2,
    "global_batch": 4,
    "microbatches": 2,
    "gpus_per_node": 4,
    "zero_stage": 1,
    "sequence_parallel": True,
    "flash_attention": True,
}


def test_a_row_needs_no_measurement_and_is_laid_out_as_it_says():
    report = published.report_of(ROW).to_dict()
    assert len(report["devices"]) == 8
    assert {tuple(each["axes"]) for each in report["collectives"]} >= {("data",), ("model",)}
    activations = 4 * 128 * 256 * 2
    assert report["totals"]["between_hosts_bytes"] == pytest.approx(2 * activations, rel=0.01)


def test_a_row_that_cannot_be_built_is_a_miss(capsys):
    row = {**ROW, "family": "cnn", "step_seconds": 1.0}
    assert published.errors_of(row, published.predict(row)) == {"time": float("inf")}
    assert "its family is 'cnn'" in capsys.readouterr().err


def test_without_a_split_sequence_a_layer_has_megatrons_four_all_reduces():
    row = {**ROW, "pp": 1, "dp": 1, "microbatches": 1, "sequence_parallel": False}
    found = published.report_of(row).to_dict()["collectives"]
    activations = 4 * 128 * 256 * 2
    large = [each for each in found if each["bytes"] >= activations]
    assert {each["kind"] for each in large} == {"all_reduce"}
    # The embedding and the head have one each.
    assert sum(each["count"] for each in large) == 4 * ROW["layers"] + 2


def test_the_command_predicts_alone_and_judges_contests(tmp_path, monkeypatch, capsys):
    def printed(rows, *flags):
        (tmp_path / "runs.json").write_text(json.dumps(rows))
        monkeypatch.setattr("sys.argv", ["published", str(tmp_path / "runs.json"), *flags])
        published.main()
        return capsys.readouterr().out

    fast = {**ROW, "id": "fast", "tp": 1, "pp": 1, "dp": 1, "timed": "forward", "contest": "c"}
    slow = {**fast, "id": "slow", "gpu": "T4"}
    first, second = json.loads(printed([fast, slow], "--json"))
    assert list(first) == ["id", "step_seconds", "peak_bytes"]
    assert 0 < first["step_seconds"] < second["step_seconds"]
    table = printed([{**slow, "step_seconds": 2.0}, {**fast, "step_seconds": 2.5}])
    assert "| c | 2 | fast | 25.0% |" in table
