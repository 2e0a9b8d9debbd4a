"""The addresses and ports at which a job's processes listen."""
