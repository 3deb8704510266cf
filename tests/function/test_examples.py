"""The examples that place JAX functions."""

import re
import runpy

import pytest

from tests.libraries import nnx_or_skip
from tests.paths import ROOT

EXAMPLES = ROOT / "examples"


def losses(output):
    return [float(loss) for loss in re.findall(r"step +\d+: loss (\S+)", output)]


@pytest.mark.parametrize("name", ["flax_nnx.py", "equinox_mlp.py"])
def test_the_short_examples_learn_and_send_one_activation_each_way(name, capsys):
    if "nnx" in name:
        nnx_or_skip()
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    output = capsys.readouterr().out
    assert losses(output)[-1] < losses(output)[0] / 5
    moved = int(re.search(r"\((\S+) bytes\)", output)[1].replace(",", ""))
    assert 0 <= moved - 2 * 32 * 64 * 4 < 64


def test_the_first_example_in_the_docs(capsys):
    page = (EXAMPLES.parent / "docs" / "functions.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})
    assert "front/tanh" in capsys.readouterr().out
