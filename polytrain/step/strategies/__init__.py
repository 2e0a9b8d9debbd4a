"""What a strategy must and may do, its defaults, and how a Trainer gets one."""
