"""The derivatives of `simulate`. An array "moves" if it has a tangent, and is "still" if not."""
