"""An optimiser and its state, attached to whichever of a module's executors is current."""

import functools
import weakref
from collections.abc import Mapping, Sequence

from placement.compiler.driver import Source
from placement.compiler.place.assign import assign_devices
from placement.compiler.simplify.dce import prune
from placement.devices import Mesh, Place
from placement.ir import ops
from placement.ir.graph import Graph, Node, Origin, Port
from placement.ir.rewrite import substituted
from placement.ir.sharding import spec_on
from placement.mxnet.executor.executor import Executor
from placement.mxnet.formats.states import States
from placement.mxnet.ndarray.array import NDArray
from placement.mxnet.ndarray.host import assign
from placement.mxnet.ndarray.layout import Shards, fitted, is_on_host, layout_at, site_of
from placement.mxnet.optimizer.base import Optimizer
from placement.mxnet.optimizer.update import Update, check_factors
from placement.mxnet.symbol.lowering import Slot
from placement.program import Program
from placement.util import seed


class Trainer:
    """Updates the parameters of these names. An executor may have only some, as a bucket may."""

    def __init__(self, optimizer: Optimizer, names: Sequence[str], executor: Executor) -> None:
        self.optimizer, self._arguments = optimizer, list(executor.arg_dict)
        self._types = {name: executor._model.variables[name] for name in names}
        self._state: dict[str, NDArray] = {}
        self._places: dict[str, Place] = {}
        self._attached: weakref.WeakKeyDictionary[Executor, Update] = weakref.WeakKeyDictionary()
        self._trace()
        self.attach(executor)

    def _trace(self) -> None:
        check_factors(self.optimizer, self._arguments)
        self._whole = whole = Update(self.optimizer, self._types)
        self._attached.clear()
        # A setting may add a state or drop one, as momentum does. The rest are carried over.
        self._state = {
            path: self._state[path].astype(port.value.type.dtype, copy=False)
            for path, port in zip(whole.paths, whole.init.outputs, strict=True)
            if path in self._state
        }

    def attach(self, executor: Executor) -> Update:
        """End the executor's plan with the update, as the optimiser is set now."""
        if not self._whole.is_current():
            self._trace()
        if (update := self._attached.get(executor)) is None:
            types = {n: kind for n, kind in self._types.items() if n in executor._model.grad_req}
            update = self._whole if types == self._types else Update(self.optimizer, types)
            if types:
                self._append(executor, update)
            self._attached[executor] = update
        return update

    def _append(self, executor: Executor, update: Update) -> None:
        model = executor._model.with_update(update, self._places)
        program = model.main_program()
        program.prepare()
        inputs = {port.slot: port for port in program.inputs()}
        missing = {p: inputs[Slot.OPTIMIZER, p] for p in update.paths if p not in self._state}
        if missing:
            self._state |= _initial_state(update, executor.arg_dict, missing)
            self._places |= {path: port.where for path, port in missing.items()}
        executor._replan(model, {(Slot.OPTIMIZER, p): self._state[p] for p in update.paths})

    def run(self, executor: Executor) -> None:
        """Update the parameters from the executor's gradients."""
        update, count = self.attach(executor), self.optimizer.num_update + 1
        counted = functools.partial(setattr, self.optimizer, "num_update", count)
        if update.names:
            executor._update(update.rates(count, count), counted)
        else:
            counted()

    def saved(self) -> States:
        """All that decides the next step, besides the parameters and the batch."""
        optimizer = self.optimizer
        return States(type(optimizer).__name__, optimizer.num_update, self._state, seed.get_state())

    def restore(self, saved: States) -> None:
        """Go on from `saved`. If it does not fit, nothing changes."""
        values = saved.fitted(type(self.optimizer).__name__, self._state)
        assign(values, list(self._state.values()), list(self._state))
        self.optimizer.num_update = saved.num_update
        seed.set_state(saved.random)


def _initial_state(
    update: Update, arguments: Mapping[str, NDArray], ports: Mapping[str, Port]
) -> dict[str, NDArray]:
    """New arrays for these paths of the state, each made where its port is, and sharded as it."""
    params = [arguments[name] for name in update.names]
    inputs, renamed = [], {}
    for port, layout in zip(update.init.inputs, (each._layout for each in params), strict=True):
        renamed[port.value] = port.value.sharded(
            layout.spec if isinstance(layout, Shards) else None
        )
        site, on_host = site_of(layout), is_on_host(layout)
        inputs.append(port._replace(value=renamed[port.value], place=site, on_host=on_host))
    made = dict(zip(update.paths, update.init.outputs, strict=True))
    nodes, outputs = list(update.init.nodes), []
    for path, port in ports.items():
        value = made[path].value
        if isinstance(port.site, Mesh):
            sharded, origin = value.sharded(spec_on(port.value, port.site)), Origin(path, "output")
            nodes.append(Node(ops.CONSTRAINT, (value,), (sharded,), origin, place=port.site))
            value = sharded
        outputs.append(Port(value, path, port.role, place=port.site, on_host=port.value.on_host))
    graph = prune(substituted(Graph(tuple(inputs), tuple(nodes), tuple(outputs)), renamed))
    runner = Program(Source(assign_devices(graph, params[0].context))).compile()
    given = zip(params, runner.plan.inputs, strict=True)
    arrays = runner([array._borrow(layout_at(port)) for array, port in given])
    return {
        path: NDArray._wrap(fitted(array, layout), layout)
        for path, array, layout in zip(ports, arrays, map(layout_at, ports.values()), strict=False)
    }
