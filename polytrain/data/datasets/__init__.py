"""Data sets that read a folder in one of the usual layouts."""
