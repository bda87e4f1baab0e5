"""Find every change of stability between the points of a leg, for all links at once.

Each round cuts every doubtful link (`doubts.py`) in three:

- Where a level changes its sign, the two new points straddle a parabola's root, by as much as the
  secant would miss it. The link shrinks quadratically, and no point is solved at the event
  itself, where a branch point would make the equations singular.
- Where a level is so curved that it may cross zero and come back, the pieces are equal. They are
  also equal at a kink, where the level jumps.

A link whose inner points do not connect its ends was a jump to another branch. That happens where
two branches nearly cross. It is reported as a break, from which the leg is followed again.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from .doubts import SHORT, Doubts, doubtful_links
from .kinds import AbstractKind, Crossings
from .points import Flags, Indices, Numbers, PathLinks, Points

_THIRD = 1 / 3
# Newton's last correction, as a share of the length that the link will have after the next round.
_TOLERANCE = 1e-2
# Cutting in three, a link reaches the shortest length in fewer rounds than this.
_MOST_ROUNDS = 40


class Findings(NamedTuple):
    """What the search of some legs has shown.

    Attributes:
        crossings: The links that hold events.
        samples: New points that are not crowded round an event.
        breaks: The first points of links that do not connect.
        gaps: The lengths of those links.
    """

    crossings: list[Crossings]
    samples: list[Points]
    breaks: list[Points]
    gaps: list[Numbers]


def search(kind: AbstractKind, chain: Points, most_links: int) -> Findings:
    """Examine the links between the consecutive points of each leg."""
    findings, linked = Findings([], [], [], []), chain.leg[1:] == chain.leg[:-1]
    for rounds in range(_MOST_ROUNDS + 1):
        doubts = doubtful_links(kind, chain, linked, rounds == 0)
        if doubts is None:
            break
        a, b = chain.take(doubts.first), chain.take(doubts.first + 1)
        links, width = PathLinks.between(a, b, kind.weights), b.place - a.place
        is_short = doubts.is_short
        crowded = np.bincount(a.leg)[a.leg] > most_links
        # No plane across a link that turns back meets it only once.
        turns_back = ~(links.cosine > 0)
        final = doubts.is_known | turns_back | crowded | (rounds == _MOST_ROUNDS)
        rows = np.flatnonzero(~final)
        if len(rows):
            chain, kept, is_even = _cut(kind, a, b, links, doubts, rows)
            final[rows[~kept]] = True
            broken = rows[~kept & ~is_short[rows]]
            findings.breaks.append(a.take(broken))
            findings.gaps.append(width[broken])
            is_inner = np.tile([False, True, True, False], kept.sum())
            is_spread = np.repeat((is_even & ~is_short[rows])[kept], 4)
            findings.samples.append(chain.take(is_inner & is_spread))
            linked = np.arange(chain.rows - 1) % 4 != 3
        if len(done := np.flatnonzero(final & doubts.crosses)):
            ends = a.take(done), b.take(done)
            at = _interpolate(*ends, links.take(done), doubts.root[done])
            smooth = np.isfinite(doubts.error) & links.are_connected
            findings.crossings.append(Crossings(ends[0], at, ends[1], smooth[done]))
        if not len(rows):
            break
    return findings


def _cut(
    kind: AbstractKind, a: Points, b: Points, links: PathLinks, doubts: Doubts, rows: Indices
) -> tuple[Points, Flags, Flags]:
    """Cut the links at `rows` in three.

    Returns:
        A chain with four points for each link that could be cut, which links those are, and which
        were cut evenly.
    """
    margin = np.maximum(doubts.error, doubts.gap)[rows]
    is_even = ~(margin < _THIRD)
    root = doubts.root[rows]
    # Near an end, one new point is enough, and the other goes to the middle.
    low, high = root - margin, root + margin
    low, high = np.where(low > margin / 8, low, high), np.where(high < 1 - margin / 8, high, low)
    is_single = low == high
    low = np.where(is_single & (root > 0.5), low / 2, low)
    high = np.where(is_single & (root <= 0.5), (1 + high) / 2, high)
    shares = np.where(is_even[:, None], [_THIRD, 2 * _THIRD], np.stack([low, high], 1))

    chain, kept = _sample(kind, a.take(rows), b.take(rows), links.take(rows), shares)
    if len(again := np.flatnonzero(~kept & ~is_even)):
        # The points may only have been too near a singular one.
        some, shares = rows[again], np.tile([_THIRD, 2 * _THIRD], (len(again), 1))
        even, kept[again] = _sample(kind, a.take(some), b.take(some), links.take(some), shares)
        chain = chain.put((4 * again[:, None] + np.arange(4)).ravel(), even)
        is_even[again] = True

    # Signs that change back and forth in such a link are rounding, so it stays whole.
    is_noisy = (doubts.is_faint & doubts.is_short)[rows]
    if is_noisy.any():
        states = np.column_stack([(kind.levels(chain) > 0).sum(1), chain.signs])
        states = states.reshape(len(rows), 4, -1)
        flickers = abs(np.diff(states, axis=1)).sum(1) > abs(states[:, 3] - states[:, 0])
        kept &= ~(is_noisy & flickers.any(1))
    return chain if kept.all() else chain.take(np.repeat(kept, 4)), kept, is_even


def _sample(
    kind: AbstractKind, a: Points, b: Points, links: PathLinks, shares: Float[np.ndarray, "count 2"]
) -> tuple[Points, Flags]:
    """Each link's ends with two points between them, and whether those four are connected."""
    count, twice = a.rows, np.repeat(np.arange(a.rows), 2)
    guess, heading = links.take(twice).at(shares.ravel())
    near, width = a.take(twice), (b.place - a.place)[twice]
    near = near._replace(place=near.place + shares.ravel() * width)
    normal = heading * np.square(b.scale[twice]) * kind.weights
    tolerance = _TOLERANCE * width * np.square(shares[:, 1] - shares[:, 0])[twice]
    inner, solved = kind.correct(near, guess, normal, tolerance)
    solved, each = solved & kind.holds(inner), np.arange(count)
    order = np.stack([each, count + 2 * each, count + 2 * each + 1, 3 * count + each], 1)
    points = Points.join([a, inner, b])
    starts, ends = points.take(order[:, :3].ravel()), points.take(order[:, 1:].ravel())
    pieces = PathLinks.between(starts, ends, kind.weights)
    # In a short piece, rounding or a kink is the likelier cause of a turn.
    connected = pieces.are_connected | (pieces.length < SHORT * np.repeat(b.coarse, 3))
    good = np.all(np.hstack([solved.reshape(-1, 2), connected.reshape(-1, 3)]), axis=1)
    return points.take(order.ravel()), good


def _interpolate(a: Points, b: Points, links: PathLinks, shares: Numbers) -> Points:
    z, heading = links.at(shares)
    return a._replace(
        place=a.place + shares * (b.place - a.place),
        z=z,
        tangent=heading / links.length[:, None],
        exponents=a.exponents + shares[:, None] * (b.exponents - a.exponents),
    )
