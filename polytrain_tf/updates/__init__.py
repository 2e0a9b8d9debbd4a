"""What turns gradients into an update."""
