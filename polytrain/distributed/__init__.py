"""Several processes as one run: how they are started, find each other, and fail together."""
