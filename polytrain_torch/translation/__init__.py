"""Captures torch's models and losses as graphs of plain data, which another backend runs."""
