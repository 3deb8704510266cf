"""How much further a model's batch could be split, so that no advice asks for more."""

import math
from typing import NamedTuple

from placement.compiler.batch.canonical import respell
from placement.compiler.batch.seeds import find_batch
from placement.compiler.driver import Source
from placement.compiler.simplify.dce import prune
from placement.devices import Mesh, Replicas
from placement.ir.sharding import DATA, FSDP, ways
from placement.options import MAX_MICROBATCHES


class Room(NamedTuple):
    """What the batch allows.

    Attributes:
        microbatches: The most that leave each replica, and each shard of a mesh, a row of each.
        obstacle: A sentence, if micro-batches cannot work as a pipeline.
    """

    microbatches: int
    obstacle: str = ""
    has_batch_norm: bool = False


def room_in_batch(source: Source) -> Room:
    """This follows the batch through the graph, so ask only when there is advice to give."""
    graph = respell(prune(source.graph))
    analysis, _ = find_batch(graph, source.batch, lambda node: True)
    if analysis is None:
        return Room(0, "No input has a batch to split into micro-batches.")
    places = set(graph.places.values())
    shards = (ways((DATA, FSDP), place.shape) for place in places if isinstance(place, Mesh))
    most = analysis.batch // math.gcd(math.lcm(*shards, analysis.grain), analysis.batch)
    for place in places:
        if isinstance(place, Replicas):
            most = min(most, int(analysis.batch * min(place.shares) / sum(place.shares) + 1e-9))
    reasons = (mixing.reason for mixing in analysis.mixing.values())
    obstacles = (f"Micro-batches would wait for each other, because {each}." for each in reasons)
    return Room(min(most, MAX_MICROBATCHES), next(obstacles, ""), bool(analysis.normalizers))
