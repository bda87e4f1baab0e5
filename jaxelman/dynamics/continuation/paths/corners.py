"""Turn the sharp corner that a branch has where a neuron passes a kink of its activation.

The tangent just past the kink gives the line of the new piece, but not its direction: a branch may
turn straight back, in a border-collision fold. So we try forwards first, and then backwards.
"""

from collections.abc import Callable

import numpy as np

from .kinds import AbstractKind, Crossings
from .points import Flags, Numbers, PathLinks, Points, Vectors, length, peak

# Where to look for the kink, in last steps. Rounding can leave the last point several steps short.
_DISTANCES = 2, 16, 128
# The step along the new piece, in such distances. The gap to the corner is then negligible.
_PAST_CORNER = 16
# A plane exactly across the old piece would not meet a new one at a right angle to it.
_TILT = 0.01
# Tangents that differ by less than this, in every entry, show no corner.
_LEAST_CORNER = 0.02
# Over half a short link a smooth Jacobian changes at most three times as much as over the other.
UNEVEN = 8


def turn_corners(kind: AbstractKind, here: Points, step: Numbers) -> tuple[Points, Flags]:
    """Points beyond the corners that stop these steps, and where that has worked."""
    result, turned = here.take(np.arange(here.rows)), np.zeros(here.rows, bool)
    for multiple in _DISTANCES:
        distance = multiple * step
        outside = here.z + distance[:, None] * here.tangent
        normal = _across(kind, here, here.tangent)
        normal[:, -1] += _TILT * here.scale[:, -1] * np.copysign(1, here.tangent[:, -1])
        probe = kind.correct(here, outside, normal, np.full(here.rows, np.inf))[0]
        old = here.tangent / length(here.tangent * probe.scale, kind.weights)[:, None]
        corner = peak((probe.tangent - old) * probe.scale)
        is_corner = corner > _LEAST_CORNER * peak(old * probe.scale)
        stride = _PAST_CORNER * np.maximum(distance, probe.fine)
        for direction in probe.tangent, -probe.tangent:
            if (turned | ~is_corner).all():
                break
            guess = outside + stride[:, None] * direction
            new, solved = kind.correct(probe, guess, _across(kind, probe, direction), 0 * step)
            solved &= peak((new.z - guess) * probe.scale) < stride * peak(direction * probe.scale)
            # It must not be the old piece again, in either direction.
            solved &= peak((new.tangent - direction) * probe.scale) < corner / 2
            solved &= is_corner & ~turned & kind.holds(new)
            result = result.put(solved, new._replace(place=here.place + stride).take(solved))
            turned |= solved
        if turned.all():
            break
    return result, turned


def find_kinks(
    kind: AbstractKind,
    crossings: Crossings,
    are_kinked: Callable[[Points, Vectors, Vectors], Flags],
) -> Flags:
    """Which links hold a kink. Their points `at` are moved to the corners.

    `are_kinked` says whether a Jacobian jumps between two solutions near some points.
    """
    is_kink, rough = np.zeros(crossings.at.rows, bool), ~crossings.smooth
    if rough.any():
        a, b = crossings.before.take(rough), crossings.after.take(rough)
        more = 4 * b.fine[:, None]  # rounding may have put both ends on one side of the kink
        is_kink[rough] = are_kinked(a, a.z - more * a.tangent, b.z + more * b.tangent)
        metric = np.square(np.minimum(a.scale, b.scale)) * kind.weights
        corners = PathLinks.between(a, b, kind.weights).corners(metric)
        crossings.at.z[is_kink] = corners[is_kink[rough]]
    return is_kink


def _across(kind: AbstractKind, points: Points, direction: Vectors) -> Vectors:
    return direction * np.square(points.scale) * kind.weights
