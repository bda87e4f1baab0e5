"""What a network does: its orbits, attractors, runs and equilibria, and their stability."""
