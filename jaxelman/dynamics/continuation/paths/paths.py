"""Whole branches, put together from their two legs."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .explore import Departure, explore
from .follow import StepLimits
from .kinds import AbstractKind, End, Event
from .points import PathLinks, Points, peak

_FAR = 1e300  # a place beyond all others
# A root of a link's cubic may be this far outside the link, or off the real axis.
_ROOT_SLACK = 1e-9
# The slope of an exponent by the arclength is mostly 0.3 to 10 where it crosses zero.
_FLAT = 0.05
# At a steeper crossing, the worst rounding may still shift an event by more than this arclength.
_MOST_SHIFT = 1e-3


class Passage(NamedTuple):
    """An event on a branch.

    Attributes:
        event: What happens.
        unstable: The counts of unstable directions before and after it.
        index: How many points come before it.
        direction: -1 if the branch passes it the other way than its leg did, and otherwise 1.
    """

    event: Event
    unstable: tuple[int, int]
    index: int
    direction: int = 1


class Paths:
    """The branches of some members of a batch. Each is put together only once it is asked for.

    Attributes:
        kind: Their equations.
        at_events: The points of all events, by `Event.row`.
        event_parameters: The parameters of those points.
        is_flat: Whether the critical exponent hardly changes there, so that rounding moves it far.
    """

    def __init__(
        self,
        kind: AbstractKind,
        start: Departure,
        limits: StepLimits,
        report: Callable[[Points], None],
    ):
        with np.errstate(all="ignore"):  # the rows of failed corrections hold anything
            points, crossings, self._ends = explore(kind, start, limits, report)
            before, at, after, _ = crossings
            events = kind.events(crossings) if at.rows else []
        self.kind, self.at_events, self.event_parameters = kind, at, kind.parameters(at)
        rise = sum(abs(end.rates).min(1, initial=np.inf) for end in (before, after))
        least_slope = np.maximum(_FLAT, kind.level_noise(at) / _MOST_SHIFT)
        self.is_flat = rise < least_slope * (after.place - before.place)
        self._is_born, is_repeated = start.birth is not None, np.zeros(points.rows, bool)
        for row in (event.row for event in events if event.is_last):
            is_repeated |= (points.leg == at.leg[row]) & (points.place > at.place[row])
            self._ends[int(at.leg[row])] = End.merged
        self._table = table = self._with_birth(points.take(~is_repeated), start.birth)

        # NumPy orders complex numbers by their real parts first.
        rows = np.searchsorted(table.leg + 1j * table.place, at.leg + 1j * at.place)
        indices = rows - np.searchsorted(table.leg, at.leg)
        facts = np.column_stack([at.leg, before.unstable, after.unstable, indices]).tolist()
        self._passages: dict[int, list[Passage]] = defaultdict(list)
        for event in events:
            leg, count_before, count_after, index = facts[event.row]
            passages = self._passages[leg]
            if not (passages and passages[-1].event.is_last):
                passages.append(Passage(event, (count_before, count_after), index))

    def _with_birth(self, points: Points, birth: Points | None) -> Points:
        """Begin both legs at the birth, and end a closed one there."""
        if birth is None:
            return points
        tables = [points]
        for leg, copy in enumerate([birth, birth.reversed()]):
            for place in (-_FAR, _FAR)[: 1 + (self._ends.get(leg) == End.closed)]:
                tables.append(copy._replace(leg=birth.leg + leg, place=np.full(1, place)))
        return Points.join(tables).in_order()

    def ends(self, member: int) -> tuple[End, End]:
        """Why a branch ends, at its first point and at its last."""
        backward, forward = (self._ends.get(leg) for leg in (2 * member + 1, 2 * member))
        if End.closed in (backward, forward):
            return End.closed, End.closed
        missing = End.merged if self._is_born else End.no_start
        return missing if backward is None else backward, missing if forward is None else forward

    def _legs(self, member: int) -> tuple[slice, slice, list[Passage], list[Passage]]:
        """The rows of the backward and the forward leg, and their events. A loop needs one leg."""
        forward, backward = 2 * member, 2 * member + 1
        legs = self._table.leg
        first, middle, last = legs.searchsorted([forward, backward, backward + 1]).tolist()
        if self._ends.get(forward) == End.closed:
            return slice(0, 0), slice(first, middle), [], self._passages[forward]
        if self._ends.get(backward) == End.closed:
            return slice(0, 0), slice(middle, last), [], self._passages[backward]
        # The legs share their first point.
        rows = slice(min(middle + 1, last), last), slice(first, middle)
        return *rows, self._passages[backward], self._passages[forward]

    def points(self, member: int) -> Points:
        """A branch from end to end."""
        backward, forward, *_ = self._legs(member)
        turned = self._table.take(backward).take(slice(None, None, -1)).reversed()
        return Points.join([turned, self._table.take(forward)])

    def passages(self, member: int) -> list[Passage]:
        """Its events, in the same order."""
        rows, _, backward, forward = self._legs(member)
        count = rows.stop - rows.start
        turned = [
            Passage(event, (after, before), count + 1 - index, -1)
            for event, (before, after), index, _ in backward[::-1]
        ]
        return turned + [Passage(p.event, p.unstable, count + p.index) for p in forward]

    def solve_at(self, member: int, entry: int, value: float) -> Points:
        """All points of a branch at which one entry of the solution has a value."""
        points, kind = self._with_events(member), self.kind
        if points.rows < 2:
            return points.take(points.z[:, entry] == value)
        with np.errstate(all="ignore"):  # an event may lie on a point, and their link is then empty
            links = PathLinks.between(
                points.take(slice(-1)), points.take(slice(1, None)), kind.weights
            )
        cubics = np.stack([term[:, entry] for term in links.coefficients], 1) - [value, 0, 0, 0]
        may_reach = abs(cubics[:, 0]) <= 2 * abs(cubics[:, 1:]).sum(1)
        roots = sorted(
            (row, root.real)
            for row in np.flatnonzero(may_reach & (links.length > 0))
            for root in np.roots(cubics[row, ::-1])
            if abs(root - np.clip(root.real, 0, 1)) < _ROOT_SLACK
        )
        if not roots:
            return points.take(slice(0))
        rows, shares = map(np.array, zip(*roots, strict=True))
        guess, normal = links.take(rows).at(shares)[0], np.zeros((len(rows), len(kind.weights)))
        guess[:, entry], normal[:, entry] = value, 1
        found, solved = kind.correct(points.take(rows + 1), guess, normal, 0 * shares, True)
        found.z[:, entry] = value
        distinct = []
        for row in np.flatnonzero(solved).tolist():
            others = found.take(distinct)
            copies = kind.nearest_copy(np.tile(found.z[row], (others.rows, 1)), others)
            if not (peak((copies - others.z) * others.scale) < others.coarse).any():
                distinct.append(row)
        return found.take(distinct)

    def _with_events(self, member: int) -> Points:
        """A branch with its events among its points. Then no link hides a fold or a kink."""
        points, passages = self.points(member), self.passages(member)
        events = self.at_events.take([passage.event.row for passage in passages])
        directions = np.array([passage.direction for passage in passages])
        events = events._replace(tangent=directions[:, None] * events.tangent)
        places = [*range(points.rows), *(passage.index - 0.5 for passage in passages)]
        return Points.join([points, events]).take(np.argsort(places, kind="stable"))
