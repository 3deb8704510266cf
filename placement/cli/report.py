"""`placement report`."""

import argparse
import json

from placement.api.costs import cost_report
from placement.cli.models import Example, load_model
from placement.cli.values import parse_pairs, parse_shape
from placement.core.context import parse_context
from placement.core.errors import BadValueError, did_you_mean, listed
from placement.report import text
from placement.symbol.node import topological
from placement.symbol.roles import parameter_names
from placement.symbol.symbol import Symbol

_EXAMPLE = """\
example:
  placement report net-symbol.json --shape data=64,3,224,224 \\
      --cut pool2 --map stage0=gpu:0 --map stage1=gpu:1

For a JAX function, file.py:function returns it with a tuple of example arguments:
  def example(): return step, (params, jax.ShapeDtypeStruct((64, 784), "float32"))
"""


def configure(parser: argparse.ArgumentParser) -> None:
    """Give the subcommand's parser its options."""
    parser.description = (
        "Show what a step of a placed model costs: the bytes that cross between\n"
        "devices, and each device's memory and FLOPs. The devices need not exist."
    )
    parser.epilog = _EXAMPLE
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.set_defaults(run=run)
    parser.add_argument(
        "model", metavar="MODEL", help="a symbol file, a checkpoint's prefix, or file.py:function"
    )
    for option, value, meaning in (
        ("--shape", "NAME=SHAPE", "an input's shape, such as data=64,784"),
        ("--dtype", "NAME=TYPE", "an input's element type, if it is not float32"),
        ("--map", "GROUP=DEVICE", "a group's device, such as front=gpu:0"),
        ("--cut", "NODE", "cut an untagged model after NODE, into stage0, stage1, ..."),
    ):
        parser.add_argument(
            option, metavar=value, action="append", default=[], help=f"{meaning} (repeatable)"
        )
    parser.add_argument("--ctx", metavar="DEVICE", help="where untagged inputs are (default cpu:0)")
    passes = parser.add_mutually_exclusive_group()
    passes.add_argument("--inference", action="store_true", help="the forward pass only")
    passes.add_argument(
        "--grad",
        metavar="NAME",
        action="append",
        default=[],
        help="take this input's gradient too (repeatable)",
    )
    parser.add_argument(
        "--format", choices=("text", "json"), default="text", help="tables (the default) or JSON"
    )


def run(arguments: argparse.Namespace) -> str:
    """The report that the arguments ask for."""
    shapes = parse_pairs(arguments.shape, parse_shape, "--shape", "data=64,784")
    dtypes = parse_pairs(arguments.dtype, str, "--dtype", "data=float16")
    group2ctx = parse_pairs(arguments.map, parse_context, "--map", "front=gpu:0")
    ctx = None if arguments.ctx is None else parse_context(arguments.ctx)
    model = load_model(arguments.model)
    if isinstance(model, Example):
        _refuse_symbol_options(arguments)
        report = model.report(group2ctx, ctx)
    else:
        net = model.cut(*arguments.cut) if arguments.cut else model
        grad_req = "null" if arguments.inference else _gradients(net, list(shapes), arguments.grad)
        report = cost_report(
            net, shapes, dtypes=dtypes, ctx=ctx, group2ctx=group2ctx, grad_req=grad_req
        )
    if arguments.format == "json":
        return json.dumps(report.to_dict(), indent=2)
    return text.render(report, styled=True)


def _refuse_symbol_options(arguments: argparse.Namespace) -> None:
    for option in ("shape", "dtype", "cut", "inference", "grad"):
        if getattr(arguments, option):
            raise BadValueError(
                f"--{option} is for symbols, but {arguments.model!r} gives a JAX function. Its "
                "own code and its example arguments decide what is reported."
            )


def _gradients(net: Symbol, shaped: list[str], inputs: list[str]) -> dict[str, str] | None:
    """The `grad_req` for the parameters and these inputs."""
    if not inputs:
        return None
    known = net.list_arguments()
    for name in inputs:
        if name not in known:
            raise BadValueError(
                f"--grad was given {name!r}; expected one of {listed(known)}."
                + did_you_mean(name, known)
            )
    wanted = parameter_names(topological(net._heads), shaped).union(inputs)
    return {name: "write" for name in known if name in wanted}
