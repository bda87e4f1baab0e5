"""Reduce the cycles that a search found to distinct orbits, on the host.

Two cycles are one orbit if they agree, entry by entry and at some shift, within their errors. The
error of a cycle is its tolerance over the distance of its multipliers from 1. Where a multiplier is
near 1, that is large: a whole stretch of states closes to the tolerance. Such cycles are joined if
a cycle between them closes too. They are then one degenerate orbit or, if far apart, a continuum.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.sparse.csgraph
import scipy.spatial
from jaxtyping import Complex, Float, Int

from ...core.clusters import clusters
from ..tolerance import Tolerance

Cycles = Float[np.ndarray, "count multiple period n"]

# The error of a cycle that contracts well, in tolerances.
_TOLERANCES = 64
# Cycles that differ by this share of the search's box, in some entry, are far apart.
_FAR = 0.05
# A cycle that is this share of the way between two others is on no symmetry axis of theirs.
_BETWEEN = 0.382


class Distinct(NamedTuple):
    """One orbit. `members` are the cycles that are this orbit, and the first stands for it."""

    members: Int[np.ndarray, " _"]
    log_multipliers: Complex[np.ndarray, " n"]
    error: Float[np.ndarray, " n"]
    least_multiple: int
    degenerate: bool
    continuum: bool


class Merger(NamedTuple):
    """Merges cycles of one length.

    Attributes:
        scales: Of each entry of the state, over all cycles.
        radius: Of the search's box, for each entry.
        log_multipliers: Gives those of some cycles.
        correct: Takes drafts to the orbits near them, or to NaN.
    """

    cycles: Cycles
    tolerance: Tolerance
    scales: Float[np.ndarray, " n"]
    radius: Float[np.ndarray, " n"]
    log_multipliers: Callable[[Cycles], Complex[np.ndarray, "_ n"]]
    correct: Callable[[Cycles], Cycles]

    @property
    def resolution(self) -> Float[np.ndarray, " n"]:
        """The error of each entry in a cycle that contracts well."""
        return _TOLERANCES * (self.tolerance.atol + self.tolerance.rtol * self.scales)

    def distinct(self) -> list[Distinct]:
        # Most cycles agree with another to rounding. Only the rest need their multipliers.
        groups = self._groups(np.arange(len(self.cycles)), np.ones(len(self.cycles)))
        firsts = np.array([group[0] for group in groups])
        leeway = np.ones(len(self.cycles))  # the distance of the multipliers from 1, at most 1
        logs = np.zeros(
            (len(self.cycles), len(self.scales)), np.result_type(self.cycles, np.complex64)
        )
        logs[firsts] = self.log_multipliers(self.cycles[firsts])
        clipped = np.clip(np.real(logs[firsts]), -1, 1) + 1j * np.imag(logs[firsts])
        leeway[firsts] = np.fmin(abs(np.expm1(clipped)).min(1), 1)
        copies = dict(zip(firsts, groups, strict=True))

        # Beside a fold, a residual r leaves a multiplier uncertain by about √r.
        is_neutral = leeway[firsts] < 4 * math.sqrt(self.tolerance.rtol)
        merged = self._groups(firsts[~is_neutral], leeway) + self._joined(firsts[is_neutral])
        found = []
        for group in merged:
            group = group[np.argsort(leeway[group], kind="stable")]
            members = np.concatenate([copies[first] for first in group])
            least, most = leeway[group[[0, -1]]]
            rounding = _TOLERANCES * np.finfo(self.cycles.dtype).eps * self.cycles[0, ..., 0].size
            # The cycles of a slow but regular orbit agree about its multipliers.
            degenerate = bool(least < rounding or 4 * least < most)
            extent = _distances(self.cycles[group[0]], self.cycles[group], self.radius).max()
            continuum = degenerate and bool(extent > _FAR)
            multiple = self._least_multiple(int(group[0]), float(least))
            found.append(
                Distinct(
                    members,
                    logs[group[0]],
                    self.error(float(least)),
                    multiple,
                    degenerate,
                    continuum,
                )
            )
        return found

    def error(self, leeway: float) -> Float[np.ndarray, " n"]:
        """Of each entry of a cycle whose multipliers are this far from 1."""
        far = np.maximum(_FAR / 2 * self.scales, self.resolution)
        return np.minimum(self.resolution / max(leeway, self.tolerance.rtol), far)

    def _groups(self, remaining: np.ndarray, leeway: np.ndarray) -> list[np.ndarray]:
        groups = []
        while remaining.size:
            first = remaining[0]
            apart = _distances(
                self.cycles[first], self.cycles[remaining], self.error(float(leeway[first]))
            )
            groups.append(remaining[apart <= 1])
            remaining = remaining[apart > 1]
        return groups

    def _joined(self, neutral: np.ndarray) -> list[np.ndarray]:
        """Join neutral cycles along the edges of a minimum spanning tree that stay on orbits."""
        if len(neutral) < 2:
            return [neutral] if len(neutral) else []
        cycles, multiple = self.cycles[neutral] / self.radius, self.cycles.shape[1]
        rows = [np.roll(cycles, shift, 1).reshape(len(neutral), -1) for shift in range(multiple)]
        apart = np.array([scipy.spatial.distance.cdist(rows[0], row, "chebyshev") for row in rows])
        # SciPy reads a distance near zero as no edge, and a constant does not change the tree.
        tree = scipy.sparse.csgraph.minimum_spanning_tree(1 + apart.min(0))
        starts, ends = tree.nonzero()
        shifts = apart.argmin(0)[starts, ends]
        targets = np.stack(
            [np.roll(cycles[end], shift, 0) for end, shift in zip(ends, shifts, strict=True)]
        )
        drafts = cycles[starts] + _BETWEEN * (targets - cycles[starts])
        moved = abs(self.correct(drafts * self.radius) / self.radius - drafts).max((1, 2, 3))
        lengths = apart.min(0)[starts, ends]
        # Newton's method slides along a short stretch, but it would have left a gap for an end.
        is_joined = (moved < _BETWEEN / 2 * lengths) | (lengths < _FAR / 10)
        firsts, labels = clusters((starts[is_joined], ends[is_joined]), len(neutral))
        return [neutral[labels == label] for label in range(len(firsts))]

    def _least_multiple(self, index: int, leeway: float) -> int:
        cycle, error = self.cycles[index], self.error(leeway)
        return next(
            divisor
            for divisor in divisors(len(cycle))
            if np.all(abs(np.roll(cycle, divisor, 0) - cycle) <= error)
        )


def divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def is_same(cycle: np.ndarray, other: np.ndarray, error: np.ndarray) -> bool:
    """Whether two cycles of the shape (multiple, period, n) are one orbit."""
    return cycle.shape == other.shape and bool(_distances(cycle, other[None], error)[0] <= 1)


def _distances(cycle: np.ndarray, others: Cycles, units: np.ndarray) -> Float[np.ndarray, " count"]:
    """To each of the others, at the nearest shift by whole periods."""
    shifted = (np.roll(cycle, shift, 0) for shift in range(len(cycle)))
    return np.min([(abs(others - each) / units).max((1, 2, 3)) for each in shifted], 0)
