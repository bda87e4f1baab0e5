"""The ranges of elementary functions on intervals, rounded outward.

An infinite end means that there is no bound, and the members are still real numbers. A NaN end
means that the function may be undefined somewhere on the interval. Every function passes NaN on.
"""

import math
from collections.abc import Callable

import numpy as np

from .arithmetic import EPSILON, LIBRARY_ERROR, TINY, Flags, Floats, Interval, down, up
from .sampling import Enclosure

# Some C libraries lose digits in the tail of erfc.
_ERF_ERROR = 1e-12
# Stands in for a lower end that overflows, and leaves room to add to it.
_HUGE = 1e300
_PI = Interval.relative(np.pi, LIBRARY_ERROR)

_erfc = np.vectorize(math.erfc, otypes=[float])


def defined_where(condition: Flags, x: Interval) -> Interval:
    """`x`, with NaN wherever the condition fails."""
    return x if np.all(condition) else x.rearranged(lambda end: np.where(condition, end, np.nan))


def clipped(x: Interval, least: float = -np.inf, greatest: float = np.inf) -> Interval:
    """Take back the rounding that carried an end past a known bound of a function."""
    return Interval(np.maximum(x.low, least), np.minimum(x.high, greatest))


def times(x: Interval, y: Interval) -> Interval:
    """The product, in which zero times an unbounded number is zero."""
    product = x * y
    if not np.isnan(product.low).any():
        return product
    corners = [
        np.where(((a == 0) & np.isinf(b)) | (np.isinf(a) & (b == 0)), 0, a * b)
        for a in (x.low, x.high)
        for b in (y.low, y.high)
    ]
    return _outward(np.min(corners, 0), np.max(corners, 0))


def reciprocal(x: Interval) -> Interval:
    return defined_where((x.low > 0) | (x.high < 0), _outward(1 / x.high, 1 / x.low))


def divide(x: Interval, y: Interval) -> Interval:
    return times(x, reciprocal(y))


def absolute(x: Interval) -> Interval:
    return Interval(np.maximum(np.maximum(x.low, -x.high), 0), x.magnitude)


def maximum(x: Interval, y: Interval) -> Interval:
    return Interval(np.maximum(x.low, y.low), np.maximum(x.high, y.high))


def minimum(x: Interval, y: Interval) -> Interval:
    return Interval(np.minimum(x.low, y.low), np.minimum(x.high, y.high))


def square(x: Interval) -> Interval:
    size = absolute(x)
    return clipped(_outward(size.low * size.low, size.high * size.high), 0)


def integer_power(x: Interval, exponent: int) -> Interval:
    """By repeated squaring."""
    if exponent < 0:
        return integer_power(reciprocal(x), -exponent)
    if exponent == 0:
        return defined_where(x.low <= x.high, Interval.of(np.ones(x.shape)))
    if exponent == 1:
        return x
    if exponent % 2 == 0:
        return square(integer_power(x, exponent // 2))
    return times(x, integer_power(x, exponent - 1))


def power(x: Interval, y: Interval) -> Interval:
    """`x ** y` for a positive x, or for x = 0 and a positive y."""
    result = exp(times(y, Interval(x.log().low, Interval.of(np.maximum(x.high, TINY)).log().high)))
    return defined_where((x.low > 0) | ((x.low == 0) & (y.low > 0)), result)


def exp(x: Interval) -> Interval:
    return Interval(np.minimum(x.low, np.log(_HUGE)), x.high).exp()


def log(x: Interval) -> Interval:
    return defined_where(x.low > 0, x.log())


def log1p(x: Interval) -> Interval:
    return defined_where(x.low > -1, _rising(np.log1p)(x))


def sqrt(x: Interval) -> Interval:
    return Interval(down(np.sqrt(x.low)), up(np.sqrt(x.high)))


def atanh(x: Interval) -> Interval:
    return defined_where(x.magnitude < 1, _rising(np.arctanh)(x))


def cosh(x: Interval) -> Interval:
    return _rising(np.cosh, 1)(absolute(x))


def erfc(x: Interval) -> Interval:
    return _rising(lambda z: _erfc(-z), 0, 2, _ERF_ERROR)(-x)


def tanh_slope(x: Interval) -> Interval:
    """`1 - tanh(x)²`, without the cancellation in its tails."""
    return _bell(lambda z: 4 * _logistic_decay(2 * z), x)


def logistic_slope(x: Interval) -> Interval:
    return _bell(_logistic_decay, x)


def _logistic_decay(distance: Floats) -> Floats:
    """The slope of the logistic function at this distance from 0, in floating point."""
    decayed = np.exp(-distance)
    return decayed / np.square(1 + decayed)


def sin(x: Interval) -> Interval:
    return _wave(np.sin, x, peak=0.25)


def cos(x: Interval) -> Interval:
    return _wave(np.cos, x, peak=0.0)


def _outward(low: Floats, high: Floats, error: float = EPSILON) -> Interval:
    """Widen two computed ends by their relative error, and by what underflow may have lost."""
    low, high = np.minimum(low, _HUGE), np.maximum(high, -_HUGE)
    return Interval(down(low, error) - TINY, up(high, error) + TINY)


def _rising(
    function: Callable[[Floats], Floats],
    least: float = -np.inf,
    greatest: float = np.inf,
    error: float = 2 * LIBRARY_ERROR,
) -> Enclosure:
    """The range of an increasing function, whose values lie between `least` and `greatest`."""
    return lambda x: clipped(_outward(function(x.low), function(x.high), error), least, greatest)


def _bell(function: Callable[[Floats], Floats], x: Interval) -> Interval:
    """The range of a positive, even function that falls away from 0."""
    size = absolute(x)
    return clipped(_outward(function(size.high), function(size.low), 4 * LIBRARY_ERROR), 0)


def _wave(function: Callable[[Floats], Floats], x: Interval, peak: float) -> Interval:
    """The range of sine or cosine, which is 1 at `peak` turns and -1 half a turn later."""
    ends = function(x.low), function(x.high)
    between = _outward(np.minimum(*ends), np.maximum(*ends), LIBRARY_ERROR)
    # Near a zero other than 0 itself, only the absolute error is assumed to be small.
    between = between.widened(LIBRARY_ERROR * np.minimum(x.magnitude, 1))
    turns = divide(x, 2 * _PI)

    def may_reach(phase: float) -> Flags:
        shifted = turns - phase
        return np.ceil(shifted.low) <= np.floor(shifted.high)

    low = np.where(may_reach(peak + 0.5), -1, between.low)
    return clipped(Interval(low, np.where(may_reach(peak), 1, between.high)), -1, 1)


tanh = _rising(np.tanh, -1, 1)
logistic = _rising(lambda z: 1 / (1 + np.exp(-z)), 0, 1)
expm1 = _rising(np.expm1, -1)
sinh = _rising(np.sinh)
asinh = _rising(np.arcsinh)
atan = _rising(np.arctan)
cbrt = _rising(np.cbrt)
erf = _rising(np.vectorize(math.erf, otypes=[float]), -1, 1, _ERF_ERROR)
