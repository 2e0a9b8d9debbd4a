"""Decodes users' files: images, tables, JSON, YAML, NIfTI and TFRecords."""
