"""A symbol with its shapes, devices and gradients settled: all that planning needs, and no data."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from placement.core.context import Context
from placement.core.errors import BadTypeError, BadValueError, ShapeError, did_you_mean, listed
from placement.core.groups import GroupMap
from placement.core.options import Options, as_options, with_environment
from placement.graph.ir import TensorType
from placement.plan.build import build_plan
from placement.plan.plan import Plan
from placement.symbol.inference import infer
from placement.symbol.lowering import lower
from placement.symbol.node import Entry, topological, variable_names
from placement.symbol.placing import place
from placement.symbol.roles import parameter_names
from placement.symbol.symbol import Symbol

GradReq: TypeAlias = str | Sequence[str] | Mapping[str, str]


class SymbolProgram:
    """What `bind`, `simple_bind` and `cost_report` all start from.

    Args:
        grad_req: As for `bind`. `None` asks for the gradients of the parameters only.
        arrays: The devices of the arrays that the caller supplied for variables.
        gradients: The same for gradients.

    Attributes:
        variables: The type of each argument and state, by name.
        grad_req: `"write"` or `"add"`, for each argument that takes a gradient.
        array_devices: Where each variable's array is, which may not be where it belongs.
    """

    def __init__(
        self,
        symbol: Symbol,
        groups: GroupMap,
        shapes: Mapping[str, Sequence[int]],
        dtypes: Mapping[str, Any] | None,
        grad_req: GradReq | None,
        options: Options | None,
        arrays: Mapping[str, Context] | None = None,
        gradients: Mapping[str, Context] | None = None,
    ) -> None:
        self.heads = symbol._heads
        nodes = topological(self.heads)
        self.arguments, states = variable_names(nodes)
        self.states = dict.fromkeys(states)
        self._infer(shapes, dtypes or {})
        self.parameters = parameter_names(nodes, shapes).difference(self.states)
        if grad_req is None:
            grad_req = dict.fromkeys(self.parameters, "write")
        self.grad_req = requested_gradients(grad_req, self.arguments)
        self.options = with_environment(as_options(options), training=bool(self.grad_req))

        arrays = arrays or {}
        movable = {*self.grad_req, *self.states}.difference(arrays)
        self.placement = place(nodes, groups, arrays, movable)
        self.array_devices = {**self.placement.variables, **arrays}
        self.gradient_devices = {
            name: (gradients or {}).get(name, self.array_devices[name]) for name in self.grad_req
        }

    def _infer(self, shapes: Mapping[str, Sequence[int]], dtypes: Mapping[str, Any]) -> None:
        inferred = infer(self.heads, shapes, dtypes)
        self.types = {entry: TensorType(tuple(t.shape), t.dtype) for entry, t in inferred.items()}
        self.variables = {e.name: kind for e, kind in self.types.items() if e.node.op is None}
        self._plans: dict[tuple[bool, bool], Plan] = {}

    def reshaped(self, shapes: dict[str, Sequence[int]]) -> SymbolProgram:
        """The same program for other shapes. Other variables keep theirs where they can."""
        program = copy.copy(self)
        dtypes = {name: kind.dtype for name, kind in self.variables.items()}
        for kept in (self.variables, self.parameters):
            with contextlib.suppress(ShapeError):
                program._infer({name: self.variables[name].shape for name in kept} | shapes, dtypes)
                return program
        program._infer(shapes, dtypes)
        return program

    def device_of(self, entry: Entry) -> Context:
        """Where a tensor is."""
        if entry.node.op is None:
            return self.array_devices[entry.node.name]
        return self.placement.operators[entry.node]

    def plan(self, is_train: bool, with_gradients: bool) -> Plan:
        """The plan of a forward pass, or of a forward and a backward pass."""
        if (is_train, with_gradients) not in self._plans:
            graph = lower(self, is_train, with_gradients)
            plan = build_plan(graph, self.options, self.placement.findings)
            self._plans[is_train, with_gradients] = plan
        return self._plans[is_train, with_gradients]

    def main_plan(self) -> Plan:
        """The plan of a training step if any gradient is wanted, and otherwise of inference."""
        return self.plan(bool(self.grad_req), bool(self.grad_req))


def requested_gradients(grad_req: GradReq, arguments: Sequence[str]) -> dict[str, str]:
    """`"write"` or `"add"` for each argument that takes a gradient, from any form of `grad_req`."""
    if isinstance(grad_req, str):
        grad_req = [grad_req] * len(arguments)
    elif not isinstance(grad_req, Mapping | list | tuple):
        raise BadTypeError(
            f"grad_req is {grad_req!r}; expected 'write', 'add' or 'null', or a list or a dict "
            "of them."
        )
    requests = by_name(grad_req, arguments, "grad_req")
    for name, request in requests.items():
        if not isinstance(request, str) or request not in ("write", "add", "null"):
            raise BadValueError(
                f"grad_req for {name!r} is {request!r}; expected 'write', 'add' or 'null'."
            )
    return {name: requests[name] for name in arguments if requests.get(name, "null") != "null"}


def optional_dict(given: Any, what: str) -> Mapping[str, Any]:
    """An argument that is a dict by name, or `None` for an empty one."""
    if given is not None and not isinstance(given, Mapping):
        raise BadTypeError(f"{what} has type {type(given).__name__}; expected a dict by name.")
    return {} if given is None else given


def by_name(given: Any, names: Sequence[str], what: str) -> dict[str, Any]:
    """An argument that is a list with an item for each name, or a dict with some of them."""
    if isinstance(given, Mapping):
        known = set(names)
        for name in given:
            if name not in known:
                raise BadValueError(
                    f"{what} has the key {name!r}; expected one of {listed(names)}."
                    + did_you_mean(str(name), names)
                )
        return dict(given)
    if not isinstance(given, list | tuple):
        raise BadTypeError(f"{what} has type {type(given).__name__}; expected a list or a dict.")
    if len(given) != len(names):
        raise BadValueError(
            f"{what} has {len(given)} items; expected {len(names)}, for {listed(names)}. "
            "A dict by name will also do."
        )
    return dict(zip(names, given, strict=True))
