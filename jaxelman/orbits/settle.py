"""Follow a run to the orbit that it reaches: iterate the period map, and shoot where it is safe."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from ..core.linalg import contracts, identity, peak, solve
from .system import Cycle, State, System, Tolerance

Lanes = Float[Array, " lanes"]
Mask = Bool[Array, " lanes"]

# With fewer than this share of its lanes at work, a tile is worth breaking up.
_STRAGGLERS = 1 / 8
# Each Newton step must be this much shorter than the last. Then the period map is nearly linear
# between the run and the orbit, so the run is bound for that orbit and no other.
_NEWTON_DECAY = 0.2
_MAX_NEWTON_STEPS = 6
# Over this many steps one period often suffices, so the second is worth recording.
_LONG_PERIOD = 48


class Run(NamedTuple):
    state: State
    gap: Lanes  # how far the last period moved the state, or NaN if that is unknown
    ready: Mask  # one more period should close the orbit
    periods: Int[Array, ""]


class Turn(NamedTuple):
    """Where a turn of `settle` left each lane, and the last period of its run."""

    run: Run
    states: Cycle
    outputs: PyTree
    closed: Mask  # the period's ends meet, though perhaps at an orbit that is not isolated


def first_budget(size: int, period: int) -> int:
    """The periods to iterate before shooting: about what the shooting itself would cost."""
    return 2 + size + (size + 8) // period


def settle(
    system: System, state: State, gap: Lanes, budget: Int[Array, ""], tolerance: Tolerance
) -> Turn:
    """Run for up to `budget` periods, then shoot. `run.ready` marks the orbits that were found."""

    def attempt(turn: Turn) -> Turn:
        limit = budget
        if system.period >= _LONG_PERIOD:
            limit = jnp.where(jnp.isnan(turn.run.gap).all() & (turn.run.periods == 0), 1, budget)
        run = _iterate(system, turn.run, limit, tolerance)
        wanted = ~run.ready & jnp.isfinite(run.gap)
        worthwhile = ((run.periods >= budget) & _many(wanted)) | jnp.any(wanted & (run.gap == 0))
        return _close(system, _shoot(system, run, wanted & worthwhile, tolerance), tolerance)

    def unfinished(turn: Turn) -> Array:
        return (turn.run.periods < budget) & _many(~turn.closed)

    run = Run(state, gap, jnp.zeros(gap.shape, bool), jnp.int32(0))
    shapes = jax.eval_shape(system.record, state)[1:]
    states, outputs = jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), shapes)
    return jax.lax.while_loop(unfinished, attempt, Turn(run, states, outputs, run.ready))


def _many(mask: Mask) -> Bool[Array, ""]:
    return mask.sum(dtype=jnp.int32) > int(_STRAGGLERS * len(mask))


def _iterate(system: System, run: Run, limit: Int[Array, ""], tolerance: Tolerance) -> Run:
    def unfinished(run: Run) -> Array:
        return (run.periods < limit) & _many(~run.ready & (run.gap != 0))

    def period(run: Run) -> Run:
        state = system.advance(run.state)
        gap = peak(state - run.state)
        rate = gap / run.gap
        # At this rate, the distance that is left after one more period is within the tolerance.
        near = 2 * gap * rate < tolerance.at(peak(state)) * (1 - rate)
        return Run(state, gap, run.ready | near, run.periods + 1)

    return jax.lax.while_loop(unfinished, period, run)


def _shoot(system: System, run: Run, wanted: Mask, tolerance: Tolerance) -> Run:
    """Newton's method on the period map, kept where it agrees with where the run is going."""
    eye = identity(len(run.state), run.state)

    def unfinished(carry: tuple) -> Array:
        count, _, _, _, active, _ = carry
        return (count < _MAX_NEWTON_STEPS) & active.any()

    def newton(carry: tuple) -> tuple:
        count, state, kept, last, active, arrived = carry
        end, monodromy = system.monodromy(state)
        correction = solve(eye - monodromy, end - state)
        length, allowed = peak(correction), tolerance.at(peak(state))
        decay = length / last
        at_rounding = 2 * peak(end - state) <= allowed
        trusted = active & jnp.isfinite(length) & (at_rounding | ~(decay > _NEWTON_DECAY))
        # Convergence is quadratic, which foretells the length of the next step.
        done = trusted & (at_rounding | (8 * length * decay**2 < allowed))
        state = jnp.where(trusted, state + correction, state)
        kept = jnp.where(done, monodromy, kept)
        return count + 1, state, kept, length, trusted & ~done, arrived | done

    unknown = jnp.full_like(run.gap, jnp.nan)
    start = 0, run.state, 0 * eye, unknown, wanted, jnp.zeros_like(wanted)
    _, state, monodromy, _, _, arrived = jax.lax.while_loop(unfinished, newton, start)
    kept = jax.lax.cond(arrived.any(), lambda: arrived & contracts(monodromy), lambda: arrived)
    return run._replace(state=jnp.where(kept, state, run.state), ready=run.ready | kept)


def _close(system: System, run: Run, tolerance: Tolerance) -> Turn:
    """Record one period, and judge it by its true residual."""
    end, states, outputs = system.record(run.state)
    gap, allowed = peak(end - run.state), tolerance.at(peak(states))
    closed = (gap <= allowed) & jnp.isfinite(allowed)
    found = closed & (run.ready | (gap < allowed * (1 - gap / run.gap)))
    return Turn(Run(end, gap, found, run.periods + 1), states, outputs, closed)
