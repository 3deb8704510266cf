"""A symbol with its shapes, devices and gradients settled: all that planning needs, and no data."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, TypeAlias

from placement.compiler.driver import Source
from placement.devices import Context, Place, Site, sites
from placement.errors import BadTypeError, BadValueError, ShapeError, did_you_mean, listed
from placement.ir.graph import Graph, Spec, TensorType
from placement.ir.jax_internals import trace_settings
from placement.mxnet.environment import with_environment
from placement.mxnet.executor.update_phase import with_update
from placement.mxnet.ndarray.layout import Shards, layout_at, on_devices
from placement.mxnet.optimizer.update import Update
from placement.mxnet.symbol.heads import Heads
from placement.mxnet.symbol.inference import infer
from placement.mxnet.symbol.lowering import Slot, lower
from placement.mxnet.symbol.node import Entry, topological, variable_names
from placement.mxnet.symbol.placer import PlacedSymbol, place
from placement.mxnet.symbol.roles import assumptions, batch_inputs, parameter_names
from placement.options import Options, as_options, check_recompute
from placement.program import Program
from placement.tags import GroupMap

GradReq: TypeAlias = str | Sequence[str] | Mapping[str, str]


class SymbolModel(PlacedSymbol):
    """What `bind`, `simple_bind` and `cost_report` all start from.

    Args:
        grad_req: As for `bind`. `None` asks for the gradients of the parameters only.
        arrays: The devices of the arrays that the caller supplied for variables.
        gradients: The same for gradients.
        batch_axes: Where the batch is in some inputs. Otherwise their layouts or an analysis say.
        parameters: The variables that are parameters, if the caller knows. Otherwise it is guessed.

    Attributes:
        shards: How the arrays of an executor's variables are held, for those on meshes.
        on_host: By slot, whether an array is in the host's memory, where that is settled.
        training_bytes: What each device holds between steps of gradients and the optimiser's state.
    """

    def __init__(
        self,
        symbol: Heads,
        groups: GroupMap,
        shapes: Mapping[str, Sequence[int]],
        dtypes: Mapping[str, Any] | None,
        grad_req: GradReq | None,
        options: Options | None,
        arrays: Mapping[str, Site] | None = None,
        gradients: Mapping[str, Site] | None = None,
        batch_axes: Mapping[str, int] | None = None,
        parameters: Collection[str] | None = None,
    ) -> None:
        self.heads = symbol._heads
        nodes = topological(self.heads)
        self.arguments, states = variable_names(nodes)
        self.states = dict.fromkeys(states)
        self._infer(shapes, dtypes or {})
        guessed = parameter_names(symbol, shapes) if parameters is None else parameters
        self.parameters = set(guessed).difference(self.states)
        self._assumed = assumptions(self.arguments, self.parameters) if parameters is None else []
        if grad_req is None:
            grad_req = dict.fromkeys(self.parameters, "write")
        self.grad_req = requested_gradients(grad_req, self.arguments)
        self.options = with_environment(as_options(options), training=bool(self.grad_req))
        check_recompute(self.options, training=bool(self.grad_req))

        arrays = arrays or {}
        movable = {*self.grad_req, *self.states}.difference(arrays)
        self.placement = place(nodes, groups, arrays, movable)
        self.default = groups.default
        self._update: Update | None = None
        self._held: Mapping[str, Place] = {}
        self.shards: Mapping[str, Shards] = {}
        self.on_host: Mapping[Hashable, bool] = {}
        self.training_bytes: Mapping[Context, int] = {}
        layouts = {n.name: n.annotations.get("__layout__", "") for n in nodes if n.op is None}
        self.batch_axes = {name: text.index("N") for name, text in layouts.items() if "N" in text}
        self.batch_axes.update(batch_axes or {})
        homes = {name: sites(place)[0] for name, place in self.placement.variables.items()}
        self.array_devices = {**homes, **arrays}
        self.gradient_devices = {
            name: (gradients or {}).get(name, self.array_devices[name]) for name in self.grad_req
        }

    def _infer(self, shapes: Mapping[str, Sequence[int]], dtypes: Mapping[str, Any]) -> None:
        inferred = infer(self.heads, shapes, dtypes)
        self.types = {entry: TensorType(tuple(t.shape), t.dtype) for entry, t in inferred.items()}
        self.variables = {e.name: kind for e, kind in self.types.items() if e.node.op is None}
        self._programs: dict[Hashable, Program] = {}

    def reshaped(self, shapes: dict[str, Sequence[int]]) -> SymbolModel:
        """The same model for other shapes. Other variables keep theirs where they can."""
        model = copy.copy(self)
        dtypes = {name: kind.dtype for name, kind in self.variables.items()}
        for kept in (self.variables, self.parameters):
            with contextlib.suppress(ShapeError):
                model._infer({name: self.variables[name].shape for name in kept} | shapes, dtypes)
                return model
        model._infer(shapes, dtypes)
        return model

    def with_heads(self, heads: Sequence[Entry]) -> SymbolModel:
        """The same placement with other outputs, and no memory limit."""
        model = copy.copy(self)
        model.heads, model._programs = tuple(heads), {}
        model.options = dataclasses.replace(self.options, memory_limit=None, offload=())
        return model

    def with_every_gradient(self) -> SymbolModel:
        """The same placement, with the gradient of each operator's inputs as further outputs."""
        model = self.with_heads(self.heads)
        model.grad_req = dict.fromkeys(self.arguments, "write")
        model.gradient_devices, model.shows_gradients, model._update = (
            self.array_devices,
            True,
            None,
        )
        return model

    def with_update(self, update: Update, held: Mapping[str, Place] | None = None) -> SymbolModel:
        """The same model, with an update at the end of a training step.

        `held` has the places of those arrays of its state that exist already, by path.
        """
        model = copy.copy(self)
        model._update, model._held, model._programs = update, dict(held or {}), {}
        model.on_host = {slot: True for slot, is_there in self.on_host.items() if is_there}
        return model

    def program(self, is_train: bool, with_gradients: bool, apart: bool = False) -> Program:
        """That of a forward pass, or of both passes; with `apart`, one after the other."""
        options = self.options
        if options.microbatches > 1 and (apart or not with_gradients):
            options = dataclasses.replace(options, schedule="gpipe")
        key = is_train, with_gradients, options, trace_settings()
        if key not in self._programs:
            program = self._program(is_train, with_gradients, options, {})
            if self.shards and not self._reads_as_held(program):
                specs = {name: each.spec for name, each in self.shards.items()}
                program = self._program(is_train, with_gradients, options, specs)
            self._programs[key] = program
        return self._programs[key]

    def _program(
        self, is_train: bool, with_gradients: bool, options: Options, specs: Mapping[str, Spec]
    ) -> Program:
        graph = lower(self, is_train, with_gradients, specs)
        batch = batch_inputs(graph, self.batch_axes)
        if self._update and is_train and with_gradients:
            graph = with_update(graph, self._update, self.default, self._held)
        inputs, outputs = (
            tuple([port._replace(on_host=self.on_host.get(port.slot)) for port in ports])
            for ports in (graph.inputs, graph.outputs)
        )
        graph = Graph(inputs, graph.nodes, outputs)
        findings = (*self.placement.findings, *self._assumed)
        bystanders = {} if with_gradients else self.training_bytes
        return Program(Source(graph, options, batch, findings, bystanders=bystanders))

    def _reads_as_held(self, program: Program) -> bool:
        """Whether the specs that the engine chose for it are those that the arrays have."""
        chosen = {port.slot: on_devices(layout_at(port)) for port in program.inputs()}
        return all(chosen[Slot.VARIABLE, name] == each for name, each in self.shards.items())

    def main_program(self, apart: bool = False) -> Program:
        """That of a training step if any gradient is wanted, and otherwise of inference."""
        return self.program(bool(self.grad_req), bool(self.grad_req), apart)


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
