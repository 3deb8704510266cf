"""Checkpoints: a symbol file and a file of parameters."""

from placement.training.callbacks import BatchEndParam
from placement.training.checkpoints import load_checkpoint, save_checkpoint

__all__ = ["BatchEndParam", "load_checkpoint", "save_checkpoint"]
