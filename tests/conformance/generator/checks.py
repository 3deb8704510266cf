"""The cross-checks that a case must pass, and the tolerance that follows from them."""

import json

import mxnet as mx
import numpy as np

from .isolation import Failure
from .running import bind, execute, load_inputs, section

RTOL = 1e-4
ATOL_STEPS = (1e-5, 3e-5, 1e-4, 3e-4, 1e-3)
HEADROOM = 5  # the cross-checks must fit in a fifth of the published tolerance


def widen(text, given):
    """The same graph and inputs in float64."""
    graph = json.loads(text)
    for node in graph["nodes"]:
        attrs = node.setdefault("attrs", {})
        attrs.pop("__dtype__", None)
        if attrs.get("dtype", "float32" if node["op"] == "one_hot" else None) == "float32":
            attrs["dtype"] = "float64"
    return json.dumps(graph), {
        k: v.astype("float64") if v.dtype == "float32" else v for k, v in given.items()
    }


def wrong_derivative(text, case, given, result, smooth, steps, slack):
    """Compare each gradient with central differences along random directions."""
    rng = np.random.RandomState(1)
    exe = bind(mx.sym.load_json(text), case, given, placed=False)

    def objective(name, value):
        load_inputs(exe, {**given, "arg/" + name: value})
        outputs = exe.forward(is_train=case["is_train"])
        return sum(
            np.vdot(o.asnumpy().astype("float64"), given[f"out_grad/{i}"])
            for i, o in enumerate(outputs)
        )

    for name, gradient in section(result, "grad").items():
        if name not in smooth:
            continue
        gradient = gradient.astype("float64") - given.get("grad_before/" + name, 0)
        x = given["arg/" + name]
        for _ in range(3 if case["group2ctx"] is None else 1):
            direction = rng.uniform(-1, 1, x.shape)
            claimed, allowed = (
                np.vdot(gradient, direction),
                slack * (np.linalg.norm(gradient) + 0.1),
            )
            slopes = (
                (objective(name, x + h * direction) - objective(name, x - h * direction)) / (2 * h)
                for h in steps
            )
            if not any(abs(slope - claimed) <= allowed for slope in slopes):
                return name
    return None


def jittered(given, smooth, size, rng):
    return {
        k: (v * (1 + size * rng.uniform(-1, 1, v.shape))).astype(v.dtype)
        if k.startswith("arg/") and k[4:] in smooth
        else v
        for k, v in given.items()
    }


def mismatch(expected, other, rtol, atol):
    """A description of the first array that differs, or None."""
    for key, value in expected.items():
        a, b = value.astype("float64"), other[key].astype("float64")
        if a.shape != b.shape or not np.allclose(b, a, rtol=rtol, atol=atol):
            gap = f"{np.abs(a - b).max():.2g}" if a.shape == b.shape else "shape"
            return f"{key} differs by {gap}"
    return None


def near_kink(text, case, given, result, smooth):
    rng = np.random.RandomState(2)
    scale = max(np.abs(v).max() for v in result.values())
    return any(
        mismatch(
            result,
            execute(text, case, jittered(given, smooth, 1e-5, rng), False),
            1e-3,
            2e-4 * scale,
        )
        for _ in range(4)
    )


def settle_tolerance(entry):
    """Publish the tightest atol that leaves headroom over every comparison run."""
    case, tol = entry["case"], entry["tol"]
    for rtol, atol in (
        [(tol, tol)] if tol else [(RTOL, a) for a in ATOL_STEPS[case["group2ctx"] is not None :]]
    ):
        problems = {
            name: mismatch(entry["result"], other, rtol / HEADROOM, atol / HEADROOM)
            for name, other in entry["others"].items()
        }
        if not any(problems.values()):
            case.update(rtol=rtol, atol=atol, checks=sorted(case["checks"] + list(problems)))
            return
    raise Failure("; ".join(f"{name} run: {found}" for name, found in problems.items() if found))
