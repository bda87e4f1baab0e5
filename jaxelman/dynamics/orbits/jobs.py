"""The order in which the methods are tried on a batch.

Runs that share their weights first settle together (`minibatch.py`). Others get a few turns at
settling in tiles (`settle.py`). The slow ones go on in narrower tiles.
Those that do not settle get Newton's method on the whole cycle (`attempts.py`).
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from ...batching.batches import Batch
from ...batching.compiling.rows import for_rows
from ...batching.jobs import FINISHED, AbstractJob, Cost, Work
from ...batching.linalg import contracts, peak
from ...batching.plan import PRODUCT_SPEEDUP, TilePlan, cost_of_steps, is_minibatch, plan_tiles
from ...batching.tiles import each_member, update_in_tiles
from ...core.results import Reason
from ...models.base import AbstractNetwork, flatten_state
from ...models.offers import linear_loop
from ..system import Cycle, Mask, PeriodicSystem, State, flat_step, linear_loops
from ..tolerance import Tolerance
from .attempts import Attempts, CycleSearch, Hint, all_finite, blanked
from .minibatch import Minibatch
from .newton import (
    MAX_DAMPED_STEPS,
    MAX_GLOBAL_STEPS,
    NewtonIterate,
)
from .orbit import FlatOrbit
from .settle import Schedule, Settling, take_turn

_LONG_RUNS, _WHOLE_CYCLES = 1, 2  # the stages
_TYPICAL_STEPS = 32  # in which a typical network settles
# Nearly all settle within this many steps or periods, whichever is longer.
FIRST_STEPS, FIRST_PERIODS = 256, 8
# The tile for long runs. It pays only if it is several times narrower than the first one.
_NARROW_LANES, _NARROWER = 40, 3
# A Newton step costs about this many plain steps, for each state and step of the cycle.
_NEWTON_COST = 4


@dataclasses.dataclass(frozen=True)
class OrbitJob(AbstractJob):
    """Find the orbits of a batch of `network`, `inputs` and, unless it starts at rest, `hint`."""

    name: ClassVar[str] = "periodic_orbit"
    stragglers: ClassVar[int] = 4
    quickly_compiled: ClassVar[tuple[int, ...]] = _LONG_RUNS, _WHOLE_CYCLES

    size: int
    period: int
    tolerance: Tolerance
    max_periods: int
    restarts: int
    hint: Hint
    settled_only: bool = False
    accepts_singular: bool = False  # a closed cycle is a success even if it is not isolated
    sliced: bool = True  # False inside a caller's `jit`, where the job never pauses

    @property
    def follows_run(self) -> bool:
        """Whether the orbit wanted is the one that a run reaches, not the one near the hint."""
        return self.hint in ("rest", "start")

    @property
    def _search(self) -> CycleSearch:
        return CycleSearch(
            self.tolerance, self.hint, self.follows_run, self.restarts, self.accepts_singular
        )

    def as_one_program(self) -> Self:
        return dataclasses.replace(self, sliced=False)

    def cost(self, batch: Batch) -> Cost:
        return cost_of_steps(batch, self.size, 2 * self.period, 2 * self.period + _TYPICAL_STEPS)

    @property
    def stages(self) -> tuple[Callable[[Batch, Work], Work], ...]:
        return self._long_runs, self._give_up if self.settled_only else self._whole_cycles

    def _is_minibatch(self, batch: Batch) -> bool:
        return self.follows_run and is_minibatch(batch, self.size)

    def seldom_needs_stages(self, batch: Batch) -> bool:
        return self._is_minibatch(batch)

    def begin(self, batch: Batch) -> Work:
        settle = self._settle_together if self._is_minibatch(batch) else self._settle_in_tiles
        run, states, outputs = settle(batch)
        zeros = jnp.zeros(batch.shape, jnp.int32)
        attempts = Attempts(zeros, ~run.found, self._unstarted_attempt(batch), zeros)
        return _after_settling(run, states, outputs, attempts)

    def _settle_together(self, batch: Batch) -> tuple[Settling, Array, PyTree]:
        network, each = each_member(batch, shared="network")
        inputs = each["inputs"]
        start = each.get("hint")
        if start is None:
            rest = flatten_state(network.rest_state).astype(inputs.dtype)
            start = jnp.tile(rest, (batch.size, 1))
        member = for_rows(functools.partial(flat_step, network), start, inputs[:, 0], in_loop=True)

        def step(states: Array, k: Array) -> tuple[Array, PyTree]:
            u = jax.lax.dynamic_index_in_dim(inputs, k, 1, keepdims=False)
            if batch.size == 1:  # XLA has a far quicker product for one vector than for one row
                return jax.tree.map(lambda a: a[None], flat_step(network, states[0], u[0]))
            return jax.vmap(member)(states, u)

        periods = self.max_periods
        if self.sliced:  # the rest of the run is then for tiles, which can pause and shoot
            plan = plan_tiles(batch, self.size, self.period)._replace(lanes=batch.size)
            periods = min(periods // 2 + 1, max(plan.per_slice(self.period / PRODUCT_SPEEDUP), 2))
        runs = Minibatch(step, self.period, self.tolerance, is_linear=False)
        settled = runs.settle(start, periods, leaves_stragglers=self.sliced)
        last_outputs = jax.tree.map(lambda y: jnp.moveaxis(y[:, -1], 0, -1), settled.outputs)
        found = settled.found & all_finite(last_outputs)
        if (loop := linear_loop(network)) is not None:
            found &= contracts(loop[..., None])
        if self.hint == "rest":
            # An integrator's run closes where it began, so only a way to the orbit shows that it
            # is isolated. A warm start may well have no way to go.
            way = abs(settled.states[:, 0] - start).max(1)
            found &= way > self.tolerance.at(abs(settled.states[:, self.period // 2]).max(1))
        run = jax.vmap(Settling.at)(settled.resume_from, found)._replace(residual=settled.residual)
        run = run._replace(
            gap=jnp.where(found | self.sliced, run.gap, settled.residual),
            periods=run.periods + jnp.minimum(settled.periods, periods),
            going=run.going & self.sliced,
        )
        return jax.tree.map(
            lambda rows: rows.reshape(batch.shape + rows.shape[1:]),
            (run, settled.states, settled.outputs),
        )

    def _settle_in_tiles(self, batch: Batch) -> tuple[Settling, Array, PyTree]:
        plan, limit = plan_tiles(batch, self.size, self.period), self._first_periods(batch)
        work = functools.partial(self._settle, self._schedule(plan), limit)
        return update_in_tiles(work, batch, batch.map(self._unstarted), plan.lanes)

    def _first_periods(self, batch: Batch) -> int:
        """How long `begin` follows a run. If it can finish them all, less must be compiled."""
        plan = plan_tiles(batch, self.size, self.period)
        tiles = max(math.ceil(batch.size / plan.lanes), 1)
        in_slice = plan.per_slice(self.period * tiles)
        if self._narrow(plan) == plan and not (self.sliced and in_slice < self.max_periods):
            return self.max_periods
        enough = max(FIRST_STEPS // self.period, FIRST_PERIODS)
        return min(self.max_periods, enough, plan.per_slice(self.period))

    def _narrow(self, plan: TilePlan) -> TilePlan:
        return plan.narrowed(_NARROW_LANES) if plan.lanes > _NARROWER * _NARROW_LANES else plan

    def _schedule(self, plan: TilePlan) -> Schedule:
        schedule = Schedule.of(plan, self.size, self.period, self.max_periods)
        if schedule.before_shooting is None:
            return schedule
        # Shooting is the last chance of a slow run, even if it costs more than the whole run.
        return schedule._replace(before_shooting=min(schedule.before_shooting, self.max_periods))

    def _unstarted(
        self, network: AbstractNetwork, inputs: Array, hint: Array | None = None
    ) -> tuple[Settling, Array, PyTree]:
        state = flatten_state(network.rest_state).astype(inputs.dtype) if hint is None else hint
        state = state[0] if self.hint == "cycle" else state
        cycle = state, jax.eval_shape(lambda: flat_step(network, state, inputs[0])[1])
        states, outputs = jax.tree.map(
            lambda like: jnp.zeros((self.period, *like.shape), like.dtype), cycle
        )
        return Settling.at(state), states, outputs

    def _long_runs(self, batch: Batch, work: Work) -> Work:
        if self._is_minibatch(batch):
            runs_are_over = not self.sliced
        else:
            runs_are_over = self._first_periods(batch) == self.max_periods
        if runs_are_over or not self.follows_run:
            return work  # no member waits for this stage
        plan = self._narrow(plan_tiles(batch, self.size, self.period))
        (run, attempts), schedule = work.notes, self._schedule(plan)
        settle = functools.partial(self._settle, schedule, self.max_periods)
        turns = plan.per_slice(self.period * min(schedule.turn, self.max_periods))
        record = run, work.answer.states, work.answer.outputs
        record = update_in_tiles(settle, batch, record, plan.lanes, run.going, turns)
        return _after_settling(*record, attempts._replace(going=~record[0].found))

    def _settle(
        self,
        schedule: Schedule,
        limit: int,
        record: tuple[Settling, Cycle, PyTree],
        network: AbstractNetwork,
        inputs: Array,
        hint: Array | None = None,
    ) -> tuple[tuple[Settling, Cycle, PyTree], Mask]:
        system = PeriodicSystem.of(network, inputs)
        schedule = schedule._replace(turn=min(schedule.turn, limit))
        run, states, outputs = take_turn(system, record[0], self.tolerance, schedule)
        found = run.found & all_finite(jax.tree.map(lambda y: y[-1], outputs))
        if (loops := linear_loops(network)) is not None:
            # An input that misses a resonance settles all the same, so only Newton's method can
            # see that the orbit is not isolated.
            found &= contracts(loops)
        if not self.follows_run:
            drafted = self._search.draft(system, run.state, hint, jnp.zeros_like(run.periods))
            found &= _is_beside(system, states, drafted, run.emphasis, self.tolerance)
            run = run._replace(going=jnp.zeros_like(run.going))
        return (run._replace(found=found), states, outputs), run.going & (run.periods < limit)

    def _give_up(self, batch: Batch, work: Work) -> Work:
        """Say why each run did not settle."""

        def explain(orbit: FlatOrbit, **tile: PyTree) -> tuple[FlatOrbit, bool]:
            causes = [~all_finite(tile), ~all_finite((orbit.residual, orbit.outputs))]
            code = jnp.select(causes, [Reason.invalid, Reason.diverged], Reason.not_converged)
            states, outputs = blanked((orbit.states, orbit.outputs), orbit.success)
            return orbit._replace(states=states, outputs=outputs, code=code.astype(jnp.int8)), False

        lanes = plan_tiles(batch, self.size, self.period).lanes
        answer = update_in_tiles(explain, batch, work.answer, lanes, ~work.answer.success)
        return Work(answer, jnp.full(batch.shape, FINISHED, jnp.int8), work.notes)

    def _newton_plan(self, batch: Batch) -> tuple[TilePlan, int, int]:
        """The tiles, the most steps of an attempt, and the Newton steps that fit in a slice."""
        plan = plan_tiles(batch, self.size, self.period, matrices=3)
        if self._is_minibatch(batch) and not self.sliced:
            plan = plan.narrowed(1)  # seldom needed in training, and far quicker to compile
        most = MAX_GLOBAL_STEPS if self.follows_run else MAX_DAMPED_STEPS
        in_slice = plan.per_slice(_NEWTON_COST * self.size * (self.period + 1))
        return plan, most, in_slice if self.sliced else max(in_slice, most)

    def _unstarted_attempt(self, batch: Batch) -> NewtonIterate | None:
        _, most, in_slice = self._newton_plan(batch)
        if in_slice >= most or self.settled_only:
            return None
        cycles = jnp.zeros((self.period, self.size, batch.size), batch.unpack()["inputs"].dtype)
        return jax.tree.map(
            lambda tile: jnp.moveaxis(tile, -1, 0).reshape(batch.shape + tile.shape[:-1]),
            NewtonIterate.at(cycles),
        )

    def _whole_cycles(self, batch: Batch, work: Work) -> Work:
        plan, most, in_slice = self._newton_plan(batch)
        run, attempts = work.notes
        attempt = functools.partial(self._search.attempt, min(most, in_slice), most)
        turns = max(in_slice // most, 1) if self.sliced else 2**30
        record = work.answer, run, attempts
        answer, run, attempts = update_in_tiles(
            attempt, batch, record, plan.lanes, attempts.going, turns
        )
        stage = jnp.where(attempts.going, _WHOLE_CYCLES, FINISHED).astype(jnp.int8)
        return Work(answer, stage, (run, attempts))


def _after_settling(run: Settling, states: Array, outputs: PyTree, attempts: Attempts) -> Work:
    code = jnp.where(run.found, Reason.success, Reason.not_converged).astype(jnp.int8)
    stage = jnp.select([run.found, run.going], [FINISHED, _LONG_RUNS], _WHOLE_CYCLES)
    answer = FlatOrbit(states, outputs, run.residual, code, run.found, run.found)
    return Work(answer, stage.astype(jnp.int8), (run, attempts))


def _is_beside(
    system: PeriodicSystem, orbit: Cycle, drafted: Cycle, emphasis: State, tolerance: Tolerance
) -> Mask:
    """Whether a Newton step from the draft would land near this orbit, and not near another.

    It would if the step map is nearly linear between them, as in Kantorovich's theorem.
    """
    following = system.step_all(drafted)[0]
    at_orbit, change = jax.jvp(
        lambda cycle: system.step_all(cycle)[0], (orbit,), (drafted - orbit,)
    )
    curvature = abs((following - at_orbit - change) * emphasis).sum((0, 1))
    defect = abs((following - jnp.roll(drafted, -1, 0)) * emphasis).sum((0, 1))
    is_same = peak((drafted - orbit) * emphasis) <= 8 * tolerance.at(peak(orbit))
    return (4 * curvature <= defect) | is_same
