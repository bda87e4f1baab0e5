"""The order in which the methods are tried on a batch: settling first, then whole cycles."""

import dataclasses
import functools
from typing import ClassVar, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from ...batching.batches import Batch
from ...batching.jobs import AbstractJob, Cost, Work
from ...batching.linalg import contracts, peak
from ...batching.tiles import on_cpu, own_bytes, update_in_tiles
from ...core.results import Reason
from ...models.base import AbstractNetwork, flatten_state
from ..system import Cycle, Mask, State, System, Tolerance, flat_step, linear_loops, tile_lanes
from .newton import Closed, close_cycle, draft_cycle, tame
from .settle import Turn, first_budget, settle

_WIDE_STEPS, _NARROW_LANES = 256, 40


class Found(NamedTuple):
    """Each member's orbit, with a flat state."""

    states: Float[Array, "*batch period n"]
    outputs: PyTree
    residual: Float[Array, "*batch"]
    code: Int[Array, "*batch"]
    success: Bool[Array, "*batch"]
    settled: Bool[Array, "*batch"]


class Progress(NamedTuple):
    """A member's run, between its turns in a tile."""

    states: PyTree
    outputs: PyTree
    state: State
    gap: Array
    periods: Array
    found: Array


@dataclasses.dataclass(frozen=True)
class OrbitJob(AbstractJob):
    """Find the orbits of a batch of `network`, `inputs` and, unless it starts at rest, `hint`."""

    stragglers: ClassVar[int] = 4

    size: int
    period: int
    tolerance: Tolerance
    max_periods: int
    restarts: int
    hint: Literal["rest", "start", "guess", "cycle"]

    @property
    def follows_run(self) -> bool:
        """Whether the orbit wanted is the one that a run reaches, not the one near the hint."""
        return self.hint in ("rest", "start")

    def cost(self, batch: Batch) -> Cost:
        size = own_bytes(batch) + 16 * self.size * self.period
        return Cost(size, 8 * size)

    def begin(self, batch: Batch) -> Work:
        wide, narrow = self._lanes(batch)
        limit = self.max_periods
        if narrow < wide:
            limit = min(limit, max(_WIDE_STEPS // self.period, 8))
        work = functools.partial(self._settle, limit)
        progress = update_in_tiles(work, batch, batch.map(self._unstarted), wide)
        notes = progress._replace(states=None, outputs=None)
        return Work(_answer(progress), (~progress.found).astype(int), notes)

    @property
    def stages(self) -> tuple:
        return (self.finish,)

    def finish(self, batch: Batch, given: Work) -> Work:
        answer, pending, notes = given.answer, given.waits_for(1), given.notes
        wide, narrow = self._lanes(batch)
        if narrow < wide and self.follows_run:
            work = functools.partial(self._settle, self.max_periods)
            notes = notes._replace(states=answer.states, outputs=answer.outputs)
            notes = update_in_tiles(work, batch, notes, narrow, pending)
            answer, pending = _answer(notes), ~notes.found
        lanes = tile_lanes(batch, self.size, self.period, matrices=3)
        record = answer, notes.state, notes.gap, jnp.zeros_like(notes.periods)
        answer = update_in_tiles(self._close, batch, record, lanes, pending)[0]
        return Work(answer, jnp.zeros(batch.shape, int), given.notes)

    def _lanes(self, batch: Batch) -> tuple[int, int]:
        """The tiles for the first turns, and for long runs, which few members may need."""
        wide = tile_lanes(batch, self.size, self.period)
        return wide, _NARROW_LANES if on_cpu() and wide > 3 * _NARROW_LANES else wide

    def _unstarted(self, network: AbstractNetwork, inputs: Array, hint: Array | None = None):
        state = flatten_state(network.rest_state).astype(inputs.dtype) if hint is None else hint
        state = state[0] if self.hint == "cycle" else state
        cycle = state, jax.eval_shape(lambda: flat_step(network, state, inputs[0])[1])
        states, outputs = jax.tree.map(
            lambda like: jnp.zeros((self.period, *like.shape), like.dtype), cycle
        )
        unknown = jnp.full((), jnp.nan, inputs.dtype)
        return Progress(states, outputs, state, unknown, jnp.int32(0), jnp.bool(False))

    def _settle(
        self,
        limit: int,
        progress: Progress,
        network: AbstractNetwork,
        inputs: Array,
        hint: Array | None = None,
    ) -> tuple[Progress, Mask]:
        system = System.of(network, inputs)
        progress, turn, again = take_turn(system, progress, self.tolerance, limit)
        found = progress.found & _finite(jax.tree.map(lambda y: y[-1], turn.outputs))
        if (loops := linear_loops(network)) is not None:
            # An input that misses a resonance settles all the same, so only Newton can see A11.
            found &= contracts(loops)
        if hint is not None and not self.follows_run:
            drafted = self._draft(system, progress.state, hint, jnp.zeros_like(progress.periods))
            found &= _is_beside(system, turn.states, drafted, self.tolerance)
            again = jnp.zeros_like(again)
        return progress._replace(found=found), again

    def _draft(self, system: System, state: State, hint: Array | None, attempt: Array) -> Cycle:
        """The cycle from which each lane's Newton iteration starts."""
        if hint is not None and self.hint == "cycle":
            return jnp.broadcast_to(hint, (self.period, *state.shape))
        if hint is not None and self.hint == "guess":
            pull = jnp.array(_GUESS_PULLS, state.dtype)[attempt]
            return draft_cycle(system, jnp.broadcast_to(hint, state.shape), pull)
        # The same draws for every member, so that none depends on its batch.
        draws = np.random.default_rng(0).uniform(size=(self.size + 1, self.restarts + 1))
        draws[:-1] = 2 * draws[:-1] - 1
        draws[:-1, :2], draws[-1, :2] = (1, 0)[: self.restarts + 1], (0, 0.5)[: self.restarts + 1]
        chosen = jnp.asarray(draws, state.dtype)[:, attempt]
        return draft_cycle(system, tame(state) * chosen[:-1], chosen[-1])

    def _close(
        self, record: tuple, network: AbstractNetwork, inputs: Array, hint: Array | None = None
    ) -> tuple[tuple, Mask]:
        best, state, gap, attempt = record
        system = System.of(network, inputs)
        drafted = self._draft(system, state, hint, attempt)
        closed = close_cycle(system, drafted, self.tolerance, roam=self.follows_run)
        valid = _finite((network, inputs, hint))
        # The run itself had stopped moving, and only waited for this test.
        stopped = (attempt == 0) & (gap <= self.tolerance.at(peak(drafted))) & self.follows_run
        stopped &= jnp.isfinite(peak(state))
        new = _judge(closed, valid, escaped=~jnp.isfinite(gap), settled=stopped)
        if hint is not None and self.hint == "guess":
            distance, least = (peak(found.states[0] - hint) for found in (new, best))
            better = ~best.success | (distance < least)
            again = (attempt + 1 < len(_GUESS_PULLS)) & ~(distance <= self.tolerance.at(peak(hint)))
        else:
            better = True
            again = ~new.success & ~stopped & (attempt < self.restarts) & self.follows_run
        best = jax.tree.map(lambda new, old: jnp.where(better, new, old), new, best)
        return (best, state, gap, attempt + 1), again & valid


# A guessed state says nothing of the rest of its cycle. The run from it suits a stable orbit, and
# standing still suits an unstable one, so try both and something between.
_GUESS_PULLS = (0.0, 1.0, 0.5)


def take_turn(
    system: System, progress: Progress, tolerance: Tolerance, max_periods: int
) -> tuple[Progress, Turn, Mask]:
    """Give a tile's runs one turn at settling, and say which need another."""
    spent = progress.periods.min()
    # Turns double in length. A multiple of 12 periods shows up the common subharmonics.
    budget = jnp.maximum(first_budget(len(progress.state), system.period), (spent + 11) // 12 * 12)
    turn = settle(system, progress.state, progress.gap, jnp.minimum(budget, max_periods), tolerance)
    state, gap, found, periods = turn.run
    periods = progress.periods + periods
    returned = peak(turn.states[0] - progress.state) <= tolerance.at(peak(state))
    alive = jnp.isfinite(state).any(0)
    again = ~found & ~returned & alive & (periods < max_periods) & (gap != 0)
    return Progress(turn.states, turn.outputs, state, gap, periods, found), turn, again


def _answer(progress: Progress) -> Found:
    states, outputs, _, gap, _, found = progress
    code = jnp.where(found, Reason.success, Reason.not_converged).astype(jnp.int8)
    return Found(states, outputs, gap, code, found, found)


def _is_beside(system: System, orbit: Cycle, drafted: Cycle, tolerance: Tolerance) -> Mask:
    """Whether a Newton step from the draft would land near this orbit, and not near another."""
    following = system.step_all(drafted)[0]
    at_orbit, change = jax.jvp(
        lambda cycle: system.step_all(cycle)[0], (orbit,), (drafted - orbit,)
    )
    curvature = abs(following - at_orbit - change).sum((0, 1))
    defect = abs(following - jnp.roll(drafted, -1, 0)).sum((0, 1))
    return (4 * curvature <= defect) | (peak(drafted - orbit) <= 8 * tolerance.at(peak(orbit)))


def _judge(closed: Closed, valid: Mask, escaped: Mask, settled: Mask) -> Found:
    solved = closed.code == Reason.success
    success = solved & valid & _finite(closed.outputs)
    code = jnp.select(
        [~valid, success, closed.code == Reason.singular, escaped | solved],
        [Reason.invalid, Reason.success, Reason.singular, Reason.diverged],
        Reason.not_converged,
    )
    states, outputs = _blank((closed.states, closed.outputs), success)
    return Found(
        states, outputs, closed.residual, code.astype(jnp.int8), success, settled & success
    )


def _finite(tile: PyTree) -> Mask:
    floats = (leaf for leaf in jax.tree.leaves(tile) if eqx.is_inexact_array(leaf) and leaf.size)
    return jnp.isfinite(sum(map(peak, floats), jnp.zeros(())))


def _blank(tile: PyTree, keep: Mask) -> PyTree:
    def blank(leaf: Array) -> Array:
        return jnp.where(
            keep, leaf, jnp.nan if eqx.is_inexact_array(leaf) else jnp.zeros_like(leaf)
        )

    return jax.tree.map(blank, tile)
