"""Users' operators: any JAX function, declared with one decorator."""

from __future__ import annotations

import dataclasses
import inspect
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from operator import index
from typing import Any, Literal, TypeAlias, TypeVar, overload

import jax
import jax.numpy as jnp
import numpy as np

from placement.errors import BadTypeError, GraphError, did_you_mean, listed
from placement.mxnet.ops.attributes import Attributes, DType
from placement.mxnet.ops.calls import Namespace
from placement.mxnet.ops.checks import is_float
from placement.mxnet.ops.registry import CLOSED, OPERATORS, Operator
from placement.mxnet.ops.shapes import Shapes, is_known

Function = TypeVar("Function", bound=Callable[..., Any])
InputShapes: TypeAlias = Callable[..., Mapping[str, Sequence[int]]]
Outputs: TypeAlias = int | Sequence[str] | None

# Keywords that `sym.X`, `nd.X` or the registry take for themselves.
_RESERVED = ("name", "attr", "out", "ctx", "op_type", "run", "output")
# Names that a file, or a namespace such as `sym`, already gives a meaning.
_taken = {"null", "Custom"}
_by_op_type: dict[str, Operator] = {}


@dataclasses.dataclass(frozen=True, eq=False)
class CustomOperator(Operator):
    """An operator that a user declared, and may declare again."""


def reserve(package: types.ModuleType) -> None:
    """Keep users' operators from names under which `package` would give something else."""
    _taken.update(vars(package))


@overload
def operator(name: Function, /) -> Function: ...
@overload
def operator(
    name: str | None = None,
    *,
    shapes: InputShapes | None = None,
    outputs: Outputs = None,
    op_type: str | None = None,
) -> Callable[[Function], Function]: ...
def operator(
    name: Any = None,
    *,
    shapes: InputShapes | None = None,
    outputs: Outputs = None,
    op_type: str | None = None,
) -> Any:
    """Make a JAX function an operator: `sym.X`, `nd.X`, and a node that a file can name.

        @operator(shapes=lambda data, units: {"weight": (data[-1], units)})
        def dense(data, weight, *, units: int, scale=1.0):
            return scale * data @ weight

    Positional parameters are the inputs. Keyword-only ones are the attributes, each typed by its
    annotation or else by its default. JAX supplies the outputs' shapes and the gradient. The
    function is returned unchanged. Declaring a name again replaces it for symbols made afterwards.

    Args:
        name: The operator's name; by default the function's.
        shapes: Gives the shapes of inputs such as weights and labels, as a dict by input name. Its
            parameters name what it needs: an input, for that input's shape, or an attribute.
        outputs: The number of outputs, or their names, if the function returns several. A return
            annotation such as `tuple[Array, Array]` says the same.
        op_type: What `Custom` nodes call it; by default its name. This may be a built-in's name.
    """
    if callable(name):
        return operator(shapes=shapes, outputs=outputs, op_type=op_type)(name)

    def declare(function: Function) -> Function:
        spelling = getattr(function, "__name__", None) if name is None else name
        if not isinstance(spelling, str) or spelling in ("", "<lambda>"):
            raise BadTypeError(f"The operator's name is {spelling!r}; give one: operator('name').")
        if not isinstance(op_type, str | None):
            raise BadTypeError(f"Operator {spelling!r}: op_type is {op_type!r}; expected a string.")
        if is_built_in(spelling):
            raise GraphError(
                f"The name {spelling!r} is built in, and cannot be replaced. Choose another. For "
                f"a Custom node, write operator({f'my_{spelling}'!r}, op_type={spelling!r})."
            )
        op = _declared(spelling, function, shapes, outputs)
        if replaced := OPERATORS.get(spelling):
            for key in [key for key, other in _by_op_type.items() if other is replaced]:
                del _by_op_type[key]
        OPERATORS[spelling] = _by_op_type[op_type or spelling] = op
        return function

    return declare


def shorthand_or_operator(
    name: str, listed_names: Sequence[str], shorthands: types.ModuleType, functions: Namespace
) -> Any:
    """What `sym` or `nd` gives for `name`. A shorthand gives way to a user's operator."""
    if name in listed_names and not isinstance(OPERATORS.get(name), CustomOperator):
        return getattr(shorthands, name)
    return functions.__getattr__(name)


def is_built_in(name: str) -> bool:
    """Whether `name` is closed to users' operators."""
    return name in _taken or name in CLOSED


def find_custom(op_type: str) -> Operator | None:
    """The user's operator for a `Custom` node, if there is one."""
    return _by_op_type.get(op_type)


def custom(op_type: str) -> Operator:
    """The user's operator that a call of `Custom` asks for."""
    if isinstance(op_type, str) and op_type in _by_op_type:
        return _by_op_type[op_type]
    raise GraphError(
        f"Custom: op_type is {op_type!r}; the registered ones are {listed(_by_op_type)}."
        f"{did_you_mean(str(op_type), _by_op_type)} "
        "Register a JAX function with @placement.operator."
    )


def _declared(
    name: str, function: Callable[..., Any], shapes: InputShapes | None, outputs: Outputs
) -> Operator:
    try:
        written = inspect.signature(function)
    except (TypeError, ValueError):
        raise BadTypeError(f"Operator {name!r}: {function!r} is not a Python function.") from None
    scope = getattr(inspect.unwrap(function), "__globals__", {})
    parameters = [_parameter(name, parameter, scope) for parameter in written.parameters.values()]
    inputs = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    variadic = any(p.kind is p.VAR_POSITIONAL for p in parameters)
    if variadic and inputs:
        raise BadTypeError(f"Operator {name!r}: take named inputs or *inputs, not both.")
    counted = variadic and "num_args" not in written.parameters
    if counted:
        parameters.append(
            inspect.Parameter("num_args", inspect.Parameter.KEYWORD_ONLY, annotation=int)
        )
    names = _output_names(name, outputs, _resolved(written.return_annotation, scope))

    def call(*arrays: jax.Array, **keywords: Any) -> tuple[jax.Array, ...]:
        arrays += tuple(keywords.pop(slot) for slot in inputs)
        if counted:
            del keywords["num_args"]
        # The function sees JAX's usual 32-bit defaults, unless it is given 64-bit data.
        with jax.enable_x64(any(array.dtype.itemsize >= 8 for array in arrays)):
            return _results(function(*arrays, **keywords), len(names))

    call.__doc__ = inspect.getdoc(function)
    vars(call)["__signature__"] = inspect.Signature(parameters)
    rule = None if shapes is None else _shape_rule(name, shapes, inputs, parameters)
    return CustomOperator(name, call, outputs=lambda a: names, shapes=rule, types=_floating_type)


def _resolved(annotation: Any, scope: dict[str, Any]) -> Any:
    """An annotation that may be postponed as text; empty if it names what does not exist."""
    if not isinstance(annotation, str):
        return annotation
    holder = types.SimpleNamespace(__annotations__={"value": annotation})
    try:
        return typing.get_type_hints(holder, scope)["value"]
    except (NameError, SyntaxError, AttributeError, TypeError):
        return inspect.Parameter.empty


def _parameter(name: str, parameter: inspect.Parameter, scope: dict[str, Any]) -> inspect.Parameter:
    """A parameter as the registry wants it: an input with nothing else, or a typed attribute."""
    where = f"Operator {name!r}: the parameter {parameter.name!r}"
    if parameter.kind is parameter.VAR_KEYWORD:
        raise BadTypeError(f"{where} takes any keyword. Name each attribute, after a *.")
    if parameter.name in _RESERVED:
        raise BadTypeError(f"{where} has a reserved name; avoid {listed(_RESERVED)}.")
    if parameter.kind is parameter.VAR_POSITIONAL:
        return parameter.replace(annotation=parameter.empty)
    if parameter.kind is not parameter.KEYWORD_ONLY:
        if parameter.default is not parameter.empty:
            raise BadTypeError(
                f"{where} is positional, so it is an input, and cannot have a default. "
                "To make it an attribute, put a * before it."
            )
        return inspect.Parameter(parameter.name, parameter.POSITIONAL_OR_KEYWORD)
    kind = _resolved(parameter.annotation, scope)
    if kind is parameter.empty:
        kind = _type_of(parameter.default)
    kind = DType if kind is np.dtype else kind
    if not _can_parse(kind):
        raise BadTypeError(
            f"{where} needs a type that a file can hold. Annotate it as int, float, bool, str, "
            "np.dtype, a Literal of strings or tuple[int, ...], with `| None` if it is optional."
        )
    return parameter.replace(annotation=kind)


def _can_parse(kind: Any) -> bool:
    origin, members = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return all(member is type(None) or _can_parse(member) for member in members)
    if origin is tuple:
        return members[1:] == (...,) and members[0] in (int, float, bool, int | None, float | None)
    if origin is Literal:
        return all(isinstance(member, str) for member in members)
    return origin is np.dtype or kind in (int, float, bool, str)


def _type_of(default: Any) -> Any:
    if isinstance(default, tuple):
        whole = all(isinstance(item, int) for item in default)
        return tuple[int, ...] if whole else tuple[float, ...]
    if isinstance(default, np.dtype):
        return DType
    return inspect.Parameter.empty if default is None else type(default)


def _output_names(name: str, outputs: Outputs, returned: Any) -> tuple[str, ...]:
    if outputs is None:
        members = typing.get_args(returned) if typing.get_origin(returned) is tuple else ()
        outputs = 1 if not members or ... in members else len(members)
    if isinstance(outputs, int) and outputs >= 1:
        return ("output",) if outputs == 1 else tuple(f"output{i}" for i in range(outputs))
    names = tuple(outputs) if isinstance(outputs, list | tuple) else ()
    if not names or not all(isinstance(n, str) for n in names) or len(set(names)) < len(names):
        raise BadTypeError(
            f"Operator {name!r}: outputs is {outputs!r}; expected a count or a list of "
            "different names."
        )
    return names


def _results(returned: Any, count: int) -> tuple[jax.Array, ...]:
    results = tuple(returned) if isinstance(returned, tuple | list) else (returned,)
    for result in results:
        if not isinstance(result, jax.Array | np.ndarray | np.generic | int | float):
            raise GraphError(f"its function returned a {type(result).__name__}; expected arrays")
    if len(results) != count:
        raise GraphError(
            f"its function returned {len(results)} arrays, but it is declared with {count}. "
            f"Declare it with operator(outputs={len(results)})"
        )
    return tuple(jnp.asarray(result) for result in results)


def _shape_rule(
    name: str, rule: InputShapes, inputs: Sequence[str], parameters: Sequence[inspect.Parameter]
) -> Callable[[Shapes, Attributes], None]:
    known = [p.name for p in parameters if p.kind is not p.VAR_POSITIONAL]
    if not callable(rule):
        raise BadTypeError(
            f"Operator {name!r}: shapes is {rule!r}; expected a function, such as "
            "lambda data: {'label': data[:1]}."
        )
    needs = tuple(inspect.signature(rule).parameters)
    for need in needs:
        if need not in known:
            raise BadTypeError(
                f"Operator {name!r}: its shape rule takes {need!r}; expected only names among "
                f"{listed(known)}." + did_you_mean(need, known)
            )

    def apply(shapes: Shapes, attributes: Attributes) -> None:
        if not all(is_known(shapes[need]) for need in needs if need in inputs):
            return
        told = rule(**{n: shapes[n] if n in inputs else attributes[n] for n in needs})
        if not isinstance(told, Mapping) or not told.keys() <= set(inputs):
            raise GraphError(
                f"its shape rule returned {told!r}; expected a dict of shapes for {listed(inputs)}"
            )
        for slot, shape in told.items():
            shapes[slot] = tuple(map(index, shape))

    return apply


def _floating_type(dtypes: Mapping[str, DType | None], a: Attributes) -> dict[str, DType | None]:
    """An input of unknown type takes the first floating type, and never that of an index."""
    floating = (t for t in dtypes.values() if t is not None and is_float(t))
    return dict.fromkeys(dtypes, next(floating, None))
