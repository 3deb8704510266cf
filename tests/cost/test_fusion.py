"""Each of a GPU's kernels is told by the bytes that it moves, in units of one matrix."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from placement.cost.fusion import gpu_kernels, scan_copies
from placement.ir.graph import TensorType
from placement.ir.jax_internals import trace

SIDE = 1024


def adam(p, m, v, g):
    m, v = 0.9 * m + 0.1 * g, 0.9 * v + 0.1 * g * g
    return p - m / jnp.sqrt(v), m, v


def by_groups(x, codes):
    groups = codes.reshape(8, -1, SIDE).astype("f4") * np.full((8, 1, SIDE), 0.5, "f4")
    return x @ groups.reshape(SIDE, SIDE)


@pytest.mark.parametrize(
    ("function", "dtypes", "traffic"),
    [
        (lambda x: jnp.tanh(2 * x + 1), "f4", [2]),
        (lambda x: jnp.exp(x).sum(), "f4", [1]),
        (lambda x: (x.sum(1), jnp.square(x).sum(1)), "f4", [1]),
        (jax.nn.softmax, "f4", [2]),
        (lambda x: jax.nn.softmax(x, 0), "f4", [1, 1, 2]),
        (adam, "f4 f4 f4 f4", [7]),
        (lambda x, w: jnp.tanh(x) @ w.T, "f4 f4", [2, 3]),
        (lambda x, w: x @ w.astype("f4"), "f4 int8", [2.25]),
        (lambda x, w: x @ (w.astype("f4") * 0.5), "f4 int4", [2.125]),
        (by_groups, "f4 int8", [1.26, 3]),
        (lambda x: x[: SIDE // 4] + 1, "f4", [0.5]),
        (lambda x, y: jax.lax.dynamic_update_slice(x, y[: SIDE // 4], (0, 0)), "f4 f4", [0.5]),
        (lambda x, y, at: x.at[at[0, : SIDE // 4]].add(y[: SIDE // 4]), "f4 f4 i4", [0.5, 0.5]),
    ],
)
def test_a_kernel_moves_what_it_cannot_compute_on_the_way(function, dtypes, traffic):
    types = [TensorType((SIDE, SIDE), np.dtype(each)) for each in dtypes.split()]
    graph = trace(lambda *arrays: jax.tree.leaves(function(*arrays)), types)
    moved = sorted(kernel.nbytes / (4 * SIDE**2) for kernel in gpu_kernels(graph).values())
    assert [each for each in moved if each > 0.01] == pytest.approx(traffic, abs=0.01)


@pytest.mark.parametrize(
    ("turn", "length", "copies"),
    [
        (lambda x, w: (x * w, x + w), 2, []),
        (lambda x, w: (x @ w.T, None), 2, ["dynamic_slice"]),
        (lambda x, w: (x, x @ jnp.tanh(w)), 2, ["dynamic_update_slice"]),
        (lambda x, w: (x, x @ w), 1, []),
    ],
)
def test_a_scan_copies_only_the_slices_that_products_read_and_write(turn, length, copies):
    types = [TensorType(s, np.dtype("f4")) for s in [(SIDE, SIDE), (length, SIDE, SIDE)]]
    graph = trace(lambda *arrays: jax.tree.leaves(jax.lax.scan(turn, *arrays)), types)
    (scan,) = (node for node in graph.nodes if node.op.name == "scan")
    found = [(each.kind, each.nbytes) for each in scan_copies(scan)]
    assert found == [(kind, 2 * 4 * SIDE**2) for kind in copies]
