"""Compiling a plan for devices that need not be here, to read XLA's own figures.

Nothing runs and no backend starts: GPUs are only described, and CPUs are a client's of our own.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from placement.compiler.plan import Loop, Plan, Run
from placement.compiler.sharding.partition import named_sharding
from placement.cost.topology import Topology, device_in
from placement.devices import Mesh, Site, members
from placement.errors import DeviceError, listed
from placement.ir import jax_internals
from placement.ir.graph import Graph, Node, Value
from placement.ir.sharding import spec_on
from placement.runtime import cards
from placement.runtime.executables import Variant, as_compiled, lower
from placement.util.system import core_count

_CALLBACKS = ("debug_callback", "debug_print", "io_callback", "pure_callback")
_GPUS_ON_A_HOST = 8
# Buffers are assigned before any machine code is made, and that code will never run.
_UNPOLISHED = {"xla_gpu_disable_gpuasm_optimizations": True}


@dataclasses.dataclass(eq=False)
class Compiler:
    """XLA's compilers for a topology's devices. A segment is compiled once for all like sites."""

    topology: Topology
    _executables: dict[Hashable, Any] = dataclasses.field(default_factory=dict)

    def measured(self, plan: Plan) -> Plan:
        """The plan with XLA's scratch memory and collectives for every run."""
        runs = {Variant.of(run): run for run in _runs(plan)}
        keys = {variant: self._key(variant) for variant in runs}
        missing = {key: variant for variant, key in keys.items() if key not in self._executables}
        with jax_internals.without_backends(), ThreadPoolExecutor(core_count()) as pool:
            futures = {key: pool.submit(self._compilation(v)) for key, v in missing.items()}
            for key, future in futures.items():
                try:
                    self._executables[key] = future.result()
                except jax.errors.JaxRuntimeError as error:
                    pool.shutdown(cancel_futures=True)
                    run = runs[missing[key]]
                    raise DeviceError(
                        f"XLA could not compile the {run.phase} pass of {listed(run.operators, 4)} "
                        f"for {run.device} of {self.topology.name!r}: {error}"
                    ) from error
        return as_compiled(plan, {variant: self._executables[key] for variant, key in keys.items()})

    def _key(self, variant: Variant) -> Hashable:
        card = self._card(variant.device)
        return variant.segment.structure, card, variant.donated, variant.signals

    def _card(self, site: Site) -> str | None:
        """XLA's description of the site's GPUs, or `None` for CPUs."""
        first = members(site)[0]
        if first.device_type == "cpu":
            return None
        if first.device_type != "gpu":
            raise DeviceError(
                f"A report can be compiled for CPUs and NVIDIA GPUs, but not for {first}. "
                "Where it exists, run a step, and the report then has XLA's figures."
            )
        return cards.target_config(device_in(self.topology, first))

    def _compilation(self, variant: Variant) -> Callable[[], Any]:
        """Lower it, which is Python's work, and give what compiles it."""
        site, card = variant.device, self._card(variant.device)
        devices = _devices(card, len(members(site)))

        def sharding_of(value: Value) -> Any:
            if not isinstance(site, Mesh):
                return jax.sharding.make_single_device_sharding(devices[0])
            grid = np.reshape(devices, tuple(site.shape.values()))
            kinds = (jax.sharding.AxisType.Auto,) * grid.ndim
            mesh = jax.sharding.Mesh(grid, tuple(site.shape), kinds)
            return named_sharding(mesh, spec_on(value, site))

        graph = _without_callbacks(variant.graph)
        with jax_internals.assuming_cudnn:
            lowered = lower(variant, graph, sharding_of, "cuda" if card else "cpu")
        return functools.partial(lowered.compile, _UNPOLISHED if card else variant.cpu_options)


def _runs(plan: Plan) -> Iterator[Run]:
    for each in plan.step:
        if isinstance(each, Run):
            yield each
        elif isinstance(each, Loop):
            yield from _runs(each.turn)


@functools.cache
def _devices(card: str | None, count: int) -> Sequence[Any]:
    if card is None:
        return jax_internals.private_cpus(count)
    on_host = max(n for n in range(1, _GPUS_ON_A_HOST + 1) if count % n == 0)
    gpus = jax_internals.described_gpus(card, count // on_host, on_host)
    if gpus is None:
        raise DeviceError(
            "Compiling for GPUs needs JAX's CUDA plugin, which runs on Linux, with or without a "
            'GPU. In the checkout of placement, run pip install ".[cuda]", or for the compiler '
            'alone, pip install ".[cuda-compiler]".'
        )
    return gpus


def _without_callbacks(graph: Graph) -> Graph:
    """A call into Python needs a real device to be lowered for, so zeros stand for its results."""

    def opaque_zeros(node: Node, *arrays: Any) -> Sequence[Any]:
        zeros = [jnp.zeros(value.type.shape, value.type.dtype) for value in node.outputs]
        results: Sequence[Any] = jax.lax.optimization_barrier((arrays, zeros))[1]
        return results

    def replaced(node: Node) -> Node:
        if node.op.name in _CALLBACKS:
            return node.but(op=dataclasses.replace(node.op, apply=opaque_zeros))
        return node.but(bodies=tuple(map(_without_callbacks, node.bodies))) if node.bodies else node

    return graph.with_nodes(map(replaced, graph.nodes))
