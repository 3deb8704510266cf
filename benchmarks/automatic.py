"""Plan models for four GPUs against what people try by hand, and run one plan here."""

import json
import time
from pathlib import Path

import harness
import numpy as np

import placement as pl
from placement.cli.probes import calibrate

BATCH = 32
GPUS = [pl.gpu(number) for number in range(4)]


def by_hand(net, shapes, weigh, options):
    """The simulated step when the layers with weights are cut into four runs of equal weight."""
    sizes = dict(zip(net.list_arguments(), net.infer_shape(**shapes)[0], strict=True))
    nodes = json.loads(net.tojson())["nodes"]
    layers = {}
    for node in nodes:
        read = [nodes[edge[0]]["name"] for edge in node["inputs"]]
        if weights := [name for name in read if name in sizes and name.endswith("weight")]:
            layers[node["name"]] = weigh(sum(np.prod(sizes[name]) for name in weights))
    totals = np.cumsum(list(layers.values()))
    ends = np.searchsorted(totals, totals[-1] * np.arange(1, 4) / 4)
    cuts = list(dict.fromkeys(list(layers)[end] for end in ends))
    groups = {f"stage{number}": GPUS[number] for number in range(len(cuts) + 1)}
    return pl.cost_report(net.cut(*cuts), shapes, group2ctx=groups, options=options).step_seconds


def planned(folder, name):
    files = json.loads((folder / "manifest.json").read_text())["files"]
    (entry,) = (each for each in files if each["file"] == f"{name}-symbol.json")
    shapes = {key: (BATCH, *shape[1:]) for key, shape in entry["input_shapes"].items()}
    net, start = pl.sym.load(folder / entry["file"]), time.perf_counter()
    best = pl.auto_place(net, shapes, devices=GPUS)
    searched = time.perf_counter() - start
    pipeline = pl.Options(microbatches=4)
    cuts = min(by_hand(net, shapes, weigh, pipeline) for weigh in (bool, float))
    places = GPUS, pl.Mesh(GPUS, data=len(GPUS))
    copies = min(pl.cost_report(net, shapes, ctx=place).step_seconds for place in places)
    step, bound = best.report.step_seconds, best.lower_bound_seconds
    times = (harness.milliseconds([each]) for each in (step, cuts, copies, bound))
    return [name, f"{searched:.1f}", best.alternatives[0].layout, *times, f"{step / bound:.2f}"]


def gain(options):
    """Inference on two chains of products that are too small to be threaded."""
    tops, shapes = [], {"data0": (48, 48), "data1": (48, 48)}
    for name in shapes:
        x = pl.sym.Variable(name)
        for _ in range(200):
            x = pl.sym.FullyConnected(x, num_hidden=48, no_bias=True).tanh()
        tops.append(x)
    net, cpus = tops[0] + tops[1], [pl.cpu(0), pl.cpu(1)]
    best = pl.auto_place(
        net, shapes, devices=cpus, grad_req="null", topology=calibrate().topology, time_limit=5
    )
    placed = {"group2ctx": best.group2ctx, "options": best.options}
    executors = {
        "one": net.simple_bind(cpus[0], grad_req="null", **shapes),
        "planned": best.symbol.simple_bind(best.ctx, grad_req="null", **placed, **shapes),
    }
    steps = {name: lambda e=e: e.forward()[0].wait_to_read() for name, e in executors.items()}
    times = harness.compare(steps, options)
    figures = best.report.to_dict()
    predicted = figures["single_device_seconds"] / figures["step_seconds"]
    measured = harness.ratio(times["one"], times["planned"])
    print(f"Two towers on {best.group2ctx}: predicted gain {predicted:.2f}, measured {measured}")


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--models", type=Path, help="a folder of symbol files with a manifest")
    options = parser.parse_args()
    if options.models:
        others = "Equal layers or bytes", "Data parallel", "Bound"
        harness.print_table(
            f"Training at batch {BATCH}; simulated steps in ms",
            ["Model", "Search, s", "Choice", "Planned", *others, "Planned / bound"],
            [planned(options.models, name) for name in ("vgg19", "inception_bn", "bert_qa_static")],
        )
    gain(options)


if __name__ == "__main__":
    main()
