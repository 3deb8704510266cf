"""The table of primitives: each one's kind, FLOPs, axis rule and linear inputs.

A new primitive is one entry here. One that has none still runs: none of its axes is cut, and a
report says that its cost is unknown.
"""

import enum
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from placement.ir import axes, fused, per_part, resizing
from placement.ir import flops as counts
from placement.ir.axes import Rule as AxisRule
from placement.ir.graph import Graph, Node


class Kind(enum.Enum):
    """What the compiler makes of a primitive."""

    VIEW = enum.auto()  # Another shape or name for the same bytes.
    CHEAP = enum.auto()  # Computed inside whatever reads it.
    TRANSCENDENTAL = enum.auto()  # The same, but worth keeping.
    MOVE = enum.auto()  # Rearranges data, and computes its cheap operands on the fly.
    LOOP = enum.auto()  # A pass of its own over memory, such as a reduction or a gather.
    HEAVY = enum.auto()  # The same, but never worth doing twice.
    PRODUCT = enum.auto()  # Runs at the device's rate for matrix products.
    CALL = enum.auto()  # Only calls a function, so it is inlined and never becomes a node.
    CONTROL = enum.auto()  # Runs its bodies.
    KERNEL = enum.auto()  # Code that the engine cannot see into.
    IMPURE = enum.auto()  # May give another result each time.


class Primitive(NamedTuple):
    """What the engine knows of a primitive.

    Attributes:
        axes: Which of its axes can be cut; `None` if none can.
        flops: Its arithmetic; `None` if that is unknown.
        effort: The time of one of its steps, in vector additions.
        steps: How many steps it takes, if not one for each FLOP.
        linear: The inputs that it is linear in, taken together.
        is_bilinear: Whether it is linear in each input, while the other is fixed.
        is_compact: Whether it is linear in all its inputs, and its result is no larger.
        selects: Whether it reads no more of its operands than it writes.
        resize: The parameters that change with the sizes of its axes.
    """

    kind: Kind
    axes: AxisRule | None = None
    flops: counts.Rule | None = counts.none
    effort: int = 1
    steps: counts.Rule | None = None
    linear: slice = slice(0)
    is_bilinear: bool = False
    is_compact: bool = False
    selects: bool = False
    resize: resizing.Rule | None = None


_ALL, _FIRST = slice(None), slice(1)
_ARITHMETIC = Primitive(Kind.CHEAP, axes.elementwise, counts.written)
_RENAMING = Primitive(Kind.VIEW, axes.elementwise)
_COMPACT_VIEW = Primitive(Kind.VIEW, linear=_ALL, is_compact=True)
_LAYOUT = Primitive(Kind.CHEAP, linear=_ALL)
_REDUCTION = Primitive(Kind.LOOP, None, counts.read, effort=3)
_POOLING = Primitive(Kind.LOOP, axes.pooling, counts.windows(counts.written), effort=15)
_SCATTER = Primitive(Kind.LOOP, axes.scatter(), counts.updates, effort=30, steps=counts.updates)
_SORT = Primitive(Kind.HEAVY, effort=100, steps=counts.comparisons)
_HASH = Primitive(Kind.LOOP, effort=100, steps=counts.written)
_UNKNOWN = Primitive(Kind.KERNEL, flops=None)


def _matrices(flops: counts.Rule, own_axes: int = 2) -> Primitive:
    return Primitive(Kind.HEAVY, axes.stacked(own_axes), flops)


# Each key lists primitives that are alike. Some are only in newer JAX, some are Equinox's, and some
# are the engine's own.
_ENTRIES: dict[str, Primitive] = {
    # Element by element.
    "abs and ceil clamp clz complex conj eq eq_to floor fma fmuladd ge gt imag integer_pow "
    "is_finite le le_to lt lt_to max min mulhi ne nextafter not one_minus_square or "
    "population_count real rem round scale shift_left shift_right_arithmetic shift_right_logical "
    "sign square xor": _ARITHMETIC,
    "add add_any neg sub": _ARITHMETIC._replace(linear=_ALL, is_compact=True),
    "mul": _ARITHMETIC._replace(is_bilinear=True),
    "div": _ARITHMETIC._replace(effort=4, linear=_FIRST),
    "select_n": _ARITHMETIC._replace(linear=slice(1, None)),
    "polynomial": _ARITHMETIC._replace(flops=counts.polynomial),
    "acos acosh acospi asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e bessel_i1e "
    "cbrt cos cosh cospi digamma erf erf_inv erfc exp exp2 exp2m1 expm1 lgamma log log1p log2 "
    "log2p1 logistic pow rsqrt sin sinh sinpi sqrt tan tanh tanpi": _ARITHMETIC._replace(
        kind=Kind.TRANSCENDENTAL, effort=12
    ),
    # These sum a series.
    "igamma igamma_grad_a igammac polygamma random_gamma_grad regularized_incomplete_beta zeta": (
        _ARITHMETIC._replace(kind=Kind.LOOP, effort=300)
    ),
    "convert_element_type": Primitive(Kind.CHEAP, axes.elementwise, linear=_ALL, is_compact=True),
    "reduce_precision": Primitive(Kind.CHEAP, axes.elementwise),
    "identity": _COMPACT_VIEW._replace(axes=axes.elementwise),
    "copy": _RENAMING._replace(linear=_ALL),
    "name stage stop_gradient": _RENAMING,
    # Shapes. A reshape's axes depend on where the cut falls, so `compiler.batch.axes` follows them.
    "reshape": _COMPACT_VIEW._replace(resize=resizing.shape("new_sizes")),
    "squeeze": _COMPACT_VIEW._replace(axes=axes.dropping("dimensions")),
    "broadcast_in_dim": _LAYOUT._replace(axes=axes.broadcast, resize=resizing.shape("shape")),
    "iota": Primitive(Kind.CHEAP, axes.along("dimension"), resize=resizing.shape("shape")),
    "rev": _LAYOUT._replace(axes=axes.along("dimensions")),
    "slice": _LAYOUT._replace(axes=axes.sliced, selects=True, resize=resizing.sliced),
    "split": _LAYOUT._replace(axes=axes.alike, resize=resizing.split),
    "take_piece take_rows": Primitive(Kind.CHEAP, selects=True),
    "put_rows": Primitive(Kind.MOVE),
    "carry": Primitive(Kind.MOVE, axes.elementwise),
    "concatenate": Primitive(Kind.MOVE, axes.alike, linear=_ALL),
    "transpose": Primitive(
        Kind.MOVE, axes.transpose, effort=15, steps=counts.written, linear=_ALL, is_compact=True
    ),
    "pad": Primitive(
        Kind.MOVE, axes.padded, effort=10, steps=counts.written, linear=_ALL, resize=resizing.padded
    ),
    "dynamic_slice": Primitive(
        Kind.MOVE, axes.window, linear=_FIRST, selects=True, resize=resizing.shape("slice_sizes")
    ),
    "dynamic_update_slice": Primitive(Kind.MOVE, axes.window, linear=slice(2)),
    "stack stack_steps": Primitive(Kind.LOOP, axes.stack, linear=_ALL),
    "unstack unstack_steps": Primitive(Kind.LOOP, axes.dropping("axis"), linear=_ALL),
    "empty": Primitive(Kind.LOOP, axes.alike, resize=resizing.shape("shape")),
    "bitcast_convert_type random_seed random_unwrap random_wrap": Primitive(
        Kind.LOOP, axes.leading
    ),
    "tile device_put layout_constraint relayout optimization_barrier random_clone "
    "xla_metadata_value nonbatchable nondifferentiable_backward nontraceable": Primitive(
        Kind.LOOP, axes.alike
    ),
    "after_all create_token dce_sink empty2 platform_index "
    "debug_callback debug_print copy_to gather_parts join_rows pack row_offsets "
    "unpack": Primitive(Kind.LOOP),
    "combine sum_chunks": _REDUCTION._replace(effort=1),
    # Resharding inside a mesh. The time of the communication is counted apart.
    "reshard sharding_constraint": Primitive(Kind.VIEW, axes.elementwise, linear=_ALL),
    "take_shard": Primitive(Kind.CHEAP, selects=True),
    "all_gather all_reduce all_to_all ppermute reduce_scatter": Primitive(
        Kind.LOOP, axes.collective, linear=_ALL
    ),
    "axis_index ragged_all_to_all": Primitive(Kind.LOOP),
    # Reductions. Those that start with "p" are what `vmap` leaves of a collective.
    "reduce_sum": _REDUCTION._replace(
        axes=axes.dropping("axes", "sum"), linear=_ALL, is_compact=True
    ),
    "psum": _REDUCTION._replace(axes=axes.dropping("axes", "sum"), linear=_ALL),
    "reduce_max pmax": _REDUCTION._replace(axes=axes.dropping("axes", "max")),
    "reduce_min pmin": _REDUCTION._replace(axes=axes.dropping("axes", "min")),
    "reduce_prod": _REDUCTION._replace(axes=axes.dropping("axes", "prod")),
    "reduce_and": _REDUCTION._replace(axes=axes.dropping("axes", "and")),
    "reduce_or": _REDUCTION._replace(axes=axes.dropping("axes", "or")),
    "reduce_xor pxor": _REDUCTION._replace(axes=axes.dropping("axes")),
    "reduce": _REDUCTION._replace(axes=axes.dropping("dimensions")),
    "unvmap_all unvmap_any unvmap_max": _REDUCTION,
    "argmax argmin": _REDUCTION._replace(axes=axes.dropping("axes"), effort=30),
    "cumlogsumexp cummax cummin cumprod cumsum": _REDUCTION._replace(
        axes=axes.along("axis"), effort=30
    ),
    "reduce_window reduce_window_max reduce_window_min reduce_window_sum": _POOLING,
    "select_and_gather_add": _POOLING._replace(effort=60),
    "select_and_scatter_add": _POOLING._replace(flops=counts.windows(counts.read), effort=60),
    "select_and_scatter": _POOLING._replace(effort=60),
    # Indexing and sorting.
    "gather": Primitive(
        Kind.LOOP,
        axes.gather,
        effort=10,
        steps=counts.written,
        selects=True,
        resize=resizing.gather,
    ),
    "scatter": _SCATTER._replace(flops=counts.none),
    "scatter-add": _SCATTER._replace(axes=axes.scatter("sum"), linear=slice(0, 3, 2)),
    "scatter-max scatter-min scatter-mul scatter-sub": _SCATTER,
    "sort": _SORT._replace(axes=axes.along("dimension")),
    "top_k": _SORT._replace(axes=axes.along("axis")),
    "approx_top_k": _SORT._replace(axes=axes.along("reduction_dimension")),
    # Random numbers.
    "random_bits": _HASH._replace(
        kind=Kind.HEAVY, axes=axes.draw, effort=150, resize=resizing.draw
    ),
    "random_split": _HASH._replace(axes=axes.by_key),
    "random_fold_in": _HASH._replace(axes=axes.fold_in),
    "random_gamma": _HASH._replace(axes=axes.by_key, effort=1000),
    "random_poisson": _HASH._replace(effort=1000),
    "threefry2x32 threefry4x32 philox2x32 philox4x32": _HASH._replace(axes=axes.elementwise),
    "raw_bits rng_bit_generator": _HASH,
    "rng_uniform": _HASH._replace(kind=Kind.IMPURE),
    # Products.
    "dot_general": Primitive(Kind.PRODUCT, axes.dot, counts.dot, is_bilinear=True),
    "conv_general_dilated": Primitive(
        Kind.PRODUCT,
        axes.convolution,
        counts.convolution,
        is_bilinear=True,
        resize=resizing.convolution,
    ),
    "tiled_convolution": Primitive(Kind.PRODUCT, flops=counts.tiled_convolution),
    "kernel_terms": Primitive(Kind.LOOP, effort=9, steps=counts.written),
    "ragged_dot_general": Primitive(Kind.PRODUCT, fused.ragged_axes, fused.ragged_flops),
    "scaled_dot": Primitive(Kind.PRODUCT, fused.scaled_axes, counts.dot),
    "dot_general_ext": Primitive(Kind.PRODUCT, flops=counts.dot),
    "scaled_matmul_wrapper": Primitive(Kind.PRODUCT, fused.scaled_axes, fused.scaled_matmul_flops),
    "dot_product_attention_fwd_wrapper dot_product_attention_fp8_fwd_wrapper": Primitive(
        Kind.PRODUCT, fused.attention_axes, fused.attention_flops
    ),
    "dot_product_attention_bwd_wrapper dot_product_attention_fp8_bwd_wrapper": Primitive(
        Kind.PRODUCT, fused.attention_axes, fused.attention_gradient_flops
    ),
    # Linear algebra.
    "fft": Primitive(Kind.HEAVY, axes.fourier, counts.fourier),
    "cholesky": _matrices(counts.factorisation(1 / 3)),
    "lu": _matrices(counts.factorisation(2 / 3)),
    "geqp3 geqrf householder_product tridiagonal": _matrices(counts.factorisation(4 / 3)),
    "qr": _matrices(counts.factorisation(8 / 3)),
    "hessenberg": _matrices(counts.factorisation(10 / 3)),
    "eigh": _matrices(counts.factorisation(9)),
    "svd": _matrices(counts.factorisation(21)),
    "eig schur": _matrices(counts.factorisation(25)),
    "symmetric_product triangular_solve": _matrices(counts.applied(1)),
    "ormqr": _matrices(counts.applied(2)),
    "cholesky_update": _matrices(counts.each(3)),
    "tridiagonal_solve": _matrices(counts.each(8), own_axes=1),
    "lu_pivots_to_permutation": _matrices(counts.none, own_axes=1)._replace(steps=counts.written),
    # Functions.
    "call checkpoint closed_call composite custom_jvp_call custom_linear_solve custom_partitioning "
    "custom_vjp_call custom_vmap_call eval_jaxpr jit linear_call remat2 remat_opt": Primitive(
        Kind.CALL
    ),
    "cond loop over_shards scan shard_map while xla_metadata_call": Primitive(Kind.CONTROL),
    "per_part": Primitive(Kind.CONTROL, per_part.axes, resize=per_part.resize),
    "per_part_kernel": _UNKNOWN._replace(axes=per_part.axes, resize=per_part.resize),
    "pallas_call": _UNKNOWN._replace(axes=fused.grid_axes),
    "call_exported core_map cudnn_fusion ffi_call mpmd_map run_scoped run_state": _UNKNOWN,
    "dynamic_update_slice_async_done dynamic_update_slice_async_start": _UNKNOWN,
    "io_callback pure_callback": _UNKNOWN._replace(kind=Kind.IMPURE),
}
TABLE = {name: entry for names, entry in _ENTRIES.items() for name in names.split()}


def _names(test: Callable[[Primitive], bool]) -> frozenset[str]:
    return frozenset(name for name, entry in TABLE.items() if test(entry))


def of_kind(*kinds: Kind) -> frozenset[str]:
    """The names of the primitives of these kinds."""
    return _names(lambda entry: entry.kind in kinds)


# XLA computes these inside whatever reads them, so their results seldom reach memory.
FUSIBLE = of_kind(Kind.VIEW, Kind.CHEAP, Kind.TRANSCENDENTAL)
# Each element of their results is cheap to make, from one element of each operand.
FUSIBLE_OR_TRANSPOSE = FUSIBLE | {"transpose"}
TRANSCENDENTAL = of_kind(Kind.TRANSCENDENTAL)
PRODUCTS = of_kind(Kind.PRODUCT)
COSTLY = of_kind(Kind.PRODUCT, Kind.HEAVY, Kind.KERNEL)
VIEWS = of_kind(Kind.VIEW)
ELEMENTWISE = FUSIBLE & _names(lambda entry: entry.axes is axes.elementwise)
COMPACT = _names(lambda entry: entry.is_compact)


def is_opaque(name: str) -> bool:
    """Whether the engine leaves closed any programs among the primitive's parameters."""
    return TABLE.get(name, _UNKNOWN).kind is Kind.KERNEL


def of(node: Node) -> Primitive:
    """The entry of the node's primitive."""
    return TABLE.get(node.op.name, _UNKNOWN)


def axes_of(node: Node) -> axes.Axes | None:
    """The node's letters; `None` if none of its axes can be cut."""
    rule = of(node).axes
    return rule(node) if rule else None


def flops(node: Node) -> int:
    """Arithmetic operations, a multiply-add being two. Ask `has_known_cost` of a zero."""
    entry = TABLE.get(node.op.name, _UNKNOWN)
    if entry.kind is Kind.CONTROL:
        return sum(turns * sum(map(flops, body.nodes)) for body, turns in bodies_run(node))
    return (entry.flops or fused.estimated_flops)(node)


def has_known_cost(node: Node) -> bool:
    """Whether a rule or its own estimate gives its arithmetic. Its bodies are not looked at."""
    return of(node).flops is not None or fused.estimate(node) is not None


def bodies_run(node: Node) -> Sequence[tuple[Graph, int]]:
    """The bodies of a loop or a branch that count towards its cost, each with its turns.

    A `while` counts one turn, and a `cond` its longest branch.
    """
    if of(node).kind is not Kind.CONTROL:
        return ()
    if node.op.name == "per_part":
        return [(node.bodies[node.op.params["body"]], 1)]
    if node.op.name == "cond":
        return [(max(node.bodies, key=_length), 1)]
    turns = node.op.params.get("shards" if node.op.name == "shard_map" else "length", 1)
    return [(body, int(turns)) for body in node.bodies]


def _length(body: Graph) -> int:
    return sum(flops(node) + counts.written(node) for node in body.nodes)


def every_node(graph: Graph) -> Iterator[Node]:
    """The graph's nodes, and those inside its loops and branches."""
    for node in graph.nodes:
        yield node
        for body in node.bodies if node.bodies and not is_opaque(node.op.name) else ():
            yield from every_node(body)
