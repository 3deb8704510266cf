"""Topologies with round figures, so that a step's time can be worked out by hand."""

import placement as pl
from placement.cost.topology import from_tables

FREE = 1e30
# A product of these sizes is a second's work.
BATCH, WIDTH = 64, 128
RATE = 2 * BATCH * WIDTH * WIDTH
ACTIVATION = 4 * BATCH * WIDTH


def machine(host=(), link=(), **device):
    """Only products take time, unless these figures say otherwise."""
    figures = {"flops": {"float32": RATE}, "vector_flops": FREE, "memory_bandwidth": FREE}
    figures |= {"launch_seconds": 0, "kernel_seconds": 0, **device}
    costs = ("step_seconds", "argument_seconds", "run_seconds", "copy_seconds", "array_seconds")
    link = {"between": ["gpu", "gpu"], "bandwidth": FREE, "latency_seconds": 0, **dict(link)}
    return from_tables(
        {
            "name": "round",
            "host": dict.fromkeys(costs, 0) | dict(host),
            "devices": {"gpu": figures},
            "links": [link],
        }
    )


def dense(net, device, name=None):
    with pl.AttrScope(ctx_group=str(device)):
        return pl.sym.FullyConnected(net, num_hidden=WIDTH, no_bias=True, name=name)


def chain(*devices):
    net = pl.sym.Variable("data")
    for number, device in enumerate(devices):
        net = dense(net, device, f"fc{number}")
    return net


def report(net, topology, train=False, **options):
    """The report of a net whose groups are the numbers of GPUs."""
    groups = {
        each.get("ctx_group") or each.get("__ctx_group__") for each in net.attr_dict().values()
    }
    return pl.cost_report(
        net,
        {name: (BATCH, WIDTH) for name in net.list_arguments() if name.startswith("data")},
        ctx=pl.gpu(0),
        group2ctx={group: pl.gpu(int(group)) for group in groups - {None}},
        grad_req=None if train else "null",
        options=pl.Options(**options),
        topology=topology,
    )


def findings(report):
    return {each["kind"]: each["message"] for each in report.to_dict()["findings"]}
