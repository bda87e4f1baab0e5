"""Try stated enclosures of a function of one number on samples. Passing proves nothing."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .arithmetic import EPSILON, Interval, quietly

Enclosure = Callable[[Interval], Interval]

# The first grid: dense around 0 and out to ±200, and then geometric from 1e-12 to 1e12.
_GEOMETRIC = np.geomspace(1e-12, 1e12, 400)
_FIRST_GRID = np.sort(np.r_[np.sinh(np.linspace(-6, 6, 1200)), -_GEOMETRIC, _GEOMETRIC])
# Each later grid, of the same size, covers this many suspect cells of the one before.
_CELLS, _ZOOMS = 20, 2
# The intervals tried span this many cells: short ones test slopes, and long ones the ranges' logic.
_SPANS = (1, 30, 700)
# The relative error allowed in the function's computed values.
_SLACK = 1e-9


class Violation(NamedTuple):
    """An interval on which the function leaves the enclosure of its slopes, or of its values."""

    of_slopes: bool
    low: float
    high: float


@quietly()
def find_violation(
    function: Callable[[np.ndarray], np.ndarray], values: Enclosure, slopes: Enclosure
) -> Violation | None:
    """Sample `function` at all scales, then more finely where it is steep or bends most."""
    x = _FIRST_GRID
    y = function(x)
    # A small value may be the difference of terms of the function's usual size.
    typical = min(abs(y[np.isfinite(y)]).max(initial=0), 1)
    for _ in range(_ZOOMS + 1):
        computed = Interval.around(y, _SLACK * (typical + abs(y)) + _far_slack(x))
        for span in _SPANS:
            z, first, last = Interval(x[:-span], x[span:]), computed[:-span], computed[span:]
            enclosed = values(z)
            wrong_values = enclosed.apart_from(first) | enclosed.apart_from(last)
            wrong_slopes = (slopes(z) * (z.high - z.low)).apart_from(last - first)
            for of_slopes, wrong in ((False, wrong_values), (True, wrong_slopes)):
                if wrong.any():
                    return Violation(of_slopes, z.low[wrong][0], z.high[wrong][0])
        x = _zoom(x, y)
        y = function(x)
    return None


def _far_slack(x: np.ndarray) -> np.ndarray:
    """Far from 0 a value may be the difference of terms of the size of x."""
    return np.where(abs(x) > 1, 16 * EPSILON * abs(x), 0)


def _zoom(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """A grid on the steepest cells, and on those whose rise differs most from the cell before."""
    widths = np.diff(x)
    quotients = np.nan_to_num(np.diff(y) / widths, posinf=0, neginf=0)
    surprise = abs(np.diff(quotients, prepend=quotients[0])) * widths
    half = _CELLS // 2
    cells = np.r_[np.argsort(abs(quotients))[-half:], np.argsort(surprise)[-half:]]
    return np.sort(np.linspace(x[cells], x[cells + 1], len(x) // _CELLS), axis=None)
