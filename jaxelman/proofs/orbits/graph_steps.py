"""The steps of a network that declares a graph of layers, in Lur'e form.

Near a cycle a step is its Jacobian plus `G diag(stray) H`, where `stray` is how far each neuron's
slope moves. Bounding that product by its two halves is sharper than bounding it row by row.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...intervals.arithmetic import EPSILON, Interval, above, length_above, product_above
from ...intervals.matrix_bounds import gram_bound, norm_bound, product_norm_bound
from ...models.activations import Activations
from ..step_form import Feedback, StepForm
from .cycle import Cycle, Deviation
from .steps import AbstractSteps, Frames, Matrices, Rows, StepBounds, Stretch, Stretches, chunks

# Added to lengths that are divided by.
_SHORTEST = 1e-30


class _Ball(NamedTuple):
    """Matrices as centres, and radii that also cover the rounding of two products with them."""

    centre: np.ndarray
    radius: np.ndarray

    @classmethod
    def of(cls, matrices: Interval) -> "_Ball":
        centre, rounding = matrices.centre, (sum(matrices.shape[-2:]) + 4) * EPSILON
        return cls(centre, above(matrices.distance_from(centre) + rounding * abs(centre), 2))


class _Measures(NamedTuple):
    """For each step, what bounds its Lipschitz constant from one norm to the next."""

    linear: np.ndarray  # the constant at the absorbed slopes
    reach: np.ndarray  # how far each neuron's input moves on the unit ellipsoid
    impact: np.ndarray  # how far a unit of each neuron's value moves the next state
    # The Gram matrices of those two maps, weighted so that their row sums bound their norms.
    reach_gram: np.ndarray
    impact_gram: np.ndarray
    uncertain: np.ndarray  # what those leave out, for each unit by which a neuron's slope strays
    relay: np.ndarray  # how far each neuron's value moves the inputs of later layers


@dataclasses.dataclass(frozen=True)
class GraphSteps(AbstractSteps):
    form: StepForm
    inputs: Rows

    @property
    def width(self) -> int:
        return max(len(self.form.feedback.F), len(self._neurons))

    def residuals(self, states: Rows, exact: bool = False) -> Interval:
        form = dataclasses.replace(self.form, rounding=0.0) if exact else self._rounded_once
        return form.step(states, self.inputs) - np.roll(states, -1, 0)

    def jacobians(self, states: Rows) -> Matrices:
        slopes = self._activations.slopes(self._net_inputs(states)).centre
        feedback = self._ranges.each(lambda matrix: matrix.centre)
        jacobians = np.empty((*states.shape, states.shape[-1]))
        for chunk in chunks(len(states), self.width):
            jacobians[chunk] = feedback.absorb(slopes[chunk]).F
        return jacobians

    def stretches(self, states: Rows, chunk: slice) -> Stretches:
        z = self._net_inputs(states, chunk)
        slopes = self._activations.slopes(z).centre
        feedback = self._ranges.absorb(Interval.of(slopes))
        balls = feedback.each(_Ball.of)._replace(E=feedback.E.magnitude)

        def each(frames: Frames) -> Iterator[Stretch]:
            for k, step in enumerate(zip(*_measure(balls, frames), strict=True)):
                yield functools.partial(self._stretch, _Measures(*step), z[k], slopes[k])

        return each

    def deviation(self, states: Rows, cycle: Cycle, radius: float) -> Deviation:
        ranges, activations = self._ranges, self._activations
        at_cycle = self._net_inputs(states)
        moved = Interval.around(0, above(radius * cycle.scale, 1)) @ ranges.H.mT
        z = at_cycle + moved
        for _ in range(ranges.depth - 1):
            change = activations.values(z) - activations.values(at_cycle)
            z = at_cycle + moved + change @ ranges.E.mT
        slopes, parts = activations.slopes(z), chunks(len(states), self.width)
        found = (cycle.deviation(ranges.absorb(slopes[chunk]).F, chunk) for chunk in parts)
        return Deviation(*map(np.concatenate, zip(*found, strict=True)))

    @functools.cached_property
    def _neurons(self) -> np.ndarray:
        """Those that are not linear. The others are absorbed once and for all."""
        slopes = self.form.activations.slope_bounds
        return np.flatnonzero((slopes.low != 1) | (slopes.high != 1))

    @functools.cached_property
    def _activations(self) -> Activations:
        return self.form.activations.select(self._neurons)

    @functools.cached_property
    def _ranges(self) -> Feedback:
        return self.form.feedback.through(self._neurons, self.form.rounding)

    @functools.cached_property
    def _rounded_once(self) -> StepForm:
        return dataclasses.replace(self.form, rounding=self.form.rounding / 4)

    def _net_inputs(self, states: Rows, chunk: slice = slice(None)) -> Interval:
        return self._rounded_once.net_inputs(states[chunk], self.inputs[chunk])[:, self._neurons]

    def _stretch(
        self, step: _Measures, z: Interval, slopes: np.ndarray, radii: np.ndarray
    ) -> StepBounds:
        neurons = len(slopes)
        # A slope that strays from the absorbed one also moves the inputs of later layers.
        relayed = stray = np.zeros((len(radii), neurons))
        for stage in range(self._ranges.depth):
            if stage:
                relayed = above((stray * (step.reach + relayed)) @ step.relay.T, neurons + 2)
            moved = z.widened(above(radii[:, None] * (step.reach + relayed), 2))
            stray = self._activations.slopes(moved).distance_from(slopes)
        # |outputs diag(stray) inputs| splits into two norms, each bounded by its Gram matrix.
        halves = [
            np.sqrt(above((stray @ gram).max(-1, initial=0), neurons))
            for gram in (step.reach_gram, step.impact_gram)
        ]
        rest = stray @ step.uncertain + (stray * relayed) @ step.impact
        return StepBounds(above(step.linear + halves[0] * halves[1] + rest, neurons + 6))


def _measure(feedback: Feedback, frames: Frames) -> _Measures:
    (F, G, H, relay, _), (axes, after) = feedback, frames
    inputs, outputs = H.centre @ axes, after @ G.centre
    # How far each row of `inputs`, and each column of `outputs`, may be from the true one.
    reach_error = product_above(H.radius, length_above(axes)[..., None])[..., 0]
    impact_error = product_above(G.radius.mT, length_above(after, -2)[..., None])[..., 0]
    reach = above(length_above(inputs) + reach_error + _SHORTEST, 2)
    impact = above(length_above(outputs, -2) + impact_error + _SHORTEST, 2)
    linear = norm_bound(Interval.of(after @ (F.centre @ axes)))
    return _Measures(
        linear=above(linear + product_norm_bound(abs(after), F.radius, abs(axes)), 1),
        reach=reach,
        impact=impact,
        reach_gram=above(gram_bound(inputs.mT) * (impact[..., None] / reach[:, None]), 2),
        impact_gram=above(gram_bound(outputs) * (reach[..., None] / impact[:, None]), 2),
        uncertain=above(reach_error * impact + impact_error * reach, 2),
        relay=np.broadcast_to(relay, (*reach.shape, reach.shape[-1])),
    )
