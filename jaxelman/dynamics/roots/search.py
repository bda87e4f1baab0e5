"""Locate the rightmost roots of one characteristic function, until a count confirms them.

1. Guesses (`guesses.py`) are refined on the function itself (`located.py`).
2. A vertical line is placed just left of the roots that are wanted, and the argument principle
   counts the roots to its right (`count.py`).
3. If some are missing, they are sought from random starts, and then by bisecting the rectangles
   that hold them, as in the method of Delves and Lyness (1967). If there are too few or far too
   many, the line moves.
"""

# pyright: reportAttributeAccessIssue=false
# NumPy's stubs deny `.real` and `.imag` to an array whose dtype they cannot infer.

import contextlib
from typing import NamedTuple

import numpy as np

from .count import (
    MOST_SAMPLES,
    Characteristic,
    ContourFailure,
    Numbers,
    count_right_of,
    phase_change,
)
from .guesses import chebyshev_guesses, guesses_near_line, has_lambert_roots, lambert_guesses
from .located import RESOLUTION, LocatedRoots, rightmost_first

# Lengths below are in units of `function.unit`, the typical distance between roots. The odd digits
# keep lines and cuts off the round numbers at which simple networks have their roots.
_FIRST_STEP = 1.017  # by which the line moves left; each later step is twice as long
_SIDESTEP = 0.07  # by which a line that meets a root is moved
_BELOW_AXIS = 0.0137  # the bottom of the first rectangle, so that real roots lie inside it
_LINE_MIDPOINT = 0.493  # where the line's bracket is bisected
_CELL_CUTS = (0.513, 0.37, 0.69)  # where a rectangle is cut; the next is tried if one meets a root

# The line is put left of a root by this share of the gap to the next, or this distance if less.
_GAP_SHARE, _LONGEST_OFFSET = 0.45, 0.1
# The line stops moving when its bracket is this narrow: with a count, and where counting fails.
_NARROW_BRACKET, _NARROW_FAILING_BRACKET = 1e-9, 0.1
# Locating this many roots beyond those wanted is cheaper than moving the line.
_SPARE_ROOTS = 4
# Among fewer roots than this, bisection finds a last missing pair sooner than random starts do.
_FEW_ROOTS = 20
# A rectangle this small, relative to its place, lies around one root and needs few samples.
_SMALL_CELL, _SMALL_CELL_SAMPLES = 1e-2, 2000
# Both limits exceed the halvings that float64 can resolve, along one axis and along two.
_MOST_LINES, _MOST_HALVINGS = 80, 150
# If the roots right of a line beside the axis cannot be found, the next is this many times nearer.
_RETREAT, _MOST_LINES_AT_AXIS = 3.7, 12


class _Cell(NamedTuple):
    """A rectangle, by its lower left and upper right corners, and how many roots it holds."""

    low: complex
    high: complex
    roots: int


class RootSearch:
    """A search that can be extended to more roots.

    Attributes:
        complete_above: All roots with real part above this are among `roots`: the argument
            principle counts as many.
    """

    def __init__(self, function: Characteristic):
        self.function, self.complete_above = function, np.inf
        self._located = LocatedRoots(function)
        self._guesses: Numbers | None = None

    @property
    def roots(self) -> Numbers:
        """The roots found so far, rightmost first and repeated by multiplicity."""
        return self._located.roots

    def extend(self, wanted: int) -> None:
        """Find the `wanted` rightmost roots, or as many as exist or as the budget allows."""
        function = self.function
        if not np.isfinite(function.radius(0.0)):
            return
        if not function.longest:
            self._located.roots = rightmost_first(function.undelayed_roots())
            self.complete_above = -np.inf
            return
        with contextlib.suppress(ContourFailure):
            if has_lambert_roots(function):
                self._guesses = lambert_guesses(function, wanted)
            elif self._guesses is None:
                self._guesses = chebyshev_guesses(function, wanted)
            self._located.refine(self._guesses[: wanted + _SPARE_ROOTS])
            self._move_line(wanted)

    def cover_axis(self, guesses: Numbers | None, stable: int, floor: float) -> None:
        """Find all unstable roots, and `stable` more or all right of `floor`. Else raise."""

        def next_line() -> float:
            wanted = self._known_right_of(0.0) + stable
            return self._line_after_known(wanted, floor, 0.0) or floor

        def add_fresh_guesses() -> None:
            if self._guesses is None:
                self._guesses = chebyshev_guesses(self.function, 2 * stable)
                upper = (self._guesses.real > 0).sum() + stable
                self._located.refine(self._guesses[:upper])

        if guesses is None:
            add_fresh_guesses()
        else:
            self._located.refine(guesses)
        for _ in range(_MOST_LINES_AT_AXIS):
            planned = next_line()
            line, count = self._count_near(planned, -np.inf, self._known_right_of(0.0) // 2)
            if count is not None and count > self._known_right_of(line):
                add_fresh_guesses()
                if count > self._known_right_of(line) and next_line() > planned:
                    continue  # so many roots are known by now that a line further right will do
            if count is not None and self._locate_all(line, count):
                self.complete_above = line
                return
            floor = planned / _RETREAT
        raise ContourFailure

    def _known_right_of(self, line: float) -> int:
        return int((self.roots.real > line).sum())

    def _move_line(self, wanted: int) -> None:
        """Seek a line with `wanted` roots to its right and few more, and find them all.

        A line at `high` has too few. One at `low` has too many, or roots that cannot be located.
        """
        function = self.function
        step = _FIRST_STEP * function.unit
        low, high = -np.inf, max(function.radius(0.0) - function.decay.min(), 0) + step
        line = self._line_after_known(wanted, low, high)
        if line is None:
            line = float(self.roots.real.min(initial=0) - step)
        for _ in range(_MOST_LINES):
            line, count = self._count_near(line, low, wanted)
            narrow = _NARROW_FAILING_BRACKET if count is None else _NARROW_BRACKET
            is_last = high - low < narrow * function.unit
            affordable = max(self._known_right_of(line), wanted + _SPARE_ROOTS)
            if count is not None and (count <= affordable or is_last):
                if self._locate_all(line, count):
                    self.complete_above = min(line, self.complete_above)
                    if count >= wanted:
                        return
            if count is not None and count < wanted and self.complete_above <= line:
                high = line
            else:
                low = line
            if is_last:
                return
            step *= 2
            line = self._line_after_known(wanted, low, high)
            if line is None:
                line = max(high - step, (1 - _LINE_MIDPOINT) * low + _LINE_MIDPOINT * high)

    def _line_after_known(self, wanted: int, low: float, high: float) -> float | None:
        """A line just left of the `wanted` rightmost known roots, if it lies in (low, high)."""
        if len(self.roots) < wanted:
            return None
        parts, unit = self.roots.real[wanted - 1 :], self.function.unit
        gaps = -np.diff(parts, append=-np.inf)
        # Conjugates and multiple roots share a real part, and no line can pass between them.
        first_gap = np.argmax(gaps > 1e-3 * RESOLUTION * (abs(parts) + unit))
        line = parts[first_gap] - min(_GAP_SHARE * gaps[first_gap], _LONGEST_OFFSET * unit)
        return float(line) if low < line < high else None

    def _count_near(self, line: float, low: float, wanted: int) -> tuple[float, int | None]:
        """Count from `line`, or from beside it if a root is in the way. None if both fail."""
        beside = line - _SIDESTEP * min(self.function.unit, line - low)
        for place in (line, beside):
            with contextlib.suppress(ContourFailure):
                count, samples = count_right_of(self.function, place)
                if samples is not None and count > self._known_right_of(place):
                    self._located.refine(guesses_near_line(samples, wanted))
                return place, count
        return line, None

    def _locate_all(self, line: float, count: int) -> bool:
        """Seek the `count` roots right of `line`, and say whether just so many are now known."""
        if self._known_right_of(line) < count:
            self._try_random_starts(line, count)
        if self._known_right_of(line) < count:
            self._bisect_cells(line)
        return self._known_right_of(line) == count

    def _try_random_starts(self, line: float, count: int) -> None:
        """Start from random places right of `line`, while many roots are missing and it helps."""
        rng, height = np.random.default_rng(0), self.function.radius(line)
        rightmost = self.roots.real.max(initial=line)
        width = max(rightmost - line, _LONGEST_OFFSET * self.function.unit)
        enough = count - 2 if count < _FEW_ROOTS else count
        known = self._known_right_of(line)
        while known < enough:
            across, upward = rng.random((2 * count, 2)).T
            self._located.refine(line + width * across + 1j * height * upward)
            before, known = known, self._known_right_of(line)
            if known <= before:
                return

    def _bisect_cells(self, line: float) -> None:
        """Halve the rectangles right of `line` that hold more roots than are known in them."""
        function = self.function
        low = complex(line, -_BELOW_AXIS * function.unit)
        right = max(function.radius(0.0), line) + function.unit
        high = complex(right, function.height(line) + function.unit)
        cells = [_Cell(low, high, self._count_in(low, high, MOST_SAMPLES))]
        for _ in range(_MOST_HALVINGS):
            self._located.refine(np.array([(cell.low + cell.high) / 2 for cell in cells]))
            cells = [cell for cell in cells if self._missing(cell) > 0]
            halves = (half for cell in cells for half in self._halve(cell))
            cells = [half for half in halves if self._missing(half) > 0]
            if not cells:
                return

    def _missing(self, cell: _Cell) -> int:
        above, below = self.roots - cell.low, cell.high - self.roots
        inside = (above.real > 0) & (above.imag > 0) & (below.real > 0) & (below.imag > 0)
        return cell.roots - int(inside.sum())

    def _count_in(self, low: complex, high: complex, most_samples: int) -> int:
        corners = [low, complex(high.real, low.imag), high, complex(low.real, high.imag), low]
        turn, _ = phase_change(self.function, corners, most_samples)
        return round(turn / (2 * np.pi))

    def _halve(self, cell: _Cell) -> list[_Cell]:
        """Cut a rectangle across its longer side. If that fails, take its centre as a root."""
        low, high, count = cell
        diagonal = high - low
        longer_side = diagonal.real if diagonal.real > diagonal.imag else 1j * diagonal.imag
        relative_size = abs(diagonal) / (abs(low) + self.function.unit)
        is_small = relative_size < _SMALL_CELL
        most_samples = _SMALL_CELL_SAMPLES if is_small else MOST_SAMPLES
        if relative_size > RESOLUTION / 8:
            for share in _CELL_CUTS:
                first_high, second_low = high - (1 - share) * longer_side, low + share * longer_side
                with contextlib.suppress(ContourFailure):
                    inside = self._count_in(low, first_high, most_samples)
                    return [_Cell(low, first_high, inside), _Cell(second_low, high, count - inside)]
        if not is_small:
            raise ContourFailure
        # Rounding blurs a defective multiple root, so no contour can come nearer.
        centre = (low + high) / 2
        copies = [centre.real] if low.imag < 0 else [centre, centre.conjugate()]
        self._located.add_unresolved(np.array(copies * self._missing(cell), complex))
        return []
