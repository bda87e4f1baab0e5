"""Krawczyk's test (1969) for the equations `decay * x = W f(x) + bias`, with uncertain numbers.

The test encloses the range of Newton's map on a box. It usually takes the range of the Jacobian.
Here each entry of f is enclosed between two parallel lines, which is much tighter on a wide box.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from .arithmetic import EPSILON, TINY, Interval, above, down, up
from .branch_and_prune import Points
from .matrix_bounds import approximate_inverse
from .sampling import Enclosure

# Where a function is evaluated between the ends of a side, in units of the side's radius.
_INNER_NODES = (-0.5, 0.0, 0.5)


class Lines(NamedTuple):
    """On each box, f(x) lies in `intercept + D (x - centre)`, for some matrix D.

    Attributes:
        times_slopes: Multiplies a matrix, or one for each box, by D.
        reach: `|D| radius`.
        stray: `|S - D| radius`, at its greatest over the slopes S of f on the box.
    """

    times_slopes: Callable[[np.ndarray], np.ndarray]
    intercept: Interval
    reach: Points
    stray: Points


def krawczyk(
    decay: Interval, W: Interval, bias: Interval, lines: Lines, centre: Points, radius: Points
) -> tuple[Interval, Bool[np.ndarray, " K"]]:
    """Enclose Newton's map `x - inverse @ (decay x - W f(x) - bias)` on `centre ± radius`.

    Returns:
        Boxes that hold all their zeros, and where there is proved to be exactly one.
    """
    size, intercept = sum(W.shape), lines.intercept
    roundoff = (size + 6) * EPSILON  # of two inner products
    inverse = approximate_inverse(np.diag(decay.centre) - lines.times_slopes(W.centre))
    residual = decay * centre - (intercept.centre @ W.mT + bias)
    mixed = inverse @ W.centre
    leftover = abs(lines.times_slopes(mixed) - inverse * decay.centre + np.eye(len(W)))
    weight_error = (W.radius + roundoff * W.magnitude).T
    decay_error = decay.radius + roundoff * decay.magnitude
    mixed_sizes, inverse_sizes = abs(mixed), abs(inverse)

    def spread(off_line: Points, off_balance: Points | float) -> Points:
        """How far the map moves, given how far f leaves its lines and the residual its value."""
        lost = (lines.reach + off_line) @ weight_error + decay_error * radius
        terms = (leftover, radius), (mixed_sizes, off_line), (inverse_sizes, lost + off_balance)
        total = sum(apply(matrix, above(vector, 2 * size + 8)) for matrix, vector in terms)
        return above(total + roundoff * radius, size + 5)

    offset = Interval.around(
        -apply(inverse, residual.centre),
        spread(intercept.radius, residual.radius + roundoff * abs(residual.centre)),
    )
    contracts = spread(lines.stray, 0.0) < radius
    return offset + centre, np.all((offset.magnitude < radius) & contracts, axis=-1)


def between_lines(
    value_range: Enclosure, slope_range: Enclosure, centre: Points, radius: Points
) -> tuple[Points, Interval, Points]:
    """On each side, a slope c, the range of `f(x) - c (x - centre)`, and how far f' is from c."""
    box = Interval.around(centre, radius)
    nodes = np.stack([box.low, *(centre + share * radius for share in _INNER_NODES), box.high])
    values = value_range(Interval.of(nodes))
    slopes = slope_range(Interval(nodes[:-1], nodes[1:]))
    chord = (values.high[-1] - values.high[0]) / (box.high - box.low)
    chord = np.fmax(np.fmin(chord, slopes.high.max(0)), slopes.low.min(0))
    line = chord * (nodes - centre)
    gap, error = values - line, above(2 * EPSILON * abs(line).max(0), 1)
    # Between two nodes the gap can exceed its ends by no more than a tent with these two slopes.
    rise, fall = np.maximum(slopes.high - chord, TINY), np.maximum(chord - slopes.low, TINY)
    tent = above(np.diff(nodes, axis=0) / (1 / rise + 1 / fall), 8)
    low = down(np.minimum(gap.low[:-1], gap.low[1:]) - tent).min(0)
    high = up(np.maximum(gap.high[:-1], gap.high[1:]) + tent).max(0)
    return chord, Interval(low, high).widened(error), up(np.maximum(rise, fall).max(0))


def apply(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Multiply each vector by its own matrix."""
    return (matrices @ vectors[..., None])[..., 0]
