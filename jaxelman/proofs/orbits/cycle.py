"""The linear equations of a whole cycle, `d[k + 1] - J[k] d[k] = r[k]` with `d[N] = d[0]`.

Call their matrix L. Its smallest singular value does not shrink with N on a hyperbolic orbit,
stable or not, so a bound on it proves orbits that a product of Jacobians would lose. The bound
is proved by a Cholesky factorisation of `L Lᵀ` with a shifted diagonal, which is a band matrix.
A small L is inverted instead. That also sees that a slow unit, whose row of L is small, has a small
residual too.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.linalg
from jaxtyping import Float

from ...intervals.arithmetic import EPSILON, Interval, above, down, length_above
from ...intervals.matrix_bounds import (
    approximate_inverse,
    approximate_solve,
    block_diagonal,
    cholesky_slack,
    gram_bound,
    lengths_within,
    norm_bound,
)

# The most entries in the Jacobians of one cycle, N n².
MAX_ENTRIES = 20_000_000
# Inverse iteration estimates the least eigenvalue of L Lᵀ from above. These shares of the estimate
# are then tried in turn as lower bounds.
_INVERSE_ITERATIONS, _SHARES_TRIED = 8, np.array([0.7, 0.2, 0.01])
# Shooting loses this factor in accuracy where a product of Jacobians grows so large.
_MOST_GROWTH = 1e3
# A dense inverse with this many rows takes a tenth of a second.
_MOST_INVERTED = 512
# Stands in for the scale of an entry that rests at 0.
_LEAST_SCALE = 1e-16


class Deviation(NamedTuple):
    """Bounds on the 2-norms of changes of the Jacobians: of each row, and of each matrix."""

    rows: Float[np.ndarray, "_ n"]
    norms: Float[np.ndarray, " _"]


def residual_scale(residuals: Interval) -> Float[np.ndarray, " n"]:
    """Powers of two in proportion to each entry's largest residual, and so to its rounding."""
    sizes = residuals.magnitude.max(0)
    return 2.0 ** np.round(np.log2(np.fmax(sizes / sizes.max(), _LEAST_SCALE)))


def solve_cycle(
    jacobians: Float[np.ndarray, "N n n"], residuals: Float[np.ndarray, "N n"]
) -> Float[np.ndarray, "N n"]:
    """Solve in floating point: by shooting if errors do not grow much, as that is far cheaper."""
    identity = np.eye(jacobians.shape[-1])
    product, end = identity, np.zeros(len(identity))
    for jacobian, residual in zip(jacobians, residuals, strict=True):
        product, end = jacobian @ product, jacobian @ end + residual
        if not abs(product).max() < _MOST_GROWTH:
            return Cycle(jacobians).solve(residuals)
    solution = [approximate_solve(identity - product, end)]
    for jacobian, residual in zip(jacobians[:-1], residuals, strict=False):
        solution.append(jacobian @ solution[-1] + residual)
    return np.array(solution)


class Cycle:
    """L for given Jacobians, with the state measured in units of `scale`, a power of two each.

    By default the scale is the one that balances the Jacobians.
    """

    def __init__(self, jacobians: Float[np.ndarray, "N n n"], scale: np.ndarray | None = None):
        period, size, _ = jacobians.shape
        typical = abs(jacobians).mean(0) + np.eye(size)
        self.scale = np.ones(size) if scale is None else scale
        if scale is None and np.isfinite(typical).all():
            _, (self.scale, _) = scipy.linalg.matrix_balance(typical, permute=False, separate=True)
        self.ratios = self.scale / self.scale[:, None]
        self.jacobians = jacobians * self.ratios
        # Taking the steps from both ends in turn keeps neighbours close, so L Lᵀ is a band matrix.
        steps = np.arange(period)
        self._place = np.minimum(2 * steps, 2 * (period - steps) - 1)

    def solve(self, residuals: Float[np.ndarray, "N n"]) -> Float[np.ndarray, "N n"]:
        """Solve in floating point, in the state's own units. NaN if L is too nearly singular."""
        y = self._solve_gram(residuals / self.scale)
        return (np.roll(y, 1, 0) - np.einsum("kij,ki->kj", self.jacobians, y)) * self.scale

    def deviation(self, jacobians: Interval, steps: slice = slice(None)) -> Deviation:
        """Bound how far any of these Jacobians, at these steps, are from its own."""
        change = (jacobians * self.ratios).distance_from(self.jacobians[steps])
        norms = np.sqrt(change.sum(-1).max(-1)) * np.sqrt(change.sum(-2).max(-1))
        return Deviation(length_above(change), above(norms, change.shape[-1] + 4))

    def newton_bounds(self, residuals: Interval) -> tuple[float, Callable[[Deviation], float]]:
        """Bound the first step of Newton's map on the cycle, and its slope given a deviation."""
        residuals = (residuals / self.scale).reshape(-1)
        if len(residuals) > _MOST_INVERTED:
            gain = above(1 / np.float64(self.least_singular_value()), 1)
            step = above(gain * length_above(residuals.magnitude), 1)
            return step, lambda deviation: above(gain * deviation.norms.max(), 1)
        identity = np.eye(len(residuals))
        matrix = np.roll(identity, self.jacobians.shape[-1], 1) - block_diagonal(self.jacobians)
        inverse = approximate_inverse(matrix.centre)
        miss = length_above((identity - inverse @ matrix).magnitude, (0, 1))
        gain, gram = norm_bound(Interval.of(inverse)), gram_bound(inverse)

        def within(radii: np.ndarray) -> float:
            return lengths_within(gram, radii.reshape(-1, 1))[0]

        def slope(deviation: Deviation) -> float:
            return above(miss + np.minimum(gain * deviation.norms.max(), within(deviation.rows)), 2)

        known = length_above((Interval.of(inverse) @ residuals.centre).magnitude)
        uncertain = np.minimum(gain * length_above(residuals.radius), within(residuals.radius))
        return above(known + uncertain, 2), slope

    def least_singular_value(self) -> float:
        """A proved lower bound, which is 0 if L may be singular."""
        probe = np.random.default_rng(0).normal(size=self.jacobians.shape[:2])
        for _ in range(_INVERSE_ITERATIONS):
            probe = self._solve_gram(probe / np.linalg.norm(probe))
        estimate = 1 / np.linalg.norm(probe)

        width, size = len(self._band), self.jacobians.shape[-1]
        # The errors of forming L Lᵀ, and of factorising it.
        forming = (size + 8) * EPSILON * (1 + length_above(self.jacobians, (-2, -1)).max()) ** 2
        slack = above(forming + cholesky_slack(width, 2 * width) * self._band[0].max(), 8)
        for square in estimate * _SHARES_TRIED:
            if self._factorise(above(square + slack, 1)) is not None:
                return float(down(np.sqrt(square)))
        return 0.0

    @functools.cached_property
    def _band(self) -> np.ndarray:
        """L Lᵀ in LAPACK's storage for a lower band."""
        jacobians, place = self.jacobians, self._place
        period, size, _ = jacobians.shape
        columns = np.zeros((period, size, 4, size))  # block column, column, blocks below, row
        columns[place, :, 0] = np.eye(size) + jacobians @ jacobians.mT
        before = np.roll(place, 1)
        for row, column, blocks in ((place, before, jacobians.mT), (before, place, jacobians)):
            lower = row >= column
            columns[column[lower], :, (row - column)[lower]] -= blocks[lower]
        columns, width = columns.reshape(period, size, -1), min(3, period) * size
        band = np.stack([columns[:, j, j : j + width] for j in range(size)], 1)
        return band.reshape(-1, width).T

    def _factorise(self, shift: float) -> np.ndarray | None:
        band = self._band.copy("F")
        band[0] -= shift
        try:
            factor = scipy.linalg.cholesky_banded(band, True, lower=True, check_finite=False)
        except np.linalg.LinAlgError:
            return None
        return factor if np.isfinite(factor).all() else None

    @functools.cached_property
    def _factor(self) -> np.ndarray | None:
        return self._factorise(0.0)

    def _solve_gram(self, right: np.ndarray) -> np.ndarray:
        if self._factor is None:
            return np.full_like(right, np.nan)
        ordered = right[np.argsort(self._place)].ravel()
        solution = scipy.linalg.cho_solve_banded((self._factor, True), ordered, check_finite=False)
        return solution.reshape(right.shape)[self._place]
