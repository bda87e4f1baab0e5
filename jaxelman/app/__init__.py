"""The command line, its reports, and plots."""

import lazy_loader

# The plots load on first use, as matplotlib is slow to import.
__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, submodules=["plot"])
