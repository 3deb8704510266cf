"""`Options`: how a model is to be run, for every entry point."""

import dataclasses
import numbers
import re
from collections.abc import Collection, Mapping
from fractions import Fraction
from typing import Any, TypeAlias

import jax

from placement.devices import Context, parse_context
from placement.errors import BadTypeError, BadValueError
from placement.schedules import SCHEDULES
from placement.util import checks

MAX_MICROBATCHES = 1 << 16
SCHEDULE_NAMES = tuple(SCHEDULES)
RECOMPUTE_NAMES = ("mirror", "sqrt", "stage")
OFFLOAD_NAMES = ("optimizer", "parameters", "activations")

# Bytes for every device, or for each of some devices.
Limits: TypeAlias = int | tuple[tuple[Context, int], ...]

_SIZE = re.compile(r"([0-9]{1,20}(?:\.[0-9]{1,20})?) *(?:([kKMGT])(i?)B|B?)")


class _Default:
    """Marks a default, which equals the same value given, so that `auto_place` can tell the two."""


class DefaultCount(_Default, int):
    """A number that was not given."""


class _DefaultName(_Default, str):
    pass


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """How to run a placed model. The answer stays the same, but for BatchNorm in parts of a batch.

    Attributes:
        bulk_forward: The most operators in one compiled segment of the forward pass. By default
            MXNet's `MXNET_EXEC_BULK_EXEC_*` variables decide, and if none is set, the planner.
        bulk_backward: The same for the backward pass. It also caps the operators whose gradients
            replicas sum in one bucket.
        microbatches: Into how many parts to cut each batch, so that devices work as a pipeline.
            A batch with fewer rows than that is cut into single rows. The limit is 65,536.
        schedule: The pipeline's order: `"gpipe"`, `"1f1b"`, `"interleaved"`, `"zero_bubble"` or
            `"zbv"`.
        recompute: What the backward pass computes again, to save memory: `"mirror"` (the cheap
            operators), `"sqrt"` (blocks between checkpoints) or `"stage"` (whole stages).
        memory_limit: The most that a device may hold: bytes, a size such as `"16GiB"`, or a dict
            of those by device. A device that would hold more recomputes as little as will fit.
        shardings: For arrays on meshes, patterns over their paths or names, each mapped to a
            `PartitionSpec`: `{"layers/*/up": P("fsdp", "model")}`. The first to match wins.
        shard_optimizer: Whether to shard the optimiser's state over the `data` axis (ZeRO-1). By
            default it is not, unless `auto_place` chooses to.
        offload: What may live in the host's memory, and be fetched as it is needed: any of
            `"optimizer"`, `"parameters"` (with their gradients) and `"activations"`. With no
            `memory_limit` all of it does, and with one, what makes the fastest step that fits.
    """

    bulk_forward: int | None = None
    bulk_backward: int | None = None
    microbatches: int = DefaultCount(1)
    schedule: str = _DefaultName("1f1b")
    recompute: str | None = None
    memory_limit: Limits | float | str | Mapping[Any, float | str] | None = None
    shardings: Any = None
    shard_optimizer: bool | None = None
    offload: Collection[str] = ()

    def __post_init__(self) -> None:
        for name in ("bulk_forward", "bulk_backward"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, checks.whole(name, getattr(self, name)))
        if is_given(self, "microbatches"):
            object.__setattr__(
                self, "microbatches", checks.whole("microbatches", self.microbatches)
            )
        if self.microbatches > MAX_MICROBATCHES:
            raise BadValueError(
                f"microbatches is {self.microbatches:,}; the limit is {MAX_MICROBATCHES:,}. It is "
                "the number of parts of one batch, for which a few times the stages is plenty."
            )
        checks.choice("schedule", self.schedule, SCHEDULE_NAMES)
        if self.recompute is not None:
            checks.choice("recompute", self.recompute, RECOMPUTE_NAMES)
        if self.memory_limit is not None:
            object.__setattr__(self, "memory_limit", as_limits(self.memory_limit))
        if self.shardings is not None:
            object.__setattr__(self, "shardings", _as_shardings(self.shardings) or None)
        if not isinstance(self.shard_optimizer, bool | None):
            raise BadTypeError(
                f"shard_optimizer is {self.shard_optimizer!r}; expected True or False."
            )
        object.__setattr__(self, "offload", _as_offload(self.offload))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if is_given(self, name)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """An option that is newer than the pickle gets its default."""
        vars(self).update(vars(Options(**state)))


def limits_of(options: Options, devices: Collection[Context]) -> dict[Context, int]:
    """The `memory_limit` of each of these devices that has one."""
    given: Any = options.memory_limit
    limits = dict.fromkeys(devices, given) if isinstance(given, int) else dict(given or ())
    return {device: limits[device] for device in devices if device in limits}


def is_given(options: Options, name: str) -> bool:
    """Whether an option is anything but a marked default."""
    return not isinstance(getattr(options, name), _Default)


def changed_options(options: Options) -> dict[str, Any]:
    """The options that differ from their defaults, by name."""
    return {name: value for name, value in vars(options).items() if value != getattr(Options, name)}


def plain_options(options: Options) -> dict[str, Any]:
    """The options as data that JSON can hold."""
    plain = dataclasses.asdict(options)
    plain.update(microbatches=int(options.microbatches), schedule=str(options.schedule))
    if isinstance(options.memory_limit, tuple):
        plain["memory_limit"] = {str(device): size for device, size in options.memory_limit}
    if options.shardings:
        plain["shardings"] = {key: [*map(list, spec)] for key, spec in options.shardings}
    plain["offload"] = list(plain["offload"])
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


def as_limits(given: Any) -> Limits:
    """The `memory_limit` option in bytes, in a form that is hashable and is accepted again."""
    if isinstance(given, Mapping):
        given = tuple(given.items())
    if not (isinstance(given, tuple) and all(type(x) is tuple and len(x) == 2 for x in given)):
        return as_bytes(given, "memory_limit")
    limits: dict[Context, int] = {}
    for key, size in given:
        device = parse_context(key) if isinstance(key, str) else Context(key)
        if device in limits:
            raise BadValueError(f"memory_limit names {device} twice; give it one limit.")
        limits[device] = as_bytes(size, f"memory_limit for {device}")
    if not limits:
        raise BadValueError("memory_limit names no device. For no limit, pass None.")
    return tuple(sorted(limits.items()))


def as_bytes(given: Any, what: str) -> int:
    """A number of bytes or a size such as `"16GiB"`. `what` names it in the error."""
    expected = "expected a positive whole number of bytes, or a size such as '16GiB' or '500MB'."
    size: Any = given
    if isinstance(given, str):
        size = 0
        if match := _SIZE.fullmatch(given.strip()):
            power = "KMGT".index(match[2].upper()) + 1 if match[2] else 0
            size = Fraction(match[1]) * (1024 if match[3] else 1000) ** power
            size = int(size) if power else size
    elif isinstance(given, bool) or not isinstance(given, numbers.Real):
        raise BadTypeError(f"{what} is {given!r}; {expected}")
    if not (size >= 1 and size % 1 == 0):
        raise BadValueError(f"{what} is {given!r}; {expected}")
    return int(size)


def _as_offload(given: Any) -> tuple[str, ...]:
    """The `offload` option, in one order."""
    names = (given,) if isinstance(given, str) else () if given is None else given
    if not isinstance(names, tuple | list | set | frozenset):
        raise BadTypeError(f"offload is {given!r}; expected some of {OFFLOAD_NAMES}.")
    for name in names:
        checks.choice("offload", name, OFFLOAD_NAMES)
    return tuple([name for name in OFFLOAD_NAMES if name in names])


def _as_shardings(given: Any) -> tuple[tuple[str, tuple[tuple[str, ...], ...]], ...]:
    """The `shardings` option, in a form that is hashable and is accepted again."""
    expected = "expected patterns mapped to specs, such as {'up': P(None, 'model')}."
    pairs = tuple(given.items()) if isinstance(given, Mapping) else given
    if not (isinstance(pairs, tuple) and all(type(x) is tuple and len(x) == 2 for x in pairs)):
        raise BadTypeError(f"shardings is {given!r}; {expected}")
    shardings = []
    for pattern, entries in pairs:
        entries = entries.spec if isinstance(entries, jax.sharding.NamedSharding) else entries
        if not (isinstance(pattern, str) and isinstance(entries, jax.P | tuple | list)):
            raise BadTypeError(f"shardings maps {pattern!r} to {entries!r}; {expected}")
        spec = tuple(
            tuple(entry) if isinstance(entry, tuple | list) else (entry,) * (entry is not None)
            for entry in entries
        )
        axes = [axis for entry in spec for axis in entry]
        if not all(isinstance(axis, str) for axis in axes) or len(set(axes)) < len(axes):
            raise BadValueError(
                f"shardings maps {pattern!r} to {entries!r}; expected each entry to be None, the "
                "name of a mesh's axis or a tuple of names, with no name twice."
            )
        shardings.append((pattern, spec))
    return tuple(shardings)
