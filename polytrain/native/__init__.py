"""Models and optimizers that were written for a framework, and are used as they are."""
