"""Follow a tile of runs for a window of whole periods, and note what tells their regimes apart."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from ...batching.linalg import peak
from ..system import Lanes, Mask, State, System, Tolerance

_RETURN = 0.2  # a run has come back when it is this share of its greatest distance from its start


class Window(NamedTuple):
    """What was seen of a run, at the starts of its periods."""

    state: State
    vector: State
    growth: Lanes  # the logarithm of the factor by which the vector grew
    multiple: Int[Array, " lanes"]  # the periods after which the run first closed, or 0
    gap: Lanes  # how nearly it closed
    near_miss: Mask  # it came very near its start before that
    reach: Lanes  # its greatest distance from its start
    returned: Mask
    low: State
    high: State


def watch(
    system: System, start: State, vector: State, periods: Array, tolerance: Tolerance, stretch: bool
) -> Window:
    """Run from `start`, carrying the tangent `vector` along if `stretch` is set."""
    size = peak(start)
    closing, nearing = tolerance.at(size), tolerance.atol + math.sqrt(tolerance.rtol) * size

    def period(count: Array, old: Window) -> Window:
        if stretch:
            state, vector, growth = system.stretch(old.state, old.vector)
        else:
            state, vector, growth = system.advance(old.state), old.vector, 0
        gap, is_open = peak(state - start), old.multiple == 0
        closes = is_open & (gap <= closing)
        return Window(
            state,
            vector,
            old.growth + growth,
            jnp.where(closes, count + 1, old.multiple),
            jnp.where(closes, gap, old.gap),
            old.near_miss | (is_open & ~closes & (gap <= nearing)),
            jnp.maximum(old.reach, gap),
            old.returned | (gap < _RETURN * old.reach),
            jnp.minimum(old.low, state),
            jnp.maximum(old.high, state),
        )

    zero, no = jnp.zeros_like(size), jnp.zeros(size.shape, bool)
    count = jnp.zeros(size.shape, jnp.int32)
    first = Window(start, vector, zero, count, zero + jnp.nan, no, zero, no, start, start)
    return jax.lax.fori_loop(jnp.int32(0), periods, period, first)
