"""Symbol files rewritten into the layouts of older MXNet releases."""

import json

import mxnet as mx

from .checks import mismatch
from .isolation import Failure
from .running import execute, observe_placement

HIDDEN = ("ctx_group", "lr_mult", "wd_mult")


def plain_keys(attrs):
    return {k.strip("_") if k.strip("_") in HIDDEN else k: v for k, v in attrs.items()}


def older_layout(text, layout, aux_names):
    graph = json.loads(text)
    nodes = graph["nodes"]
    if layout == "attr":  # "attr" in place of "attrs"
        graph["attrs"] = {"mxnet_version": ["int", 1100]}
        for node in nodes:
            if "attrs" in node:
                node["attr"] = node.pop("attrs")
    elif layout == "plainkeys":  # ctx_group without underscores, two-element entries
        graph["attrs"] = {"mxnet_version": ["int", 901]}
        graph["heads"] = [h[:2] for h in graph["heads"]]
        for node in nodes:
            node["inputs"] = [e[:2] for e in node["inputs"]]
            if "attrs" in node:
                node["attr"] = plain_keys(node.pop("attrs"))
    elif layout == "param":  # "param" beside "attr", no version, no nodes for aux states
        kept = [i for i, node in enumerate(nodes) if node["name"] not in aux_names]
        renumber = {old: new for new, old in enumerate(kept)}

        def entries(items):
            return [[renumber[e[0]], e[1]] for e in items if e[0] in renumber]

        def rewrite(node):
            attrs = plain_keys(node.get("attrs", {}))
            user = {k: v for k, v in attrs.items() if k in HIDDEN}
            param = {k: v for k, v in attrs.items() if k not in user and not k.startswith("__")}
            return {
                "op": node["op"],
                "param": {} if node["op"] == "null" else param,
                "name": node["name"],
                "inputs": entries(node["inputs"]),
                "backward_source_id": -1,
                **({"attr": user} if user else {}),
            }

        graph = {
            "nodes": [rewrite(nodes[i]) for i in kept],
            "arg_nodes": [renumber[i] for i in graph["arg_nodes"] if i in renumber],
            "heads": entries(graph["heads"]),
        }
    return json.dumps(graph, indent=1)


def legacy_case(entry, layout, scratch):
    """A case that shares its arrays with a model, once MXNet shows that it behaves the same."""
    source = entry["case"]
    name = "{}_legacy_{}".format(source["name"], layout)
    text = older_layout(entry["text"], layout, source["list_auxiliary_states"])
    symbol = mx.sym.load_json(text)
    same = (
        all(
            getattr(symbol, key)() == source[key]
            for key in ("list_arguments", "list_outputs", "list_auxiliary_states")
        )
        and observe_placement(text, source, entry["given"]) == source["placement"]
        and not mismatch(entry["result"], execute(text, source, entry["given"]), 0, 0)
    )
    if not same:
        raise Failure("the rewritten file does not behave like its source")
    (scratch / (name + "-symbol.json")).write_text(text)
    return dict(
        source, name=name, symbol_file=name + "-symbol.json", tags=source["tags"] + ["legacy_json"]
    )
