"""Small helpers that know nothing of training: trees of arrays, durations, seeds, signals and lazy imports."""
