"""The two passes over the cases, which `generate.py` starts in an interpreter each.

python -m generator.passes plain|mkldnn SCRATCH CORPUS [FAMILY ...]
"""

import pickle
import sys
from pathlib import Path

import mxnet as mx

from . import cases
from .formats import write_formats
from .isolation import attempt
from .legacy import legacy_case
from .publishing import publish
from .recording import outline, realise
from .running import execute, is_placed

SEED = "open"
FORMAT_SIZES = (3, 4, 2)


def plain_pass(scratch, families):
    """Record every case, or those of some families, on MXNet's plain kernels."""
    specs = [spec for spec in cases.specs() if not families or spec.family in families]
    if unknown := set(families) - {spec.family for spec in specs}:
        sys.exit(f"There is no family {', '.join(sorted(unknown))}.")
    entries = []
    for spec in specs:
        entry, problem = attempt(realise, SEED, spec, scratch)
        entry = dict(entry or {}, name=spec.name, family=spec.family, tol=spec.tol, problem=problem)
        entry["outline"] = attempt(outline, spec)[0] or {}
        layouts = () if problem else spec.legacy
        entry["legacy"] = {name: attempt(legacy_case, entry, name, scratch) for name in layouts}
        entries.append(entry)
    (scratch / "formats").mkdir()
    write_formats(SEED, scratch / "formats", FORMAT_SIZES)
    return entries


def mkldnn_pass(entries):
    """Add to each entry what the MKLDNN kernels make of it."""
    for entry in entries:
        if entry["problem"]:
            continue
        case = entry["case"]
        result, problem = attempt(execute, entry["text"], case, entry["given"], is_placed(case))
        if problem:
            case["tags"].append("mkldnn_cannot_run")
        else:
            entry["others"]["mkldnn"] = result


def main(kernels, scratch, corpus, *families):
    if mx.__version__ != "1.9.1" or not mx.runtime.Features().is_enabled("MKLDNN"):
        sys.exit("The corpus is recorded with MXNet 1.9.1, built with MKLDNN.")
    scratch = Path(scratch)
    handover = scratch / "entries.pickle"
    if kernels == "plain":
        handover.write_bytes(pickle.dumps(plain_pass(scratch, families)))
    else:
        entries = pickle.loads(handover.read_bytes())
        mkldnn_pass(entries)
        publish(Path(corpus), entries, scratch, whole=not families)


if __name__ == "__main__":
    main(*sys.argv[1:])
