"""Whole tasks, built on the solvers."""
