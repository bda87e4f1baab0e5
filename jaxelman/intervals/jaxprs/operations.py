"""The few operations on flat arrays to which every jaxpr is reduced.

Each encloses its result, given intervals for its operands, and its tangent, given theirs. An
operand that does not depend on the state has the tangent None. For the axes see `tangents.py`.
"""

import abc
import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from .. import elementary
from ..arithmetic import EPSILON, Flags, Floats, Interval, down, up
from .rules import MINUS_ONE, ONE, RULES, Rule, integer_power
from .tangents import LinearTerm, Tangent, TangentSpace

Values = Sequence[Interval]
Tangents = Sequence[Tangent | None]

_ZERO = Tangent(np.zeros((1, 1, 1)), np.zeros((1, 1, 1)))


class Operation(abc.ABC):
    @abc.abstractmethod
    def value(self, *operands: Interval) -> Interval: ...

    @abc.abstractmethod
    def tangent(
        self, space: TangentSpace, result: Interval, operands: Values, tangents: Tangents
    ) -> Tangent: ...


@dataclasses.dataclass(frozen=True)
class Entrywise(Operation):
    """One of `RULES`, or "integer_pow" with its exponent."""

    name: str
    exponent: int = 0

    @functools.cached_property
    def rule(self) -> Rule:
        return integer_power(self.exponent) if self.name == "integer_pow" else RULES[self.name]

    def value(self, *operands: Interval) -> Interval:
        return self.rule.value(*operands)

    def tangent(
        self, space: TangentSpace, result: Interval, operands: Values, tangents: Tangents
    ) -> Tangent:
        terms = [
            LinearTerm(slope(result, *operands), tangent)
            for slope, tangent in zip(self.rule.slopes, tangents, strict=True)
            if tangent is not None
        ]
        factor, tangent, *_ = terms[0]
        if len(terms) > 1 or not (factor is ONE or factor is MINUS_ONE):
            return space.add_up(terms)
        return tangent if factor is ONE else Tangent(-tangent.centre, tangent.radius)


@dataclasses.dataclass(frozen=True)
class Take(Operation):
    """Pick entries from the operands, which are put end to end."""

    positions: bytes  # of int64, as equal operations must hash alike

    @classmethod
    def of(cls, positions: np.ndarray) -> "Take":
        return cls(positions.astype(np.int64).tobytes())

    @functools.cached_property
    def index(self) -> np.ndarray | slice:
        index = np.frombuffer(self.positions, np.int64)
        return slice(index[0], index[-1] + 1) if np.all(np.diff(index) == 1) else index

    def value(self, *operands: Interval) -> Interval:
        lows, highs = [x.low for x in operands], [x.high for x in operands]
        return Interval(self._pick(lows, operands), self._pick(highs, operands))

    def tangent(
        self, space: TangentSpace, result: Interval, operands: Values, tangents: Tangents
    ) -> Tangent:
        centres, radii = zip(*_or_zero(tangents), strict=True)
        return Tangent(self._pick(centres, operands), self._pick(radii, operands))

    def _pick(self, parts: Sequence[np.ndarray], operands: Values) -> np.ndarray:
        if len(parts) == 1:
            return parts[0][self.index]
        rest = np.broadcast_shapes(*(part.shape[1:] for part in parts))
        full = [
            np.broadcast_to(part, (len(x), *rest)) for part, x in zip(parts, operands, strict=True)
        ]
        return np.concatenate(full)[self.index]


@dataclasses.dataclass(frozen=True)
class Sum(Operation):
    """Add up the `terms` equal blocks of the operand."""

    terms: int

    def value(self, *operands: Interval) -> Interval:
        (x,) = operands
        return _sum(x.rearranged(self._blocks), 0)

    def tangent(
        self, space: TangentSpace, result: Interval, operands: Values, tangents: Tangents
    ) -> Tangent:
        def apply(factor: Floats, x: Floats) -> Floats:
            return factor * self._blocks(x).sum(0)

        return space.add_up([LinearTerm(ONE, _or_zero(tangents)[0], apply, self.terms)])

    def _blocks(self, x: np.ndarray) -> np.ndarray:
        return x.reshape(self.terms, -1, *x.shape[1:])


@dataclasses.dataclass(frozen=True)
class MatrixProduct(Operation):
    """Operands of the shapes (stack, rows, terms) and (stack, terms, columns)."""

    stack: int
    rows: int
    terms: int
    columns: int

    def value(self, *operands: Interval) -> Interval:
        left, right = operands
        if any(np.isinf(x.high - x.low).any() for x in operands):  # which has no midpoint
            left = left.rearranged(lambda end: self._left(end)[:, :, :, None])
            right = right.rearranged(lambda end: self._right(end)[:, None])
            return _sum(elementary.times(left, right), 2).rearranged(_flattened)
        ball = Tangent(right.centre[:, None], right.radius[:, None])
        product = TangentSpace().add_up([LinearTerm(left, ball, self._multiply, self.terms)])
        return Interval.around(*product)[:, 0]

    def tangent(
        self, space: TangentSpace, result: Interval, operands: Values, tangents: Tangents
    ) -> Tangent:
        products = (lambda right, left: self._multiply(left, right)), self._multiply
        terms = zip(operands[::-1], tangents, products, strict=True)
        return space.add_up([LinearTerm(x, t, f, self.terms) for x, t, f in terms if t is not None])

    def _multiply(self, left: Floats, right: Floats) -> Floats:
        if left[0].size == 1:  # one matrix for all coordinates and regions, so BLAS does the work
            matrices = left.reshape(self.stack, self.rows, self.terms)
            product = matrices @ right.reshape(self.stack, self.terms, -1)
            return product.reshape(-1, *right.shape[1:])
        return _flattened(np.einsum("smk...,skp...->smp...", self._left(left), self._right(right)))

    def _left(self, x: np.ndarray) -> np.ndarray:
        return x.reshape(self.stack, self.rows, self.terms, *x.shape[1:])

    def _right(self, x: np.ndarray) -> np.ndarray:
        return x.reshape(self.stack, self.terms, self.columns, *x.shape[1:])


@dataclasses.dataclass(frozen=True)
class Extremum(Operation):
    """The greater of two operands, or the lesser."""

    is_greater: bool

    def value(self, *operands: Interval) -> Interval:
        return (elementary.maximum if self.is_greater else elementary.minimum)(*operands)

    def tangent(
        self, space: TangentSpace, result: Interval, operands: Values, tangents: Tangents
    ) -> Tangent:
        below, beyond = _sides(*operands)
        return space.hull(
            _or_zero(tangents), (beyond, below) if self.is_greater else (below, beyond)
        )


@dataclasses.dataclass(frozen=True)
class Kink(Operation):
    """Operands (a, b, p, q): p where a < b and q where a > b. They are known to meet at a = b."""

    def value(self, *operands: Interval) -> Interval:
        a, b, *cases = operands
        whole = _hull(cases, (a.low <= b.high, a.high >= b.low))
        return elementary.defined_where((a.low <= a.high) & (b.low <= b.high), whole)

    def tangent(
        self, space: TangentSpace, result: Interval, operands: Values, tangents: Tangents
    ) -> Tangent:
        below, beyond = _sides(*operands[:2])
        a, b, *cases = _or_zero(tangents)
        may_leap = ~np.isfinite(a.radius + b.radius).all(1)  # over the point where the cases meet
        return space.hull(cases, (below, beyond)).unbounded_where(below & beyond & may_leap)


@dataclasses.dataclass(frozen=True)
class Switch(Operation):
    """Operands (which, *cases). It may jump wherever the state may change `which`."""

    def value(self, *operands: Interval) -> Interval:
        which, *cases = operands
        whole = _hull(cases, _possible(which, len(cases)))
        return elementary.defined_where((which.low >= 0) & (which.high < len(cases)), whole)

    def tangent(
        self, space: TangentSpace, result: Interval, operands: Values, tangents: Tangents
    ) -> Tangent:
        which, cases = operands[0], _or_zero(tangents[1:])
        jumps = (which.low != which.high) & (tangents[0] is not None)
        return space.hull(cases, _possible(which, len(cases))).unbounded_where(jumps)


def _or_zero(tangents: Tangents) -> list[Tangent]:
    return [_ZERO if tangent is None else tangent for tangent in tangents]


def _sides(a: Interval, b: Interval) -> tuple[Flags, Flags]:
    """Where slopes from a < b count, and where those from a > b do. Touching adds no slope."""
    below = a.low < b.high
    return below, (a.high > b.low) | ~below


def _possible(which: Interval, count: int) -> list[Flags]:
    return [(which.low <= case) & (case <= which.high) for case in range(count)]


def _hull(cases: Values, possible: Sequence[Flags]) -> Interval:
    nothing = Interval(np.inf, -np.inf)
    parts = (Interval.where(flags, x, nothing) for x, flags in zip(cases, possible, strict=True))
    return functools.reduce(Interval.__or__, parts)


def _sum(x: Interval, axis: int) -> Interval:
    """Each end on its own, so that a sum of squares stays nonnegative, and a bound stays finite."""
    terms = x.shape[axis]
    low, high = (terms * EPSILON * abs(end).sum(axis) for end in (x.low, x.high))
    return Interval(down(x.low.sum(axis) - low), up(x.high.sum(axis) + high))


def _flattened(x: np.ndarray) -> np.ndarray:
    """Join the axes (stack, rows, columns) into one of entries."""
    return x.reshape(-1, *x.shape[3:])


# Each entry of their result reads only that entry of each operand, or an operand's only one.
ENTRYWISE = Entrywise, Extremum, Kink, Switch
