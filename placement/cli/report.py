"""`placement report`."""

import argparse
import json
from pathlib import Path

from placement.cli.arguments import MODEL_HELP, describe
from placement.cli.budgets import Budgets, add_budget_options
from placement.cli.placing import add_placement_options, report_of
from placement.report import text
from placement.util.files import atomic_write

_EXAMPLE = """\
example:
  placement report net-symbol.json --shape data=64,3,224,224 \\
      --cut pool2 --map stage0=gpu:0 --map stage1=gpu:1
  placement report config.json --batch 8 --length 4096 --ctx gpu:0-7/fsdp=8

For a JAX function, file.py:function returns it with a tuple of example arguments:
  def example(): return step, (params, jax.ShapeDtypeStruct((64, 784), "float32"))
"""


def configure(parser: argparse.ArgumentParser) -> None:
    """Give the subcommand's parser its options."""
    describe(
        parser,
        "Show what a step of a placed model costs: its time, the bytes that cross between\n"
        "devices, and each device's memory and FLOPs. The devices need not exist.",
        _EXAMPLE,
    )
    parser.set_defaults(run=run)
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    add_placement_options(parser)
    add_budget_options(parser)
    parser.add_argument(
        "--format",
        choices=("text", "json", "html", "trace"),
        help="tables, JSON, a web page, or the timeline for Perfetto; by default tables, unless "
        "FILE ends in .json or .html",
    )
    parser.add_argument("-o", "--output", metavar="FILE", help="write to FILE, not the terminal")


def run(arguments: argparse.Namespace) -> str:
    """The report that the arguments ask for."""
    budgets = Budgets.of(arguments)
    report = report_of(arguments)
    form = arguments.format or Path(arguments.output or "").suffix.lower().removeprefix(".")
    if form == "json":
        output = json.dumps(report.to_dict(), indent=2)
    elif form == "html":
        output = report.to_html()
    elif form == "trace":
        output = json.dumps(report.to_trace())
    else:
        output = text.render(report, styled=arguments.output is None)
    if arguments.output is not None:
        with atomic_write(arguments.output) as file:
            file.write(f"{output}\n".encode())
        output = f"Wrote {arguments.output!r}."
    budgets.check(report, output)
    return output
