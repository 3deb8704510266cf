"""Holding an executor's arrays as its step reads and writes them."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from placement.devices import Context, members
from placement.ir.graph import Role
from placement.ir.sharding import bytes_on
from placement.mxnet.executor.model import SymbolModel
from placement.mxnet.ndarray.array import NDArray
from placement.mxnet.ndarray.layout import Shards, is_on_host, layout_at, on_devices
from placement.mxnet.symbol.lowering import Slot


def shard_arrays(model: SymbolModel, arrays: Mapping[Any, NDArray]) -> None:
    """Plan the model's step, and shard those of the arrays, by slot, that it has on meshes.

    One that is sharded already stays as it is, and every program of the model follows it. Only an
    update changes that, for gradients, which it may want sharded as the optimiser's state is.
    Each array also goes to the memory that the step chose for it, where other programs leave it.
    """
    model.shards = _shards(model, arrays)
    model.on_host = {slot: True for slot, array in arrays.items() if is_on_host(array._layout)}
    plan = model.main_program().prepare()
    updates = any(port.role is Role.PARAMETER for port in plan.outputs)
    for port in (*plan.inputs, *plan.outputs):
        if port.slot in arrays and port.mirror_of is None:
            array, layout = arrays[port.slot], layout_at(port)
            may_change = not isinstance(array._layout, Shards) or (
                updates and port.role is Role.GRADIENT
            )
            if is_on_host(layout) != is_on_host(array._layout) or (
                may_change and isinstance(layout, Shards)
            ):
                array._lay_out(layout)
    model.shards = _shards(model, arrays)
    model.on_host = {slot: is_on_host(array._layout) for slot, array in arrays.items()}
    model.training_bytes = held = Counter[Context]()
    for port in plan.outputs:
        if port.role in (Role.GRADIENT, Role.OPTIMIZER) and not port.value.on_host:
            held.update(dict.fromkeys(members(port.site), bytes_on(port.value, port.site)))


def _shards(model: SymbolModel, arrays: Mapping[Any, NDArray]) -> dict[str, Shards]:
    layouts = {name: on_devices(arrays[Slot.VARIABLE, name]._layout) for name in model.variables}
    return {name: layout for name, layout in layouts.items() if isinstance(layout, Shards)}
