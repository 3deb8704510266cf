"""Handwritten digits in cuda-convnet2's layout: convolutions data-parallel, dense layers split.

    python examples/digits.py

Convolutions have few weights and large activations, so each device runs them on half of the batch.
Dense layers are the opposite, so each device holds half of their weights. The data is
scikit-learn's copy of the UCI digits, which needs no download.
"""

import numpy as np
from sklearn.datasets import load_digits

import placement as mx

BATCH, TRAINING = 50, 1500
DEVICES = [mx.cpu(0), mx.cpu(1)]


def convolutions(net):
    for number, filters in enumerate((16, 32), start=1):
        net = mx.sym.Convolution(
            net, kernel=(3, 3), pad=(1, 1), num_filter=filters, name=f"conv{number}"
        )
        net = mx.sym.relu(net, name=f"relu{number}")
    return mx.sym.Pooling(net, kernel=(2, 2), stride=(2, 2), pool_type="max", name="pool")


def convnet():
    net = mx.sym.parallel_do(convolutions, mx.sym.Variable("data"), DEVICES)
    net = mx.sym.relu(mx.sym.FullyConnected(net, num_hidden=256, name="fc3"), name="relu3")
    net = mx.sym.SoftmaxOutput(
        mx.sym.FullyConnected(net, num_hidden=10, name="fc4"), name="softmax"
    )
    # Each device keeps its 128 hidden features to itself, and only the scores are added up.
    net = net.split_layer("fc3", ["left", "right"], by="outputs")
    return net.split_layer("fc4", ["left", "right"], by="inputs")


def digits():
    """Iterators over images to learn from, and over others to test on."""
    images, labels = load_digits(return_X_y=True)
    images = (images / 16).reshape(-1, 1, 8, 8).astype(np.float32)
    order = np.random.default_rng(0).permutation(len(labels))
    for part in np.split(order, [TRAINING]):
        yield mx.io.NDArrayIter(images[part], labels[part], BATCH, shuffle=True)


def main():
    mx.random.seed(0)
    training, held_out = digits()
    module = mx.mod.Module(convnet(), group2ctxs={"left": DEVICES[0], "right": DEVICES[1]})
    module.fit(
        training,
        optimizer="adam",
        optimizer_params={"learning_rate": 0.003},
        initializer=mx.init.Xavier(),
        num_epoch=8,
    )
    print(module.report())
    print(f"\nfc3_weight is saved whole, as {module.get_params()[0]['fc3_weight'].shape}")
    ((_, accuracy),) = module.score(held_out, "acc")
    print(f"accuracy {accuracy:.3f} on held-out digits")


if __name__ == "__main__":
    main()
