"""The range and the slopes of each entrywise function, mostly under JAX's name for it.

A slope is a range of difference quotients in one operand, while all operands range over their
intervals. It is unbounded across a jump. True and false are 1 and 0.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .. import elementary as f
from ..arithmetic import LIBRARY_ERROR, Flags, Interval

Range = Callable[..., Interval]

ONE, MINUS_ONE = Interval.of([[1.0]]), Interval.of([[-1.0]])
_LOG_2 = Interval.relative(math.log(2), LIBRARY_ERROR)
_ERF_SLOPE_AT_0 = Interval.relative(2 / math.sqrt(math.pi), LIBRARY_ERROR)


class Rule(NamedTuple):
    """`value(*operands)`, and `slope(result, *operands)` for each operand."""

    value: Range
    slopes: tuple[Range, ...]


def integer_power(exponent: int) -> Rule:
    lowered = exponent - 1 if exponent else 0
    return _unary(
        lambda x: f.integer_power(x, exponent),
        lambda _, x: f.times(f.integer_power(x, lowered), Interval.of(exponent)),
    )


def _unary(value: Range, slope: Range) -> Rule:
    return Rule(value, (slope,))


def _stepwise(value: Range, operands: int = 1) -> Rule:
    """A function that is constant between its jumps."""

    def slope(result: Interval, *_: Interval) -> Interval:
        steepest = np.where(result.low == result.high, 0, np.inf)
        return Interval(-steepest, steepest)

    return Rule(value, (slope,) * operands)


def _test(verdicts: Callable[[Interval, Interval], tuple[Flags, Flags]]) -> Rule:
    """A comparison, from where it is sure to be true and where it is sure to be false."""

    def value(x: Interval, y: Interval) -> Interval:
        true, false = verdicts(x, y)
        is_defined = (x.low <= x.high) & (y.low <= y.high)
        return f.defined_where(is_defined, Interval(1.0 * true, 1.0 - false))

    return _stepwise(value, 2)


def _equality(x: Interval, y: Interval) -> tuple[Flags, Flags]:
    return (x.low == y.high) & (x.high == y.low), x.apart_from(y)


def _monotone(function: Callable[[np.ndarray], np.ndarray]) -> Rule:
    return _stepwise(lambda x: Interval(function(x.low), function(x.high)))


def _round(x: Interval) -> Interval:
    """To the nearest whole number, whichever way ties go."""
    return Interval(np.ceil((x - 0.5).low), np.floor((x + 0.5).high))


def _abs_slope(_: Interval, x: Interval) -> Interval:
    return Interval(np.where(x.low >= 0, 1.0, -1.0), np.where((x.high > 0) | (x.low >= 0), 1.0, -1))


def _erf_slope(_: Interval, x: Interval) -> Interval:
    return f.exp(-f.square(x)) * _ERF_SLOPE_AT_0


def _mix(gate: Interval, a: Interval, b: Interval) -> Interval:
    """`(1 - gate) a + gate b` is linear in the gate, so it is extreme at the gate's ends."""
    low, high = (
        f.times(1 - end, a) + f.times(end, b) for end in map(Interval.of, (gate.low, gate.high))
    )
    return low | high


RULES = {
    "complement": _unary(lambda x: 1 - x, lambda *_: MINUS_ONE),
    "mix": Rule(_mix, (lambda _, g, a, b: b - a, lambda _, g, a, b: 1 - g, lambda _, g, a, b: g)),
    "add": Rule(lambda x, y: x + y, (lambda *_: ONE, lambda *_: ONE)),
    "sub": Rule(lambda x, y: x - y, (lambda *_: ONE, lambda *_: MINUS_ONE)),
    "mul": Rule(f.times, (lambda _, x, y: y, lambda _, x, y: x)),
    "div": Rule(f.divide, (lambda _, x, y: f.reciprocal(y), lambda z, x, y: -f.divide(z, y))),
    "pow": Rule(
        f.power,
        (lambda _, x, y: f.times(y, f.power(x, y - 1)), lambda z, x, y: f.times(z, f.log(x))),
    ),
    "neg": _unary(lambda x: -x, lambda *_: MINUS_ONE),
    "abs": _unary(f.absolute, _abs_slope),
    "square": _unary(f.square, lambda _, x: x + x),
    "sqrt": _unary(f.sqrt, lambda z, _: f.reciprocal(z + z)),
    "rsqrt": _unary(lambda x: f.reciprocal(f.sqrt(x)), lambda z, x: -f.divide(z, x + x)),
    "cbrt": _unary(f.cbrt, lambda z, _: f.reciprocal(3 * f.square(z))),
    "exp": _unary(f.exp, lambda z, _: z),
    "exp2": _unary(lambda x: f.exp(x * _LOG_2), lambda z, _: z * _LOG_2),
    "expm1": _unary(f.expm1, lambda _, x: f.exp(x)),
    "log": _unary(f.log, lambda _, x: f.reciprocal(x)),
    "log2": _unary(lambda x: f.log(x) / _LOG_2, lambda _, x: f.reciprocal(x * _LOG_2)),
    "log1p": _unary(f.log1p, lambda _, x: f.reciprocal(x + 1)),
    "tanh": _unary(f.tanh, lambda _, x: f.tanh_slope(x)),
    "logistic": _unary(f.logistic, lambda _, x: f.logistic_slope(x)),
    "sinh": _unary(f.sinh, lambda _, x: f.cosh(x)),
    "cosh": _unary(f.cosh, lambda _, x: f.sinh(x)),
    "asinh": _unary(f.asinh, lambda _, x: f.reciprocal(f.sqrt(f.square(x) + 1))),
    "atanh": _unary(f.atanh, lambda _, x: f.reciprocal(1 - f.square(x))),
    "sin": _unary(f.sin, lambda _, x: f.cos(x)),
    "cos": _unary(f.cos, lambda _, x: -f.sin(x)),
    "tan": _unary(lambda x: f.divide(f.sin(x), f.cos(x)), lambda z, _: f.square(z) + 1),
    "atan": _unary(f.atan, lambda _, x: f.reciprocal(f.square(x) + 1)),
    "erf": _unary(f.erf, _erf_slope),
    "erfc": _unary(f.erfc, lambda z, x: -_erf_slope(z, x)),
    "sign": _monotone(np.sign),
    "floor": _monotone(np.floor),
    "ceil": _monotone(np.ceil),
    "trunc": _monotone(np.trunc),
    "round": _stepwise(_round),
    "gt": _test(lambda x, y: (x.low > y.high, x.high <= y.low)),
    "ge": _test(lambda x, y: (x.low >= y.high, x.high < y.low)),
    "eq": _test(_equality),
    "ne": _test(lambda x, y: _equality(x, y)[::-1]),
    "and": _stepwise(f.minimum, 2),
    "or": _stepwise(f.maximum, 2),
    "not": _stepwise(lambda x: Interval(1 - x.high, 1 - x.low)),
    # Exact arithmetic does not overflow, so whatever is defined is finite.
    "is_finite": _stepwise(lambda x: f.integer_power(x, 0)),
}
