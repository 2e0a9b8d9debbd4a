"""A graph is used only while it still is the program."""
