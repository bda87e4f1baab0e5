"""The tangents of a delayed network, each of which is a function over the longest delay.

As in Farmer, Chaotic attractors of an infinite-dimensional dynamical system (1982), a tangent is
the vector of its values at the past steps. We orthonormalise them by the Cholesky factor of their
Gram matrix, which takes two passes over the buffer. The second also moves the rows that are still
needed to its front.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ..multipliers import generic_basis
from .adams import Adams, AdamsState, Buffer, Vector, is_run, with_rows

CHUNK = 32  # the rows of the buffer that a pass takes at a time
# Below this many roundings of a tangent's squared length, the Gram matrix says nothing of what is
# left of it. It is then stretched less than it should be, and the next factorisation makes up.
_LEAST_REMAINDER = 64


def begin(adams: Adams, buffer: Buffer, restart: Vector, rows: Int[Array, ""]) -> AdamsState:
    """Write the history into the first `rows` rows, with slow waves for its tangents.

    `restart` is a constant history in place of the system's own, or NaN.
    """
    system, size, columns, dtype = adams.system, len(restart), buffer.shape[1], buffer.dtype
    is_own = jnp.isnan(restart)
    state = jnp.where(is_own, system.start, restart)
    value = system.value_and_slope(state)[0]
    directions = _generic_tangents(size, columns, dtype)
    waves = jnp.pi * jnp.arange(-1, columns - 1, dtype=dtype)

    def write(index: Array, buffer: Buffer) -> Buffer:
        ages = (rows - index * CHUNK - jnp.arange(CHUNK, dtype=jnp.int32)).astype(dtype)
        sent = jnp.where(is_own, system.sent_before(ages * adams.step, adams.step), value)
        tangents = directions * jnp.cos(waves * ages[:, None, None] / adams.tangent_rows)
        return with_rows(buffer, jnp.where(is_run(buffer), sent, tangents), index * CHUNK)

    buffer = jax.lax.fori_loop(jnp.int32(0), _chunks(rows), write, buffer)
    return adams.primed(buffer, jnp.where(is_run(buffer), state, directions))


def orthonormalised(
    adams: Adams, state: AdamsState, first: Array, units: Float[Array, "n 2"]
) -> tuple[AdamsState, Float[Array, " count"]]:
    """Orthonormalise the tangents, and give the logarithms of their stretches.

    Args:
        adams: It knows how many rows of the buffer are still needed.
        state: The run after some steps.
        first: The first of those rows.
        units: Of each neuron's x and f(x).
    """
    (size, columns), dtype = state.x.shape, state.x.dtype
    info, rows, tangent_rows = jnp.finfo(dtype), adams.rows, adams.tangent_rows

    def chunk(buffer: Buffer, index: Array) -> Float[Array, "chunk n columns"]:
        part = jax.lax.dynamic_slice_in_dim(buffer, (first + index * CHUNK) * size, CHUNK * size)
        part = part.reshape(CHUNK, size, columns)
        ages = (rows - index * CHUNK - jnp.arange(CHUNK, dtype=jnp.int32))[:, None, None]
        return jnp.where((ages > 0) & (is_run(part) | (ages <= tangent_rows)), part, 0)

    def gram_of(values: Array) -> Float[Array, "count count"]:
        tangents = values[..., 1:].reshape(-1, columns - 1)
        return tangents.T @ tangents

    def add(index: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        part = chunk(state.buffer, index)
        largest = jnp.maximum(sums[1], abs(part[..., 0]).max())
        return sums[0] + gram_of(part / units[:, 1:]) / tangent_rows, largest

    present = gram_of(state.x / units[:, :1]), abs(state.x[:, 0]).max()
    gram, largest = jax.lax.fori_loop(jnp.int32(0), _chunks(rows), add, present)
    mixing, logs = _inverse_factor(gram)
    # A run that decays to zero is scaled up before it underflows, or a relu would switch off.
    lift = jnp.where(largest < info.tiny**0.625, info.tiny**-0.125, 1).astype(dtype)

    def mixed(values: Array) -> Array:
        return jnp.concatenate([lift * values[..., :1], values[..., 1:] @ mixing], -1)

    def move(index: Array, buffer: Buffer) -> Buffer:
        return with_rows(buffer, mixed(chunk(buffer, index)), index * CHUNK)

    buffer = jax.lax.fori_loop(jnp.int32(0), _chunks(rows), move, state.buffer)
    x, lost, received = map(mixed, state[1:])
    # A tangent that a zero slope has wiped out grows again from this, if it can.
    seed = info.eps**2 * units[:, :1] * _generic_tangents(size, columns, dtype)
    return AdamsState(buffer, x + seed, lost, received), logs


def _inverse_factor(gram: Float[Array, "count count"]) -> tuple[Array, Float[Array, " count"]]:
    """The inverse of the Cholesky factor R by Gram-Schmidt, and the logarithms of R's diagonal."""
    info, index = jnp.finfo(gram.dtype), jnp.arange(len(gram))
    least = _LEAST_REMAINDER * info.eps * jnp.diagonal(gram) + info.tiny**0.75

    def eliminate(k: Array, mixing: Array) -> Array:
        column = mixing[:, k, None]
        overlaps = ((gram * column).sum(0)[:, None] * mixing).sum(0)
        square = jnp.maximum(overlaps[k], least[k])
        others = mixing - column * jnp.where(index > k, overlaps / square, 0)
        return jnp.where(index == k, column / jnp.sqrt(square), others)

    mixing = jax.lax.fori_loop(0, len(gram), eliminate, jnp.eye(len(gram), dtype=gram.dtype))
    return mixing, -jnp.log(jnp.diagonal(mixing))


def _generic_tangents(size: int, columns: int, dtype: np.dtype) -> Float[Array, "n columns"]:
    """With zeros for the run's own column. There may be more tangents than neurons."""
    basis = generic_basis(max(size, columns), columns - 1, 1, dtype)[:size, :, 0]
    return jnp.pad(basis, ((0, 0), (1, 0)))


def _chunks(rows: Array) -> Int[Array, ""]:
    return (rows + CHUNK - 1) // CHUNK
