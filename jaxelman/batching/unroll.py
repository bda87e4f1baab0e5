"""Choose, from sizes, how a batch of networks runs over its inputs."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from .batches import Batch
from .tiles import tile_of

# With this many state entries in a batch, each step is a large product already. Computing the
# feedforward parts for all time at once would only push them out of the cache.
_MIN_WIDE_ENTRIES = 8192
# At least this many networks, with at most this many state entries each, run fastest as a tile.
_MIN_TILE_NETWORKS, _MAX_TILE_STATE = 64, 32

# Called as `unroll(network, inputs, state)`, with a flat state. Returns the outputs and the state.
Unroll = Callable[..., tuple[PyTree, PyTree]]


def unroll_batch(
    batch: Batch, by_steps: Unroll, by_parts: Unroll, takes_lanes: bool
) -> tuple[PyTree, PyTree]:
    """Run each member of a batch of `network`, `inputs` and `state`.

    Args:
        batch: The members' arguments.
        by_steps: Runs one member, one whole step after another.
        by_parts: Runs one member, and computes what lies on no loop for all time at once.
        takes_lanes: Whether `by_steps` also runs a tile, whose members lie along a last axis.
    """
    arguments = batch.unpack()
    networks = math.prod(Batch.of(network=(arguments["network"], None)).shape)
    state_size = arguments["state"].shape[-1]
    many_small = networks == batch.size >= _MIN_TILE_NETWORKS and state_size <= _MAX_TILE_STATE
    if takes_lanes and many_small:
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
