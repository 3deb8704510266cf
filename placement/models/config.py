"""A decoder's architecture, and reading it from a Hugging Face `config.json`."""

import dataclasses
import json
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from placement.errors import BadValueError, FileError, listed
from placement.util.files import PathLike, as_path
from placement.weights.stored import naming_file

FILE_NAME = "config.json"
MODEL_TYPES = ("gpt2", "llama", "mistral", "qwen2", "qwen3")
ATTENTION = frozenset({"query", "key", "value", "out"})
MLP = frozenset({"gate", "up", "down"})

_ACTIVATIONS = {"silu": "silu", "swish": "silu", "relu": "relu", "gelu": "gelu"}
_ACTIVATIONS |= dict.fromkeys(("gelu_new", "gelu_pytorch_tanh"), "gelu_tanh")
_MOST_LAYERS, _LARGEST = 10_000, 100_000_000
# Keys that give a model of a known type parts that the decoder lacks.
_LACKED = {
    **dict.fromkeys(
        ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"),
        "mixture of experts",
    ),
    "kv_lora_rank": "latent attention",
    "is_encoder_decoder": "encoder",
    "vision_config": "vision tower",
    "quantization_config": "quantised weights",
}
# Keys that change a model's results, but not what a step costs.
_COSTLESS = (
    *("rope_scaling", "rope_parameters", "eos_token_id"),
    *("scale_attn_weights", "scale_attn_by_inverse_layer_idx"),
)


@dataclasses.dataclass(frozen=True)
class Config:
    """The sizes and the kind of a decoder, and how it computes. The defaults are Llama's.

    Attributes:
        hidden: The width inside the MLP.
        shared_heads: The number of key and value heads.
        positions: The rows of a learned table of positions, if they are not `rotary`.
        rotary: The angle that each pair of a head's features turns by, for each position.
        biases: The projections that have one.
        head_norm: Whether queries and keys are normalised.
        window: How many tokens each attends to, itself included.
        stops: The tokens that end a generated text.
        dtype: What activations and products are in, whatever the parameters are stored in.
        attention: The `implementation` of `jax.nn.dot_product_attention`.
        remat: What of each layer is computed again in the backward pass: all, all but the products
            with weights, or only attention.
        lean: Whether norms, activations and the softmax keep only their inputs for the backward
            pass, as hand-fused kernels do, and the logits' gradient is rounded to `dtype`.
        dropout: Its rate, on the embeddings and each residual branch, when a key is given.
    """

    layers: int
    width: int
    hidden: int
    heads: int
    shared_heads: int
    head_width: int
    words: int
    positions: int = 0
    rotary: tuple[float, ...] = ()
    gated: bool = True
    activation: str = "silu"
    norm: Literal["rms", "layer"] = "rms"
    epsilon: float = 1e-6
    biases: frozenset[str] = frozenset()
    head_norm: bool = False
    window: int | None = None
    causal: bool = True
    tied: bool = False
    stops: tuple[int, ...] = ()

    dtype: str = "float32"
    attention: Literal["xla", "cudnn"] = "xla"
    remat: Literal["none", "full", "dots", "attention"] = "none"
    lean: bool = False
    dropout: float = 0.0

    def but(self, **changes: Any) -> "Config":
        """This configuration with some fields changed."""
        return dataclasses.replace(self, **changes)


def read_config(path: PathLike, *, costs_only: bool = False) -> Config:
    """The decoder that a `config.json`, or the folder that holds one, describes.

    With `costs_only` it need only cost what the model does, so any rotary scaling is accepted.
    """
    name = as_path(path)
    if os.path.isdir(name):
        folder, name = name, os.path.join(name, FILE_NAME)
        if not os.path.exists(name):
            raise FileError(f"The folder {folder!r} has no {FILE_NAME}. Name the model's own file.")
    with naming_file(f"Cannot read {name!r}"):
        if os.path.getsize(name) > _LARGEST:
            raise FileError(f"it is too large for a {FILE_NAME}. Give the one beside the weights.")
        try:
            given = json.loads(Path(name).read_bytes())
        except (ValueError, RecursionError) as error:
            raise FileError(f"it is not valid JSON: {error}.") from None
        try:
            return from_hugging_face(_for_costs(given) if costs_only else given)
        except BadValueError as error:
            raise FileError(str(error)) from None


def from_hugging_face(given: Mapping[str, Any]) -> Config:
    """The decoder with these keys of a `config.json`. Those that it has no use for are ignored."""
    keys = _Keys(given, "the configuration")
    kind = keys.choice("model_type", MODEL_TYPES)
    for key, part in _LACKED.items():
        if given.get(key):
            raise keys.absurd(key, f"no such key, since the decoder has no {part}")
    stops = given.get("eos_token_id")
    stops = stops if isinstance(stops, list) else [] if stops is None else [stops]
    if any(type(token) is not int or not 0 <= token <= _LARGEST for token in stops):
        raise keys.absurd("eos_token_id", "a token's number, or a list of them")
    return (_gpt2(keys) if kind == "gpt2" else _llama(keys, kind)).but(stops=tuple(stops))


def _for_costs(given: Any) -> dict[str, Any]:
    """Without the keys that cost nothing. No weights will show that its head is another."""
    keys = _Keys(given, "the configuration")
    keys.choice("model_type", MODEL_TYPES)
    if not re.search("ForCausalLM|LMHeadModel", str(given.get("architectures") or "ForCausalLM")):
        raise keys.absurd("architectures", "a causal language model. To plan one, remove the key")
    return {key: value for key, value in given.items() if key not in _COSTLESS}


class _Keys:
    """A JSON object's values, checked. A null is the same as a missing key."""

    def __init__(self, given: Any, what: str) -> None:
        if not isinstance(given, Mapping):
            raise BadValueError(f"{what} is a {type(given).__name__}; expected a JSON object.")
        self.given = {key: value for key, value in given.items() if value is not None}

    def absurd(self, key: str, expected: str) -> BadValueError:
        found = repr(self.given[key])[:80] if key in self.given else "missing"
        return BadValueError(f"{key!r} is {found}; expected {expected}.")

    def size(self, key: str, default: int | None = None, most: int = _LARGEST) -> int:
        value: Any = self.given.get(key, default)
        if type(value) not in (int, float) or not 0 < value <= most or value % 1:
            raise self.absurd(key, f"a whole number from 1 to {most:,}")
        return int(value)

    def divisor(self, key: str, of: str, default: int | None = None) -> int:
        if self.size(of) % (value := self.size(key, default)):
            raise self.absurd(key, f"a divisor of {of!r}, which is {self.size(of)}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value: Any = self.given.get(key, default)
        if type(value) not in (int, float) or not 0 < value < 1e30:
            raise self.absurd(key, "a positive number")
        return float(value)

    def choice(self, key: str, known: Any, default: Any = None) -> Any:
        if (value := self.given.get(key, default)) not in list(known):
            raise self.absurd(key, f"one of {listed(known)}")
        return value

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self.choice(key, (True, False), default))


def _gpt2(keys: _Keys) -> Config:
    keys.choice("scale_attn_weights", [True], True)
    keys.choice("scale_attn_by_inverse_layer_idx", [False], False)
    keys.choice("add_cross_attention", [False], False)
    width, heads = keys.size("n_embd"), keys.divisor("n_head", "n_embd")
    return Config(
        layers=keys.size("n_layer", most=_MOST_LAYERS),
        width=width,
        hidden=keys.size("n_inner", 4 * width),
        heads=heads,
        shared_heads=heads,
        head_width=width // heads,
        words=keys.size("vocab_size"),
        positions=keys.size("n_positions"),
        gated=False,
        activation=_ACTIVATIONS[keys.choice("activation_function", _ACTIVATIONS, "gelu_new")],
        norm="layer",
        epsilon=keys.number("layer_norm_epsilon", 1e-5),
        biases=ATTENTION | MLP,
        tied=keys.flag("tie_word_embeddings", True),
    )


def _llama(keys: _Keys, kind: str) -> Config:
    width, heads = keys.size("hidden_size"), keys.size("num_attention_heads")
    if "head_dim" in keys.given or kind == "qwen3":
        head_width = keys.size("head_dim", 128, most=1 << 16)
    else:
        head_width = width // keys.divisor("num_attention_heads", "hidden_size")
    if head_width % 2:
        raise keys.absurd("head_dim", f"an even width for each head, not {head_width}")
    biases = ATTENTION - {"out"} if kind == "qwen2" else frozenset()
    biases |= ATTENTION if kind in ("llama", "qwen3") and keys.flag("attention_bias") else set()
    biases |= MLP if kind == "llama" and keys.flag("mlp_bias") else set()
    if kind.startswith("qwen"):  # Only some of their layers would have the window.
        keys.choice("use_sliding_window", [False], False)
    has_window = kind == "mistral" and "sliding_window" in keys.given
    return Config(
        layers=keys.size("num_hidden_layers", most=_MOST_LAYERS),
        width=width,
        hidden=keys.size("intermediate_size"),
        heads=heads,
        shared_heads=keys.divisor("num_key_value_heads", "num_attention_heads", heads),
        head_width=head_width,
        words=keys.size("vocab_size"),
        rotary=_rotary(keys, head_width),
        activation=_ACTIVATIONS[keys.choice("hidden_act", _ACTIVATIONS, "silu")],
        epsilon=keys.number("rms_norm_eps", 1e-6),
        biases=biases,
        head_norm=kind == "qwen3",
        window=keys.size("sliding_window") if has_window else None,
        tied=keys.flag("tie_word_embeddings"),
    )


def _rotary(keys: _Keys, head_width: int) -> tuple[float, ...]:
    name = "rope_scaling" if "rope_scaling" in keys.given else "rope_parameters"
    rope = _Keys(keys.given.get(name, {}), repr(name))
    base = rope.number("rope_theta", keys.number("rope_theta", 10_000))
    angles = [base ** (-pair / head_width) for pair in range(0, head_width, 2)]
    spelling = "type" if "rope_type" not in rope.given else "rope_type"
    kind = rope.choice(spelling, ("default", "linear", "llama3"), "default")
    if kind == "default":
        return tuple(angles)
    factor = rope.number("factor")
    if kind == "linear":
        return tuple(angle / factor for angle in angles)
    # Llama 3 slows the pairs that turn few times in its original context, and blends between.
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if high <= low:
        raise rope.absurd("high_freq_factor", f"more than 'low_freq_factor', which is {low}")
    context = rope.size("original_max_position_embeddings")
    kept = [min(1, max(0, (context * angle / math.tau - low) / (high - low))) for angle in angles]
    return tuple(a * (share + (1 - share) / factor) for a, share in zip(angles, kept, strict=True))
