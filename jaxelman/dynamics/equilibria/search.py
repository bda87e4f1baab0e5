"""Find equilibria: branch and prune on batches of boxes, and Newton's method where that stops."""

from typing import NamedTuple

import numpy as np

from ...core.clusters import clusters, near_pairs
from ...core.progress import progress
from ...intervals.arithmetic import Interval
from ...intervals.matrix_bounds import approximate_solve
from .equations import Equations, Points

# Boxes this small, relative to their place, are given up on. So is the search, after so many.
_SMALLEST = 1e-10
_MOST_GIVEN_UP = 20_000
# Unproved equilibria closer than this are one: a triple root is only found to the cube root of eps.
_SAME = 1e-4


class Census(NamedTuple):
    """Disjoint boxes with one equilibrium each, and points that only look like equilibria."""

    enclosures: Interval
    unproved: Points
    examined: int
    reason: str  # why the list may be incomplete


class _Found(NamedTuple):
    """Each of `enclosures` holds an equilibrium, which is the only one in its `territory`."""

    enclosures: Interval
    territories: Interval


def batch_size(size: int) -> int:
    """How many boxes to treat at once, so that their matrices stay in the cache."""
    return max(2**18 // (size + 6) ** 2, 4)


def default_budget(size: int) -> int:
    """A number of boxes that takes about the same time at any size."""
    return int(min(2e6, 5e8 / (size + 4) ** 2 / (1 + size / 200))) + 1


def take_census(
    equations: Equations, region: Interval | None, max_boxes: int, show: bool | None
) -> Census:
    size = equations.size
    box = Interval.everything(size) if equations.obstacle else equations.bounding_box()
    box, reason = box if region is None else box & region, equations.obstacle
    if not np.isfinite(box.magnitude).all():
        reason = reason or "no bound on the equilibria was found; give equilibria() a region"
        room = 1 if equations.obstacle else 100
        box = box & Interval.around(0, room * _reach(equations))

    found, examined = [_Found(*[Interval.everything(0, size)] * 2)], 0
    if not equations.obstacle:
        examined, stopped = _branch_and_prune(equations, box, max_boxes, found, show)
        reason = stopped or reason
    guesses = _guess(equations, box) if reason else np.zeros((0, size))
    if not equations.obstacle:
        guesses = _prove_guesses(equations, guesses, found)
    enclosures, clear = _merge(*map(Interval.concatenate, map(list, zip(*found, strict=True))))
    if region is not None:
        enclosures = enclosures[~enclosures.apart_from(region).any(-1)]
        guesses = guesses[Interval.of(guesses).within(region).all(-1)]
    everything = np.concatenate([enclosures.centre, guesses])
    firsts = _firsts(everything, _SAME) if len(guesses) else np.zeros(0, int)
    reason = reason or "two equilibria could not be told apart" * (not clear)
    return Census(enclosures, everything[firsts[firsts >= len(enclosures)]], examined, reason)


def _branch_and_prune(
    equations: Equations, box: Interval, max_boxes: int, found: list[_Found], show: bool | None
) -> tuple[int, str]:
    """Add to `found`. Return the number of boxes examined, and why the search stopped early."""
    stack, examined, given_up, most = [box[None]], 0, 0, batch_size(equations.size)
    with progress("equilibria", max_boxes, show) as advance:
        while stack and examined < max_boxes and given_up < _MOST_GIVEN_UP:
            boxes = stack.pop()
            while stack and len(boxes) < most:
                boxes = Interval.concatenate([stack.pop(), boxes])
            take = min(most, max_boxes - examined)
            stack += [boxes[:-take]] * (len(boxes) > take)
            count = min(take, len(boxes))
            examined += count
            boxes = _prune(equations, boxes[-take:], found)
            tiny = (boxes.radius <= _SMALLEST * (1e-2 + boxes.magnitude)).all(-1)
            given_up += tiny.sum()
            if not tiny.all():
                stack.append(_split(equations, boxes[~tiny]))
            advance(count, "of the budget")
    if given_up:
        return examined, "an equilibrium is degenerate, or nearly so"
    return examined, f"the search stopped after {examined} boxes; raise max_boxes" * bool(stack)


def _prune(equations: Equations, boxes: Interval, found: list[_Found]) -> Interval:
    """Shrink the boxes, and drop those with no equilibrium or with one that goes to `found`."""
    for _ in range(3):
        drive = equations.drive(boxes)
        stuck = drive.apart_from(Interval.of(0)) & (equations.decay == 0)
        boxes = boxes & drive / equations.decay
        boxes = boxes[~(stuck | (boxes.low > boxes.high)).any(-1)]
    # The test sees a larger box, or an equilibrium on a face would never be inside one.
    centre, radius = boxes.centre, 1.1 * boxes.radius + 10 * _SMALLEST * (1e-2 + boxes.magnitude)
    narrowed, isolated = equations.krawczyk(centre, radius)
    if isolated.any():
        found.append(_tighten(equations, narrowed[isolated], centre[isolated], radius[isolated]))
    boxes = boxes & narrowed
    return boxes[~isolated & ~(boxes.low > boxes.high).any(-1)]


def _tighten(equations: Equations, boxes: Interval, centre: Points, radius: Points) -> _Found:
    """Narrow the enclosures of the equilibria that are alone in `centre ± radius`."""
    active = np.arange(len(boxes))
    for _ in range(200):
        before = boxes[active]
        after = before & equations.krawczyk(before.centre, before.radius)[0]
        boxes[active] = after
        width = after.radius.max(-1)
        active = active[(width < 0.99 * before.radius.max(-1)) & (width > 1e-13)]
        if not len(active):
            break
    inward = np.nextafter(centre - radius, np.inf), np.nextafter(centre + radius, -np.inf)
    return _Found(boxes, Interval(*inward))


def _split(equations: Equations, boxes: Interval) -> Interval:
    """Halve each box along the neuron whose uncertain value moves the equations most."""
    influence = equations.total.magnitude.sum(0)
    slight = 1e-3 * (equations.decay + 1e-3 * influence) + 1e-30

    def effect(neurons: np.ndarray | slice, values: Interval, sides: Interval) -> np.ndarray:
        spread = np.fmin(values.high - values.low, 1e300)
        return influence[neurons] * spread + slight[neurons] * (sides.high - sides.low)

    scores = effect(slice(None), equations.activations.values(boxes), boxes)
    large = boxes.radius > _SMALLEST * (1e-2 + boxes.magnitude)
    neurons = np.where(large, scores, -1).argmax(-1)
    where = np.arange(len(boxes)), neurons
    activations, side = equations.activations.select(neurons), boxes[where]
    low, high = side.low, side.high
    for _ in range(6):
        cut = 0.513 * low + 0.487 * high  # off centre, since symmetric networks rest at 0
        halves = Interval(np.stack([side.low, cut]), np.stack([cut, side.high]))
        left, right = effect(neurons, activations.values(halves), halves)
        low, high = np.where(left < right, cut, low), np.where(left < right, high, cut)
    lower, upper = boxes.high.copy(), boxes.low.copy()
    lower[where] = upper[where] = np.clip((low + high) / 2, side.low, side.high)
    return Interval.concatenate([Interval(boxes.low, lower), Interval(upper, boxes.high)])


def _merge(enclosures: Interval, territories: Interval) -> tuple[Interval, bool]:
    """Keep one enclosure for each equilibrium. Also say if all that overlap are proved the same."""
    # Of two boxes that overlap, the larger reaches the other's centre within its own diameter.
    i, j = near_pairs(enclosures.centre, 2.001 * enclosures.radius.max(-1))
    overlap = (i != j) & ~enclosures[i].apart_from(enclosures[j]).any(-1)
    i, j = i[overlap], j[overlap]
    same = enclosures[i].within(territories[j]).all(-1)
    same |= enclosures[j].within(territories[i]).all(-1)
    return enclosures[clusters((i, j), len(enclosures))[0]], bool(same.all())


def _firsts(points: Points, distance: float) -> np.ndarray:
    """The first index of each cluster of points. For large coordinates the distance is relative."""
    places = np.arcsinh(points)
    # Thousands of starts can end at one point, and their pairs would be millions.
    distinct = np.sort(np.unique(np.round(places * 4 / distance), return_index=True, axis=0)[1])
    return distinct[clusters(near_pairs(places[distinct], distance), len(distinct))[0]]


def _reach(equations: Equations) -> Points:
    """How far activations of size 1 can drive each neuron."""
    drive = equations.total.magnitude.sum(1) + abs(equations.bias)
    return 1 + drive / np.where(equations.decay > 0, equations.decay, 1)


def _guess(equations: Equations, box: Interval) -> Points:
    """Equilibria in floating point, from seeded starts of every size."""
    size, rng = equations.size, np.random.default_rng(0)
    count = int(np.clip(3e8 / size**3, 8, 2000))
    starts = rng.uniform(box.low, np.maximum(box.low, box.high), (max(count, 500), size))
    starts[::2] *= 10 ** rng.uniform(-2, 0, starts[::2].shape)
    starts[0] = 0
    settled, pace = starts, 0.5 / np.where(equations.decay > 0, equations.decay, 1)
    for _ in range(100):  # the undelayed flow finds stable ones, at n² a step
        settled = settled - pace * equations.residual(settled)
    settled = settled[np.isfinite(settled).all(-1)]
    settled = settled[_firsts(settled, 1e-3)]
    settled = settled[np.argsort(abs(equations.residual(settled)).max(-1))[: 4 * count]]
    starts = np.concatenate([settled, starts[:count]])
    parts = np.array_split(starts, -(-len(starts) // batch_size(size)))
    points = np.concatenate([_newton(equations, part.copy()) for part in parts])
    return points[_firsts(points, 1e-7)]


def _newton(equations: Equations, x: Points) -> Points:
    """The points that damped Newton steps bring to a residual at the level of rounding."""
    active, residual = np.arange(len(x)), equations.residual(x)
    for _ in range(60):
        jacobian = equations.jacobian(equations.slopes(x[active]))
        jacobian += 1e-14 * np.eye(equations.size)  # a line of equilibria makes it singular
        step = approximate_solve(jacobian, residual[active, :, None])[..., 0]
        trials = x[active] - np.array([1, 0.4, 0.1, 0.01])[:, None, None] * step
        misses = equations.residual(trials)
        norms = np.fmin(np.linalg.norm(misses, axis=-1), np.inf)
        better = norms.min(0) < 0.999 * np.linalg.norm(residual[active], axis=-1)
        best, active = (norms.argmin(0)[better], np.flatnonzero(better)), active[better]
        x[active], residual[active] = trials[best], misses[best]
        if not len(active):
            break
    terms = abs(equations.values(x)) @ equations.total.magnitude.T + abs(equations.bias)
    return x[(abs(residual) <= 1e-13 * (terms + terms.max(-1, keepdims=True) + 1e-3)).all(-1)]


def _prove_guesses(equations: Equations, guesses: Points, found: list[_Found]) -> Points:
    """Add the guesses that pass Krawczyk's test to `found`, and return the others."""
    for share in (1e-6, 1e-10):
        radius = share * (1 + abs(guesses))
        narrowed, isolated = equations.krawczyk(guesses, radius)
        found.append(_tighten(equations, narrowed[isolated], guesses[isolated], radius[isolated]))
        guesses = guesses[~isolated]
    return guesses
