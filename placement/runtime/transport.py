"""Putting arrays on devices."""

from typing import Any

import jax
import numpy as np

from placement.core.context import Context, device_of


def put(array: Any, context: Context) -> jax.Array:
    """A NumPy or JAX array on `context`, with its element type kept."""
    if not isinstance(array, jax.Array):
        # JAX may alias host memory, or read it after returning, so it gets a private copy.
        array = np.array(array, order="C")
    with jax.enable_x64(True):
        placed: jax.Array = jax.device_put(array, device_of(context))
    return placed
