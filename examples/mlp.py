"""Train an MLP across two devices with optax, then print what a step costs.

python examples/mlp.py
"""

import jax
import numpy as np
import optax

import placement as pl

BATCH, FEATURES, CLASSES = 64, 784, 10


def mlp():
    with pl.AttrScope(ctx_group="front"):
        net = pl.sym.Variable("data")
        net = pl.sym.FullyConnected(net, num_hidden=128, name="fc1")
        net = pl.sym.Activation(net, act_type="relu", name="relu1")
    with pl.AttrScope(ctx_group="back"):
        net = pl.sym.FullyConnected(net, num_hidden=64, name="fc2")
        net = pl.sym.Activation(net, act_type="relu", name="relu2")
        net = pl.sym.FullyConnected(net, num_hidden=CLASSES, name="fc3")
        return pl.sym.SoftmaxOutput(net, normalization="batch", name="softmax")


def batches(rng, count):
    """Noisy points around one centre for each class."""
    centres = rng.normal(scale=0.2, size=(CLASSES, FEATURES))
    for _ in range(count):
        labels = rng.integers(CLASSES, size=BATCH)
        points = centres[labels] + rng.normal(size=(BATCH, FEATURES))
        yield points.astype(np.float32), labels


def main():
    net = mlp()
    names = [name for name in net.list_arguments() if name.startswith("fc")]
    exe = net.simple_bind(
        pl.cpu(0),
        group2ctx={"front": pl.cpu(0), "back": pl.cpu(1)},
        grad_req=dict.fromkeys(names, "write"),
        data=(BATCH, FEATURES),
    )
    rng = np.random.default_rng(0)
    for name in names:
        exe.arg_dict[name][:] = rng.normal(scale=0.05, size=exe.arg_dict[name].shape)

    # Each parameter has its own optimiser state, so its update runs on its own device.
    adam = optax.adam(2e-3)
    states = {name: adam.init(exe.arg_dict[name].asjax()) for name in names}

    @jax.jit
    def update(weight, gradient, state):
        change, state = adam.update(gradient, state)
        return optax.apply_updates(weight, change), state

    for step, (data, labels) in enumerate(batches(rng, 61)):
        (probabilities,) = exe.forward_backward(data=data, softmax_label=labels.astype(np.float32))
        for name in names:
            weight, gradient = exe.arg_dict[name].asjax(), exe.grad_dict[name].asjax()
            exe.arg_dict[name][:], states[name] = update(weight, gradient, states[name])
        if step % 20 == 0:
            loss = -np.log(probabilities.asnumpy()[np.arange(BATCH), labels]).mean()
            print(f"step {step:2}: loss {loss:.3f}")

    print()
    print(exe.report())


if __name__ == "__main__":
    main()
