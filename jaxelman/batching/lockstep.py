"""Tiles whose members advance together, such as those that take the same adaptive time steps.

Their state belongs to the whole tile, so they cannot be regrouped as `tiles.update_in_tiles` would.
One tile is finished before the next starts, and a slice of work may end in the middle of one.
"""

import abc
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from .hardware.target import speedup
from .jobs import FINISHED, SLICE_FLOPS, Work

_RUNNING = 1  # the job's one stage
# About a second. A second slice compiles the work once more, so the first is a long one.
_FLOPS_PER_SLICE = 2 * SLICE_FLOPS


class AbstractTile(abc.ABC):
    """The work on one tile. The arrays of its answer end in an axis of lanes."""

    @abc.abstractmethod
    def start(self) -> PyTree:
        """The state before any work."""

    @abc.abstractmethod
    def advance(self, state: PyTree, flops: Float[Array, ""]) -> tuple[PyTree, Float[Array, ""]]:
        """Go on until finished or until about `flops` are spent, and say how many were."""

    @abc.abstractmethod
    def share_done(self, state: PyTree) -> Float[Array, ""]:
        """Exactly 1 if the tile is finished, and less otherwise."""

    @abc.abstractmethod
    def answer(self, state: PyTree) -> PyTree:
        """The answer so far."""


# From the flat index of the member in each lane, and the lanes that hold a wanted member.
MakeTile = Callable[[Array, Array], AbstractTile]


class _Bookmark(NamedTuple):
    """Where the next slice goes on. `state` has a meaning only if the tile has `started`."""

    tile: Int[Array, ""]
    started: Bool[Array, ""]
    share_done: Float[Array, ""]
    state: PyTree


class Lockstep:
    """A batch cut into tiles.

    Args:
        make: Makes a tile.
        shape: The batch axes.
        lanes: How many members a tile has.
        wanted: The members that need an answer. A tile with none is skipped, and answers zeros.
        summed: A prefix of the answer. It marks the arrays that have one lane for a whole tile,
            and are added up over the tiles. The others get the batch axes.
    """

    def __init__(
        self,
        make: MakeTile,
        shape: tuple[int, ...],
        lanes: int,
        wanted: Bool[Array, "*#batch"],
        summed: PyTree[bool] = False,
    ):
        self.make, self.shape, self.size, self.lanes = make, shape, math.prod(shape), lanes
        self.count, self.summed = -(-self.size // lanes), summed
        flat = jnp.broadcast_to(wanted, shape).ravel()
        self.wanted = jnp.pad(flat, (0, -self.size % lanes)).reshape(self.count, lanes)

    def blank(self) -> Work:
        """The work before any slice, from which `advance` alone can do it all."""

        def sample() -> tuple[PyTree, PyTree]:
            tile = self._tile(jnp.int32(0))
            state = tile.start()
            return state, tile.answer(state)

        def zeros(summed: bool, like: jax.ShapeDtypeStruct) -> Array:
            return jnp.zeros((*(() if summed else self.shape), *like.shape[:-1]), like.dtype)

        state, answer = jax.eval_shape(sample)
        state = jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), state)
        mark = _Bookmark(self._next_wanted(jnp.int32(0)), jnp.array(False), jnp.float32(0), state)
        return self._work(self._map(zeros, answer), mark)

    def begin(self) -> Work:
        """The first slice."""
        return self._slice(self.blank(), speedup() * _FLOPS_PER_SLICE, resumes=False)

    def advance(self, work: Work) -> Work:
        """One more slice."""
        return self._slice(work, speedup() * _FLOPS_PER_SLICE, resumes=True)

    def solve_at_once(self) -> PyTree:
        """The answer, in one slice of any length."""
        work = self.blank()
        work = work._replace(notes=work.notes._replace(state=None))
        return self._slice(work, np.inf, resumes=False).answer

    def _slice(self, work: Work, flops: float, resumes: bool) -> Work:
        """Work on tile after tile, and enter their answers."""

        def turn(carry: tuple[PyTree, _Bookmark, Array]) -> tuple[PyTree, _Bookmark, Array]:
            answer, mark, flops = carry
            tile = self._tile(mark.tile)
            state = tile.start()
            if resumes:
                state = jax.tree.map(functools.partial(jnp.where, mark.started), mark.state, state)
            state, spent = tile.advance(state, flops)
            share = tile.share_done(state).astype(np.float32)
            paused = (share < 1) & (mark.state is not None)
            enter = functools.partial(self._enter, mark.tile, paused)
            answer = self._map(enter, answer, tile.answer(state))
            following = jnp.where(paused, mark.tile, self._next_wanted(mark.tile + 1))
            kept = None if mark.state is None else state
            mark = _Bookmark(following, paused, jnp.where(paused, share, 0), kept)
            return answer, mark, jnp.where(paused, 0, flops - spent.astype(np.float32))

        def goes_on(carry: tuple[PyTree, _Bookmark, Array]) -> Array:
            _, mark, flops = carry
            return (mark.tile < self.count) & (flops > 0)

        answer, mark, budget = work.answer, work.notes, jnp.float32(flops)
        if self.count == 1:  # a loop would lengthen a short call
            answer, mark, _ = turn((answer, mark._replace(tile=jnp.int32(0)), budget))
        else:
            answer, mark, _ = jax.lax.while_loop(goes_on, turn, (answer, mark, budget))
        return self._work(answer, mark)

    def _enter(self, index: Array, paused: Array, summed: bool, whole: Array, part: Array) -> Array:
        if summed:
            return whole + jnp.where(paused, 0, part[..., 0])
        rows, part = whole.reshape(self.size, *part.shape[:-1]), jnp.moveaxis(part, -1, 0)
        rows = (
            part[: self.size]
            if self.count == 1
            else rows.at[self._places(index)].set(part, mode="drop")
        )
        return rows.reshape(whole.shape)

    def _map(self, function: Callable[..., Array], *answers: PyTree) -> PyTree:
        return jax.tree.map(function, jax.tree.broadcast(self.summed, answers[0]), *answers)

    def _work(self, answer: PyTree, mark: _Bookmark) -> Work:
        tile = jnp.arange(self.size).reshape(self.shape) // self.lanes
        stage = jnp.where(tile < mark.tile, np.int32(FINISHED), np.int32(_RUNNING))
        done = jnp.where(tile == mark.tile, mark.share_done, tile < mark.tile)
        return Work(answer, stage, mark, done)

    def _places(self, index: Array) -> Int[Array, " lanes"]:
        return index * self.lanes + jnp.arange(self.lanes, dtype=jnp.int32)

    def _tile(self, index: Array) -> AbstractTile:
        return self.make(jnp.minimum(self._places(index), self.size - 1), self.wanted[index])

    def _next_wanted(self, index: Array) -> Int[Array, ""]:
        """The first tile from `index` on that holds a wanted member, or `count`."""
        tiles = jnp.arange(self.count, dtype=jnp.int32)
        return jnp.where(self.wanted.any(1) & (tiles >= index), tiles, self.count).min()
