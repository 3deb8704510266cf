"""Looking at a symbol."""

from placement.training.summary import print_summary

__all__ = ["print_summary"]
