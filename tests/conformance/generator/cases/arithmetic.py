"""Cases for arithmetic, products, reductions and ordering."""

from ..casekit import FORWARD, S, fixed, ints, positive, real, span

# Operator -> the interval its input is drawn from.
UNARY = {
    **dict.fromkeys(
        "abs sign negative square exp expm1 sin cos sinh cosh tanh arctan arcsinh erf relu "
        "sigmoid softsign floor ceil round rint fix trunc degrees radians identity".split(),
        (-3, 3),
    ),
    **dict.fromkeys(
        "sqrt rsqrt cbrt rcbrt log log2 log10 log1p reciprocal gamma gammaln".split(), (0.3, 3)
    ),
    **dict.fromkeys("arcsin arccos arctanh erfinv tan".split(), (-0.9, 0.9)),
    "arccosh": (1.2, 4),
}
ELEMWISE = (
    "elemwise_add elemwise_sub elemwise_mul elemwise_div _maximum _minimum _power _hypot".split()
)
BROADCAST = ["broadcast_" + n for n in "add sub mul div maximum minimum power hypot mod".split()]
SCALAR = [
    f"_{n}_scalar"
    for n in "plus minus rminus mul div rdiv maximum minimum power rpower mod".split()
]
COMPARISONS = "equal not_equal greater greater_equal lesser lesser_equal".split()
LOGICAL = "logical_and logical_or logical_xor".split()
REDUCTIONS = "sum mean prod max min".split()


def operand(op, *shape):
    """A sampler inside the domain of an arithmetic operator."""
    return positive(*shape) if any(w in op for w in ("div", "power", "mod")) else real(*shape)


def define(s):
    op = s.op
    s.family = "Unary"
    for name, (lo, hi) in UNARY.items():
        op(name, span(lo, hi, 3, 5))
        op(name, span(lo, hi, 2, 1, 3, 2))
    for name in ("round", "rint"):  # halves are exact in binary, so this rule is portable
        op(name, fixed([-2.5, -1.5, -0.5, 0.5, 1.5, 2.5]))
    op("cbrt", span(-3, -0.3, 6))
    op("logical_not", ints(-1, 2, 3, 4))
    op("clip", real(4, 5), a_min=-1.0, a_max=0.5)
    op("clip", span(-3, 9, 2, 3, 4), a_min=0, a_max=6)

    s.family = "Elemwise"
    for name in ELEMWISE:
        op(name, operand(name, 3, 4), operand(name, 3, 4))
        op(name, operand(name, 2, 2, 1, 3), operand(name, 2, 2, 1, 3), opts={"req": {"x0": "add"}})
    for name in COMPARISONS:
        op("_" + name, ints(-1, 2, 3, 5), ints(-1, 2, 3, 5))
    op("_greater", real(3, 4), real(3, 4))
    op("add_n", real(2, 3), real(2, 3), real(2, 3))
    op("add_n", real(4))
    op("ElementWiseSum", *[real(2, 2, 2)] * 5)
    s.graph("elemwise_mul", lambda: (lambda x: x * x + x)(S.Variable("x")), {"x": real(3, 4)})

    s.family = "Scalar"
    for name in SCALAR:
        op(name, operand(name, 3, 4), scalar=1.5)
        op(name, operand(name, 2, 3, 2), scalar=2)
    op("_mul_scalar", real(3, 4), scalar=-1e-3)
    op("_power_scalar", real(3, 4), scalar=3)
    op("_power_scalar", positive(3, 4), scalar=-0.5)
    op("_mod_scalar", real(3, 4), scalar=0.75)
    op("_mod_scalar", real(3, 4), scalar=-0.75)
    for name in COMPARISONS:
        op(f"_{name}_scalar", ints(-1, 3, 3, 5), scalar=1)
    op("_lesser_scalar", real(3, 4), scalar=0.25)

    s.family = "Broadcast"
    for name in BROADCAST:
        for left, right in (
            ((3, 4), (1, 4)),
            ((2, 1, 3), (1, 4, 1)),
            ((3,), (2, 2, 3)),
            ((2, 3), (1,)),
        ):
            op(name, operand(name, *left), operand(name, *right))
    for name in COMPARISONS + LOGICAL:
        op("broadcast_" + name, ints(-1, 2, 4, 5), ints(-1, 2, 1, 5))
        op("broadcast_" + name, ints(-1, 2, 2, 1, 4), ints(-1, 2, 3, 1))

    s.family = "Dot"
    for ta in (False, True):
        for tb in (False, True):
            left, right = (4, 3) if ta else (3, 4), (5, 4) if tb else (4, 5)
            op("dot", real(*left), real(*right), transpose_a=ta, transpose_b=tb)
            op("batch_dot", real(2, *left), real(2, *right), transpose_a=ta, transpose_b=tb)
    op("dot", real(5), real(5))
    op("dot", real(3, 4), real(4))
    op("dot", real(2, 3, 4), real(4, 2, 3))
    op("dot", real(4, 2, 3), real(2, 3, 4), transpose_a=True, transpose_b=True)
    op("batch_dot", real(2, 3, 2, 4), real(2, 3, 4, 3))
    op("linalg_gemm2", real(2, 3, 4), real(2, 5, 4), transpose_b=True, alpha=0.5)

    s.family = "Reduce"
    for name in REDUCTIONS:
        for attrs in (
            {},
            {"keepdims": True},
            {"axis": 1},
            {"axis": -1, "keepdims": True},
            {"axis": (0, 2)},
            {"axis": 0, "exclude": True},
            {"axis": (0, 2), "exclude": True, "keepdims": True},
            {"axis": ()},
        ):
            op(name, span(0.5, 1.6, 2, 3, 4) if name == "prod" else real(2, 3, 4), **attrs)
        op(name, real(5), axis=0)
    for attrs in (
        {},
        {"axis": 1},
        {"axis": (1, 2), "keepdims": True},
        {"ord": 1, "axis": -1},
        {"ord": 1},
    ):
        op("norm", real(2, 3, 4), **attrs)
    op("cumsum", real(3, 4), axis=1)
    op("cumsum", real(3, 4))

    s.family = "Order"
    for name in ("argmax", "argmin"):
        for attrs in ({"axis": 0}, {"axis": -1}, {"axis": 1, "keepdims": True}, {}):
            op(name, real(3, 4, 5), opts=FORWARD, **attrs)
    op("argmax_channel", real(4, 5), opts=FORWARD)
    op("topk", real(3, 6), opts=FORWARD)
    op("topk", real(3, 6), k=3, ret_typ="value")
    op("topk", real(5, 3), k=2, axis=0, ret_typ="value", is_ascend=True)
    op("topk", real(2, 5, 3), k=2, axis=1, ret_typ="both", opts=FORWARD)
    op("topk", real(3, 6), k=2, ret_typ="mask", opts=FORWARD)
    op("topk", real(3, 6), k=4, dtype="int32", opts=FORWARD)
    op("sort", real(4, 5), opts=FORWARD)
    for attrs in ({}, {"axis": 0}, {"axis": -1, "is_ascend": False}):
        op("sort", real(4, 5), **attrs)
        op("argsort", real(4, 5), opts=FORWARD, **attrs)
