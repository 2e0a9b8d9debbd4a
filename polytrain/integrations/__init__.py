"""Outside services, which reach a run through its public hooks and trackers."""
