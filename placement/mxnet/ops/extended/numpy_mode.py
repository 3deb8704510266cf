"""The operators of a model exported in MXNet's NumPy mode.

Many are other names for the usual operators. The rest follow NumPy where the two differ: a result
may have no axes, a comparison gives truth values, and operands of two types are promoted.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from placement.errors import GraphError, ShapeError
from placement.mxnet.ops import join_split, layout
from placement.mxnet.ops.attributes import DTYPES, DType
from placement.mxnet.ops.checks import (
    as_element,
    axes_of,
    axis_of,
    is_float,
    one_type,
    types_shared_by,
)
from placement.mxnet.ops.reduce import Axes
from placement.mxnet.ops.registry import OPERATORS, operator
from placement.mxnet.ops.shapes import same_shape

_FLOAT32 = DTYPES["float32"]

# Each operator's other names, which take the same attributes and mean the same.
_ALIASES = {
    **{
        name: f"_npi_{name}"
        for name in (
            *("argsort", "clip", "expand_dims", "sort", "take", "tile", "stack", "negative"),
            *("sign", "square", "ceil", "floor", "fix", "trunc", "rint", "arccos", "arccosh"),
            *("arcsin", "arcsinh", "arctan", "arctanh", "cbrt", "cos", "cosh", "degrees", "exp"),
            *("expm1", "log", "log10", "log1p", "log2", "radians", "reciprocal", "sin", "sinh"),
            *("sqrt", "tan", "tanh"),
        )
    },
    **{
        name: f"_npx_{name}"
        for name in (
            *("batch_dot", "erf", "erfinv", "gamma", "gammaln", "one_hot", "pick", "relu"),
            *("reshape_like", "shape_array", "sigmoid", "topk"),
        )
    },
    "abs": "_npi_absolute _npi_abs",
    "broadcast_maximum": "_npi_maximum",
    "broadcast_minimum": "_npi_minimum",
    "Cast": "_npi_cast _npx_cast",
    "Embedding": "_npx_embedding",
    "Flatten": "_npx_batch_flatten",
    "gather_nd": "_npi_gather_nd _npx_gather_nd",
    "repeat": "_np_repeat",
    "SequenceMask": "_npx_sequence_mask",
    "slice": "_npi_slice _npx_slice",
    "SwapAxis": "_npi_swapaxes",
    "_arange": "_npi_arange",
    "_contrib_arange_like": "_npx_arange_like",
    "_copy": "_np_copy",
    "_full": "_npi_full",
    "_hypot_scalar": "_npi_hypot_scalar",
    "_maximum_scalar": "_npi_maximum_scalar",
    "_minimum_scalar": "_npi_minimum_scalar",
    "_rnn_param_concat": "_npi_rnn_param_concat",
    "_split_v2": "_npi_split",
}
for _name, _others in _ALIASES.items():
    OPERATORS.update(dict.fromkeys(_others.split(), OPERATORS[_name]))


def _like(usual: str, name: str, function: Callable[..., Array], doc: str) -> None:
    """Declare `function`, which has the inputs and the shape rule of the operator `usual`."""
    function.__doc__ = f"`{usual}`{doc}"
    OPERATORS[name] = dataclasses.replace(
        OPERATORS[usual], name=name, function=function, aliases=()
    )


def _floats(array: Array) -> Array:
    return array if is_float(array.dtype) else array.astype(_FLOAT32)


_like("logical_not", "_npi_logical_not", lambda data: data == 0, ", as truth values.")


def _declare_binary(name: str, usual: str, scalar_forms: Sequence[str] = ("", "r")) -> None:
    """`scalar_forms` has `""` for a number on the right, and `"r"` for one on the left."""
    kernel, is_test = OPERATORS[usual].function, name.startswith(("equal", "not", "great", "less"))

    def arrays(lhs: Array, rhs: Array) -> Array:
        dtype = jnp.promote_types(lhs.dtype, rhs.dtype)
        if name == "true_divide" and not is_float(dtype):
            dtype = _FLOAT32
        is_logic = dtype == np.bool_  # Truth values add as `or`, and multiply as `and`.
        result: Array = kernel(*(x.astype(np.int8 if is_logic else dtype) for x in (lhs, rhs)))
        return result != 0 if is_test or is_logic else result

    def declare_scalar(side: str) -> None:
        def with_scalar(data: Array, *, scalar: float = 1.0, is_int: bool = True) -> Array:
            if not is_float(data.dtype) and not (is_int and scalar.is_integer()):
                data = data.astype(_FLOAT32 if name == "true_divide" else np.float64)
            elif data.dtype == np.bool_:
                data = data.astype(np.int64)
            number = lax.full((), as_element(scalar, data.dtype, "scalar"), data.dtype)
            return arrays(number, data) if side else arrays(data, number)

        with_scalar.__doc__ = f"`_npi_{name}`, with `scalar` on the {'left' if side else 'right'}."
        operator(f"_npi_{side}{name}_scalar", shapes=same_shape)(with_scalar)

    doc = ", as truth values." if is_test else ", of operands promoted to one type."
    _like(usual, f"_npi_{name}", arrays, doc)
    for side in scalar_forms:
        declare_scalar(side)


_declare_binary("add", "broadcast_add", [""])
_declare_binary("multiply", "broadcast_mul", [""])
_declare_binary("subtract", "broadcast_sub")
_declare_binary("true_divide", "broadcast_div")
_declare_binary("mod", "broadcast_mod")
_declare_binary("power", "broadcast_power")
_declare_binary("hypot", "broadcast_hypot", [])
for _name in ("equal", "not_equal", "greater", "greater_equal", "less", "less_equal"):
    _declare_binary(_name, f"broadcast_{_name.replace('less', 'lesser')}", [""])


def _declare_reduction(name: str, usual: str) -> None:
    kernel = OPERATORS[usual].function

    def reduction(
        a: Array,
        *,
        axis: Axes | None = None,
        dtype: DType | None = None,
        keepdims: bool = False,
        initial: None = None,
    ) -> Array:
        if dtype is None and usual == "mean":
            a = _floats(a)
        elif dtype is not None or a.dtype == np.bool_:
            a = a.astype(np.int64 if dtype is None else dtype)
        axes = tuple(range(a.ndim)) if axis is None else axes_of(axis, a.ndim, owner="a")
        if not axes:
            return a
        result: Array = kernel(a, axis=axes, keepdims=True)
        return result if keepdims else lax.squeeze(result, axes)

    reduction.__doc__ = f"`{usual}`, in type `dtype`. Over all axes, the result has none."
    operator(*name.split())(reduction)


_declare_reduction("_np_sum", "sum")
_declare_reduction("_np_prod _np_product", "prod")
_declare_reduction("_np_max _np_amax", "max")
_declare_reduction("_np_min _np_amin", "min")
_declare_reduction("_npi_mean", "mean")


def _declare_search(name: str, search: Callable[..., Array]) -> None:
    def position(data: Array, *, axis: int | None = None, keepdims: bool = False) -> Array:
        along = None if axis is None else axis_of(axis, data.ndim)
        return search(data, along, keepdims=keepdims).astype(np.int64)

    position.__doc__ = f"`{name}`, as int64."
    operator(f"_npi_{name}")(position)


_declare_search("argmax", jnp.argmax)
_declare_search("argmin", jnp.argmin)


@operator("_np_reshape")
def reshape(a: Array, *, newshape: Axes, order: Literal["C"] = "C") -> Array:
    """`a` in a new shape, of which one size may be -1."""
    return a.reshape(newshape)


@operator("_npx_reshape", "_npi_reshape")
def coded_reshape(
    a: Array, *, newshape: Axes, reverse: bool = False, order: Literal["C"] = "C"
) -> Array:
    """`Reshape`, with other codes.

    -1 is inferred, -2 keeps an axis, -3 drops one of size 1, -4 keeps all that remain, -5 merges
    two, and -6 splits one into the two sizes that follow.
    """
    step = -1 if reverse else 1
    unread, codes, sizes = list(a.shape[::step]), iter(newshape[::step]), list[int]()
    unfit = ShapeError(f"newshape is {newshape}, which does not fit a of shape {a.shape}.")
    for code in codes:
        count = len(unread) if code == -4 else 2 if code == -5 else 1
        read, unread = unread[:count], unread[count:]
        if code < -6 or (code < -1 and len(read) < count) or (code == -3 and read != [1]):
            raise unfit
        if code == -6:
            pair = [next(codes, 0), next(codes, 0)]
            parts = [read[0] // max(*pair, 1) if size == -1 else size for size in pair]
            if min(parts) < 1 or parts[0] * parts[1] != read[0]:
                raise unfit
            sizes += parts
        elif code != -3:
            sizes += [code] if code >= -1 else [read[0] * read[1]] if code == -5 else read
    return a.reshape(sizes[::step])


@operator("_np_transpose")
def transpose(a: Array, *, axes: Axes = ()) -> Array:
    """`a` with its axes in the order `axes`, or by default reversed."""
    return layout.transpose(a, axes=axes)


@operator("_np_moveaxis")
def moveaxis(a: Array, *, source: Axes, destination: Axes) -> Array:
    """`a` with the axes `source` moved to the places `destination`."""
    return jnp.moveaxis(a, source, destination)


@operator("_np_squeeze")
def squeeze(a: Array, *, axis: Axes | None = None) -> Array:
    """`a` without the axes `axis`, each of size 1, or by default without all such axes."""
    return jnp.squeeze(a, axis)


@operator("_npi_flip", shapes=same_shape)
def flip(data: Array, *, axis: Axes) -> Array:
    """The data in reverse order along the axes `axis`, or along all if that is None."""
    return layout.reverse(data, axis=axis or tuple(range(data.ndim)))


@operator("_npi_broadcast_to")
def broadcast_to(array: Array, *, shape: Axes = ()) -> Array:
    """The array stretched to `shape`, which may have more axes. -2 there keeps a size."""
    array = lax.broadcast_to_rank(array, max(len(shape), array.ndim))
    return layout.broadcast_to(array, shape=tuple(0 if size == -2 else size for size in shape))


@operator("_npi_concatenate", outputs=lambda a: ("out",))
def concatenate(*data: Array, num_args: int, axis: int | None = 0, dim: int | None = None) -> Array:
    """The inputs end to end along `axis`, or `dim`. With neither, they are first made vectors."""
    axis = axis if dim is None else dim
    arrays = [array.ravel() for array in data] if axis is None else data
    return join_split.concat(*arrays, num_args=num_args, dim=axis or 0)


@operator("_np_dot")
def dot(a: Array, b: Array) -> Array:
    """The product along the last axis of `a` and the last but one of `b`, or its only one."""
    one_type(a=a, b=b)
    return jnp.tensordot(a, b, (-1, -2)) if a.ndim and b.ndim > 2 else jnp.dot(a, b)


@operator("_npi_matmul", outputs=lambda a: ("out",))
def matmul(a: Array, b: Array) -> Array:
    """The product of each pair of matrices. The axes before theirs broadcast."""
    one_type(a=a, b=b)
    rank = max(a.ndim, b.ndim)
    if min(a.ndim, b.ndim) > 2:
        a, b = lax.broadcast_to_rank(a, rank), lax.broadcast_to_rank(b, rank)
    return jnp.matmul(a, b)


def _choose(condition: Array, x: Any, y: Any) -> Array:
    return lax.select(*jnp.broadcast_arrays(condition != 0, x, y))


@operator("_npi_where", types=types_shared_by("x", "y"))
def where(condition: Array, x: Array, y: Array) -> Array:
    """`x` where `condition` is other than 0, and `y` elsewhere. The three broadcast."""
    one_type(x=x, y=y)
    return _choose(condition, x, y)


@operator("_npi_where_lscalar", types=types_shared_by("x"))
def where_left_scalar(condition: Array, x: Array, *, scalar: float = 0.0) -> Array:
    """`scalar` where `condition` is other than 0, and `x` elsewhere."""
    return _choose(condition, full_like(x, fill_value=scalar), x)


@operator("_npi_where_rscalar", types=types_shared_by("y"))
def where_right_scalar(condition: Array, y: Array, *, scalar: float = 0.0) -> Array:
    """`y` where `condition` is other than 0, and `scalar` elsewhere."""
    return _choose(condition, y, full_like(y, fill_value=scalar))


@operator("_npi_full_like", shapes=same_shape, hints=("ctx",))
def full_like(a: Array, *, fill_value: float, dtype: DType | None = None) -> Array:
    """`fill_value` in the shape of `a`, and by default in its type."""
    dtype = a.dtype if dtype is None else dtype
    return lax.full(a.shape, as_element(fill_value, dtype, "fill_value"), dtype)


def _declare_constant(name: str, value: int) -> None:
    def constant(*, shape: Axes = (), dtype: DType = _FLOAT32) -> Array:
        if min(shape, default=0) < 0:
            raise GraphError(f"shape is {shape}; expected sizes.")
        return lax.full(shape, value, dtype)

    constant.__doc__ = f"An array of {name}, which may have no axes."
    operator(f"_npi_{name}", hints=("ctx",))(constant)


_declare_constant("zeros", 0)
_declare_constant("ones", 1)
