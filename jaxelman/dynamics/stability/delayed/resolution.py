"""How short the steps of `adams.py` must be.

A first step follows from the network's time scales and its inputs. The run then shows whether that
resolves the state and each tangent: if so, their high differences are small. No difference shows
a fast instability that long steps suppress, so the gain of the feedback loops bounds the step too.
"""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .adams import Adams, DelayedSystem, StepStatistics, Vector

# The allowed roughness, which a sine has at 0.45 radians a step. Its exponent is then good to 1e-4.
TOLERANCE = 0.02
_NOISE = 64  # roundings, after a fourth difference has magnified them
# A mode that needs a step of under one radian cannot grow if the loops' gain there is below this.
_LOOP_GAIN, _POWER_STEPS = 0.5, 16
# The inputs are sampled at so many times. Their mean second difference may be this share of their
# mean deviation, which a sine has at 0.35 radians a step.
_INPUT_SAMPLES, _INPUT_BEND = 1024, 0.07
_SHORTENING, _MOST_SHORTENINGS = 0.7, 64


def time_scale(system: DelayedSystem) -> Float[Array, ""]:
    """The longest delay, or the slowest neuron's response if that is longer."""
    return jnp.maximum(system.longest_delay, _slowest_response(system))


def first_step(system: DelayedSystem, count: int, duration: Array) -> Float[Array, ""]:
    """A step that probably resolves the run, and `count` tangents, over this duration."""
    slopes = (system.value_and_slope(x)[1] for x in (system.start, 0 * system.start))
    slope = jnp.maximum(*(abs(jnp.nan_to_num(each, posinf=0, neginf=0)) for each in slopes))
    step = jnp.minimum(time_scale(system) / _steps_a_delay(count), _slowest_response(system) / 2)
    step = within_loop_gain(system, slope, step)
    if system.equations.inputs is None:
        return step

    rng = np.random.default_rng(0)
    places, spacings = jnp.asarray(rng.random((2, _INPUT_SAMPLES)), step.dtype)

    def misses_inputs(step: Array) -> Array:
        # Uneven spacings cannot fall in step with a periodic input.
        times, spacing = places * duration, step * (1 + spacings) / 2
        first, middle, last = (system.drive(times + k * spacing) for k in range(3))
        bend = abs(first - 2 * middle + last).mean(0)
        rounding = _NOISE * jnp.finfo(step.dtype).eps * abs(middle).max(0)
        deviation = sum(abs(each - middle.mean(0)).mean(0) for each in (first, middle, last)) / 3
        return (bend > _INPUT_BEND * deviation + rounding).any()

    return _shortened(step, misses_inputs)


def finest_step(system: DelayedSystem, count: int) -> Float[Array, ""]:
    """A step that resolves every decay and delay. What it cannot resolve has no finite exponent."""
    links = system.feedback
    shortest = jnp.where(links.present & (links.delays > 0), links.delays, jnp.inf).min()
    return jnp.minimum(shortest / (4 * _steps_a_delay(count)), 0.25 / system.equations.decay.max())


def within_loop_gain(system: DelayedSystem, slope: Vector, step: Array) -> Float[Array, ""]:
    """Shorten a step until the loops pass little at the frequency `1 / step`.

    Links with unrelated delays and signs add in squares, so the squared gain is the spectral radius
    of `(W f')² / (decay² + frequency²)`. It does not depend on the neurons' units.
    """
    links = system.feedback
    squares = eqx.tree_at(lambda links: links.weights, links, jnp.square(links.weights))

    def passes_much(step: Array) -> Array:
        damping = jnp.square(system.equations.decay) + 1 / jnp.square(step)

        def power_step(vector: Vector, _: None) -> tuple[Vector, Array]:
            vector = squares.total(jnp.square(slope) * vector) / damping
            size = vector.max()
            return vector / jnp.where(size > 0, size, 1), jnp.log(size)

        logs = jax.lax.scan(power_step, jnp.ones_like(slope), length=_POWER_STEPS)[1]
        return logs[_POWER_STEPS // 2 :].mean() > 2 * np.log(_LOOP_GAIN)

    return _shortened(step, passes_much)


def state_roughness(
    adams: Adams, seen: StepStatistics, steps: Array, done: Array
) -> Float[Array, ""]:
    """That of the roughest neuron, relative to its own swing, over the last `steps` of `done`."""
    equations, eps = adams.system.equations, jnp.finfo(adams.step.dtype).eps
    swing, sizes = (seen.high - seen.low)[:, 0] / 2, jnp.maximum(seen.high, -seen.low)
    terms = sizes[:, :1] + adams.response * equations.magnitudes.total(sizes[:, 1:2])
    noise = _NOISE * eps * terms[:, 0]
    if equations.inputs is not None:  # they are read at rounded times
        noise += 2 * eps * done * swing
    excess = jnp.sqrt(seen.roughness[:, 0] / steps) - noise
    return jnp.where((excess > 0) & (swing > 0), excess / swing, 0).max()


def misses_a_jump(seen: StepStatistics) -> Bool[Array, ""]:
    """Whether an activation changed by more than the slopes that the steps met can explain."""
    swings, sizes = seen.high - seen.low, jnp.maximum(seen.high, -seen.low)
    noise = _NOISE * jnp.finfo(sizes.dtype).eps * (sizes[:, 1] + sizes[:, 2] * sizes[:, 0])
    # An activation such as 2 sigmoid(x) - 1 is rounded on its own scale, which is unknown.
    changes_much = swings[:, 0] > sizes[:, 0] / 1024
    is_steep = swings[:, 1] > 4 * sizes[:, 2] * swings[:, 0] + noise
    return (is_steep & changes_much & (swings[:, 1] > sizes[:, 1] / 1024)).any()


def _steps_a_delay(count: int) -> int:
    """Each further pair of exponents belongs to a mode with one more wave in the delay."""
    return 8 + 2 * count


def _slowest_response(system: DelayedSystem) -> Float[Array, ""]:
    rates = jnp.maximum(system.equations.decay, system.equations.magnitudes.row_sums())
    slowest = jnp.where(rates > 0, rates, jnp.inf).min()
    return jnp.where(slowest < jnp.inf, 1 / slowest, 1)


def _shortened(step: Array, is_too_long: Callable[[Array], Array]) -> Float[Array, ""]:
    least = step * _SHORTENING**_MOST_SHORTENINGS
    return jax.lax.while_loop(
        lambda step: is_too_long(step) & (step > least), lambda step: _SHORTENING * step, step
    )
