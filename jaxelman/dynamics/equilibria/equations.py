"""The equations of a delayed network at rest, `decay * x = W f(x) + bias`, on intervals.

Every enclosure holds for all weights, delays, decays and biases within `rounding` of the stored
ones.
"""

import functools

import numpy as np
from jaxtyping import Bool, Float

from ...intervals.arithmetic import TINY, Interval, above, down
from ...intervals.branch_and_prune import SHORTEST_SIDE, cut_evenly
from ...intervals.krawczyk import Lines, between_lines, krawczyk
from ..delayed_form import DelayedForm, Points

# The entries of the matrices of one batch of boxes: 2 MB, which stays in the cache.
_BATCH_ENTRIES = 2**18
# Each round passes a box's bounds one link further. After three, Krawczyk's test gains more.
_NARROWING_ROUNDS = 3
# The weight of a side's plain length, beside its effect through the activation, in choosing it.
_LENGTH_WEIGHT = 1e-3


class Equations(DelayedForm):
    """The equations at rest. It is a `BoxEquations`, for branch and prune."""

    @functools.cached_property
    def obstacle(self) -> str:
        """Why nothing can be proved, or ""."""
        return self.flaw or self.activations.missing_facts("slope_range", "value_range")

    @property
    def batch_size(self) -> int:
        """How many boxes or points to treat at once."""
        return max(_BATCH_ENTRIES // (self.size + 6) ** 2, 4)

    @functools.cached_property
    def weight_range(self) -> Interval:
        return Interval.relative(self.weights, self.rounding)

    @functools.cached_property
    def total_range(self) -> Interval:
        return self.weight_range.sum(0)

    @functools.cached_property
    def decay_range(self) -> Interval:
        return Interval.relative(self.decay, self.rounding)

    @functools.cached_property
    def bias_range(self) -> Interval:
        return Interval.relative(self.bias, self.rounding)

    def residual(self, x: Points) -> Points:
        """`decay * x - W f(x) - bias`, in floating point."""
        return self.decay * x - self.values(x) @ self.total.T - self.bias

    def jacobian(self, slopes: Points) -> Float[np.ndarray, "*batch n n"]:
        """The residual's Jacobian where the activations have these slopes."""
        return np.diag(self.decay) - self.total * slopes[..., None, :]

    def drive(self, boxes: Interval) -> Interval:
        """Enclose `W f(x) + bias`."""
        return self.activations.values(boxes) @ self.total_range.mT + self.bias_range

    def image(self, boxes: Interval) -> Interval:
        """Enclose the point that the state is drawn to, whenever all its past lies in a box."""
        # Links between one pair read different times, so they must not cancel as in `drive`.
        layers = len(self.weights)
        values = self.activations.values(boxes).rearranged(lambda end: np.tile(end, layers))
        return (values @ self._side_by_side.mT + self.bias_range) / self.decay_range

    @functools.cached_property
    def _side_by_side(self) -> Interval:
        return self.weight_range.rearranged(lambda end: np.hstack(list(end)))

    def delayed_sizes(self, rate: np.ndarray) -> Float[np.ndarray, "... n n"]:
        """Bound `|w| exp(rate * delay)`, summed over the layers. `rate` is (..., 1 or n)."""
        exponents = above(rate[..., None, :, None] * self.delays * (1 + self.rounding), 3)
        sizes = self.weight_range.magnitude * Interval.of(exponents).exp().high
        return above(sizes.sum(-3), len(self.weights) + 1)

    def gains(
        self, lipschitz: Points, rate: float | np.ndarray = 0.0
    ) -> Float[np.ndarray, "*batch n n"]:
        """Bound `|w| exp(rate * delay) L / (decay - rate)` from above, summed over the layers.

        If these pass the M-matrix test, differences die out at that rate.
        """
        rate = np.asarray(rate)[..., None]
        room = down(self.decay_range.low - rate)[..., None]
        gains = above(self.delayed_sizes(rate) * lipschitz[..., None, :], 1)
        gains = above(gains / np.where(room > 0, room, 0), 1)
        return np.where(self.weights.any(0) | ~(room > 0), gains, 0)

    def narrow(self, boxes: Interval) -> Interval:
        """Intersect each box with the range of `(W f(x) + bias) / decay`. Drop the empty ones."""
        for _ in range(_NARROWING_ROUNDS):
            drive = self.drive(boxes)
            drifts = drive.apart_from(Interval.of(0)) & (self.decay == 0)
            boxes = boxes & drive / self.decay_range
            boxes = boxes[~(drifts | (boxes.low > boxes.high)).any(-1)]
        return boxes

    def krawczyk(self, centre: Points, radius: Points) -> tuple[Interval, Bool[np.ndarray, " K"]]:
        """Boxes that hold all equilibria in `centre ± radius`, and where there is exactly one."""
        activations = self.activations
        chord, intercept, stray = between_lines(
            activations.values, activations.slopes, centre, radius
        )
        lines = Lines(
            lambda W: W * chord[..., None, :], intercept, abs(chord) * radius, stray * radius
        )
        return krawczyk(self.decay_range, self.total_range, self.bias_range, lines, centre, radius)

    def least_radius(self, boxes: Interval) -> Points:
        """The radius below which a side is not worth cutting."""
        share = max(SHORTEST_SIDE, self.rounding / 8)
        return share * boxes.magnitude + SHORTEST_SIDE * self._finest_detail

    @functools.cached_property
    def _finest_detail(self) -> Points:
        """A tenth of the least distance over which a neuron's state or its activation matters."""
        steepest = np.clip(self.activations.slope_bounds.magnitude, 1, 1e100)
        return 0.1 * np.maximum(np.minimum(self.scale, 1 / steepest), 1e-100)

    def blur(self, boxes: Interval) -> Points:
        """How far rounded numbers can move an equilibrium: most near a fold, by their root."""
        return np.sqrt(self.rounding) * (self.scale + boxes.magnitude)

    @functools.cached_property
    def _influence(self) -> tuple[Points, Points]:
        """How much the equations move with each neuron's value, and with its state itself."""
        # Each equation is measured on its own scale, but those of like size on a common one.
        sizes = np.clip(self.scale / self.time_constants, 1e-300, 1e300)
        units = sizes.max() * 1e3 ** np.round(np.log10(sizes / sizes.max() + TINY) / 3)
        influence = (abs(self.total) / units[:, None]).sum(0)
        without_decay = _LENGTH_WEIGHT / self.scale
        return influence, _LENGTH_WEIGHT * (self.decay / units + without_decay)

    def halve(self, boxes: Interval, allowed: Bool[np.ndarray, "K n"]) -> Interval:
        """Cut each box along the neuron whose uncertain value moves the equations most."""
        influence, own = self._influence

        def effect(neurons: np.ndarray | slice, values: Interval, sides: Interval) -> np.ndarray:
            spread = np.fmin(values.high - values.low, 1e300)
            return influence[neurons] * spread + own[neurons] * (sides.high - sides.low)

        scores = effect(slice(None), self.activations.values(boxes), boxes)
        neurons = np.where(allowed, scores, -1).argmax(-1)
        activations = self.activations.select(neurons)
        return cut_evenly(boxes, neurons, lambda z: effect(neurons, activations.values(z), z))
