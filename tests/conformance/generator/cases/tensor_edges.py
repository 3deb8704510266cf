"""Cases for the tensor operators at values that are rare, or where MXNet surprises."""

from ..casekit import FORWARD, SURROGATE, S, fixed, real


def define(s):
    op = s.op
    s.family = "TensorEdges"
    op("Cast", fixed([-7.5, -1.2, 3.7, 260.5]), dtype="uint8", opts=FORWARD)
    # A single part is named `output`, not `output0`.
    s.graph("_split_v2", lambda: S.split_v2(S.Variable("x"), 1, axis=1), {"x": real(2, 6)})
    op("SliceChannel", real(3), num_outputs=3, axis=0, squeeze_axis=True, opts=FORWARD)
    op("slice", real(3, 4), begin=(0, 1), end=(2, 3), step="None")
    op("slice", real(4, 3), begin=(3,), end=(1,), opts=FORWARD)
    op("log2", fixed([1, 2, 8, 9, 64, 4096], "int32"), opts=FORWARD)
    op("gamma", fixed([1, 2, 3, 4, 5, 6], "int32"), opts=FORWARD)
    # The result is 0, and its gradient 1.
    op("_mod_scalar", real(3, 4), scalar=0, opts=SURROGATE)
    op("broadcast_power", fixed([2, 3, 4], "int8"), fixed([4], "int8"), opts=FORWARD)
