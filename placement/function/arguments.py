"""A call's arguments: which are static or donated, and the rest as named leaves."""

import contextlib
import inspect
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from placement.errors import BadTypeError, BadValueError, did_you_mean, listed
from placement.function import nnx
from placement.function.gradient import positions
from placement.function.shares import Shares
from placement.ir.graph import TensorType


class Call(NamedTuple):
    """The arguments of one call.

    Attributes:
        tree: The structure of `(args, kwargs)`, with `None` in place of each static argument.
        static: The static arguments, as (position or name, type, value).
        has_objects: Whether NNX's objects were packed to make the leaves.
    """

    leaves: list[Any]
    tree: Any
    static: tuple[tuple[int | str, type, Hashable], ...]
    has_objects: bool = False

    def rebuilt(self, leaves: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        """`args` and `kwargs` again, around other leaves. NNX's objects are new ones."""
        arguments = self.tree.unflatten(leaves)
        return self.with_static(*(nnx.unpack(arguments) if self.has_objects else arguments))

    def with_static(self, args: Any, kwargs: Any) -> tuple[list[Any], dict[str, Any]]:
        """These arguments, with the static ones back among them."""
        args = list(args)
        for key, _, value in self.static:
            holder: Any = args if isinstance(key, int) else kwargs
            holder[key] = value
        return args, kwargs


class Signature:
    """How a function's arguments are to be treated, by position or by name alike.

    Args:
        argnums: The arguments whose gradients end the function's result.
    """

    def __init__(
        self, function: Callable[..., Any], argnums: int | Sequence[int] = (), **chosen: Any
    ) -> None:
        self._argnums = argnums
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):
            parameters = list(inspect.signature(lambda *args, **kwargs: 0).parameters.values())
        self._parameters = parameters
        positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
        self._names = [p.name for p in parameters if p.kind in positional]
        self.static = self._keys("static", chosen)
        self.donated = self._keys("donate", chosen)
        if both := [key for key in self.static & self.donated if isinstance(key, str)]:
            raise BadValueError(f"{listed(both)} cannot be both static and donated.")

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        """The call, with its static arguments set aside, if it has none of NNX's objects."""
        arguments, static = self._without_static(args, kwargs)
        return Call(*jax.tree.flatten(arguments), static)

    @contextlib.contextmanager
    def opened(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[Call]:
        """Any call. It is traced, and its results are rebuilt, within the block."""
        arguments, static = self._without_static(args, kwargs)
        if not nnx.holds_objects(arguments):
            yield Call(*jax.tree.flatten(arguments), static)
            return
        with nnx.round_trip():
            yield Call(*jax.tree.flatten(nnx.pack(arguments, linked=True)), static, True)

    def _without_static(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Any, tuple[tuple[int | str, type, Hashable], ...]]:
        static = []
        if self.static:
            args, kwargs = list(args), dict(kwargs)
            given: list[tuple[int | str, Any]] = [*enumerate(args)]
            given += sorted(kwargs.items(), key=lambda item: item[0])
            for key, value in given:
                if _is_among(key, len(args), self.static):
                    self._check_hashable(key, value)
                    static.append((key, type(value), value))
                    holder: Any = args if isinstance(key, int) else kwargs
                    holder[key] = None
        return (tuple(args), kwargs), tuple(static)

    def paths(self, call: Call) -> list[tuple[str, bool]]:
        """For each leaf, its path, such as `params/fc/w`, and whether it is donated."""
        numbered = call.tree.unflatten(range(len(call.leaves)))
        return [
            (self.path(keys), _is_among(_key_of(keys[1]), len(numbered[0]), self.donated))
            for keys, _ in jax.tree.leaves_with_path(numbered)
        ]

    def path(self, keys: Sequence[Any]) -> str:
        """A key path into `(args, kwargs)`, as the user would say it."""
        return path_name(self._name(_key_of(keys[1])), keys[2:])

    def differentiated(self, call: Call) -> list[int]:
        """The leaves whose gradients end the function's result, in that order."""
        args, _ = call.tree.unflatten(range(len(call.leaves)))
        return jax.tree.leaves([args[number] for number in positions(self._argnums, len(args))])

    def _name(self, key: int | str) -> str:
        if isinstance(key, str):
            return key
        return self._names[key] if key < len(self._names) else f"arg{key}"

    def _keys(self, prefix: str, chosen: Mapping[str, Any]) -> frozenset[int | str]:
        """Both the position and the name of each chosen argument."""
        kinds = {parameter.kind for parameter in self._parameters}
        known = [parameter.name for parameter in self._parameters]
        keys: set[int | str] = set()
        for number in _several(chosen.get(f"{prefix}_argnums")):
            count = len(self._names)
            open_ended = inspect.Parameter.VAR_POSITIONAL in kinds
            if not isinstance(number, int) or not (open_ended or -count <= number < count):
                raise BadValueError(
                    f"{prefix}_argnums has {number!r}, but the positional arguments are "
                    f"{listed(self._names)}."
                )
            if number < 0 and open_ended:
                keys.add(number)
            else:
                number += count * (number < 0)
                keys.update((number, *self._names[number : number + 1]))
        for name in _several(chosen.get(f"{prefix}_argnames")):
            if name not in known and inspect.Parameter.VAR_KEYWORD not in kinds:
                raise BadValueError(
                    f"{prefix}_argnames has {name!r}, but the arguments are {listed(known)}."
                    + did_you_mean(str(name), known)
                )
            keys.update((name, self._names.index(name)) if name in self._names else (name,))
        return frozenset(keys)

    def _check_hashable(self, key: int | str, value: Any) -> None:
        try:
            hash(value)
        except TypeError:
            raise BadValueError(
                f"The static argument {self._name(key)!r} is a {type(value).__name__}, which "
                "cannot be hashed. Pass a tuple or a frozen dataclass, or do not make it static."
            ) from None


def _key_of(entry: Any) -> int | str:
    key: int | str = entry.idx if hasattr(entry, "idx") else entry.key
    return key


def _is_among(key: int | str, count: int, chosen: frozenset[int | str]) -> bool:
    """Whether an argument was chosen, perhaps by counting back from the last of `count`."""
    return key in chosen or (isinstance(key, int) and key - count in chosen)


def path_name(root: str, keys: Iterable[Any]) -> str:
    """A pytree path as the user would say it."""
    parts = [root, *(jax.tree_util.keystr((key,), simple=True) for key in keys)]
    return "/".join(filter(None, parts))


def type_of(leaf: Any, path: str) -> TensorType:
    """The type that `jax.jit` would give an argument."""
    if isinstance(leaf, jax.ShapeDtypeStruct):
        dtype = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
        return TensorType(tuple(leaf.shape), dtype, leaf.weak_type)
    if isinstance(leaf, Shares):
        return leaf.type
    if hasattr(leaf, "__jax_array__") and not isinstance(leaf, jax.Array):
        leaf = leaf.__jax_array__()
    if isinstance(leaf, jax.Ref):
        raise mutable_array(f"The argument {path!r} is")
    if isinstance(leaf, np.ma.MaskedArray):
        raise BadTypeError(
            f"The argument {path!r} is a masked array, and JAX's arrays have no mask. Pass its "
            "filled(...) values, with the mask as another argument if the function needs it."
        )
    try:
        aval = jax.typeof(np.asarray(leaf) if isinstance(leaf, np.ndarray) else leaf)
    except TypeError:
        kind = f"array of {leaf.dtype}" if isinstance(leaf, np.ndarray) else type(leaf).__name__
        advice = "Mark it with static_argnames, or close over it."
        if "/" in path:
            advice = (
                f"Pass only the arrays of {path.partition('/')[0]!r} and close over the rest. For "
                "an Equinox model, eqx.partition(model, eqx.is_array) gives the two."
            )
        raise BadTypeError(
            f"The argument {path!r} has type {kind}; expected a number or an array of numbers. "
            + advice
        ) from None
    return TensorType(tuple(aval.shape), aval.dtype, aval.weak_type)


def mutable_array(subject: str) -> BadTypeError:
    """The error for one of JAX's mutable arrays."""
    return BadTypeError(
        f"{subject} a jax.Ref, which cannot be placed. Pass its value in and return the new one."
    )


def _several(given: Any) -> tuple[Any, ...]:
    if given is None:
        return ()
    return (given,) if isinstance(given, str) or not isinstance(given, Iterable) else tuple(given)
