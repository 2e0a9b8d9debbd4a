"""What `scripts/gpu-check` runs: pytest in several processes, each with a deadline."""
