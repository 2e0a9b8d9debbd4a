"""CUDA graphs, for the core's guard."""
