"""Loading the model that a command line names."""

import argparse
import contextlib
import inspect
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from placement.cli import configs
from placement.devices import Place
from placement.errors import (
    BadTypeError,
    BadValueError,
    FileError,
    PlacementError,
    did_you_mean,
    listed,
)
from placement.function.jit import PlacedFunction, with_devices
from placement.models.config import Config, read_config
from placement.mxnet.namespaces.symbol import Symbol, load
from placement.report.report import Report

# Not the file's own name, which might be that of a module already imported.
_MODULE = "_placement_model"
_SYMBOL, _FUNCTION, _CONFIG = "symbol", "JAX function", "model configuration"
# The options that only some kinds of model take.
_OWN_OPTIONS = {
    **dict.fromkeys(("shape", "dtype", "cut", "grad", "optimizer"), (_SYMBOL,)),
    **dict.fromkeys(("batch", "length", "layers"), (_CONFIG,)),
    "inference": (_SYMBOL, _CONFIG),
}
_INSTEAD = {
    _SYMBOL: "Give its inputs with --shape, and its stages with --cut.",
    _FUNCTION: "Its own code and its example arguments decide what is reported.",
    _CONFIG: "Its step is in mixed precision with AdamW, and --batch and --length give its size.",
}


class Example(NamedTuple):
    """A JAX function with example arguments, and the file that they came from.

    If that file is a model's configuration, `config` is the decoder that it describes.
    """

    function: Any
    args: tuple[Any, ...]
    file: str
    config: Config | None = None

    def report(self, group2ctx: Mapping[str, Place], ctx: Place | None, **options: Any) -> Report:
        """The function's report, with these devices and options in place of its own."""
        with _users_code(self.file, f"Planning the function from {self.file!r}"):
            return with_devices(self.function, group2ctx, ctx, **options).report(*self.args)


def load_model(
    arguments: argparse.Namespace, places: Iterable[Place], *for_symbols: str
) -> Symbol | Example:
    """The model that the arguments name, for these places. Options for another kind are refused.

    Args:
        for_symbols: Options that, in this subcommand, only a symbol takes.
    """
    given = arguments.model

    def check(kind: str) -> None:
        for option, kinds in (_OWN_OPTIONS | dict.fromkeys(for_symbols, (_SYMBOL,))).items():
            value = getattr(arguments, option, None)
            if kind not in kinds and value is not False and value not in (None, []):
                raise BadValueError(
                    f"--{option} is for {'s and '.join(kinds)}s, but {given!r} gives a {kind}. "
                    + _INSTEAD[kind]
                )

    file, _, function = given.rpartition(":")
    if file.endswith(".py") and function:
        model = _call(file, function)
        check(_FUNCTION if isinstance(model, Example) else _SYMBOL)
        return model
    if given.rstrip(":").endswith(".py"):
        raise BadValueError(
            f"{given!r} is Python, so name the function that returns the model, "
            f"as in {given.rstrip(':') + ':build'!r}."
        )
    if configs.is_config(arguments):
        config = read_config(given, costs_only=True)
        check(_CONFIG)
        return Example(*configs.step_of(config, arguments, places), given, config)
    check(_SYMBOL)
    return load(given)


def _call(file: str, name: str) -> Symbol | Example:
    module = _import(file)
    if name not in vars(module):
        known = [
            key
            for key, value in vars(module).items()
            if inspect.isfunction(value) and value.__module__ == _MODULE
        ]
        raise BadValueError(
            f"{file!r} has no function {name!r}; it has {listed(known)}."
            + did_you_mean(name, known)
        )
    function = vars(module)[name]
    if isinstance(function, Symbol) or not callable(function):
        raise BadTypeError(
            f"{name!r} in {file!r} has type {type(function).__name__}; expected a function that "
            "takes no arguments and returns a Symbol, or a JAX function and its arguments."
        )
    if isinstance(function, PlacedFunction):
        raise BadTypeError(
            f"{name!r} in {file!r} needs example arguments. Name a function that returns it with "
            f"them, as in `def example(): return {name}, (params, batch)`."
        )
    with _users_code(file, f"Calling {name}() from {file!r}"):
        model = function()
    match model:
        case (placed, (*args,)) if callable(placed) and not isinstance(placed, Symbol):
            return Example(placed, tuple(args), file)
    if not isinstance(model, Symbol):
        raise BadTypeError(
            f"{name}() in {file!r} returned a {type(model).__name__}; expected a Symbol. "
            "Several can be joined with sym.Group. For a JAX function, return it with a tuple of "
            "example arguments: `return step, (params, batch)`."
        )
    return model


def _import(file: str) -> ModuleType:
    """Run the file as a module. As under `python file.py`, it can import those beside it."""
    try:
        source = Path(file).read_bytes()
    except (OSError, ValueError) as error:
        raise FileError(f"Cannot load {file!r}: {getattr(error, 'strerror', error)}.") from None
    module = sys.modules[_MODULE] = ModuleType(_MODULE)
    module.__file__ = file
    sys.path.insert(0, str(Path(file).resolve().parent))
    with _users_code(file, f"Running {file!r}"):
        exec(compile(source, file, "exec"), vars(module))
    return module


@contextlib.contextmanager
def _users_code(file: str, action: str) -> Iterator[None]:
    """Keep what the code prints out of the command's output, and make its failure one message."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == file]
        where = f" at line {lines[-1]}" if lines else ""
        kind = "" if isinstance(error, PlacementError) else f"{type(error).__name__}: "
        raise FileError(f"{action} failed{where}: {kind}{error}") from None
