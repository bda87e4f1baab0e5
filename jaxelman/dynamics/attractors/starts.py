"""Random states from which to look for a network's attractors."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ...models.base import AbstractNetwork
from ..arguments import state_size
from ..system import flat_step

_PILOTS, _PILOT_STEPS, _PILOT_SCALE = 8, 64, 3.0
_RUNAWAY = 1e4


def random_starts(
    network: AbstractNetwork,
    inputs: Float[Array, "period r"],
    count: int,
    key: PRNGKeyArray,
    radius: Float[Array, "#n"] | None = None,
) -> Float[Array, "count n"]:
    """Flat states, uniform in a box around the origin that has room for the attractors."""
    pilot_key, key = jax.random.split(key)
    radius = _reach(network, inputs, pilot_key) if radius is None else radius
    return radius * jax.random.uniform(key, (count, state_size(network)), inputs.dtype, -1, 1)


def _reach(network: AbstractNetwork, inputs: Array, key: PRNGKeyArray) -> Float[Array, " n"]:
    """Half as much again as a few runs from far away reach at the start of a period, or 1."""
    periods = math.ceil(_PILOT_STEPS / len(inputs))

    def period(_: int, state: Array) -> Array:
        return jax.lax.scan(lambda s, u: (flat_step(network, s, u)[0], None), state, inputs)[0]

    pilots = _PILOT_SCALE * jax.random.normal(key, (_PILOTS, state_size(network)), inputs.dtype)
    ends = abs(jax.vmap(lambda state: jax.lax.fori_loop(0, periods, period, state))(pilots))
    return jnp.maximum(1.5 * jnp.where(ends < _RUNAWAY, ends, 0).max(0), 1)
