"""Interval branch and prune, which finds all zeros of a system of equations in a box.

Boxes are narrowed, and halved, until Krawczyk's test (1969) proves that each holds one zero or
none. See Neumaier, "Interval Methods for Systems of Equations" (1990), chapter 5. The search goes
depth first, on a batch of boxes at a time. A box that has become too narrow to pass the test is
enlarged again (Rump's epsilon-inflation), so a zero may be found twice, and the copies are merged.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from jaxtyping import Bool, Float

from ..core.clusters import Indices, clusters, near_pairs
from .arithmetic import Interval

Points = Float[np.ndarray, "K _"]

# The search ends after giving up on this many boxes, as it would never cover a continuum of zeros.
_MOST_GIVEN_UP = 20_000
# The test sees a box that is this much larger, or a zero on a face would never lie inside one.
_OVERLAP = 1.1
# A box is inflated by this factor, at most this many times. More times seldom help.
_INFLATION, _INFLATIONS = 2.0, 3
# An enclosure is narrowed for as long as some side shrinks to this share, and at most so often.
_STILL_SHRINKING, _MOST_NARROWINGS = 0.99, 200
# A cut is placed by this many bisections. They are off centre, since symmetric networks rest at 0.
_CUT_BISECTIONS, _OFF_CENTRE = 6, 0.487
# Sides this short, relative to their place, are not cut.
SHORTEST_SIDE = 1e-10


@runtime_checkable
class BoxEquations(Protocol):
    """What the search needs of a system of equations. Boxes have shape (K, n)."""

    def narrow(self, boxes: Interval) -> Interval:
        """Cheaply cut off parts without a zero, and drop the boxes of which nothing is left."""
        ...

    def krawczyk(self, centre: Points, radius: Points) -> tuple[Interval, Bool[np.ndarray, " K"]]:
        """Boxes that hold all zeros in `centre ± radius`, and where there is exactly one."""
        ...

    def halve(self, boxes: Interval, allowed: Bool[np.ndarray, "K n"]) -> Interval:
        """Cut each box in two, across one of the `allowed` sides."""
        ...

    def least_radius(self, boxes: Interval) -> Float[np.ndarray, "*batch n"]:
        """The radius below which a side is not worth cutting."""
        ...

    def blur(self, boxes: Interval) -> Points:
        """How far uncertain coefficients may move a zero that can still be isolated."""
        ...


class IsolatedZeros(NamedTuple):
    """Each of `enclosures` holds a zero, which is the only one in its box of `unique_in`."""

    enclosures: Interval
    unique_in: Interval

    @classmethod
    def join(cls, parts: "list[IsolatedZeros]", size: int) -> "IsolatedZeros":
        empty = Interval.everything(0, size)
        return cls(
            Interval.concatenate([empty, *(part.enclosures for part in parts)]),
            Interval.concatenate([empty, *(part.unique_in for part in parts)]),
        )


class BoxSearch(NamedTuple):
    """The outcome. `zeros` holds all, perhaps repeated, unless it `gave_up` or `ran_out`."""

    zeros: IsolatedZeros
    examined: int
    gave_up: bool  # on a box too small to cut
    ran_out: bool  # of budget


def branch_and_prune(
    equations: BoxEquations,
    box: Interval,
    max_boxes: int,
    batch_size: int,
    report: Callable[[int], None],
) -> BoxSearch:
    """Search `box`, of shape (n,). `report` is told the number of boxes examined so far."""
    stack, found, examined, given_up = [box[None]], [], 0, 0
    while stack and examined < max_boxes and given_up < _MOST_GIVEN_UP:
        boxes = _pop(stack, min(batch_size, max_boxes - examined))
        examined += len(boxes)
        zeros, boxes = isolate(equations, equations.narrow(boxes))
        found.append(zeros)
        allowed = boxes.radius > equations.least_radius(boxes)
        can_cut = allowed.any(-1)
        given_up += int((~can_cut).sum())
        if can_cut.any():
            stack.append(equations.halve(boxes[can_cut], allowed[can_cut]))
        report(examined)
    return BoxSearch(IsolatedZeros.join(found, len(box)), examined, given_up > 0, bool(stack))


def isolate(equations: BoxEquations, boxes: Interval) -> tuple[IsolatedZeros, Interval]:
    """The zeros that Krawczyk's test isolates in or near the boxes, and what is left to search."""
    zeros, images, isolated = _test(equations, boxes)
    rest = boxes & images
    undecided = ~isolated & ~(rest.low > rest.high).any(-1)
    rest, images = rest[undecided], images[undecided]
    # Cutting cannot make a box smaller than the set of zeros that uncertain coefficients allow.
    blurred = (images.radius <= equations.blur(rest)).all(-1)
    inflated, succeeded = isolate_by_inflation(equations, (rest | images)[blurred])
    remaining = ~blurred
    remaining[blurred] = ~succeeded
    return IsolatedZeros.join([zeros, inflated], boxes.shape[-1]), rest[remaining]


def isolate_by_inflation(
    equations: BoxEquations, boxes: Interval
) -> tuple[IsolatedZeros, Bool[np.ndarray, " K"]]:
    """Enlarge small boxes until they pass the test. Return the zeros, and which boxes passed."""
    found, passed = [], np.zeros(len(boxes), bool)
    for _ in range(_INFLATIONS):
        if not len(boxes):
            break
        boxes = Interval.around(boxes.centre, _INFLATION * boxes.radius)
        zeros, images, isolated = _test(equations, boxes)
        found.append(zeros)
        passed[~passed] = isolated
        boxes = (boxes | images)[~isolated]
    return IsolatedZeros.join(found, boxes.shape[-1]), passed


def merge(zeros: IsolatedZeros) -> tuple[Indices, bool]:
    """The first enclosure of each zero. Also say whether all that overlap are proved the same."""
    enclosures, unique_in = zeros
    # Of two boxes that overlap, the larger reaches the other's centre within its own diameter.
    i, j = near_pairs(enclosures.centre, 2.001 * enclosures.radius.max(-1))
    overlap = (i != j) & ~enclosures[i].apart_from(enclosures[j]).any(-1)
    i, j = i[overlap], j[overlap]
    same = enclosures[i].within(unique_in[j]).all(-1) | enclosures[j].within(unique_in[i]).all(-1)
    firsts, _ = clusters((i, j), len(enclosures))
    return firsts, bool(same.all())


def cut_evenly(
    boxes: Interval, sides: Indices, effect: Callable[[Interval], np.ndarray]
) -> Interval:
    """Cut each box in two across one side, where the halves of that side have equal `effect`."""
    chosen = np.arange(len(boxes)), sides
    side = boxes[chosen]
    low, high = side.low, side.high
    for _ in range(_CUT_BISECTIONS):
        cut = (1 - _OFF_CENTRE) * low + _OFF_CENTRE * high
        left, right = effect(Interval(np.stack([side.low, cut]), np.stack([cut, side.high])))
        low, high = np.where(left < right, cut, low), np.where(left < right, high, cut)
    lower, upper = boxes.copy(), boxes.copy()
    lower.high[chosen] = upper.low[chosen] = np.clip(low / 2 + high / 2, side.low, side.high)
    return Interval.concatenate([lower, upper])


def _pop(stack: list[Interval], count: int) -> Interval:
    """Take up to `count` boxes from the top of the stack."""
    boxes = stack.pop()
    while stack and len(boxes) < count:
        boxes = Interval.concatenate([stack.pop(), boxes])
    if len(boxes) > count:
        stack.append(boxes[:-count])
    return boxes[-count:]


def _test(
    equations: BoxEquations, boxes: Interval
) -> tuple[IsolatedZeros, Interval, Bool[np.ndarray, " K"]]:
    """Krawczyk's test just around each box: the zeros, the boxes' images, and which passed."""
    centre, radius = boxes.centre, _OVERLAP * boxes.radius + equations.least_radius(boxes)
    images, isolated = equations.krawczyk(centre, radius)
    centre, radius = centre[isolated], radius[isolated]
    tested = Interval(np.nextafter(centre - radius, np.inf), np.nextafter(centre + radius, -np.inf))
    return IsolatedZeros(_tighten(equations, images[isolated]), tested), images, isolated


def _tighten(equations: BoxEquations, enclosures: Interval) -> Interval:
    """Narrow the enclosures of isolated zeros, in place, by repeating the test."""
    active = np.arange(len(enclosures))
    # An enclosure of 0 could shrink for ever, so stop far below the least radius there.
    enough = 1e-2 * equations.least_radius(Interval.of(np.zeros(enclosures.shape[-1])))
    for _ in range(_MOST_NARROWINGS):
        if not len(active):
            break
        before = enclosures[active]
        after = before & equations.krawczyk(before.centre, before.radius)[0]
        enclosures[active] = after
        shrinking = (after.radius < _STILL_SHRINKING * before.radius) & (after.radius > enough)
        active = active[shrinking.any(-1)]
    return enclosures
