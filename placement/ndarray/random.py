"""Random arrays, and the seed of every random draw."""

from placement.core.random import seed
from placement.ndarray._sampling import normal, uniform

__all__ = ["normal", "seed", "uniform"]
