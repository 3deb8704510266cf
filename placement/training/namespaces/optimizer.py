"""MXNet's optimisers. Any optax transformation can stand in for one."""

from placement.training.optimizers import Optimizer
from placement.training.rules import (
    NAG,
    SGD,
    AdaDelta,
    AdaGrad,
    Adam,
    RMSProp,
    create,
)
from placement.training.updater import get_updater

__all__ = [
    "NAG",
    "SGD",
    "AdaDelta",
    "AdaGrad",
    "Adam",
    "Optimizer",
    "RMSProp",
    "create",
    "get_updater",
]
