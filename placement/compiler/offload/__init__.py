"""Offloading: what waits in the host's memory, and the copies that fetch it."""
