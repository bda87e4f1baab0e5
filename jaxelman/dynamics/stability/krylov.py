"""The leading Floquet exponent of a tile of orbits, by Arnoldi's method and no eigenvalue routine.

A few tangent runs around the orbit give a small matrix with the same spectral radius.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ...batching.linalg import matmul, matvec, peak
from ..system import Lanes, Matrix, State, System

# Arnoldi's residual may be this share of the multiplier for each step of the orbit.
_RESIDUAL_PER_STEP = 1e-4
_POWER_STEPS = 2**19  # the small matrix is raised to a power that spans this many steps
_WHOLE_SPACE = 5


def refine_exponent(
    system: System, state: State, multiple: Int[Array, " lanes"], vector: State
) -> tuple[Lanes, State, Bool[Array, " lanes"]]:
    """One Arnoldi pass around the orbits that leave `state` and close after `multiple` periods.

    Returns:
        The exponent per step, a vector for another pass, and where none is needed.
    """
    n = len(state)
    size = min(n, max(_WHOLE_SPACE - 1, math.ceil(24 / math.sqrt(system.period))))
    size = n if n <= _WHOLE_SPACE else size
    basis, columns, logs = _arnoldi(lambda v: _around(system, state, multiple, v), vector, size)
    top = logs.max(0)
    hessenberg = columns.swapaxes(0, 1) * jnp.exp(logs - jnp.where(jnp.isfinite(top), top, 0))
    squarings = max(4, math.ceil(math.log2(_POWER_STEPS / system.period)))
    log_radius, power = _log_radius(hessenberg[:-1], squarings)
    steps = multiple * system.period
    exponent = (top + log_radius) / steps
    if size == n:
        return exponent, vector, jnp.ones(exponent.shape, bool)
    ritz = _normalised(power[:, 0])[0]
    residual = abs(hessenberg[-1, -1] * ritz[-1])
    allowed = jnp.minimum(_RESIDUAL_PER_STEP * steps, 0.1) * jnp.exp(log_radius)
    return exponent, matvec(basis.swapaxes(0, 1), ritz), ~(residual > allowed)


def _around(
    system: System, state: State, multiple: Int[Array, " lanes"], vector: State
) -> tuple[State, Lanes]:
    """The monodromy matrix times `vector`, as a direction and the logarithm of a factor."""

    def period(count: Array, old: tuple) -> tuple:
        *new, growth = system.stretch(*old[:2])
        moved = *new, old[2] + growth
        return jax.tree.map(lambda new, old: jnp.where(count < multiple, new, old), moved, old)

    start = state, vector, jnp.zeros_like(state[0])
    return jax.lax.fori_loop(0, multiple.max(), period, start)[1:]


def _arnoldi(
    apply: Callable[[State], tuple[State, Lanes]], vector: State, size: int
) -> tuple[Float[Array, "size n lanes"], Float[Array, "size size+1 lanes"], State]:
    """An orthonormal Krylov basis, and the images of its vectors in it, each with a log scale."""
    noise = jnp.finfo(vector.dtype).eps ** (2 / 3)
    rows = jnp.arange(size + 1)[:, None]

    def extend(carry: tuple[Array, State], j: Array) -> tuple[tuple, tuple]:
        basis, vector = carry
        basis = basis.at[j].set(vector)
        image, log = apply(vector)
        overlaps = matvec(basis, image)
        vector, length = _normalised(image - matvec(basis.swapaxes(0, 1), overlaps))
        # What is left may be mere rounding. Then the basis holds an invariant subspace already.
        vector, length = (jnp.where(length > noise, part, 0) for part in (vector, length))
        column = jnp.where(rows == j + 1, length, jnp.pad(overlaps, ((0, 1), (0, 0))))
        return (basis, vector), (column, log)

    start = jnp.zeros((size, *vector.shape), vector.dtype), _normalised(vector)[0]
    (basis, _), (columns, logs) = jax.lax.scan(extend, start, jnp.arange(size))
    return basis, columns, logs


def _normalised(vector: State) -> tuple[State, Lanes]:
    length = jnp.sqrt(matvec(vector[None], vector)[0])
    return vector / jnp.where(length > 0, length, 1), length


def _log_radius(matrix: Matrix, squarings: int) -> tuple[Lanes, Matrix]:
    """The logarithm of the spectral radius by Gelfand's formula, and the last power, rescaled."""

    def square(k: Array, carry: tuple[Matrix, Lanes]) -> tuple[Matrix, Lanes]:
        power, total = carry
        size = peak(power)
        power = power / jnp.where(size > 0, size, 1)
        # Counting the last term twice cancels the error if the leading eigenvalue is real.
        weight = jnp.exp2(-jnp.minimum(k, squarings - 2)).astype(size.dtype)
        return matmul(power, power), total + weight * jnp.log(size)

    power, total = jax.lax.fori_loop(0, squarings, square, (matrix, jnp.zeros_like(matrix[0, 0])))
    return total, power
