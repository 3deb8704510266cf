"""An optimiser's update as a graph: for a module, for `auto_place`, and for one array at a time."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from placement.errors import BadTypeError, BadValueError, GraphError, ShapeError, did_you_mean
from placement.ir import jax_internals
from placement.ir.evaluate import evaluate
from placement.ir.graph import TensorType
from placement.mxnet.ndarray.array import NDArray, as_device_array
from placement.mxnet.ndarray.layout import (
    Layout,
    Shards,
    fitted,
    is_on_host,
    laid_out,
    on_devices,
    sharding,
)
from placement.mxnet.ndarray.storage import eagerly
from placement.mxnet.optimizer.base import Optax, Optimizer
from placement.mxnet.optimizer.rules import create
from placement.runtime.failures import can_fail_late, wait_for
from placement.util.system import uninterrupted

_RATE = TensorType((), np.dtype(np.float32))
_NAME = "weight"  # One name for every array, so that those of one shape share a compiled update.


class Update:
    """An optimiser as it is set now, traced for some parameters.

    Attributes:
        paths: The names of the state's arrays, such as `fc_weight/momentum/trace`.
        init: The graph from the parameters to the first state.
        step: The graph from the parameters, their gradients, the state and then the `rates`, to
            the new parameters and the new state.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        params: Mapping[str, TensorType],
        indices: Mapping[str, Any] | None = None,
    ) -> None:
        """`indices` are the optimiser's for these names, if it does not know the names."""
        self.names = list(params)
        self._tree: Any
        self._optimizer, self._settings = optimizer, _settings(optimizer)
        indices = indices or {name: index for index, name in optimizer.idx2name.items()}
        self._factors = {name: optimizer._factors(indices.get(name, name)) for name in params}
        self._rates = [] if isinstance(optimizer, Optax) else ["learning_rate"]
        types = list(params.values())
        with jax.enable_x64(any(kind.dtype.itemsize == 8 for kind in types)):
            self.init = jax_internals.trace(self._initial, types, self.names)
            states = [port.value.type._replace(weak=False) for port in self.init.outputs]
            names = [*self.names, *self.names, *["optimizer state"] * len(states), *self._rates]
            inputs = [*types, *types, *states, *[_RATE] * len(self._rates)]
            self.step = jax_internals.trace(self._stepped, inputs, names)

    def is_current(self) -> bool:
        """Whether the optimiser and JAX are still set as they were. The rate may change freely."""
        return _settings(self._optimizer) == self._settings

    def rates(self, num_update: int, own_updates: int) -> list[float]:
        """What `step` is fed last. A transformation has its own rate, and gets none."""
        return [self._optimizer._rate(num_update, own_updates) for _ in self._rates]

    def _initial(self, *params: Any) -> list[Any]:
        leaves, self._tree = jax.tree.flatten_with_path(self._optimizer._init(self._named(params)))
        self.paths = [jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in leaves]
        return [jax.lax.convert_element_type(x, jax.typeof(x).dtype) for _, x in leaves]

    def _stepped(self, *arrays: Any) -> list[Any]:
        count = len(self.names)
        end = 2 * count + len(self.paths)
        old = (*arrays[:count], *arrays[2 * count : end])
        new, state = self._optimizer._step(
            self._named(arrays[:count]),
            self._named(arrays[count : 2 * count]),
            self._tree.unflatten(old[count:]),
            arrays[end] if self._rates else None,
            self._factors,
        )
        results = [*(new[name] for name in self.names), *jax.tree.leaves(state)]
        if [np.shape(array) for array in results] != [array.shape for array in old]:
            raise GraphError("The optimiser's update changes the shapes of its arrays.")
        # A float32 learning rate widens a float16 weight, which must be stored as it was.
        return [jax.lax.convert_element_type(a, b.dtype) for a, b in zip(results, old, strict=True)]

    def _named(self, arrays: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.names, arrays, strict=True))


def _settings(optimizer: Optimizer) -> list[Any]:
    return [*optimizer._settings(), jax_internals.trace_settings()]


def as_optimizer(given: Any) -> Optimizer:
    """An optimiser as it is, or one for a name or an optax transformation."""
    return given if isinstance(given, Optimizer) else create(given)


def check_factors(optimizer: Optimizer, arguments: Collection[str]) -> None:
    """Refuse a factor on the rate or the decay for a name that is not among the arguments."""
    known = {*arguments, *optimizer.idx2name, *optimizer._wholes.values()}
    for kind, given in (("lr_mult", optimizer.lr_mult), ("wd_mult", optimizer.wd_mult)):
        for key in given:
            if key not in known:
                raise BadValueError(
                    f"The optimiser has a {kind} for {key!r}, which is not a parameter."
                    + did_you_mean(str(key), optimizer.idx2name.values())
                )


class _ArrayUpdate(Update):
    """The update of one array, compiled for whichever device that is on."""

    def __init__(self, optimizer: Optimizer, kind: TensorType, index: Any) -> None:
        super().__init__(optimizer, {_NAME: kind}, {_NAME: index})
        self._compiled = jax.jit(functools.partial(evaluate, self.step), keep_unused=True)
        self._must_wait = can_fail_late(self.step)

    def state(self, weight: NDArray, kept: Mapping[str, NDArray]) -> list[jax.Array]:
        """The state's arrays. A setting may add one or drop one, as momentum does."""
        if all(path in kept for path in self.paths):
            return [kept[path]._fetched() for path in self.paths]
        shapes = (port.value.type.shape for port in self.init.outputs)
        beside = [sharding(on_devices(_beside(weight, shape))) for shape in shapes]
        new = jax.jit(functools.partial(evaluate, self.init), out_shardings=beside)(
            weight._fetched()
        )
        return [
            kept[p]._fetched() if p in kept else x for p, x in zip(self.paths, new, strict=True)
        ]

    def __call__(self, *inputs: Any) -> list[jax.Array]:
        results: list[jax.Array] = self._compiled(*inputs)
        wait_for(results if self._must_wait else ())
        return results


def _beside(weight: NDArray, shape: Sequence[int]) -> Layout:
    """The layout for an array of a weight's state. It is sharded only if it has the same shape."""
    layout = weight._layout
    if isinstance(layout, Shards) and shape != weight.shape:
        return layout._replace(spec=((),) * len(shape))
    return layout


class Updater:
    """Called as `updater(index, grad, weight)`, it updates `weight` in place, on its device.

    It keeps a state for each index, which is any number or name that stands for the parameter.
    """

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = as_optimizer(optimizer)
        self._states: dict[Any, dict[str, NDArray]] = {}
        self._shapes: dict[Any, tuple[int, ...]] = {}
        self._counts: dict[Any, int] = {}

    def __call__(self, index: Any, grad: NDArray, weight: NDArray) -> None:
        if not isinstance(weight, NDArray) or grad is None:
            raise BadTypeError(
                f"The updater got a {type(grad).__name__} and a {type(weight).__name__} for "
                f"{index!r}; expected a gradient and then its weight, as NDArrays."
            )
        gradient = as_device_array(grad, weight, f"The gradient of {index!r}")
        if self._shapes.setdefault(index, weight.shape) != weight.shape:
            raise ShapeError(
                f"The index {index!r} was used for a weight of shape {self._shapes[index]}, and "
                f"now for one of {weight.shape}. Give each weight its own index."
            )
        optimizer, update = self.optimizer, self._update(index, weight)
        count = self._counts.get(index, optimizer.begin_num_update) + 1
        num_update = max(optimizer.num_update, count)
        rates = map(np.float32, update.rates(num_update, count))
        if is_on_host(weight._layout):
            gradient = laid_out(gradient, on_devices(weight._layout))
        with eagerly():
            state = update.state(weight, self._states.get(index, {}))
            value, *state = update(weight._fetched(), gradient, *state, *rates)
        layouts = [_beside(weight, each.shape) for each in state]
        arrays = list(map(NDArray._wrap, map(fitted, state, layouts), layouts))
        with uninterrupted():
            weight._write(value)
            self._states[index] = dict(zip(update.paths, arrays, strict=True))
            self._counts[index], optimizer.num_update = count, num_update

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_updates"}

    @functools.cached_property
    def _updates(self) -> dict[Any, _ArrayUpdate]:
        return {}

    def _update(self, index: Any, weight: NDArray) -> _ArrayUpdate:
        kind = TensorType(weight.shape, weight.dtype)
        key = kind, self.optimizer._factors(index), jax_internals.trace_settings()
        if key not in self._updates or not self._updates[key].is_current():
            self._updates[key] = _ArrayUpdate(self.optimizer, kind, index)
        return self._updates[key]


def get_updater(optimizer: Any) -> Updater:
    """An updater for an optimiser or an optax transformation."""
    return Updater(optimizer)
