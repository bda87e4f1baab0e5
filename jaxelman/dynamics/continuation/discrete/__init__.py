"""The orbits of discrete networks, as a kind of solution that can be followed."""
