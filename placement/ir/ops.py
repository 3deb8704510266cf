"""The engine's own ops: those that passes create, written with JAX's public functions."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from placement.ir.evaluate import evaluate
from placement.ir.graph import Graph, Node, Op, TensorType, Value


def make(name: str, function: Callable[..., Any], **params: Any) -> Op:
    """An op with one output, `function(*inputs, **params)`. Its name stands for the function."""
    return Op(
        name,
        lambda node, *arrays: [function(*arrays, **node.op.params)],
        params,
        key=tuple(sorted(params.items())),
    )


def with_params(op: Op, **changes: Any) -> Op:
    """`op` with some of its parameters changed."""
    key = (op.key, *sorted(changes.items()))
    return dataclasses.replace(op, params={**op.params, **changes}, key=key)


IDENTITY = make("identity", jnp.asarray)
# Asks for a spec: its parameter, or else its result's. Off a mesh it does nothing.
CONSTRAINT = make("sharding_constraint", lambda array, **asked: jnp.asarray(array))
# The model's own word that its result is to wait in the host's memory.
TO_HOST = make("device_put", jnp.asarray)
# A loop's first carry: a buffer of the loop's own, to overwrite.
CARRY = make("carry", jnp.asarray)
# A copy to the node's place, and the whole of a value that each part of the batch has some of.
# These two stand between segments, never inside one.
COPY = make("copy_to", jnp.asarray)
GATHER = make("gather_parts", jnp.asarray)
MOVES = frozenset((COPY, GATHER))
# A sum of gradients, whose terms may be added in any order. The name is JAX's.
SUM = make("add_any", lambda first, *rest: sum(rest, first))
STACK = make("stack_steps", lambda *steps: jnp.stack(steps))
UNSTACK = Op("unstack_steps", lambda node, stack: jnp.unstack(stack))
_KEEP_ZEROS = ("broadcast_in_dim", "convert_element_type", CONSTRAINT.name)


@functools.cache
def accumulator(dtype: Any) -> Any:
    """The element type that a long sum of `dtype` is kept in: float32 for any narrower float."""
    is_narrow = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return np.dtype(np.float32) if is_narrow else dtype


def widened(kind: TensorType) -> TensorType:
    """The type of a running total of values of this type."""
    dtype = accumulator(kind.dtype)
    return kind if dtype == kind.dtype else TensorType(kind.shape, dtype)


def sum_of(terms: Sequence[Value], total: Value) -> Op:
    """Adds the terms in their accumulator's type, and rounds once, to the type of `total`."""
    dtype = total.type.dtype
    is_plain = len(terms) <= 2 or accumulator(dtype) == dtype
    if is_plain and all(term.type.dtype == dtype for term in terms):
        return SUM
    return make("add_any", _wide_sum, dtype=dtype)


def _wide_sum(*terms: Any, dtype: Any) -> Any:
    first, *rest = (jnp.asarray(term, accumulator(dtype)) for term in terms)
    return sum(rest, first).astype(dtype)


def concatenate(dimension: int) -> Op:
    """Joins its inputs along `dimension`."""
    return make(
        "concatenate", lambda *parts, **p: jax.lax.concatenate(parts, **p), dimension=dimension
    )


def split(axis: int, sizes: tuple[int, ...]) -> Op:
    """Cuts its input along `axis`."""
    params = {"sizes": sizes, "axis": axis}
    return Op("split", lambda node, x: jax.lax.split(x, **node.op.params), params, (axis, sizes))


def fill(shape: tuple[int, ...]) -> Op:
    """Repeats a scalar."""
    return make("broadcast_in_dim", jax.lax.broadcast_in_dim, shape=shape, broadcast_dimensions=())


def scalar(number: float, dtype: Any) -> Value:
    """A literal."""
    return Value(TensorType((), dtype), literal=np.asarray(number, dtype))


def scan(*, length: int, reverse: bool, unroll: int | bool, num_consts: int, num_carry: int) -> Op:
    """A loop over its node's one body, whose inputs are constants, carries and slices.

    JAX's own primitive fixes the body inside its parameters; this one lets passes change it. Given
    the further parameter `in_place`, so many of its last results overwrite its last operands.
    """

    def apply(node: Node, *arrays: Any) -> list[Any]:
        return run_scan(node, arrays, functools.partial(evaluate, node.bodies[0]))

    params = {
        "length": length,
        "reverse": reverse,
        "unroll": unroll,
        "num_consts": num_consts,
        "num_carry": num_carry,
    }
    return Op("scan", apply, params, key=tuple(params.values()))


def run_scan(node: Node, arrays: Sequence[Any], turn: Callable[..., Sequence[Any]]) -> list[Any]:
    """A scan's results, given the function that its body is. XLA overwrites only carries."""
    params, (consts, carry, sliced) = node.op.params, scan_parts(node, arrays)
    count, length = params.get("in_place", 0), params["length"]
    sliced, stacks = sliced[: len(sliced) - count], sliced[len(sliced) - count :]

    def step(state: Any, own: Any) -> tuple[Any, Sequence[Any]]:
        (carry, stacks), (slices, at) = state, own
        olds = (jax.lax.dynamic_index_in_dim(each, at, keepdims=False) for each in stacks)
        results = turn(*consts, *carry, *slices, *olds)
        pairs = zip(stacks, results[len(results) - count :], strict=True)
        stacks = [jax.lax.dynamic_update_index_in_dim(each, new, at, 0) for each, new in pairs]
        return (list(results[: len(carry)]), stacks), results[len(carry) : len(results) - count]

    own = sliced, jnp.arange(length, dtype=np.uint32) if count else None
    (carry, stacks), stacked = jax.lax.scan(
        step, (carry, stacks), own, length, params["reverse"], params["unroll"]
    )
    return [*carry, *stacked, *stacks]


def scan_parts(node: Node, items: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """One item for each input of a scan, divided into constants, carries and sliced operands."""
    consts = node.op.params["num_consts"]
    carried = consts + node.op.params["num_carry"]
    return list(items[:consts]), list(items[consts:carried]), list(items[carried:])


def cond(has_effects: bool) -> Op:
    """Runs the body that its first input chooses, on its other inputs."""

    def apply(node: Node, index: Any, *arrays: Any) -> Any:
        branches = [functools.partial(evaluate, body) for body in node.bodies]
        return jax.lax.switch(index, branches, *arrays)

    return Op("cond", apply, has_effects=has_effects)


def is_cond(node: Node) -> bool:
    """Whether its op is that one, and not JAX's choice by platform."""
    return node.op.name == "cond" and not node.op.params


def loop(length: int | None) -> Op:
    """Runs its body on constants and carries: `length` times, or while the first carry is true.

    Its body has places, and the plan holds it as an instruction unless they are all one. It does
    then too if it has the parameter `fetches`: its turns fetch constants from the host's memory.
    """

    def apply(node: Node, *arrays: Any) -> list[Any]:
        consts, first = loop_parts(node, arrays)

        def turn(carry: list[Any]) -> list[Any]:
            return evaluate(node.bodies[0], *consts, *carry)

        if length is None:
            return jax.lax.while_loop(lambda carry: carry[0], turn, first)
        return jax.lax.scan(lambda carry, _: (turn(carry), None), first, length=length)[0]

    return Op("loop", apply, {} if length is None else {"length": length}, key=length)


def loop_parts(node: Node, items: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """One item for each input of a `loop`, divided into constants and carries."""
    consts = len(items) - len(node.outputs)
    return list(items[:consts]), list(items[consts:])


def while_loop(*, cond_nconsts: int, body_nconsts: int) -> Op:
    """Runs its first body while its second says so. Each takes its own constants, then the carries.

    Under `vmap` the predicate has axes, and a carry changes only where it holds.
    """

    def apply(node: Node, *arrays: Any) -> list[Any]:
        (body, test), (tested, consts, first) = node.bodies, while_parts(node, arrays)

        def goes_on(carry: list[Any]) -> Any:
            return jnp.asarray(evaluate(test, *tested, *carry)[0])

        def turn(carry: list[Any]) -> list[Any]:
            results = evaluate(body, *consts, *carry)
            if not test.outputs[0].value.type.shape:
                return results
            return list(map(functools.partial(where_leading, goes_on(carry)), results, carry))

        return jax.lax.while_loop(lambda carry: goes_on(carry).any(), turn, first)

    params = {"cond_nconsts": cond_nconsts, "body_nconsts": body_nconsts}
    return Op("while", apply, params, key=tuple(params.values()))


def while_parts(node: Node, items: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """One item for each input of a `while`: the test's constants, the body's, and the carries."""
    tested = node.op.params["cond_nconsts"]
    consts = tested + node.op.params["body_nconsts"]
    return list(items[:tested]), list(items[tested:consts]), list(items[consts:])


def where_leading(mask: Any, new: Any, old: Any) -> Any:
    """`new` where a mask over its leading axes holds, and otherwise `old`."""
    return jax.lax.select(
        jax.lax.broadcast_in_dim(mask, jnp.shape(new), range(mask.ndim)), new, old
    )


def zeros(value: Value, cause: Node) -> Node:
    """A node that makes `value` all zeros."""
    shape, dtype, _ = value.type
    if isinstance(dtype, np.dtype):
        return Node(fill(shape), (scalar(0, dtype),), (value,), cause.origin, cause.phase)
    keys = make("empty", jnp.zeros, shape=shape, dtype=dtype)
    return Node(keys, (), (value,), cause.origin, cause.phase)


def is_zeros(graph: Graph, value: Value) -> bool:
    """Whether `value` is plainly all zeros."""
    while value.literal is None:
        node = graph.producers.get(value)
        if node is None or node.op.name not in _KEEP_ZEROS:
            return False
        value = node.inputs[0]
    return not np.asarray(value.literal).any()
