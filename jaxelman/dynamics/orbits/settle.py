"""Follow a run to the orbit that it reaches: iterate the period map, and shoot where it is safe."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PyTree

from ...batching.linalg import contracts, identity, matvec, peak, solve
from ..system import Cycle, Lanes, Mask, State, System, Tolerance

# With fewer than this share of its lanes at work, a tile is worth breaking up.
_STRAGGLERS = 1 / 8
# Each Newton step must be this much shorter than the last. Then the period map is nearly linear
# between the run and the orbit, so the run is bound for that orbit and no other.
_NEWTON_DECAY = 0.2
_MAX_NEWTON_STEPS = 16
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
    return 1 + size + (size * size + 6) // (2 * period) + 2 * (size > 3)


def settle(
    system: System, state: State, gap: Lanes, budget: Int[Array, ""], tolerance: Tolerance
) -> Turn:
    """Run for up to `budget` periods, then shoot. `run.ready` marks the orbits that were found."""

    def attempt(run: Run, limit: Array) -> Turn:
        run = _iterate(system, run, limit, tolerance)
        wanted = ~run.ready & jnp.isfinite(run.gap)
        worthwhile = ((run.periods >= budget) & _many(wanted)) | jnp.any(wanted & (run.gap == 0))
        run = jax.lax.cond(worthwhile, lambda: _shoot(system, run, wanted, tolerance), lambda: run)
        return _close(system, run, tolerance)

    run = Run(state, gap, jnp.zeros(gap.shape, bool), jnp.int32(0))
    if system.period < _LONG_PERIOD:
        return attempt(run, budget)

    def hopeful_attempt(turn: Turn) -> Turn:
        return attempt(turn.run, jnp.where(turn.run.periods == 0, 1, budget))

    def unfinished(turn: Turn) -> Array:
        return (turn.run.periods < budget) & _many(~turn.closed)

    shapes = jax.eval_shape(system.record, state)[1:]
    states, outputs = jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), shapes)
    return jax.lax.while_loop(unfinished, hopeful_attempt, Turn(run, states, outputs, run.ready))


def _many(mask: Mask) -> Bool[Array, ""]:
    return mask.sum(dtype=jnp.int32) > int(_STRAGGLERS * len(mask))


def _iterate(system: System, run: Run, limit: Int[Array, ""], tolerance: Tolerance) -> Run:
    def unfinished(run: Run) -> Array:
        return (run.periods < limit) & _many(~run.ready & (run.gap != 0))

    # A look at the gap costs as much as several steps, so short periods and long runs skip some.
    stride = jnp.maximum(limit // 12, max(1, 12 // system.period))

    def period(run: Run) -> Run:
        count = jnp.minimum(stride, limit - run.periods)
        before, state = jax.lax.fori_loop(
            0, count, lambda _, pair: (pair[1], system.advance(pair[1])), (run.state, run.state)
        )
        gap = peak(state - before)
        # A run may be at rounding when first seen. Then only the way it came shows the decay.
        earlier = jnp.where(jnp.isnan(run.gap), peak(state - run.state), run.gap)
        rate = 1 - (1 - gap / earlier) / count  # at least the mean rate per period
        # At this rate, the distance that is left after one more period is within the tolerance.
        near = 1.2 * gap * rate < tolerance.at(peak(state)) * (1 - rate)
        return Run(state, gap, run.ready | near, run.periods + count)

    return jax.lax.while_loop(unfinished, period, run)


class _Shot(NamedTuple):
    state: State
    length: Lanes  # of the last step
    bend: Lanes  # how much the period map's derivative was seen to change on the way
    active: Mask
    arrived: Mask
    steps: int | Array


def _shoot(system: System, run: Run, wanted: Mask, tolerance: Tolerance) -> Run:
    """Newton steps with one Jacobian, kept where they agree with where the run is going."""
    eye = identity(len(run.state), run.state)
    end, monodromy = system.monodromy(run.state)
    inverse = solve(eye - monodromy, eye)

    def unfinished(shot: _Shot) -> Array:
        active, arrived = (mask.sum(dtype=jnp.int32) for mask in (shot.active, shot.arrived))
        return (shot.steps < _MAX_NEWTON_STEPS) & (active > _STRAGGLERS / 4 * arrived)

    def newton(shot: _Shot) -> _Shot:
        defect = system.advance(shot.state) - shot.state
        correction = matvec(inverse, defect)
        length, allowed = peak(correction), tolerance.at(peak(shot.state))
        decay = length / shot.length
        at_rounding = 2 * peak(defect) <= allowed
        trusted = shot.active & jnp.isfinite(length) & (at_rounding | (decay < _NEWTON_DECAY))
        done = trusted & (at_rounding | (2 * length * decay < allowed))
        bend = jnp.where(trusted & ~at_rounding, peak(defect) / shot.length, 0)
        return _Shot(
            jnp.where(trusted, shot.state + correction, shot.state),
            length,
            jnp.maximum(shot.bend, bend),
            trusted & ~done,
            shot.arrived | done,
            shot.steps + 1,
        )

    first = matvec(inverse, end - run.state)
    shot = _Shot(run.state + first, peak(first), 0 * peak(first), wanted, wanted & False, 1)
    shot = jax.lax.while_loop(unfinished, newton, shot)
    # The derivative at the orbit differs a little from the one at hand, so leave a margin.
    kept = shot.arrived & contracts(jnp.where(shot.arrived, monodromy * (1 + 3 * shot.bend), 0))
    return run._replace(state=jnp.where(kept, shot.state, run.state), ready=run.ready | kept)


def _close(system: System, run: Run, tolerance: Tolerance) -> Turn:
    """Record one period, and judge it by its true residual."""
    end, states, outputs = system.record(run.state)
    # Two states give the orbit's size cheaply, and never overstate it.
    size = jnp.maximum(peak(run.state), peak(states[len(states) // 2]))
    gap, allowed = peak(end - run.state), tolerance.at(size)
    closed = (gap <= allowed) & jnp.isfinite(allowed)
    found = closed & (run.ready | (gap < allowed * (1 - gap / run.gap)))
    return Turn(Run(end, gap, found, run.periods + 1), states, outputs, closed)
