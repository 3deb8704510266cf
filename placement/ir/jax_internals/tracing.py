"""From a function to a `Graph`, by way of its jaxpr."""

import functools
import itertools
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import CodeType
from typing import Any, NamedTuple

import jax
import numpy as np
from jax._src import core as jax_core
from jax._src import literals
from jax.extend import core, source_info_util

from placement.ir import constraints, ops, per_part, primitives, shard_maps
from placement.ir.graph import Graph, Node, Op, Origin, Phase, Port, TensorType, Value
from placement.ir.jax_internals.jaxprs import is_jaxpr, jaxprs_in, opened, type_of
from placement.ir.jax_internals.pallas import fitted_grid, grid_letters
from placement.ir.jax_internals.settings import (
    assuming_cudnn,
    names_a_mesh,
    outside_mesh,
    without_its_mesh,
)
from placement.ir.primitives import Kind
from placement.tags import GROUP_SCOPE, MARK_SCOPE, PER_PART_STATISTICS

_CALLS = primitives.of_kind(Kind.CALL)
# The functions whose statistics are taken part by part when the batch is split.
_BATCH_NORMS = (".BatchNorm.__call__", ".batch_norm", ".batchnorm")
# The mark on whatever was traced for its derivative, forward or backward.
DIFFERENTIATED = "differentiated"


def trace(
    function: Callable[..., Sequence[Any]],
    types: Sequence[TensorType],
    names: Sequence[str] = (),
    shardings: Sequence[Any] = (),
) -> Graph:
    """The graph of a function from arrays to a list of arrays, with nested calls inlined.

    Inputs take the `names`, and other values are named by scope, primitive and source line. Arrays
    that the function closes over become literals. The graph names axes of meshes, but no mesh.
    """
    examples = [
        jax.ShapeDtypeStruct(t.shape, t.dtype, weak_type=t.weak, sharding=sharding)
        for t, sharding in itertools.zip_longest(types, shardings)
    ]
    with assuming_cudnn:
        jaxpr = jax.make_jaxpr(function)(*examples)
    return _graph(jaxpr, _Scope(), names)


def is_ordered_effect(op: Op) -> bool:
    """Whether the op is a print or a callback that was given `ordered=True`."""
    effect = type(op.params.get("effect")).__name__
    return op.has_effects and (bool(op.params.get("ordered")) or effect.startswith("Ordered"))


class _Scope(NamedTuple):
    """What the name stacks around an equation say."""

    names: tuple[str, ...] = ()
    group: str | None = None
    phase: Phase = Phase.FORWARD
    marks: tuple[str, ...] = ()
    source: str = ""

    def entering(self, equation: Any) -> "_Scope":
        names, group, phase, marks, source = self
        for element in equation.source_info.name_stack.stack:
            if type(element).__name__ == "Transform":
                phase = Phase.BACKWARD if element.name == "transpose" else phase
                if element.name == "jvp" and DIFFERENTIATED not in marks:
                    marks = (*marks, DIFFERENTIATED)
            elif element.name.startswith(GROUP_SCOPE):
                group = element.name.removeprefix(GROUP_SCOPE)
            elif element.name.startswith(MARK_SCOPE):
                marks = (*marks, element.name.removeprefix(MARK_SCOPE))
            else:
                names = (*names, element.name)
        # Inside a function of JAX's own there is no line of the user's, so the call's is kept.
        source = _line(source_info_util.summarize(equation.source_info)) or source
        traceback = equation.source_info.traceback
        callers = traceback.raw_frames()[0] if traceback else ()
        if PER_PART_STATISTICS not in marks and _in_batch_norm(callers):
            marks = (*marks, PER_PART_STATISTICS)
        return _Scope(names, group, phase, marks, source)

    def origin(self, kind: str) -> Origin:
        return Origin("/".join(self.names), kind, self.group, self.marks, self.source)

    def label(self, kind: str) -> str:
        label = "/".join((*(self.names or filter(None, [self.group])), kind))
        return f"{label} ({self.source})" if self.source else label


def _in_batch_norm(callers: Sequence[CodeType]) -> bool:
    """Whether one of these functions, innermost first, is a BatchNorm within the traced one."""
    for code in callers:
        if code is trace.__code__:
            break
        if f".{code.co_qualname}".endswith(_BATCH_NORMS):
            return True
    return False


@functools.lru_cache(maxsize=1 << 12)
def _line(summary: str) -> str:
    """`model.py:12` from `/home/me/model.py:12:8 (layer)`."""
    match = re.search(r"([^/\\]+?:[0-9]+)(:[0-9]+)?( \(.*\))?$", summary)
    return match[1] if match else ""


def _graph(jaxpr: Any, scope: _Scope, names: Sequence[str] = ()) -> Graph:
    named = itertools.zip_longest(opened(jaxpr).invars, names, fillvalue="")
    inputs = [Value(type_of(variable), name) for variable, name in named]
    nodes: list[Node] = []
    outputs = _inline(jaxpr, inputs, scope, nodes)
    return Graph(tuple(map(Port, inputs)), tuple(nodes), tuple(map(Port, outputs)))


def _inline(jaxpr: Any, inputs: Sequence[Value], outer: _Scope, nodes: list[Node]) -> list[Value]:
    """Append the jaxpr's equations to `nodes`, and return its outputs."""
    body = opened(jaxpr)
    values = dict(zip(body.invars, inputs, strict=True))
    for variable, constant in zip(body.constvars, getattr(jaxpr, "consts", ()), strict=True):
        values[variable] = _constant(type_of(variable), constant, outer, nodes)

    def read(atom: Any) -> Value:
        is_literal = isinstance(atom, core.Literal)
        return _constant(type_of(atom), atom.val, outer, nodes) if is_literal else values[atom]

    for equation in body.eqns:
        scope = outer.entering(equation)
        operands = tuple(map(read, equation.invars))
        name = equation.primitive.name
        results: Sequence[Value]
        params, before, after = _shardings(equation)
        if before:
            operands = _constrained(operands, before, scope, nodes)
        if name in _CALLS:
            results = _inline(*_callee(equation, operands), scope, nodes)
        elif params is None:
            results = operands
        else:
            origin = scope.origin(name)
            results = [Value(type_of(variable), scope.label(name)) for variable in equation.outvars]
            # A kernel's own program works on references and semaphores, so it stays closed.
            inner = () if primitives.is_opaque(name) else jaxprs_in(equation.params)
            bodies = tuple(_graph(each, scope) for each in inner)
            op = _control(equation, bodies) or _op(equation, params)
            nodes.append(Node(op, operands, tuple(results), origin, scope.phase, bodies=bodies))
        if after:
            results = _constrained(results, after, scope, nodes)
        values.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in body.outvars]


def _shardings(equation: Any) -> tuple[Any, Sequence[Op | None], Sequence[Op | None]]:
    """Its parameters without shardings, and those as constraints on its operands and results.

    There are no parameters if it does nothing else.
    """
    name, params = equation.primitive.name, equation.params

    def asking(shardings: Sequence[Any], atoms: Any, is_type: bool = False) -> list[Op | None]:
        pairs = zip(shardings, atoms, strict=True)
        return [constraints.constraint(s, len(atom.aval.shape), is_type) for s, atom in pairs]

    results = equation.outvars
    if name == "jit":
        before = asking(params["in_shardings"], equation.invars)
        return params, before, asking(params["out_shardings"], results)
    if name == "sharding_constraint":
        return None, (), asking([params["sharding"]], results)
    if name == "reshard":
        return None, (), asking([params["dst_sharding"]], results, is_type=True)
    if name == "device_put" and any(map(_is_ours_to_place, params["devices"])):
        return None, list(map(_to_host, params["devices"])), asking(params["devices"], results)
    if name == "pvary":
        return None, (), ()
    params, sharding = constraints.result_sharding(params)
    return params, (), asking([sharding] * len(results), results, is_type=True) if sharding else ()


def _is_ours_to_place(target: Any) -> bool:
    return isinstance(target, jax.NamedSharding | jax.memory.Space) or bool(_to_host(target))


def _to_host(target: Any) -> Op | None:
    is_host = target is jax.memory.Space.Host or constraints.is_in_host_memory(target)
    return ops.TO_HOST if is_host else None


def _constrained(
    values: Sequence[Value], asked: Sequence[Op | None], scope: _Scope, nodes: list[Node]
) -> tuple[Value, ...]:
    results = list(values)
    for position, (value, op) in enumerate(zip(values, asked, strict=True)):
        if op:
            results[position] = result = Value(value.type, value.name or scope.label(op.name))
            nodes.append(Node(op, (value,), (result,), scope.origin(op.name), scope.phase))
    return tuple(results)


def _has_effects(equation: Any) -> bool:
    """JAX counts the use of a named axis among them, though it has none."""
    return not all(isinstance(each, jax_core.NamedAxisEffect) for each in equation.effects)


def _callee(equation: Any, operands: Sequence[Value]) -> tuple[Any, Sequence[Value]]:
    """The jaxpr that a call runs, now that JAX has differentiated it, and that jaxpr's operands."""
    params = equation.params
    if equation.primitive.name != "custom_linear_solve":
        return next(jaxprs_in(params)), operands
    # Each of its four functions has constants of its own, and the right-hand side comes last.
    _, start, stop, end = itertools.accumulate(params["const_lengths"])
    return params["jaxprs"].solve, (*operands[start:stop], *operands[end:])


def _constant(kind: TensorType, array: Any, scope: _Scope, nodes: list[Node]) -> Value:
    """A literal. NumPy cannot hold a typed key, so that is made from a literal of its bits."""
    if isinstance(array, literals.TypedNdArray) and not array.aval.sharding.mesh.empty:
        with outside_mesh():
            aval = jax.core.ShapedArray(kind.shape, kind.dtype, weak_type=kind.weak)
        array = literals.TypedNdArray(np.asarray(array), aval)
    if isinstance(kind.dtype, np.dtype) or isinstance(array, jax.core.Tracer):
        return Value(kind, literal=array)
    with jax.ensure_compile_time_eval():
        bits = np.asarray(jax.random.key_data(array))
    op = ops.make("random_wrap", jax.random.wrap_key_data, impl=jax.random.key_impl(array))
    inputs, key = (Value(TensorType(bits.shape, bits.dtype), literal=bits),), Value(kind, "key")
    nodes.append(Node(op, inputs, (key,), Origin("", op.name, source=scope.source), scope.phase))
    return key


def _op(equation: Any, params: Mapping[str, Any]) -> Op:
    """The equation's primitive. Parameters that start with `_` are notes for the engine's rules."""
    primitive, context = equation.primitive, equation.ctx
    name = primitive.name
    if name == ops.SUM.name:
        return ops.SUM  # JAX's own takes two terms, and passes give a sum more.
    if plain := shard_maps.unchecked(name, params):
        return plain
    has_mesh = names_a_mesh(context)
    notes: dict[str, Hashable] = {}
    if name == "random_bits":
        with context.manager:
            notes["_partitionable"] = getattr(jax.config, "jax_threefry_partitionable", True)
    elif name == "pallas_call" and not equation.effects:
        notes["_grid_letters"] = grid_letters(params)

    def apply(node: Node, *arrays: Any) -> Sequence[Any]:
        given = {key: param for key, param in node.op.params.items() if key not in notes}
        if notes.get("_grid_letters"):
            given |= fitted_grid(node)
        with without_its_mesh(context) if has_mesh else context.manager:
            results = primitive.bind(*arrays, **primitive.get_bind_params(given))
        return list(results) if primitive.multiple_results else [results]

    # A jaxpr is left out of the key if one of the node's bodies stands for it. The context holds
    # the settings that take effect only when the equation is lowered.
    items, is_opaque = sorted(params.items()), primitives.is_opaque(name)
    key: Hashable = (context, *(i for i in items if is_opaque or not is_jaxpr(i[1])))
    try:
        hash(key)
    except TypeError:
        key = object()
    return Op(name, apply, {**params, **notes} if notes else params, key, _has_effects(equation))


def _control(equation: Any, bodies: Sequence[Graph]) -> Op | None:
    """For a loop or a branch, an op that runs its node's bodies, so that passes can change them."""
    name, params = equation.primitive.name, equation.params
    if name == shard_maps.NAME:
        return shard_maps.shard_map(params, *bodies)
    if name == "while":
        return ops.while_loop(**{key: params[key] for key in ("cond_nconsts", "body_nconsts")})
    if name == "per_part":
        return per_part.op(params["in_axes"], params["out_axes"], params["flops"])
    # A choice by platform stays JAX's own, which lowers only the branch that the device can run.
    if name == "cond" and not params.get("branches_platforms"):
        return ops.cond(_has_effects(equation))
    return _scan(params) if name == "scan" else None


def _scan(params: Mapping[str, Any]) -> Op:
    if "ft_in" in params:  # JAX 0.11 and later.
        consts, carry, _ = map(len, params["ft_in"].unpack())
    else:
        consts, carry = params["num_consts"], params["num_carry"]
    return ops.scan(
        length=params["length"],
        reverse=params["reverse"],
        unroll=params["unroll"] or True,
        num_consts=consts,
        num_carry=carry,
    )
