"""Interval arithmetic (Moore, 1966) on float64 arrays, with outward rounding, in NumPy.

Every operation returns an interval that holds all exact results. NumPy cannot set the rounding
mode, so each end is moved outward by a bound on its rounding error. Matrix products use midpoints
and radii (Rump, "Fast and parallel interval arithmetic", 1999). An end that overflows or is
undefined becomes infinite or NaN, so a claim must be a comparison that NaN fails.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Union

import numpy as np
from jaxtyping import ArrayLike

# NumPy arrays or, where there are no axes, scalars. NumPy's stubs cannot follow which.
Floats = Any
Flags = Any
Operand = Union["Interval", ArrayLike, Sequence]
Index = Any  # whatever NumPy takes between square brackets

EPSILON = 2.0**-52
# Covers underflow. Its square is a normal number, so products with it stay fast.
TINY = 2.0**-500
# NumPy's exp, log and tanh are assumed right to 8 units in the last place. This is twice that.
LIBRARY_ERROR = 16 * EPSILON


def quietly() -> np.errstate:
    """A context or decorator in which overflow and NaN, which prove nothing, do not warn."""
    return np.errstate(all="ignore")


def down(x: Floats, error: float = EPSILON) -> Floats:
    """A number below any that rounds to `x`, or that `x` matches to a relative `error` / 2."""
    return x - abs(x) * error


def up(x: Floats, error: float = EPSILON) -> Floats:
    """A number above any that rounds to `x`, or that `x` matches to a relative `error` / 2."""
    return x + abs(x) * error


def above(x: Floats, roundings: int) -> Floats:
    """Bound a formula in nonnegative terms from above, given its computed value `x`.

    `roundings` is the most operations on any path through it, and a sum of n terms counts n.
    """
    return x * (1 + (roundings + 2) * EPSILON) + TINY


def product_above(left: np.ndarray, right: np.ndarray) -> Floats:
    """An upper bound on the matrix product of nonnegative arrays."""
    return above(left @ right, left.shape[-1])


def length_above(vectors: np.ndarray, axis: int | tuple[int, int] = -1) -> Floats:
    """An upper bound on the Euclidean length along `axis`."""
    squares = np.square(vectors).sum(axis)
    return above(np.sqrt(squares + TINY**2), vectors.size // max(squares.size, 1) + 3)


@dataclasses.dataclass(frozen=True)
class Interval:
    """The numbers from `low` to `high`, entry by entry. Plain operands are taken as exact."""

    low: Floats
    high: Floats

    __array_ufunc__ = None  # makes `array * interval` defer to the interval

    @classmethod
    def of(cls, value: Operand) -> "Interval":
        if isinstance(value, Interval):
            return value
        value = np.asarray(value, np.float64)
        return cls(value, value)

    @classmethod
    def around(cls, centre: Floats, radius: Floats) -> "Interval":
        return cls(down(centre - radius), up(centre + radius))

    @classmethod
    def relative(cls, value: ArrayLike, error: float) -> "Interval":
        """The numbers within a relative `error` of `value`. Zeros stay exact."""
        if not error:
            return cls.of(value)
        exact = np.asarray(value, np.float64)
        return cls(down(exact, error + EPSILON), up(exact, error + EPSILON))

    @classmethod
    def everything(cls, *shape: int) -> "Interval":
        return cls(np.full(shape, -np.inf), np.full(shape, np.inf))

    @classmethod
    def concatenate(cls, parts: "list[Interval]", axis: int = 0) -> "Interval":
        lows, highs = [part.low for part in parts], [part.high for part in parts]
        return cls(np.concatenate(lows, axis), np.concatenate(highs, axis))

    @classmethod
    def where(cls, condition: np.ndarray, yes: "Interval", no: "Interval") -> "Interval":
        return cls(np.where(condition, yes.low, no.low), np.where(condition, yes.high, no.high))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.low.shape

    @property
    def centre(self) -> Floats:
        """A number near the middle."""
        return self.low if self.low is self.high else 0.5 * self.low + 0.5 * self.high

    @property
    def radius(self) -> Floats:
        """An upper bound on the distance from `centre`."""
        return self.distance_from(self.centre)

    @property
    def magnitude(self) -> Floats:
        """The greatest absolute value."""
        return np.maximum(-self.low, self.high)

    @property
    def mT(self) -> "Interval":
        return self.rearranged(np.matrix_transpose)

    def distance_from(self, point: Floats) -> Floats:
        """An upper bound on the distance of any member from `point`."""
        return up(np.maximum(point - self.low, self.high - point))

    def rearranged(self, move: Callable[[np.ndarray], np.ndarray]) -> "Interval":
        """Apply a function that only moves or copies entries."""
        low = move(self.low)
        return Interval(low, low if self.low is self.high else move(self.high))

    def reshape(self, *shape: int) -> "Interval":
        return self.rearranged(lambda end: end.reshape(shape))

    def tile(self, *repeats: int) -> "Interval":
        return self.rearranged(lambda end: np.tile(end, repeats))

    def roll(self, shift: int, axis: int) -> "Interval":
        return self.rearranged(lambda end: np.roll(end, shift, axis))

    def copy(self) -> "Interval":
        return Interval(self.low.copy(), self.high.copy())

    def widened(self, margin: Floats) -> "Interval":
        return Interval(down(self.low - margin), up(self.high + margin))

    def within(self, other: "Interval") -> Flags:
        return (other.low <= self.low) & (self.high <= other.high)

    def apart_from(self, other: "Interval") -> Flags:
        return (self.high < other.low) | (other.high < self.low)

    def __and__(self, other: "Interval") -> "Interval":
        """The intersection, in which `low > high` marks an empty entry."""
        return Interval(np.fmax(self.low, other.low), np.fmin(self.high, other.high))

    def __or__(self, other: "Interval") -> "Interval":
        """The least interval that holds both."""
        return Interval(np.minimum(self.low, other.low), np.maximum(self.high, other.high))

    def __len__(self) -> int:
        return len(self.low)

    def __getitem__(self, index: Index) -> "Interval":
        return self.rearranged(lambda end: end[index])

    def __setitem__(self, index: Index, value: "Interval") -> None:
        if self.low is self.high:
            raise ValueError("an interval of points shares its two ends, so copy it before writing")
        self.low[index], self.high[index] = value.low, value.high

    def __neg__(self) -> "Interval":
        return Interval(-self.high, -self.low)

    def __add__(self, other: Operand) -> "Interval":
        other = Interval.of(other)
        return Interval(down(self.low + other.low), up(self.high + other.high))

    def __sub__(self, other: Operand) -> "Interval":
        return self + -Interval.of(other)

    def __rsub__(self, other: Operand) -> "Interval":
        return -self + other

    def __mul__(self, other: Operand) -> "Interval":
        return self._corners(np.multiply, Interval.of(other))

    def __truediv__(self, other: Operand) -> "Interval":
        other = Interval.of(other)
        # A divisor that may be zero becomes NaN.
        defined = np.where((other.low > 0) | (other.high < 0), 1, np.nan)
        return self._corners(np.divide, other.rearranged(lambda end: end * defined))

    def __matmul__(self, other: Operand) -> "Interval":
        """The matrix product, from centres and radii, so that BLAS does the work."""
        other = Interval.of(other)
        left, right, terms = self.centre, other.centre, self.shape[-1]
        size = abs(right)
        slack = (terms + 2) * EPSILON * size + TINY
        if other.low is not other.high:
            slack = slack + other.distance_from(right)
        radius = abs(left) @ slack
        if self.low is not self.high:
            radius = radius + self.distance_from(left) @ (size + slack)
        return Interval.around(left @ right, above(radius, terms + 4))

    def __rmatmul__(self, other: Operand) -> "Interval":
        return Interval.of(other) @ self

    __radd__ = __add__
    __rmul__ = __mul__

    def exp(self) -> "Interval":
        low = np.maximum(down(np.exp(self.low), LIBRARY_ERROR) - TINY, 0)
        return Interval(low, up(np.exp(self.high), LIBRARY_ERROR) + TINY)

    def log(self) -> "Interval":
        return Interval(down(np.log(self.low), LIBRARY_ERROR), up(np.log(self.high), LIBRARY_ERROR))

    def sum(self, axis: int) -> "Interval":
        terms = self.shape[axis]
        if terms == 1:
            return self.rearranged(lambda end: end.squeeze(axis))
        total = Interval(self.low.sum(axis), self.high.sum(axis))
        return total.widened(above(terms * EPSILON * self.magnitude.sum(axis), terms))

    def _corners(self, operation: np.ufunc, other: "Interval") -> "Interval":
        first, *rest = (operation(a, b) for a in self._ends for b in other._ends)
        low = high = first
        for corner in rest:
            low, high = np.minimum(low, corner), np.maximum(high, corner)
        return Interval(down(low) - TINY, up(high) + TINY)

    @property
    def _ends(self) -> tuple[Floats, ...]:
        return (self.low,) if self.low is self.high else (self.low, self.high)
