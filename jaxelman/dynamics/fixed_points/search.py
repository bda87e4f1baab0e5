"""From many starts to the distinct fixed points and slow points, on the host.

Two fixed points are one if they agree within their errors, |J⁻¹| times the rounding of a step. If
that error is large, the point is neutral: it may lie on a continuum. Neutral neighbours are joined
if a point between them is fixed too, and so are slow points. All is in the units of the map.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.sparse.csgraph
import scipy.spatial.distance
from jaxtyping import Bool, Float

from ...batching.host import report_progress
from ...core.clusters import clusters
from .slow import nearby_minimum
from .solvers import NEAR, ConstantInputMap, States, descend, linearise, newton

# Newton's method jumps past slow points, so this many of the starts that it solved also descend.
_SLOW_STARTS = 32
# Descents run into the same few valleys, so those that have met are merged after these iterations.
_DESCENTS = 12, 12, 32
# Further starts come from the points that are found, in a few rounds: the middles of the nearest
# pairs, and these offsets along a point's slowest direction.
_ROUNDS, _MOST_PAIRS, _MOST_PROBED, _PROBES = 3, 128, 32, (-0.3, -0.1, 0.1, 0.3)
_MOST_COMPARED = 4096  # points whose distances are all taken at once
_ERROR_MARGIN = 4  # at a triple root, the first-order error is a third of the true one
_SPAN = 0.2  # of a group that is a continuum; rounding scatters a slow point over less
_BETWEEN = 0.382  # of the way from one point to another, which avoids any axis of symmetry
# Far from the starts, gates and activations saturate until whole regions stand still in rounding.
_REACH = 2


class _FoundPoint(NamedTuple):
    """A fixed point, the error of each entry, and roughly the direction in which it is slowest."""

    state: Float[np.ndarray, " n"]
    error: Float[np.ndarray, " n"]
    slowest_direction: Float[np.ndarray, " n"]

    @property
    def is_neutral(self) -> bool:
        return bool(self.error.max() > NEAR)


class Group(NamedTuple):
    """One fixed or slow point, or a continuum of them, for which the first sample stands."""

    samples: States
    dimension: int


def search(system: ConstantInputMap, starts: States) -> tuple[list[Group], list[Group]]:
    """The fixed points and the slow points that the starts lead to."""
    fixed = _FixedList(system)
    report_progress("Newton's method")
    roots = newton(system, starts)
    fixed.add(roots)

    report_progress("slow points", 0.4)
    solved = np.flatnonzero(_found(roots))
    skipped = np.delete(solved, np.s_[:: max(len(solved) // _SLOW_STARTS, 1)])
    ends = np.delete(starts, skipped, 0)
    for iterations in _DESCENTS:
        ends, at_rest = descend(system, _thinned(ends), iterations)
    roots = newton(system, ends)
    fixed.add(roots)

    report_progress("saddles and continua", 0.8)
    fixed.add_neighbours()
    is_neutral = np.array([point.is_neutral for point in fixed.points], bool)
    regular = fixed.states[~is_neutral]
    reach = _REACH * np.max([np.ones(starts.shape[1]), 1 / system.units, *np.abs(regular)], 0)

    def is_in_reach(states: States) -> Bool[np.ndarray, " K"]:
        return (abs(states) <= reach).all(1)

    def settle_fixed(drafts: States) -> States:
        ends = descend(system, drafts, _DESCENTS[-1])[0]
        return np.where([[_is_fixed(system, end)] for end in ends], ends, np.nan)

    def settle_slow(drafts: States) -> States:
        return _slow_points(system, *descend(system, drafts, _DESCENTS[-1]))

    neutral = fixed.states[is_neutral & is_in_reach(fixed.states)]
    may_be_slow = is_in_reach(ends) & ~(abs(roots - ends) <= _SPAN).all(1)
    slow = _slow_points(system, ends[may_be_slow], at_rest[may_be_slow])
    slow = slow[_found(slow)]
    slow = slow[np.argsort([np.linalg.norm(linearise(system, state)[0]) for state in slow])]
    # The ends of a line attractor may lie on kinks, where they look regular.
    groups = _joined(system, np.r_[regular, neutral], settle_fixed, len(regular))
    return groups, _joined(system, _thinned(slow), settle_slow)


def _found(states: States) -> Bool[np.ndarray, " K"]:
    return np.asarray(np.isfinite(states).all(1))


def _errors(system: ConstantInputMap, state: Float[np.ndarray, " n"]) -> Float[np.ndarray, "n n"]:
    """Column j is how far the rounding of residual j may move a fixed point."""
    residual, jacobian, rounding = linearise(system, state)
    # A shift far below rounding makes the Jacobian of an exact continuum invertible.
    shift = np.finfo(state.dtype).eps / np.pi * np.eye(len(state))
    inverse = np.linalg.inv(np.nan_to_num(jacobian) + shift)
    return _ERROR_MARGIN * inverse * np.maximum(rounding, abs(residual))


def _point(system: ConstantInputMap, state: Float[np.ndarray, " n"]) -> _FoundPoint:
    errors = _errors(system, state)
    column = errors[:, abs(errors).max(0).argmax()]
    return _FoundPoint(state, abs(errors).sum(1), column / abs(column).max())


def _is_fixed(system: ConstantInputMap, state: Float[np.ndarray, " n"]) -> bool:
    residual, _, rounding = linearise(system, state)
    return bool((abs(residual) <= rounding).all())


class _FixedList:
    """The distinct fixed points so far."""

    def __init__(self, system: ConstantInputMap):
        self.system = system
        self.points: list[_FoundPoint] = []

    @property
    def states(self) -> States:
        units = self.system.units
        return np.array([point.state for point in self.points], units.dtype).reshape(-1, len(units))

    def add(self, states: States) -> None:
        """Add those that are new. Rows of NaN are passed over."""

        def others(point: _FoundPoint, states: States) -> States:
            return states[(abs(states - point.state) > np.minimum(point.error, NEAR)).any(1)]

        states = states[_found(states)]
        for point in self.points:
            states = others(point, states)
        while len(states):
            self.points.append(_point(self.system, states[0]))
            states = others(self.points[-1], states[1:])

    def add_neighbours(self) -> None:
        """Start between the points, and to either side of each along its slowest direction.

        Saddles lie between attractors, a fold's other point lies along that direction, and so does
        the rest of a line attractor.
        """
        tried = 0
        for _ in range(_ROUNDS):
            states = self.states[:_MOST_COMPARED]
            first, second = np.triu_indices(len(states), 1)
            nearest = scipy.spatial.distance.pdist(states).argsort()
            pairs = nearest[second[nearest] >= tried][:_MOST_PAIRS]
            drafts = [*(states[first[pairs]] + states[second[pairs]]) / 2]
            for point in self.points[tried:_MOST_COMPARED][:_MOST_PROBED]:
                drafts += [point.state + offset * point.slowest_direction for offset in _PROBES]
            tried = len(states)
            self.add(newton(self.system, np.reshape(drafts, (-1, states.shape[1]))))


def _thinned(states: States) -> States:
    """Some of the states, so that each of the others is `NEAR` one in every entry."""
    kept = states[:0]
    while len(states):
        kept = np.r_[kept, states[:1]]
        states = states[abs(states - states[0]).max(1) > NEAR]
    return kept


def _slow_points(system: ConstantInputMap, ends: States, at_rest: np.ndarray) -> States:
    minima = [nearby_minimum(system, *end) for end in zip(ends, at_rest, strict=True)]
    return np.array(minima, ends.dtype).reshape(ends.shape)


def _joined(
    system: ConstantInputMap, states: States, settle: Callable[[States], States], regular: int = 0
) -> list[Group]:
    """Join states along the edges of a minimum spanning tree on which a draft stays put.

    The first `regular` states are never joined directly to one another.
    """
    if len(states) < max(regular + 1, 2):
        return [Group(state[None], 0) for state in states]
    apart = scipy.spatial.distance.cdist(states, states, "chebyshev")
    apart[:regular, :regular] = 0  # which SciPy reads as no edge
    first, second = scipy.sparse.csgraph.minimum_spanning_tree(apart).nonzero()
    drafts = states[first] + _BETWEEN * (states[second] - states[first])
    stays = abs(settle(drafts) - drafts).max(1) < _BETWEEN / 2 * apart[first, second]
    firsts, labels = clusters((first[stays], second[stays]), len(states))
    return [_group(system, states[labels == label]) for label in range(len(firsts))]


def _group(system: ConstantInputMap, states: States) -> Group:
    if np.ptp(states, axis=0).max() < _SPAN:
        return Group(states[:1], 0)
    # The ends of a line attractor are corners, so a sample from its middle stands for it.
    states = states[np.square(states - states.mean(0)).sum(1).argsort()]
    errors = np.linalg.svd(_errors(system, states[0]), compute_uv=False)
    return Group(states, max(int((errors > NEAR).sum()), 1))
