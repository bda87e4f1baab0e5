"""The pass that computes a derivative: its tiles, its slices, and the size of its ring.

It solves the members again, each beside a perturbed copy, and so takes other steps than the run.
"""

import functools
import math
from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PyTree

from ....batching.batches import Batch
from ....batching.compiling.programs import bounded_jit, program, signature
from ....batching.hardware.threads import stop_if_cancelled
from ....batching.jobs import Work
from ....batching.lockstep import AbstractTile, Lockstep
from ....batching.tiles import tile_of
from ....core.checks import is_concrete
from ....core.contexts import evaluates_at_once
from ....core.internals import any_across_vmap
from ....core.progress import progress as progress_bar
from ....core.results import Reason
from ..arguments import MOST_STEPS, RunArguments
from ..job import capacities, lane_count, moving_arguments
from ..tile import RunMode, RunOutcome
from .forward import ForwardTile
from .problem import TileProblem
from .reverse import ReverseTile

# A member that kept within the user's `capacity` and `max_steps` must not fail in this pass.
_MORE_ROOM, _MORE_STEPS = 2, 4

Vectors = RunOutcome | Sequence[Array]  # the outputs' cotangents, or the moving arrays' tangents


def differentiate(
    mode: RunMode,
    moving: tuple[bool, ...],
    batch: Batch,
    code: Int[Array, "*batch"],
    needed: Int[Array, "*batch"],
    vectors: Vectors,
) -> Vectors:
    """Push tangents forward or pull cotangents back, given each member's code and ring in a run."""
    eager = is_concrete((batch, code, vectors)) and evaluates_at_once()
    if mode.capacity is not None and not mode.resumable:
        mode = mode._replace(capacity=_MORE_ROOM * mode.capacity)
    first, *larger = sizes = capacities(mode, batch, eager)

    def with_ring(size: int, waiting: Array) -> tuple[Vectors, Array]:
        """The derivative of the waiting members that fit, and those that are left."""
        may_grow = size < sizes[-1]
        attempt = _Pass(mode._replace(capacity=size, least_capacity=0), moving, may_grow)
        wanted = waiting & (needed <= size) if may_grow else waiting
        part, crowded = (_in_slices if eager else _at_once)(attempt, batch, wanted, vectors)
        return part, (waiting & ~wanted) | crowded

    def again(size: int, total: Vectors, waiting: Array) -> tuple[Vectors, Array]:
        part, waiting = with_ring(size, waiting)
        return jax.tree.map(jnp.add, total, part), waiting

    total, waiting = with_ring(first, code == Reason.success)
    for size in larger:
        if not eager:
            retry, is_needed = functools.partial(again, size), any_across_vmap(waiting.any())
            total, waiting = jax.lax.cond(is_needed, retry, lambda *same: same, total, waiting)
        elif np.any(np.asarray(waiting)):
            total, waiting = again(size, total, waiting)
    if isinstance(vectors, RunOutcome):
        return _summed_over_members(total, list(compress(batch.arrays, moving)))
    return total


@bounded_jit()
def _summed_over_members(cotangents: list[Array], arrays: list[Array]) -> list[Array]:
    """Add up the cotangents of the members that share a row of an array."""

    def summed(cotangent: Array, array: Array) -> Array:
        if cotangent.size == array.size:
            return cotangent.reshape(array.shape)
        spread = functools.partial(jnp.broadcast_to, shape=cotangent.shape)
        return jax.linear_transpose(spread, array)(cotangent)[0]

    return jax.tree.map(summed, cotangents, arrays)


class _Pass(NamedTuple):
    """An attempt with one size of ring. It gives a derivative, and the members that overflow."""

    mode: RunMode
    moving: tuple[bool, ...]
    may_grow: bool

    def in_tiles(self, batch: Batch, wanted: Bool[Array, "*batch"], vectors: Vectors) -> Lockstep:
        mask = RunArguments(**batch.unpack(list(self.moving)))
        ever_moving = moving_arguments(self.mode, batch)
        assert ever_moving is not None

        def make(members: Array, wanted: Array) -> AbstractTile:
            given = RunArguments(**tile_of(batch, members))._replace(wanted=wanted)
            if not self.mode.resumable:
                most = jnp.minimum(given.settings.max_steps, MOST_STEPS // _MORE_STEPS)
                settings = given.settings._replace(max_steps=_MORE_STEPS * most)
                given = given._replace(settings=settings)
            moved, still = eqx.partition(given, mask)
            problem = TileProblem(self.mode, moved, still, ever_moving, self.may_grow)
            if isinstance(vectors, RunOutcome):
                extended = batch.extend("cotangents", vectors)
                return ReverseTile(problem, tile_of(extended, members)["cotangents"])
            supply = iter(vectors)
            pairs = zip(batch.arrays, self.moving, strict=True)
            tangents = batch.replace([next(supply) if moves else array for array, moves in pairs])
            return ForwardTile(
                problem, eqx.filter(RunArguments(**tile_of(tangents, members)), mask)
            )

        summed = False
        if isinstance(vectors, RunOutcome):
            summed = [math.prod(own) == 1 for own in compress(batch.shapes, self.moving)]
        return Lockstep(make, batch.shape, lane_count(self.mode, batch), wanted, (summed, False))


@bounded_jit(static=1)
def _at_once(attempt: _Pass, batch: Batch, wanted: Array, vectors: Vectors) -> PyTree:
    return attempt.in_tiles(batch, wanted, vectors).solve_at_once()


def _in_slices(attempt: _Pass, batch: Batch, wanted: Array, vectors: Vectors) -> PyTree:
    """One program does every slice, so a segment that is solved twice has the same steps."""
    arguments = batch, wanted, vectors
    next_slice = program(_next_slice, (attempt,), signature(arguments), True, (0,))
    work, reported = _blank(attempt, *arguments), 0.0
    with progress_bar("differentiating", batch.size) as advance:
        while np.any(np.array((work := next_slice(work, *arguments)).stage)):
            stop_if_cancelled()
            done = float(np.array(work.done).sum())
            advance(done - reported)
            reported = done
    return work.answer


@bounded_jit(static=1)
def _blank(attempt: _Pass, batch: Batch, wanted: Array, vectors: Vectors) -> Work:
    return attempt.in_tiles(batch, wanted, vectors).blank()


def _next_slice(attempt: _Pass, work: Work, batch: Batch, wanted: Array, vectors: Vectors) -> Work:
    return attempt.in_tiles(batch, wanted, vectors).advance(work)
