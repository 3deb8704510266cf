"""Model-parallel placement on JAX, with an exact report of what it costs."""

from placement.core.context import Context, cpu, current_context, gpu, tpu
from placement.core.errors import PlacementError
from placement.core.scope import AttrScope

__all__ = ["AttrScope", "Context", "PlacementError", "cpu", "current_context", "gpu", "tpu"]
