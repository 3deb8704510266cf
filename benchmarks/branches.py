"""Time two independent branches of small products on two devices, against one.

CPU devices share a thread pool, so only operators too small to be threaded can gain.
"""

import harness
import numpy as np
from workloads import training_step

import placement as pl

WIDTH = 48


def bind(depth, devices, grad_req):
    """Two branches of `depth` products, each with a `tanh`, on these two devices."""
    groups, losses = ("left", "right"), []
    for group in groups:
        with pl.AttrScope(ctx_group=group):
            x, weight = pl.sym.Variable(f"{group}_x"), pl.sym.Variable(f"{group}_weight")
            for _ in range(depth):
                x = pl.sym.tanh(pl.sym.dot(x, weight))
            losses.append(pl.sym.MakeLoss(x))
    net = pl.sym.Group(losses)
    executor = net.simple_bind(
        pl.cpu(0),
        group2ctx=dict(zip(groups, map(pl.cpu, devices), strict=True)),
        grad_req=grad_req,
        **dict.fromkeys(net.list_arguments(), (WIDTH, WIDTH)),
    )
    generator = np.random.default_rng(0)
    for array in executor.arg_arrays:  # Orthogonal, so that values neither vanish nor grow.
        array[:] = np.linalg.qr(generator.standard_normal(array.shape)).Q.astype(np.float32)
    return executor


def inference_step(executor):
    def step():
        for output in executor.forward():
            output.wait_to_read()

    return step


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--depth", type=harness.count, default=200, help="products in a branch")
    options = parser.parse_args()

    rows = []
    for name, grad_req, step in (
        ("forward", "null", inference_step),
        ("forward and backward", "write", training_step),
    ):
        one, two = (bind(options.depth, devices, grad_req) for devices in ((0, 0), (0, 1)))
        times = harness.compare({"one": step(one), "two": step(two)}, options)
        arrays = [[*each.outputs, *each.grad_arrays] for each in (one, two)]
        for a, b in zip(*arrays, strict=True):
            if a is not None:
                np.testing.assert_allclose(a.asnumpy(), b.asnumpy(), rtol=1e-3, atol=1e-3)
        speed_up = harness.ratio(times["one"], times["two"])
        rows.append([name, *map(harness.milliseconds, times.values()), speed_up])
    harness.print_table(
        f"Two branches of {options.depth} products of {WIDTH} x {WIDTH}",
        ["Step", "One device, ms", "Two devices, ms", "Speed-up"],
        rows,
    )


if __name__ == "__main__":
    main()
