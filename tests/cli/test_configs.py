"""A Hugging Face `config.json` as the command's model."""

import json
from pathlib import Path

import pytest

from placement.cli.main import main
from tests.report.nets import mlp

LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 4,
    "vocab_size": 64,
}
GPT2 = {"model_type": "gpt2", "n_embd": 8, "n_head": 2, "n_layer": 1, "vocab_size": 9}
GPT2 |= {"n_positions": 16}
TABLE, LAYER = 64 * 32, 2 * 32 * 32 + 2 * 32 * 16 + 3 * 32 * 48 + 2 * 32
WEIGHTS = 2 * TABLE + 4 * LAYER + 32
SIZES = "--batch 8 --length 16"
TWO = "--map stage0=gpu:0 --map stage1=gpu:1"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("llama").mkdir()

    def run(command, config=LLAMA, encoding="utf-8"):
        for name in ("config.json", "llama/config.json", "renamed.json"):
            Path(name).write_text(json.dumps(config), encoding)
        status, output, errors = main([*command.split(), "--format=json"]), *capsys.readouterr()
        return json.loads(output) if status == 0 else status, errors

    return run


def weights(report):
    return [device["parameter_bytes"] // 2 for device in report["devices"].values()]


def test_a_step_has_bfloat16_weights_and_float32_state(run):
    report, errors = run(f"report config.json {SIZES} --ctx gpu:0")
    (held,) = (device["peak_bytes_by_kind"] for device in report["devices"].values())
    assert (weights(report), errors) == ([WEIGHTS], "")
    assert held["optimizer_state"] == 3 * 4 * WEIGHTS + 4
    assert "assumed_roles" not in {finding["kind"] for finding in report["findings"]}


def test_fused_attention_keeps_no_scores(run):
    def peak(device):
        report, errors = run(f"report llama --batch 1 --length 2048 --inference --ctx {device}")
        (load,) = report["devices"].values()
        return load["peak_bytes"], errors

    (fused, _), (plain, note), scores = peak("gpu:0"), peak("cpu:0"), 4 * 2048 * 2048 * 2
    assert fused < scores < plain
    assert "attention is not fused, since cuDNN's runs only on GPUs" in note
    assert "no heads 4 wide" in run(f"report llama {SIZES} --inference --ctx gpu:0", GPT2)[1]


def test_a_mesh_alone_shards_the_model(run):
    report, _ = run(f"report llama {SIZES} --ctx gpu:0-7/fsdp=8")
    assert len(report["devices"]) == 8
    assert max(weights(report)) < WEIGHTS / 6
    assert "all_gather" in {each["kind"] for each in report["collectives"]}


@pytest.mark.parametrize(
    ("flags", "counts"),
    [
        (TWO, (2, 2)),
        ("--inference --map s10=gpu:1 --map s9=gpu:0 --layers 3,1", (3, 1)),
        ("--inference --map front=gpu:0 --map back=gpu:1 --layers 4,0", (4, 0)),
    ],
)
def test_groups_share_the_layers_in_order(run, flags, counts):
    report, _ = run(f"report renamed.json {SIZES} {flags}")
    assert weights(report) == [TABLE + counts[0] * LAYER, counts[1] * LAYER + 32 + TABLE]
    largest = report["transfers"][0]
    assert (largest["shape"], largest["dtype"]) == ([8, 16, 32], "bfloat16")


def test_compare_and_plan_take_one_too(run):
    cases = "--case --length 16 --case --length 32"
    compared, _ = run(f"compare llama --inference --batch 8 --ctx gpu:0 {cases}")
    short, long = (case["report"]["devices"]["gpu(0)"] for case in compared["cases"])
    assert 2 * short["flops"] < long["flops"] < 3 * short["flops"]
    planned, _ = run(f"plan llama --inference {SIZES} --devices gpu:0 --time-limit 0.1")
    assert weights(planned) == [WEIGHTS]


def test_what_costs_nothing_changes_nothing(run):
    command = f"report config.json {SIZES} --inference --ctx gpu:0"
    other = {"novel": [1], "rope_scaling": {"rope_type": "yarn"}, "num_experts": None}
    other |= {"hidden_size": 32.0}
    assert run(command, LLAMA | other, "utf-16") == run(command)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": None}, "'model_type' is missing"),
        ({"model_type": "qwen3_moe"}, "'model_type' is 'qwen3_moe'; expected one of"),
        ({"num_local_experts": 8}, "the decoder has no mixture of experts"),
        ({"quantization_config": {"bits": 4}}, "the decoder has no quantised weights"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "'architectures' is"),
        ({"vocab_size": None}, "'vocab_size' is missing"),
        ({"hidden_size": 32.5}, "'hidden_size' is 32.5"),
        ({"hidden_size": -1}, "'hidden_size' is -1"),
    ],
)
def test_a_model_that_would_be_mispriced_is_refused(run, changes, message):
    status, errors = run(f"plan renamed.json {SIZES} --devices gpu:0-7", LLAMA | changes)
    assert (status, message in errors) == (2, True), errors


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("report renamed.json", "--batch is missing"),
        ("report llama --batch 8 --length 0", "--length is 0"),
        ("report llama --batch 4000000 --length 4096", "counts sequences, not tokens"),
        ("report llama --batch 1 --length 17", "'n_positions', 16"),
        ("report llama --shape data=8,16", "--shape is for symbols, but 'llama' gives a model"),
        (f"plan llama {SIZES} --devices gpu:0 -o out.json", "--output is for symbols"),
        (f"report net-symbol.json {SIZES}", "but 'net-symbol.json' gives a symbol"),
        ("report net --length 0", "--length is for model configurations"),
        (f"report absent.json {SIZES}", "Cannot read 'absent.json': No such file"),
        (f"report llama {SIZES} {TWO}", "--map names 2 groups, but the model has 1"),
        (f"report llama {SIZES} {TWO} --layers 1,1", "add up to the model's 1"),
        (f"report llama {SIZES} {TWO} --layers 1", "a count for each group"),
        (f"report llama {SIZES} --layers 1", "a count for each group"),
    ],
)
def test_mistakes(run, command, message):
    mlp().save("net-symbol.json")
    status, errors = run(command, GPT2)
    assert (status, message in errors) == (2, True), errors
