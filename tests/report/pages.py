"""Models of any size, for the tests of the page and the traces."""

import placement as pl


def chain(widths, name="fc"):
    """A layer and its activation for each width, in the groups g0, g1 and so on."""
    with pl.AttrScope(ctx_group="g0"):
        net = pl.sym.Variable("data")
    for i, width in enumerate(widths):
        with pl.AttrScope(ctx_group=f"g{i}"):
            net = pl.sym.FullyConnected(net, num_hidden=width, name=f"{name}{i}")
            net = pl.sym.Activation(net, act_type="tanh", name=f"{name}{i}_tanh")
    with pl.AttrScope(ctx_group=f"g{len(widths) - 1}"):
        return pl.sym.SoftmaxOutput(net, name="softmax")


def chain_report(layers, devices, batch=64, width=32, **keywords):
    """The report of a chain whose layers take the devices in turn."""
    group2ctx = {f"g{i}": pl.gpu(i % devices) for i in range(layers)}
    net = chain([width] * layers)
    return pl.cost_report(net, {"data": (batch, width)}, group2ctx=group2ctx, **keywords)
