"""Finding the JAX device behind a type and a number."""

import contextlib
import functools
import importlib.util
import os
from typing import Any

import jax
import jax.extend.backend

from placement.errors import DeviceError

CPU_DEVICES = 8
GPUS_ON_CPU = "PLACEMENT_GPUS_ON_CPU"

# JAX says only once why a backend did not start, and then goes on without it.
_failures: list[str] = []


def _gpus_on_cpu() -> bool:
    return os.environ.get(GPUS_ON_CPU, "").strip().lower() not in ("", "0", "false", "no")


@functools.cache
def reserve_cpu_devices() -> None:
    """Ask JAX for several CPU devices, unless it has started or the user chose a number.

    The number is fixed by JAX's first computation, so this runs when the first context is named.
    """
    chosen = (
        "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
        or jax.config.values["jax_num_cpu_devices"] >= 0
    )
    if not chosen:
        with contextlib.suppress(RuntimeError):  # Too late; `find` explains if it matters.
            jax.config.update("jax_num_cpu_devices", _usual_count())


def _usual_count() -> int:
    return CPU_DEVICES * (2 if _gpus_on_cpu() else 1)


def spelled(device_type: str, number: int, process: int) -> str:
    """A device as the user would write it."""
    return f"{device_type}({number}, process={process})" if process else f"{device_type}({number})"


def find(device_type: str, number: int, process: int) -> Any:
    """That process's device of that type and number."""
    if process and process >= jax.process_count():
        raise DeviceError(
            f"There is no {spelled(device_type, number, process)}, since the number of processes "
            f"is {jax.process_count()}. Call jax.distributed.initialize() first in the script, and "
            f"start it with `placement launch -n {process + 1}` or on a cluster. "
            "A report needs no devices: see cost_report."
        )
    if device_type == "gpu" and _gpus_on_cpu():
        # Past the ordinary CPU devices, so that a copy between host and GPU is still a copy.
        return _cpu_device(CPU_DEVICES + number, f"gpu({number}), under {GPUS_ON_CPU},", process)
    if device_type == "cpu":
        if number >= CPU_DEVICES and _gpus_on_cpu():
            raise DeviceError(
                f"Under {GPUS_ON_CPU}, cpu({number}) stands in for gpu({number - CPU_DEVICES}). "
                f"Use cpu(0) to cpu({CPU_DEVICES - 1})."
            )
        return _cpu_device(number, spelled("cpu", number, process), process)
    devices = _owned(device_type, process)
    if number >= len(devices):
        hint = "" if devices else _why_absent(device_type)
        hint += f" To try it on CPU devices, set {GPUS_ON_CPU}=1." if device_type == "gpu" else ""
        raise DeviceError(
            f"There is no {spelled(device_type, number, process)} here; "
            f"JAX sees {_inventory(process)}.{hint} A report needs no devices: see cost_report."
        )
    return devices[number]


def name_of(device: Any) -> tuple[str, int]:
    """The inverse of `find`."""
    number = _owned(device.platform, device.process_index).index(device)
    if device.platform == "cpu" and number >= CPU_DEVICES and _gpus_on_cpu():
        return "gpu", number - CPU_DEVICES
    return device.platform, number


def _cpu_device(number: int, label: str, process: int) -> Any:
    devices = _owned("cpu", process)
    if not devices:
        raise DeviceError(
            f"{label} is needed, but JAX has started with no CPU backend. "
            "Add it to JAX_PLATFORMS, as in JAX_PLATFORMS=cuda,cpu."
        )
    if number >= len(devices):
        raise DeviceError(
            f"{label} needs {number + 1} CPU devices, but JAX has started with {len(devices)}. "
            "Put this line before the program's first JAX computation:\n"
            f'    jax.config.update("jax_num_cpu_devices", {max(number + 1, _usual_count())})'
        )
    return devices[number]


@functools.cache
def _owned(device_type: str, process: int) -> list[Any]:
    reserve_cpu_devices()
    try:
        jax.extend.backend.backends()
    except RuntimeError as error:
        _failures.append(str(error))
        raise DeviceError(f"JAX could not start. {error}") from error
    try:
        devices = list(jax.local_devices(process, backend=device_type))
    except RuntimeError:  # JAX has no such backend.
        return []
    # A TPU pod numbers its hosts by their places in it, whatever `process_id` they were given.
    if (own := jax.process_index(device_type)) != (usual := jax.process_index()):
        raise DeviceError(
            f"This is process {usual} by jax.process_index(), but its {device_type} devices are "
            f"those of process {own}. Give jax.distributed.initialize() process_id={usual} here, "
            "and likewise on the other hosts."
        )
    return devices


def _why_absent(device_type: str) -> str:
    if _failures:
        return f" {_failures[0]}"
    try:
        jax.devices("cuda" if device_type == "gpu" else device_type)
    except RuntimeError as error:
        if "failed to initialize" in str(error):
            return f" {error}."
    if device_type == "gpu" and not importlib.util.find_spec("jax_plugins"):
        return ' For NVIDIA GPUs, JAX needs its plugin: pip install "jax[cuda13]".'
    return ""


def _inventory(process: int) -> str:
    counts = {kind: len(_owned(kind, process)) for kind in ("cpu", "gpu", "tpu")}
    return ", ".join(
        " to ".join(spelled(kind, number, process) for number in sorted({0, count - 1}))
        for kind, count in counts.items()
        if count
    )
