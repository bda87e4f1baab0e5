"""The choice of the next step."""

from typing import Any, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .collocation import DEGREE
from .equations import Links, System

_SAFETY = 0.85
_MOST_GROWTH = 6
_WORTH_SWEEPING = 2.0  # sweeps pay only for a step of this many shortest delays
_STEPS_PER_DOUBLING = 8
FEW_DELAYS, _VERY_FEW_DELAYS = 36, 4
_INPUT_STEPS, _HISTORY_STEPS = 64, 8  # at least this many, lest a step jump over a pulse


class Settings(NamedTuple):
    """The arguments of `simulate` that all members share."""

    ts: Float[Array, " times"]
    switch_times: Float[Array, " switches"]
    rtol: Float[Array, ""]
    atol: Float[Array, ""]
    step: Float[Array, ""] | None
    max_step: Float[Array, ""] | None
    max_steps: Int[Array, ""]
    fill: Float[Array, ""]

    @property
    def end(self) -> Float[Array, ""]:
        return jax.lax.stop_gradient(self.ts[-1])

    def tolerance(self, size: Array) -> Array:
        return self.atol + self.rtol * size + jnp.finfo(size.dtype).tiny ** 0.8


class Verdict(NamedTuple):
    """What the solver says of a step. diffrax turns its flags into floats.

    Attributes:
        accepted: Whether the step stands.
        error: The worst lane's error, as a multiple of the tolerance.
        floor: The shortest step that may be tried.
        survived: Whether any lane has not failed.
    """

    accepted: Array
    error: Float[Array, ""]
    floor: Float[Array, ""]
    survived: Array


class Plan(NamedTuple):
    """The step that the error alone would allow, and whether the last try was rejected."""

    width: Float[Array, ""]
    rejected: Bool[Array, ""]


def shortest_step(time: Array) -> Array:
    """The least step that rounding cannot swallow."""
    return 2 * jnp.finfo(time.dtype).eps * abs(time)


def strictness(settings: Settings, system: System, state: Array) -> Float[Array, " lanes"]:
    """A factor that tightens the tolerances of a run that starts very near an equilibrium.

    If that is unstable, an error matters in proportion to the distance from it.
    """
    rate = (abs(system.decay) + system.influence).max(0)
    distance = abs(system.forcing - system.decay * state).max(0) / rate
    size, eps = abs(state).max(0), jnp.finfo(state.dtype).eps
    usual = jnp.minimum(settings.tolerance(size), 1e-6)
    least = jnp.clip(100 * eps / settings.rtol, 1e-5, 1)
    at_rest = distance <= 100 * eps * size
    is_driven = system.inputs is not None
    factor = jnp.where(at_rest | is_driven, 1, jnp.clip(0.003 * distance / usual, least, 1))
    return jax.lax.stop_gradient(factor)


def breakpoints(switch_times: Array, links: Links | None) -> Float[Array, " stops"]:
    """The times that steps must end on: zero, the switches and, given few links, their echoes.

    The error estimate finds any other kink. Knowing the first ones only saves rejected steps.
    """
    origins = jnp.append(switch_times, 0)
    stops = [origins, jnp.full(1, jnp.inf, origins.dtype)]
    if links is not None and links.delays.shape[-1] == 1 and links.delays.size <= FEW_DELAYS:
        delays = jnp.where(links.counts.any(-1), links.delays[..., 0], jnp.inf).ravel()
        if delays.size <= _VERY_FEW_DELAYS:
            delays = (jnp.append(origins, delays)[:, None] + delays).ravel()
        stops.append(delays)
    return jnp.sort(jnp.concatenate(stops))


class Controller(diffrax.AbstractStepSizeController):
    """Follows the error estimate or a fixed step, lands on each stop, and ends the run."""

    settings: Settings
    stops: Float[Array, " stops"]

    def wrap(self, direction: Any) -> "Controller":
        return self

    def init(  # pyright: ignore[reportIncompatibleMethodOverride]
        self,
        terms: Any,
        t0: Any,
        t1: Any,
        y0: Any,
        dt0: Any,
        args: System,
        func: Any,
        error_order: Any,
    ) -> tuple[Array, Plan]:
        decay, weights = jax.lax.stop_gradient((args.decay, args.influence))
        width = 0.25 / (abs(decay).max() + weights.max() + 1 / (1 + self.settings.end))
        floor = 2 * shortest_step(t0) + jnp.finfo(t0.dtype).eps ** 2
        return self._next_time(args, t0, width, floor), Plan(width, jnp.array(False))

    def adapt_step_size(  # pyright: ignore[reportIncompatibleMethodOverride]
        self,
        t0: Any,
        t1: Any,
        y0: Any,
        y1_candidate: Any,
        args: System,
        y_error: Verdict,
        error_order: Any,
        controller_state: Plan,
    ) -> tuple[Array, Array, Array, bool, Plan, diffrax.RESULTS]:
        accepted, error, floor, survived = y_error
        planned, rejected = controller_state
        keep, taken = accepted > 0, jax.lax.stop_gradient(t1 - t0)
        # A rejection usually means a kink, across which the error falls more slowly.
        exponent = jnp.where(keep, -1 / DEGREE, -1 / 3).astype(error.dtype)
        allowed = taken * jnp.maximum(_SAFETY * error**exponent, 0.1)
        # A step that a stop cut short is no reason to start small again.
        most = jnp.maximum(planned, taken * jnp.where(rejected, 1, _MOST_GROWTH))
        width = jnp.where(keep & (taken < planned / 100), planned, jnp.minimum(allowed, most))
        now = jnp.where(keep, t1, t0)
        done = keep & ((t1 >= self.settings.end) | (survived == 0))
        result = diffrax.RESULTS.where(
            done, diffrax.RESULTS.event_occurred, diffrax.RESULTS.successful
        )
        following = self._next_time(args, now, width, floor)
        return keep, now, following, False, Plan(width, ~keep), result

    def _next_time(self, system: System, now: Array, width: Array, floor: Array) -> Array:
        now = jax.lax.stop_gradient(now)
        width = (
            self.settings.step
            if self.settings.step is not None
            else self._limit(system, now, width, floor)
        )
        index = jnp.searchsorted(
            self.stops, now + shortest_step(now), "right", method="scan_unrolled"
        )
        stop, end = self.stops[index], self.settings.end
        stop = jnp.where(stop < end, stop, jnp.where(end > now, end, now + floor))
        free = jax.lax.stop_gradient(now + jnp.maximum(width, 2 * shortest_step(now)))
        # A step that ends on a switch moves with it, which gives the derivative in its time.
        return jnp.where(stop <= free + shortest_step(free), stop, free)

    def _limit(self, system: System, now: Array, width: Array, floor: Array) -> Array:
        # Steps from a fixed ladder do not depend on how the error estimate was rounded.
        width = jnp.exp2(jnp.floor(jnp.log2(width) * _STEPS_PER_DOUBLING) / _STEPS_PER_DOUBLING)
        if self.settings.max_step is not None:
            width = jnp.minimum(width, self.settings.max_step)
        elif system.inputs is not None:
            width = jnp.minimum(width, jnp.where(now < 0, width, self.settings.end / _INPUT_STEPS))
        if system.history is not None:
            width = jnp.minimum(
                width, jnp.where(now < 0, system.reach.max() / _HISTORY_STEPS, width)
            )
        # Stay just short of the delay: a node exactly on a jump has no derivative.
        explicit = jnp.minimum(width, 0.97 * system.shortest)
        width = jnp.where(width < _WORTH_SWEEPING * system.shortest, explicit, width)
        return jnp.maximum(width, floor)
