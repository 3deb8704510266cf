"""The first release's manual, examples and command lines still work, unedited.

Code that today's manual or examples still have is run with them, and not again here. What a page
printed is not compared, since a report's layout and its estimates may change.
"""

import json
import re
import runpy
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

from placement.cli.main import _parser
from tests.libraries import nnx_or_skip
from tests.manual import BLOCK, as_run, run_block, runnable
from tests.mxnet.symbol.conftest import fresh_names_and_operators  # noqa: F401
from tests.paths import ROOT

_, *SECTIONS = re.split(
    r"^## (\S+)\n", Path(__file__).with_name("code-0.1.md").read_text("utf-8"), flags=re.MULTILINE
)
BLOCKS = {
    name: list(BLOCK.finditer(text))
    for name, text in zip(SECTIONS[::2], SECTIONS[1::2], strict=True)
}
EXAMPLES = {name: each[0]["code"] for name, each in BLOCKS.items() if name.endswith(".py")}

STEP = "--shape=x --dtype=x --inference --topology=x --map=x --format=text --format=json"
PLACING = (
    f"{STEP} --cut=x --grad=x --ctx=x --microbatches=2 --memory-limit=x --timed --schedule=gpipe "
    "--schedule=1f1b --schedule=interleaved --schedule=zero_bubble --recompute=mirror "
    "--recompute=sqrt --recompute=stage"
)
COMMANDS = {
    "report": f"x {PLACING} --max-bytes=x --max-memory=x --format=html --format=trace -o x "
    "--output=x",
    "compare": f"{PLACING} --case x",
    "plan": f"x --devices=x {STEP} --memory=x --optimizer=sgd --optimizer=momentum -o x --output=x "
    "--optimizer=adam --groups-only --max-microbatches=2 --time-limit=0.5 --seed=1",
    "calibrate": "-o x --output=x --force",
    "launch": "-n 2 --processes=2 x y",
}


def is_current(name):
    """Whether today's file has the same code, or for a page, starts with it."""
    today = ROOT / name
    if not today.exists() or name in EXAMPLES:
        return today.exists() and today.read_text("utf-8") == EXAMPLES[name]
    old = list(map(as_run, BLOCKS[name]))
    uses_current = all(is_current(each) for each in EXAMPLES if each in str(old))
    return uses_current and list(map(as_run, runnable(today)))[: len(old)] == old


OUTDATED = [name for name in BLOCKS if not is_current(name)]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("examples").mkdir()
    for name, code in EXAMPLES.items():
        Path(name).write_text(code, "utf-8")


@pytest.mark.parametrize("page", [name for name in OUTDATED if name not in EXAMPLES])
def test_a_page_runs(page):
    names = {"__name__": "__main__"}
    assert BLOCKS[page]
    for block in BLOCKS[page]:
        run_block(page, block, names)


@pytest.mark.parametrize("name", [name for name in OUTDATED if name in EXAMPLES])
def test_an_example_runs_and_its_loss_falls(name, monkeypatch, capsys):
    if "nnx" in name:
        nnx_or_skip()
    monkeypatch.setattr(sys, "argv", [name, *(tiny_gpt2() if "gpt2" in name else ())])
    runpy.run_path(name, run_name="__main__")
    output = capsys.readouterr().out
    losses = [float(loss) for loss in re.findall(r"step +\d+: loss (\S+)", output)]
    assert losses[-1] < losses[0] if "loss {" in EXAMPLES[name] else output


def tiny_gpt2():
    """The example's arguments for a model that needs no download."""
    example, rng = runpy.run_path("examples/gpt2.py"), np.random.default_rng(0)
    sizes = {"n_layer": 4, "n_head": 1, "n_embd": 4, "n_positions": 16, "vocab_size": 3}
    shapes = jax.tree.leaves_with_path(example["parameter_shapes"](example["Config"](**sizes)))
    arrays = {
        jax.tree_util.keystr(path, simple=True, separator="."): rng.random(leaf.shape, "float32")
        for path, leaf in shapes
    }
    tokenizer = {
        "model": {"type": "WordLevel", "vocab": {"a": 0, "of": 1, "one": 2}, "unk_token": "a"},
        "pre_tokenizer": {"type": "WhitespaceSplit"},
    }
    save_file(arrays, "model.safetensors")
    Path("config.json").write_text(json.dumps(sizes))
    Path("tokenizer.json").write_text(json.dumps(tokenizer))
    return ".", "--prompt", "one of", "--tokens", "2", "--steps", "3"


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_and_choice_is_still_accepted(command):
    assert callable(_parser().parse_args([command, *COMMANDS[command].split()]).run)
