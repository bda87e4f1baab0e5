"""Enclose the values and the slopes of any JAX function, from its jaxpr."""
