"""Branches of oscillations, forced or self-sustained, and the frequency response."""
