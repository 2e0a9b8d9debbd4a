"""A loss whose inside is not known sees the whole batch, and only the model's calls are split."""
