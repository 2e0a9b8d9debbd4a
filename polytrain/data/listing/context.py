"""What a reader is told beside its own arguments."""


class DataContext:
    """What a recipe's keys say about how files are to be read."""
