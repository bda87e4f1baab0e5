"""Networks from other libraries: equinox cells, and the recurrent layers of PyTorch."""
