"""Model files: `formats` and `tables` read one, `entries` checks it, and `models` builds it."""
