"""What all recipes share: their base class, keys, splits, pictures and results."""
