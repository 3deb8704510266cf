"""The model that the tests of the report and the command share."""

import placement as pl

TWO_GPUS = {"front": pl.gpu(0), "back": pl.gpu(1)}


def mlp(first="fc1"):
    with pl.AttrScope(ctx_group="front"):
        net = pl.sym.FullyConnected(pl.sym.Variable("data"), num_hidden=128, name=first)
    with pl.AttrScope(ctx_group="back"):
        net = pl.sym.FullyConnected(net, num_hidden=10, name="fc2")
        return pl.sym.SoftmaxOutput(net, name="softmax")


def mlp_report(first="fc1", group2ctx=TWO_GPUS, **keywords):
    return pl.cost_report(mlp(first), {"data": (64, 784)}, group2ctx=group2ctx, **keywords)
