"""Cases for whole models, placed over several devices."""

from ..casekit import INFER, ints, real, span, target
from . import networks


def define(s):
    ab, abc = {"a": 0, "b": 1}, {"a": 0, "b": 1, "c": 2}
    layouts = ("param", "attr", "plainkeys")
    rows = {"data": real(4, 5)}
    labelled = {"data": real(4, 5), "softmax_label": ints(0, 3, 4)}
    images = {"data": real(2, 3, 8, 8), "softmax_label": ints(0, 3, 2)}
    s.model("mlp", networks.mlp, labelled, {"front": 0, "back": 1}, loss=True, legacy=layouts)
    s.model(
        "mlp_default_elsewhere",
        networks.mlp,
        labelled,
        {"front": 1, "back": 2},
        ctx=3,
        loss=True,
        req={"data": "write"},
    )
    s.model("mlp_inference", networks.mlp, labelled, {"front": 1, "back": 0}, **INFER)
    s.model(
        "mlp_add_null",
        networks.mlp,
        labelled,
        {"front": 0, "back": 1},
        loss=True,
        req={
            "data": "add",
            "fc1_weight": "add",
            "fc1_bias": "null",
            "fc2_weight": "null",
            "fc2_bias": "null",
            "fc3_weight": "add",
            "fc3_bias": "add",
        },
    )
    s.model(
        "mlp_bias_only",
        networks.mlp,
        labelled,
        {"front": 0, "back": 1},
        loss=True,
        req={"fc2_weight": "null"},
    )
    s.model(
        "mlp_frozen_front",
        networks.mlp,
        labelled,
        {"front": 0, "back": 1},
        loss=True,
        req={"fc1_weight": "null", "fc1_bias": "null"},
    )
    states = {f"l{i}_{n}": span(-1, 1, 2, 5) for i in range(3) for n in ("h0", "c0")}
    text = {"data": ints(0, 9, 2, 4), "label": ints(0, 9, 2, 4), **states}
    s.model(
        "lstm_layer_per_device",
        networks.stacked_lstm,
        text,
        {"embed": 0, "layer0": 0, "layer1": 1, "layer2": 2, "decode": 3},
        loss=True,
    )
    s.model(
        "lstm_cell_api", networks.cell_api_lstm, {"data": real(2, 3, 5)}, {"layer0": 0, "layer1": 1}
    )
    s.model(
        "matrix_factorisation",
        networks.factorisation,
        {"user": ints(0, 11, 8), "item": ints(0, 7, 8), "score": target(span(1, 5, 8))},
        {"tables": 0, "dense": 1},
        loss=True,
    )
    s.model(
        "convnet_halves",
        networks.halved_convnet,
        images,
        {"left": 0, "right": 1},
        loss=True,
        legacy=("param",),
    )
    s.model(
        "resnet_skip", networks.residual, images, {"early": 0, "late": 1}, loss=True, legacy=layouts
    )
    s.model("resnet_skip_inference", networks.residual, images, {"early": 1, "late": 2}, **INFER)
    for owner in ab:
        s.model(
            "shared_weight_in_" + owner, lambda owner=owner: networks.shared_weight(owner), rows, ab
        )
    s.model(
        "shared_weight_add",
        lambda: networks.shared_weight("b"),
        rows,
        ab,
        req={"shared_weight": "add"},
    )
    s.model("untagged_nodes", networks.partly_tagged, rows, {"a": 1, "b": 2})
    s.model("untagged_layer_between", networks.untagged_layer_between, rows, {"a": 1, "b": 2})
    s.model(
        "untagged_layer_between_inference",
        networks.untagged_layer_between,
        rows,
        {"a": 1, "b": 2},
        **INFER,
    )
    s.model("untagged_data", networks.untagged_data, labelled, {"a": 1, "b": 2}, loss=True)
    s.model(
        "untagged_data_gradient",
        networks.untagged_data,
        labelled,
        {"a": 1, "b": 2},
        loss=True,
        req={"data": "write"},
    )
    s.model("groups_share_device", networks.three_stages, rows, {"a": 1, "b": 1, "c": 0})
    s.model(
        "groups_return_to_device",
        networks.three_stages,
        rows,
        {"a": 0, "b": 1, "c": 0},
        req={"data": "write"},
    )
    s.model("groups_all_on_one_device", networks.three_stages, rows, {"a": 1, "b": 1, "c": 1})
    s.model("group_unused", networks.three_stages, rows, {**abc, "spare": 3})
    s.model("group_missing", networks.three_stages, rows, ab)
    s.model("groups_not_mapped", networks.three_stages, rows, {}, ctx=1)
    s.model("fan_out", networks.fan_out, rows, abc)
    s.model(
        "several_heads",
        networks.several_heads,
        {"data": real(4, 5), "class_label": ints(0, 3, 4), "value_label": target(real(4, 2))},
        {"trunk": 0, "classes": 1, "values": 2},
        loss=True,
    )
    s.model("aux_in_other_group", networks.statistics_elsewhere, rows, ab)
    s.model(
        "transformer_block",
        networks.encoder_block,
        {"tokens": ints(0, 12, 2, 5)},
        {"embed": 0, "attention": 1, "feedforward": 2},
    )
    for name, build, groups in (
        ("mobilenet", networks.mobile_net, ab),
        ("densenet", networks.dense_net, ab),
        ("inception", networks.inception_net, abc),
    ):
        s.model("gluon_" + name, build, {"data": real(3, 3, 8, 8)}, groups, gluon=True)
        s.model(
            f"gluon_{name}_inference",
            build,
            {"data": real(1, 3, 10, 10)},
            groups,
            gluon=True,
            **INFER,
        )
    s.model("gluon_lstm", networks.gluon_text_net, {"data": ints(0, 10, 2, 4)}, ab, gluon=True)
