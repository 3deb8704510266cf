"""Reading the conformance corpus, and running its cases through an executor."""

import functools
import json
from pathlib import Path

import numpy as np

import placement as pl

ROOT = Path(__file__).parent / "conformance" / "open"


class Case:
    """One case: its description's fields as attributes, and its arrays."""

    def __init__(self, folder, fields):
        self.folder = folder
        self.__dict__.update(fields)

    def __repr__(self):
        return self.name

    def load_symbol(self):
        if self.symbol_file:
            return pl.sym.load(self.folder / self.symbol_file)
        return pl.sym.load_json(json.dumps(self.symbol))

    def arrays(self, kind):
        prefix = f"{self.arrays_prefix}{kind}/"
        stored = _arrays(self.folder / self.arrays_file)
        return {key.removeprefix(prefix): stored[key] for key in stored if key.startswith(prefix)}

    def settings(self, device=pl.cpu):
        """The arguments of `cost_report` for this case."""
        given = self.arrays("arg")
        return {
            "shapes": {name: array.shape for name, array in given.items()},
            "dtypes": {name: array.dtype for name, array in given.items()},
            "ctx": device(self.ctx or 0),
            "group2ctx": {group: device(i) for group, i in (self.group2ctx or {}).items()},
            "grad_req": self.grad_req if self.backward else "null",
        }

    def bind(self, device=pl.cpu, options=None):
        settings = self.settings(device)
        shapes, dtypes = settings.pop("shapes"), settings.pop("dtypes")
        symbol = self.load_symbol()
        executor = symbol.simple_bind(**settings, type_dict=dtypes, options=options, **shapes)
        self.fill(executor)
        return executor

    def fill(self, executor):
        """Write the case's arguments, states and earlier gradients."""
        executor.copy_params_from(self.arrays("arg"), self.arrays("aux"))
        executor.grad_dict.update(self.arrays("grad_before"))

    def step(self, executor):
        executor.forward(is_train=self.is_train)
        if self.backward:
            heads = self.arrays("out_grad")
            executor.backward(
                [heads[str(i)] for i in range(len(heads))] if self.out_grads else None
            )

    def assert_matches(self, executor):
        outputs = {str(i): output for i, output in enumerate(executor.outputs)}
        kinds = {"out": outputs, "grad": executor.grad_dict, "aux_after": executor.aux_dict}
        assert self.arrays("out").keys() == outputs.keys()
        for kind, actual in kinds.items():
            for name, expected in self.arrays(kind).items():
                np.testing.assert_allclose(
                    actual[name].asnumpy(),
                    expected,
                    rtol=self.rtol,
                    atol=self.atol,
                    err_msg=f"{kind}/{name}",
                    strict=True,
                )


@functools.lru_cache(maxsize=2)
def _arrays(file):
    with np.load(file) as stored:
        return dict(stored)


def models():
    folder = ROOT / "models"
    return [Case(folder, fields) for fields in json.loads((folder / "index.json").read_text())]


def operator_cases():
    files = sorted((ROOT / "ops").glob("*.jsonl"))
    return [Case(f.parent, json.loads(line)) for f in files for line in f.read_text().splitlines()]
