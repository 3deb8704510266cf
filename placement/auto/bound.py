"""A time that no placement can beat.

Each unit's kernels, fused as on one device, run in some number of pieces: micro-batches, shards or
both. More pieces shorten the longest chain of kernels, and add to the devices' work, since each
has its launch and a lower rate. A step is at least as long as either, and so as any weighted mean
of the two, in which each unit can be given its best number by itself.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from scipy.sparse import csr_array

from placement.auto.line import Floats
from placement.compiler.remat.scans import recompute_in_scans
from placement.compiler.simplify.dce import prune
from placement.compiler.simplify.sums import regroup_sums
from placement.cost.hardware import Device
from placement.cost.kernels import every_kernel
from placement.cost.topology import Topology, device_in, host_of
from placement.devices import Context
from placement.ir import timing
from placement.ir.graph import Graph, Node, Phase, Role
from placement.ir.rewrite import moved
from placement.ir.timing import Kernel

_WEIGHTS = np.linspace(0, 1, 21)
# A number of pieces lies between two neighbours here, or above the last.
_PIECES = np.unique(np.geomspace(1, 1 << 20, 61).round())


def least_seconds(graph: Graph, devices: Sequence[Context], topology: Topology) -> float:
    """That of a step on these devices. The graph has each unit at a place of its own."""
    # A scan that redoes what is cheap stacks less, which can be the faster.
    forms = dict.fromkeys((graph, recompute_in_scans(graph, lambda place: 0)))
    return min(_least_seconds(each, devices, topology) for each in forms)


def _least_seconds(graph: Graph, devices: Sequence[Context], topology: Topology) -> float:
    kinds: dict[int, Device] = {}
    workers: dict[int, set[object]] = defaultdict(set)
    for context in devices:
        device = device_in(topology, context)
        kinds[id(device)] = device
        # Devices that share a host's cores are no faster together than alone.
        workers[id(device)].add(host_of(topology, context) if device.cores else context)
    fastest = max(kinds.values(), key=lambda each: each.flops["float32"] * (each.cores or 1))
    units = {node.origin: node.place for node in graph.nodes if node.phase is Phase.FORWARD}
    graph = regroup_sums(prune(moved(graph, lambda place: devices[0])))
    runs = _runs(graph, bool(fastest.gpu_kernels))
    chain = _longest_chain(graph, runs, fastest)
    # For each unit and kernel: how often it runs, and how often on the chain.
    rows: dict[object, int] = {}
    columns: dict[Kernel, int] = {}
    entries = [
        (
            rows.setdefault(units.get(node.origin, node), len(rows)),
            columns.setdefault(kernel, len(columns)),
            times,
            times * (node in chain),
        )
        for node, own in runs.items()
        for kernel, times in own.items()
    ]
    host = topology.host
    entering = host.step_seconds + host.argument_seconds * len(graph.inputs + graph.outputs)
    if not entries:
        return host.step_seconds
    row, column, *counts = np.array(entries).T
    every, on_chain = (csr_array((each, (row, column))) for each in counts)

    pieces = _PIECES[: np.searchsorted(_PIECES, 4 * len(devices)) + 1]
    priced = {key: _priced(list(columns), device, pieces) for key, device in kinds.items()}
    loads = {key: every @ each for key, (each, _) in priced.items()}
    # The devices' loads are weighed by their speeds, so that unlike ones add up.
    speeds = {key: 1 / each[:, 0].sum() for key, each in loads.items()}
    together = sum(speeds[key] * len(own) for key, own in workers.items())
    work = np.hstack([loads[key] * speeds[key] / together for key in kinds])
    waits = np.hstack([on_chain @ each for _, each in priced.values()])
    return entering + max(float((w * work + (1 - w) * waits).min(1).sum()) for w in _WEIGHTS)


def _runs(graph: Graph, is_gpu: bool) -> dict[Node, Counter[Kernel]]:
    """The kernels of each node that every layout runs.

    Those on frozen parameters alone are set up once, and a scan of one layer copies no slices.
    """
    changing = {port.value for port in graph.inputs if port.role is not Role.FROZEN}
    for node in graph.nodes:
        if not changing.isdisjoint(node.inputs):
            changing.update(node.outputs)
    runs: dict[Node, Counter[Kernel]] = defaultdict(Counter)
    for kernel, node, outer, turns in every_kernel(graph, is_gpu):
        if not node.bodies and not changing.isdisjoint(outer.inputs):
            runs[outer][kernel] += turns
    return dict(runs)


def _longest_chain(graph: Graph, runs: Mapping[Node, Counter[Kernel]], device: Device) -> set[Node]:
    seconds = functools.cache(lambda kernel: timing.work(kernel, device).seconds)
    ends: dict[Node | None, float] = {None: 0.0}
    before: dict[Node, Node | None] = {}
    for node in graph.nodes:
        sources = map(graph.producers.get, node.inputs)
        before[node] = max(sources, key=ends.__getitem__, default=None)
        own = runs.get(node, Counter()).items()
        ends[node] = ends[before[node]] + sum(times * seconds(kernel) for kernel, times in own)
    chain, last = set(), max(ends, key=ends.__getitem__)
    while last:
        chain.add(last)
        last = before[last]
    return chain


def _priced(kernels: Sequence[Kernel], device: Device, pieces: Floats) -> tuple[Floats, Floats]:
    """By kernel and range of numbers of pieces: the least load of all, and time of one."""

    def piece(kernel: Kernel, count: int) -> Kernel:
        products, operations, nbytes = kernel.products, kernel.operations, kernel.nbytes
        return kernel._replace(
            products=products // count, operations=operations // count, nbytes=nbytes // count
        )

    work = np.array([[timing.work(piece(k, int(n)), device) for n in pieces] for k in kernels])
    seconds, loads = work[..., 0], pieces * work[..., 1] / (device.cores or 1)
    # Where a range has several numbers, the more favourable end counts for each figure.
    is_wide = np.append(np.diff(pieces) > 1, True)
    shortest = np.column_stack([seconds[:, 1:], np.full(len(kernels), device.kernel_seconds)])
    lightest = np.minimum(loads, np.column_stack([loads[:, 1:], loads[:, -1]]))
    return np.where(is_wide, lightest, loads), np.where(is_wide, shortest, seconds)
