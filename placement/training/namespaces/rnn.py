"""Recurrent cells."""

from placement.training.cells import (
    BaseRNNCell,
    DropoutCell,
    GRUCell,
    LSTMCell,
    RNNCell,
    RNNParams,
    SequentialRNNCell,
)

__all__ = [
    "BaseRNNCell",
    "DropoutCell",
    "GRUCell",
    "LSTMCell",
    "RNNCell",
    "RNNParams",
    "SequentialRNNCell",
]
