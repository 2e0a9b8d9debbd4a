"""The parts of a training step on torch."""
