"""From settings to a run folder. Start reading at loop.py. Internal."""
