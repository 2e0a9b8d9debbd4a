"""Writes SavedModel and LiteRT files."""
