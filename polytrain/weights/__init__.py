"""Loads weights from a run, a file or a hub into a model."""
