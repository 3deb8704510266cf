"""Running one case on MXNet, and watching where it puts things."""

import re

import mxnet as mx
import numpy as np

from .isolation import Failure, brief


def section(arrays, kind):
    return {k[len(kind) + 1 :]: v for k, v in arrays.items() if k.startswith(kind + "/")}


def bind(symbol, case, given, placed=True, shapes=None):
    args = section(given, "arg")
    groups = case["group2ctx"] if placed else None
    return symbol.simple_bind(
        mx.cpu(case["ctx"]),
        grad_req=case["grad_req"] or "null",
        type_dict={n: a.dtype for n, a in args.items()},
        group2ctx=groups and {g: mx.cpu(i) for g, i in groups.items()},
        **(shapes or {n: a.shape for n, a in args.items()}),
    )


def load_inputs(exe, given):
    for kind, store in (
        ("arg", exe.arg_dict),
        ("aux", exe.aux_dict),
        ("grad_before", exe.grad_dict),
    ):
        for name, value in section(given, kind).items():
            store[name][:] = value


def run_backward(exe, case, given):
    heads = (
        [
            mx.nd.array(given[f"out_grad/{i}"], ctx=o.context, dtype=o.dtype)
            for i, o in enumerate(exe.outputs)
        ]
        if case["out_grads"]
        else None
    )
    exe.backward(heads)


def execute(text, case, given, placed=True):
    exe = bind(mx.sym.load_json(text), case, given, placed)
    load_inputs(exe, given)
    result = {f"out/{i}": o.asnumpy() for i, o in enumerate(exe.forward(is_train=case["is_train"]))}
    if case["backward"]:
        run_backward(exe, case, given)
        result.update(
            {
                "grad/" + n: exe.grad_dict[n].asnumpy()
                for n, r in case["grad_req"].items()
                if r != "null"
            }
        )
    result.update({"aux_after/" + n: a.asnumpy() for n, a in exe.aux_dict.items()})
    return result


def observe_placement(text, case, given):
    """Where simple_bind put every array, and which copies it inserted."""
    symbol = mx.sym.load_json(text)
    try:
        exe = bind(symbol, case, given)
    except RuntimeError as error:
        return {"refused": brief(error)}
    copy_names = re.findall(r"^Op:_CrossDeviceCopy, Name=(\S+)$", exe.debug_str(), re.M)
    seen = []

    def watch(name, handle):
        array = mx.nd.NDArray(mx.base.NDArrayHandle(handle), writable=False)
        seen.append(
            (name.decode(), array.context.device_id, array.size * np.dtype(array.dtype).itemsize)
        )

    exe.set_monitor_callback(watch)
    load_inputs(exe, given)
    exe.forward(is_train=case["is_train"])
    forward_steps = len(seen)
    if case["backward"]:
        run_backward(exe, case, given)
    mx.nd.waitall()
    copies = [
        {
            "name": name[: -len("_output")],
            "pass": "forward" if i < forward_steps else "backward",
            "to": device,
            "bytes": size,
        }
        for i, (name, device, size) in enumerate(seen)
        if name[: -len("_output")] in copy_names
    ]
    if sorted(c["name"] for c in copies) != sorted(copy_names):
        raise Failure("the copies that ran are not those in debug_str")
    internals = set(symbol.get_internals().list_outputs())

    def devices(store):
        return {n: a.context.device_id for n, a in store.items() if a is not None}

    record = {
        "refused": None,
        "arg_ctx": devices(exe.arg_dict),
        "grad_ctx": devices(exe.grad_dict),
        "aux_ctx": devices(exe.aux_dict),
        "out_ctx": [o.context.device_id for o in exe.outputs],
        "internal_ctx": {n: d for n, d, _ in seen[:forward_steps] if n in internals},
    }
    for phase in ("forward", "backward"):
        sizes = [c["bytes"] for c in copies if c["pass"] == phase]
        record.update({phase + "_copies": len(sizes), phase + "_bytes": sum(sizes)})
    record["copies"] = copies
    try:
        bind(symbol, case, given, shapes={n: tuple(s) for n, s in case["input_shapes"].items()})
        record["binds_from_input_shapes"] = True
    except RuntimeError:
        record["binds_from_input_shapes"] = False
    return record


def is_placed(case):
    return bool(case["placement"]) and not case["placement"]["refused"]
