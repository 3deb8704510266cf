"""A character-level LSTM with a layer on each device, trained on Python's own documentation.

    python examples/char_lstm.py

The text is the one behind `help()`, so nothing is downloaded. Only the first layer's outputs, and
their gradients, cross between the devices.
"""

from pydoc_data.topics import topics

import numpy as np

import placement as mx

LAYERS, STEPS, HIDDEN, BATCH, CHARACTERS = 2, 8, 64, 64, 128


def language_model():
    with mx.AttrScope(ctx_group="layer0"):
        text = mx.sym.Variable("data")
        steps = mx.sym.Embedding(text, input_dim=CHARACTERS, output_dim=32, name="embed")
    for layer in range(LAYERS):
        with mx.AttrScope(ctx_group=f"layer{layer}"):
            cell = mx.rnn.LSTMCell(HIDDEN, prefix=f"lstm{layer}_")
            steps, _ = cell.unroll(STEPS, steps, merge_outputs=layer == LAYERS - 1)
    with mx.AttrScope(ctx_group=f"layer{LAYERS - 1}"):
        scores = mx.sym.FullyConnected(steps, num_hidden=CHARACTERS, flatten=False, name="out")
        return mx.sym.SoftmaxOutput(scores, preserve_shape=True, name="softmax")


def passages():
    """Rows of one character more than the model reads, in a fixed random order."""
    text = " ".join(" ".join(topics.values()).split()).encode("ascii", "ignore")
    codes = np.frombuffer(text, np.uint8)
    rows = codes[: len(codes) - len(codes) % (STEPS + 1)].reshape(-1, STEPS + 1)
    return np.random.default_rng(0).permutation(rows)


def main():
    mx.random.seed(0)
    rows = passages()
    held_out, training = (
        mx.io.NDArrayIter(part[:, :-1], part[:, 1:], BATCH, shuffle=True)
        for part in (rows[: 20 * BATCH], rows[20 * BATCH : 420 * BATCH])
    )
    devices = {f"layer{layer}": mx.cpu(layer) for layer in range(LAYERS)}
    module = mx.mod.Module(language_model(), group2ctxs=devices)
    module.fit(
        training,
        eval_metric=mx.metric.Perplexity(ignore_label=None),
        optimizer="adam",
        optimizer_params={"learning_rate": 0.01, "clip_gradient": 5},
        initializer=mx.init.Xavier(),
        batch_end_callback=mx.callback.Speedometer(BATCH, 100),
        num_epoch=1,
    )
    print(module.report())

    shares = np.unique_counts(rows).counts / rows.size
    ((_, perplexity),) = module.score(held_out, "perplexity")
    print(f"\nperplexity {perplexity:.2f} on held-out text")
    print(f"perplexity {np.exp(-shares @ np.log(shares)):.2f} from the characters' counts alone")


if __name__ == "__main__":
    main()
