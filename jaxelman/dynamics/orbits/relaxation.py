"""Speed up a slow run by over-relaxing its period map: `x <- x + β (P(x) - x)`.

The step length β is that of Barzilai and Borwein (1988). We keep it at 1 or more. Then no
multiplier outside the unit circle is damped, so the iteration cannot converge to an unstable orbit,
as Anderson's or Newton's method can. A run jumps only once it is near its end, and goes back to
where it first jumped if it ends anywhere else. No Jacobian is formed.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array

from ..tolerance import Tolerance

# A jump or a check costs as much as a few steps, so a lap has at least this many.
LAP_STEPS = 8
# A jump is at most this share of the state's size, and all jumps together at most the second.
_JUMP, _ALL_JUMPS = 0.05, 0.2
_LEAST_JUMP = 1.01  # in laps: a shorter one gains nothing


class Jumps(NamedTuple):
    """What is remembered of each run. A lap is one period, or a few short ones."""

    start: Array  # of the present lap
    last_start: Array
    last_move: Array  # what the lap before did to `last_start`
    slowness: Array  # the most by which the distance to the orbit was seen to exceed a lap's move
    takeoff: Array  # where the plain run was left
    has_jumped: Array
    just_jumped: Array
    may_jump: Array

    @classmethod
    def before(cls, state: Array, shape: tuple[int, ...]) -> Self:
        """For runs that begin at `state`. An array with one number for each run has this shape."""
        unknown, no = jnp.full_like(state, jnp.nan), jnp.zeros(shape, bool)
        return cls(state, unknown, unknown, jnp.ones(shape, state.dtype), state, no, no, ~no)


class Relaxation(NamedTuple):
    """The jumps of runs whose states may be rows or lanes.

    Attributes:
        is_linear: Then there is only one orbit, so a jump may be of any length.
        peak: The largest absolute entry of each state, in a shape that broadcasts against them.
        dot: The inner product of each pair of states, in the same shape.
    """

    tolerance: Tolerance
    is_linear: bool
    peak: Callable[[Array], Array]
    dot: Callable[[Array, Array], Array]

    def laps(self, jumps: Jumps, state: Array, emphasis: Array) -> Array:
        """β at the end of a lap, from a secant of `x - P(x)`. It is NaN after the first."""
        move = state - jumps.start
        gap = self.peak(move * emphasis)
        weights = emphasis / gap  # which keeps the squares from underflowing
        run, rise = (jumps.start - jumps.last_start) * weights, (jumps.last_move - move) * weights
        laps = self.dot(run, rise) / self.dot(rise, rise)
        # Within the tolerance a secant may be mere rounding, so it cannot lengthen the jumps.
        is_within = gap <= self.tolerance.at(self.peak(state))
        return jnp.where(is_within, jnp.minimum(laps, jumps.slowness), laps)

    def jump(self, jumps: Jumps, state: Array, laps: Array, wanted: Array) -> tuple[Jumps, Array]:
        """End a lap. The next begins at the result's `start`. Also say which runs went back."""
        move, wanted = state - jumps.start, wanted & jnp.isfinite(laps)
        slowness = jnp.where(wanted, jnp.maximum(jumps.slowness, laps), jumps.slowness)
        jumping = wanted & jumps.may_jump & (laps > _LEAST_JUMP)
        strayed = jnp.zeros_like(jumping)
        if not self.is_linear:
            longest = self._longest(jumps.start, state)
            way = self.peak(state - jumps.takeoff)
            strayed = jumps.has_jumped & ~(way <= _ALL_JUMPS * self.peak(jumps.takeoff))
            jumping &= (jumps.has_jumped | (laps <= longest)) & ~strayed
            laps = jnp.clip(laps, 1, jnp.maximum(longest, 1))
        start = jnp.where(jumping, jumps.start + laps * move, state)
        jumps = Jumps(
            start=jnp.where(strayed, jumps.takeoff, start),
            last_start=jumps.start,
            last_move=move,
            slowness=slowness,
            takeoff=jnp.where(jumps.has_jumped, jumps.takeoff, state),
            has_jumped=(jumps.has_jumped | jumping) & ~strayed,
            just_jumped=jumping | strayed,
            may_jump=jumps.may_jump & ~strayed,
        )
        return jumps, strayed

    def _longest(self, start: Array, state: Array) -> Array:
        """The β that `_JUMP` allows. No small entry may change by more than about its own size."""
        size = self.peak(state)
        emphasis = self.tolerance.emphasis(2 * jnp.maximum(abs(start), abs(state)), size)
        return _JUMP * size / self.peak((state - start) * emphasis)
