"""One training step: what a strategy is told, what it must do, and the algorithm that all strategies share."""
