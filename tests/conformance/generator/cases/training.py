"""Cases for normalisation, recurrent layers, sequences and losses."""

from ..casekit import (
    FORWARD,
    INFER,
    LOSS,
    SURROGATE,
    S,
    fixed,
    ints,
    probabilities,
    real,
    span,
    target,
)


def define(s):
    op = s.op
    s.family = "BatchNorm"
    for opts in (None, INFER):
        for attrs in (
            {},
            {"fix_gamma": False},
            {"fix_gamma": False, "eps": 2e-5, "momentum": 0.7},
            {"use_global_stats": True},
            {"use_global_stats": True, "fix_gamma": False},
            {"fix_gamma": False, "axis": -1},
            {"fix_gamma": False, "axis": 2},
        ):
            op("BatchNorm", span(-1, 3, 3, 4, 3, 2), opts=opts, **attrs)
        op("BatchNorm", real(6, 3), fix_gamma=False, opts=opts)
        op("BatchNorm", real(3, 2, 5), fix_gamma=False, opts=opts)
        op("BatchNorm", real(2, 3, 2, 2, 3), fix_gamma=False, opts=opts)
    op(
        "BatchNorm",
        real(3, 8, 2, 2),
        fix_gamma=False,
        opts={"req": {"op_gamma": "add", "op_beta": "add"}},
    )
    op("BatchNorm", real(4, 3, 2, 2), fix_gamma=False, output_mean_var=True, opts=INFER)

    s.family = "Normalization"
    op("LayerNorm", real(3, 6))
    op("LayerNorm", real(2, 3, 8), eps=1e-12)
    op("LayerNorm", real(2, 5, 3), axis=1, eps=1e-2)
    op("LayerNorm", real(4, 3), axis=0)
    op("LayerNorm", real(3, 6), output_mean_var=True, opts=FORWARD)
    op("InstanceNorm", real(2, 3, 4, 3))
    op("InstanceNorm", real(2, 3, 6), eps=1e-5)
    op("InstanceNorm", real(1, 2, 2, 3, 3), eps=0.1)
    op("GroupNorm", real(2, 4, 3, 3), num_groups=2)
    op("GroupNorm", real(2, 3, 5))
    op("GroupNorm", real(2, 6, 2, 2), num_groups=6, eps=1e-2)
    op("LRN", real(2, 6, 3, 3), nsize=5)
    op("LRN", real(2, 5, 2, 3), nsize=3, alpha=0.5, beta=0.6, knorm=1.0)
    op("LRN", real(1, 8, 2, 2), nsize=5, alpha=0.1, beta=0.75, knorm=2.0)
    for mode in ("instance", "channel", "spatial"):
        op("L2Normalization", real(2, 3, 2, 3), mode=mode)
        op("L2Normalization", real(2, 3, 4), mode=mode, eps=0.1)
    op("L2Normalization", real(4, 5))

    s.family = "RNN"
    for mode in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        for attrs in (
            {"num_layers": 1},
            {"num_layers": 1, "state_outputs": True},
            {"num_layers": 2},
            {"num_layers": 2, "state_outputs": True},
            {"num_layers": 1, "bidirectional": True},
            {"num_layers": 1, "bidirectional": True, "state_outputs": True},
            {"num_layers": 2, "bidirectional": True, "state_outputs": True},
        ):
            op("RNN", real(4, 2, 5), mode=mode, state_size=3, **attrs)
        op(
            "RNN",
            real(3, 2, 4),
            mode=mode,
            state_size=5,
            num_layers=2,
            bidirectional=True,
            state_outputs=True,
            p=0.4,
            opts=INFER,
        )
    op(
        "RNN",
        real(3, 2, 4),
        mode="lstm",
        state_size=5,
        num_layers=1,
        projection_size=3,
        state_outputs=True,
        opts=INFER,
    )
    op("_rnn_param_concat", real(6), real(4), real(2), dim=0)

    s.family = "Sequence"
    lengths = fixed([4, 1, 3])
    for name in ("SequenceMask", "SequenceLast", "SequenceReverse"):
        op(name, real(4, 3, 2))
        op(name, real(4, 3, 2), lengths, use_sequence_length=True)
        op(name, real(5, 3, 2, 2), lengths, use_sequence_length=True)
    op("SequenceMask", real(4, 3), lengths, use_sequence_length=True, value=-2.5)
    op("SequenceMask", real(3, 4, 2), lengths, use_sequence_length=True, axis=1, value=1.0)
    op("SequenceLast", real(3, 4, 2), lengths, use_sequence_length=True, axis=1)

    s.family = "SoftmaxOutput"
    for norm in ("null", "batch", "valid"):
        op("SoftmaxOutput", real(5, 4), ints(0, 4, 5), normalization=norm, opts=LOSS)
        op(
            "SoftmaxOutput",
            real(5, 4),
            fixed([0, -1, 3, -1, 2]),
            normalization=norm,
            use_ignore=True,
            opts=LOSS,
        )
        op(
            "SoftmaxOutput",
            real(2, 3, 4),
            ints(0, 3, 2, 4),
            normalization=norm,
            multi_output=True,
            opts=LOSS,
        )
        op(
            "SoftmaxOutput",
            real(2, 3, 2, 3),
            ints(0, 3, 2, 2, 3),
            normalization=norm,
            multi_output=True,
            use_ignore=True,
            ignore_label=1,
            grad_scale=2.0,
            opts=LOSS,
        )
        op(
            "SoftmaxOutput",
            real(2, 3, 4),
            ints(0, 4, 2, 3),
            normalization=norm,
            preserve_shape=True,
            opts=LOSS,
        )
    op("SoftmaxOutput", real(4, 5), ints(0, 5, 4), opts=LOSS)
    op("SoftmaxOutput", real(4, 5), ints(0, 5, 4), opts=INFER)
    op("SoftmaxOutput", real(4, 5), ints(0, 5, 4), grad_scale=0.3, opts=LOSS)
    op("SoftmaxOutput", real(4, 5), ints(0, 5, 4), smooth_alpha=0.1, opts=LOSS)
    op(
        "SoftmaxOutput",
        real(4, 5),
        fixed([0, 2, 0, 4]),
        smooth_alpha=0.2,
        use_ignore=True,
        ignore_label=0,
        opts=LOSS,
    )
    op(
        "SoftmaxOutput",
        real(4, 5),
        fixed([0, 2, 0, 4]),
        ignore_label=0,
        normalization="valid",
        opts=LOSS,
    )
    op(
        "SoftmaxOutput",
        real(3, 4),
        fixed([-1, -1, -1]),
        use_ignore=True,
        normalization="valid",
        opts=LOSS,
    )
    op("SoftmaxOutput", real(3, 4), probabilities(3, 4), opts=LOSS)
    op(
        "SoftmaxOutput",
        real(3, 4),
        probabilities(3, 4),
        normalization="batch",
        grad_scale=2.0,
        opts=LOSS,
    )
    op("SoftmaxOutput", real(2, 3, 4), ints(0, 12, 2, 3), opts=INFER)
    op(
        "SoftmaxOutput", real(4, 5), ints(0, 5, 4), opts=SURROGATE
    )  # head gradients given and ignored
    op("SoftmaxOutput", real(4, 5), ints(0, 5, 4), out_grad=True, opts=SURROGATE)

    s.family = "Loss"
    for name in ("LinearRegressionOutput", "LogisticRegressionOutput", "MAERegressionOutput"):
        op(name, real(4, 3), target(span(0, 1, 4, 3)), opts=LOSS)
        op(name, real(5, 1), target(span(0, 1, 5)), opts=LOSS)
        op(name, real(2, 3, 2), target(span(0, 1, 2, 3, 2)), grad_scale=0.5, opts=LOSS)
        op(name, real(4), target(span(0, 1, 4)), opts=SURROGATE)
    for attrs in (
        {},
        {"grad_scale": 0.25},
        {"normalization": "batch"},
        {"normalization": "valid"},
        {"normalization": "valid", "valid_thresh": 0.5, "grad_scale": 3.0},
    ):
        op("MakeLoss", real(4, 3), opts=LOSS, **attrs)
    op("MakeLoss", real(4, 3), opts=SURROGATE)
    op("make_loss", real(4, 3), opts=LOSS)
    op("make_loss", real(5), opts=SURROGATE)
    op("BlockGrad", real(3, 4), opts=LOSS)
    s.graph(
        "BlockGrad",
        lambda: (lambda x: x * S.stop_gradient(x))(S.Variable("x")),
        {"x": real(3, 4)},
        **SURROGATE,
    )
    op("softmax_cross_entropy", real(4, 5), ints(0, 5, 4))
    op("softmax_cross_entropy", real(1, 3), ints(0, 3, 1))
    for sigma in (1.0, 2.0):
        op("smooth_l1", real(4, 6), scalar=sigma)
