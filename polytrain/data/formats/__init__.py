"""The formats in which labelling tools write boxes and masks."""
