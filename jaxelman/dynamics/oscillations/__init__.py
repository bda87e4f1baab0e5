"""Closed curves with a real period, of discrete and delayed networks."""
