"""How does a run change with its arguments? The derivatives of `simulate`."""
