"""Cases for operators that create, reshape, index and cast arrays."""

from ..casekit import FORWARD, INFER, S, fixed, ints, real, span


def define(s):
    op = s.op
    s.family = "Reshape"
    for shape in (
        (6, 4),
        (-1,),
        (0, -1),
        (-1, 0),
        (4, 0, 2),
        (-2,),
        (2, -2, 1),
        (-3, 4),
        (0, -3),
        (-3, -2),
        (-4, 1, 2, -2),
        (0, 0, -4, -1, 2),
        (-4, -1, 1, -3),
    ):
        op("Reshape", real(2, 3, 4), shape=shape)
    for shape in ((-1, 0), (0, -3), (-1, 0, 0), (-2, -3)):
        op("Reshape", real(2, 3, 4), shape=shape, reverse=True)
    op("Reshape", real(2, 3, 4), target_shape=(0, 6))
    for shape in ((2, 3, 4), (3, 2, 1, 2), (5,)):
        op("Flatten", real(*shape))
    for axis in (0, 1, -1, -2):
        op("expand_dims", real(2, 3), axis=axis)
    for attrs in ({}, {"axis": 0}, {"axis": (0, 2)}, {"axis": -2}):
        op("squeeze", real(1, 3, 1, 2), **attrs)
    op("squeeze", real(1, 1))
    op("reshape_like", real(2, 6), real(3, 4))
    op("reshape_like", real(6, 5), real(2, 3, 7), lhs_begin=0, lhs_end=1, rhs_begin=0, rhs_end=2)
    op("reshape_like", real(2, 3, 4), real(12, 1), lhs_begin=-2, rhs_begin=0, rhs_end=-1)
    op("shape_array", real(2, 3, 4), opts=FORWARD)
    op("size_array", real(2, 3, 4), opts=FORWARD)

    s.family = "Layout"
    for attrs in ({}, {"axes": (1, 0, 2)}, {"axes": (2, 0, 1)}):
        op("transpose", real(2, 3, 4), **attrs)
    op("transpose", real(2, 3, 2, 4), axes=(0, 2, 3, 1))
    op("transpose", real(3, 5))
    for dims in ((0, 1), (2, 0), (1, -1)):
        op("SwapAxis", real(2, 3, 4), dim1=dims[0], dim2=dims[1])
    for reps in ((2, 3), (2,), (2, 1, 2)):
        op("tile", real(2, 3), reps=reps)
    for attrs in ({}, {"axis": 0}, {"axis": -1}):
        op("repeat", real(2, 3), repeats=2, **attrs)
    for axis in (0, 2, (0, 1)):
        op("reverse", real(2, 3, 4), axis=axis)
    op("broadcast_to", real(1, 3, 1), shape=(2, 3, 4))
    op("broadcast_to", real(2, 1), shape=(0, 5))
    op("broadcast_axis", real(2, 1, 3), axis=1, size=4)
    op("broadcast_axis", real(1, 2, 1), axis=(0, 2), size=(3, 2))
    op("broadcast_like", real(1, 3), real(4, 3))
    op("broadcast_like", real(2, 1), real(5, 3, 4), lhs_axes=(1,), rhs_axes=(2,))

    s.family = "JoinSplit"
    op("Concat", real(2, 3), real(2, 2))
    op("Concat", real(1, 3), real(2, 3), real(3, 3), dim=0)
    op("Concat", real(2, 2, 3, 3), real(2, 1, 3, 3), real(2, 3, 3, 3), dim=1)
    op("Concat", real(2, 3, 1), real(2, 3, 4), dim=-1)
    op("Concat", real(2, 3), dim=1)
    for attrs in ({}, {"axis": 1}, {"axis": -1}):
        op("stack", real(2, 4), real(2, 4), real(2, 4), **attrs)
    op("SliceChannel", real(2, 6), num_outputs=3)
    op("SliceChannel", real(4, 3), num_outputs=2, axis=0)
    op("SliceChannel", real(2, 3, 4), num_outputs=3, axis=1, squeeze_axis=True)
    op("split", real(2, 3, 4), num_outputs=2, axis=-1)
    op("split", real(2, 3), num_outputs=1)
    s.graph(
        "SliceChannel",
        lambda: S.split(S.Variable("x"), num_outputs=3, name="op")[1],
        {"x": real(2, 6)},
    )
    s.graph("_split_v2", lambda: S.split_v2(S.Variable("x"), (1, 4), axis=1), {"x": real(2, 6)})
    s.graph(
        "_split_v2",
        lambda: S.split_v2(S.Variable("x"), 3, axis=0, squeeze_axis=True),
        {"x": real(3, 4)},
    )

    s.family = "Slice"
    for attrs in (
        {"begin": (0, 1, 2), "end": (2, 3, 5)},
        {"begin": (1,), "end": (3,)},
        {"begin": (None, -3, 1), "end": (None, None, -1)},
        {"begin": (None, 0, None), "end": (None, 4, None), "step": (None, 2, -1)},
        {"begin": (2, 3), "end": (0, None), "step": (-1, -2)},
    ):
        op("slice", real(3, 4, 5), **attrs)
    for axis, begin, end in ((0, 1, 3), (1, 2, None), (-1, -3, -1), (2, 0, 1)):
        op("slice_axis", real(3, 4, 5), axis=axis, begin=begin, end=end)
    for attrs in ({}, {"axes": (0,)}, {"axes": (1, -1)}):
        op("slice_like", real(3, 4, 5), real(2, 3, 2), **attrs)

    s.family = "Gather"
    op("Embedding", ints(0, 6, 9), input_dim=6, output_dim=4)
    op("Embedding", ints(0, 7, 2, 5), input_dim=7, output_dim=3)
    op("Embedding", ints(0, 5, 2, 2, 3, dtype="int32"), input_dim=5, output_dim=2, dtype="float32")
    op("Embedding", fixed([-1, 0, 4, 7]), input_dim=5, output_dim=3, opts=INFER)
    op("Embedding", ints(0, 4, 6), input_dim=4, output_dim=3, opts={"req": {"op_weight": "add"}})
    op("take", real(5, 3), ints(0, 5, 2, 4))
    op("take", real(2, 5, 3), ints(0, 5, 4), axis=1)
    op("take", real(2, 3, 4), ints(0, 4, 2, 2, dtype="int32"), axis=-1)
    for mode in ("clip", "wrap"):
        op("take", real(4, 3), fixed([-2, 0, 3, 5]), mode=mode)
        op("take", real(4, 3), fixed([-2, 0, 3, 5]), mode=mode, opts=FORWARD)
        op("pick", real(4, 3), fixed([-1, 0, 2, 4]), mode=mode)
    op("pick", real(4, 5), ints(0, 5, 4))
    op("pick", real(4, 5), ints(0, 4, 5), axis=0)
    op("pick", real(2, 3, 4), ints(0, 3, 2, 4), axis=1, keepdims=True)
    op("batch_take", real(4, 3), ints(0, 3, 4, dtype="int32"), opts=FORWARD)
    op("one_hot", ints(0, 4, 5), depth=4)
    op("one_hot", ints(0, 3, 2, 3), depth=3, on_value=0.9, off_value=0.05)
    op("one_hot", fixed([-1, 1, 3, 0], "int32"), depth=3, dtype="int32")
    op("gather_nd", real(3, 4), ints(0, 3, 2, 6))
    op("gather_nd", real(3, 4, 2), ints(0, 3, 2, 2, 2))
    op("gather_nd", real(3, 4), ints(0, 3, 1, 5, dtype="int32"))
    op("scatter_nd", real(3), fixed([[0, 2, 1], [1, 0, 3]]), shape=(3, 4))
    op("where", ints(0, 2, 3, 4), real(3, 4), real(3, 4))
    op("where", fixed([1, 0, -2]), real(3, 4), real(3, 4))

    s.family = "Create"
    op("_zeros", shape=(2, 3))
    op("_ones", shape=(4,), dtype="int32")
    op("_ones", shape=(2, 1, 3))
    op("_full", shape=(2, 2), value=2.5)
    for attrs in (
        {"start": 5},
        {"start": 2, "stop": 8, "step": 1.5},
        {"start": 0, "stop": 3, "repeat": 2},
        {"start": 6, "stop": 0, "step": -2, "dtype": "int32"},
    ):
        s.graph("_arange", lambda attrs=attrs: S.arange(name="op", **attrs), {})
    s.graph("_zeros", lambda: S.Variable("x") + S.zeros((0, 4)), {"x": real(3, 4)})
    for name in ("zeros_like", "ones_like"):
        op(name, real(2, 3))
        op(name, ints(0, 9, 4, dtype="int32"))
    for attrs in ({}, {"axis": 1}, {"axis": -1, "start": 2.0, "step": 0.5}, {"repeat": 2}):
        op("_contrib_arange_like", real(2, 3, 4), opts=FORWARD, **attrs)

    s.family = "Cast"
    op("Cast", real(3, 4), dtype="float32")
    op("Cast", real(3, 4), dtype="float64")
    op("Cast", real(3, 4), dtype="float16", opts={"tol": 2e-3})
    op("Cast", span(-9, 9, 3, 4), dtype="int32", opts=FORWARD)
    op("Cast", span(0, 250, 3, 4), dtype="uint8", opts=FORWARD)
    op("Cast", ints(0, 255, 3, 4, dtype="uint8"), dtype="float32")
    op("Cast", ints(-99, 99, 5, dtype="int32"), dtype="float32")
