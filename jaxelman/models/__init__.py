"""The equations of every discrete and delayed network, and their activations."""
