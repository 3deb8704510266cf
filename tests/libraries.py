"""Libraries that may lag behind the newest JAX."""

import pytest

try:
    from flax import nnx as _nnx
except ImportError as error:
    _nnx, _reason = None, f"Flax's NNX does not import under this JAX: {error}"


def nnx_or_skip():
    """`flax.nnx`. It reads JAX's private names, and CI makes sure of it under the oldest JAX."""
    if _nnx is None:
        pytest.skip(_reason, allow_module_level=True)
    return _nnx
