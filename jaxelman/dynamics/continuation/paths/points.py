"""Points on curves of solutions, and the pieces of curve between them.

A solution is a flat vector that ends with the varied parameters. Each entry is measured in a unit
of its own, so that no length or angle depends on the user's units. Between two points the curve
is taken to be their cubic Hermite interpolant.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Complex, Float, Int, Shaped

Vectors = Float[np.ndarray, "count size"]
Numbers = Float[np.ndarray, " count"]
Flags = Bool[np.ndarray, " count"]
Indices = Int[np.ndarray, " _"]
Rows = np.ndarray | slice | list[int]

# A link across a kink stays within these limits unless the corner is sharp. One that joins two
# different branches does not.
_CONNECTED_MISFIT, _CONNECTED_COSINE = 0.6, 0.5
_PARALLEL_COSINE = 0.999
# Events are promised to 1e-8, and a range may be a hundred wide.
_FINEST = 1e-10


class Points(NamedTuple):
    """A table of solutions, with a row for each.

    Attributes:
        leg: Member i of a batch leaves its start along leg 2 i, and backwards along leg 2 i + 1.
        place: The arclength from the leg's first point.
        z: The solution and the varied parameters.
        tangent: Of length 1, in the direction of travel.
        scale: One over the unit of each entry. It is 0 for entries that lengths leave out.
        grain: How far rounding moves the solution where it is well conditioned, in those units.
        memory: What the kind of solution hands on from a point to its neighbours.
        exponents: Logarithms of multipliers, or characteristic roots, by falling real part.
            Where there is no end of them, each point holds the first few, and then NaN.
        signs: Of determinants. The first is that of the Jacobian with the tangent as a last row,
            which changes at branch points. The others change where a real multiplier crosses.
    """

    leg: Int[np.ndarray, " count"]
    place: Numbers
    z: Vectors
    tangent: Vectors
    scale: Vectors
    grain: Numbers
    memory: Shaped[np.ndarray, "count ..."]
    exponents: Complex[np.ndarray, "count _"]
    signs: Float[np.ndarray, "count _"]

    @classmethod
    def join(cls, tables: Sequence["Points"]) -> Self:
        return cls._make(map(np.concatenate, zip(*cls.aligned(tables), strict=True)))

    @staticmethod
    def aligned(tables: Sequence["Points"]) -> Sequence["Points"]:
        """The same tables, with as many exponents in each."""
        widths = {table.exponents.shape[1] for table in tables}
        if len(widths) == 1:
            return tables

        def padded(table: Points) -> Points:
            exponents = np.full((table.rows, max(widths)), np.nan, complex)
            exponents[:, : table.exponents.shape[1]] = table.exponents
            return table._replace(exponents=exponents)

        return [*map(padded, tables)]

    @property
    def rows(self) -> int:
        return len(self.leg)

    @property
    def member(self) -> Int[np.ndarray, " count"]:
        return self.leg // 2

    @property
    def rates(self) -> Float[np.ndarray, "count _"]:
        """The real parts of the exponents."""
        return np.real(self.exponents)

    @property
    def unstable(self) -> Int[np.ndarray, " count"]:
        return (self.rates > 0).sum(1)

    @property
    def fine(self) -> Numbers:
        """The shortest arclength that is worth resolving."""
        return np.maximum(4 * self.grain, _FINEST)

    @property
    def coarse(self) -> Numbers:
        """How near a branch point a tangent is still good. Its error is `grain / distance²`."""
        return self.grain**0.45

    def take(self, rows: Rows) -> Self:
        return self._make(take(self, rows))

    def put(self, rows: np.ndarray | slice, new: "Points") -> "Points":
        """With new rows. This table's own arrays may be overwritten."""
        table, new = self.aligned([self, new])
        for column, values in zip(table, new, strict=True):
            column[rows] = values
        return table

    def in_order(self) -> Self:
        return self.take(np.lexsort((self.place, self.leg)))

    def reversed(self) -> Self:
        """The same points, for travel in the other direction."""
        signs = self.signs.copy()
        signs[:, :1] *= -1
        return self._replace(tangent=-self.tangent, signs=signs)


def take(columns: Sequence[np.ndarray], rows: Rows) -> list[np.ndarray]:
    """Index each column. NumPy's `take` is several times quicker than its brackets."""
    if isinstance(rows, slice):
        return [column[rows] for column in columns]
    rows = np.asarray(rows)
    rows = rows.nonzero()[0] if rows.dtype == bool else rows.astype(int, copy=False)
    return [column.take(rows, 0) for column in columns]


def length(
    scaled: Float[np.ndarray, "*count size"], weights: Float[np.ndarray, " size"]
) -> Float[np.ndarray, "*count"]:
    return np.asarray(np.sqrt(np.square(scaled) @ weights))


def peak(scaled: Vectors) -> Numbers:
    return abs(scaled).max(1, initial=0)


class PathLinks(NamedTuple):
    """The pieces of curve from some points to others.

    Attributes:
        start: Where each begins.
        chord: From there to its end.
        first: The curve's derivative at the start, by the share of the way.
        last: The same at the end.
        length: Of the chord.
        cosine: Of the angle by which the tangent turns.
        misfit: How far the chord is from the mean of the two tangents, in its worst entry. It is
            of second order in the length on a smooth curve, and about 1 across a jump.
    """

    start: Vectors
    chord: Vectors
    first: Vectors
    last: Vectors
    length: Numbers
    cosine: Numbers
    misfit: Numbers

    @classmethod
    def between(cls, a: Points, b: Points, weights: Float[np.ndarray, " size"]) -> Self:
        scale, chord = np.minimum(a.scale, b.scale), b.z - a.z
        metric = scale * scale * weights
        vectors = np.array([chord, a.tangent, b.tangent])
        lengths = np.sqrt(np.einsum("vcs,vcs,cs->vc", vectors, vectors, metric))
        vectors *= (lengths[0] / lengths)[..., None]
        _, first, last = vectors
        cosine = np.einsum("cs,cs,cs->c", first, last, metric) / np.square(lengths[0])
        misfit = peak((chord - (first + last) / 2) * scale) / peak(abs(vectors).max(0) * scale)
        return cls(a.z, chord, first, last, lengths[0], cosine, misfit)

    @property
    def are_connected(self) -> Flags:
        """Whether each can be a piece of one curve, with no sharp corner."""
        return (self.misfit < _CONNECTED_MISFIT) & (self.cosine > _CONNECTED_COSINE)

    @property
    def coefficients(self) -> tuple[Vectors, Vectors, Vectors, Vectors]:
        """Of the cubic in the share of the way, from the constant upwards."""
        cubic = self.first + self.last - 2 * self.chord
        return self.start, self.first, self.chord - self.first - cubic, cubic

    def take(self, rows: Rows) -> Self:
        return self._make(take(self, rows))

    def at(self, shares: Numbers) -> tuple[Vectors, Vectors]:
        """The point at a share of the way along each, and the derivative there."""
        (constant, linear, square, cubic), x = self.coefficients, shares[:, None]
        point = constant + x * (linear + x * (square + x * cubic))
        return point, linear + x * (2 * square + 3 * x * cubic)

    def corners(self, metric: Vectors) -> Vectors:
        """Where the lines of the two tangents meet, or the start if they are nearly parallel."""
        along_first, along_last = (
            (self.chord * tangent * metric).sum(1) / np.square(self.length)
            for tangent in (self.first, self.last)
        )
        share = (along_first - self.cosine * along_last) / (1 - np.square(self.cosine))
        share = np.where(abs(self.cosine) < _PARALLEL_COSINE, np.clip(share, 0, 1), 0)
        return self.start + share[:, None] * self.first
