"""How long a segment takes: it is taken apart into the kernels that XLA would fuse it into.

Which those are depends only on whether it is for a GPU. `ir.timing` gives each one's time.
"""

import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from placement.compiler.plan import Segment
from placement.compiler.simplify.dce import prune
from placement.cost.fusion import gpu_kernels, scan_copies
from placement.cost.hardware import Device
from placement.cost.temporaries import stored_values
from placement.errors import Finding, listed
from placement.ir import primitives, timing
from placement.ir.graph import Graph, Node, Value
from placement.ir.timing import Kernel
from placement.ir.timing import Work as Work

# On a CPU, less arithmetic than this is done at once, with no thread woken.
_INLINE = 1000

_known = weakref.WeakKeyDictionary[Segment, dict[bool, Mapping[Kernel, int]]]()


def segment_kernels(segment: Segment, device: Device) -> Mapping[Kernel, int]:
    """The kernels that a device runs for a segment, with the number of times that each runs."""
    known, is_gpu = _known.setdefault(segment, {}), bool(device.gpu_kernels)
    if is_gpu not in known:
        known[is_gpu] = kernels(segment.local, is_gpu)
    return known[is_gpu]


def segment_work(segment: Segment, device: Device) -> Work:
    """What running a segment costs a device, its launch included."""
    counts = segment_kernels(segment, device)
    seconds, core_seconds = _total(counts, device)
    operations = sum(n * (each.products + each.operations) for each, n in counts.items())
    launch = 0.0 if device.cores and operations < _INLINE else device.launch_seconds
    fixed = launch + device.output_seconds * len(segment.graph.outputs)
    return Work(seconds + fixed, core_seconds + fixed)


def kernels(graph: Graph, is_gpu: bool = False) -> Counter[Kernel]:
    """The kernels of a graph, with the number of times that each runs."""
    found = Counter[Kernel]()
    for _, own in _kernels_by_node(graph, is_gpu):
        found.update(own)
    return found


def every_kernel(graph: Graph, is_gpu: bool) -> Iterator[tuple[Kernel, Node, Node, int]]:
    """Each kernel, with the node that it ends with, the outermost around that, and its turns."""
    for node, own in _kernels_by_node(graph, is_gpu):
        left = Counter(own)
        for body, turns in primitives.bodies_run(node) if node.bodies else ():
            for kernel, inner, _, times in every_kernel(body, is_gpu):
                left[kernel] -= turns * times
                yield kernel, inner, node, turns * times
        yield from ((kernel, node, node, times) for kernel, times in left.items() if times > 0)


def unknown_costs(graph: Graph) -> list[Finding]:
    """A finding for each primitive whose arithmetic no figure includes, in a front end's graph."""
    if all(map(primitives.has_known_cost, primitives.every_node(graph))):
        return []
    sites: dict[str, dict[str, None]] = defaultdict(dict)
    for node in primitives.every_node(prune(graph)):
        if not primitives.has_known_cost(node):
            kernel = node.op.params.get("target_name") or node.op.params.get("name")
            parts = kernel, node.origin.name, node.origin.source
            sites[node.op.name][" ".join(str(part) for part in parts if part)] = None
    return [
        Finding(
            "unknown_cost",
            f"The cost of {name} ({listed(where, limit=4)}) is unknown, so only reading its inputs "
            "and writing its results is counted, and the step will take longer than shown. Give a "
            "Pallas kernel a cost_estimate, or wrap the call in per_part with its flops.",
        )
        for name, where in sites.items()
    ]


def _kernels_by_node(graph: Graph, is_gpu: bool) -> Iterator[tuple[Node, Mapping[Kernel, int]]]:
    own = gpu_kernels(graph) if is_gpu else dict(_cpu_kernels(graph))
    for node in graph.nodes:
        if node.bodies and (bodies := primitives.bodies_run(node)):
            inside = Counter[Kernel]()
            for body, turns in bodies:
                inside.update({kernel: turns * n for kernel, n in kernels(body, is_gpu).items()})
            for copy in scan_copies(node) if is_gpu and node.op.name == "scan" else ():
                inside[copy] += node.op.params["length"]
            yield node, inside
        elif node in own:
            yield node, {own[node]: 1}


def _cpu_kernels(graph: Graph) -> Iterator[tuple[Node, Kernel]]:
    stored = stored_values(graph)
    in_memory = stored.union(port.value for port in graph.inputs)
    # What has no buffer of its own is paid for by the first kernel that needs it.
    owed: dict[Value, tuple[int, int]] = {}
    for node in graph.nodes:
        if node.bodies and primitives.bodies_run(node):
            continue
        debts = [owed.pop(value) for value in node.inputs if value in owed]
        operations = timing.operations(node) + sum(debt[0] for debt in debts)
        traffic = timing.bytes_read(node, in_memory.intersection(node.inputs))
        traffic += sum(debt[1] for debt in debts)
        if written := stored.intersection(node.outputs):
            traffic += timing.bytes_written(node, written)
            yield node, timing.kernel(node, operations, traffic)
        elif node.outputs:
            owed[node.outputs[0]] = operations, traffic


def _total(counts: Mapping[Kernel, int], device: Device) -> Work:
    seconds = core_seconds = 0.0
    for kernel, times in counts.items():
        each = timing.work(kernel, device)
        seconds += times * each.seconds
        core_seconds += times * each.core_seconds
    return Work(seconds, core_seconds)
