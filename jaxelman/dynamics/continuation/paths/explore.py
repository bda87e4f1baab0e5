"""Follow legs and find their events, again from any place where a leg has jumped."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .events import Findings, search
from .follow import StepLimits, follow
from .kinds import AbstractKind, Crossings, End
from .points import Numbers, Points, Vectors, length, peak

# The first step's change of a parameter, in longest steps.
_FIRST_STEP = 0.29
# How often a leg is followed again from a break. Each time the steps there are shorter.
_MOST_REPAIRS = 24


class Departure(NamedTuple):
    """Where the legs of some branches begin.

    Attributes:
        firsts: The first point of each leg, in the order of the legs.
        goals: Where each leg has gone round a loop.
        birth: If there is one branch and it is born at a bifurcation, that point. No leg holds it.
    """

    firsts: Points
    goals: Vectors
    birth: Points | None = None

    @classmethod
    def both_ways(cls, points: Points) -> "Departure":
        firsts = Points.join([points, points.reversed()._replace(leg=points.leg + 1)]).in_order()
        return cls(firsts, firsts.z)


def explore(
    kind: AbstractKind, start: Departure, limits: StepLimits, report: Callable[[Points], None]
) -> tuple[Points, Crossings, dict[int, End]]:
    """All points and all crossings in order, and the end of each leg."""
    firsts, varied = start.firsts, len(kind.names)
    steps = _FIRST_STEP * limits.max_step / peak((firsts.tangent * firsts.scale)[:, -varied:])
    if start.birth is not None:
        steps = np.minimum(steps, length((firsts.z - start.birth.z) * firsts.scale, kind.weights))
    none = firsts.take(slice(0))
    tables, crossings, ends = [none], [Crossings(none, none, none, np.zeros(0, bool))], {}
    if start.birth is not None and firsts.rows == 2 and np.ptp(firsts.unstable):
        # Stability changes at a transcritical point, so it is an event of this branch too.
        at = start.birth._replace(place=np.full(1, -1.0))
        crossings.append(
            Crossings(firsts.take([1]).reversed(), at, firsts.take([0]), np.ones(1, bool))
        )
    for repairs in range(_MOST_REPAIRS + 1):
        if not firsts.rows:
            break
        goals = start.goals[np.searchsorted(start.firsts.leg, firsts.leg)]
        chain, reasons = follow(kind, firsts, steps, goals, limits, report)
        ends.update(zip(firsts.leg.tolist(), map(End, reasons.tolist()), strict=True))
        findings = search(kind, chain, limits.max_steps)
        for leg in firsts.leg[reasons == End.merged]:
            last = chain.take([np.searchsorted(chain.leg, leg, "right") - 1])
            findings.samples.append(at := kind.merge(last))
            findings.crossings.append(Crossings(last, at, at, np.ones(1, bool)))
        firsts, gaps = _first_breaks(findings, none)
        steps = gaps / 4
        # What lies beyond a break belongs to another branch.
        cuts = np.full(start.firsts.leg.max() + 1, np.inf)
        cuts[firsts.leg] = firsts.place
        tables += [
            table.take(table.place < cuts[table.leg]) for table in (chain, *findings.samples)
        ]
        crossings += [some.take(some.at.place < cuts[some.at.leg]) for some in findings.crossings]
        if repairs == _MOST_REPAIRS:
            tables.append(firsts)
            ends.update(dict.fromkeys(firsts.leg.tolist(), End.stalled))
    joined = Crossings.join(crossings)
    order = np.lexsort((joined.at.place, joined.at.leg))
    return Points.join(tables).in_order(), _reconciled(joined.take(order)), ends


def _reconciled(crossings: Crossings) -> Crossings:
    """Join two close links if one shows a real crossing in its count, and the other in its signs.

    The point between them is so near the event that rounding has put its exponent on one side, and
    its determinant on the other.
    """
    before, at, after, smooth = crossings
    if before.signs.shape[1] < 2:
        return crossings
    change = after.unstable - before.unstable
    is_odd = (change + (before.signs != after.signs)[:, 1:].sum(1)) % 2 == 1
    is_close = (np.diff(at.leg) == 0) & (before.place[1:] - after.place[:-1] < at.coarse[1:])
    kept = np.ones(at.rows, bool)
    for row in np.flatnonzero(is_odd[:-1] & is_odd[1:] & is_close).tolist():
        if is_odd[row]:
            own, other = (row, row + 1) if change[row] else (row + 1, row)
            before = before.put(slice(own, own + 1), before.take([row]))
            after = after.put(slice(own, own + 1), after.take([row + 1]))
            kept[other], is_odd[row + 1] = False, False
    return Crossings(before, at, after, smooth).take(kept)


def _first_breaks(findings: Findings, none: Points) -> tuple[Points, Numbers]:
    """The first break of each leg that has one, and the length of its link."""
    breaks, gaps = Points.join([none, *findings.breaks]), np.concatenate([[], *findings.gaps])
    order = np.lexsort((breaks.place, breaks.leg))
    first = order[np.unique(breaks.leg[order], return_index=True)[1]]
    return breaks.take(first), gaps[first]
