"""Writes a trained model as a file that needs no polytrain."""
