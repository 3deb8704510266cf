"""The arguments that several subcommands have: declaring them, and reading them."""

import argparse
from collections.abc import Iterable
from typing import Any

from placement.cli.values import parse_pairs, parse_shape, parse_spec
from placement.cost.presets import PRESETS
from placement.options import OFFLOAD_NAMES, RECOMPUTE_NAMES, SCHEDULE_NAMES

MODEL_HELP = (
    "a symbol file, a checkpoint's prefix, file.py:function, or a Hugging Face config.json or its "
    "folder"
)
_OPTIONS = ("microbatches", "schedule", "recompute", "memory_limit", "shard_optimizer", "offload")


def describe(parser: argparse.ArgumentParser, description: str, example: str) -> None:
    """Give a parser's help its opening and its example, which are shown as they are written."""
    parser.description, parser.epilog = description, example
    parser.formatter_class = argparse.RawDescriptionHelpFormatter


def add_repeatable(parser: argparse.ArgumentParser, option: str, value: str, meaning: str) -> None:
    """Give a parser an option whose values gather in a list."""
    parser.add_argument(
        option, metavar=value, action="append", default=[], help=f"{meaning} (repeatable)"
    )


def add_step_options(parser: argparse.ArgumentParser) -> None:
    """Give a parser the options that say what a step is of, and on what machines."""
    add_repeatable(parser, "--shape", "NAME=SHAPE", "an input's shape, such as data=64,784")
    add_repeatable(parser, "--dtype", "NAME=TYPE", "an input's element type, if it is not float32")
    add = parser.add_argument
    add("--batch", metavar="N", type=int, help="for a config.json: the sequences in a step")
    add("--length", metavar="N", type=int, help="for a config.json: the tokens in a sequence")
    add("--inference", action="store_true", help="the forward pass only")
    add("--topology", help=f"a file from `placement calibrate`, or one of {', '.join(PRESETS)}")


def add_options(parser: argparse.ArgumentParser, limit: str, meaning: str) -> None:
    """Give a parser the flags of `Options`, with this name and meaning for its `memory_limit`."""
    add = parser.add_argument
    add("--microbatches", metavar="N", type=int, help="cut each batch into N parts, as a pipeline")
    add("--schedule", choices=SCHEDULE_NAMES, help="the pipeline's order")
    add("--recompute", choices=RECOMPUTE_NAMES, help="what the backward pass computes again")
    add(limit, dest="memory_limit", metavar="SIZE", help=meaning)
    add(
        "--offload",
        metavar="KIND,...",
        type=lambda text: text.split(","),
        help=f"what may live in the host's memory: any of {', '.join(OFFLOAD_NAMES)}",
    )
    add(
        "--shard-optimizer",
        action="store_true",
        default=None,
        help="shard the optimiser's state over a mesh's data axis",
    )
    add_repeatable(
        parser, "--sharding", "PATTERN=SPEC", "shard these arrays so, as fc1_weight=model,none"
    )


def chosen_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The arguments of `Options` that were given."""
    chosen = given(arguments, _OPTIONS)
    if specs := parse_pairs(arguments.sharding, parse_spec, "--sharding", "fc1_weight=model,none"):
        chosen["shardings"] = specs
    return chosen


def input_types(arguments: argparse.Namespace) -> tuple[dict[str, tuple[int, ...]], dict[str, str]]:
    """The shapes and the element types that were given, by name."""
    return (
        parse_pairs(arguments.shape, parse_shape, "--shape", "data=64,784"),
        parse_pairs(arguments.dtype, str, "--dtype", "data=float16"),
    )


def given(arguments: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    """The values of those of these options that were given."""
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}
