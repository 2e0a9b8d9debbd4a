"""A run's folder, and the files that say what the run is."""
