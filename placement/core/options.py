"""`Options`: how a model is to be run, for every entry point."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from placement.core import checks
from placement.core.errors import BadTypeError, BadValueError
from placement.core.schedules import SCHEDULES
from placement.core.sizes import Limits, as_limits

SCHEDULE_NAMES = tuple(SCHEDULES)
RECOMPUTE_NAMES = ("mirror", "sqrt", "stage")
_BULK = "MXNET_EXEC_BULK_EXEC_"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """How to run a placed model. The answer stays the same, but for BatchNorm in parts of a batch.

    Attributes:
        bulk_forward: The most operators in one compiled segment of the forward pass. By default
            MXNet's `MXNET_EXEC_BULK_EXEC_*` variables decide, and if none is set, the planner.
        bulk_backward: The same for the backward pass. It also caps the operators whose gradients
            replicas sum in one bucket.
        microbatches: Into how many parts to cut each batch, so that devices work as a pipeline.
        schedule: The pipeline's order: `"gpipe"`, `"1f1b"`, `"interleaved"` or `"zero_bubble"`.
        recompute: What the backward pass computes again, to save memory: `"mirror"` (the cheap
            operators), `"sqrt"` (blocks between checkpoints) or `"stage"` (whole stages).
        memory_limit: The most that a device may hold: bytes, a size such as `"16GiB"`, or a dict
            of those by device. A device that would hold more recomputes as little as will fit.
    """

    bulk_forward: int | None = None
    bulk_backward: int | None = None
    microbatches: int = 1
    schedule: str = "1f1b"
    recompute: str | None = None
    memory_limit: Limits | float | str | Mapping[Any, float | str] | None = None

    def __post_init__(self) -> None:
        for name in ("bulk_forward", "bulk_backward"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, checks.whole(name, getattr(self, name)))
        object.__setattr__(self, "microbatches", checks.whole("microbatches", self.microbatches))
        checks.choice("schedule", self.schedule, SCHEDULE_NAMES)
        if self.recompute is not None:
            checks.choice("recompute", self.recompute, RECOMPUTE_NAMES)
        if self.memory_limit is not None:
            object.__setattr__(self, "memory_limit", as_limits(self.memory_limit))


def changed_options(options: Options) -> dict[str, Any]:
    """The options that differ from their defaults, by name."""
    return {name: value for name, value in vars(options).items() if value != getattr(Options, name)}


def plain_options(options: Options) -> dict[str, Any]:
    """The options as data that JSON can hold."""
    plain = dataclasses.asdict(options)
    if isinstance(options.memory_limit, tuple):
        plain["memory_limit"] = {str(device): size for device, size in options.memory_limit}
    return plain


def check_recompute(options: Options, training: bool) -> None:
    """Refuse to recompute where no gradient is taken."""
    if options.recompute and not training:
        raise BadValueError(
            f"recompute is {options.recompute!r}, but no gradient is taken, so there is no "
            "backward pass to recompute in. Leave it out for inference."
        )


def as_options(given: Options | None) -> Options:
    """The `options` argument of an entry point, checked."""
    if given is not None and not isinstance(given, Options):
        raise BadTypeError(f"options is {given!r}; expected Options(...) or None.")
    return given or Options()


def with_environment(options: Options, training: bool) -> Options:
    """`options`, with MXNet's environment variables filling in what was left open."""

    def bulk(given: int | None, suffix: str) -> int | None:
        if given is not None:
            return given
        if _variable(_BULK + ("TRAIN" if training else "INFERENCE")) == 0:
            return 1
        names = (_BULK + "MAX_NODE_TRAIN" + suffix, _BULK + "MAX_NODE_TRAIN") if training else ()
        sizes = [size for size in map(_variable, names) if size is not None]
        return max(1, sizes[0]) if sizes else None

    mirrors = training and not options.recompute and _variable("MXNET_BACKWARD_DO_MIRROR")
    return dataclasses.replace(
        options,
        recompute="mirror" if mirrors else options.recompute,
        bulk_forward=bulk(options.bulk_forward, "_FWD"),
        bulk_backward=bulk(options.bulk_backward, "_BWD") if training else options.bulk_backward,
    )


def _variable(name: str) -> int | None:
    text = os.environ.get(name, "").strip().lower()
    text = {"false": "0", "true": "1"}.get(text, text)
    if text and not text.isdecimal():
        raise BadValueError(
            f"{name} is {os.environ[name]!r}; set it to a whole number or unset it."
        )
    return int(text) if text else None
