"""How far the frequency of an input may move in one step, so that no resonance is stepped over.

A narrow resonance can leave almost no trace in the response a step away, but it is still a pole of
the network whose slopes are the averages over the curve. With `D(w)` the matrix of that network's
equations for one harmonic, the eigenvalues of `D⁻¹ D'` are about one over the distances from w to
the poles, however weakly each is driven.
"""

import numpy as np

from ...oscillations.collocation import Linearisation
from ...oscillations.equations import Symbols

# A harmonic that is weaker than this, beside the strongest, is not watched. Nor is one of higher
# order: their resonances are too many, and the path follower still sees those that matter.
_WEAKEST_WATCHED, _HIGHEST_WATCHED = 1e-3, 5
# The norm of a power gives the spectral radius well enough, and far sooner than `eigvals`.
_SQUARINGS = 3


def distance_to_resonance(linear: Linearisation) -> float:
    """The change of frequency that would take one of the curve's harmonics to the nearest pole."""
    curve, units = linear.curve, linear.units
    strengths = abs(curve.coefficients[1:] / units).max(1)
    watched = 1 + np.flatnonzero(strengths[:_HIGHEST_WATCHED] > _WEAKEST_WATCHED * strengths.max())
    watched, slopes = np.union1d(watched, [1]), linear.slopes.mean(0)
    eye = np.eye(len(units))

    (own, links) = linear.symbols
    own_change, links_change = Symbols.by_frequency(linear.collocation.coupling, curve)
    matrices = own[watched, :, None] * eye - (slopes if links is None else links[watched] * slopes)
    changes = own_change[watched, :, None] * eye
    if links_change is not None:
        changes = changes - links_change[watched] * slopes
    # The added term keeps an exact resonance from raising an error.
    powers = np.linalg.solve(matrices + 1e-15j * eye, changes) * units / units[:, None]
    for _ in range(_SQUARINGS):
        powers = powers @ powers
    return abs(powers).max() ** (-1 / 2**_SQUARINGS)
