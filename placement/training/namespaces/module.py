"""Training and running a symbol, also called `mod`."""

from placement.training.module import Module

__all__ = ["Module"]
