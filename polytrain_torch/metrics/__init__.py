"""The metrics of torchmetrics, for models on any backend."""
