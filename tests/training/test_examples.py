import re
import runpy
from pathlib import Path

EXAMPLES = Path(__file__).parent.parent.parent / "examples"


def figures(name, measure, capsys):
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return [float(each) for each in re.findall(rf"\n{measure} (\S+)", capsys.readouterr().out)]


def test_the_character_lstm_learns(capsys):
    learned, counted = figures("char_lstm.py", "perplexity", capsys)
    assert learned < 9 < 20 < counted


def test_the_matrix_factorisation_learns(capsys):
    (error,) = figures("matrix_factorisation.py", "rmse", capsys)
    assert 0.1 < error < 0.15
