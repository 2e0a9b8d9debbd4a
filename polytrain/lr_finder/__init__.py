"""Sweeps the learning rate over a few steps, and then undoes them."""
