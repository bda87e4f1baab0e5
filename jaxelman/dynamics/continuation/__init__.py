"""How a solution changes with parameters, and where it bifurcates."""
