"""Lyapunov exponents of delayed networks."""
