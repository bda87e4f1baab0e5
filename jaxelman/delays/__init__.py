"""Delayed networks, with their solver, equilibria and characteristic roots."""
