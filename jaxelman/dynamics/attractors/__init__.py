"""Where do runs end up? Regimes, and the search for all orbits."""
