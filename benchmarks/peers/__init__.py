"""What polytrain is compared with."""
