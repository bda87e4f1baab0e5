"""The fixed points and slow points of a discrete network under a constant input."""
