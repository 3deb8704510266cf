"""`placement plan`."""

import argparse
import json
from typing import Any

from placement.auto.auto_place import Placement, auto_place
from placement.cli.arguments import (
    MODEL_HELP,
    add_repeatable,
    add_step_options,
    describe,
    given,
    input_types,
)
from placement.cli.models import Example, load_model
from placement.cli.values import parse_devices, parse_pairs
from placement.devices import parse_context
from placement.errors import BadValueError
from placement.options import Options, changed_options
from placement.report import text
from placement.util.text import duration, printable

_EXAMPLE = """\
example:
  placement plan net-symbol.json --shape data=64,3,224,224 \\
      --devices gpu:0-3 --memory 16GiB -o placed-symbol.json
  placement plan config.json --batch 128 --length 4096 \\
      --devices gpu:0-63 --topology h100-nvlink
"""


def configure(parser: argparse.ArgumentParser) -> None:
    """Give the subcommand's parser its options."""
    describe(parser, "Find the fastest placement that fits. The devices need not exist.", _EXAMPLE)
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("model", metavar="MODEL", help=MODEL_HELP)
    add("--devices", required=True, help="those to choose from, such as gpu:0-3")
    add_step_options(parser)
    add_repeatable(parser, "--map", "GROUP=DEVICE", "pin one of the model's groups, as embed=gpu:0")
    add("--memory", metavar="SIZE", help="each device's memory (default: the topology's)")
    add("--optimizer", choices=("sgd", "momentum", "adam"), help="count its state and its update")
    add("--groups-only", action="store_true", help="add no tags; only map the model's own groups")
    add("--max-microbatches", metavar="N", type=int, help="1 keeps the batch whole")
    add("--time-limit", metavar="SECONDS", type=float, help="how much to search (default 10)")
    add("--seed", type=int, help="the same seed gives the same placement")
    add("--compiled", action="store_true", help="check by XLA's compiler that the choice fits")
    add("--format", choices=("text", "json"), default="text", help="tables (the default) or JSON")
    add("-o", "--output", metavar="FILE", help="write the tagged symbol here")


def run(arguments: argparse.Namespace) -> str:
    """Search, save the symbol, and describe the result."""
    devices = parse_devices(arguments.devices)
    model = load_model(arguments, devices, "output")
    settings = given(arguments, ("max_microbatches", "topology", "time_limit", "seed"))
    if isinstance(model, Example):
        settings.update(model=model.function, args=model.args)
    else:
        shapes, dtypes = input_types(arguments)
        settings.update(
            model=model,
            shapes=shapes,
            dtypes=dtypes,
            grad_req="null" if arguments.inference else None,
            optimizer=_optimizer(arguments),
        )
    best = auto_place(
        devices=devices,
        group2ctx=parse_pairs(arguments.map, parse_context, "--map", "embed=gpu:0"),
        groups_only=arguments.groups_only,
        compiled=arguments.compiled,
        options=Options(memory_limit=arguments.memory),
        **settings,
    )
    if arguments.output and best.symbol is not None:
        best.symbol.save(arguments.output)
    if arguments.format == "json":
        return json.dumps({**best.report.to_dict(), "placement": _plain(best)}, indent=2)
    return f"{text.render(best.report, styled=True)}\n\n{_advice(best)}"


def _optimizer(arguments: argparse.Namespace) -> Any:
    if arguments.optimizer is None:
        return None
    if arguments.inference:
        raise BadValueError("--optimizer is not allowed with --inference, which trains nothing.")
    import optax  # It is slow to import, and few commands need it.

    if arguments.optimizer == "adam":
        return optax.adam(1e-3)
    return optax.sgd(1e-2, momentum=0.9 if arguments.optimizer == "momentum" else None)


def _plain(best: Placement) -> dict[str, Any]:
    return {
        "ctx": str(best.ctx),
        "group2ctx": {group: str(device) for group, device in best.group2ctx.items()},
        "tags": best.tags,
        "lower_bound_seconds": best.lower_bound_seconds,
    }


def _advice(best: Placement) -> str:
    options = changed_options(best.options)
    if isinstance(best.options.memory_limit, tuple):
        options["memory_limit"] = dict(best.options.memory_limit)
    lines = [
        f"No placement on these devices takes under {duration(best.lower_bound_seconds)}.",
        "To use this one:",
        f"  ctx={best.ctx},",
        f"  group2ctx={dict(best.group2ctx)},",
        f"  options=Options({', '.join(f'{name}={value!r}' for name, value in options.items())}),",
        *([f"  tags={dict(best.tags)},"] if best.tags else []),
    ]
    return "\n".join(map(printable, lines))
