"""Compiling a plan's segments and running it on devices."""
