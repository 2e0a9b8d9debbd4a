"""What a checkpoint holds, and where checkpoints are stored."""
