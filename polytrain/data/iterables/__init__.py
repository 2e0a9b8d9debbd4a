"""Loaders of ready batches, which the user brings."""
