"""Graphs of layers with delayed links: their wiring, one step, and a whole run."""
