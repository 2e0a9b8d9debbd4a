"""Finds and decodes users' files: images, tables, JSON, YAML, NIfTI and TFRecords."""
