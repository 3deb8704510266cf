"""The options that say what to place and where, and the report that they lead to."""

import argparse

from placement.cli.arguments import (
    add_options,
    add_repeatable,
    add_step_options,
    chosen_options,
    input_types,
)
from placement.cli.configs import stage_tags
from placement.cli.models import Example, load_model
from placement.cli.values import parse_pairs, parse_place
from placement.cost.topology import as_topology
from placement.costs import cost_report
from placement.devices import cpu
from placement.errors import BadValueError, did_you_mean, listed
from placement.function.jit import with_settings
from placement.mxnet.symbol.roles import parameter_names
from placement.mxnet.symbol.symbol import Symbol
from placement.options import Options
from placement.report.report import Report


def add_placement_options(parser: argparse.ArgumentParser) -> None:
    """Give a parser all that `report_of` reads, but for `model`."""
    add_step_options(parser)
    for option, value, meaning in (
        (
            "--map",
            "GROUP=DEVICE",
            "a group's device, as front=gpu:0; replicas, as front=gpu:0-3; or a mesh, as "
            "front=gpu:0-7/fsdp=2,model=4",
        ),
        ("--cut", "NODE", "cut an untagged model after NODE, into stage0, stage1, ..."),
        ("--grad", "NAME", "take this input's gradient too"),
    ):
        add_repeatable(parser, option, value, meaning)
    add = parser.add_argument
    add(
        "--ctx",
        metavar="DEVICE",
        help="where untagged inputs are (default cpu:0), written as in --map",
    )
    add(
        "--layers",
        metavar="N,N,...",
        help="for a config.json: the layers of each group of --map (default: equal shares)",
    )
    add_options(parser, "--memory-limit", "recompute or offload until each device fits in SIZE")
    add("--compiled", action="store_true", help="take memory and collectives from XLA's compiler")
    add("--timed", action="store_true", help="compile and time each segment on this machine")


def report_of(arguments: argparse.Namespace) -> Report:
    """The report of the model and the placement that the arguments describe."""
    shapes, dtypes = input_types(arguments)
    group2ctx = parse_pairs(arguments.map, parse_place, "--map", "front=gpu:0")
    ctx = None if arguments.ctx is None else parse_place(arguments.ctx)
    chosen = chosen_options(arguments)
    options = Options(**chosen)
    topology = None if arguments.topology is None else as_topology(arguments.topology)
    if arguments.inference and arguments.grad:
        raise BadValueError("--grad is not allowed with --inference, which takes no gradients.")
    model = load_model(arguments, [*group2ctx.values()] or [ctx or cpu(0)])
    if isinstance(model, Example):
        if model.config and (tags := stage_tags(model.config, group2ctx, arguments.layers)):
            model = model._replace(function=with_settings(model.function, tags=tags))
            ctx = ctx or group2ctx[tags["embed"]]
        report = model.report(group2ctx, ctx, **chosen)
    else:
        if arguments.shard_optimizer:
            raise BadValueError(
                "--shard-optimizer is for a JAX function that has an update. A symbol's report "
                "has no optimiser; for one that has, call report on a Module after init_optimizer."
            )
        net = model.cut(*arguments.cut) if arguments.cut else model
        grad_req = "null" if arguments.inference else _gradients(net, list(shapes), arguments.grad)
        report = cost_report(
            net,
            shapes,
            dtypes=dtypes,
            ctx=ctx,
            group2ctx=group2ctx,
            grad_req=grad_req,
            options=options,
        )
    report = report.on(topology) if topology else report
    report = report.compiled() if arguments.compiled else report
    return report.timed() if arguments.timed else report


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
    wanted = parameter_names(net, shaped).union(inputs)
    return {name: "write" for name in known if name in wanted}
