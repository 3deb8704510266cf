"""`placement plan`."""

import argparse
import json
from typing import Any

from placement.auto.answer import Placement, runs_of
from placement.auto.auto_place import auto_place
from placement.cli.arguments import (
    MODEL_HELP,
    add_options,
    add_repeatable,
    add_step_options,
    chosen_options,
    describe,
    given,
    input_types,
)
from placement.cli.models import Example, load_model
from placement.cli.values import parse_devices, parse_pairs, parse_place
from placement.devices import Context, Mesh, as_place, members
from placement.errors import BadValueError
from placement.options import Options
from placement.report import text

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
    add_options(parser, "--memory", "each device's memory (default: the topology's)")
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
    for flag in ("optimizer", "shard_optimizer") if arguments.inference else ():
        if getattr(arguments, flag):
            raise BadValueError(
                f"--{flag.replace('_', '-')} is not allowed with --inference, which trains nothing."
            )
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
        group2ctx=parse_pairs(arguments.map, parse_place, "--map", "embed=gpu:0"),
        groups_only=arguments.groups_only,
        compiled=arguments.compiled,
        options=Options(**chosen_options(arguments)),
        **settings,
    )
    if arguments.output and best.symbol is not None:
        best.symbol.save(arguments.output)
    if arguments.format == "json":
        return json.dumps({**best.report.to_dict(), "placement": _plain(best)}, indent=2)
    return f"{text.render(best.report, styled=True)}\n\n{best}"


def _optimizer(arguments: argparse.Namespace) -> Any:
    if arguments.optimizer is None:
        return None
    import optax  # It is slow to import, and few commands need it.

    if arguments.optimizer == "adam":
        return optax.adam(1e-3)
    return optax.sgd(1e-2, momentum=0.9 if arguments.optimizer == "momentum" else None)


def _plain(best: Placement) -> dict[str, Any]:
    return {
        "ctx": _written(best.ctx),
        "group2ctx": {group: _written(place) for group, place in best.group2ctx.items()},
        "tags": best.tags,
        "lower_bound_seconds": best.lower_bound_seconds,
        "alternatives": [each._asdict() for each in best.alternatives],
        "code": best.code,
    }


def _written(given: Any) -> str:
    """A place as `--map` takes it."""
    if isinstance(place := as_place(given, "A place"), Context):
        return str(place)
    devices = ",".join(
        f"{first.device_type}:{numbers[0]}-{numbers[-1]}"
        + f"@{first.process}" * bool(first.process)
        for first, numbers in runs_of(members(place))
    )
    if not isinstance(place, Mesh):
        return devices
    return f"{devices}/{','.join(f'{axis}={size}' for axis, size in place.shape.items())}"
