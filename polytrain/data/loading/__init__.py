"""What all ways to read data share: batches, their collation, and the random generators that data draws from."""
