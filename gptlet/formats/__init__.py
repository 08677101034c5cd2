"""Models on disk. Internal."""
