"""Model files, plots and the command line."""
