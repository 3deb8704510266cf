"""Pass: give every process of a plan a copy of the outputs that its script goes on to read."""

import dataclasses

from placement.graph.ir import Graph


def announce_outputs(graph: Graph) -> Graph:
    """The graph with a mirror of each announced output on each other process's first device."""
    devices = {*graph.devices.values(), *(port.device for port in graph.outputs if port.device)}
    firsts = {device.process: device for device in sorted(devices, reverse=True)}
    mirrors = [
        port._replace(device=device, mirror_of=position)
        for position, port in enumerate(graph.outputs)
        if port.announced
        for process, device in sorted(firsts.items())
        if process != (port.device or graph.devices[port.value]).process
    ]
    return dataclasses.replace(graph, outputs=(*graph.outputs, *mirrors)) if mirrors else graph
