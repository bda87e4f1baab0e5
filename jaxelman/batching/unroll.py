"""Choose, from sizes, how a batch of networks runs over its inputs."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from ..core.progress import progress
from .batches import Batch
from .compiling.programs import signature
from .compiling.workload import step_flops
from .hardware.target import cached_by_plan, launch_flops, on_cpu, speedup
from .hardware.threads import stop_if_cancelled
from .jobs import SLICE_FLOPS
from .tiles import tile_of

# With this many state entries in a batch, each step is a large product already. Computing the
# feedforward parts for all time at once would only push them out of the cache.
_MIN_WIDE_ENTRIES = 8192
# At least this many networks, with at most this many state entries each, run fastest as a tile.
_MIN_TILE_NETWORKS, _MAX_TILE_STATE = 64, 32
# A step of a loop takes as long as this many operations, however small the network.
_STEP_OVERHEAD = 64
# Large products run far quicker than a slice allows for, so a run of this many stays in one piece.
_SLICES_IN_ONE_PIECE = 4

# Called as `unroll(network, inputs, state)`, with a flat state. Returns the outputs and the state.
Unroll = Callable[..., tuple[PyTree, PyTree]]


def piece_length(batch: Batch) -> int:
    """How many steps of a batch's run may pass before Python has a turn, to hear Ctrl-C."""
    return _piece_length(*signature(batch), tuple(array.dtype for array in batch.arrays))


@cached_by_plan(256)
def _piece_length(structure: Any, shapes: tuple, dtypes: tuple) -> int:
    batch = structure.unflatten(map(jax.ShapeDtypeStruct, shapes, dtypes))
    flops = max(max(batch.size, 1) * (_STEP_OVERHEAD + step_flops(batch)), launch_flops(1))
    return max(int(_SLICES_IN_ONE_PIECE * speedup() * SLICE_FLOPS / flops), 1)


def unroll_in_pieces(
    unroll: Callable[[Array, PyTree], tuple[PyTree, PyTree]],
    inputs: Float[Array, "*batch time r"],
    length: int,
    time_axis: int,
) -> tuple[PyTree, PyTree]:
    """Join the runs `unroll(piece, state)` over pieces of at most `length` steps.

    The first piece gets None as its state. In the outputs, time lies along `time_axis`.
    """
    pieces, state, time = [], None, inputs.shape[-2]
    with progress("running", time) as advance:
        for start in range(0, time, length):
            stop_if_cancelled()
            piece = jax.lax.dynamic_slice_in_dim(inputs, start, min(length, time - start), -2)
            outputs, state = jax.block_until_ready(unroll(piece, state))
            pieces.append(outputs)
            advance(length)
    return jax.tree.map(lambda *parts: jnp.concatenate(parts, time_axis), *pieces), state


def unroll_batch(
    batch: Batch, by_steps: Unroll, by_parts: Unroll, takes_lanes: bool
) -> tuple[PyTree, PyTree]:
    """Run each member of a batch of `inputs`, `network` and `state`.

    Args:
        batch: The members' arguments.
        by_steps: Runs one member, one whole step after another.
        by_parts: Runs one member, and computes what lies on no loop for all time at once.
        takes_lanes: Whether `by_steps` also runs a tile, whose members lie along a last axis.
    """
    arguments = batch.unpack()
    networks = math.prod(Batch.of(network=(arguments["network"], None)).shape)
    state_size = arguments["state"].shape[-1]
    many_small = batch.size >= _MIN_TILE_NETWORKS and state_size <= _MAX_TILE_STATE
    # Only a tile's steps are fused, which an accelerator needs even where weights are shared.
    if takes_lanes and many_small and (networks == batch.size or not on_cpu()):
        return _unroll_tile(batch, by_steps)
    is_wide = batch.size > 1 and batch.size * state_size >= _MIN_WIDE_ENTRIES
    return batch.map(by_steps if is_wide else by_parts)


def _unroll_tile(batch: Batch, by_steps: Unroll) -> tuple[Array, Array]:
    tile = tile_of(batch, jnp.arange(batch.size))

    def widen(array: Array) -> Array:
        return jnp.broadcast_to(array, (*array.shape[:-1], batch.size))

    def batch_first(array: Array) -> Array:
        return jnp.moveaxis(widen(array), -1, 0).reshape(batch.shape + array.shape[:-1])

    return jax.tree.map(
        batch_first, by_steps(tile["network"], tile["inputs"], widen(tile["state"]))
    )
