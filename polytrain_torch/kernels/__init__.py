"""Kernels that are faster, smaller or more repeatable than torch's."""
