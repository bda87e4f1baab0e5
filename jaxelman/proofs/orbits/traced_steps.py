"""The steps of any network, enclosed by running its jaxpr on intervals."""

import dataclasses
import functools
from collections.abc import Iterator

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ...batching.host import report_progress, rounding_of
from ...dynamics.arguments import state_size
from ...dynamics.system import flat_step
from ...intervals.arithmetic import EPSILON, Interval, above, length_above
from ...intervals.jaxprs.enclosure import FunctionEnclosure
from ...intervals.jaxprs.listing import NoEnclosure
from ...intervals.matrix_bounds import (
    approximate_solve,
    gram_bound,
    lengths_within,
    norm_bound,
    product_norm_bound,
)
from ...models.base import AbstractNetwork
from .cycle import Cycle, Deviation
from .steps import AbstractSteps, Frames, Matrices, Rows, StepBounds, Stretch, Stretches, chunks

# A step that contracts by less than this in its norm is worth a second, sharper bound.
_SLOW = 0.95


def enclose_step(network: AbstractNetwork, channels: int, dtype: np.dtype) -> FunctionEnclosure:
    """One network's next flat state, as it runs in `dtype`. Raises `NoEnclosure`."""

    def step(state: jax.Array, u: jax.Array) -> jax.Array:
        # Arithmetic on NumPy's arrays would be rounded before it could be traced.
        arrays, rest = eqx.partition(network, eqx.is_array)
        return flat_step(eqx.combine(jax.tree.map(jnp.asarray, arrays), rest), state, u)[0]

    vectors = (jax.ShapeDtypeStruct((size,), dtype) for size in (state_size(network), channels))
    try:
        enclosure = FunctionEnclosure.of(step, *vectors)
    except NoEnclosure as obstacle:
        raise NoEnclosure(
            f"interval arithmetic cannot bound the step, as it uses {obstacle}"
        ) from None
    precisions = [np.zeros((), each) for each in (dtype, *enclosure.dtypes)]
    return enclosure.with_rounding(rounding_of(precisions))


@dataclasses.dataclass(frozen=True)
class TracedSteps(AbstractSteps):
    step: FunctionEnclosure
    inputs: Rows

    @property
    def width(self) -> int:
        return self.step.size

    def residuals(self, states: Rows, exact: bool = False) -> Interval:
        step = self.step.with_rounding(0) if exact else self._rounded_once
        return self._residuals(states, slice(None), step)

    def jacobians(self, states: Rows) -> Matrices:
        jacobians = np.empty((*states.shape, self.width))
        for chunk in chunks(*states.shape):
            jacobians[chunk] = self.step.jacobians(states[chunk], self.inputs[chunk])
        return jacobians

    def stretches(self, states: Rows, chunk: slice) -> Stretches:
        misses = self._residuals(states, chunk, self._rounded_once).magnitude

        def each(frames: Frames) -> Iterator[Stretch]:
            for k, *own in zip(range(chunk.start, chunk.stop), misses, *frames, strict=True):
                yield functools.partial(self._stretch, k, states[k], *own)

        return each

    def deviation(self, states: Rows, cycle: Cycle, radius: float) -> Deviation:
        rows, axes = np.empty(states.shape), np.diag(cycle.scale)
        for k, state in enumerate(states):
            report_progress(f"the slopes near step {k}")
            slopes, strays = self._slopes(k, state, axes, np.array([radius]))
            offsets = (Interval.of(slopes) / cycle.scale[:, None]).distance_from(cycle.jacobians[k])
            rows[k] = above(length_above(offsets) + strays[:, 0] / cycle.scale, 2)
        return Deviation(rows, length_above(rows))

    @functools.cached_property
    def _rounded_once(self) -> FunctionEnclosure:
        return self.step.with_rounding(self.step.rounding / 4)

    def _residuals(self, states: Rows, chunk: slice, step: FunctionEnclosure) -> Interval:
        inputs = Interval.relative(self.inputs[chunk], step.rounding)
        return step.values(Interval.of(states[chunk]), inputs) - np.roll(states, -1, 0)[chunk]

    def _stretch(
        self,
        k: int,
        state: np.ndarray,
        miss: np.ndarray,
        axes: np.ndarray,
        after: np.ndarray,
        radii: np.ndarray,
    ) -> StepBounds:
        slopes, strays = self._slopes(k, state, axes, radii)
        matrix = after @ slopes
        rounding = (len(state) + 2) * EPSILON * product_norm_bound(abs(after), abs(slopes))
        linear = norm_bound(Interval.of(matrix))
        factors = above(linear + rounding + lengths_within(gram_bound(after), strays), 4)
        if not _SLOW < linear < 1:
            return StepBounds(factors)
        # Most errors point where the step leaves room for them. Take each entry's error, in units
        # of its room, as one more entry of e. Then they add in squares, and not outright.
        room = _room(matrix, after)
        joint = norm_bound(
            Interval.concatenate([Interval.of(matrix), Interval.of(after) * room], 1)
        )

        def factor(errors: np.ndarray) -> np.ndarray:
            shares = np.square(errors / room[:, None]).sum(0)
            return above((joint + rounding) * np.sqrt(1 + shares), len(state) + 12)

        images = above(factor(strays + miss[:, None] / radii) * radii, 1)
        return StepBounds(np.fmin(factors, factor(strays)), images)

    def _slopes(
        self, k: int, state: np.ndarray, axes: np.ndarray, radii: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        u = Interval.relative(self.inputs[k : k + 1], self.step.rounding)
        return self.step.slopes_on_ellipsoids(state, axes, radii, u)


def _room(matrix: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Scales for the columns of `after` with which, beside `matrix`, they take half its margin."""
    costs = after.T @ approximate_solve(np.eye(len(matrix)) - matrix @ matrix.T, after)
    room = 1 / np.sqrt(np.diag(costs))
    return room / np.sqrt(2 * product_norm_bound(abs(costs) * room * room[:, None]))
