"""Locate the rightmost roots of one characteristic function, until a count confirms them."""

# pyright: reportAttributeAccessIssue=false
# NumPy's stubs deny `.real` and `.imag` to an array whose dtype they cannot infer.

import contextlib

import numpy as np
import scipy.special

from ...core.clusters import clusters, near_pairs
from .count import (
    MOST_SAMPLES,
    Characteristic,
    ContourFailure,
    Numbers,
    Samples,
    count_right_of,
    phase_change,
)

# Roots closer than this, relative to their size, are one multiple root.
_RESOLUTION = 2e-7
_CIRCLE = np.exp(2j * np.pi * (np.arange(6) + 0.5) / 6)
_LARGEST_MATRIX = 1000

Cell = tuple[complex, complex]  # the lower left and upper right corners


class RootSearch:
    """The roots found so far, rightmost first and repeated by multiplicity.

    All roots with real part above `complete_above` are among them: the argument principle counts
    as many.
    """

    def __init__(self, function: Characteristic):
        self.function, self.complete_above = function, np.inf
        self.roots = self._limits = self._blurred = np.zeros(0, complex)
        self._guesses: Numbers | None = None
        self._weighed: dict[complex, tuple[float, list[complex]]] = {}

    def extend(self, wanted: int) -> None:
        """Find the `wanted` rightmost roots, or as many as exist or as the budget allows."""
        function = self.function
        if not function.longest:
            matrix = function.gains.sum(0) - np.diag(function.decay)
            self.roots, self.complete_above = rightmost_first(np.linalg.eigvals(matrix)), -np.inf
            return
        with contextlib.suppress(ContourFailure):
            if not (np.ptp(function.delays[function.gains != 0]) or np.ptp(function.decay)):
                self._guesses = _lambert_roots(function, wanted)
            elif self._guesses is None:
                self._guesses = _chebyshev_roots(function, wanted)
            self._add(self._guesses[: wanted + 4])
            self._move_line(wanted)

    def _known(self, left: float) -> int:
        return int((self.roots.real > left).sum())

    def _move_line(self, wanted: int) -> None:
        """Seek a line with `wanted` roots to its right and few more, and find them all."""
        function = self.function
        low, step = -np.inf, 1.017 * function.unit
        high = max(function.radius(0.0) - function.decay.min(), 0) + step
        left = self._cut(wanted, low, high) or (self.roots.real.min(initial=0) - step)
        for _ in range(80):
            left, count = self._count_near(left, low, wanted)
            narrow = high - low < (0.1 if count is None else 1e-9) * function.unit
            if count is not None and (count <= max(self._known(left), wanted + 4) or narrow):
                self._scatter(left, count)
                if count > self._known(left):
                    self._hunt(left)
                if count == self._known(left):
                    self.complete_above = min(left, self.complete_above)
                    if count >= wanted:
                        return
                # Roots that the count does not confirm lie where rounding hides the function.
                low, high = (low, left) if self.complete_above <= left else (left, high)
            else:
                low = left
            if narrow:
                return
            step *= 2
            left = self._cut(wanted, low, high) or max(high - step, 0.507 * low + 0.493 * high)

    def _count_near(self, left: float, low: float, wanted: int) -> tuple[float, int | None]:
        """Count from a line at `left`, or beside it if a root is in the way. None if neither."""
        room = min(self.function.unit, left - low)
        for line in (left, left - 0.07 * room):
            with contextlib.suppress(ContourFailure):
                count, samples = count_right_of(self.function, line)
                if samples is not None and count > self._known(line):
                    self._add(_seeds(samples, 4 * wanted + 20))
                return line, count
        return left, None

    def _cut(self, wanted: int, low: float, high: float) -> float | None:
        """A line just left of the `wanted` rightmost known roots, if it lies in (low, high)."""
        if len(self.roots) < wanted:
            return None
        parts = self.roots.real[wanted - 1 :]
        gaps = -np.diff(parts, append=-np.inf)
        first = np.argmax(gaps > 1e-3 * _RESOLUTION * (abs(parts) + self.function.unit))
        left = parts[first] - min(0.45 * gaps[first], 0.1 * self.function.unit)
        return float(left) if low < left < high else None

    def _scatter(self, left: float, count: int) -> None:
        """While many roots are missing, start from random places right of `left`."""
        rng, height = np.random.default_rng(0), self.function.radius(left)
        width = max(self.roots.real.max(initial=left) - left, 0.1 * self.function.unit)
        known = -1
        while known < (known := self._known(left)) < count - 2 * (count < 20):
            self._add(left + rng.random((2 * count, 2)) @ [width, 1j * height])

    def _hunt(self, left: float) -> None:
        """Halve the cells right of `left` that hold more roots than are known in them."""
        function = self.function
        reach = 1.05 * function.radius(left) + function.unit
        right = max(function.radius(0.0), left) + function.unit
        whole = complex(left, -0.0137 * function.unit), complex(right, reach)
        cells = [(whole, self._count_in(whole))]
        for _ in range(150):
            self._add(np.array([(low + high) / 2 for (low, high), _ in cells]))
            cells = [cell for cell in cells if self._missing(*cell) > 0]
            cells = [
                half for cell in cells for half in self._halve(*cell) if self._missing(*half) > 0
            ]
            if not cells:
                return

    def _missing(self, cell: Cell, count: int) -> int:
        above, below = self.roots - cell[0], cell[1] - self.roots
        inside = (above.real > 0) & (above.imag > 0) & (below.real > 0) & (below.imag > 0)
        return count - int(inside.sum())

    def _count_in(self, cell: Cell, most: int = MOST_SAMPLES) -> int:
        low, high = cell
        corners = [low, complex(high.real, low.imag), high, complex(low.real, high.imag), low]
        return round(phase_change(self.function, corners, most)[0] / (2 * np.pi))

    def _halve(self, cell: Cell, count: int) -> list[tuple[Cell, int]]:
        low, high = cell
        extent = high - low
        along = extent.real if extent.real > extent.imag else 1j * extent.imag
        scale = abs(low) + self.function.unit
        for share in (0.513, 0.37, 0.69) if abs(extent) > _RESOLUTION * scale / 8 else ():
            first, second = (low, high - (1 - share) * along), (low + share * along, high)
            with contextlib.suppress(ContourFailure):
                inside = self._count_in(first, 2000 if abs(extent) < 1e-2 * scale else MOST_SAMPLES)
                return [(first, inside), (second, count - inside)]
        if abs(extent) > 1e-2 * scale:
            raise ContourFailure
        # Rounding blurs a defective multiple root, so no contour can come nearer.
        centre = (low + high) / 2
        copies = [centre.real] if low.imag < 0 else [centre, centre.conjugate()]
        self._blurred = np.append(self._blurred, copies * self._missing(cell, count))
        self._add(np.zeros(0, complex))
        return []

    def _add(self, seeds: Numbers) -> None:
        """Refine the seeds, group their limits with the earlier ones, and weigh each group."""
        function = self.function
        limits = np.concatenate([self._limits, _refine(function, seeds)])
        limits = np.concatenate([limits, limits.conj()])
        sizes = _RESOLUTION * (abs(limits) + function.unit)
        firsts, labels = clusters(near_pairs(np.c_[limits.real, limits.imag], sizes), len(limits))
        centres = limits[firsts]
        radii = np.zeros(len(centres))
        np.maximum.at(radii, labels, abs(limits - centres[labels]) + sizes / 2)
        upper = centres.imag > -radii
        centres, radii = centres[upper], radii[upper]
        places = np.c_[labels, np.round(20 * (limits - limits[firsts][labels]) / sizes)]
        distinct = np.sort(np.unique(places, return_index=True, axis=0)[1])
        self._limits = limits[distinct[upper[labels[distinct]]]]

        groups = list(zip(centres.tolist(), radii.tolist(), strict=True))
        # A group that has hardly grown since it was weighed still holds the same roots.
        new = [(z, r) for z, r in groups if not r < 1.2 * self._weighed.get(z, (0, []))[0]]
        weighed = _roots_in_circles(function, *np.reshape(new, (-1, 2)).T)
        self._weighed |= {z: (r, roots) for (z, r), roots in zip(new, weighed, strict=True)}
        roots = np.array([root for z, _ in groups for root in self._weighed[z][1]], complex)
        self.roots = rightmost_first(np.r_[roots, roots[roots.imag != 0].conj(), self._blurred])


def _roots_in_circles(function: Characteristic, centres: Numbers, radii: Numbers) -> list[list]:
    """Cauchy's integrals give the number of roots in each small circle, and their mean."""
    offsets = radii[:, None] * _CIRCLE
    slopes = function.sample((centres[:, None] + offsets).ravel()).slope.reshape(offsets.shape)
    number, moment = (offsets * slopes).mean(1), (offsets**2 * slopes).mean(1)
    copies = np.where(abs(number - number.real.round()) < 0.2, number.real.round(), 0)
    means = np.where(copies > 1, centres + moment / number, centres)
    means = np.where(abs(means.imag) < abs(radii), means.real, means)
    return [[mean] * int(count) for mean, count in zip(means, copies, strict=True)]


def rightmost_first(roots: np.ndarray) -> Numbers:
    roots = roots.astype(complex)
    return roots[np.lexsort((-roots.imag, abs(roots.imag), -roots.real))]


def _refine(function: Characteristic, z: Numbers) -> Numbers:
    """The limits of Schröder's iteration, which is quadratic at multiple roots too."""
    limits = [z[:0]]
    for _ in range(25):
        if not len(z):
            break
        _, log, slope, bend = function.sample(z)
        step = np.where(log.real == -np.inf, 0, slope / bend)
        z = z + step
        done = abs(step) < _RESOLUTION / 8 * (abs(z) + function.unit)
        limits.append(z[done])
        z = z[~done & np.isfinite(z)]
    return np.concatenate(limits)


def _seeds(samples: Samples, most: int) -> Numbers:
    """Guesses from the places where a line passes near a root, the rightmost first."""
    nearness = np.pad(abs(samples.bend), 1)
    peaks = (nearness[1:-1] >= nearness[:-2]) & (nearness[1:-1] >= nearness[2:])
    guesses = (samples.z + samples.slope / samples.bend)[peaks]
    return guesses[np.argsort(-guesses.real)[:most]]


def _lambert_roots(function: Characteristic, wanted: int) -> Numbers:
    """With one delay and one decay, each eigenvalue of the gains gives a chain of Lambert's W."""
    delay, decay = function.longest, function.decay[0]
    gains = np.linalg.eigvals(function.gains.sum(0)).astype(complex)
    branches = 2j * np.pi * np.arange(wanted // 2 + 3)[:, None]
    roots = scipy.special.wrightomega(np.log(gains * delay) + decay * delay + branches)
    roots = rightmost_first(np.where(gains == 0, 0, roots).ravel() / delay - decay)
    return roots[roots.imag > -function.axis_width]


def _chebyshev_roots(function: Characteristic, wanted: int) -> Numbers:
    """The rightmost eigenvalues of the flow's generator, with the past kept at Chebyshev nodes."""
    size = function.size
    degree = max(min(6 + 4 * wanted // size, 40, _LARGEST_MATRIX // size), 2)
    chebyshev = np.polynomial.chebyshev
    nodes = np.cos(np.pi * np.arange(degree + 1) / degree)
    to_series = np.linalg.inv(chebyshev.chebvander(nodes, degree))
    derivative = chebyshev.chebvander(nodes, degree - 1) @ chebyshev.chebder(to_series)
    generator = np.kron(derivative * 2 / function.longest, np.eye(size))
    reading = chebyshev.chebvander(1 - 2 * function.delays / function.longest, degree) @ to_series
    generator[:size] = np.einsum("kij,kijm->imj", function.gains, reading).reshape(size, -1)
    generator[:size, :size] -= np.diag(function.decay)
    roots = rightmost_first(np.linalg.eigvals(generator))
    resolved = roots[(roots.imag >= 0) & (abs(roots) * function.longest < 2 * degree)]
    return np.append(-function.decay.min(), resolved)
