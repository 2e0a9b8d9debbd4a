"""One replica's training step, and the graphs that run it."""
