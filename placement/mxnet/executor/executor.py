"""The executor: a placed symbol and its arrays, ready to run."""

from __future__ import annotations

import math
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NoReturn, Self

import jax
import numpy as np

from placement.cost import memory
from placement.cost.topology import TopologyLike
from placement.devices import Context, device_of, members
from placement.errors import (
    BadTypeError,
    BadValueError,
    GraphError,
    ShapeError,
    did_you_mean,
    listed,
)
from placement.ir.graph import Role
from placement.ir.jax_internals import trace_settings
from placement.ir.sharding import bytes_on
from placement.mxnet.executor.model import SymbolModel, optional_dict
from placement.mxnet.executor.sharding import shard_arrays
from placement.mxnet.executor.stepper import Pass, Stepper
from placement.mxnet.executor.tap import Tap
from placement.mxnet.ndarray.array import NDArray, as_device_array
from placement.mxnet.ndarray.storage import write_together
from placement.mxnet.symbol.lowering import Slot
from placement.mxnet.symbol.split_weights import SplitWeights
from placement.program import Program
from placement.report.report import Report

_UNBOUND = (memory.Kind.ACTIVATIONS, memory.Kind.COPIES, memory.Kind.GRADIENTS)


class NoSuchArrayError(BadValueError, KeyError):
    """An executor has no array of that name."""

    __str__ = BadValueError.__str__  # A KeyError would quote its message.


class BoundArrays(dict[str, Any]):
    """An executor's arrays by name. Assigning to a name writes into its array."""

    def __init__(self, label: str, arrays: Mapping[str, NDArray | None]) -> None:
        super().__init__(arrays)
        self._label = label

    def __missing__(self, name: str) -> NoReturn:
        known = [key for key, array in self.items() if array is not None]
        raise NoSuchArrayError(
            f"There is no array for {name!r} in {self._label}, only for {listed(known)}."
            + did_you_mean(str(name), known)
        )

    def __setitem__(self, name: str, value: Any) -> None:
        if value is None or value is not self.get(name):  # `arrays[name] += x` has written already.
            _write_all([(self, {name: value})])

    def update(self, *others: Any, **values: Any) -> None:
        """Write all the values, or none if one of them does not fit."""
        _write_all([(self, dict(*others, **values))])

    def __ior__(self, other: Any) -> Self:  # type: ignore[override, misc]
        self.update(other)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (list(self.items()),)


def _write_all(batches: Sequence[tuple[BoundArrays, Mapping[str, Any]]]) -> None:
    """Write all the values into the arrays of their names, or none if one does not fit."""
    writes = []
    for arrays, given in batches:
        for name, value in given.items():
            if (array := arrays[name]) is None:
                arrays.__missing__(name)
            writes.append((array, as_device_array(value, array, repr(name))))
    write_together(writes)


class Executor:
    """A symbol bound to devices and arrays. `Symbol.bind` and `Symbol.simple_bind` make one.

    Calls return as soon as the work is dispatched; reading an array waits for it. An executor is
    for one thread at a time, and executors on different threads are independent.

    Attributes:
        outputs: The results of the last `forward`. The next one overwrites them.
        arg_arrays, grad_arrays, aux_arrays: In the order of `list_arguments()` and
            `list_auxiliary_states()`, with `None` for a gradient that is not wanted.
        arg_dict, grad_dict, aux_dict: The same by name.
    """

    def __init__(
        self,
        model: SymbolModel,
        arrays: Mapping[str, NDArray],
        gradients: Mapping[str, NDArray],
        outputs: Sequence[NDArray] = (),
    ) -> None:
        placement = model.placement
        places = {*placement.variables.values(), *placement.operators.values()}
        for device in sorted(device for place in places for device in members(place)):
            device_of(device)  # A missing device is an error now, not at the first step.
        self._model = model
        self.arg_dict = BoundArrays("arg_dict", {name: arrays[name] for name in model.arguments})
        self.grad_dict = BoundArrays(
            "grad_dict", {name: gradients.get(name) for name in model.arguments}
        )
        self.aux_dict = BoundArrays("aux_dict", {name: arrays[name] for name in model.states})
        self.arg_arrays: list[NDArray] = list(self.arg_dict.values())
        self.grad_arrays: list[NDArray | None] = list(self.grad_dict.values())
        self.aux_arrays: list[NDArray] = list(self.aux_dict.values())
        self.outputs: list[NDArray] = [
            NDArray._blank(model.types[h].shape, model.types[h].dtype, model.device_of(h))
            for h in model.heads
        ]
        for number, (lent, own) in enumerate(zip(outputs, self.outputs, strict=False)):
            if own.size <= lent.size:
                self.outputs[number] = lent._prefix(own.shape)
        self._slots: dict[Any, NDArray] = {
            **{(Slot.VARIABLE, name): array for name, array in arrays.items()},
            **{(Slot.GRADIENT, name): array for name, array in gradients.items()},
            **{(Slot.OUTPUT, number): array for number, array in enumerate(self.outputs)},
        }
        self._trained = [i for i, name in enumerate(model.variables) if name in model.grad_req]
        self._steppers: dict[Hashable, Stepper] = {}
        self._tap: Tap | None = None
        # The last forward pass: its mode, what it started from, and its values until that is used.
        self._was_training = False
        self._start: list[Any] | None = None
        self._pass: tuple[Stepper, Pass] | None = None
        self._ran_apart = False
        # Planning now makes a model that cannot be planned fail at bind.
        shard_arrays(model, self._slots)

    @property
    def output_dict(self) -> dict[str, NDArray]:
        """The outputs by name."""
        return named_outputs([head.name for head in self._model.heads], self.outputs)

    def forward(self, /, is_train: bool = False, **inputs: Any) -> list[NDArray]:
        """Compute the outputs, after copying `inputs` into the arguments of those names.

        With `is_train`, dropout is on, and BatchNorm uses the batch and updates its states.
        """
        is_train = _flag(is_train, "is_train", "inputs by name, as in forward(data=x)")
        if inputs:
            _write_all([(self.arg_dict, inputs)])
        has_gradients = bool(self._model.grad_req)
        stepper = self._stepper(is_train, is_train and has_gradients, apart=True)
        self._start = self._pass = None
        start = stepper.read()
        run = stepper.forward(start)
        if self._tap:
            self._tap.show(is_train, start)
        if has_gradients:
            self._was_training, self._start = is_train, start
            self._pass = (stepper, run) if is_train else None
        return self.outputs

    def backward(self, out_grads: Any = None, is_train: bool = True) -> None:
        """Compute the gradients, at the arguments that the last `forward` saw.

        Args:
            out_grads: The outputs' gradients, from any device: an array, a list or a dict by
                name. Loss heads need none.
            is_train: Accepted as in MXNet. The gradients are always those of the function that
                `forward` computed, in the mode that it ran in.
        """
        if not self._model.grad_req:
            return
        if self._start is None:
            raise GraphError("backward() needs a forward pass; call forward(is_train=True) first.")
        # JAX's settings may have changed since, and with them the plan.
        stepper, run = self._pass or (self._stepper(self._was_training, True, apart=True), None)
        head_gradients = self._head_gradients(out_grads, stepper)
        self._pass = None
        if run is None:
            run = stepper.forward(self._remembered(), commit=False)
        stepper.backward(run, head_gradients)
        self._ran_apart = True
        if self._tap and self._tap.with_gradients:
            self._tap.show_gradients(self._was_training, self._remembered(), head_gradients)
        self._remember_weakly(self._start)

    def forward_backward(self, /, out_grads: Any = None, **inputs: Any) -> list[NDArray]:
        """One training pass: `forward(is_train=True, **inputs)`, then `backward(out_grads)`.

        With micro-batches, this is the call that follows the schedule. Apart, they run as GPipe.
        """
        if not self._model.grad_req:
            return self.forward(True, **inputs)
        stepper = self._stepper(True, True)
        head_gradients = self._head_gradients(out_grads, stepper)
        if inputs:
            _write_all([(self.arg_dict, inputs)])
        self._start = self._pass = None
        start = stepper.read()
        stepper.both(start, head_gradients)
        self._ran_apart = False
        if self._tap:
            self._tap.show(True, start)
            if self._tap.with_gradients:
                self._tap.show_gradients(True, start, head_gradients)
        self._was_training = True
        self._remember_weakly(start)
        return self.outputs

    def copy_params_from(
        self,
        arg_params: Mapping[str, Any],
        aux_params: Mapping[str, Any] | None = None,
        allow_extra_params: bool = False,
    ) -> None:
        """Copy arrays, from any device, into the arguments and states of those names.

        The weight of a split layer may be given whole.
        """
        weights = SplitWeights(self._model.heads)
        arg_params = weights.split(optional_dict(arg_params, "arg_params"), self.arg_dict)
        batches = []
        for arrays, params, what in (
            (self.arg_dict, arg_params, "arg_params"),
            (self.aux_dict, aux_params, "aux_params"),
        ):
            given = optional_dict(params, what)
            # Taken for extras, all the arrays of a checkpoint would be skipped without a word.
            for name in given:
                if name not in arrays and str(name).startswith(("arg:", "aux:")):
                    raise BadValueError(
                        f"{what} has the key {name!r}, as a checkpoint file spells it; expected "
                        f"{name[4:]!r}. Drop the prefixes, and give the 'arg:' arrays as "
                        "arg_params and the 'aux:' arrays as aux_params."
                    )
            if allow_extra_params:
                given = {name: value for name, value in given.items() if name in arrays}
            batches.append((arrays, given))
        _write_all(batches)

    def reshape(
        self, partial_shaping: bool = False, allow_up_sizing: bool = False, **shapes: Sequence[int]
    ) -> Executor:
        """An executor for other input shapes, with the same placement and the same storage.

        Args:
            partial_shaping: Allow arguments that are not named here to change shape too.
            allow_up_sizing: Allow an argument to grow, in which case it gets a new array.
        """
        _flag(partial_shaping, "partial_shaping", "shapes by name, as in reshape(data=(8, 3))")
        old = self._model
        model = old.reshaped(shapes)

        def resized(name: str, array: NDArray) -> NDArray:
            shape = model.variables[name].shape
            if shape == array.shape:
                return array
            change = f"reshape would change {name!r} from {array.shape} to {shape}"
            if name not in shapes and not partial_shaping:
                raise ShapeError(f"{change}. Name it too, or pass partial_shaping=True.")
            if math.prod(shape) <= array.size:
                return array._prefix(shape)
            if not allow_up_sizing:
                raise ShapeError(f"{change}, which needs a new array. Pass allow_up_sizing=True.")
            return NDArray._blank(shape, array.dtype, array.context)

        arrays = {name: resized(name, self._slots[Slot.VARIABLE, name]) for name in old.variables}
        gradients = {name: resized(name, self.grad_dict[name]) for name in old.grad_req}
        return Executor(model, arrays, gradients, self.outputs)

    def report(self, topology: TopologyLike | None = None) -> Report:
        """What a step costs: forward and backward if any gradient is wanted, or else inference.

        If the passes were last run apart, it is of their plan, which has GPipe's order.
        """
        return self._model.main_program(self._ran_apart).report(topology)

    def set_monitor_callback(
        self, callback: Callable[[str, NDArray], object] | None, monitor_all: bool = False
    ) -> None:
        """After each forward pass, call `callback(name, array)` with every operator's outputs.

        With `monitor_all`, their inputs are shown too. This runs the pass a second time, which
        the report does not count. `None` stops it.
        """
        self._tap = None if callback is None else Tap(self._model, callback, monitor_all)

    def debug_str(self) -> str:
        """The plan of a step, instruction by instruction, with devices and sizes.

        It ends as MXNet's does, with the sum of the devices' peaks, less the bound arrays.
        """
        plan = self._model.main_program(self._ran_apart).prepare()
        # The gradients' arrays are bound too, but those in flight are not.
        held: Counter[Context] = Counter()
        for port in plan.outputs:
            if port.role is Role.GRADIENT and port.mirror_of is None:
                held.subtract(dict.fromkeys(members(port.site), bytes_on(port.value, port.site)))
        peaks: Counter[Context] = Counter()
        for change in memory.changes(plan):
            if change.kind in _UNBOUND:
                held[change.device] += change.nbytes
                peaks[change.device] = max(peaks[change.device], held[change.device])
        megabytes = peaks.total() >> 20
        return f"{plan}\nTotal {megabytes} MB allocated\nTotal 0 TempSpace resource requested\n"

    def _replan(self, model: SymbolModel, arrays: Mapping[Any, NDArray]) -> None:
        """Go on with this model, which also reads these arrays, by slot."""
        self._slots.update(arrays)
        shard_arrays(model, self._slots)
        self._model, self._steppers, self._pass = model, {}, None

    def _update(self, rates: Sequence[float], count: Callable[[], None]) -> None:
        """Update the parameters from the gradient arrays, and call `count`: both, or neither."""
        self._pass = None
        if self._start and not isinstance(self._start[self._trained[0]], weakref.ref):
            self._remember_weakly(self._start)
        self._stepper(True, True).update(rates, count)

    def _remember_weakly(self, start: list[Any]) -> None:
        """Allow another backward pass, without keeping the old weights alive through an update."""
        self._start = start
        for index in self._trained:
            if not isinstance(start[index], weakref.ref):
                start[index] = weakref.ref(start[index])

    def _stepper(self, is_train: bool, with_gradients: bool, apart: bool = False) -> Stepper:
        mode = is_train, with_gradients, apart and self._model.options.microbatches > 1
        key = mode, trace_settings()
        if (stepper := self._steppers.get(key)) is None:
            stepper = self._steppers[key] = Stepper(self._model.program(*mode), self._slots)
        return stepper

    def _remembered(self) -> list[Any]:
        assert self._start is not None
        start = [each() if isinstance(each, weakref.ref) else each for each in self._start]
        names = list(self._model.variables)
        if changed := [names[index] for index in self._trained if start[index] is None]:
            raise GraphError(
                f"The last forward pass has had its backward pass or update, and {listed(changed)} "
                "changed since. Call forward(is_train=True) again."
            )
        return start

    def _head_gradients(self, out_grads: Any, stepper: Stepper) -> dict[int, jax.Array]:
        if out_grads is None and not stepper.heads:
            return {}
        names = [head.name for head in self._model.heads]
        if isinstance(out_grads, Mapping):
            if unknown := [name for name in out_grads if name not in names]:
                raise BadValueError(f"out_grads has {listed(unknown)}; expected {listed(names)}.")
            out_grads = [out_grads.get(name) for name in names]
        elif not isinstance(out_grads, list | tuple):
            out_grads = [out_grads]
        if len(out_grads) > len(names):
            raise BadValueError(
                f"out_grads has {len(out_grads)} arrays; expected one for each of {listed(names)}."
            )
        given = {number: value for number, value in enumerate(out_grads) if value is not None}
        if missing := [names[number] for number in stepper.heads if number not in given]:
            raise GraphError(
                f"backward() needs the gradient of {listed(missing)}, since that is not a loss. "
                "Pass out_grads, or wrap the output in MakeLoss or BlockGrad."
            )
        return {
            number: as_device_array(
                value, self.outputs[number], f"The gradient of {names[number]!r}"
            )
            for number, value in given.items()
        }


def named_outputs(names: Sequence[str], outputs: Sequence[NDArray]) -> dict[str, NDArray]:
    """The outputs under these names, which must be distinct."""
    if len(set(names)) < len(names):
        raise BadValueError(
            f"The outputs {listed(names)} do not have distinct names; use `outputs`, a list."
        )
    return BoundArrays("output_dict", dict(zip(names, outputs, strict=True)))


def program_of(executor: Executor) -> Program:
    """That of the executor's step, for the package's own tools."""
    return executor._model.main_program()


def _flag(given: Any, name: str, instead: str) -> bool:
    """A switch that comes first, where a user may well put something else by mistake."""
    if given is not None and not isinstance(given, (int, np.integer, np.bool_)):
        raise BadTypeError(
            f"{name} has type {type(given).__name__}; expected True or False. Give {instead}."
        )
    return bool(given)
