"""Finds the fastest way to run a Trainer on this machine, by timing its real step."""
