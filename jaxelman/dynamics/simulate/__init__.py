"""How does a delayed network move? The integration of its equations."""
