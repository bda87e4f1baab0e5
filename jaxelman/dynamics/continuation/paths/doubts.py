"""Which links hold an event, or may, judged by the levels at their ends and at their neighbours.

The levels of a branch are the real parts of its sorted exponents. So the count of unstable
directions decides, and a neutral saddle is no event. The signs of determinants show crossings that
cancel in that count. Second differences show where a level may cross zero and come back.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from .kinds import AbstractKind
from .points import Flags, Indices, Numbers, Points

Table = Float[np.ndarray, "_ columns"]

# A link is short if it is within this many times `Points.coarse`.
SHORT = 4
# A level is taken to be up to this many times as curved as its second differences show. Two
# multipliers that cross the circle in opposite directions need more than 4.
_CURVATURE_SAFETY = 6
# A level whose change over a link is this far from that of its neighbours' slopes may be jumping.
_JUMP = 0.75
# Near a branch point, rounding moves a level by this many times the square root of the grain.
_SINGULAR_LEVEL_NOISE = 30
# Levels further from zero than this are mostly the spikes of multipliers that pass through zero.
_WATCHED = 2
# An exponent this near zero belongs to a real multiplier near 1.
_NEAR_ONE = 0.1


class Doubts(NamedTuple):
    """Links that hold an event, or may."""

    first: Indices  # the rows of their first points
    crosses: Flags
    root: Numbers  # where, as a share of the way
    error: Numbers  # of that share
    gap: Numbers  # how near the root a point may be solved, as a share too
    is_known: Flags  # nothing is gained by cutting it
    is_short: Flags  # rounding may spoil the tangents within it
    is_faint: Flags  # its level is so small that rounding may decide the signs


class _Profile(NamedTuple):
    """A level along each link, with what the neighbouring links say of its shape."""

    before: Table
    after: Table
    sag: Table  # how far it may lie from its secant in the middle
    bow: Table  # how far it likely lies below it there
    jump: Table  # by how much its change differs from what a neighbour's slope would give

    @classmethod
    def of(cls, levels: Table, width: Numbers, linked: Flags) -> "_Profile":
        widths = width[:, None]
        changes = np.full(levels.shape, np.nan)
        slopes = np.where(linked[:, None], np.diff(levels, axis=0) / widths, np.nan)
        changes[1:-1] = np.diff(slopes, axis=0)
        bends = changes.copy()
        bends[1:-1] /= 4 * (widths[1:] + widths[:-1])
        left, right = bends[:-1] * widths**2, bends[1:] * widths**2
        sag, jump = np.fmax(abs(left), abs(right)), np.fmax(abs(changes[:-1]), abs(changes[1:]))
        bow = (np.fmin(left, right) + np.fmax(left, right)) / 2
        return cls(levels[:-1], levels[1:], np.fmin(sag, np.inf), bow, jump * widths)

    def root(self) -> tuple[Table, Table]:
        """Where it is zero as a share of the way, and the error of that: infinite if it jumps."""
        rise = self.after - self.before
        is_smooth = ((self.before > 0) != (self.after > 0)) & (self.jump < _JUMP * abs(rise))
        root = np.clip(-self.before / rise, 0, 1)
        root += np.where(is_smooth, 4 * root * (1 - root) * self.bow / rise, 0)
        return np.where(np.isnan(root), 0.5, root), np.where(
            is_smooth, self.sag / abs(rise), np.inf
        )


def doubtful_links(
    kind: AbstractKind, chain: Points, linked: Flags, is_whole: bool
) -> Doubts | None:
    """The doubtful links of whole legs, or of the pieces of links."""
    levels, widths = kind.levels(chain), np.diff(chain.place)
    if not (levels.shape[1] and linked.any()):
        return None
    counts, flips = (levels > 0).sum(1), chain.signs[1:] != chain.signs[:-1]
    least, most = np.minimum(counts[1:], counts[:-1]), np.maximum(counts[1:], counts[:-1])
    crosses = np.any(flips, axis=1) | (least < most)
    # The two levels next to zero. If some cross, the second is the first of them, and the third
    # is the last.
    columns = np.stack([least - 1, least, np.maximum(most - 1, least)], 1)
    picked = np.arange(len(widths))[:, None], np.clip(columns, 0, levels.shape[1] - 1)
    every, noise = _Profile.of(levels, widths, linked), kind.level_noise(chain)[1:]
    near = _Profile._make(table[picked] for table in every)
    # A slow mode can lie between zero and a level that is about to cross, so watch others too.
    is_watched = np.minimum(abs(every.before), abs(every.after)) < _WATCHED
    is_watched &= np.isfinite(every.sag)  # the neighbours may not hold as many levels
    is_watched[picked] = True
    # A parabola through both ends touches zero if its sag reaches this.
    room = np.square(np.sqrt(abs(every.before)) + np.sqrt(abs(every.after))) / 4
    may_dip = (is_watched & (_CURVATURE_SAFETY * every.sag > room + noise[:, None])).any(1)
    is_doubtful = linked & (crosses | (may_dip & (widths > 2 * chain.coarse[1:])))
    is_neutral = np.any(np.maximum(abs(near.before), abs(near.after)) < noise[:, None], axis=1)
    if is_whole:  # along a continuum of solutions, rounding decides the signs
        is_doubtful &= ~is_neutral
    if not len(first := np.flatnonzero(is_doubtful)):
        return None

    near, end = _Profile._make(table[first] for table in near), chain.take(first + 1)
    width, changed, flips = widths[first], least[first] < most[first], flips[first]
    roots, errors = near.root()
    # Crossings that are apart must be parted, however smooth each is.
    are_apart = abs(roots[:, 1] - roots[:, 2]) * width > 4 * end.fine
    root, error = roots[:, 1], np.where(are_apart, np.inf, errors[:, 1])
    # On the side branch of a pitchfork no level crosses, but the parameter turns back.
    branches = np.any(flips[:, :1], axis=1)
    if (at_vertex := branches & ~changed & ~flips[:, 1:].any(1)).any():
        speed = _Profile.of(chain.tangent[:, -1:] * chain.scale[:, -1:], widths, linked)
        root[at_vertex], error[at_vertex] = (x[first[at_vertex], 0] for x in speed.root())

    # Two real multipliers that cross 1 together leave every sign as it was.
    is_singular = branches | (changed & ~flips.any(1) & (abs(end.exponents) < _NEAR_ONE).any(1))
    # Near a vertex the critical level is the square of the distance, so rounding hides it sooner.
    clearance = np.where(at_vertex, 3 * np.cbrt(end.grain), end.coarse)
    is_short = width < SHORT * clearance
    gap = np.where(is_singular | ~is_short, clearance, end.fine) / width
    # The angle is interpolated along a line, so its error is the square of the width.
    is_known = (np.minimum(error, 1) * width < end.fine) & (np.square(width) < 4 * end.fine)
    is_known |= is_short & (is_neutral[first] | (is_singular & (error < 1)))
    is_faint = np.maximum(abs(near.before), abs(near.after)).min(
        1
    ) < _SINGULAR_LEVEL_NOISE * np.sqrt(end.grain)
    return Doubts(first, crosses[first], root, error, gap, is_known, is_short, is_faint)
