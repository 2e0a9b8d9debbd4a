"""The trackers that report to a service."""
