"""The regimes, and what is known of the attractor that a run reaches."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from ..system import State
from ..tolerance import Tolerance, as_units

# An exponent nearer to zero than this, per step, has no sure sign in float32.
NEUTRAL_EXPONENT = 4e-6
# An entry this near `atol` has decayed to zero, so its size is no unit to nudge it in.
_DECAYED = 1e3


class Regime(enum.IntEnum):
    """Stores hold these codes, so they must keep their values."""

    unresolved = 0
    periodic = 1
    subharmonic = 2
    quasiperiodic = 3
    chaotic = 4
    diverged = 5
    equilibrium = 6
    oscillating = 7


class Attractor(NamedTuple):
    """Where each member's run ends up. In a tile, lanes take the place of the batch axes."""

    regime: Int[Array, "*batch"]
    multiple: Int[Array, "*batch"]  # the input periods in the orbit, or 0 if there is none
    state: Float[Array, "..."]  # on the attractor, at the start of a period
    exponent: Float[Array, "*batch"]
    residual: Float[Array, "*batch"]
    amplitude: Float[Array, "..."]  # of each output
    scales: Float[Array, "..."]  # of each entry of the state: see `tolerance.py`


class Stage(enum.IntEnum):
    """What a run waits for. The lowest goes first, so that the runs keep in step."""

    finished = 0
    skip = 1
    transient = 2
    tests = 3
    measure = 4
    newton = 5
    measure_settled = 6  # as `measure`, for the many runs that settle at once


def first_true(
    cases: Sequence[tuple[ArrayLike, ArrayLike]], default: ArrayLike
) -> Int[Array, "..."]:
    """The code of the first case whose condition holds."""
    conditions, codes = zip(*cases, strict=True)
    return jnp.select(conditions, codes, default).astype(jnp.int8)


def first_verdict(verdicts: Sequence[tuple[ArrayLike, Regime]]) -> Int[Array, "..."]:
    """The code of the first regime whose condition holds."""
    return first_true(verdicts, Regime.unresolved)


def wobble_limit(tolerance: Tolerance, size: Array) -> Array:
    """How far from an orbit a run can close at a multiple of the orbit's period.

    It is far where a multiplier is near -1, as only a cubic term then shrinks the wobble.
    """
    return 4 * tolerance.rtol ** (1 / 3) * size + tolerance.atol


def nudged(state: State, scales: State, tolerance: Tolerance, share: float) -> State:
    """Move each entry by a different part of `share` times its scale, which breaks any symmetry.

    Entries move towards zero, or upwards from it, so that a map of [0, 1] stays in its domain.
    """
    units = as_units(jnp.where(scales > _DECAYED * tolerance.atol, scales, 0))
    parts = np.random.default_rng(0).uniform(0.25, 1, (len(state), 1)).astype(state.dtype)
    moves = share * parts * units
    return jnp.where(state > moves, state - moves, state + moves)
