"""The one door to JAX's unstable and private parts. Nothing outside this package touches them."""

import jax

try:
    from placement.ir.jax_internals.arrays import (
        NotFiniteError,
        absent_arrays,
        accept_as_array,
        accept_packed_inputs,
        fast_copier,
    )
    from placement.ir.jax_internals.backends import (
        coordinator,
        described_gpus,
        keep_gloo_on,
        private_cpus,
        queue,
        transfers_between_hosts,
        without_backends,
    )
    from placement.ir.jax_internals.jaxprs import without_closures
    from placement.ir.jax_internals.own_primitives import bind_per_part, only_shapes, threefry
    from placement.ir.jax_internals.settings import (
        assuming_cudnn,
        current_mesh,
        outside_mesh,
        trace_settings,
        without_tracebacks,
    )
    from placement.ir.jax_internals.tracing import DIFFERENTIATED, is_ordered_effect, trace
except (ImportError, AttributeError) as error:
    raise ImportError(
        f"placement uses a part of JAX that JAX {jax.__version__} lacks: {error}. Upgrade "
        'placement, or run pip install "jax>=0.10.2,<=0.12.1", the versions that it is tested with.'
    ) from error

__all__ = [
    "DIFFERENTIATED",
    "NotFiniteError",
    "absent_arrays",
    "accept_as_array",
    "accept_packed_inputs",
    "assuming_cudnn",
    "bind_per_part",
    "coordinator",
    "current_mesh",
    "described_gpus",
    "fast_copier",
    "is_ordered_effect",
    "keep_gloo_on",
    "only_shapes",
    "outside_mesh",
    "private_cpus",
    "queue",
    "threefry",
    "trace",
    "trace_settings",
    "transfers_between_hosts",
    "without_backends",
    "without_closures",
    "without_tracebacks",
]
