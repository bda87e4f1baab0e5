"""The choice of the next step, as a diffrax controller.

It is the elementary rule, h <- safety * h * error^(-1/k) (Hairer, Nørsett and Wanner, Solving
Ordinary Differential Equations I, section II.4). We round h down to a ladder of sizes, and end
steps on known breakpoints (Bellen and Zennaro, Numerical Methods for Delay Differential Equations).
"""

from collections.abc import Callable
from typing import NamedTuple

import diffrax
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .collocation import DEGREE
from .equations import Links, TileEquations

_SAFETY = 0.85
_MOST_GROWTH, _MOST_SHRINKAGE = 6, 0.1
_ORDER_AT_A_KINK = 3  # a rejection usually means a kink, across which the error falls more slowly
_CUT_SHORT = 0.01  # a step below this share of the planned one says nothing about the next
_FIRST_STEP = 0.25  # of the fastest time constant
_WORTH_ITERATING = 2.0  # iterating pays only for a step of this many shortest delays
_JUST_SHORT = 0.97  # of the shortest delay: a node exactly on a jump has no derivative
_STEPS_PER_DOUBLING = 8
# With more delays than these, landing on each first, or each second, breakpoint costs more steps
# than it saves.
FEW_DELAYS, _VERY_FEW_DELAYS = 36, 4


class RunSettings(NamedTuple):
    """The arguments of `simulate` that all members share."""

    ts: Float[Array, " times"]
    switch_times: Float[Array, " switches"]
    rtol: Float[Array, ""]
    atol: Float[Array, ""]
    step: Float[Array, ""] | None
    max_step: Float[Array, ""] | None
    max_steps: Int[Array, ""]

    @property
    def end(self) -> Float[Array, ""]:
        return jax.lax.stop_gradient(self.ts[-1])

    def tolerance(self, size: Array) -> Array:
        return self.atol + self.rtol * size

    def least_step(self, time: Float[Array, ""]) -> Float[Array, ""]:
        """`time_resolution`, kept positive at time 0."""
        span = jnp.where(self.end > 0, self.end, 1)
        return time_resolution(time) + jnp.finfo(time.dtype).eps ** 2 * span


class StepReport(NamedTuple):
    """What the solver tells the controller of a step. diffrax turns every field into floats.

    Attributes:
        accepted: Whether the step stands.
        error: The worst lane's error, as a multiple of the tolerance.
        floor: The shortest step that may be tried.
        limiting: The lanes whose error limits the step.
        steps_left: How many more steps each lane may take. It is negative if the lane has failed.
        work: What the step cost, counted in plain steps.
        iterations: How many fixed-point iterations it took.
    """

    accepted: Array
    error: Float[Array, ""]
    floor: Float[Array, ""]
    limiting: Array
    steps_left: Array
    work: Array
    iterations: Array


class ControllerState(NamedTuple):
    """What outlives a rejected step, as the solver's own state does not.

    Attributes:
        width: The step that the error alone would allow.
        floor: The shortest step that may be tried.
        was_rejected: Whether the last try was.
        rejections: How many each lane has caused in this call of `diffeqsolve`.
        work: The work done in this call.
    """

    width: Float[Array, ""]
    floor: Float[Array, ""]
    was_rejected: Bool[Array, ""]
    rejections: Int[Array, " lanes"]
    work: Float[Array, ""]

    @classmethod
    def first(
        cls, settings: RunSettings, equations: TileEquations, now: Float[Array, ""]
    ) -> "ControllerState":
        decay = jax.lax.stop_gradient(equations.decay)
        rate = abs(decay).max() + equations.influence.max() + 1 / (1 + settings.end)
        rejections = jnp.zeros(equations.reach.shape, jnp.int32)
        floor, work = settings.least_step(now), jnp.zeros_like(now)
        return cls(_FIRST_STEP / rate, floor, jnp.array(False), rejections, work)


def time_resolution(time: Array) -> Array:
    """The least step that rounding cannot swallow."""
    return 2 * jnp.finfo(time.dtype).eps * abs(time)


def breakpoints(switch_times: Array, links: Links | None) -> Float[Array, " stops"]:
    """The times that steps must end on: zero, the switches, and those that few links propagate.

    The error estimate finds any other kink. Knowing the first ones only saves rejected steps.
    """
    origins = jnp.append(switch_times, 0)
    stops = [origins, jnp.full(1, jnp.inf, origins.dtype)]
    if links is not None and links.delays.shape[-1] == 1 and links.delays.size <= FEW_DELAYS:
        delays = jnp.where(links.present.any(-1), links.delays[..., 0], jnp.inf).ravel()
        if delays.size <= _VERY_FEW_DELAYS:
            delays = (jnp.append(origins, delays)[:, None] + delays).ravel()
        stops.append(delays)
    return jnp.sort(jnp.concatenate(stops))


class StepController(diffrax.AbstractStepSizeController):
    """Follows the error estimate or a fixed step, lands on each stop, and ends or pauses the run.

    Attributes:
        stops: The breakpoints.
        longest: The longest step in the history, and after it.
        initial: The state to go on from.
        budget: The work after which to pause.
    """

    settings: RunSettings
    stops: Float[Array, " stops"]
    longest: tuple[Float[Array, ""], Float[Array, ""]]
    initial: ControllerState
    budget: Float[Array, ""]

    def wrap(self, direction: object) -> "StepController":
        return self

    def init(  # pyright: ignore[reportIncompatibleMethodOverride]
        self,
        terms: diffrax.AbstractTerm,
        t0: Array,
        t1: Array,
        y0: Array,
        dt0: None,
        args: TileEquations,
        func: Callable,
        error_order: None,
    ) -> tuple[Array, ControllerState]:
        return self.next_time(args, t0, self.initial), self.initial

    def adapt_step_size(  # pyright: ignore[reportIncompatibleMethodOverride]
        self,
        t0: Array,
        t1: Array,
        y0: Array,
        y1_candidate: Array,
        args: TileEquations,
        y_error: StepReport,
        error_order: None,
        controller_state: ControllerState,
    ) -> tuple[Array, Array, Array, bool, ControllerState, diffrax.RESULTS]:
        report, last = y_error, controller_state
        keep, taken = report.accepted > 0, jax.lax.stop_gradient(t1 - t0)
        exponent = jnp.where(keep, -1 / DEGREE, -1 / _ORDER_AT_A_KINK).astype(taken.dtype)
        allowed = taken * jnp.maximum(_SAFETY * report.error**exponent, _MOST_SHRINKAGE)
        # A step that a stop cut short is no reason to start small again.
        most = jnp.maximum(last.width, taken * jnp.where(last.was_rejected, 1, _MOST_GROWTH))
        was_cut = keep & (taken < _CUT_SHORT * last.width)
        width = jnp.where(was_cut, last.width, jnp.minimum(allowed, most))
        rejections = last.rejections + (~keep & (report.limiting > 0))
        state = ControllerState(width, report.floor, ~keep, rejections, last.work + report.work)

        all_failed = (rejections > report.steps_left).all()
        ends = keep & ((t1 >= self.settings.end) | all_failed | (state.work >= self.budget))
        result = diffrax.RESULTS.where(
            ends, diffrax.RESULTS.event_occurred, diffrax.RESULTS.successful
        )
        now = jnp.where(keep, t1, t0)
        return keep, now, self.next_time(args, now, state), False, state, result

    def next_time(self, equations: TileEquations, now: Array, state: ControllerState) -> Array:
        """Where the step from `now` ends."""
        now, end = jax.lax.stop_gradient(now), self.settings.end
        if self.settings.step is None:
            width = jnp.maximum(self._limit(equations, now, state.width), state.floor)
        else:
            width = self.settings.step
        reached = now + time_resolution(now)
        stop = self.stops[jnp.searchsorted(self.stops, reached, "right", method="scan_unrolled")]
        # A run of no length still takes one step, which gives its outputs.
        stop = jnp.where(stop < end, stop, jnp.where(end > now, end, now + state.floor))
        free = jax.lax.stop_gradient(jnp.maximum(now + width, reached))
        # A step that ends on a switch moves with it, which gives the derivative in its time.
        return jnp.where(stop <= free + time_resolution(free), stop, free)

    def _limit(self, equations: TileEquations, now: Array, width: Array) -> Array:
        # Steps from a fixed ladder do not depend on how the error estimate was rounded.
        width = jnp.exp2(jnp.floor(jnp.log2(width) * _STEPS_PER_DOUBLING) / _STEPS_PER_DOUBLING)
        width = jnp.minimum(width, jnp.where(now < 0, *self.longest))
        if self.settings.max_step is not None:
            width = jnp.minimum(width, self.settings.max_step)
        explicit = jnp.minimum(width, _JUST_SHORT * equations.shortest)
        return jnp.where(width < _WORTH_ITERATING * equations.shortest, explicit, width)
