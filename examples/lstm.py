"""An unrolled LSTM language model with a layer on each device, trained to count.

    python examples/lstm.py

Only each layer's output crosses to the next device. The report folds its time steps into one row.
"""

import numpy as np

import placement as pl

LAYERS, STEPS, HIDDEN, WORDS, BATCH = 3, 8, 64, 20, 32


def lstm_layer(inputs, name):
    """The layer's output at each time step. All the steps share its weights."""
    weight, bias = pl.sym.Variable(f"{name}_weight"), pl.sym.Variable(f"{name}_bias")
    hidden = cell = pl.sym.zeros((BATCH, HIDDEN))
    outputs = []
    for t, x in enumerate(inputs):
        gates = pl.sym.FullyConnected(pl.sym.concat(x, hidden), weight, bias, num_hidden=4 * HIDDEN)
        admit, forget, candidate, emit = pl.sym.split(gates, num_outputs=4)
        cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
        hidden = pl.sym.elemwise_mul(emit.sigmoid(), cell.tanh(), name=f"{name}_t{t}")
        outputs.append(hidden)
    return outputs


def language_model():
    with pl.AttrScope(ctx_group="layer0"):
        words = pl.sym.Variable("data")
        vectors = pl.sym.Embedding(words, input_dim=WORDS, output_dim=HIDDEN, name="embed")
        steps = pl.sym.split(vectors, num_outputs=STEPS, axis=0, squeeze_axis=True)
    for layer in range(LAYERS):
        with pl.AttrScope(ctx_group=f"layer{layer}"):
            steps = lstm_layer(steps, f"lstm{layer}")
    with pl.AttrScope(ctx_group=f"layer{LAYERS - 1}"):
        scores = pl.sym.FullyConnected(pl.sym.concat(*steps, dim=0), num_hidden=WORDS, name="out")
        return pl.sym.SoftmaxOutput(scores, normalization="batch", name="softmax")


def main():
    net = language_model()
    names = [name for name in net.list_arguments() if name.endswith(("weight", "bias"))]
    exe = net.simple_bind(
        pl.cpu(0),
        group2ctx={f"layer{layer}": pl.cpu(layer) for layer in range(LAYERS)},
        grad_req=dict.fromkeys(names, "write"),
        data=(STEPS, BATCH),
    )
    rng = np.random.default_rng(0)
    for name in names:
        exe.arg_dict[name][:] = rng.normal(scale=0.25, size=exe.arg_dict[name].shape)

    for step in range(61):
        text = (rng.integers(WORDS, size=BATCH) + np.arange(STEPS + 1)[:, None]) % WORDS
        data, labels = text[:-1].astype(np.float32), text[1:].ravel()
        (probabilities,) = exe.forward_backward(data=data, softmax_label=labels.astype(np.float32))
        for name in names:
            exe.arg_dict[name] -= exe.grad_dict[name]  # Gradient descent, at a rate of 1.
        if step % 20 == 0:
            loss = -np.log(probabilities.asnumpy()[np.arange(labels.size), labels]).mean()
            print(f"step {step:2}: loss {loss:.3f}")

    print()
    print(exe.report())


if __name__ == "__main__":
    main()
