"""Branch switching: the first points of the branch that is born at a bifurcation.

Step off along the new branch's direction, and correct on the plane across it, which the old branch
does not meet nearby (Keller, 1977). No step suits all units, so we try a ladder of them, and take
the longest that leaves the parameter and the levels almost as they were.
"""

import numpy as np
from jaxtyping import Float

from .explore import Departure
from .kinds import AbstractKind
from .points import Points, length, peak

_RATIO, _RUNGS_AT_ONCE = 3.0, 8
# From the least step, this reaches a state whose unit is 1e12.
_MOST_RUNGS = 64
# The change that is allowed, in cube roots of the rounding. Much less would not show the stability.
_CHANGE = 2
# A unit tangent that has more than this part along the critical mode is that of a side branch.
_ALONG_MODE = 0.999


def depart_across(
    kind: AbstractKind,
    birth: Points,
    along_mode: Float[np.ndarray, " size"],
    tangent: Float[np.ndarray, " size"],
) -> Departure | None:
    """Leave a branch point both ways, across the old branch's `tangent`.

    `along_mode` is the least step along the critical mode.
    """
    scale, way = birth.scale[0], along_mode
    unit = tangent / length(tangent * birth.scale, kind.weights)
    across = unit * np.square(scale) * kind.weights
    if abs(across @ way) > _ALONG_MODE * length(way * birth.scale, kind.weights):
        way = np.append(0 * way[:-1], kind.rounding**0.5 / scale[-1])
    return depart(kind, birth, way - (across @ way) * unit, both_ways=True)


def depart(
    kind: AbstractKind, birth: Points, least_step: Float[np.ndarray, " size"], both_ways: bool
) -> Departure | None:
    """Leave `birth` along `least_step`, and against it. None if no branch is found there."""
    with np.errstate(all="ignore"):
        found = [_first_point(kind, birth, sign * least_step) for sign in (1, -1)[: 1 + both_ways]]
    return depart_to(kind, birth, found)


def depart_to(kind: AbstractKind, birth: Points, found: list[Points | None]) -> Departure | None:
    """Join `birth` to the first points that were found on its one or two sides."""
    legs = [x._replace(leg=x.leg + leg) for leg, x in enumerate(found) if x is not None]
    if not legs:
        return None
    firsts = Points.join(legs)
    last = firsts.take([-1]) if firsts.leg[-1] == 0 else firsts.take([-1]).reversed()
    birth, last = Points.aligned([birth, last])
    # The birth takes its count of unstable directions from the point before it.
    levels = (abs(birth.rates) + kind.rounding) * np.sign(last.rates)
    birth = last._replace(
        leg=birth.leg, z=birth.z, exponents=levels + 1j * np.imag(birth.exponents)
    )
    firsts = firsts.take(kind.holds(firsts))
    return Departure(firsts, firsts.z[::-1], birth)


def _first_point(
    kind: AbstractKind, birth: Points, least_step: Float[np.ndarray, " size"]
) -> Points | None:
    near, best = birth.take([0] * _RUNGS_AT_ONCE), None
    normal = least_step / peak(least_step * birth.scale) * np.square(near.scale) * kind.weights
    # A widened kind has its birth from a result, which has fewer digits.
    allowed = max(_CHANGE * np.cbrt(kind.rounding), np.sqrt(np.finfo(kind.dtype).eps))
    for rungs in np.arange(_MOST_RUNGS).reshape(-1, _RUNGS_AT_ONCE):
        guess = birth.z + _RATIO ** rungs[:, None] * least_step
        points, solved = kind.correct(near, guess, normal, np.zeros(_RUNGS_AT_ONCE), True)
        moved = abs(points.z[:, -1] - birth.z[:, -1]) * birth.scale[:, -1]
        levels = np.clip(kind.levels(Points.join([birth, points])), -1, 1)
        change = np.maximum(moved, peak(np.nan_to_num(levels[1:] - levels[0])))
        is_near = solved & (change < allowed)
        if is_near.any():
            best = points.take(np.flatnonzero(is_near)[-1:])
        if best is not None and not is_near[-1]:
            break
    return best
