"""Hypothesis H2 of `mam.py`, for one pair of neurons x and y in neighbouring fields.

Whatever the other neurons do, an equilibrium lies in two bands:

    y between H-(x) and H+(x), where H±(x) = gain f(x) ± offset;   x between G-(y) and G+(y).

If the bands cross three times, the pair triples the number of equilibria.
"""

import dataclasses
import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ...batching.host import report_progress
from ...dynamics.equilibria.equations import Equations
from ...intervals.arithmetic import EPSILON, Interval, Operand, above
from ...models.activations import Activation

# The points of a curve, and of each grid that zooms in on a place. It is odd, so that 0 is one.
_GRID = 257
# Six zooms of 256 each bring a crossing down to rounding, and two are ample for a witness.
_CROSSING_ZOOMS, _WITNESS_ZOOMS = 6, 2
# A grid that is even in asinh(x) from -14 to 14 is a million times finer at 0 than at its ends.
_STRETCH = 14


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Pair:
    """Two neurons x and y of a MAM that feed each other, and whether that makes them bistable.

    Whatever the other neurons do, at an equilibrium y lies between the envelope curves
    `H±(x) = gain f(x) ± offset`, and x between `G±(y)`. Hypothesis H2 asks that these two bands
    cross three times. Two points between the crossings, the witnesses, prove that.

    Attributes:
        neurons: The indices of x and y.
        holds: Whether H2 is proved for this pair.
        gains: The gains of H and of G.
        offsets: The offsets of H and of G.
        h_curves: Rows x, H-(x) and H+(x), for plotting.
        g_curves: Rows y, G-(y) and G+(y).
        witnesses: The best two points (x, y) found for H2.
        margins: By how much each witness meets its inequality in H and its inequality in G.
        crossings: The points (x, y) at the left and right end of each of the three regions where
            the bands cross. Empty unless `holds`, like `boxes`.
        boxes: `boxes[region, neuron]` is `(low, high)`. The first and last are proved invariant.

    Example:
        ```python
        mam = je.MAM.from_weights([[0, 3], [3, 0]], 1.0, fields=(1, 1))
        (pair,) = je.certify(mam).paper.pairs
        assert pair.holds and pair.neurons == (0, 1) and len(pair.boxes) == 3
        ```
    """

    neurons: tuple[int, int]
    holds: bool
    gains: Float[np.ndarray, "2"]
    offsets: Float[np.ndarray, "2"]
    h_curves: Float[np.ndarray, "3 samples"]
    g_curves: Float[np.ndarray, "3 samples"]
    witnesses: Float[np.ndarray, "2 2"]
    margins: Float[np.ndarray, "2 2"]
    crossings: Float[np.ndarray, "regions 2 2"]
    boxes: Float[np.ndarray, "regions 2 2"]

    def __repr__(self) -> str:
        x, y = (f"x{neuron}" for neuron in self.neurons)
        curves = (
            f"{name}± = {gain:.4g} f({argument}) ± {offset:.4g}"
            for name, argument, gain, offset in zip(
                "HG", (x, y), self.gains, self.offsets, strict=True
            )
        )
        if not self.holds:
            same_sign = np.sign(self.gains).prod() > 0
            cause = (
                "three crossings were not found"
                if same_sign
                else "the two weights do not have the same sign"
            )
            return ", ".join(curves) + f"; {cause}"
        outer = (" × ".join(f"[{a:.4f}, {b:.4f}]" for a, b in box) for box in self.boxes[::2])
        points = (f"({x:.4f}, {y:.4f})" for x, y in self.witnesses)
        lines = ", ".join(curves), "witnesses " + " and ".join(points)
        return "\n".join([*lines, "invariant " + " and ".join(outer)])


class _Band(NamedTuple):
    """`gain * f(x) ± offset`."""

    activation: Activation
    gain: Interval
    offset: float

    def __call__(self, x: Operand) -> Interval:
        return (self.activation.values(Interval.of(x)) * self.gain).widened(self.offset)

    def curves(self, reach: float) -> np.ndarray:
        x = np.linspace(-reach, reach, _GRID)
        return np.array([x, self(x).low, self(x).high])


def paired_neurons(fields: tuple[int, ...]) -> list[tuple[int, int]]:
    """Fields pair up in order, and so do their neurons, as far as both have any."""
    starts = [0, *itertools.accumulate(fields)]
    return [
        (starts[k] + i, starts[k + 1] + i)
        for k in range(0, len(fields) - 1, 2)
        for i in range(min(fields[k : k + 2]))
    ]


def bounds_delta(equations: Equations) -> np.ndarray:
    """The bound δ on each |x|, with enough to spare for the rounding of the box test."""
    drive = equations.total_range.magnitude @ equations.activations.value_bounds.magnitude
    delta = (drive + equations.bias_range.magnitude) / equations.decay_range.low
    return above(delta * (1 + 2 * _spare(equations)), equations.size + 4)


def _spare(equations: Equations) -> float:
    """The most by which `Equations.image` overestimates a box, as a share of δ."""
    return 32 * (equations.size + 8) * EPSILON + 3 * equations.rounding


def examine_pair(equations: Equations, neurons: tuple[int, int], delta: np.ndarray) -> Pair:
    """Seek witnesses for H2, and with them the crossings and the invariant boxes."""
    report_progress(f"the pair of neurons {neurons}")
    first, second = neurons
    H, G = _band(equations, first, second, delta), _band(equations, second, first, delta)
    # A little beyond δ, where the loop is sure to push inward.
    x_reach, y_reach = 1.05 * delta[list(neurons)] + 1e-6
    gains = np.array([H.gain.centre, G.gain.centre])

    def inward(x: np.ndarray) -> np.ndarray:
        """Row 0 is positive where the loop through y must lower x, and row 1 where raise it."""
        image = G(H(x))
        return np.array([x - image.high, image.low - x])

    witnesses, margins = _witnesses(H, G, _best_places(inward, x_reach), np.sign(gains[0]))
    same_sign = np.sign(gains).prod() > 0
    holds = same_sign and witnesses[0, 0] < witnesses[1, 0] and margins.min() > 0
    crossings = boxes = np.zeros((0, 2, 2))
    if holds:
        limits = np.array([-x_reach, *witnesses[:, 0], x_reach])
        crossings = _crossings(H, inward, limits, np.sign(gains[0]))
        boxes = np.sort(crossings.mT)
        for region in (0, 2):
            boxes[region] = _invariant_box(H, G, boxes[region, 0], limits[region : region + 2])
        holds = np.isfinite(boxes).all()
    return Pair(
        neurons,
        bool(holds),
        gains,
        np.array([H.offset, G.offset]),
        H.curves(x_reach),
        G.curves(y_reach),
        witnesses,
        margins,
        crossings,
        boxes,
    )


def _band(equations: Equations, sender: int, receiver: int, delta: np.ndarray) -> _Band:
    weights, decay = equations.total_range[receiver], equations.decay_range[receiver]
    sizes = weights.magnitude * equations.activations.value_bounds.magnitude
    others = np.delete(sizes, sender).sum() + equations.bias_range.magnitude[receiver]
    offset = above(others / decay.low + _spare(equations) * delta[receiver], equations.size + 4)
    return _Band(equations.activations.per_neuron[sender], weights[sender] / decay, float(offset))


def _best_places(inward: Callable[[np.ndarray], np.ndarray], reach: float) -> np.ndarray:
    """Places u1 < u2 at which the lesser of `inward(u1)[0]` and `inward(u2)[1]` is greatest."""
    # The second grid finds the features of a steep activation, which lie near 0.
    line = np.linspace(-1, 1, 4 * _GRID)
    x = np.union1d(reach * line, reach * (np.sinh(_STRETCH * line) / np.sinh(_STRETCH)))
    lowers, raises = inward(x)
    best_lowering_before = np.maximum.accumulate(lowers)[:-1]
    second = np.minimum(best_lowering_before, raises[1:]).argmax() + 1
    second += np.argmax(raises[second:])
    places = []
    for row, index in enumerate((lowers[:second].argmax(), second)):
        grid = x
        for _ in range(_WITNESS_ZOOMS):
            grid = np.linspace(grid[max(index - 1, 0)], grid[min(index + 1, len(grid) - 1)], _GRID)
            index = inward(grid)[row].argmax()
        places.append(grid[index])
    return np.array(places)


def _witnesses(
    H: _Band, G: _Band, places: np.ndarray, sign: float
) -> tuple[np.ndarray, np.ndarray]:
    """Give each place the y, just outside H's band, that best meets both of its inequalities."""
    witnesses, margins = [], []
    for x, side in zip(places, (1, -1), strict=True):
        band, upward = H(x), side * sign > 0
        steps = (1 + H.gain.magnitude) * np.geomspace(1e-14, 1, 4 * _GRID)
        y = band.high + steps if upward else band.low - steps
        clear_of_h = y - band if upward else band - y
        clear_of_g = x - G(y) if side > 0 else G(y) - x
        both = np.array([clear_of_h.low, clear_of_g.low])
        best = both.min(0).argmax()
        witnesses.append((x, y[best]))
        margins.append(both[:, best])
    return np.array(witnesses), np.array(margins)


def _crossings(
    H: _Band, inward: Callable[[np.ndarray], np.ndarray], limits: np.ndarray, sign: float
) -> np.ndarray:
    """In each region, the first and the last place where the loop stops pushing x into it."""
    crossings = np.zeros((3, 2, 2))
    for region, end in itertools.product(range(3), range(2)):
        # The loop pushes x into an outer region from both sides, and out of the middle one.
        row = end if region == 1 else 1 - end
        grid = np.linspace(limits[region + end], limits[region + 1 - end], 8 * _GRID)
        for _ in range(_CROSSING_ZOOMS):
            stop = max(np.argmin(inward(grid)[row] > 0), 1)
            grid = np.linspace(grid[stop - 1], grid[stop], _GRID)
        band = H(grid[0])
        crossings[region, end] = grid[0], band.high if (row == 0) == (sign > 0) else band.low
    return crossings


def _invariant_box(H: _Band, G: _Band, ends: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """Move the ends in x outward, within `limits`, until the bands map the box into itself."""
    spare = (1 + abs(limits).max()) * np.append(np.geomspace(1e-14, 1, 15), 4)
    x = Interval.around(ends.mean(), np.ptp(ends) / 2 + spare) & Interval(*limits)
    y = H(x)
    closed = np.flatnonzero(G(y).within(x))
    if not len(closed):
        return np.full((2, 2), np.nan)
    return np.array([[x.low, x.high], [y.low, y.high]])[..., closed[0]]
