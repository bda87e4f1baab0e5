"""Periodic orbits of anything with a `step`."""
