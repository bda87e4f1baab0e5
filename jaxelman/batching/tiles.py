"""Work through a batch in tiles: groups of members that lie along a last axis of lanes.

Each multiply-add of a small product is then one vector operation across the lanes. A member's
record is the state of the work on it, and a turn is one piece of work on one tile.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PyTree

from .batches import Batch
from .hardware.target import memory_bytes, on_cpu
from .sparse import take

Record = TypeVar("Record")

_CACHE_BYTES = 96 * 2**10  # what the innermost loop over a CPU tile should touch
# In a narrower tile XLA's cost for each operation dominates, and a wider one gains nothing more.
_FEWEST_LANES, _MOST_LANES = 24, 248
_VECTOR = 8  # the floats of 64 bits in the widest vector register
_CPU_TILE_BYTES = 32 * 2**20  # all that a tile holds: about the last cache
_TILES_IN_MEMORY = 16  # of an accelerator. XLA's temporaries take a few times what a tile holds
_INDEXED_BYTES = 2**32  # indices into a tile have 32 bits
# An accelerator's tile shrinks at most twice, as each width is compiled, and by this factor. In the
# narrowest, a member that takes a thousand times as long as the others then only doubles the work.
_SHRINKS, _SHRINKAGE, _NARROWEST = 2, 32, 16
_ALIKE = 2  # a tile is at least 1 / _ALIKE full, and its members' lengths lie within this factor
_MAX_VECTORISED_BYTES = 48 * 2**10  # a larger member fills the vector registers by itself
_UNLIMITED = 2**31 - 1


def lane_count(members: int, hot_bytes: int, total_bytes: int) -> int:
    """The size of a tile, given what a member's innermost loop touches and all that it holds."""
    if not on_cpu():
        most = max(min(memory_bytes() // _TILES_IN_MEMORY, _INDEXED_BYTES) // total_bytes, 1)
        return math.ceil(members / math.ceil(members / most)) if members else 1
    lanes = min(max(_CACHE_BYTES // hot_bytes, _FEWEST_LANES), _MOST_LANES)
    lanes = min(lanes, _CPU_TILE_BYTES // total_bytes)
    if members <= 1 or lanes < _VECTOR or hot_bytes > _MAX_VECTORISED_BYTES:
        return 1
    tiles = math.ceil(members / lanes)
    vectors = math.ceil(members / tiles / _VECTOR)
    # An even count would give the rows of a tile the same few cache sets.
    return _VECTOR * (vectors | 1)


def own_bytes(batch: Batch) -> int:
    """The bytes of one member's arguments, without those that all members share."""
    return sum(
        array.dtype.itemsize * math.prod(array.shape[len(shape) :])
        for array, shape in zip(batch.arrays, batch.shapes, strict=True)
        if math.prod(shape) > 1
    )


def select(batch: Batch, members: Int[Array | np.ndarray, " count"] | slice) -> Batch:
    """The members at some flat indices, as a batch with one axis. Shared arrays stay shared."""
    shape = batch.shape

    def pick(array: Array, own: tuple[int, ...]) -> Array:
        core = array.shape[len(own) :]
        if math.prod(own) == 1:
            return array.reshape(core)
        rows = members
        if math.prod(own) < math.prod(shape):
            flat = np.r_[members] if isinstance(members, slice) else members
            rows = _broadcast_index(flat, shape, own)
        array = array.reshape(-1, *core)
        return array[rows] if isinstance(array, np.ndarray) else take(array, rows)

    return batch.replace([*map(pick, batch.arrays, batch.shapes)])


def _broadcast_index(flat: Array | np.ndarray, shape: tuple, own: tuple) -> Array | np.ndarray:
    """Where members of a batch of `shape` lie in an array whose batch axes are only `own`."""
    index, stride = 0 * flat, 1
    for size, own_size in zip(reversed(shape), reversed(own), strict=False):
        if own_size > 1:
            index, stride = index + flat % size * stride, stride * size
        flat = flat // size
    return index


def tile_of(batch: Batch, members: Int[Array, " lanes"]) -> dict[str, PyTree]:
    """The arguments of some members, lanes last. A shared array gets a single lane."""
    chosen = select(batch.replace([*map(jnp.asarray, batch.arrays)]), members)
    return batch.unpack(
        [
            _lanes_last(array) if own else array[..., None]
            for array, own in zip(chosen.arrays, chosen.shapes, strict=True)
        ]
    )


def each_member(batch: Batch, shared: str) -> tuple[PyTree, dict[str, PyTree]]:
    """The argument that all members share, and the others with one first axis of members."""
    shape = batch.shape
    cores = [array.shape[len(own) :] for array, own in zip(batch.arrays, batch.shapes, strict=True)]
    one, each = [], []
    for array, core in zip(batch.arrays, cores, strict=True):
        one.append(array.reshape(core) if array.size == math.prod(core) else array)
        each.append(jnp.broadcast_to(array, shape + core).reshape(batch.size, *core))
    others = batch.unpack(each)
    del others[shared]
    return batch.unpack(one)[shared], others


def _lanes_last(rows: Array) -> Array:
    # XLA would take `moveaxis` for a mere change of layout, and then copy the tile for each loop.
    lanes, *core = rows.shape
    return rows.reshape(lanes, math.prod(core)).T.reshape(*core, lanes)


def in_each_lane(function: Callable[..., PyTree], lanes: int, *arguments: PyTree) -> PyTree:
    """Apply a function that is written for one member to arguments with lanes."""
    leaves, structure = jax.tree.flatten(arguments)
    arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)}
    shared = {i: array[..., 0] for i, array in arrays.items() if array.shape[-1] == 1}
    own = {i: array for i, array in arrays.items() if i not in shared}

    def member(own: dict[int, Array]) -> PyTree:
        values = (own.get(i, shared.get(i, leaf)) for i, leaf in enumerate(leaves))
        return function(*structure.unflatten(values))

    return jax.vmap(member, -1, -1, axis_size=lanes)(own)


def lanes_of(record: PyTree) -> int:
    """The width of the tile that a record belongs to."""
    return jax.tree.leaves(record)[0].shape[-1]


def where_lanes(mask: Bool[Array, "*#lanes"] | bool, new: Record, old: Record) -> Record:
    """The record `new` in some lanes of a tile, and `old` in the others."""
    return jax.tree.map(lambda new, old: jnp.where(mask, new, old), new, old)


def update_in_tiles(
    work: Callable[..., tuple[Record, Bool[Array, " lanes"] | bool]],
    batch: Batch,
    record: Record,
    lanes: int,
    pending: Bool[Array, "*batch"] | Int[Array, "*batch"] | None = None,
    most_turns: int | Array = _UNLIMITED,
) -> Record:
    """Update a record of each member, again and again until that member is finished.

    Unfinished members go to the back of a queue and form new tiles, so a slow member costs its
    neighbours little. On an accelerator the tiles also shrink as the queue does.

    Args:
        work: Called as `work(record, **arguments)` on a tile. It returns the new record, and the
            lanes that need another turn.
        batch: The members' arguments.
        record: Arrays whose leading axes are those of the batch.
        lanes: The size of a tile, or of the widest. `lanes_of` tells `work` that of its own.
        pending: The members to work on, if not all. Whole numbers say roughly how long each takes,
            so that members alike share tiles, and 0 leaves one out.
        most_turns: Stop after this many calls of `work`. The record must then show who is left.
    """
    shape, count = batch.shape, batch.size
    if count == 0:
        return record
    record = jax.tree.map(lambda leaf: leaf.reshape(count, *leaf.shape[len(shape) :]), record)
    pending = None if pending is None else pending.ravel()
    widths = [lanes] if on_cpu() else _widths(lanes)
    if len(widths) > 1 and pending is None and _takes_one_turn(work, batch, record):
        widths = [lanes]
    if count <= lanes and len(widths) == 1:
        record = _update_one_tile(work, batch, record, lanes, pending, most_turns)
    else:
        record = _update_from_queue(work, batch, record, widths, pending, most_turns)
    return jax.tree.map(lambda leaf: leaf.reshape(shape + leaf.shape[1:]), record)


def _widths(lanes: int) -> list[int]:
    """Those of an accelerator's tiles, widest first."""
    ratio = min(lanes / _NARROWEST, _SHRINKAGE**_SHRINKS)
    shrinks = min(math.ceil(math.log(ratio, _SHRINKAGE)), _SHRINKS) if ratio > _ALIKE else 0
    return [lanes, *(round(lanes / ratio ** (k / shrinks)) for k in range(1, shrinks + 1))]


def _takes_one_turn(work: Callable, batch: Batch, record: PyTree) -> bool:
    """Whether `work` returns a plain False, so that no lane can ever need another turn."""
    again, members = [], jnp.zeros(2, jnp.int32)
    jax.eval_shape(
        lambda: again.append(work(_record_tile(record, members), **tile_of(batch, members))[1])
    )
    return again[0] is False


def _record_tile(record: Record, members: Int[Array, " lanes"]) -> Record:
    return jax.tree.map(lambda leaf: _lanes_last(take(leaf, members)), record)


def _update_one_tile(
    work: Callable,
    batch: Batch,
    record: Record,
    lanes: int,
    pending: Array | None,
    most_turns: int | Array,
) -> Record:
    members = jnp.arange(lanes) % batch.size
    arguments = tile_of(batch, members)

    def turn(carry: tuple[Record, Array, Array]) -> tuple[Record, Array, Array]:
        old, wanted, turns = carry
        new, again = work(old, **arguments)
        return where_lanes(wanted, new, old), wanted & again, turns + 1

    def unfinished(carry: tuple[Record, Array, Array]) -> Array:
        _, wanted, turns = carry
        return wanted.any() & (turns < most_turns)

    wanted = jnp.ones(lanes, bool) if pending is None else pending[members] != 0
    start = _record_tile(record, members), wanted, jnp.int32(0)
    tile = jax.lax.while_loop(unfinished, turn, start)[0]
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 0)[: batch.size], tile)


def _in_order(pending: Array) -> Int[Array, " count"]:
    """The pending members first."""
    if pending.dtype == bool:
        return jnp.flatnonzero(pending, size=len(pending)).astype(jnp.int32)
    last = jnp.iinfo(pending.dtype).max
    return jnp.argsort(jnp.where(pending > 0, pending, last)).astype(jnp.int32)


class _Queue(NamedTuple):
    """The members that wait, in a ring of which they fill `waiting` places from `head` on."""

    record: PyTree
    members: Int[Array, " count"]
    head: Int[Array, ""]
    waiting: Int[Array, ""]
    turns: Int[Array, ""]

    def wrap(self, position: Array) -> Array:
        count = len(self.members)
        return jnp.where(position < count, position, position - count)

    def take_turn(self, work: Callable, batch: Batch, lanes: int, offered: Array) -> "_Queue":
        """Work on one tile of the first `offered` members, and requeue the unfinished ones."""
        count, lane = batch.size, jnp.arange(lanes, dtype=jnp.int32)
        taken = jnp.minimum(offered, lanes)
        # Spare lanes repeat real members, so they need no mask and are never slower.
        members = take(self.members, self.wrap(self.head + jax.lax.rem(lane, taken)))
        tile, again = work(_record_tile(self.record, members), **tile_of(batch, members))
        members, again = jnp.where(lane < taken, members, count), again & (lane < taken)

        def store(whole: Array, part: Array) -> Array:
            rows = whole.at[members]
            return rows.set(jnp.moveaxis(part, -1, 0), mode="drop", wrap_negative_indices=False)

        place = jnp.cumsum(again, dtype=jnp.int32)
        slots = jnp.where(again, self.wrap(self.wrap(self.head + self.waiting) + place - 1), count)
        return _Queue(
            jax.tree.map(store, self.record, tile),
            self.members.at[slots].set(members, mode="drop"),
            self.wrap(self.head + taken),
            self.waiting - taken + place[-1],
            self.turns + 1,
        )

    def alike(self, lengths: Int[Array, " count"]) -> Int[Array, ""]:
        """How many members at the head take about as long as the first."""
        places = jnp.arange(len(lengths), dtype=jnp.int32)
        own = take(lengths, take(self.members, self.wrap(self.head + places)))
        differs = (own > _ALIKE * own[0]) | (_ALIKE * own < own[0])
        return jnp.minimum(jnp.where(differs, places, len(places)).min(), self.waiting)


def _update_from_queue(
    work: Callable,
    batch: Batch,
    record: Record,
    widths: list[int],
    pending: Array | None,
    most_turns: int | Array,
) -> Record:
    def offered(queue: _Queue) -> Array:
        has_lengths = len(widths) > 1 and pending is not None and pending.dtype != bool
        return queue.alike(jnp.asarray(pending)) if has_lengths else queue.waiting

    def unfinished(queue: _Queue) -> Array:
        return (queue.waiting > 0) & (queue.turns < most_turns)

    def is_next(lanes: int, queue: _Queue) -> Array:
        """Whether this is the widest tile that would be full enough, or else the narrowest."""
        least = 1 if lanes == widths[-1] else lanes // _ALIKE
        most = min((wider // _ALIKE for wider in widths if wider > lanes), default=_UNLIMITED)
        count = offered(queue)
        return unfinished(queue) & (count >= least) & (count < most)

    def turn(lanes: int, queue: _Queue) -> _Queue:
        return queue.take_turn(work, batch, lanes, offered(queue))

    def each_width(queue: _Queue) -> _Queue:
        for lanes in widths:
            queue = jax.lax.while_loop(partial(is_next, lanes), partial(turn, lanes), queue)
        return queue

    members, waiting = jnp.arange(batch.size, dtype=jnp.int32), jnp.int32(batch.size)
    if pending is not None:
        waiting = jnp.count_nonzero(pending).astype(jnp.int32)
        is_mixed = pending.min() != pending.max()
        members = jax.lax.cond(is_mixed, _in_order, lambda _: members, pending)
    start = _Queue(record, members, jnp.int32(0), waiting, jnp.int32(0))
    advance = each_width if len(widths) > 1 else partial(turn, widths[0])
    return jax.lax.while_loop(unfinished, advance, start).record
