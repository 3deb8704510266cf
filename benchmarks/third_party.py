"""Train other people's models, unedited, through `auto_place`, and compare them with `jax.jit`.

    pip install "transformers<5" flax equimo mamba2-jax
    python benchmarks/third_party.py [--models bert bart] [--layouts memory mesh]

The models are small, with random weights. The exit status is 1 if any result differs.
"""

import argparse
import functools
import importlib.metadata
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import harness
import jax
import jax.numpy as jnp
import numpy as np
import optax

import placement as pl

DEVICES = [pl.cpu(number) for number in range(4)]
STEPS, BATCH, LENGTH, WORDS, WIDTH, CLASSES = 3, 8, 16, 256, 64, 10
TOLERANCE = 1e-5
# Adam divides a gradient by its own size. With the usual epsilon, one that should be zero, such as
# that of an attention key's bias, would turn rounding into a full step.
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3, eps=1e-4))
# Devices that compute slowly beside their links, as GPUs do on a model of full size.
TOPOLOGY = """
format = 1

[devices.cpu]
flops = {float32 = 1e8}
memory_bandwidth = 1e9

[[links]]
between = ["cpu", "cpu"]
bandwidth = %g
"""
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


class Training(NamedTuple):
    """A step, the arguments that it carries along, and the others for each step's number.

    The step returns the new `state` and then the loss, or only the loss if it works in place.
    """

    step: Callable
    state: Callable[[], tuple]
    batch: Callable[[int], tuple]
    jit: Callable = jax.jit
    has_batch_norm: bool = False


def tokens(seed, length=LENGTH):
    return np.random.default_rng(seed).integers(3, WORDS, (BATCH, length), "int32")


def padding(seed):
    lengths = np.random.default_rng(seed).integers(LENGTH // 2, LENGTH + 1, (BATCH, 1))
    return (np.arange(LENGTH) < lengths).astype("int32")


def signals(seed, *shape):
    return np.random.default_rng(seed).normal(size=(BATCH, *shape)).astype("float32")


def labelled_images(seed):
    return signals(seed, 3, 32, 32), tokens(seed)[:, 0] % CLASSES


def hugging_face(name, shape, **config):
    """One of Transformers' Flax models, and its weights."""
    import transformers

    transformers.logging.set_verbosity_error()
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**config), _do_init=False)
    return model, jax.jit(lambda key: model.init_weights(key, shape))(jax.random.key(0))


def with_train_state(model, params, batch):
    """Flax's usual step, with dropout, on a dict of the model's inputs, labels and weights."""
    from flax.training.train_state import TrainState

    def step(state, batch, key):
        inputs = {name: value for name, value in batch.items() if name not in ("labels", "weights")}

        def loss(params):
            rng = jax.random.fold_in(key, state.step)
            logits = state.apply_fn(**inputs, params=params, dropout_rng=rng, train=True).logits
            return jnp.average(cross_entropy(logits, batch["labels"]), weights=batch.get("weights"))

        value, gradients = jax.value_and_grad(loss)(state.params)
        return state.apply_gradients(grads=gradients), value

    state = TrainState.create(apply_fn=model.__call__, params=params, tx=OPTIMIZER)
    return Training(step, lambda: (state,), lambda n: (batch(n), jax.random.PRNGKey(1)))


def bert():
    sizes = {"hidden_size": WIDTH, "intermediate_size": 4 * WIDTH, "max_position_embeddings": 32}
    sizes |= {"vocab_size": WORDS, "num_hidden_layers": 2, "num_attention_heads": 4}

    def batch(n):
        inputs = {"input_ids": tokens(n), "attention_mask": padding(n)}
        return {**inputs, "labels": tokens(n + STEPS), "weights": padding(n) * (tokens(n) % 4 == 0)}

    return with_train_state(*hugging_face("FlaxBertForMaskedLM", (1, LENGTH), **sizes), batch)


def gpt2():
    sizes = {"vocab_size": WORDS, "n_embd": WIDTH, "n_layer": 2, "n_head": 4, "n_positions": 32}

    def batch(n):
        text = tokens(n, LENGTH + 1)
        return {"input_ids": text[:, :-1], "labels": text[:, 1:]}

    return with_train_state(*hugging_face("FlaxGPT2LMHeadModel", (1, LENGTH), **sizes), batch)


def encoder_decoder(encoder_layers):
    sizes = {"vocab_size": WORDS, "d_model": WIDTH, "pad_token_id": 0, "eos_token_id": 1}
    for half, layers in {"encoder": encoder_layers, "decoder": 1}.items():
        sizes |= {f"{half}_layers": layers, f"{half}_attention_heads": 4}
        sizes |= {f"{half}_ffn_dim": 4 * WIDTH}
    return sizes


def bart():
    sizes = {**encoder_decoder(2), "max_position_embeddings": 32}

    def batch(n):
        target = tokens(n + STEPS, 13)
        inputs = {"input_ids": tokens(n), "attention_mask": padding(n)}
        return {**inputs, "decoder_input_ids": target[:, :-1], "labels": target[:, 1:]}

    name = "FlaxBartForConditionalGeneration"
    return with_train_state(*hugging_face(name, (1, LENGTH), **sizes), batch)


def whisper():
    sizes = {**encoder_decoder(1), "num_mel_bins": 20}
    sizes |= {"max_source_positions": LENGTH, "max_target_positions": LENGTH}

    def batch(n):
        text, sound = tokens(n, 13), signals(n, 20, 2 * LENGTH)
        return {"input_features": sound, "decoder_input_ids": text[:, :-1], "labels": text[:, 1:]}

    name = "FlaxWhisperForConditionalGeneration"
    return with_train_state(*hugging_face(name, (1, 20, 2 * LENGTH), **sizes), batch)


def resnet():
    sizes = {"embedding_size": 16, "hidden_sizes": [64, 128], "depths": [1, 2]}
    name = "FlaxResNetForImageClassification"
    model, variables = hugging_face(name, (1, 32, 32, 3), num_labels=CLASSES, **sizes)

    def step(params, averages, state, images, labels):
        def loss(params):
            held = {"params": params, "batch_stats": averages}
            output, changed = model(images, params=held, train=True)
            return cross_entropy(output.logits, labels).mean(), changed["batch_stats"]

        (value, averages), gradients = jax.value_and_grad(loss, has_aux=True)(params)
        updates, state = OPTIMIZER.update(gradients, state, params)
        return optax.apply_updates(params, updates), averages, state, value

    state = variables["params"], variables["batch_stats"], OPTIMIZER.init(variables["params"])
    return Training(step, lambda: state, labelled_images, has_batch_norm=True)


def mamba2():
    import mamba2_jax
    from flax import nnx

    sizes = {"hidden_size": WIDTH, "state_size": 16, "head_dim": 16, "chunk_size": LENGTH // 2}
    config = mamba2_jax.Mamba2Config(vocab_size=WORDS, num_hidden_layers=3, **sizes)

    @nnx.jit
    def state():
        model = mamba2_jax.Mamba2ForCausalLM(config, rngs=nnx.Rngs(0))
        return model, nnx.Optimizer(model, OPTIMIZER, wrt=nnx.Param)

    def step(model, optimizer, text):
        value, gradients = nnx.value_and_grad(lambda model: model(text, text)["loss"])(model)
        optimizer.update(model, gradients)
        return value

    return Training(step, state, lambda n: (tokens(n),), nnx.jit)


def with_equinox(make):
    """Equinox's usual step: the model is mapped over the images, with a key for each."""
    import equinox as eqx

    params, rest = eqx.partition(eqx.filter_jit(make)(key=jax.random.key(0)), eqx.is_array)

    def step(params, state, images, labels, key):
        def loss(model):
            logits = jax.vmap(model)(images, jax.random.split(key, len(images)))
            return cross_entropy(logits, labels).mean()

        value, gradients = eqx.filter_value_and_grad(loss)(eqx.combine(params, rest))
        updates, state = OPTIMIZER.update(gradients, state, params)
        return eqx.apply_updates(params, updates), state, value

    state = params, OPTIMIZER.init(params)
    return Training(step, lambda: state, lambda n: (*labelled_images(n), jax.random.key(n)))


def vit():
    from equimo.models import VisionTransformer

    drops = {"drop_path_rate": 0.1, "proj_drop": 0.1, "num_classes": CLASSES}
    return with_equinox(functools.partial(VisionTransformer, 32, 3, WIDTH, 8, 4, [2], **drops))


def convnext():
    from equimo.models import ConvNeXt

    sizes = {"depths": [1, 2], "dims": [32, WIDTH], "num_classes": CLASSES}
    drops = {"drop_path_rate": 0.1, "layer_scale_init_value": 0.5}
    return with_equinox(functools.partial(ConvNeXt, **sizes, **drops))


# Each model's package, and how pip is asked for it.
PACKAGES = {"transformers": '"transformers<5" flax', "mamba2-jax": "mamba2-jax", "equimo": "equimo"}
MODELS = {
    **dict.fromkeys((bert, gpt2, bart, whisper, resnet), "transformers"),
    mamba2: "mamba2-jax",
    **dict.fromkeys((vit, convnext), "equimo"),
}


def searched(training, args, bandwidth=None, **settings):
    """What `auto_place` chooses, for CPUs as they are or for links of this many bytes a second."""
    if training.has_batch_norm:
        settings["max_microbatches"] = 1
    with tempfile.TemporaryDirectory() as folder:
        if bandwidth:
            settings["topology"] = Path(folder, "topology.toml")
            settings["topology"].write_text(TOPOLOGY % bandwidth)
        best = pl.auto_place(training.step, args=args, devices=DEVICES, time_limit=5, **settings)
    return best.function, described(list(best.group2ctx.values()), best.options.microbatches)


def described(places, microbatches=1):
    """A layout in a few words: `2 x (data=2), 4 micro-batches`."""

    def words(place):
        if isinstance(place, pl.Mesh):
            return "(" + ", ".join(f"{axis}={size}" for axis, size in place.shape.items()) + ")"
        return "CPU" if isinstance(place, pl.Context) else f"({len(place)} replicas)"

    stages = Counter(map(words, dict.fromkeys(places)))
    text = " + ".join(f"{n} x {each}" if n > 1 else each for each, n in stages.items())
    return text + f", {microbatches} micro-batches" * (microbatches > 1)


def memory(training, args):
    """Each device may hold three fifths of what the step needs on one."""
    (alone,) = pl.cost_report(training.step, args=args).to_dict()["devices"].values()
    return searched(training, args, options=pl.Options(memory_limit=3 * alone["peak_bytes"] // 5))


def fast_links(training, args):
    """Slow devices, with links of 1 GB/s."""
    return searched(training, args, 1e9)


def slow_links(training, args):
    """The same with 1 MB/s, where summing every gradient costs more than a pipeline's copies."""
    return searched(training, args, 1e6)


def mesh(training, args):
    """Not searched for: the whole model on a given mesh."""
    place = pl.Mesh(DEVICES, fsdp=2, model=2)
    step = pl.jit(training.step, ctx=place)
    step.report(*args)  # So that its planning is timed too.
    return step, described([place])


LAYOUTS = (memory, fast_links, slow_links, mesh)


def trained(training, step):
    """Every array of the state after the steps, and each step's loss."""
    state, losses = training.state(), []
    for number in range(STEPS):
        result = step(*state, *training.batch(number))
        *state, loss = result if isinstance(result, tuple) else (*state, result)
        losses.append(loss)
    return [np.asarray(leaf, "float64") for leaf in jax.tree.leaves((state, losses))]


def difference(ours, theirs):
    """The largest: absolute for numbers below 1, and relative for the others."""
    pairs = zip(ours, theirs, strict=True)
    return np.max([np.max(abs(a - b) / np.maximum(abs(b), 1)) for a, b in pairs])


def rows_of(model, layouts):
    training = model()
    expected = trained(training, training.jit(training.step))
    for layout in layouts:
        args, start = (*training.state(), *training.batch(0)), time.perf_counter()
        step, choice = layout(training, args)
        seconds = time.perf_counter() - start
        off = difference(trained(training, step), expected)
        print(f"{model.__name__}, {layout.__name__}: {choice}; {off:.1e}", file=sys.stderr)
        yield model.__name__, layout.__name__, choice, f"{seconds:.1f}", off


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    models, layouts = ({each.__name__: each for each in table} for table in (MODELS, LAYOUTS))
    parser.add_argument("--models", nargs="+", choices=models, default=list(models))
    parser.add_argument("--layouts", nargs="+", choices=layouts, default=list(layouts))
    options = parser.parse_args()
    rows, versions = [], {"jax": jax.__version__}
    for model in map(models.get, options.models):
        package = MODELS[model]
        try:
            versions[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            print(f"{model.__name__} is skipped. It needs: pip install {PACKAGES[package]}")
        else:
            rows += rows_of(model, map(layouts.get, options.layouts))
    harness.print_table(
        f"{STEPS} steps, with " + ", ".join(map(" ".join, versions.items())),
        ["Model", "Asked for", "Layout", "Planning, s", "Largest difference"],
        [(*row, f"{off:.1e}") for *row, off in rows],
    )
    return int(not all(off <= TOLERANCE for *_, off in rows))


if __name__ == "__main__":
    sys.exit(main())
