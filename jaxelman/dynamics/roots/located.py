"""Turn guesses into roots with multiplicities.

Schröder's iteration, `z + g'/g''` for `g = log f`, is Newton's method on f/f', so it converges
quadratically at multiple roots too. Limits that agree form a cluster. Cauchy's integrals of `g'`
and `z g'` on a small circle around it then give the number of roots there, and their mean.
"""

# pyright: reportAttributeAccessIssue=false
# NumPy's stubs deny `.real` and `.imag` to an array whose dtype they cannot infer.

import numpy as np
from jaxtyping import Float

from ...core.clusters import clusters, near_pairs
from .count import Characteristic, Numbers

# Roots closer than this, relative to their size, are one multiple root. Rounding alone splits a
# double root by about 1e-8.
RESOLUTION = 2e-7
_SCHRODER_STEPS = 25
# The nodes of the trapezoidal rule on a circle, none of them on the real axis.
_CIRCLE = np.exp(2j * np.pi * (np.arange(6) + 0.5) / 6)
# An integral further than this from a whole number counts no root.
_COUNT_ERROR = 0.2
# A cluster is integrated again once its radius has grown by this factor.
_REGROWN = 1.2
# Of the limits in one cell of a grid this many times finer than the resolution, one is kept.
_THINNING = 20


class LocatedRoots:
    """The roots of one function that have been located.

    Attributes:
        roots: Rightmost first, with both conjugates, and repeated by multiplicity.
    """

    def __init__(self, function: Characteristic):
        self.function = function
        self.roots = self._limits = self._unresolved = np.zeros(0, complex)
        # By the centre of a cluster: the radius at which it was integrated, and its roots.
        self._integrated: dict[complex, tuple[float, list[complex]]] = {}

    def refine(self, guesses: Numbers) -> None:
        """Add the roots to which these guesses lead."""
        limits = np.concatenate([self._limits, _schroder_limits(self.function, guesses)])
        self._limits, centres, radii = _upper_clusters(limits, self.function.unit)
        last_radii = np.array([self._integrated.get(z, (0.0, []))[0] for z in centres.tolist()])
        stale = radii >= _REGROWN * last_radii
        found = _roots_in_circles(self.function, centres[stale], radii[stale])
        for centre, radius, roots in zip(centres[stale].tolist(), radii[stale], found, strict=True):
            self._integrated[centre] = radius, roots
        upper = np.array([z for c in centres.tolist() for z in self._integrated[c][1]], complex)
        lower = upper[upper.imag != 0].conj()
        self.roots = rightmost_first(np.concatenate([upper, lower, self._unresolved]))

    def add_unresolved(self, roots: Numbers) -> None:
        """Add roots that were counted in a small region, but to which no iteration converges."""
        self._unresolved = np.concatenate([self._unresolved, roots])
        self.roots = rightmost_first(np.concatenate([self.roots, roots]))


def rightmost_first(roots: np.ndarray) -> Numbers:
    """Sort by falling real part. Of two conjugates, the upper one comes first."""
    roots = roots.astype(complex)
    return roots[np.lexsort((-roots.imag, abs(roots.imag), -roots.real))]


def _schroder_limits(function: Characteristic, z: Numbers) -> Numbers:
    """The limits of those iterations that converge."""
    limits = [z[:0]]
    for _ in range(_SCHRODER_STEPS):
        if not len(z):
            break
        samples = function.sample(z)
        on_root = samples.log.real == -np.inf
        step = np.where(on_root, 0, samples.first / samples.second)
        z = z + step
        converged = abs(step) < RESOLUTION / 8 * (abs(z) + function.unit)
        limits.append(z[converged])
        z = z[~converged & np.isfinite(z)]
    return np.concatenate(limits)


def _upper_clusters(
    limits: Numbers, unit: float
) -> tuple[Numbers, Numbers, Float[np.ndarray, " _"]]:
    """Cluster the limits and their conjugates, and keep the clusters on or above the real axis.

    Returns:
        Enough of the limits to form those clusters again, and the clusters' centres and radii.
    """
    limits = np.concatenate([limits, limits.conj()])
    reach = RESOLUTION * (abs(limits) + unit)
    pairs = near_pairs(np.column_stack([limits.real, limits.imag]), reach)
    firsts, labels = clusters(pairs, len(limits))
    centres, radii = limits[firsts], np.zeros(len(firsts))
    offsets = limits - centres[labels]
    np.maximum.at(radii, labels, abs(offsets) + reach / 2)
    is_upper = centres.imag > -radii

    cells = np.column_stack([labels, np.round(_THINNING * offsets / reach)])
    kept = np.sort(np.unique(cells, return_index=True, axis=0)[1])
    kept = kept[is_upper[labels[kept]]]
    return limits[kept], centres[is_upper], radii[is_upper]


def _roots_in_circles(
    function: Characteristic, centres: Numbers, radii: Float[np.ndarray, " _"]
) -> list[list[complex]]:
    """For each circle, the mean of its roots, repeated as often as it has roots."""
    offsets = radii[:, None] * _CIRCLE
    derivative = function.sample((centres[:, None] + offsets).ravel()).first.reshape(offsets.shape)
    number, moment = (offsets * derivative).mean(1), (offsets**2 * derivative).mean(1)
    whole = number.real.round()
    counts = np.where(abs(number - whole) < _COUNT_ERROR, whole, 0)
    means = np.where(counts > 1, centres + moment / number, centres)
    means = np.where(abs(means.imag) < radii, means.real, means)
    return [[mean] * int(count) for mean, count in zip(means, counts, strict=True)]
