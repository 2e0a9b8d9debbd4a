"""Turns arrays, data sets and loaders into the batches of each replica."""
