"""A box that holds every solution of `decay * x = W f(x) + bias`.

Bounded activations give one at once. Otherwise an inequality `|x| <= G |x| + c` with G >= 0 is
derived, which bounds |x| if `I - G` is an M-matrix.
"""

import numpy as np

from ...intervals.arithmetic import Interval, above, product_above
from ...intervals.matrix_bounds import approximate_inverse, solution_bound
from ..delayed_form import Points
from .equations import Equations


def bounding_box(equations: Equations) -> Interval:
    """A box that holds every equilibrium. It is infinite if none is found."""
    everything, activations = Interval.everything(equations.size), equations.activations
    box = everything & equations.drive(everything) / equations.decay_range
    if np.isfinite(box.magnitude).all():
        return box
    bounded = activations.value_bounds.magnitude < np.inf
    mean_slopes = np.where(bounded, 0, activations.slope_bounds.centre)
    for slopes in (mean_slopes, np.zeros(equations.size)):
        box &= _bound_around_lines(equations, slopes)
    return box & _bound_excitation(equations)


def _bound_around_lines(equations: Equations, linear: Points) -> Interval:
    """Solve for the part `linear * x` of f, and bound the rest by `stray * |x| + rest`."""
    activations, W = equations.activations, equations.total_range
    values, identity = activations.value_bounds, np.eye(equations.size)
    bounded = values.magnitude < np.inf
    stray = np.where(bounded, 0, activations.slope_bounds.distance_from(linear))
    at_zero = activations.values(Interval.of(np.zeros(equations.size)))
    rest = np.where(bounded, values.magnitude, at_zero.magnitude)
    matrix = equations.decay_range.rearranged(np.diag) - W * linear
    inverse = approximate_inverse(matrix.centre)
    mixed = (inverse @ W).magnitude
    gains = above((identity - inverse @ matrix).magnitude + mixed * stray, 2)
    forcing = product_above(mixed, rest) + (inverse @ equations.bias_range).magnitude
    return Interval.around(0, solution_bound(gains, above(forcing, 1)))


def _bound_excitation(equations: Equations) -> Interval:
    """Rising activations with a floor, such as relu, can run away only through excitation."""
    floor, slopes = equations.activations.value_bounds.low, equations.activations.slope_bounds
    if not np.all((floor > -np.inf) & (slopes.low >= 0) & (equations.decay > 0)):
        return Interval.everything(equations.size)

    def image_below(ceiling: Points) -> Interval:
        below = Interval(np.full(equations.size, -np.inf), ceiling)
        return equations.drive(below) / equations.decay_range

    excitation = np.maximum((equations.total_range / equations.decay_range[:, None]).high, 0)
    at_rest = np.maximum(image_below(np.zeros(equations.size)).high, 0)
    return image_below(solution_bound(above(excitation * slopes.high, 1), at_rest))
