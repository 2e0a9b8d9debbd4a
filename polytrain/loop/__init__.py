"""One call of `fit`, `evaluate` or `predict`: what is due, what is logged, and how a run is resumed."""
