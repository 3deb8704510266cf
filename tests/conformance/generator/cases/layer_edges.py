"""Cases for the layers at attribute values that are rare, or where MXNet surprises."""

from ..casekit import FORWARD, INFER, LOSS, SURROGATE, fixed, ints, probabilities, real, span


def define(s):
    op = s.op
    s.family = "LayerEdges"
    # A probability below 1e-8 is raised to that in the sum, but not in the gradient.
    op("softmax_cross_entropy", span(-40, 40, 6, 5), ints(0, 5, 6), opts=SURROGATE)
    # Seven times a seventh of these regions rounds up, and takes in one more pixel.
    regions = fixed([[0, 0, 0, size, size] for size in (0, 2, 5, 8, 11, 12)])
    op("ROIPooling", real(1, 1, 14, 14), regions, pooled_size=(7, 7), spatial_scale=1.0)
    regions = fixed([[1, -2.2, 1.3, 4.1, 12.2], [-1, 0, 0, 3, 3], [0, 3.1, 2.2, 3.4, 2.6]])
    bins = {"pooled_size": (2, 3), "spatial_scale": 0.8}
    op("ROIPooling", real(2, 2, 7, 6), regions, **bins)
    regions = fixed([[1, -2.3, 1.3, 4.1, 12.2], [0, 3.1, 2.2, 3.4, 2.6]])
    for attrs in ({}, {"aligned": True}, {"position_sensitive": True, "sample_ratio": 3}):
        op("_contrib_ROIAlign", real(2, 6, 7, 6), regions, **bins, **attrs)

    op(
        "Pooling",
        ints(0, 2, 1, 2, 4, 4),
        global_pool=True,
        opts={**SURROGATE, "req": {"x0": "write"}},
    )
    window = {"kernel": (3,), "stride": (3,), "pad": (0, 0, 0), "pooling_convention": "same"}
    op("Pooling", real(2, 2, 8), **window)
    window = {"kernel": (3, 3), "stride": (2, 2), "pad": (1, 1), "pooling_convention": "full"}
    op("Pooling", real(2, 6, 6, 2), pool_type="sum", layout="NHWC", **window)
    for kind in ("max", "avg"):
        op("Pooling_v1", span(-2, 0.5, 2, 2, 6, 6), pool_type=kind, **window)
    op("Convolution_v1", real(2, 2, 5, 5), kernel=(3, 2), num_filter=4, num_group=2)
    op("Deconvolution", real(2, 2, 4), kernel=(3,), num_filter=2, pad=(1,), target_shape=(0,))
    op("_contrib_AdaptiveAvgPooling2D", real(1, 2, 3, 2), output_size=(5, 7))

    for name in ("BatchNorm", "BatchNorm_v1"):
        op(name, real(4, 3, 2, 2), fix_gamma=False, opts=INFER)
    op("BatchNorm_v1", real(4, 3, 2, 2), fix_gamma=False)
    op("LayerNorm", real(3, 6), output_mean_var=True, opts=SURROGATE)
    op("GroupNorm", real(2, 4, 3), num_groups=2, output_mean_var=True, opts=SURROGATE)
    op("LeakyReLU", real(2, 3), span(0.1, 0.4, 2, 3), act_type="prelu")

    op("softmax", real(3, 4), fixed([0, 4, 1], "int32"), use_length=True)
    op("log_softmax", real(3, 4), dtype="float64", opts=FORWARD)
    op("MakeLoss", real(2, 3, 4), normalization="batch", opts=LOSS)
    op("MakeLoss", real(5), normalization="batch", opts=LOSS)
    op(
        "SoftmaxOutput",
        real(2, 3, 4),
        ints(0, 3, 2, 1, 4),
        multi_output=True,
        smooth_alpha=0.2,
        opts=LOSS,
    )
    op("SoftmaxOutput", real(3, 4), fixed([1, -1, 3]), opts=LOSS)
    op("SoftmaxOutput", real(3, 4), probabilities(3, 4), out_grad=True, opts=SURROGATE)
    same = fixed([[1, 2], [3, 4]])
    op("MAERegressionOutput", same, same, opts={**LOSS, "req": {"x0": "write"}})
