"""Model files: `formats` reads one, `entries` checks its values, and `models` builds from them."""
