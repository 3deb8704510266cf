"""Measuring device memory from outside: JAX's live arrays, plus XLA's temporaries.

CPU devices keep no statistics, so the arrays are counted whenever an executable is called.
"""

import gc
from collections import Counter
from unittest import mock

import jax

import placement as pl


class Meter:
    """Counts the arrays that are made after it is, in bytes by device name."""

    def __init__(self):
        pl.cpu(0)  # Naming a device reserves the CPU devices, before JAX starts with one.
        gc.collect()
        self._older = {id(array): array for array in jax.live_arrays()}

    def now(self):
        """What is alive in the devices' own memory. Arrays that share a buffer count once."""
        buffers = {
            (str(pl.Context(shard.device)), shard.data.unsafe_buffer_pointer()): shard.data.nbytes
            for array in jax.live_arrays()
            if id(array) not in self._older and array.sharding.memory_kind != "pinned_host"
            for shard in array.addressable_shards
        }
        held = Counter()
        for (device, _), size in buffers.items():
            held[device] += size
        return held

    def peak(self, step):
        """The most that each device holds during a steady call of `step`."""
        step()
        gc.collect()
        most, call = Counter(), jax.stages.Compiled.__call__

        def watched(executable, *arguments):
            nonlocal most
            most |= self.now()
            results = call(executable, *arguments)
            device = str(pl.Context(jax.tree.leaves(results)[0].device))
            scratch = executable.memory_analysis().temp_size_in_bytes
            most |= self.now() + Counter({device: scratch})
            return results

        with mock.patch.object(jax.stages.Compiled, "__call__", watched):
            step()
        assert most, "the step called no executable"
        return most
