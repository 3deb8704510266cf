"""A Hugging Face `config.json` as the command's model: telling one, its step, and its stages."""

import argparse
import os
import re
import sys
from collections.abc import Collection, Iterable
from typing import Any

from placement.devices import Place, home
from placement.errors import BadValueError, FileError, listed
from placement.function.jit import PlacedFunction
from placement.models import decoder
from placement.models.config import FILE_NAME, Config
from placement.models.steps import abstract_step, can_fuse
from placement.mxnet.formats import json_text

_MOST_TOKENS = 2**31 - 1


def is_config(arguments: argparse.Namespace) -> bool:
    """Whether the model is a configuration and not a symbol. Its keys say, where they can."""
    given = arguments.model
    if os.path.isfile(given):
        keys = _keys_in(given)
        if "nodes" in keys or "model_type" in keys:
            return "nodes" not in keys
    elif os.path.isfile(f"{given}-symbol.json"):
        return False
    is_sized = arguments.batch is not None or arguments.length is not None
    return is_sized or os.path.isdir(given) or os.path.basename(given) == FILE_NAME


def _keys_in(file: str) -> Collection[str]:
    try:
        document = json_text.decode(json_text.read(file))
    except FileError:
        return ()  # Whichever reader gets the file says what is wrong with it.
    return document if isinstance(document, dict) else ()


def step_of(
    config: Config, arguments: argparse.Namespace, places: Iterable[Place]
) -> tuple[PlacedFunction, tuple[Any, ...]]:
    """The step that the arguments ask for, as it would run in these places, and its arguments."""
    batch, length = arguments.batch, arguments.length
    for option, size, meaning in (
        ("--batch", batch, "the sequences in a step, over all devices, as in --batch 128"),
        ("--length", length, "the tokens in a sequence, as in --length 4096"),
    ):
        if size is None or size < 1:
            found = "missing" if size is None else size
            raise BadValueError(f"{option} is {found}; a model's configuration needs {meaning}.")
    if batch * length > _MOST_TOKENS:
        raise BadValueError(
            f"--batch {batch} and --length {length} make {batch * length:,} tokens a step; the "
            f"limit is {_MOST_TOKENS:,}. --batch counts sequences, not tokens."
        )
    if 0 < config.positions < length:
        raise BadValueError(
            f"--length is {length}; expected at most the model's 'n_positions', {config.positions}."
        )
    on_gpus = {home(place).device_type for place in places} == {"gpu"}
    if not (on_gpus and can_fuse(config)):
        lack = f"has no heads {config.head_width} wide" if on_gpus else "runs only on GPUs"
        print(f"placement: note: attention is not fused, since cuDNN's {lack}.", file=sys.stderr)
    return abstract_step(config, batch, length, arguments.inference, fused=on_gpus)


def stage_tags(config: Config, groups: Collection[str], layers: str | None) -> dict[str, Any]:
    """The `tags` that share the layers among the groups of `--map`, as `--layers` counts them."""
    stages = _in_order(groups)
    if layers is None:
        if len(stages) > config.layers:
            raise BadValueError(
                f"--map names {len(stages)} groups, but the model has {config.layers} layers. "
                "Name fewer, or say with --layers which groups have none."
            )
        return decoder.tags(stages) if stages else {}
    words = [word.strip() for word in layers.split(",")]
    counts = [int(word) for word in words if re.fullmatch("[0-9]{1,9}", word)]
    if not len(words) == len(counts) == len(stages) or sum(counts) != config.layers:
        raise BadValueError(
            f"--layers is {layers!r}; expected a count for each group of --map, which has "
            f"{listed(stages)}, with commas between, that add up to the model's {config.layers}."
        )
    shares = {stage: count for stage, count in zip(stages, counts, strict=True) if count}
    return decoder.tags(stages) | {"layers": shares}


def _in_order(groups: Collection[str]) -> list[str]:
    """By their numbers if they differ in nothing else, and otherwise as they were given."""
    stems = {re.sub("[0-9]+$", "", group) for group in groups}
    return sorted(groups, key=lambda name: (len(name), name)) if len(stems) == 1 else list(groups)
