"""The processor cores that this process may use."""

import os


def assigned_cores() -> list[int]:
    """Their numbers, or none on a system that cannot assign cores."""
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


def core_count() -> int:
    """How many there are."""
    return len(assigned_cores()) or os.cpu_count() or 1
