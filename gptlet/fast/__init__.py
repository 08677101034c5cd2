"""Faster equals of the plain code, applied to a model from outside. Each steps aside if that code is edited."""
