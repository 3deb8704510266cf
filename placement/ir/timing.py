"""The model of an operation's time: its launch, plus its arithmetic, plus its memory traffic.

A report applies it to the kernels that XLA would fuse, on the devices of a topology. The planner
applies it to single nodes, on a nominal device, so that a plan is the same on every machine.
"""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from placement.devices import home
from placement.ir import fused, precision, primitives
from placement.ir.graph import Node, Value, total_bytes
from placement.ir.primitives import Kind


@dataclasses.dataclass(frozen=True, kw_only=True)
class Processor:
    """How fast a device runs kernels. If it has `cores`, the rates are those of one core.

    Attributes:
        flops: The peak rate of matrix products, by `precision.FORMATS`. Others get that of float32.
        product_efficiency: The part of the peak that a large product reaches.
        plain_efficiency: The same without tensor cores, where the peak is `vector_flops` or less.
        attention_efficiency: The same for fused attention.
        product_ramp_flops, attention_ramp_seconds: How slowly those are neared; see `ramped`.
        gpu_kernels: Whether nodes are fused as for a GPU, and arithmetic overlaps memory traffic.
        vector_flops: The rate of element-wise arithmetic. By default, that of float32 products.
        convolution_efficiency: The part of a product's rate that a convolution reaches.
        cache_bytes: A kernel that touches no more than this runs at `cache_bandwidth`.
        kernel_seconds: What each kernel in a segment costs, however small.
        cores: The host's cores, which all its devices that have this figure share.
        grain_seconds: The least work that a kernel hands to one more core.
    """

    flops: Mapping[str, float]
    memory_bandwidth: float
    vector_flops: float | None = None
    convolution_efficiency: float = 1.0
    cache_bytes: int | None = None
    cache_bandwidth: float | None = None
    kernel_seconds: float = 2e-6
    cores: int | None = None
    grain_seconds: float = 3e-5
    product_efficiency: float | None = None
    plain_efficiency: float | None = None
    attention_efficiency: float | None = None
    product_ramp_flops: float | None = None
    attention_ramp_seconds: float | None = None
    gpu_kernels: bool | None = None


class Work(NamedTuple):
    """The time that something takes on its own, and that summed over the cores that it uses."""

    seconds: float
    core_seconds: float


class Kernel(NamedTuple):
    """One loop over memory.

    Attributes:
        kind: The name of its last op.
        products: The FLOPs of a matrix product or a convolution, in the format `dtype`.
        operations: Its other arithmetic, counted in vector additions.
    """

    kind: str
    dtype: str
    products: int
    operations: int
    nbytes: int


_CPU = Processor(
    flops={"float32": 5e10}, vector_flops=1.25e10, memory_bandwidth=1e10, kernel_seconds=2e-7
)
_ACCELERATOR = Processor(
    flops={"float32": 2e13}, vector_flops=5e12, memory_bandwidth=1e12, kernel_seconds=2e-7
)
# So many fusible nodes are taken to share a kernel, when the planner sees only one of them.
_NODES_IN_A_KERNEL = 10
_BUFFER_SECONDS = 2e-6
# These write their second input into their first, in place.
_UPDATES = ("dynamic_update_slice", "put_rows")


def operations(node: Node) -> int:
    """The node's arithmetic in vector additions, apart from its matrix products."""
    entry = primitives.of(node)
    if entry.kind is Kind.PRODUCT:
        return 0
    if rule := entry.steps or entry.flops:
        return entry.effort * rule(node)
    estimate = fused.estimate(node)
    return primitives.TABLE["exp"].effort * estimate.transcendentals if estimate else 0


def bytes_read(node: Node, values: Iterable[Value]) -> int:
    """What the node reads of these inputs, which are in memory."""
    if node.op.name in _UPDATES:
        return node.inputs[1].type.nbytes
    size = total_bytes(values)
    return min(size, total_bytes(node.outputs)) if primitives.of(node).selects else size


def bytes_written(node: Node, values: Iterable[Value]) -> int:
    """What the node writes of these outputs. An update in place writes only its window."""
    return total_bytes(node.inputs[1:2] if node.op.name in _UPDATES else values)


def kernel(node: Node, operations: int, traffic: int) -> Kernel:
    """The kernel that ends with `node`, given the arithmetic and bytes of all that it fuses."""
    entry = primitives.of(node)
    if entry.kind is not Kind.PRODUCT and entry.flops:
        return Kernel(node.op.name, "", 0, operations, traffic)
    if entry.kind is Kind.PRODUCT:
        dtype, passes = precision.of_product(node)
        return Kernel(node.op.name, dtype, passes * primitives.flops(node), operations, traffic)
    # An opaque kernel is taken to spend its FLOPs on products, in the type of its largest array.
    dtype = ""
    if estimate := fused.estimate(node):
        largest = max((*node.inputs, *node.outputs), key=lambda value: value.type.size)
        dtype, traffic = precision.of_type(largest.type.dtype), estimate.nbytes or traffic
    return Kernel(node.op.name, dtype, primitives.flops(node), operations, traffic)


def work(kernel: Kernel, device: Processor) -> Work:
    """What the kernel costs the device."""
    computing = _product_seconds(kernel, device) if kernel.products else 0.0
    computing += kernel.operations / (device.vector_flops or device.flops["float32"])
    cached = min(kernel.nbytes, device.cache_bytes or 0)
    moving = cached / (device.cache_bandwidth or device.memory_bandwidth)
    moving += (kernel.nbytes - cached) / device.memory_bandwidth
    # A roofline with a rounded corner: the longer of the two hides most of the shorter.
    serial = math.hypot(computing, moving) if device.gpu_kernels else computing + moving
    threads = max(1.0, min(device.cores or 1, serial / device.grain_seconds))
    return Work(device.kernel_seconds + serial / threads, device.kernel_seconds + serial)


def peak_rate(device: Processor, dtype: str) -> float:
    """The most FLOPs a second that products in this format can reach."""
    return device.flops.get(dtype, device.flops["float32"])


def ramped(amount: float, ramp: float | None) -> float:
    """What an amount of work comes to at the full rate. One of `ramp` gets half of that rate."""
    return amount + math.sqrt(amount * ramp) if ramp else amount


def _product_seconds(kernel: Kernel, device: Processor) -> float:
    rate = peak_rate(device, kernel.dtype)
    if kernel.kind.startswith("dot_product_attention") and device.attention_efficiency:
        seconds = kernel.products / (rate * device.attention_efficiency)
        return ramped(seconds, device.attention_ramp_seconds)
    is_plain = device.plain_efficiency and rate <= (device.vector_flops or 0)
    efficiency = device.plain_efficiency if is_plain else device.product_efficiency
    if kernel.kind == "conv_general_dilated":
        rate *= device.convolution_efficiency
    return ramped(kernel.products, device.product_ramp_flops) / (rate * (efficiency or 1))


def seconds(node: Node) -> float:
    """The node's time on the nominal device of its type, good to a factor of a few."""
    return _seconds(node, _nominal(node))


def buffer_seconds(node: Node, nbytes: int) -> float:
    """The cost, on that device, of handing `nbytes` from the node's segment to a later one."""
    return _BUFFER_SECONDS + 2 * nbytes / _nominal(node).memory_bandwidth


def _nominal(node: Node) -> Processor:
    return _CPU if home(node.where).device_type == "cpu" else _ACCELERATOR


def _seconds(node: Node, device: Processor) -> float:
    if node.op.name in primitives.FUSIBLE:  # It touches no memory of its own.
        rate = device.vector_flops or device.flops["float32"]
        return device.kernel_seconds / _NODES_IN_A_KERNEL + operations(node) / rate
    if node.bodies and (bodies := primitives.bodies_run(node)):
        return sum(turns * _seconds(each, device) for body, turns in bodies for each in body.nodes)
    traffic = bytes_read(node, node.inputs) + bytes_written(node, node.outputs)
    return work(kernel(node, operations(node), traffic), device).seconds
