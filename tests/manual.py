"""Follow a page of the manual to the letter: `python -m tests.manual PAGE`.

A page's blocks run in order, in one namespace and an empty folder that has `examples`. Of a shell
block, only the `placement` commands run. A `text` block straight after a Python block, or what
follows the command in a `console` block, is the output, with `...` for anything. A block is left
out if the line before it is `<!-- not run: the reason -->`.
"""

import contextlib
import doctest
import io
import re
import shlex
import sys
from pathlib import Path

BLOCK = re.compile(
    r"^(?P<skip><!-- not run: [^\n]+ -->\n+)?```(?P<language>\w*)\n(?P<code>.*?)^```\n"
    r"(?:\n```text\n(?P<output>.*?)^```\n)?",
    re.DOTALL | re.MULTILINE,
)


def runnable(page):
    blocks = BLOCK.finditer(page.read_text(encoding="utf-8"))
    return [b for b in blocks if b["language"] in ("python", "sh", "console") and not b["skip"]]


def run_commands(lines):
    for line in lines:
        if line.startswith("placement "):
            from placement.cli.main import main  # Only now, so as to do nothing for the page.

            assert main(shlex.split(line)[1:]) == 0, line


def as_run(block):
    """A block's Python, or the commands of it that are run."""
    if block["language"] == "python":
        return block["code"]
    lines = block["code"].replace("\\\n", "").removeprefix("$ ").splitlines()
    return [line for line in lines if line.startswith("placement ")]


def run_block(page, block, names):
    """Run it, and give the output that the page shows, if any."""
    lines = block["code"].replace("\\\n", "").splitlines(keepends=True)
    if block["language"] == "console":
        assert lines[0].startswith("$ placement ")
        run_commands([lines[0].removeprefix("$ ")])
        return "".join(lines[1:])
    if block["language"] == "python":
        padding = "\n" * block.string.count("\n", 0, block.start("code"))  # For tracebacks.
        exec(compile(padding + block["code"], page, "exec"), names)
    else:
        run_commands(lines)
    return block["output"]


def follow(page):
    names = {"__name__": "__main__"}
    for block in runnable(page):
        with contextlib.redirect_stdout(io.StringIO()) as output:
            shown = run_block(page, block, names)
        if shown:
            printed = output.getvalue()
            assert doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS), printed


if __name__ == "__main__":
    follow(Path(sys.argv[1]))
