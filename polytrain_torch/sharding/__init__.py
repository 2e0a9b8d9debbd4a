"""The parts of the FSDP strategy."""
