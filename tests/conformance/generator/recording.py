"""From the description of a case to its inputs and expected values."""

import json
import zlib
from contextlib import suppress
from functools import partial
from pathlib import Path

import mxnet as mx
import numpy as np

from . import casekit
from .checks import jittered, near_kink, widen, wrong_derivative
from .isolation import Failure, isolated
from .running import bind, execute, is_placed, observe_placement, section


def smallest_shape_set(symbol, declared):
    """Drop declared shapes, last first, for as long as MXNet infers the same result."""
    full, kept = symbol.infer_shape(**declared), dict(declared)
    for name in list(declared)[:0:-1]:
        trial = {n: s for n, s in kept.items() if n != name}
        try:
            if isolated(partial(symbol.infer_shape, **trial)) == full:
                kept = trial
        except Failure:
            pass
    return kept, full


def describe(spec, symbol):
    names = symbol.list_arguments()
    shapes, inferred = smallest_shape_set(symbol, {n: i.shape for n, i in spec.inputs.items()})
    samplers = {
        n: spec.inputs.get(n) or casekit.parameter(n, s)
        for n, s in zip(names, inferred[0], strict=True)
    }
    req = {
        n: spec.req.get(n, "write" if samplers[n].smooth else "null") if spec.grad else "null"
        for n in names
    }
    backward = any(r != "null" for r in req.values())
    model = spec.family is None
    graph = json.loads(symbol.tojson())
    case = {
        "name": spec.name,
        "ops": sorted({n["op"] for n in graph["nodes"]} - {"null"}),
        "tags": [],
        "symbol": None if model else graph,
        "symbol_file": spec.name + "-symbol.json" if model else None,
        "params_file": spec.name + "-0000.params" if model else None,
        "arrays_file": (spec.name if model else spec.family) + ".npz",
        "arrays_prefix": spec.name + "/",
        "is_train": spec.train,
        "backward": backward,
        "out_grads": backward and not spec.loss,
        "grad_req": req,
        "ctx": spec.ctx,
        "group2ctx": spec.group2ctx,
        "list_arguments": names,
        "list_outputs": symbol.list_outputs(),
        "list_auxiliary_states": symbol.list_auxiliary_states(),
        "input_shapes": shapes,
        "arg_shapes": inferred[0],
        "out_shapes": inferred[1],
        "aux_shapes": inferred[2],
        "rtol": None,
        "atol": None,
        "checks": [],
        "placement": None,
    }
    return case, samplers


def draw_inputs(case, samplers, rng):
    given = {"arg/" + n: np.asarray(s.draw(rng)).astype(s.dtype) for n, s in samplers.items()}
    for name, shape in zip(case["list_auxiliary_states"], case["aux_shapes"], strict=True):
        given["aux/" + name] = casekit.parameter(name, shape).draw(rng).astype("float32")
    for name, req in case["grad_req"].items():
        if req == "add":
            given["grad_before/" + name] = rng.uniform(-1, 1, samplers[name].shape).astype(
                "float32"
            )
    return given


def trace_gluon(spec, scratch):
    net = spec.build()
    net.initialize()
    net.hybridize()
    net(*[mx.nd.ones(i.shape) for i in spec.inputs.values()])
    net.export(str(scratch / spec.name))
    return net, mx.sym.load(str(scratch / (spec.name + "-symbol.json")))


def save_model(spec, net, symbol, given, scratch):
    prefix = str(scratch / spec.name)
    args = {n: mx.nd.array(v) for n, v in section(given, "arg").items() if n not in spec.inputs}
    aux = {n: mx.nd.array(v) for n, v in section(given, "aux").items()}
    if net is None:
        mx.model.save_checkpoint(prefix, 0, symbol, args, aux)
    else:
        for name, param in net.collect_params().items():
            param.set_data({**args, **aux}[name])
        net.export(prefix)
    return Path(prefix + "-symbol.json").read_text()


def realise(seed, spec, scratch):
    """Run one spec on the plain kernels and gather the runs that it is compared with."""
    net, symbol = trace_gluon(spec, scratch) if spec.gluon else (None, spec.build())
    text = symbol.tojson()
    case, samplers = describe(spec, symbol)
    smooth = {n for n, s in samplers.items() if s.smooth}
    rng = np.random.RandomState(zlib.crc32((f"{seed}/{spec.name}").encode()))
    for _ in range(8):
        given = draw_inputs(case, samplers, rng)
        if case["out_grads"]:
            for i, out in enumerate(bind(symbol, case, given, placed=False).outputs):
                given[f"out_grad/{i}"] = rng.uniform(-1, 1, out.shape).astype(out.dtype)
        result = execute(text, case, given, placed=False)
        if spec.family or not near_kink(text, case, given, result, smooth):
            break
    else:
        raise Failure("every draw was close to a kink")
    if not all((np.abs(v.astype("float64")) < 1e30).all() for v in result.values()):
        raise Failure("the result holds NaN, infinity or the extreme float")

    others = {}
    if spec.family is None:
        text = save_model(spec, net, symbol, given, scratch)
        case["placement"] = isolated(observe_placement, text, case, given)
        case["tags"] += ["gluon"] * spec.gluon + ["mxnet_refuses_placement"] * (not is_placed(case))
        if is_placed(case):
            others["single_device"], result = result, execute(text, case, given)
    dtypes = {v.dtype.name for v in (*given.values(), *result.values())}
    case["tags"] += sorted(dtypes & {"float16", "float64", "int64"})

    if spec.tol is None:
        others["rounding"] = execute(text, case, jittered(given, smooth, 2e-7, rng), False)
        wide_text, wide_given = widen(text, given)
        with suppress(Failure):  # Some kernels exist in float32 only.
            others["float64"] = isolated(execute, wide_text, case, wide_given, False)
        if case["backward"] and spec.true_gradient:
            if "float64" in others:
                wrong = wrong_derivative(
                    wide_text, case, wide_given, result, smooth, (1e-6, 1e-4, 3e-3), 2e-3
                )
            else:
                wrong = wrong_derivative(
                    text, case, given, result, smooth, (1e-3, 4e-3, 2e-4), 2e-2
                )
            if wrong:
                raise Failure(f"the gradient of {wrong} disagrees with finite differences")
            case["checks"].append("finite_differences")
    return {"case": case, "text": text, "given": given, "result": result, "others": others}


def outline(spec):
    """Operator, attributes and shapes of a dropped case, so that it can be rebuilt."""
    nodes = json.loads(spec.build().tojson())["nodes"] if spec.family else [{}]
    return {
        "op": nodes[-1].get("op"),
        "attrs": nodes[-1].get("attrs", {}),
        "grad_req": spec.req,
        "input_shapes": {n: i.shape for n, i in spec.inputs.items()},
    }
