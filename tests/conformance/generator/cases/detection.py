"""Cases for the object-detection operators."""

import numpy as np

from ..casekit import FORWARD, SURROGATE, Input, fixed, real, span


def corners(rng, *shape):
    """Boxes that overlap often, and may reach outside the image."""
    low = rng.uniform(-0.1, 0.4, (*shape, 2))
    return np.concatenate([low, low + rng.uniform(0.3, 0.7, (*shape, 2))], -1)


def anchors(count):
    return Input((1, count, 4), lambda rng: corners(rng, 1, count))


def scored(*shape, order=(0, 1, 2)):
    """Rows of a class, a score and a box, in the given order."""

    def draw(rng):
        one = (*shape, 1)
        fields = rng.randint(0, 3, one) + 0.0, rng.uniform(-0.1, 1, one), corners(rng, *shape)
        return np.concatenate([fields[i] for i in order], -1)

    return Input((*shape, 6), draw, smooth=False)


def define(s):
    op = s.op
    s.family = "Detection"
    for attrs in (
        {},
        {"sizes": (0.2, 0.45), "ratios": (1, 2, 0.5)},
        {"sizes": (0.9, 0.3, 0.5), "ratios": (3, 0.5), "clip": True},
        {"sizes": (0.3,), "steps": (0.2, 0.15), "offsets": (0.25, 1.0)},
    ):
        op("_contrib_MultiBoxPrior", real(2, 1, 3, 4), **attrs)

    for attrs in (
        {},
        {"threshold": 0.7, "clip": False, "variances": (0.2, 0.1, 0.3, 0.05)},
        {"force_suppress": True, "nms_threshold": 0.3},
        {"threshold": 0.6, "nms_topk": 4},
        {"threshold": 0.7, "nms_threshold": 0.0},
        {"threshold": 1.0},
    ):
        inputs = span(0, 1, 2, 4, 12), real(2, 48), anchors(12)
        op("_contrib_MultiBoxDetection", *inputs, opts=FORWARD, **attrs)
    op("_contrib_MultiBoxDetection", span(0, 1, 1, 2, 5), real(1, 20), anchors(5), opts=SURROGATE)

    for attrs in (
        {},
        {"id_index": 0, "overlap_thresh": 0.3},
        {"id_index": 0, "force_suppress": True, "valid_thresh": 0.3},
        {"id_index": 0, "background_id": 1, "topk": 5},
        {"topk": 0},
        {"valid_thresh": 1.0},
        {"in_format": "center"},
        {"out_format": "center"},
        {"in_format": "center", "out_format": "center", "overlap_thresh": 0.2},
    ):
        op("_contrib_box_nms", scored(2, 10), **attrs)
    op(
        "_contrib_box_nms",
        scored(2, 2, 6, order=(2, 1, 0)),
        coord_start=0,
        score_index=4,
        id_index=5,
    )
    # Equal scores keep their order, and an overlap equal to the threshold removes nothing.
    ties = [[0, 0.5, 0, 0, 2, 1], [1, 0.5, 0, 0, 1, 1], [2, 0.5, 0, 0, 2, 1]]
    op("_contrib_box_nms", fixed(ties))
    op("_contrib_box_nms", scored(2, 8), id_index=0, opts={"req": {"x0": "write"}})
    # The first number of a box turns negative only as it is converted.
    rows = [[[0, -0.1, 0.2, 0.1, 0.4], [1, 0.46, 0.44, 0.99, 0.56], [0.5, 0.26, 0.2, 0.4, 0.4]]]
    op("_contrib_box_nms", fixed(rows), coord_start=1, score_index=0, in_format="center")
