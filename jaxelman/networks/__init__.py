"""Discrete-time networks."""
