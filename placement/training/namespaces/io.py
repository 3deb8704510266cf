"""Iterators over batches of data."""

from placement.training.batches import DataBatch, DataDesc
from placement.training.iterators import DataIter, NDArrayIter, PrefetchingIter

__all__ = ["DataBatch", "DataDesc", "DataIter", "NDArrayIter", "PrefetchingIter"]
