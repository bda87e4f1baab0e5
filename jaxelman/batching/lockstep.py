"""Tiles whose members advance together, such as those that share one clock.

Their state belongs to the whole tile, so they cannot be regrouped as `tiles.update_in_tiles` would.
One tile is finished before the next starts, and a slice of work may end in the middle of one.
"""

import abc
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from .batches import Batch
from .jobs import FINISHED, SLICE_FLOPS, Work
from .tiles import tile_of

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


# From a tile's arguments by name, and the lanes that hold a wanted member.
MakeTile = Callable[[dict[str, PyTree], Array], AbstractTile]


class _Bookmark(NamedTuple):
    """Where the next slice goes on. `state` has a meaning only if the tile has `started`."""

    tile: Int[Array, ""]
    started: Bool[Array, ""]
    share_done: Float[Array, ""]
    state: PyTree


class Lockstep:
    """A batch cut into tiles of `lanes` members, of which only the `wanted` need an answer."""

    def __init__(self, make: MakeTile, batch: Batch, lanes: int, wanted: Bool[Array, "*#batch"]):
        self.make, self.batch, self.lanes = make, batch, lanes
        self.count = -(-batch.size // lanes)
        flat = jnp.broadcast_to(wanted, batch.shape).ravel()
        self.wanted = jnp.pad(flat, (0, -batch.size % lanes)).reshape(self.count, lanes)

    def begin(self) -> Work:
        """The first slice."""

        def sample() -> tuple[PyTree, PyTree]:
            tile = self._tile(jnp.int32(0))
            state = tile.start()
            return state, tile.answer(state)

        state, answer = jax.eval_shape(sample)
        state = jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), state)
        rows = jax.tree.map(
            lambda like: jnp.zeros((self.batch.size, *like.shape[:-1]), like.dtype), answer
        )
        mark = _Bookmark(self._next_wanted(jnp.int32(0)), jnp.array(False), jnp.float32(0), state)
        return self._slice(rows, mark, resumes=False)

    def advance(self, work: Work) -> Work:
        """One more slice."""
        axes = len(self.batch.shape)
        rows = jax.tree.map(lambda a: a.reshape(self.batch.size, *a.shape[axes:]), work.answer)
        return self._slice(rows, work.notes, resumes=True)

    def solve_at_once(self, checkpoint: bool = False) -> PyTree:
        """The answer with no slices, in a form that JAX can differentiate.

        With `checkpoint`, reverse mode keeps the intermediate values of one tile at a time.
        """

        def solve(index: Array) -> PyTree:
            tile = self._tile(index)
            state, _ = tile.advance(tile.start(), jnp.float32(jnp.inf))
            return jax.tree.map(lambda array: jnp.moveaxis(array, -1, 0), tile.answer(state))

        indices = np.arange(self.count, dtype=np.int32)
        answers = jax.lax.map(jax.checkpoint(solve) if checkpoint else solve, indices)
        rows = jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:])[: self.batch.size], answers)
        return self._in_batch_shape(rows)

    def _slice(self, rows: PyTree, mark: _Bookmark, resumes: bool) -> Work:
        """Work on tile after tile, and write their answers into `rows`, one for each member."""

        def turn(carry: tuple[PyTree, _Bookmark, Array]) -> tuple[PyTree, _Bookmark, Array]:
            rows, mark, flops = carry
            tile, places = self._tile(mark.tile), self._places(mark.tile)
            state = tile.start()
            if resumes:
                state = jax.tree.map(functools.partial(jnp.where, mark.started), mark.state, state)
            state, spent = tile.advance(state, flops)
            rows = jax.tree.map(
                lambda whole, part: whole.at[places].set(jnp.moveaxis(part, -1, 0), mode="drop"),
                rows,
                tile.answer(state),
            )
            share = tile.share_done(state).astype(np.float32)
            paused = share < 1
            following = jnp.where(paused, mark.tile, self._next_wanted(mark.tile + 1))
            mark = _Bookmark(following, paused, jnp.where(paused, share, 0), state)
            return rows, mark, jnp.where(paused, 0, flops - spent.astype(np.float32))

        def goes_on(carry: tuple[PyTree, _Bookmark, Array]) -> Array:
            _, mark, flops = carry
            return (mark.tile < self.count) & (flops > 0)

        flops = jnp.float32(_FLOPS_PER_SLICE)
        if self.count == 1:  # a loop would lengthen a short call
            rows, mark, _ = turn((rows, mark._replace(tile=jnp.int32(0)), flops))
        else:
            rows, mark, _ = jax.lax.while_loop(goes_on, turn, (rows, mark, flops))
        tile = jnp.arange(self.batch.size).reshape(self.batch.shape) // self.lanes
        stage = jnp.where(tile < mark.tile, np.int32(FINISHED), np.int32(_RUNNING))
        done = jnp.where(tile == mark.tile, mark.share_done, tile < mark.tile)
        return Work(self._in_batch_shape(rows), stage, mark, done)

    def _places(self, index: Array) -> Int[Array, " lanes"]:
        return index * self.lanes + jnp.arange(self.lanes, dtype=jnp.int32)

    def _tile(self, index: Array) -> AbstractTile:
        members = jnp.minimum(self._places(index), self.batch.size - 1)
        return self.make(tile_of(self.batch, members), self.wanted[index])

    def _next_wanted(self, index: Array) -> Int[Array, ""]:
        """The first tile from `index` on that holds a wanted member, or `count`."""
        tiles = jnp.arange(self.count, dtype=jnp.int32)
        return jnp.where(self.wanted.any(1) & (tiles >= index), tiles, self.count).min()

    def _in_batch_shape(self, rows: PyTree) -> PyTree:
        return jax.tree.map(lambda array: array.reshape(self.batch.shape + array.shape[1:]), rows)
