"""Equilibria of delayed networks and their bifurcations, as kinds of solution."""
