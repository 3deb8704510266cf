"""A symbol as the units that `auto_place` lays out."""

from collections.abc import Mapping, Sequence

from placement.auto.units import (
    REST,
    Inputs,
    Realised,
    Stages,
    Units,
    named_groups,
    stand_ins_for,
    units_of,
)
from placement.devices import Place
from placement.errors import BadValueError
from placement.mxnet.executor.model import SymbolModel, optional_dict
from placement.mxnet.optimizer.update import Update, as_optimizer
from placement.mxnet.symbol.metadata import GROUP
from placement.mxnet.symbol.node import copy_graph, topological
from placement.mxnet.symbol.symbol import Symbol
from placement.options import Options
from placement.tags import GroupMap


@units_of.register
def symbol_units(net: Symbol, inputs: Inputs, groups_only: bool) -> Units:
    """Each untagged operator is a unit, with the untagged variables that it is first to read."""
    if inputs.args is not None:
        raise BadValueError("args is for JAX functions. For a symbol, give shapes.")
    shapes, dtypes = optional_dict(inputs.shapes, "shapes"), optional_dict(inputs.dtypes, "dtypes")
    grad_req = inputs.grad_req
    optimizer = None if inputs.optimizer is None else as_optimizer(inputs.optimizer)
    tagged = Symbol(copy_graph(net._heads))
    nodes = topological(tagged._heads)
    groups = list(dict.fromkeys(n.annotations[GROUP] for n in nodes if GROUP in n.annotations))
    first_readers = {
        n.name: n.annotations[GROUP] for n in nodes if not n.op and GROUP in n.annotations
    }
    for number, node in enumerate(() if groups_only else nodes):
        if node.op is not None:
            unit = node.annotations.setdefault(GROUP, f"\0{number}")
            for source, _ in node.inputs:
                if source.op is None:
                    source.annotations.setdefault(
                        GROUP, first_readers.setdefault(source.name, unit)
                    )

    def program(
        symbol: Symbol, devices: Mapping[str, Place], ctx: Place, options: Options
    ) -> SymbolModel:
        made = SymbolModel(symbol, GroupMap(devices, ctx), shapes, dtypes, grad_req, options)
        trained = {name: made.variables[name] for name in made.grad_req if name in made.parameters}
        return made.with_update(Update(optimizer, trained)) if optimizer and trained else made

    def realise(stages: Stages, places: Sequence[Place], ctx: Place, options: Options) -> Realised:
        names, group2ctx = named_groups(stages, places, groups)
        symbol = Symbol(copy_graph(tagged._heads))
        for node in topological(symbol._heads):
            if GROUP in node.annotations:
                (node.annotations[GROUP],) = names[node.annotations[GROUP]]
        made = program(symbol, group2ctx, ctx, options).main_program()
        return Realised(group2ctx, ctx, made, symbol=symbol)

    stand_ins = stand_ins_for(n.annotations[GROUP] for n in nodes if GROUP in n.annotations)
    mapped = {unit: device for unit, device in stand_ins.items() if unit != REST}
    spread = program(tagged, mapped, stand_ins[REST], Options()).main_program().source
    return Units(spread.graph, spread.batch, stand_ins, groups, realise)
