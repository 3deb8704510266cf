"""Automatic placement: a weighted graph in, an assignment out. `partition` is the way in."""
