"""The decoder's step as large models run it, on abstract arguments, for planning."""

import functools
from typing import Any

import jax

from placement.function.jit import PlacedFunction, jit
from placement.ir.fused import fuses_heads
from placement.models import decoder
from placement.models.config import Config
from placement.models.training import ADAMW, training_step, with_master_weights


def can_fuse(config: Config) -> bool:
    """Whether cuDNN has attention for heads of this width."""
    return fuses_heads(config.head_width)


def abstract_step(
    config: Config, batch: int, length: int, inference: bool = False, *, fused: bool = True
) -> tuple[PlacedFunction, tuple[Any, ...]]:
    """A training step or a forward pass, with no placement yet, and the shapes of its arguments.

    Parameters, activations and gradients are bfloat16. AdamW's moments and master weights are
    float32, and are updated in place. Attention is cuDNN's, if it is `fused` and `can_fuse`.
    """
    attention = "cudnn" if fused and can_fuse(config) else "xla"
    config = config.but(dtype="bfloat16", attention=attention, lean=True)
    params = decoder.shapes(config, config.dtype)
    tokens = jax.ShapeDtypeStruct((batch, length), "int32")
    roles = {"params": "parameter", "tokens": "data"}
    if inference:
        return jit(functools.partial(decoder.forward, config), roles=roles), (params, tokens)
    optimizer = with_master_weights(ADAMW)
    roles |= {"state": "optimizer", "labels": "data"}
    step = jit(training_step(config, optimizer), roles=roles, donate_argnums=(0, 1))
    return step, (params, jax.eval_shape(optimizer.init, params), tokens, tokens)
