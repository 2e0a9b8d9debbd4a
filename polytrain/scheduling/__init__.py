"""The learning rates and the phase of each step."""
