"""A run's folder, its records, and its answer to signals."""
