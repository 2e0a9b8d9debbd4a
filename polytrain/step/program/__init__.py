"""All that a strategy needs to know to build a model and take its steps."""

from polytrain.step.program.program import CUDA_GRAPHS, Program

__all__ = ["CUDA_GRAPHS", "Program"]
