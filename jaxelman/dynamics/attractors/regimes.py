"""What a run does in the end: the regime, with its period, exponent and amplitudes.

Most runs settle at once (`orbits/settle.py`). The others are watched in ever longer windows
(`windows.py`), and skip ahead if they creep (`skipping.py`). Whenever a run closes, or seems about
to, its cycle is examined (`cycles.py`), and is either accepted or sent back to be watched further.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PyTree

from ...batching.batches import Batch
from ...batching.jobs import AbstractJob, Cost, Work, run
from ...batching.linalg import peak
from ...batching.plan import TilePlan, cost_of_steps, plan_tiles
from ...batching.tiles import update_in_tiles
from ...core.checks import float_dtype
from ...core.contexts import standard_modes
from ...models.base import AbstractNetwork
from ...models.traced import trace_network
from ..arguments import NetworkLike, as_network, as_start, as_tolerance, state_size
from ..orbits.jobs import FIRST_PERIODS, FIRST_STEPS
from ..orbits.settle import Schedule, Settling, take_turn
from ..system import Mask, PeriodicSystem, flat_step
from ..tolerance import Tolerance
from .attractor import Attractor, Stage
from .cycles import Candidate, Examiner, Trial
from .skipping import skip_ahead, skipping_steps
from .windows import Watcher, Window, window_periods

# In random networks of up to 32 neurons, over 99% of the runs that ever settle have done so by
# then.
TRANSIENT = 16384
# The tiles for the stages that few members reach, and that hardly any do.
_FEW_LANES, _FEWEST_LANES = 24, 8
# A measurement goes round a cycle about this many times.
_LAPS = 8


@standard_modes
def follow(
    network: NetworkLike,
    inputs: ArrayLike | list,
    start: PyTree = None,
    transient: int = TRANSIENT,
) -> Attractor:
    """Run from `start`, or from rest, until the regime is clear."""
    network = as_network(network)
    dtype = float_dtype(network, inputs, start)
    inputs = network.as_inputs(inputs, dtype)
    batch = Batch.of(
        network=(trace_network(network, inputs), None),
        inputs=(inputs, 2),
        start=(as_start(network, start, dtype), 1),
    )
    tolerance = as_tolerance(None, None, dtype)
    job = _RegimeJob(state_size(network), inputs.shape[-2], tolerance, transient)
    return run(job, jax.lax.stop_gradient(batch))


@dataclasses.dataclass(frozen=True)
class _RegimeJob(AbstractJob):
    """Its notes are each member's `Window` and `Trial`."""

    name: ClassVar[str] = "following runs"
    quickly_compiled: ClassVar[tuple[int, ...]] = tuple(range(Stage.skip, Stage.measure_settled))

    size: int
    period: int
    tolerance: Tolerance
    transient: int

    def cost(self, batch: Batch) -> Cost:
        # Some runs of most batches need the whole transient.
        first_steps = 4 * self.period + FIRST_STEPS
        return cost_of_steps(batch, self.size, 1, first_steps + self.transient / 16, first_steps)

    @property
    def stages(self) -> tuple[Callable[[Batch, Work], Work], ...]:
        watch, examine = self._watch, self._examine
        methods = {Stage.skip: self._skip, Stage.transient: watch, Stage.tests: watch}
        return tuple(functools.partial(methods.get(each, examine), each) for each in Stage if each)

    def begin(self, batch: Batch) -> Work:
        plan = plan_tiles(batch, self.size, self.period)
        total = min(max(FIRST_STEPS // self.period, FIRST_PERIODS), plan.per_slice(self.period))
        schedule = Schedule.of(plan, self.size, self.period, total)

        def settle(runs: Settling, network: AbstractNetwork, inputs: Array, **_: Array) -> tuple:
            runs = take_turn(PeriodicSystem.of(network, inputs), runs, self.tolerance, schedule)[0]
            return runs, runs.going

        runs = batch.map(lambda start, **_: Settling.at(start))
        runs = update_in_tiles(settle, batch, runs, plan.lanes)
        attractor, window, trial = batch.map(self._unstarted)
        attractor = attractor._replace(state=runs.state, multiple=runs.found.astype(jnp.int32))
        notes = window._replace(state=runs.state), trial._replace(is_exact=runs.found)
        stage = jnp.where(runs.found, Stage.measure_settled, Stage.transient).astype(jnp.int8)
        return Work(attractor, stage, notes)

    def _unstarted(
        self, network: AbstractNetwork, inputs: Array, start: Array
    ) -> tuple[Attractor, Window, Trial]:
        y = jax.eval_shape(lambda: flat_step(network, start, inputs[0])[1])
        outputs = sum(leaf.size for leaf in jax.tree.leaves(y))
        nan = functools.partial(jnp.full, fill_value=jnp.nan, dtype=start.dtype)
        unknown = nan(()), nan(()), nan(outputs), nan(self.size)
        attractor = Attractor(jnp.int8(0), jnp.int32(0), start, *unknown)
        return attractor, Window.before_the_first(start), Trial.unstarted(start)

    def _plan(self, batch: Batch, stage: Stage) -> TilePlan:
        plan = plan_tiles(batch, self.size, self.period)
        is_common = stage in (Stage.transient, Stage.measure_settled)
        return (
            plan
            if is_common
            else plan.narrowed(_FEWEST_LANES if stage == Stage.newton else _FEW_LANES)
        )

    def _watch(self, stage: Stage, batch: Batch, work: Work) -> Work:
        """Take the runs that are furthest behind through a window, or a slice of it."""
        plan, has_tangent = self._plan(batch, stage), stage != Stage.transient
        most_periods = plan.per_slice(self.period * (1 + has_tangent))
        window, trial = work.notes
        waiting = work.waits_for(stage)
        index = jnp.where(waiting, window.index, np.iinfo(np.int32).max).min()
        periods = jnp.minimum(window_periods(self.transient, self.period, index), most_periods)

        def turn(record: tuple, network: AbstractNetwork, inputs: Array, **_: Array) -> tuple:
            window, attractor, _stage = record
            system = PeriodicSystem.of(network, inputs)
            watcher = Watcher(system, self.tolerance, self.transient, has_tangent)
            record = watcher.take_turn(window, attractor, most_periods)
            return record, record[0].periods > 0

        record, waiting = (window, work.answer, work.stage), waiting & (window.index == index)
        window, attractor, stages = update_in_tiles(
            turn, batch, record, plan.lanes, waiting, most_periods // periods
        )
        return Work(attractor, stages, (window, trial))

    def _skip(self, stage: Stage, batch: Batch, work: Work) -> Work:
        steps, (window, trial) = skipping_steps(self.size, self.period), work.notes
        if steps is None:
            return work  # no member waits for this stage
        plan = plan_tiles(batch, self.size, self.period, matrices=3).narrowed(_FEWEST_LANES)

        def turn(record: tuple, network: AbstractNetwork, inputs: Array, **_: Array) -> tuple:
            state, emphasis, stages = record
            state = skip_ahead(PeriodicSystem.of(network, inputs), state, peak(state) / emphasis)
            return (state, emphasis, jnp.full_like(stages, Stage.transient)), False

        record, waiting = (window.state, window.emphasis, work.stage), work.waits_for(stage)
        state, _, stages = update_in_tiles(
            turn, batch, record, plan.lanes, waiting, plan.per_slice(steps)
        )
        return Work(work.answer, stages, (window._replace(state=state), trial))

    def _examine(self, stage: Stage, batch: Batch, work: Work) -> Work:
        """Measure or correct the candidates that wait for it, the shortest first."""
        plan, (window, trial) = self._plan(batch, stage), work.notes
        sample_periods = window_periods(self.transient, self.period, 1)
        multiple = work.answer.multiple
        # Tiles are filled in this order, so no long cycle holds up a tile of short ones.
        periods = jnp.where(multiple > 0, _LAPS * multiple, sample_periods)
        periods = jnp.where(work.waits_for(stage), periods, 0)
        mean = periods.sum(dtype=jnp.float32) / jnp.count_nonzero(periods)
        turns = (plan.per_slice(self.period) / mean).astype(jnp.int32)

        def turn(
            candidate: Candidate, network: AbstractNetwork, inputs: Array, start: Array
        ) -> tuple[Candidate, Mask]:
            examiner = Examiner(PeriodicSystem.of(network, inputs), self.tolerance, sample_periods)
            if stage == Stage.newton:
                candidate = examiner.correct(candidate)
            else:
                candidate = examiner.measure(candidate, start)
            return candidate, candidate.stage == stage

        stages = jnp.asarray(work.stage)
        candidate = Candidate(work.answer, trial, stages, window.state, window.stage)
        candidate = update_in_tiles(
            turn, batch, candidate, plan.lanes, periods, jnp.maximum(turns, 1)
        )
        notes = window._replace(state=candidate.run_state), candidate.trial
        return Work(candidate.attractor, candidate.stage, notes)
