"""The states from which to look for a network's attractors."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from ...core.checks import as_count
from ...models.base import AbstractNetwork
from ..arguments import state_size
from ..system import flat_step

# Flat states, or how many to draw.
Starts = Float[np.ndarray, "count n"] | int

# A few short trial runs from well outside the range of tanh show how far the states reach.
_PILOTS, _PILOT_STEPS, _PILOT_SCALE = 8, 64, 3.0
# A trial run that still grows by this factor in its second half is escaping, and shows nothing.
_RUNAWAY = 4


def as_starts(network: AbstractNetwork, starts: PyTree, dtype: np.dtype) -> Starts | None:
    """Convert an argument that is a count, states with any leading axes, or None."""
    if starts is None:
        return None
    if jnp.isscalar(starts):
        return as_count("starts", starts)
    given = np.asarray(network.as_state("starts", starts, dtype)).reshape(-1, state_size(network))
    as_count("the number of starts", len(given))
    return given


def random_starts(
    network: AbstractNetwork,
    inputs: Float[Array, "period r"],
    count: int,
    key: PRNGKeyArray,
    radius: Float[Array, "..."] | None = None,
) -> Float[Array, "count n"]:
    """Flat states, uniform in a box around the origin that has room for the attractors."""
    radius = default_radius(network, inputs, key) if radius is None else radius
    key = jax.random.split(key)[1]
    return radius * jax.random.uniform(key, (count, state_size(network)), inputs.dtype, -1, 1)


def default_radius(
    network: AbstractNetwork, inputs: Array, key: PRNGKeyArray
) -> Float[Array, " n"]:
    """Half as much again as a few runs from far away reach at the start of a period, or 1."""
    key = jax.random.split(key)[0]
    periods = math.ceil(_PILOT_STEPS / 2 / len(inputs))

    def period(_: Array, state: Array) -> Array:
        return jax.lax.scan(lambda s, u: (flat_step(network, s, u)[0], None), state, inputs)[0]

    def run(states: Array) -> Array:
        return jax.vmap(lambda state: jax.lax.fori_loop(0, periods, period, state))(states)

    pilots = _PILOT_SCALE * jax.random.normal(key, (_PILOTS, state_size(network)), inputs.dtype)
    halfway = run(pilots)
    halfway, ends = abs(halfway), abs(run(halfway))
    is_bounded = (ends <= _RUNAWAY * halfway.max(1, keepdims=True)) & jnp.isfinite(ends)
    return jnp.maximum(1.5 * jnp.where(is_bounded, ends, 0).max(0), 1)
