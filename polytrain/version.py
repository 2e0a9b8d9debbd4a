"""The version of polytrain."""

__version__ = "0.2.0"
