"""Cut a batch into tiles, and find a ring that is large enough for them."""

import dataclasses
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from ...batching import jobs, tiles
from ...batching.batches import Batch
from ...core.checks import is_concrete
from ...core.results import Reason
from .functions import Function
from .past import ROWS, Past
from .tile import Mode, Outcome, solve_tile

# A larger ring is slower to clear and to differentiate, so a small one is tried first. Under jit
# each size is compiled whether or not it is needed, so the last is for eager calls alone.
_CAPACITIES = 256, 4096, 65536
_SHARED_DELAY_CAPACITIES = 64, 4096, 65536
_DERIVATIVE_CAPACITIES = 256, 2048, 16384
_TWIN_NUDGE = 0.05


def solve(mode: Mode, batch: Batch) -> Outcome:
    """Solve every member, with no derivatives. The outcome's arrays start with the batch axes."""
    sizes = capacities(mode)
    if not mode.resumable:
        return _first_with_room(mode, batch, [sizes[:2], sizes[2:]])
    # The ring is returned, so a program can have only one size of it.
    if is_concrete(batch.arrays):
        outcome = _first_with_room(mode, batch, [(size,) for size in sizes])
        if is_concrete(outcome.code):
            return outcome
    # A continued run keeps its size, so that a loop can carry it.
    return jobs.run(_Job(mode, sizes[:1] if mode.least_capacity else sizes[:2][-1:]), batch)


def _first_with_room(mode: Mode, batch: Batch, attempts: list[tuple[int, ...]]) -> Outcome:
    first, *others = filter(None, attempts)
    outcome = jobs.run(_Job(mode, first), batch)
    if others and is_concrete(outcome.code) and _is_crowded(np.asarray(outcome.code)).any():
        return _first_with_room(mode, batch, others)
    return outcome


def capacities(mode: Mode) -> tuple[int, ...]:
    """The sizes of ring to try, in turn."""
    if mode.capacity is not None:
        sizes = (mode.capacity,)
    elif mode.moving is not None:
        sizes = _DERIVATIVE_CAPACITIES
    else:
        sizes = _SHARED_DELAY_CAPACITIES if mode.shared_delay else _CAPACITIES
    if mode.capacity is None and mode.least_capacity:
        sizes = mode.least_capacity, *sizes[1:]
    return tuple(sorted({max(size, mode.least_capacity) for size in sizes}))


def _is_crowded(code: Any) -> Any:
    return code == int(Reason.capacity_exceeded)


@dataclasses.dataclass(frozen=True)
class _Job(jobs.AbstractJob):
    """Solve with a ring of the first size, and again with the second if it was too small."""

    mode: Mode
    sizes: tuple[int, ...]

    def cost(self, batch: Batch) -> jobs.Cost:
        # A member is so much work that even a small batch deserves jobs.
        size = int(np.clip(8 * batch.unpack()["network"].size ** 2, 2**13, 2**17))
        return jobs.Cost(size, 8 * size)

    def begin(self, batch: Batch) -> jobs.Work:
        outcome = solve_in_tiles(self.mode._replace(capacity=self.sizes[0]), batch)
        return jobs.Work(outcome, _is_crowded(outcome.code).astype(int) if self.stages else None)

    @property
    def stages(self) -> tuple:
        return (self._with_larger_ring,) * (len(self.sizes) > 1)

    def _with_larger_ring(self, batch: Batch, work: jobs.Work) -> jobs.Work:
        pending = work.waits_for(1)
        redone = solve_in_tiles(self.mode._replace(capacity=self.sizes[1]), batch, pending)
        answer = jax.tree.map(
            lambda new, old: jnp.where(pending.T, new.T, old.T).T, redone, work.answer
        )
        return jobs.Work(answer, jnp.zeros(batch.shape, int))


def solve_in_tiles(
    mode: Mode, batch: Batch, active: Bool[Array, "*batch"] | None = None
) -> Outcome:
    """Solve the members, or the `active` ones, with a ring of the mode's capacity."""
    lanes = _lane_count(mode, batch)
    active = jnp.ones(batch.size, bool) if active is None else active.ravel()

    def one(places: Array) -> Outcome:
        members = jnp.minimum(places, batch.size - 1)
        tile = tiles.tile_of(batch, members)
        on = active[members] & (places < batch.size)
        if mode.moving is None:
            outcome = solve_tile(mode, on, zeros_count=False, use_echoes=True, **tile)
        else:
            outcome = _solve_with_twins(mode, tile, batch.unpack(list(mode.moving)), on)
        return jax.tree.map(lambda array: jnp.moveaxis(array, -1, 0), outcome)

    def in_shape(array: Array) -> Array:
        core = array.shape[2:]
        return array.reshape(-1, *core)[: batch.size].reshape(batch.shape + core)

    places = np.arange(batch.size + -batch.size % lanes, dtype=np.int32).reshape(-1, lanes)
    # Reverse mode then keeps the checkpoints of one tile at a time.
    return jax.tree.map(
        in_shape, jax.lax.map(jax.checkpoint(one) if mode.reversible else one, places)
    )


def _lane_count(mode: Mode, batch: Batch) -> int:
    assert mode.capacity is not None
    own = batch.unpack([math.prod(shape) > 1 for shape in batch.shapes])
    has_own_steps = own["settings"], own["history"] if isinstance(own["history"], Past) else None
    # A ring's derivative must be on the steps of the ring itself, whatever failed beside it.
    if any(jax.tree.leaves(has_own_steps)) or mode.resumable and mode.moving is not None:
        return 1
    network = batch.unpack()["network"]
    row_bytes = network.size * ROWS * network.W.dtype.itemsize
    ring_bytes = row_bytes * mode.capacity
    if mode.moving is None:
        return tiles.lane_count(batch.size, min(4 * row_bytes, 4096), ring_bytes // 4)
    return min(batch.size, 8, tiles.lane_count(batch.size, 4096, 4 * ring_bytes))


def _solve_with_twins(mode: Mode, given: dict, moving: dict, active: Array) -> Outcome:
    """Solve a tile beside a nudged copy of itself.

    A member at rest needs no small steps, but its derivatives do. The twin moves as they do, and
    its error keeps the steps small enough for them. `moving` says which arrays have a tangent.
    """
    lanes = len(active)

    def twinned(array: Array, scale: Array | float) -> Array:
        wide = jnp.broadcast_to(array, (*array.shape[:-1], lanes))
        pattern = np.cos(2.4 * np.arange(math.prod(array.shape[:-1]))).astype(array.dtype)
        nudge = _TWIN_NUDGE * scale * pattern.reshape(*array.shape[:-1], 1)
        return jnp.concatenate([wide, jax.lax.stop_gradient(wide + nudge)], -1)

    doubled = jax.tree.map(lambda a: jnp.tile(a, 2) if a.shape[-1] > 1 else a, given)
    bias = twinned(given["network"].bias, jnp.maximum(abs(given["network"].decay), 1))
    doubled["network"] = eqx.tree_at(lambda network: network.bias, doubled["network"], bias)
    for name in ("history", "inputs"):
        if isinstance(given[name], Function):
            doubled[name] = jax.tree.map(
                lambda moves, own, same: twinned(own, 1.0) if moves else same,
                *(arguments[name] for arguments in (moving, given, doubled)),
            )
    # At a kink that moves the derivative jumps, so no step may end there unawares.
    use_echoes = not (moving["network"].delays or moving["settings"].switch_times)
    outcome = solve_tile(mode, jnp.tile(active, 2), moving["network"].W, use_echoes, **doubled)
    return jax.tree.map(lambda array: array[..., :lanes], outcome)
