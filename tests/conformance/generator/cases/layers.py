"""Cases for layers with weights, pooling, activations, resizing and attention."""

from ..casekit import FORWARD, INFER, S, fixed, ints, positive, real, span, target


def define(s):
    op = s.op
    s.family = "FullyConnected"
    op("FullyConnected", real(4, 6), num_hidden=5)
    op("FullyConnected", real(1, 7), num_hidden=1, no_bias=True)
    op("FullyConnected", real(2, 3, 2, 2), num_hidden=4)
    op("FullyConnected", real(2, 3, 5), num_hidden=4, flatten=False)
    op("FullyConnected", real(2, 2, 3, 4), num_hidden=3, flatten=False, no_bias=True)
    op("FullyConnected", real(5), num_hidden=3)
    op(
        "FullyConnected",
        real(3, 4),
        num_hidden=2,
        opts={"req": {"x0": "null", "op_weight": "add", "op_bias": "add"}},
    )

    s.family = "Convolution"
    for attrs in (
        {"kernel": (3, 3)},
        {"kernel": (1, 1), "no_bias": True},
        {"kernel": (3, 3), "pad": (1, 1)},
        {"kernel": (3, 3), "stride": (2, 2), "pad": (1, 1), "no_bias": True},
        {"kernel": (3, 2), "stride": (2, 1), "pad": (0, 1)},
        {"kernel": (3, 3), "dilate": (2, 2), "pad": (2, 2)},
        {"kernel": (3, 3), "num_group": 2},
        {"kernel": (3, 3), "num_group": 4, "pad": (1, 1), "no_bias": True},
        {"kernel": (1, 5), "pad": (0, 2)},
        {"kernel": (1, 1), "stride": (2, 2)},
        {
            "kernel": (7, 7),
            "stride": (2, 2),
            "pad": (3, 3),
            "workspace": 256,
            "cudnn_tune": "limited_workspace",
        },
        {"kernel": (2, 2), "layout": "NCHW", "cudnn_off": True, "dilate": (1, 3)},
    ):
        op("Convolution", real(2, 4, 7, 6), num_filter=4, **attrs)
    op("Convolution", real(1, 3, 5, 5), num_filter=6, kernel=(3, 3), num_group=3)
    for attrs in (
        {},
        {"stride": (2,), "pad": (1,), "no_bias": True},
        {"dilate": (2,), "num_group": 2, "layout": "NCW"},
    ):
        op("Convolution", real(2, 4, 10), num_filter=6, kernel=(3,), **attrs)
    for attrs in (
        {"kernel": (2, 2, 2)},
        {"kernel": (3, 3, 3), "pad": (1, 1, 1), "stride": (1, 2, 2), "no_bias": True},
        {"kernel": (1, 2, 3), "num_group": 2, "layout": "NCDHW"},
    ):
        op("Convolution", real(1, 2, 4, 5, 5), num_filter=4, **attrs)
    op(
        "Convolution",
        real(2, 2, 4, 4),
        num_filter=3,
        kernel=(3, 3),
        opts={"req": {"op_weight": "add"}},
    )

    s.family = "Deconvolution"
    for attrs in (
        {"kernel": (3, 3)},
        {"kernel": (2, 2), "stride": (2, 2), "no_bias": False},
        {"kernel": (4, 4), "stride": (2, 2), "pad": (1, 1)},
        {"kernel": (3, 3), "stride": (2, 2), "pad": (1, 1), "adj": (1, 1), "no_bias": False},
        {"kernel": (3, 2), "stride": (1, 2), "num_group": 2},
        {"kernel": (3, 3), "dilate": (2, 2)},
        {"kernel": (3, 3), "stride": (2, 2), "target_shape": (8, 6)},
        {"kernel": (4, 4), "stride": (2, 2), "target_shape": (7, 6)},
    ):
        op("Deconvolution", real(2, 4, 4, 3), num_filter=2, **attrs)
    op("Deconvolution", real(2, 3, 6), num_filter=2, kernel=(3,), stride=(2,), no_bias=False)
    op(
        "Deconvolution",
        real(2, 2, 5),
        num_filter=4,
        kernel=(4,),
        stride=(2,),
        pad=(1,),
        num_group=2,
    )
    op("Deconvolution", real(1, 2, 2, 3, 3), num_filter=2, kernel=(2, 2, 2), stride=(2, 2, 2))

    s.family = "Pooling"
    for kind in ("max", "avg", "sum", "lp"):
        base = dict(pool_type=kind, **({"p_value": 2} if kind == "lp" else {}))
        for attrs in (
            {"kernel": (2, 2), "stride": (2, 2)},
            {"kernel": (3, 2)},
            {"kernel": (3, 3), "stride": (2, 2), "pad": (1, 1)},
            {"kernel": (3, 3), "stride": (2, 2), "pooling_convention": "full"},
            {"kernel": (3, 3), "stride": (2, 2), "pad": (1, 1), "pooling_convention": "full"},
            {"kernel": (1, 1), "global_pool": True},
        ):
            op("Pooling", real(2, 2, 7, 6), **base, **attrs)
        op("Pooling", real(2, 3, 9), kernel=(3,), stride=(2,), **base)
        op("Pooling", real(1, 2, 4, 4, 5), kernel=(2, 2, 2), stride=(2, 1, 2), **base)
    for convention in ("valid", "full"):
        op(
            "Pooling",
            real(2, 2, 6, 6),
            pool_type="avg",
            kernel=(3, 3),
            stride=(2, 2),
            pad=(1, 1),
            count_include_pad=False,
            pooling_convention=convention,
        )
    op(
        "Pooling",
        real(2, 2, 5, 5),
        pool_type="avg",
        kernel=(3, 3),
        pad=(1, 1),
        count_include_pad=True,
    )
    op(
        "Pooling",
        real(2, 3, 4, 5),
        pool_type="avg",
        global_pool=True,
        kernel=(7, 7),
        stride=(2, 2),
        pad=(1, 1),
    )
    op("Pooling", real(2, 3, 5), global_pool=True)
    op(
        "Pooling",
        real(1, 2, 7, 7),
        kernel=(2, 2),
        stride=(2, 2),
        pooling_convention="full",
        opts=INFER,
    )
    op(
        "Pooling",
        real(2, 2, 7, 6),
        pool_type="avg",
        kernel=(3, 3),
        stride=(2, 2),
        pooling_convention="full",
        opts=INFER,
    )
    op(
        "Pooling", real(1, 2, 8), kernel=(3,), stride=(3,), pad=(1,), pooling_convention="full"
    )  # last window empty
    op("Pooling", real(2, 4, 4, 3), kernel=(2, 2), stride=(2, 2), layout="NHWC")
    for p in (1, 3):
        op("Pooling", positive(1, 2, 4, 4), pool_type="lp", p_value=p, kernel=(2, 2))
    for size in ({}, {"output_size": 2}, {"output_size": (3, 4)}, {"output_size": (7, 5)}):
        op("_contrib_AdaptiveAvgPooling2D", real(2, 2, 7, 5), **size)
    op("_contrib_AdaptiveAvgPooling2D", real(1, 2, 6, 6), output_size=(3, 3))
    boxes = fixed([[0, 1.2, 0.3, 6.1, 5.2], [1, 0.1, 2.2, 4.3, 7.1]])
    op("ROIPooling", real(2, 2, 8, 8), boxes, pooled_size=(2, 2), spatial_scale=1.0)
    op(
        "_contrib_ROIAlign",
        real(2, 2, 8, 8),
        boxes,
        pooled_size=(2, 3),
        spatial_scale=0.5,
        sample_ratio=2,
    )

    s.family = "Activation"
    for kind in ("relu", "sigmoid", "tanh", "softrelu", "softsign"):
        op("Activation", span(-4, 4, 3, 7), act_type=kind)
        op("Activation", real(2, 3, 2, 2), act_type=kind)
    for kind in ("leaky", "elu", "selu", "gelu", "prelu"):
        op("LeakyReLU", span(-3, 3, 2, 3, 4), act_type=kind)
    op("LeakyReLU", real(3, 5))
    op("LeakyReLU", real(3, 5), act_type="leaky", slope=0.1)
    op("LeakyReLU", real(3, 5), act_type="elu", slope=1.0)
    op("LeakyReLU", real(2, 3, 2, 3), act_type="prelu")
    op("LeakyReLU", real(4, 3), act_type="prelu")
    op("LeakyReLU", real(2, 3, 2, 2), span(0.1, 0.4, 1), act_type="prelu")
    op("LeakyReLU", span(-3, 3, 4, 5), act_type="selu", opts=FORWARD)
    for attrs in (
        {},
        {"lower_bound": 0.1, "upper_bound": 0.5},
    ):  # the second output is scratch space
        s.graph(
            "LeakyReLU",
            lambda attrs=attrs: S.LeakyReLU(S.Variable("x"), act_type="rrelu", name="op", **attrs)[
                0
            ],
            {"x": real(3, 5)},
            **INFER,
        )
    s.graph(
        "LeakyReLU",
        lambda: S.LeakyReLU(S.Variable("x") * 2, act_type="prelu", name="op"),
        {"x": real(4, 3)},
    )
    op("hard_sigmoid", span(-4, 4, 3, 6))
    op("hard_sigmoid", span(-3, 3, 3, 6), alpha=0.5, beta=0.25)
    op("Dropout", real(3, 5), p=0.5, opts=INFER)
    op("Dropout", real(2, 3, 4), p=0.3, axes=(1,), opts=INFER)
    op("Dropout", real(3, 5), p=0.0)

    s.family = "Softmax"
    for name in ("softmax", "log_softmax", "softmin"):
        op(name, real(3, 5))
        op(name, real(2, 3, 4), axis=1)
        op(name, real(3, 4), axis=0, temperature=2.5)
        op(name, span(-30, 30, 2, 6))
    op("softmax", real(3, 5), fixed([5, 2, 3], "int32"), use_length=True)
    op("softmax", real(2, 3, 4), ints(1, 5, 2, 3, dtype="int32"), use_length=True, temperature=0.5)
    op("softmax", real(2, 4, 3), ints(1, 5, 2, 3, dtype="int32"), use_length=True, axis=1)
    op("SoftmaxActivation", real(3, 5))
    op("SoftmaxActivation", real(2, 3, 4))
    op("SoftmaxActivation", real(2, 3, 4), opts=FORWARD)
    op("SoftmaxActivation", real(2, 3, 2, 2), mode="channel")

    s.family = "Resize"
    for scale in (2, 3):
        op("UpSampling", real(2, 2, 3, 2), scale=scale, sample_type="nearest")
        op(
            "UpSampling",
            real(1, 2, 3, 3),
            real(2, 1, 2 * scale - scale % 2, 2 * scale - scale % 2),
            scale=scale,
            sample_type="bilinear",
            num_filter=2,
            num_args=2,
        )
    for mode in ("concat", "sum"):
        op(
            "UpSampling",
            real(1, 2, 2, 2),
            real(1, 2, 4, 4),
            scale=2,
            sample_type="nearest",
            multi_input_mode=mode,
        )
    for attrs in (
        {"height": 7, "width": 9},
        {"height": 3, "width": 2},
        {"height": 4, "width": 5},
        {"scale_height": 2.0, "scale_width": 1.5},
        {"height": 8, "width": 7, "align_corners": False},
    ):
        op("_contrib_BilinearResize2D", real(2, 2, 4, 5), **attrs)
    op("_contrib_BilinearResize2D", real(1, 2, 3, 3), target(real(1, 2, 5, 6)), mode="like")
    op("Crop", real(2, 2, 6, 6), h_w=(3, 4), offset=(1, 2))
    op("Crop", real(2, 2, 7, 6), h_w=(4, 3), center_crop=True)
    op("Crop", real(1, 2, 6, 6), real(1, 3, 4, 3), offset=(2, 1))
    op("Crop", real(1, 2, 6, 7), real(1, 1, 3, 4), center_crop=True)
    for mode in ("constant", "edge", "reflect"):
        op("Pad", real(2, 2, 4, 4), mode=mode, pad_width=(0, 0, 0, 0, 1, 2, 3, 0))
        op("Pad", real(1, 2, 3, 3, 3), mode=mode, pad_width=(0, 0, 0, 0, 1, 1, 0, 2, 1, 0))
    op(
        "Pad",
        real(1, 2, 2, 3),
        mode="constant",
        constant_value=-1.5,
        pad_width=(0, 0, 0, 0, 1, 1, 1, 1),
    )
    for block in (2, 3):
        op("depth_to_space", real(1, 2 * block * block, 2, 3), block_size=block)
        op("space_to_depth", real(2, 2, block, 2 * block), block_size=block)

    s.family = "Attention"
    op("_contrib_div_sqrt_dim", real(3, 8))
    op("_contrib_div_sqrt_dim", real(2, 3, 5))
    for heads in (1, 2):
        op("_contrib_interleaved_matmul_selfatt_qk", real(4, 2, 18), heads=heads)
        op(
            "_contrib_interleaved_matmul_selfatt_valatt",
            real(4, 2, 18),
            real(2 * heads, 4, 4),
            heads=heads,
        )
        op("_contrib_interleaved_matmul_encdec_qk", real(3, 2, 6), real(4, 2, 12), heads=heads)
        op(
            "_contrib_interleaved_matmul_encdec_valatt",
            real(4, 2, 12),
            real(2 * heads, 3, 4),
            heads=heads,
        )
