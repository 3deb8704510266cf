"""Topologies of common machines, as the tables of a file. docs/timing.md gives the sources."""

from typing import Any, NamedTuple

from placement.ir.precision import EXACT
from placement.ir.timing import Processor
from placement.util.system import core_count

_GIB = 2**30
_GPUS_IN_A_HOST = 8
# JAX's allocator takes this much of a card, unless XLA_CLIENT_MEM_FRACTION says otherwise.
_USABLE = 0.75


class _Card(NamedTuple):
    """A data sheet's TFLOP/s. Products are dense, and a format that it lacks has no figure."""

    vector: float
    float64: float
    float16: float
    tf32: float | None = None  # The cards that have it have bfloat16 too.
    int8: float | None = None
    float8: float | None = None
    float4: float | None = None


class _Machine(NamedTuple):
    """A card, its memory, and its links in GB/s in one direction."""

    card: _Card
    memory_gib: float
    memory: float
    peer: float
    host: float
    adapter: float | None = None  # That of each GPU. Without it, the host has one for Ethernet.


class Achieved(NamedTuple):
    """How near to the data sheets real kernels come. A card with no measurements gets the same."""

    product_efficiency: float
    hopper_product_efficiency: float
    attention_efficiency: float
    convolution_efficiency: float
    product_ramp_flops: float
    attention_ramp_seconds: float
    kernel_seconds: float
    memory_efficiency: float
    link_efficiency: float
    link_ramp_seconds: float
    link_latency_seconds: float
    network_latency_seconds: float


# As `benchmarks/rates.py` prints them.
ACHIEVED = Achieved(
    product_efficiency=0.956,
    hopper_product_efficiency=0.806,
    attention_efficiency=0.632,
    convolution_efficiency=1.0,
    product_ramp_flops=2660000000.0,
    attention_ramp_seconds=0.000184,
    kernel_seconds=2.78e-06,
    memory_efficiency=0.805,
    link_efficiency=0.798,
    link_ramp_seconds=3.07e-05,
    link_latency_seconds=8.25e-06,
    network_latency_seconds=2.02e-05,
)
# Those kernels were timed in bursts. Under a steady load on its tensor cores a card is held to its
# power limit, and keeps this much of its rate in a burst.
_SUSTAINED, _BLACKWELL_SUSTAINED = 0.905, 0.828
BASIS = "data sheets at measured rates, a median of 9% off on published GPU runs"

_A100 = _Card(19.5, 19.5, 312, 156, 624)
_H100 = _Card(67, 67, 989, 494, 1979, 1979)
_MACHINES = {
    "v100-pcie": _Machine(_Card(14.1, 7.0, 112), 16, 900, 16, 16),
    "v100-nvlink": _Machine(_Card(15.7, 7.8, 125), 16, 900, 150, 16),
    "a100-pcie": _Machine(_A100, 80, 1935, 32, 32),
    "a100-nvlink": _Machine(_A100, 80, 2039, 300, 32, 25),
    "a100-40gb-pcie": _Machine(_A100, 40, 1555, 32, 32),
    "a100-40gb-nvlink": _Machine(_A100, 40, 1555, 300, 32, 25),
    "h100-pcie": _Machine(_Card(51, 51, 756, 378, 1513, 1513), 80, 2000, 64, 64),
    "h100-nvlink": _Machine(_H100, 80, 3350, 450, 64, 50),
    "h200-nvlink": _Machine(_H100, 141, 4800, 450, 64, 50),
    "b200-nvlink": _Machine(_Card(80, 40, 2250, 1100, 4500, 4500, 9000), 179, 8000, 900, 64, 50),
    "l4-pcie": _Machine(_Card(30.3, 0.47, 121, 60, 242, 242), 22.5, 300, 32, 32),
    "t4-pcie": _Machine(_Card(8.1, 0.25, 65, int8=130), 15, 320, 16, 16),
    "rtx4090-pcie": _Machine(_Card(82.6, 1.29, 165, 82.6, 661, 330), 24, 1008, 32, 32),
}
PRESETS = tuple(_MACHINES)
_SINCE_HOPPER = ("h100", "h200", "b200")
DEFAULT_GPU = "a100-pcie"
_ETHERNET = 12.5


def preset_tables(
    name: str,
    accelerators: tuple[str, ...] = ("gpu",),
    achieved: Achieved = ACHIEVED,
    is_steady: bool = True,
) -> dict[str, Any]:
    """Hosts with this machine's number of typical cores and eight such GPUs, and their network."""
    machine = _MACHINES[name]
    cpu = {
        "flops": {"float32": 1e11, "float64": 4e10},
        "vector_flops": 2e10,
        "convolution_efficiency": 0.6,
        "memory_bandwidth": 1.5e10,
        "cache_bytes": 2**20,
        "cache_bandwidth": 3e10,
        "launch_seconds": 2e-5,
        "kernel_seconds": 3e-7,
        "output_seconds": 3e-6,
        "cores": core_count(),
    }
    accelerator = {
        "flops": _peaks(machine.card),
        "vector_flops": machine.card.vector * 1e12,
        "memory_bytes": int(_USABLE * machine.memory_gib * _GIB),
        "memory_bandwidth": machine.memory * 1e9 * achieved.memory_efficiency,
        "gpu_kernels": True,
        **{key: value for key, value in achieved._asdict().items() if hasattr(Processor, key)},
    }
    is_recent = name.startswith(_SINCE_HOPPER)
    efficiency = achieved.hopper_product_efficiency if is_recent else achieved.product_efficiency
    accelerator.update(plain_efficiency=efficiency, product_efficiency=efficiency)
    if is_steady:
        kept = _BLACKWELL_SUSTAINED if name.startswith("b200") else _SUSTAINED
        for key in ("product_efficiency", "attention_efficiency"):
            accelerator[key] = round(kept * accelerator[key], 6)

    def link(gbytes: float, latency: float = achieved.link_latency_seconds) -> dict[str, Any]:
        return {
            "bandwidth": gbytes * 1e9 * achieved.link_efficiency,
            "latency_seconds": latency,
            "ramp_seconds": achieved.link_ramp_seconds,
        }

    links: list[dict[str, Any]] = [{"between": ["cpu", "cpu"], "bandwidth": 1e10}]
    for kind in accelerators:
        links.append({"between": [kind, kind], **link(machine.peer)})
        links.append({"between": ["cpu", kind], **link(machine.host)})
    return {
        "name": name,
        "basis": BASIS,
        "host": {"gpus": _GPUS_IN_A_HOST, "adapters": _GPUS_IN_A_HOST if machine.adapter else 1},
        "devices": {"cpu": cpu, **dict.fromkeys(accelerators, accelerator)},
        "links": links,
        "network": link(machine.adapter, achieved.network_latency_seconds)
        if machine.adapter
        else link(_ETHERNET, 5e-5),
    }


def _peaks(card: _Card) -> dict[str, float]:
    """XLA widens the operands of a product in a format that the card lacks."""
    float8 = card.float8 or card.float16
    tflops = {
        "float4": card.float4 or float8,
        "float8": float8,
        "int8": card.int8 or card.vector,
        "float16": card.float16,
        "bfloat16": card.float16 if card.tf32 else card.vector,
        "float32": card.tf32 or card.vector,
        EXACT: card.vector,
        "float64": card.float64,
    }
    return {name: rate * 1e12 for name, rate in tflops.items()}
