"""Reverse mode: record a segment of the run on a tape, and sweep it backwards.

A run longer than the tape is solved again from checkpoints, the last segment first. They are placed
by the binomial rule (Griewank, Achieving logarithmic growth of temporal and spatial complexity in
reverse automatic differentiation, 1992). The number of segments is not known, so we estimate it.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from ....batching.lockstep import AbstractTile
from ..collocation import DEGREE
from ..tile import NEARLY_DONE, RunOutcome, RunState
from .adjoint import Adjoint, AdjointState
from .problem import TileProblem
from .tape import Recording, StepRecord, blank_stack, get, put, record

_LEAST_TAPE = 512  # steps; it takes about as much memory as the usual ring
# Clearing the checkpoints costs even a short run, so there are only as many as fit in the cache.
_CHECKPOINT_BYTES, _CHECKPOINTS = 2**21, (2, 16)
_MOST_REPEATS = 64  # that the binomial rule tells apart
_UNKNOWN = np.iinfo(np.int32).max


class ReverseState(NamedTuple):
    """A tile between two slices.

    Attributes:
        recording: The present segment. Once it is over, at the goal, the sweep empties its tape.
        checkpoints: A stack of runs, each at the start of a segment.
        depth: How many it holds.
        goal: How many steps are not yet swept.
        goal_time: When they end.
        steps: How many steps the whole run has.
        code: Each lane's `Reason` at its end.
        adjoint: The sweep so far.
    """

    recording: Recording
    checkpoints: RunState
    depth: Int[Array, ""]
    goal: Int[Array, ""]
    goal_time: Float[Array, ""]
    steps: Int[Array, ""]
    code: Int[Array, " doubled"]
    adjoint: AdjointState


class ReverseTile(AbstractTile):
    """Gives the cotangents of a tile's moving arguments, and the members that need a larger ring.

    Args:
        problem: The tile.
        seeds: The cotangents of its float outputs.
    """

    def __init__(self, problem: TileProblem, seeds: RunOutcome):
        self.problem, self.seeds = problem, seeds
        self.tile, self.adjoint = problem.tile(problem.moved), Adjoint(problem)
        run = self.tile.start()
        self.first = run._replace(ys=run.ys[:0])

    def start(self) -> ReverseState:
        run, adjoint, zero = self.first, self.adjoint.start(), jnp.int32(0)
        ring, y = run.solver.ring, adjoint.sums.y
        step = StepRecord(run.time, run.time, zero, jnp.zeros((DEGREE + 1, *y.shape), y.dtype))
        tape = blank_stack(step, max(_LEAST_TAPE, len(ring.starts)))
        room = int(np.clip(_CHECKPOINT_BYTES // ring.pieces.nbytes, *_CHECKPOINTS))
        return ReverseState(
            recording=Recording(run, tape, zero, jnp.array(False)),
            checkpoints=blank_stack(run, room),
            depth=zero,
            goal=jnp.int32(_UNKNOWN),
            goal_time=self.tile.settings.end,
            steps=zero,
            code=run.solver.code,
            adjoint=adjoint,
        )

    def advance(self, state: ReverseState, flops: Float[Array, ""]) -> tuple[ReverseState, Array]:
        each = self.tile.step_flops  # a step back costs about as much as one with the copies
        budget = (flops / each).astype(state.goal_time.dtype)

        def turn(carry: tuple[ReverseState, Array]) -> tuple[ReverseState, Array]:
            state, work = carry
            recording, recorded = record(self.tile, state.recording, state.goal, budget - work)
            state = self._with_ending(state._replace(recording=recording))
            state, swept = self._sweep(state, budget - work - recorded)
            return self._next_segment(state), work + recorded + swept

        def goes_on(carry: tuple[ReverseState, Array]) -> Array:
            state, work = carry
            return (state.goal > 0) & (work < budget)

        state, work = jax.lax.while_loop(goes_on, turn, (state, jnp.zeros_like(budget)))
        return state, work * each + float(sum(array.size for array in jax.tree.leaves(state)))

    def share_done(self, state: ReverseState) -> Float[Array, ""]:
        forward, back = self.tile.share_done(state.recording.run), 1 - state.goal / state.steps
        share = jnp.where(state.goal == _UNKNOWN, forward, 1 + back) / 2
        return jnp.where(state.goal == 0, 1, jnp.fmin(share, NEARLY_DONE))

    def answer(self, state: ReverseState) -> tuple[list[Array], Array]:
        first_slot = self._slot(state, -self.first.solver.ring.count)
        cotangents = self.adjoint.finish(state.adjoint, self._counted_seeds(state), first_slot)
        return cotangents, self.problem.crowded(state.code)

    def _counted_seeds(self, state: ReverseState) -> RunOutcome:
        return jax.tree.map(lambda seed: self.problem.counted(seed, state.code), self.seeds)

    def _slot(self, state: ReverseState, step: Array) -> Array:
        """Where a step lies in the ring returned. It is negative if the ring has dropped it."""
        ring = self.first.solver.ring
        return jnp.minimum(ring.count + state.steps, len(ring.starts)) - state.steps + step

    def _with_ending(self, state: ReverseState) -> ReverseState:
        """When the run first reaches its end, note how it went, and seed the sweep."""
        run, is_new = state.recording.run, state.recording.is_over & (state.goal == _UNKNOWN)
        solver, _ = self.tile.paused(run.solver, run.controller)
        state = state._replace(
            goal=jnp.where(is_new, run.steps, state.goal),
            steps=jnp.where(is_new, run.steps, state.steps),
            code=jnp.where(is_new, self.tile.final_code(solver.code, run.time), state.code),
        )
        if (past := self._counted_seeds(state).past) is None:
            return state
        sums = state.adjoint.sums
        sums = sums._replace(y=jnp.where(is_new, past.state, sums.y))
        return state._replace(adjoint=state.adjoint._replace(sums=sums))

    def _sweep(self, state: ReverseState, budget: Array) -> tuple[ReverseState, Array]:
        seeds, (_, tape, filled, is_over) = self._counted_seeds(state), state.recording

        def step_back(carry: tuple) -> tuple:
            swept, adjoint, work = carry
            step, slot = get(tape, filled - swept - 1), self._slot(state, state.goal - swept - 1)
            adjoint = self.adjoint.step_back(adjoint, step, seeds, slot)
            return swept + 1, adjoint, work + 1 + step.iterations

        def goes_on(carry: tuple) -> Array:
            swept, _, work = carry
            return is_over & (swept < filled) & (work < budget)

        first = jnp.int32(0), state.adjoint, jnp.zeros_like(budget)
        swept, adjoint, work = jax.lax.while_loop(goes_on, step_back, first)
        recording = state.recording._replace(filled=filled - swept)
        return state._replace(recording=recording, goal=state.goal - swept, adjoint=adjoint), work

    def _next_segment(self, state: ReverseState) -> ReverseState:
        """Go back to a checkpoint after a sweep, and maybe make one after any other segment."""
        (run, tape, filled, is_over), stack, depth = state.recording, state.checkpoints, state.depth
        is_swept = is_over & (filled == 0) & (state.goal > 0)
        is_passed = ~is_over & (filled == len(tape.t0))
        top, room = jnp.maximum(depth - 1, 0), len(stack.time)
        since = jnp.where(depth > 0, stack.time[top], self.first.time)
        span = state.goal_time - since
        share = _share_before_checkpoint(span / (run.time - tape.t0[0]), room - depth, room)
        saves = is_passed & (depth < room) & (run.time - since >= share * span)
        drops = is_swept & (depth > 0) & (stack.steps[top] >= state.goal)
        stack = _in_place_if(saves, lambda stack: put(stack, state.depth, run), stack)
        depth = depth + saves - drops

        def restored(_: RunState) -> RunState:
            latest = get(stack, jnp.maximum(depth - 1, 0))
            return jax.tree.map(functools.partial(jnp.where, depth > 0), latest, self.first)

        run, filled = _in_place_if(is_swept, restored, run), jnp.where(is_passed, 0, filled)
        return state._replace(
            recording=Recording(run, tape, filled, is_over & ~is_swept),
            checkpoints=stack,
            depth=depth,
            goal_time=jnp.where(is_swept, tape.t0[0], state.goal_time),
        )


def _share_before_checkpoint(segments: Array, free: Array, room: int) -> Array:
    """The share of some segments to pass before one of the `free` checkpoints is used.

    With c of them, solving no segment more than r times again reverses C(c + r + 1, r) segments.
    """
    reversible = [[math.comb(c + r + 1, r) for r in range(_MOST_REPEATS)] for c in range(room + 1)]
    repeats = (jnp.asarray(np.array(reversible, segments.dtype))[free] < segments).sum()
    return repeats / (free + repeats + 1)


def _in_place_if(condition: Bool[Array, ""], function: Callable, value: PyTree) -> PyTree:
    """`cond` as a loop of one turn or none, in which XLA never copies `value`."""

    def once(carry: tuple[Array, PyTree]) -> tuple[Array, PyTree]:
        return jnp.array(False), function(carry[1])

    return jax.lax.while_loop(lambda carry: carry[0], once, (condition, value))[1]
