"""A delayed network on the host: its equations at rest, in floating point and in intervals."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from ...intervals.arithmetic import EPSILON, TINY, Interval, above, down, product_above, up
from ...intervals.matrix_bounds import approximate_inverse, growth_bound, m_matrix_test
from ...models.activations import Activations
from ...models.delayed import AbstractDelayedNetwork

Points = Float[np.ndarray, "*batch n"]

_INNER_NODES = (-0.5, 0.0, 0.5)


@dataclasses.dataclass(frozen=True, eq=False)
class Equations:
    """`decay * x = W f(x) + bias`, where W sums the K layers of `weights`."""

    weights: Float[np.ndarray, "K n n"]
    delays: Float[np.ndarray, "K n n"]
    decay: Float[np.ndarray, " n"]
    bias: Float[np.ndarray, " n"]
    activations: Activations

    @classmethod
    def of(cls, network: AbstractDelayedNetwork) -> "Equations":
        """Read one network, with no batch axes."""
        with jax.enable_x64(True), jax.ensure_compile_time_eval():
            arrays = (*network.synapses, network.decay, network.bias)
            weights, delays, decay, bias = (np.asarray(array, np.float64) for array in arrays)
        return cls(weights, np.where(weights == 0, 0, delays), decay, bias, network.activation)

    @property
    def size(self) -> int:
        return len(self.decay)

    @property
    def flaw(self) -> str:
        """What makes the network invalid, as training may leave it, or ""."""
        if not all(
            np.isfinite(x).all() for x in (self.weights, self.delays, self.decay, self.bias)
        ):
            return "a weight, delay, decay or bias is not finite"
        return "a delay or decay is negative" * bool(min(self.delays.min(), self.decay.min()) < 0)

    @functools.cached_property
    def obstacle(self) -> str:
        """Why nothing can be proved, or ""."""
        return self.flaw or self.activations.missing_facts("slope_range", "value_range")

    @functools.cached_property
    def total(self) -> Interval:
        """W."""
        return Interval.of(self.weights).sum(0)

    def values(self, x: Points) -> Points:
        """f(x) in floating point."""
        if self.activations.is_built_in:
            return self.activations.values(Interval.of(x)).centre
        return self._differentiate(x)[0]

    def slopes(self, x: Points) -> Points:
        """f'(x) in floating point. A built-in kink gives its greater slope."""
        if self.activations.is_built_in:
            slopes = self.activations.slopes(Interval.of(x))
            return np.where(slopes.high == 1, 1, slopes.centre * (slopes.low > 0))
        return self._differentiate(x)[1]

    def has_kink(self, x: Points) -> Bool[np.ndarray, "*batch"]:
        """Whether the slope of an activation that some neuron reads jumps at x."""
        step = 1e-10 * (1 + abs(x))
        left, right = self.slopes(np.stack([x - step, x + step]))
        jumps = abs(right - left) > 1e-3 * (abs(left) + abs(right)) + 1e-12
        return (jumps & self.weights.any((0, 1))).any(-1)

    def residual(self, x: Points) -> Points:
        return self.decay * x - self.values(x) @ self.total.centre.T - self.bias

    def jacobian(self, slopes: Points) -> Float[np.ndarray, "*batch n n"]:
        return np.diag(self.decay) - self.total.centre * slopes[..., None, :]

    def drive(self, boxes: Interval) -> Interval:
        """Enclose `W f(x) + bias`."""
        return self.activations.values(boxes) @ self.total.mT + self.bias

    def image(self, boxes: Interval) -> Interval:
        """Enclose the point that the state is drawn to, whenever all its past lies in a box."""
        layers = len(self.weights)
        values = self.activations.values(boxes).rearranged(lambda end: np.tile(end, layers))
        return (values @ np.hstack(list(self.weights)).T + self.bias) / self.decay

    def gains(self, lipschitz: Points, rate: Any = 0.0) -> Float[np.ndarray, "*batch n n"]:
        """Bound `|w| exp(rate * delay) L / (decay - rate)` from above, summed over the layers.

        If these pass the M-matrix test, differences die out at that rate.
        """
        rate = np.asarray(rate)[..., None]
        growth = Interval.of(above(rate[..., None, None] * self.delays, 1)).exp().high
        room = down(self.decay - rate)[..., None]
        gains = above((abs(self.weights) * growth).sum(-3), len(self.weights) + 1)
        gains = above(above(gains * lipschitz[..., None, :], 1) / np.where(room > 0, room, 0), 1)
        return np.where(self.weights.any(0) | ~(room > 0), gains, 0)

    def krawczyk(self, centre: Points, radius: Points) -> tuple[Interval, Bool[np.ndarray, " K"]]:
        """Krawczyk's test on the boxes `centre ± radius`, with each f enclosed between two lines.

        It encloses the range of Newton's map `x - inverse @ (decay x - W f(x) - bias)`.

        Returns:
            Boxes that hold all their equilibria, and where there is proved to be exactly one.
        """
        W, size, rounding = self.total, self.size, (self.size + 6) * EPSILON
        chord, intercept, stray = _between_lines(self.activations, centre, radius)
        inverse = approximate_inverse(self.jacobian(chord))
        residual = Interval.of(centre) * self.decay - (intercept.centre @ W.mT + self.bias)
        mixed = inverse @ W.centre
        leftover = abs(mixed * chord[..., None, :] - inverse * self.decay + np.eye(size))
        inexact = (W.radius + rounding * W.magnitude).T

        def spread(off_line: Points, off_balance: Any) -> Points:
            """How far the map moves, given bounds on f's and the equations' departures."""
            lost = (abs(chord) * radius + off_line) @ inexact + rounding * self.decay * radius
            terms = (leftover, radius), (abs(mixed), off_line), (abs(inverse), lost + off_balance)
            total = sum(_apply(matrix, above(vector, size + 8)) for matrix, vector in terms)
            return above(total + rounding * radius, size + 5)

        offset = Interval.around(
            -_apply(inverse, residual.centre),
            spread(intercept.radius, residual.radius + rounding * abs(residual.centre)),
        )
        contracts = spread(stray * radius, 0) < radius
        return offset + centre, np.all((offset.magnitude < radius) & contracts, axis=-1)

    def bounding_box(self) -> Interval:
        """A box that holds every equilibrium. It is infinite if none is found."""
        values, slopes = self.activations.value_bounds, self.activations.slope_bounds
        box = (
            Interval.everything(self.size) & self.drive(Interval.everything(self.size)) / self.decay
        )
        if not np.isfinite(box.magnitude).all():
            linear = np.where(values.magnitude < np.inf, 0, slopes.centre)
            box = box & self._bound_around(linear) & self._bound_around(0 * linear)
            box = box & self._bound_excitation()
        return box

    def _bound_around(self, linear: Points) -> Interval:
        """Solve for the part `linear * x` of f, and bound the rest by `stray * |x| + rest`."""
        values, slopes = self.activations.value_bounds, self.activations.slope_bounds
        bounded = values.magnitude < np.inf
        stray = np.where(bounded, 0, slopes.distance_from(linear))
        at_zero = self.activations.values(Interval.of(0 * self.decay))
        rest = np.where(bounded, values.magnitude, at_zero.magnitude)
        matrix = np.diag(self.decay) - self.total * linear
        inverse = approximate_inverse(matrix.centre)
        mixed = (inverse @ self.total).magnitude
        gains = above((np.eye(self.size) - inverse @ matrix).magnitude + mixed * stray, 2)
        forcing = product_above(mixed, rest) + (inverse @ Interval.of(self.bias)).magnitude
        return Interval.around(0, _solution_bound(gains, above(forcing, 1)))

    def _bound_excitation(self) -> Interval:
        """Rising activations with a floor, such as relu, can run away only through excitation."""
        floor, slopes = self.activations.value_bounds.low, self.activations.slope_bounds
        if not np.all((floor > -np.inf) & (slopes.low >= 0) & (self.decay > 0)):
            return Interval.everything(self.size)
        excitation = np.maximum((self.total / self.decay[:, None]).high, 0)
        at_rest = self.drive(Interval(np.full(self.size, -np.inf), 0 * floor)) / self.decay
        ceiling = _solution_bound(above(excitation * slopes.high, 1), np.maximum(at_rest.high, 0))
        return self.drive(Interval(np.full(self.size, -np.inf), ceiling)) / self.decay

    def _differentiate(self, x: Points) -> tuple[Points, Points]:
        # Powers of two keep the number of shapes, and so of compilations, small.
        rows = x.reshape(-1, self.size)
        padded = np.resize(rows, (1 << max(len(rows) - 1, 0).bit_length(), self.size))
        with jax.enable_x64(True), jax.ensure_compile_time_eval():
            pair = _value_and_slope(self.activations, padded)
        value, slope = (np.asarray(part)[: len(rows)].reshape(x.shape) for part in pair)
        return value, slope


@functools.partial(jax.jit, static_argnums=0)
def _value_and_slope(activations: Activations, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jax.jvp(lambda x: activations(x, axis=-1), (x,), (jnp.ones_like(x),))


def _between_lines(
    activations: Activations, centre: Points, radius: Points
) -> tuple[Points, Interval, Points]:
    """On each side, a slope c, the range of `f(x) - c (x - centre)`, and how far f' is from c."""
    box = Interval.around(centre, radius)
    nodes = np.stack([box.low, *(centre + share * radius for share in _INNER_NODES), box.high])
    values = activations.values(Interval.of(nodes))
    slopes = activations.slopes(Interval(nodes[:-1], nodes[1:]))
    chord = (values.high[-1] - values.high[0]) / (box.high - box.low)
    chord = np.fmax(np.fmin(chord, slopes.high.max(0)), slopes.low.min(0))
    line = chord * (nodes - centre)
    gap, error = values - line, above(2 * EPSILON * abs(line).max(0), 1)
    # Between two nodes the gap can exceed its ends by no more than a tent with these two slopes.
    rise, fall = np.maximum(slopes.high - chord, TINY), np.maximum(chord - slopes.low, TINY)
    tent = above(np.diff(nodes, axis=0) / (1 / rise + 1 / fall), 8)
    low = down(np.minimum(gap.low[:-1], gap.low[1:]) - tent).min(0)
    high = up(np.maximum(gap.high[:-1], gap.high[1:]) + tent).max(0)
    return chord, Interval(low, high).widened(error), up(np.maximum(rise, fall).max(0))


def _apply(matrices: np.ndarray, vectors: Points) -> Points:
    return (matrices @ vectors[..., None])[..., 0]


def _solution_bound(gains: np.ndarray, forcing: Points) -> Points:
    """Bound any nonnegative x with `x <= gains @ x + forcing`."""
    holds, weights = m_matrix_test(gains)
    if not holds:
        return np.full(len(forcing), np.inf)
    return above((forcing / weights).max() / down(1 - growth_bound(gains, weights)) * weights, 3)
