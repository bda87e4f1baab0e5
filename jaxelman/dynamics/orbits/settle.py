"""Follow a run to the orbit that it reaches: fixed-point iteration, then shooting.

The period map P is iterated, `x <- P(x)`. Most runs also jump ahead (`relaxation.py`). If that is
slow, the chord method of Newton shooting, `x <- x + (I - M)⁻¹ (P(x) - x)` with one monodromy matrix
M, goes to the end. Newton's method may land on any orbit, so we keep its answer only if its steps
shrink quickly and M contracts. Then P is nearly linear between the run and the orbit, and the run
is bound for that orbit and no other.

A tile works in turns. Between them its finished members leave, and the others form new tiles.
"""

import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PyTree

from ...batching.fused.loops import block_length, repeat
from ...batching.linalg import contracts, identity, matvec, peak, solve
from ...batching.plan import PRODUCT_SPEEDUP, TilePlan
from ..system import Cycle, Lanes, Mask, PeriodicSystem, State
from ..tolerance import Tolerance, entry_scales
from .relaxation import LAP_STEPS, Jumps, Relaxation

# With fewer than this share of its lanes at work, a tile is worth breaking up.
_STRAGGLERS = 1 / 8
# Each Newton step must be this much shorter than the last. With 0.5, some runs changed basins.
_NEWTON_DECAY = 0.2
_MAX_NEWTON_STEPS = 16
# Over this many steps one period often suffices, so the second is worth recording.
_LONG_PERIOD = 48
# Measuring the gap costs as much as several steps, so it is done once in this many.
_STEPS_PER_CHECK = 12
# Later turns last a multiple of this many periods, so a run of period 2, 3, 4 or 6 comes back.
_COMMON_MULTIPLE = 12
# With fewer states and a short period, shooting is so cheap that jumps do not pay.
_LEAST_JUMPING_SIZE = 9
# A turn goes on for up to this many times its budget, while that is quicker than to shoot.
_OVERTIME = 3
# A margin for the error of an estimated rate of convergence.
_RATE_MARGIN = 1.2
# A run counts as settled only if no entry turns out to need this times the weight that it had.
_EMPHASIS_SLACK = 4


class Settling(NamedTuple):
    """A run between its turns. In a tile each field has a last axis of lanes."""

    state: Array
    emphasis: Array  # of each entry in the norm: see `Tolerance.emphasis`
    gap: Array  # how far the last period moved the state in that norm, or NaN if that is unknown
    residual: Array  # the same in the plain maximum norm
    periods: Array
    found: Array
    going: Array  # it has neither settled nor come back, stopped, escaped or run out of time

    @classmethod
    def at(cls, state: Array, found: Array | bool = False) -> Self:
        """One member's run before its first turn."""
        unknown, found = jnp.full((), jnp.nan, state.dtype), jnp.asarray(found)
        return cls(state, jnp.ones_like(state), unknown, unknown, jnp.int32(0), found, ~found)


class Schedule(NamedTuple):
    """How long runs are followed, in periods."""

    total: int
    turn: int  # the longest turn
    before_shooting: int | None  # None if shooting would take too long
    is_linear: bool = False  # then there is only one orbit, so a jump may be of any length

    @classmethod
    def of(cls, plan: TilePlan, size: int, period: int, total: int) -> Self:
        turn, cost = plan.per_slice(period), shooting_cost(size, period)
        return cls(total, turn, cost if cost <= PRODUCT_SPEEDUP * turn else None)


def shooting_cost(size: int, period: int) -> int:
    """About how many periods of plain steps cost as much as shooting: M, its inverse, and steps."""
    return 1 + size + (size * size + 6) // (2 * period) + 2 * (size > 3)


def take_turn(
    system: PeriodicSystem, run: Settling, tolerance: Tolerance, schedule: Schedule
) -> tuple[Settling, Cycle, PyTree]:
    """Give a tile one turn at settling. Also return the states and outputs of its last period."""
    spent = run.periods.min()
    # Turns double in length, from what shooting costs. So neither method wastes much on the other.
    doubled = (spent + _COMMON_MULTIPLE - 1) // _COMMON_MULTIPLE * _COMMON_MULTIPLE
    least = max(shooting_cost(len(run.state), system.period), block_length(system.period))
    longest = min(schedule.turn, schedule.total)
    budget = jnp.minimum(jnp.maximum(least, doubled), longest)
    overtime = jnp.minimum(_OVERTIME * budget, jnp.minimum(longest, schedule.total - spent))
    turn = _Turn(system, tolerance, run.emphasis, budget, overtime, schedule.is_linear)
    may_shoot = (
        None if schedule.before_shooting is None else spent + budget >= schedule.before_shooting
    )
    start = _RunInTurn(run.state, run.gap, jnp.zeros_like(run.found), jnp.int32(0))
    last = turn.take(start, may_shoot)

    state, gap, found, periods = last.end
    periods = run.periods + periods
    allowed = tolerance.at(peak(state))
    came_back = peak((last.states[0] - run.state) * last.emphasis) <= allowed
    stuck = (came_back & last.well_scaled) | (gap == 0) | ~jnp.isfinite(state).any(0)
    going = ~found & ~stuck & (periods < schedule.total)
    run = Settling(state, last.emphasis, gap, last.residual, periods, found, going)
    return run, last.states, last.outputs


class _RunInTurn(NamedTuple):
    """A run within a turn."""

    state: State
    gap: Lanes
    ready: Mask  # one more period should close the orbit
    periods: Int[Array, ""]  # in this turn


# The last part says whether most runs will end sooner than they would by shooting.
_Relaxing = tuple[_RunInTurn, Jumps, Array]


class _LastPeriod(NamedTuple):
    """The period that ends a turn, with what was recorded and measured on it."""

    end: _RunInTurn  # `ready` marks the orbits that were found
    states: Cycle
    outputs: PyTree
    emphasis: State
    residual: Lanes
    well_scaled: Mask  # the turn's norm gave each entry about the weight that it needs
    closed: Mask  # the period's ends meet, though perhaps at an orbit that is not isolated


class _Shot(NamedTuple):
    """An iterate of Newton shooting."""

    state: State
    length: Lanes  # of the last step
    bend: Lanes  # how much the period map's derivative was seen to change on the way
    active: Mask
    arrived: Mask
    steps: int | Array


class _Turn(NamedTuple):
    """Iterate for up to `budget` periods, shoot, and record one more period."""

    system: PeriodicSystem
    tolerance: Tolerance
    emphasis: State
    budget: Int[Array, ""]
    overtime: Int[Array, ""]
    is_linear: bool

    @property
    def jumps(self) -> bool:
        period = self.system.period
        # On an accelerator a small network takes its periods in blocks, which jumps would cut.
        is_long = period >= _LONG_PERIOD and block_length(period) == 1
        return is_long or len(self.emphasis) >= _LEAST_JUMPING_SIZE

    def norm(self, change: State) -> Lanes:
        return peak(change * self.emphasis)

    def take(self, start: _RunInTurn, may_shoot: Bool[Array, ""] | None) -> _LastPeriod:
        def attempt(run: _RunInTurn, limit: Array) -> _LastPeriod:
            run, slowness = (
                self.relax(run, limit) if self.jumps else (self.iterate(run, limit), 1.0)
            )
            if may_shoot is not None:
                wanted = ~run.ready & jnp.isfinite(run.gap)
                is_slow = may_shoot & (run.periods >= self.budget) & _many(wanted)
                # A run that stands still shows no rate, so only M can tell whether it attracts.
                worthwhile = is_slow | jnp.any(wanted & (run.gap == 0))
                run = jax.lax.cond(worthwhile, self.shoot, lambda run, _: run, run, wanted)
            return self.close(run, slowness)

        if self.system.period < _LONG_PERIOD:
            return attempt(start, self.budget)

        def early_attempt(last: _LastPeriod) -> _LastPeriod:
            return attempt(last.end, jnp.where(last.end.periods == 0, 1, self.budget))

        def unfinished(last: _LastPeriod) -> Array:
            return (last.end.periods < self.budget) & _many(~last.closed)

        shapes = jax.eval_shape(self.close, start, 1.0)
        blank = jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), shapes)
        return jax.lax.while_loop(unfinished, early_attempt, blank._replace(end=start))

    def iterate(self, run: _RunInTurn, limit: Int[Array, ""]) -> _RunInTurn:
        """Iterate the period map until most runs are ready, or up to `limit` periods."""
        steps, block = self.system.period, block_length(self.system.period)
        stride = jnp.maximum(limit // _STEPS_PER_CHECK, max(block, _STEPS_PER_CHECK // steps))
        stride -= stride % block

        def go_on(run: _RunInTurn) -> _RunInTurn:
            count = jnp.minimum(stride, limit - run.periods)
            pair = repeat(count, self._next_pair, (run.state, run.state), steps)
            return self._checked(run, *pair, count, slowness=None)

        return jax.lax.while_loop(lambda run: (run.periods < limit) & _busy(run), go_on, run)

    def relax(self, run: _RunInTurn, limit: Int[Array, ""]) -> tuple[_RunInTurn, Lanes]:
        """`iterate` with jumps. Also return how far each orbit may be, in moves of one period."""
        size, steps = len(run.state), self.system.period
        lap = math.ceil(LAP_STEPS / steps)
        relaxation = Relaxation(self.tolerance, self.is_linear, peak, _dot)
        overtime = jnp.where(limit < self.budget, limit, jnp.maximum(self.overtime, limit))

        def slowness(jumps: Jumps) -> Lanes:
            return 1 + (jumps.slowness - 1) * lap

        def unfinished(carry: _Relaxing) -> Array:
            run, _, ends_soon = carry
            return (run.periods < jnp.where(ends_soon, overtime, limit)) & _busy(run)

        def go_on(carry: _Relaxing) -> _Relaxing:
            old, jumps, _ = carry
            before, state = jax.lax.fori_loop(0, lap, self._next_pair, (old.state, old.state))
            run = self._checked(old, before, state, lap, slowness(jumps))
            laps = relaxation.laps(jumps, run.state, self.emphasis)
            jumps, went_back = relaxation.jump(jumps, run.state, laps, ~run.ready)
            run = run._replace(state=jumps.start, ready=run.ready & ~went_back)
            later_gap = run.gap * (run.gap / old.gap) ** (shooting_cost(size, steps) / lap)
            needs_shot = ~run.ready & ~(later_gap < self.tolerance.at(peak(run.state)))
            return run, jumps, 2 * needs_shot.sum() < (~run.ready).sum()

        start = run, Jumps.before(run.state, run.gap.shape), jnp.bool(False)
        run, jumps, _ = jax.lax.while_loop(unfinished, go_on, start)
        return run, slowness(jumps)

    def _next_pair(self, _: Array, pair: tuple[State, State]) -> tuple[State, State]:
        return pair[1], self.system.advance(pair[1])

    def _checked(
        self,
        run: _RunInTurn,
        before: State,
        state: State,
        count: Array | int,
        slowness: Lanes | None,
    ) -> _RunInTurn:
        """The run `count` periods later, the last of which went from `before` to `state`."""
        gap = self.norm(state - before)
        # A run may be at rounding when first seen. Then only the way it came shows the decay.
        earlier = jnp.where(jnp.isnan(run.gap), self.norm(state - run.state), run.gap)
        rate = 1 - (1 - gap / earlier) / count  # at least the mean rate per period
        if slowness is not None:  # jumps make the gaps shrink faster than the run would
            rate = jnp.maximum(rate, 1 - 1 / slowness)
        # The geometric series of the gaps after one more period is within the tolerance.
        near = _RATE_MARGIN * gap * rate < self.tolerance.at(peak(state)) * (1 - rate)
        return _RunInTurn(state, gap, run.ready | near, run.periods + count)

    def shoot(self, run: _RunInTurn, wanted: Mask) -> _RunInTurn:
        """Newton steps with one Jacobian, kept where they agree with where the run is going."""
        eye = identity(len(run.state), run.state)
        end, monodromy = self.system.monodromy(run.state)
        inverse = solve(eye - monodromy, eye)

        def unfinished(shot: _Shot) -> Array:
            # To leave a lane now wastes its monodromy matrix, so wait longer than for a plain run.
            active, arrived = (mask.sum(dtype=jnp.int32) for mask in (shot.active, shot.arrived))
            return (shot.steps < _MAX_NEWTON_STEPS) & (active > _STRAGGLERS / 4 * arrived)

        def newton(shot: _Shot) -> _Shot:
            defect = self.system.advance(shot.state) - shot.state
            correction = matvec(inverse, defect)
            length, allowed = self.norm(correction), self.tolerance.at(peak(shot.state))
            decay = length / shot.length
            at_rounding = 2 * self.norm(defect) <= allowed
            trusted = shot.active & jnp.isfinite(length) & (at_rounding | (decay < _NEWTON_DECAY))
            done = trusted & (at_rounding | (2 * length * decay < allowed))
            bend = jnp.where(trusted & ~at_rounding, self.norm(defect) / shot.length, 0)
            return _Shot(
                jnp.where(trusted, shot.state + correction, shot.state),
                length,
                jnp.maximum(shot.bend, bend),
                trusted & ~done,
                shot.arrived | done,
                shot.steps + 1,
            )

        first = matvec(inverse, end - run.state)
        length, nowhere = self.norm(first), jnp.zeros_like(wanted)
        shot = _Shot(run.state + first, length, jnp.zeros_like(length), wanted, nowhere, 1)
        shot = jax.lax.while_loop(unfinished, newton, shot)
        # The derivative at the orbit differs a little from the one at hand, so leave a margin.
        widened = jnp.where(shot.arrived, monodromy * (1 + 3 * shot.bend), 0)
        kept = shot.arrived & contracts(widened)
        return run._replace(state=jnp.where(kept, shot.state, run.state), ready=run.ready | kept)

    def close(self, run: _RunInTurn, slowness: Lanes | float) -> _LastPeriod:
        """Record one period, and judge it by its true residual."""
        end, states, outputs = self.system.record(run.state)
        # Two states give the orbit's size cheaply, and never overstate it.
        sizes = jnp.maximum(abs(run.state), abs(states[len(states) // 2]))
        last_input = self.system.input_at(-1)
        scales = entry_scales(
            lambda v: self.system.push_vector(states[-1], v, last_input)[1], sizes
        )
        size, change = peak(sizes), end - run.state
        emphasis, allowed = self.tolerance.emphasis(scales, size), self.tolerance.at(size)
        gap = peak(change * emphasis)
        closed = (gap <= allowed) & jnp.isfinite(allowed)
        well_scaled = peak(emphasis / self.emphasis) <= _EMPHASIS_SLACK
        shrinks = gap < allowed * jnp.minimum(1 - self.norm(change) / run.gap, 1 / slowness)
        found = closed & (well_scaled | (gap == 0)) & (run.ready | shrinks)
        end = _RunInTurn(end, gap, found, run.periods + 1)
        return _LastPeriod(
            end, states, outputs, emphasis, peak(change), well_scaled, closed | ~well_scaled
        )


def _dot(state: State, other: State) -> Lanes:
    return matvec(state[None], other)[0]


def _busy(run: _RunInTurn) -> Bool[Array, ""]:
    return _many(~run.ready & (run.gap != 0))


def _many(mask: Mask) -> Bool[Array, ""]:
    """Whether enough lanes are marked to keep the whole tile at work for them."""
    return mask.sum(dtype=jnp.int32) > int(_STRAGGLERS * len(mask))
