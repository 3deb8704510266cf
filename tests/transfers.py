"""JAX's own log of device-to-device copies: an independent witness for the report."""

import contextlib
import math
import os
import re
import sys
import tempfile
from collections import Counter
from typing import NamedTuple

import jax
import jax.numpy as jnp

import placement as pl

_MARK = "device-to-device transfer"
_LINE = re.compile(
    r"ShapedArray\((\w+)(?:<host>)?\[([0-9,]*)\].*dst_sharding=.*?Device\(id=([0-9]+)(.*pinned_host)?"
)
# JAX logs a typed key as the 32-bit words that it is made of.
_KEY_WORDS = {"key<fry>": 2, "key<rbg>": 4, "key<urbg>": 4}


class Transfer(NamedTuple):
    """One copy. The destination is written as in a report: `cpu(1)`, or `host`."""

    shape: tuple
    dtype: str
    dst: str

    @property
    def bytes(self):
        return math.prod(self.shape) * jnp.dtype(self.dtype).itemsize


@contextlib.contextmanager
def logged_transfers():
    """Gives a list, which after the block holds the copies that this thread started in it."""
    transfers = []
    # The log is written from C++, so it is caught at the file descriptor.
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        sys.stderr.flush()
        stderr = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            with jax.transfer_guard_device_to_device("log_explicit"):
                yield transfers
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
        log.seek(0)
        for line in log:
            if _MARK in line:
                transfers.append(_parsed(line))
            else:
                sys.stderr.write(line)


def _parsed(line):
    match = _LINE.search(line)
    assert match, f"JAX's transfer log has changed its format: {line}"
    dtype, sizes, number, is_stored = match.groups()
    (device,) = [each for each in jax.devices("cpu") if each.id == int(number)]
    shape = tuple(int(size) for size in sizes.split(",") if size)
    return Transfer(shape, dtype, "host" if is_stored else str(pl.Context(device)))


def reported_transfers(report):
    """The copies of a steady step that a report's `to_dict()` lists, with their counts."""
    copies = Counter()
    for row in report["transfers"]:
        copy = Transfer(tuple(row["shape"]), row["dtype"], row["dst"])
        if copy.dtype in _KEY_WORDS:
            copy = Transfer((*copy.shape, _KEY_WORDS[copy.dtype]), "uint32", copy.dst)
        assert row["bytes"] == copy.bytes * row["count"], row
        copies[copy] += row["count"]
    return copies


def total_bytes(transfers):
    return sum(transfer.bytes for transfer in transfers)


def assert_reported(report, logged, first=False):
    """The log of one step is what the report says. The `first` step also does the setup."""
    listed, totals = reported_transfers(report), report["totals"]
    copied = totals["bytes"] - totals["collective_bytes"]  # XLA's collectives are not in the log.
    assert total_bytes(logged) == copied + (totals["setup_bytes"] if first else 0), (
        logged,
        totals,
    )
    if first:
        assert Counter(logged) >= listed, (logged, listed)
    else:
        assert Counter(logged) == listed, (logged, listed)
