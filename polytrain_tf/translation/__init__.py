"""Runs graphs that were captured from torch: a table of operators, and the model that trains through it."""
