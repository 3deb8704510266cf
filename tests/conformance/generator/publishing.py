"""Writing the corpus's files."""

import json
import shutil

import numpy as np

from .checks import settle_tolerance
from .isolation import Failure


def write_json_list(path, items):
    path.write_text("[\n" + ",\n".join(json.dumps(item) for item in items) + "\n]\n")


def store(path, entries):
    """Write the arrays of these cases, given and expected, to one archive."""
    arrays = {
        entry["case"]["arrays_prefix"] + key: value
        for entry in entries
        for key, value in {**entry["given"], **entry["result"]}.items()
    }
    np.savez_compressed(path, **arrays)


def publish_family(folder, family, entries):
    store(folder / f"{family}.npz", entries)
    lines = (json.dumps(entry["case"], separators=(",", ":")) + "\n" for entry in entries)
    (folder / f"{family}.jsonl").write_text("".join(lines))


def publish_models(folder, entries, scratch):
    """Write the models and their older layouts. Returns the layouts that had to be left out."""
    cases, dropped = [], []
    for entry in entries:
        case = entry["case"]
        store(folder / case["arrays_file"], [entry])
        cases.append(case)
        for layout, (variant, problem) in entry["legacy"].items():
            if problem:
                dropped.append({"name": f"{case['name']}_legacy_{layout}", "reason": problem})
            else:
                cases.append(dict(variant, **{k: case[k] for k in ("rtol", "atol", "checks")}))
    for case in cases:
        for key in ("symbol_file", "params_file"):
            shutil.copy(scratch / case[key], folder)
    write_json_list(folder / "index.json", cases)
    return dropped


def publish(root, entries, scratch, whole):
    """Write the cases that pass their cross-checks. `whole` is false for a few families alone."""
    families, dropped = {}, []
    for entry in entries:
        try:
            if entry["problem"]:
                raise Failure(entry["problem"])
            settle_tolerance(entry)
        except Failure as error:
            dropped.append({"name": entry["name"], "reason": str(error), **entry["outline"]})
        else:
            families.setdefault(entry["family"], []).append(entry)
    models = families.pop(None, [])
    if whole:
        shutil.rmtree(root, ignore_errors=True)
        shutil.copytree(scratch / "formats", root / "formats")
        (root / "models").mkdir()
        dropped += publish_models(root / "models", models, scratch)
        write_json_list(root / "dropped.json", dropped)
    (root / "ops").mkdir(parents=True, exist_ok=True)
    for family, members in families.items():
        publish_family(root / "ops", family, members)
    for case in dropped:
        print(f"dropped {case['name']}: {case['reason']}")
    print(f"{sum(map(len, families.values()))} operator cases, {len(dropped)} dropped")
