"""The mutable array, and array files."""
