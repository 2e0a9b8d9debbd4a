"""The version of polytrain."""

__version__ = "0.3.0"
