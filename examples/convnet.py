"""Two ways to put one convnet on two GPUs, compared without having any.

    python examples/convnet.py

Splitting every layer's filters looks fair, since each GPU does half of each layer. But the next
layer needs all the channels, so feature maps cross at every layer, and the GPUs wait for them.
Cutting the net once sends a single feature map.
"""

import placement as pl

FILTERS = (64, 128, 256, 256)
SHAPES = {"data": (128, 3, 64, 64)}


def block(net, filters, name):
    net = pl.sym.Convolution(net, num_filter=filters, kernel=(3, 3), pad=(1, 1), name=f"conv{name}")
    net = pl.sym.Activation(net, act_type="relu", name=f"relu{name}")
    return pl.sym.Pooling(net, kernel=(2, 2), stride=(2, 2), pool_type="max", name=f"pool{name}")


def classifier(net):
    return pl.sym.SoftmaxOutput(
        pl.sym.FullyConnected(net, num_hidden=10, name="fc"), name="softmax"
    )


def filters_split():
    net = pl.sym.Variable("data")
    for layer, filters in enumerate(FILTERS):
        halves = []
        for side in ("left", "right"):
            with pl.AttrScope(ctx_group=side):
                halves.append(block(net, filters // 2, f"{layer}_{side}"))
        net = pl.sym.concat(*halves, name=f"join{layer}")
    return classifier(net)


def cut_once():
    net = pl.sym.Variable("data")
    for layer, filters in enumerate(FILTERS):
        net = block(net, filters, str(layer))
    return classifier(net).cut("pool1")


def main():
    moved = []
    for title, net, groups in (
        ("Every layer's filters split", filters_split(), ("left", "right")),
        ("Cut once", cut_once(), ("stage0", "stage1")),
    ):
        group2ctx = {group: pl.gpu(number) for number, group in enumerate(groups)}
        report = pl.cost_report(net, SHAPES, ctx=pl.gpu(0), group2ctx=group2ctx)
        moved.append(report.to_dict()["totals"]["gpu_to_gpu_bytes"])
        print(f"== {title} ==\n\n{report}\n")
    print(f"Splitting the filters moves {moved[0] / moved[1]:.1f} times as many bytes.")


if __name__ == "__main__":
    main()
