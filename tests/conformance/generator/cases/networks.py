"""The small tagged networks behind the model cases."""

import mxnet as mx
from mxnet.gluon import nn
from mxnet.gluon.contrib.nn import Identity

from ..casekit import S, Staged, branches, chain, group


def dense(x, width, name, act=None, **attrs):
    x = S.FullyConnected(x, num_hidden=width, name=name, **attrs)
    return S.Activation(x, act_type=act, name=name + "_" + act) if act else x


def conv_bn(x, width, name, kernel=3, stride=1):
    x = S.Convolution(
        x,
        num_filter=width,
        kernel=(kernel,) * 2,
        stride=(stride,) * 2,
        pad=(kernel // 2,) * 2,
        no_bias=True,
        name=name,
    )
    return S.BatchNorm(x, fix_gamma=False, eps=2e-5, name=name + "_bn")


def mlp():
    with group("front"):
        x = dense(S.Variable("data"), 8, "fc1", "relu", attr={"lr_mult": "0.5"})
    with group("back"):
        return S.SoftmaxOutput(dense(dense(x, 6, "fc2", "tanh"), 4, "fc3"), name="softmax")


def stacked_lstm(layers=3, steps=4, width=5, vocab=9):
    with group("embed"):
        words = S.Embedding(S.Variable("data"), input_dim=vocab, output_dim=4, name="embed")
        sequence = list(S.split(words, num_outputs=steps, axis=1, squeeze_axis=True, name="steps"))
    for layer in range(layers):
        with group(f"layer{layer}"):
            tag = f"l{layer}_"
            wx, bx, wh, bh, h, c = (
                S.Variable(tag + n)
                for n in ("x_weight", "x_bias", "h_weight", "h_bias", "h0", "c0")
            )
            for t, x in enumerate(sequence):
                at = f"{tag}t{t}_"
                mixed = dense(x, 4 * width, at + "x", weight=wx, bias=bx) + dense(
                    h, 4 * width, at + "h", weight=wh, bias=bh
                )
                admit, keep, fresh, emit = S.split(mixed, num_outputs=4, name=at + "gates")
                c = S.sigmoid(keep) * c + S.sigmoid(admit) * S.tanh(fresh)
                sequence[t] = h = S.sigmoid(emit) * S.tanh(c)
    with group("decode"):
        labels = S.Reshape(S.transpose(S.Variable("label")), shape=(-1,))
        return S.SoftmaxOutput(
            dense(S.Concat(*sequence, dim=0), vocab, "decode"), labels, name="softmax"
        )


def factorisation():
    with group("tables"):
        rows = [
            S.Embedding(S.Variable(n), input_dim=size, output_dim=6, name=n + "_table")
            for n, size in (("user", 11), ("item", 7))
        ]
    with group("dense"):
        user, item = (
            dense(S.relu(r), 4, n) for r, n in zip(rows, ("user_fc", "item_fc"), strict=False)
        )
        return S.LinearRegressionOutput(
            S.Flatten(S.sum(user * item, axis=1)), S.Variable("score"), name="fit"
        )


def halved_convnet():
    x = S.Variable("data")
    for depth, width in enumerate((2, 3, 2)):
        halves = []
        for side in ("left", "right"):
            with group(side):
                y = S.Convolution(
                    x, num_filter=width, kernel=(3, 3), pad=(1, 1), name=f"conv{depth}_{side}"
                )
                y = S.Activation(y, act_type="relu")
                halves.append(S.Pooling(y, kernel=(2, 2), stride=(2, 2)) if depth < 2 else y)
        x = S.Concat(*halves, name=f"join{depth}")
    with group("left"):
        return S.SoftmaxOutput(dense(S.Flatten(x), 3, "fc"), name="softmax")


def residual():
    with group("early"):
        skip = S.Activation(
            conv_bn(S.BatchNorm(S.Variable("data"), name="input_bn"), 4, "stem"), act_type="relu"
        )
        x = S.Activation(conv_bn(skip, 4, "block1a"), act_type="relu")
    with group("late"):
        skip = S.Activation(conv_bn(x, 4, "block1b") + skip, act_type="relu")
        x = conv_bn(
            S.Activation(conv_bn(skip, 6, "block2a", stride=2), act_type="relu"), 6, "block2b"
        )
        x = S.Activation(x + conv_bn(skip, 6, "shortcut", kernel=1, stride=2), act_type="relu")
        x = S.Pooling(x, global_pool=True, kernel=(1, 1), pool_type="avg")
        return S.SoftmaxOutput(dense(S.Flatten(x), 3, "fc"), name="softmax")


def shared_weight(owner):
    with group(owner):
        weight = S.Variable("shared_weight")
    with group("a"):
        x = dense(S.Variable("data"), 5, "first", "tanh", weight=weight, no_bias=True)
    with group("b"):
        return dense(x, 5, "second", weight=weight, no_bias=True)


def partly_tagged():
    x = S.tanh(dense(S.Variable("data"), 6, "before"))
    with group("a"):
        first = dense(x, 5, "in_a")
    x = S.sigmoid(first) * 2
    with group("b"):
        x = dense(x, 5, "in_b")
    return S.Group(
        [
            S.exp(x * 0.5, name="after"),
            S.elemwise_add(first, x, name="a_then_b"),
            S.elemwise_add(x, first, name="b_then_a"),
        ]
    )


def untagged_layer_between():
    with group("a"):
        x = dense(S.Variable("data"), 5, "in_a", "tanh")
    x = dense(x, 4, "between", "tanh")
    with group("b"):
        return dense(x, 3, "in_b")


def untagged_data():
    x = S.Variable("data")
    with group("a"):
        x = dense(x, 5, "in_a", "tanh")
    with group("b"):
        x = dense(x, 3, "in_b")
    return S.SoftmaxOutput(x, name="softmax")


def three_stages():
    x = None
    for tag, width in (("a", 6), ("b", 5), ("c", 3)):
        with group(tag):
            x = dense(S.Variable("data") if x is None else x, width, "fc_" + tag, "tanh")
    return x


def fan_out():
    with group("a"):
        trunk = dense(S.Variable("data"), 6, "trunk", "tanh")
    with group("b"):
        x = dense(trunk, 3, "near") + dense(trunk, 3, "far")
    with group("c"):
        return x * dense(trunk, 3, "gate", "sigmoid")


def several_heads():
    with group("trunk"):
        x = dense(S.Variable("data"), 7, "trunk", "relu")
        features = S.BlockGrad(x, name="features")
    with group("classes"):
        classes = S.SoftmaxOutput(dense(x, 3, "class_fc"), name="class", grad_scale=0.5)
    with group("values"):
        values = S.LinearRegressionOutput(dense(x, 2, "value_fc"), name="value")
        penalty = S.MakeLoss(S.mean(S.square(x), axis=1), grad_scale=0.1, name="penalty")
    return S.Group([classes, values, penalty, features])


def statistics_elsewhere():
    with group("a"):
        x = dense(S.Variable("data"), 4, "fc")
        mean, var = S.Variable("bn_moving_mean"), S.Variable("bn_moving_var")
    with group("b"):
        return S.BatchNorm(x, moving_mean=mean, moving_var=var, fix_gamma=False, name="bn")


def encoder_block(width=8, heads=2):
    def by_head(x):
        x = S.transpose(S.Reshape(x, shape=(0, 0, heads, -1)), axes=(0, 2, 1, 3))
        return S.Reshape(x, shape=(-3, 0, 0))

    with group("embed"):
        x = S.Embedding(S.Variable("tokens"), input_dim=12, output_dim=width, name="embed")
        x = S.broadcast_add(x, S.Variable("position_weight", shape=(1, 5, width)))
    with group("attention"):
        q, k, v = (by_head(dense(x, width, n, flatten=False)) for n in ("query", "key", "value"))
        weights = S.softmax(S.batch_dot(S.contrib.div_sqrt_dim(q), k, transpose_b=True))
        mixed = S.Reshape(S.batch_dot(weights, v), shape=(-4, -1, heads, 0, 0))
        mixed = S.Reshape(S.transpose(mixed, axes=(0, 2, 1, 3)), shape=(0, 0, -3))
        x = S.LayerNorm(x + dense(mixed, width, "project", flatten=False), name="norm1")
    with group("feedforward"):
        y = S.LeakyReLU(dense(x, 2 * width, "expand", flatten=False), act_type="gelu")
        return S.LayerNorm(
            x + S.Dropout(dense(y, width, "shrink", flatten=False), p=0), name="norm2"
        )


def cell_api_lstm():
    """Unrolled by mx.rnn, whose zero start states have an unknown batch size."""
    x = None
    for layer in range(2):
        with group(f"layer{layer}"):
            cell = mx.rnn.LSTMCell(4, prefix=f"lstm{layer}_")
            x, _ = cell.unroll(3, S.Variable("data") if x is None else x, merge_outputs=True)
    return x


def unit(width, kernel, stride=1, groups=1):
    return chain(
        nn.Conv2D(width, kernel, stride, kernel // 2, groups=groups, use_bias=False),
        nn.BatchNorm(),
        nn.Activation("relu"),
    )


def mobile_net():
    cap = nn.HybridLambda(lambda F, x: F.clip(x, 0, 6), prefix="cap_")
    return Staged(
        [
            ("a", chain(unit(4, 3, 2), unit(4, 3, groups=4), unit(6, 1), cap)),
            (
                "b",
                chain(
                    unit(6, 3, 2, groups=6),
                    unit(8, 1),
                    nn.GlobalAvgPool2D(),
                    nn.Flatten(),
                    nn.Dense(4),
                ),
            ),
        ]
    )


def dense_net():
    def grow():
        return branches(
            Identity(), chain(nn.BatchNorm(), nn.Activation("relu"), nn.Conv2D(2, 3, padding=1))
        )

    return Staged(
        [
            ("a", chain(nn.Conv2D(3, 3, padding=1), grow(), grow())),
            ("b", chain(unit(4, 1), nn.AvgPool2D(2), grow(), nn.GlobalAvgPool2D(), nn.Dense(3))),
        ]
    )


def inception_net():
    def mixed():
        return branches(
            unit(2, 1),
            chain(unit(2, 1), unit(3, 3)),
            chain(nn.AvgPool2D(3, 1, 1), unit(2, 1)),
            chain(nn.Conv2D(2, (1, 3), padding=(0, 1)), nn.Conv2D(2, (3, 1), padding=(1, 0))),
        )

    return Staged(
        [
            ("a", chain(unit(4, 3), nn.MaxPool2D(3, 2, ceil_mode=True))),
            ("b", mixed()),
            ("c", chain(mixed(), nn.GlobalMaxPool2D(), nn.Dense(3))),
        ]
    )


def gluon_text_net():
    return Staged(
        [
            ("a", nn.Embedding(10, 4)),
            ("b", mx.gluon.rnn.LSTM(3, layout="NTC", input_size=4)),
            ("a", nn.Dense(5, flatten=False)),
        ]
    )
