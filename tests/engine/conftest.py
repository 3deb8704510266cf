import pytest

from placement.graph import unstable
from placement.ops import custom
from placement.ops.registry import OPERATORS


@pytest.fixture
def without_fast_copy(monkeypatch):
    """As on a JAX whose private copy has gone, so that every copy is a `jax.device_put`."""

    def gone(device, count):
        raise AttributeError("batched_copy_array_to_devices_with_sharding")

    monkeypatch.setattr(unstable, "_copier", gone)
    unstable._fast_copy_works.cache_clear()
    yield
    unstable._fast_copy_works.cache_clear()


@pytest.fixture
def own_operators():
    """The operators that a test registers end with it."""
    tables = [(table, dict(table)) for table in (OPERATORS, custom._by_op_type)]
    yield
    for table, before in tables:
        table.clear()
        table.update(before)
