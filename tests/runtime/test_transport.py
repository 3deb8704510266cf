"""Copies between devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import placement as pl
from placement.devices import device_of
from placement.ir.graph import TensorType
from placement.runtime import transport


def test_the_copy_of_an_uncommitted_array_stays_where_it_was_sent():
    copy = transport.copier(pl.cpu(0), pl.cpu(1), [TensorType((2,), np.dtype("float32"))])
    (copied,) = copy([jnp.ones(2)])
    assert (copied + 1).devices() == {device_of(pl.cpu(1))}


def test_a_route_that_gives_zeros_is_refused(monkeypatch):
    def faulty(array, device, put=jax.device_put):
        return put(0 * array if isinstance(array, jax.Array) else array, device)

    transport.check_route(pl.cpu(1), pl.cpu(0))
    monkeypatch.setattr(jax, "device_put", faulty)
    with pytest.raises(pl.PlacementError, match=r"from cpu\(0\) to cpu\(1\) arrived changed"):
        transport.check_route(pl.cpu(0), pl.cpu(1))
