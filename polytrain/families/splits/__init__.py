"""The split that a run records, and that later commands keep to."""
