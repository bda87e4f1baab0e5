"""Sweeps: what each of very many networks does."""
