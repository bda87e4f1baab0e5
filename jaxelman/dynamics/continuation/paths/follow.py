"""Pseudo-arclength continuation (Keller, 1977), for many legs at once.

From a point z with tangent t, predict `z + h t + h² t' / 2`, and correct it on the plane across the
predicted tangent. A step counts only if Newton's method contracts, the tangent turns little, and
the chord agrees with both tangents in every entry. The last test is what rejects a jump to a
parallel branch. Nothing here looks at stability: `events.py` does so afterwards.

A piecewise smooth network gives a branch corners, at which no step is short enough. A mild corner
is accepted once the step is short. A sharp one is approached by bisection, and then turned.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from .corners import turn_corners
from .kinds import GOING, AbstractKind, End
from .points import Flags, Indices, Numbers, PathLinks, Points, Vectors, length, peak, take

# The turn in radians and the misfit that a step aims for. It may have this many times as much.
_TURN, _MISFIT, _LEEWAY = 0.35, 0.045, 1.6
# Neither is a power of the other, so that no two attempts land on the same singular point.
_MOST_GROWTH, _SHRINK = 2.3, 0.4
# A step is planned to change a parameter by this share of the most, as its speed may rise.
_PLANNED = 0.8
# A step this short may cross a mild corner.
_SHORT = 2e-3
# Newton's method stops after a correction of this share of the step.
_TOLERANCE = 1e-5
# A leg that stalls after growing by this factor, while its parameters stood still, has diverged.
_BLOW_UP = 30
# A mode is slow if its exponent is within this many square roots of the grain. So it is for a few
# points round each fold. After more than so many in a row, float32 gives way to float64.
_SLOW, _MOST_SLOW_POINTS = 10, 16
# Where lanes are spare, a leg tries this many steps at once. The prediction reaches no further.
_MOST_AHEAD = 4


class StepLimits(NamedTuple):
    max_step: float  # in a parameter, as a share of its range
    max_steps: int


class _Legs(NamedTuple):
    """What the unfinished legs carry from step to step, besides their last points."""

    index: Int[np.ndarray, " count"]
    step: Numbers
    bend: Vectors  # the derivative of the tangent
    may_grow: Flags
    taken: Int[np.ndarray, " count"]
    goal: Vectors
    size: Numbers  # of the solution, when the parameters last moved
    slow: Int[np.ndarray, " count"]  # how many points in a row have had a slow mode


def follow(
    kind: AbstractKind,
    firsts: Points,
    steps: Numbers,
    goals: Vectors,
    limits: StepLimits,
    report: Callable[[Points], None],
) -> tuple[Points, Int[np.ndarray, " count"]]:
    """Follow each leg to its end. Return all points in order, and the `End` of each leg.

    Args:
        kind: The equations.
        firsts: The first point of each leg.
        steps: The longest first steps.
        goals: A leg that arrives at its goal has gone round a loop.
        limits: On the steps.
        report: It is shown the last points of the unfinished legs.
    """
    count, here = firsts.rows, firsts
    zeros = np.zeros(count, int)
    size = _size(kind, here)
    legs = _Legs(np.arange(count), steps, 0 * here.z, zeros == 0, zeros, goals, size, zeros)
    found, ends, end = [firsts], zeros.copy(), _ends_at_bounds(kind, firsts)
    while True:
        if (over := end != GOING).any():
            ends[legs.index[over]] = end[over]
            here, legs = here.take(~over), _Legs._make(take(legs, ~over))
        if not here.rows:
            points = Points.join(found).in_order()
            return _without_noise(kind, points, firsts.leg[ends == End.diverged]), ends
        report(here)
        here, legs, end = _advance(kind, here, legs, limits, found.append)


def _advance(
    kind: AbstractKind,
    here: Points,
    legs: _Legs,
    limits: StepLimits,
    keep: Callable[[Points], None],
) -> tuple[Points, _Legs, Indices]:
    """Attempt steps on each leg, and `keep` the new points. Return the last ones, and any `End`."""
    count, varied = here.rows, len(kind.names)
    speed = peak(here.tangent[:, -varied:] * here.scale[:, -varied:])
    step = np.minimum(legs.step, _PLANNED * limits.max_step / speed)
    ahead = min(max(kind.lanes // count, 1), _MOST_AHEAD)
    tried = _attempt(kind, here, legs, step, ahead)
    # Of a leg's steps, those count that come before its first failure and up to its end.
    change = peak(tried.links.chord[:, -varied:] * tried.points.scale[:, -varied:])
    passed = (tried.passed & (change <= limits.max_step)).reshape(ahead, count)
    passed[1:] &= tried.end.reshape(ahead, count)[:-1] == GOING
    passed = np.logical_and.accumulate(passed)
    keep(tried.points.take(passed.ravel()))
    taken = passed.sum(0)
    moved, last = taken > 0, np.maximum(taken - 1, 0) * count + np.arange(count)

    new, link, strain = tried.points.take(last), tried.links.take(last), tried.strain[last]
    smooth, end = moved & (strain < _LEEWAY), np.where(moved, tried.end[last], GOING)
    # The link's length in the units of its last point, which are those of the next step.
    stride = length(link.last * new.scale, kind.weights)
    growth = np.minimum(1 / strain, np.where(legs.may_grow, _MOST_GROWTH, 1))
    following = np.where(moved, stride * np.where(smooth, growth, 1), _SHRINK * tried.step[:count])
    bend = (2 * link.first + 4 * link.last - 6 * link.chord) / np.square(stride)[:, None]
    if not moved.all():
        new = new.put(~moved, here.take(~moved))
        if len(stuck := np.flatnonzero(~moved & (step < here.fine))):
            beyond, turned = turn_corners(kind, here.take(stuck), step[stuck])
            keep(beyond.take(turned))
            new = new.put(stuck[turned], beyond.take(turned))
            taken[stuck], following[stuck] = turned, _SHORT
            end[stuck[~turned]] = End.stalled
    bend[~smooth] = 0
    is_slow = np.any(abs(new.exponents) < _SLOW * np.sqrt(new.grain)[:, None], axis=1)
    slow = (legs.slow + taken) * is_slow
    if (gives_way := slow > _MOST_SLOW_POINTS).any() and kind.can_widen:
        end[gives_way] = End.stalled

    size, taken = _size(kind, new), legs.taken + taken
    end[(taken >= limits.max_steps) & (end == GOING)] = End.max_steps
    # A leg has diverged if it has grown by most of its digits while its parameters stood still.
    least_size = size * np.where(end == End.stalled, 1 / _BLOW_UP, new.grain**0.75)
    size = np.where(moved & (speed * step > here.coarse), size, legs.size)
    end[least_size > size] = End.diverged
    return new, _Legs(legs.index, following, bend, moved, taken, legs.goal, size, slow), end


def _size(kind: AbstractKind, points: Points) -> Numbers:
    return peak(points.z) + (kind.high[-1] - kind.low[-1])


class _TriedSteps(NamedTuple):
    """Steps that were tried: the first of each leg, then the second of each, and so on."""

    step: Numbers
    points: Points
    links: PathLinks
    strain: Numbers  # the step's length over the one to aim for
    passed: Flags
    end: Indices


def _attempt(
    kind: AbstractKind, here: Points, legs: _Legs, step: Numbers, ahead: int
) -> _TriedSteps:
    """Correct the points that lie 1, 2, ... steps `ahead`, and judge each by the one before."""
    count, bend, goal, reach = here.rows, legs.bend, legs.goal, step
    if ahead > 1:
        multiple, each = np.divmod(np.arange(ahead * count), count)
        here, bend, goal, step = here.take(each), bend[each], goal[each], step[each]
        reach = (1 + multiple) * step
    reach, guess, normal, pinned, goal = _predict(kind, here, bend, goal, reach)
    new, solved = kind.correct(here, guess, normal, _TOLERANCE * np.minimum(step, 1))
    end = kind.ends(new)
    if pinned is not None:
        new.z[pinned] = guess[pinned]
        end = _ends_at_bounds(kind, new)
    if goal is not None:
        end[peak((new.z - goal) * new.scale) < new.coarse] = End.closed
    if ahead > 1:
        here = here.put(slice(count, None), new.take(slice(-count)))
    links = PathLinks.between(here, new, kind.weights)
    turn = np.arccos(np.minimum(links.cosine, 1))
    strain = np.maximum(turn / _TURN, np.sqrt(links.misfit / _MISFIT))
    passed = (strain < _LEEWAY) | ((step < _SHORT) & links.are_connected)
    place = here.place[:count] + links.length.reshape(ahead, count).cumsum(0)
    new = new._replace(place=place.ravel())
    return _TriedSteps(reach, new, links, strain, passed & solved & kind.holds(new), end)


def _predict(
    kind: AbstractKind, here: Points, bend: Vectors, goal: Vectors, step: Numbers
) -> tuple[Numbers, Vectors, Vectors, np.ndarray | None, Vectors | None]:
    """Shorten the steps that would pass a bound or a goal, and aim them at it.

    Returns:
        The steps, the guesses and the planes' normals. Then the entries that are held at a bound,
        and the goals that are aimed at, with NaN for other legs, or None if there are none.
    """

    def ahead(step: Numbers) -> Vectors:
        return here.z + step[:, None] * (here.tangent + step[:, None] / 2 * bend)

    metric, bounded = here.scale * here.scale * kind.weights, len(kind.low)
    guess, pinned = ahead(step), None
    normal = (here.tangent + step[:, None] * bend) * metric

    goal = kind.nearest_copy(goal, here)
    way = goal - here.z
    distance = length(way * here.scale, kind.weights)
    # Up to a fifth further than planned, and within the turn of a step.
    arrives = (distance < 1.2 * step) & (distance > here.fine)
    if arrives.any():
        arrives &= (way * here.tangent * metric).sum(1) > np.cos(_LEEWAY * _TURN) * distance
        step = np.where(arrives, distance, step)
        guess = ahead(step)
        shortfall = ((goal - guess) * normal).sum(1) / (here.tangent * normal).sum(1)
        guess += np.where(arrives, shortfall, 0)[:, None] * here.tangent
    aims = np.where(arrives[:, None], goal, np.nan) if arrives.any() else None

    values, wanted = here.z[:, -bounded:], guess[:, -bounded:].copy()
    allowed = np.minimum(np.maximum(wanted, kind.low), kind.high)
    if (allowed != wanted).any():
        shares = np.where(allowed != wanted, (allowed - values) / (wanted - values), np.inf)
        rows = np.flatnonzero((allowed != wanted).any(1))
        first = shares[rows].argmin(1)
        step = step.copy()
        step[rows] *= shares[rows, first]
        pinned = np.zeros(guess.shape, bool)
        pinned[rows, first - bounded] = True
        guess[rows] = ahead(step)[rows]
        guess[pinned] = allowed[rows, first]
        normal[rows] = pinned[rows] * np.sign(wanted - allowed)[rows, first][:, None]
    return step, guess, normal, pinned, aims


def _ends_at_bounds(kind: AbstractKind, points: Points) -> Int[np.ndarray, " count"]:
    """The `End` of each leg that is about to leave its bounds."""
    values, heading = (array[:, -len(kind.low) :] for array in (points.z, points.tangent))
    leaves = ((values <= kind.low) & (heading < 0)) | ((values >= kind.high) & (heading > 0))
    at_range = leaves[:, -len(kind.names) :].any(1)
    return np.where(at_range, End.range, np.where(leaves.any(1), kind.inner_end, kind.ends(points)))


def _without_noise(kind: AbstractKind, points: Points, diverged: Indices) -> Points:
    """Cut diverged legs where their parameters reach the pole. Rounding decides what follows."""
    kept, varied = np.ones(points.rows, bool), len(kind.names)
    for first, end in np.searchsorted(points.leg, np.add.outer(diverged, [0, 1])):
        leg = points.take(slice(first, end))
        away = peak(((leg.z - leg.z[-1]) * leg.scale)[:, -varied:]) > leg.coarse / 8
        kept[first + np.flatnonzero(away).max(initial=0) + 1 : end] = False
    return points if kept.all() else points.take(kept)
