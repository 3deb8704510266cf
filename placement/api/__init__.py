"""Entry points that serve both front ends."""
