"""The values and slopes of a function of one number, from some far point out to infinity.

Intervals alone cannot tell that `x * exp(-x)` stays bounded. So each quantity is enclosed as
`factor * t ** power`, where x is t times the far point and t is at least 1. What dies out
exponentially gets a large negative power.
"""

from typing import NamedTuple

import numpy as np

from .. import elementary
from ..arithmetic import Interval
from .enclosure import FunctionEnclosure
from .operations import Entrywise, Extremum, Kink, Operation, Switch

# As `t ** p >= 1 + p log t`, `exp(-m t ** p)` is at most `exp(-m) t ** -_FALL` once m p is `_FALL`.
_FALL = 32
# The functions, and on which side of 0, and the slopes, that are at most `4 exp(-|y|)` far out.
_FADING_VALUES = {"exp": (-1,), "logistic": (-1,), "erfc": (1,)}
_FADING_SLOPES = {
    **dict.fromkeys(["exp", "expm1"], (-1,)),
    **dict.fromkeys(["tanh", "logistic", "erf", "erfc"], (-1, 1)),
}


class _Growth(NamedTuple):
    """`factor * t ** power`. Zero has the power minus infinity."""

    factor: Interval
    power: float = 0.0

    @property
    def range(self) -> Interval:
        scales = Interval(*np.array((0.0, 1.0) if self.power < 0 else (1.0, np.inf)))
        return elementary.times(self.factor, scales) if self.power else self.factor

    def plus(self, other: "_Growth") -> "_Growth":
        lesser, greater = sorted((self, other), key=lambda each: each.power)
        if lesser.power == -np.inf:
            return greater
        share = _Growth(lesser.factor, lesser.power - greater.power).range
        return _Growth(greater.factor + share, greater.power)

    def times(self, other: "_Growth") -> "_Growth":
        return _Growth(elementary.times(self.factor, other.factor), self.power + other.power)

    def raised(self, exponent: int) -> "_Growth":
        power = self.power * exponent if exponent else 0.0
        return _Growth(elementary.integer_power(self.factor, exponent), power)


def _number(value: float) -> _Growth:
    return _Growth(Interval.of(value), 0.0 if value else -np.inf)


_UNKNOWN = _number(np.nan)
Pair = tuple[_Growth, _Growth]  # a value and its derivative


def beyond(function: FunctionEnclosure, far: float) -> tuple[Interval, Interval]:
    """Enclose the values and the slopes from `far` outwards, or give NaN."""
    known: dict[int, Pair] = {0: (_Growth(Interval.of(far), 1.0), _number(1))}
    known |= {slot: (_Growth(x[0, 0]), _number(0)) for slot, x in function.constants.items()}
    for slot, (operation, operands, *_) in function.instructions.items():
        if operation is not None and slot not in known:
            pair = _apply(operation, [known[each] for each in operands])
            is_defined = all(part.factor.low <= part.factor.high for part in pair)
            known[slot] = pair if is_defined else (_UNKNOWN, _UNKNOWN)
    value, slope = known[function.result]
    return value.range, slope.range


def _apply(operation: Operation, operands: list[Pair]) -> Pair:
    minus = _number(-1)
    (x, dx), (y, dy) = operands[0], operands[min(1, len(operands) - 1)]
    match operation:
        case Entrywise("add"):
            return x.plus(y), dx.plus(dy)
        case Entrywise("sub"):
            return x.plus(y.times(minus)), dx.plus(dy.times(minus))
        case Entrywise("neg"):
            return x.times(minus), dx.times(minus)
        case Entrywise("complement"):
            return _apply(Entrywise("sub"), [(_number(1), _number(0)), *operands])
        case Entrywise("mix"):
            gate, a, b = operands
            change = _apply(Entrywise("mul"), [gate, _apply(Entrywise("sub"), [b, a])])
            return _apply(Entrywise("add"), [a, change])
        case Entrywise("mul" | "square"):
            return x.times(y), dx.times(y).plus(x.times(dy))
        case Entrywise("div"):
            inverse = _apply(Entrywise("integer_pow", -1), operands[1:])
            return _apply(Entrywise("mul"), [operands[0], inverse])
        case Entrywise("integer_pow", exponent):
            return x.raised(exponent), x.raised(exponent - 1).times(_number(exponent)).times(dx)
        case Entrywise("sqrt"):
            root = _Growth(elementary.sqrt(x.factor), x.power / 2)
            return root, root.raised(-1).times(_number(0.5)).times(dx)
        case Entrywise("abs"):
            return _apply(Extremum(True), [operands[0], _apply(Entrywise("neg"), operands)])
        case Extremum() | Kink():
            cases = operands[2:] or operands[:: -1 if operation == Extremum(True) else 1]
            gap = x.plus(y.times(minus)).factor
            return cases[0] if gap.high < 0 else cases[1] if gap.low > 0 else (_UNKNOWN, _UNKNOWN)
        case Switch() if x.power == 0 and x.factor.low == x.factor.high in range(len(operands) - 1):
            return operands[1 + int(x.factor.low)]
        case Entrywise():
            return _from_ranges(operation, operands)
    return _UNKNOWN, _UNKNOWN


def _from_ranges(operation: Entrywise, operands: list[Pair]) -> Pair:
    ranges, first = [x.range for x, _ in operands], operands[0][0]
    value, derivative = operation.value(*ranges), _number(0)
    for rule, (_, change) in zip(operation.rule.slopes, operands, strict=True):
        slope = _faded(first, _FADING_SLOPES.get(operation.name, ()))
        derivative = derivative.plus((slope or _Growth(rule(value, *ranges))).times(change))
    return _faded(first, _FADING_VALUES.get(operation.name, ())) or _Growth(value), derivative


def _faded(x: _Growth, sides: tuple[int, ...]) -> _Growth | None:
    """A bound on `4 exp(-|x|)`, if x runs off to one of these sides fast enough."""
    for side in sides:
        least = x.factor.low if side > 0 else -x.factor.high
        if x.power > 0 and least * x.power > 2 * _FALL:
            return _Growth(Interval.around(0, (4 * Interval.of(-least).exp()).high), -_FALL)
    return None
