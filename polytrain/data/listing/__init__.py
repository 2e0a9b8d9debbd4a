"""Which files are samples, and which split each belongs to."""
