"""A module for each command. Its `main` is what handover.py calls."""
