"""Skip ahead along runs that creep, as those of trained networks do for 100,000 steps and more.

Linearised at x, with the monodromy matrix M, a run is after h periods at

    x + (I + M + ... + Mʰ⁻¹) (P(x) - x).

This is the exponential Rosenbrock-Euler method (Hochbruck, Ostermann and Schweitzer, 2009) for a
map. Unlike Newton's method it lets unstable directions grow, so it goes where the run goes.
Squaring gives h = 1, 2, 4, ... in turn, and we take the longest for which the linear model holds.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ...batching.linalg import identity, matmul, matvec, peak
from ..system import Mask, Matrix, PeriodicSystem, State

# A trained GRU's runs take 20 skips on average, and a few take nearly this many.
_MOST_SKIPS = 96
# A skip's error may be this share of its length, within two limits in the entries' units.
_ERROR, _LEAST_ERROR, _MOST_ERROR = 0.25, 2.5e-3, 0.04
# A run has arrived once the longest skip moves it no further than this, in those units.
_ARRIVAL = 0.01
# In a smaller network a long run is cheap, and beyond the other limits a skip is dear.
_LEAST_SIZE, _MOST_SIZE, _MOST_TANGENT_STEPS = 12, 256, 1024
# A skip lands a little beside the slow manifold. These steps take it back, so that M is right.
_RETURN_STEPS = 24
# A skip multiplies the rounding of P(x) by up to h, which may come to this share of the state.
_MOST_NOISE, _MOST_DOUBLINGS = 0.02, 24


class _Skip(NamedTuple):
    doublings: Array
    power: Matrix  # Mʰ
    total: Matrix  # I + M + ... + Mʰ⁻¹
    end: State  # of the longest skip that held
    holds: Mask  # every skip so far


def skipping_steps(size: int, period: int) -> int | None:
    """About how many plain steps cost as much as a run's skips, or None if they would not pay."""
    if not (_LEAST_SIZE <= size <= _MOST_SIZE and size * period <= _MOST_TANGENT_STEPS):
        return None
    return _MOST_SKIPS // 4 * size * (period + 2)


def skip_ahead(system: PeriodicSystem, state: State, units: State) -> State:
    """A later state of each run: near its end, unless that takes too many skips."""
    longest = _MOST_NOISE / float(jnp.finfo(state.dtype).eps)
    doublings = min(int(longest).bit_length(), _MOST_DOUBLINGS)

    def skip(carry: tuple[Array, State, Mask]) -> tuple[Array, State, Mask]:
        count, state, active = carry
        periods = max(_RETURN_STEPS // system.period, 1)
        start = jax.lax.fori_loop(0, periods, lambda _, state: system.advance(state), state)
        end, is_longest = _longest_skip(system, start, units, doublings)
        arrived = is_longest & (peak((end - start) / units) <= _ARRIVAL)
        return count + 1, jnp.where(active, end, state), active & ~arrived & jnp.isfinite(peak(end))

    def unfinished(carry: tuple[Array, State, Mask]) -> Array:
        return (carry[0] < _MOST_SKIPS) & carry[2].any()

    start = jnp.int32(0), state, jnp.ones(state.shape[-1], bool)
    return jax.lax.while_loop(unfinished, skip, start)[1]


def _longest_skip(
    system: PeriodicSystem, state: State, units: State, doublings: int
) -> tuple[State, Mask]:
    """Where it ends, and whether it is the longest that the precision allows."""
    following, monodromy = system.monodromy(state)
    move = following - state

    def double(old: _Skip) -> _Skip:
        total = old.total + matmul(old.power, old.total)
        power = matmul(old.power, old.power)
        way = matvec(total, move)
        # What the linear model misses grows from zero along the way, and is summed like the move.
        missed = system.advance(state + way) - (state + way) - matvec(power, move)
        error = matvec(total, missed)
        allowed = jnp.clip(_ERROR * peak(way / units), _LEAST_ERROR, _MOST_ERROR)
        holds = old.holds & (peak(error / units) <= allowed)
        end = jnp.where(holds, state + way + error / 2, old.end)
        return _Skip(old.doublings + 1, power, total, end, holds)

    def unfinished(skip: _Skip) -> Array:
        return (skip.doublings < doublings) & skip.holds.any()

    holds = jnp.ones(state.shape[-1], bool)
    first = _Skip(jnp.int32(0), monodromy, identity(len(state), state), following, holds)
    last = jax.lax.while_loop(unfinished, double, first)
    return last.end, last.holds
