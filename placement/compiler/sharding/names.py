"""Names for the values inside a loop, so that a collective there says which weight it is for."""

from collections.abc import Callable

from placement.compiler.sharding.dimensions import links
from placement.ir import ops
from placement.ir.graph import Node, Value

# What these make is still the tensor that they were given.
_SAME_TENSOR = frozenset(
    {"convert_element_type", "transpose", "reshape", "squeeze", "broadcast_in_dim"}
    | {ops.CONSTRAINT.name, ops.IDENTITY.name}
)


def names_within(node: Node, name_of: Callable[[Value], str]) -> dict[Value, str]:
    """A body's nameless inputs are called what they are outside it, and so are its gradients."""
    pairs = list(links(node))
    names: dict[Value, str] = {}
    for body in node.bodies:
        given = {port.value for port in body.inputs}
        sliced = set()
        for outer, inner, is_stack in pairs:
            if inner in given and not inner.name:
                names.setdefault(inner, name_of(outer))
                sliced.update([inner] * is_stack)
        for each in body.nodes:
            if each.op.name in _SAME_TENSOR and each.inputs[0] in sliced:
                names[each.outputs[0]] = names[each.inputs[0]]
                sliced.add(each.outputs[0])
        pending = [(v, name_of(outer)) for outer, v, _ in pairs if outer.is_gradient]
        while pending:
            value, name = pending.pop()
            if value not in names and (maker := body.producers.get(value)):
                names[value] = name
                if maker.op is ops.SUM or maker.op.name in _SAME_TENSOR:
                    pending += [(term, name) for term in maker.reads]
    return names
