"""Which of one network's runs end on the same attractor.

An attractor is known by its extent along a few fixed directions, which does not depend on where a
run is on it. Each entry of the state is measured in its own unit: its largest scale over all runs.
"""

import functools
from operator import and_

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ...batching.compiling.programs import bounded_jit
from ...core.contexts import standard_modes
from ...models.base import AbstractNetwork
from ...models.traced import trace_network
from ..arguments import as_tolerance
from ..stability.multipliers import generic_basis
from ..system import flat_step
from .attractor import Attractor, Regime

# Two attractors are very unlikely to have the same extent along this many directions.
_DIRECTIONS = 3
_SAMPLED_STEPS = 512  # of a run that has no orbit
# A run that has closed lies within this many tolerances of its orbit, over the share by which the
# orbit contracts in one lap. But orbits that are the second share of a unit apart are distinct.
_TOLERANCES, _MOST_RESOLUTION = 64, 0.02


@standard_modes
def attractor_labels(
    network: AbstractNetwork, inputs: Float[Array, "period r"], attractors: Attractor
) -> Int[Array, " starts"]:
    """For each run of one network, the first run that ends on the same attractor, or -1."""
    return _labels(trace_network(network, inputs), inputs, attractors)


@bounded_jit()
def _labels(network: AbstractNetwork, inputs: Array, attractors: Attractor) -> Array:
    tolerance, multiple = as_tolerance(None, None, inputs.dtype), attractors.multiple
    lost = (attractors.regime == Regime.unresolved) | (attractors.regime == Regime.diverged)
    scales = jnp.where(lost[:, None], 0, attractors.scales).max(0)
    # An entry that has decayed to zero differs from run to run by about `atol`.
    units = scales + tolerance.atol / tolerance.rtol
    periods = jnp.where(lost | (multiple > 0), multiple, max(_SAMPLED_STEPS // len(inputs), 4))
    low, high = jax.vmap(functools.partial(_extent, network, inputs, units))(
        attractors.state, periods
    )
    contraction = -jnp.expm1(attractors.exponent * multiple * len(inputs))
    resolution = jnp.minimum(_TOLERANCES * tolerance.rtol / contraction, _MOST_RESOLUTION)
    # One direction at a time, so that no array is larger than the table of pairs.
    ends = *low.T, *high.T
    equal = functools.reduce(and_, (abs(end[:, None] - end) <= resolution for end in ends))
    # A stretch of chaos shows only part of its attractor, so any overlap must do.
    below = functools.reduce(and_, map(jnp.less_equal, low.T[..., None], high.T))
    same = (multiple[:, None] == multiple) & jnp.where(multiple > 0, equal, below & below.T)
    first = (same & ~lost).argmax(1)
    # A run may match one that matches an earlier one.
    return jnp.where(lost, -1, jax.lax.fori_loop(0, 4, lambda _, first: first[first], first))


def _extent(
    network: AbstractNetwork, inputs: Array, units: Array, state: Array, periods: Array
) -> tuple[Array, Array]:
    """The least and the greatest of the states at the starts of periods, along each direction."""
    directions = generic_basis(len(state), min(len(state), _DIRECTIONS), 1, state.dtype)[..., 0]

    def period(_: Array, carry: tuple) -> tuple:
        state, low, high = carry
        along = jnp.matmul(state / units, directions, precision="highest")
        state = jax.lax.scan(lambda s, u: (flat_step(network, s, u)[0], None), state, inputs)[0]
        return state, jnp.minimum(low, along), jnp.maximum(high, along)

    low = jnp.full(directions.shape[1], jnp.inf, state.dtype)
    return jax.lax.fori_loop(0, periods, period, (state, low, -low))[1:]
