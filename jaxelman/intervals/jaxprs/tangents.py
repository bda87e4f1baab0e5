"""Forward-mode differentiation on sets, in midpoint-radius form (Rump, 1999).

The tangent of an array v is a set of matrices such that, for any two states in the region,
`v(x) - v(y) = S e` for some S in the set, where e stands for `x - y` in chosen coordinates. It
holds every difference quotient, so it is also valid across a kink. A radius that is infinite or
NaN means that there is no bound, as across a jump.

Values have the axes (entries, regions), and tangents (entries, coordinates, regions). An axis of
size 1 is shared.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..arithmetic import EPSILON, Flags, Floats, Interval, above, length_above, up

# Multiplies its two arguments and adds up products, so it is monotone where they are nonnegative.
Bilinear = Callable[[Floats, Floats], Floats]


class Tangent(NamedTuple):
    """The matrices within `radius` of `centre`, as a `TangentSpace` measures it."""

    centre: Floats
    radius: Floats

    def unbounded_where(self, jumps: Flags) -> "Tangent":
        """`jumps` has the axes of a value."""
        if not np.any(jumps):
            return self
        return Tangent(self.centre, np.where(jumps[:, None], np.inf, self.radius))


class LinearTerm(NamedTuple):
    """`apply(factor, tangent)`, in which at most `count` products are added up."""

    factor: Interval
    tangent: Tangent
    apply: Bilinear = np.multiply
    count: int = 1


class TangentSpace:
    """Tangents with a radius for each entry of the matrix: an interval Jacobian on each box."""

    def size(self, centre: Floats) -> Floats:
        """An upper bound on the size of a matrix, in the shape of a radius."""
        return abs(centre)

    def midpoint(self, factor: Interval) -> Floats:
        return factor.centre

    def narrowed(self, value: Interval, tangent: Tangent) -> Interval:
        """`value`, less any part that its tangent rules out."""
        return value

    def add_up(self, terms: Sequence[LinearTerm]) -> Tangent:
        count = sum(term.count for term in terms)
        centres, radii = [], []
        for factor, (centre, radius), apply, _ in terms:
            midpoint = self.midpoint(factor)[:, None]
            spread, size = factor[:, None].distance_from(midpoint), abs(midpoint)
            centres.append(apply(midpoint, centre))
            radii.append(apply(spread + (count + 2) * EPSILON * size, self.size(centre)))
            radii.append(apply(spread + size, radius))
        centre, radius = (functools.reduce(np.add, parts) for parts in (centres, radii))
        return Tangent(centre, above(radius, 2 * count + 6))

    def hull(self, tangents: Sequence[Tangent], possible: Sequence[Flags]) -> Tangent:
        """A set that holds each of the tangents wherever it is possible."""
        low, high = np.inf, -np.inf
        for tangent, flags in zip(tangents, possible, strict=True):
            ends = Interval.around(*tangent)
            low = np.minimum(low, np.where(flags[:, None], ends.low, np.inf))
            high = np.maximum(high, np.where(flags[:, None], ends.high, -np.inf))
        whole = Interval(low, high)
        return Tangent(whole.centre, whole.radius)


class RowSpace(TangentSpace):
    """Tangents with one radius for each row, in the 2-norm. They cost little beyond the centres."""

    def size(self, centre: Floats) -> Floats:
        return length_above(centre, 1)[:, None]

    def hull(self, tangents: Sequence[Tangent], possible: Sequence[Flags]) -> Tangent:
        centre, radius = tangents[0].centre, 0.0
        for tangent, flags in zip(tangents[1:], possible[1:], strict=True):
            is_chosen = self.midpoint(Interval.of(flags)) > 0
            centre = np.where(is_chosen[:, None], tangent.centre, centre)
        for tangent, flags in zip(tangents, possible, strict=True):
            distance = above(self.size(tangent.centre - centre) + tangent.radius, 2)
            radius = np.maximum(radius, np.where(flags[:, None], distance, 0))
        return Tangent(centre, radius)


@dataclasses.dataclass(frozen=True)
class BallSpace(RowSpace):
    """Tangents on the nested regions `|e| <= radii` around one state. The first radius is 0.

    All regions share the centres of the first, so a region costs no more than a value does. Each
    value is also narrowed by the mean value theorem, and so is not wrapped in a box.
    """

    radii: np.ndarray

    def midpoint(self, factor: Interval) -> Floats:
        return factor[:, :1].centre

    def narrowed(self, value: Interval, tangent: Tangent) -> Interval:
        steepest = up(self.size(tangent.centre) + tangent.radius)[:, 0]
        return value & value[:, :1].widened(above(steepest * self.radii, 1))
