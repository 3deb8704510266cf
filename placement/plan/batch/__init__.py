"""Splitting the batch, for replicas and micro-batches alike."""
