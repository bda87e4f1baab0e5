"""The Gauss-Newton matrix of a run, in memory that does not grow with the run's length."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from ..optimise.sensitivity import Vector

# (weights, state, one step's data) -> (the next state, the residuals)
ResidualStep = Callable[[Vector, Vector, PyTree], tuple[Vector, Vector]]

_CHUNK = 32  # the steps whose Jacobians are held at once


class Normal(NamedTuple):
    """With residuals r, and their Jacobian J in the weights and then the first state."""

    squares: Float[Array, ""]  # r·r
    gradient: Float[Array, " q"]  # Jᵀr
    curvature: Float[Array, "q q"]  # JᵀJ


def run_equations(
    step: ResidualStep, weights: Vector, state: Vector, data: PyTree[Float[Array, "time ..."]]
) -> tuple[Normal, Float[Array, "n q"]]:
    """The normal equations of a run from `state`, and the Jacobian of its last state."""
    p, n, time = len(weights), len(state), len(jax.tree.leaves(data)[0])
    count = math.ceil(time / _CHUNK)
    times = jnp.arange(count * math.ceil(time / count)).reshape(count, -1)

    def padded(weights: Vector, state: Vector, now: tuple[PyTree, Array]) -> Vector:
        following, residuals = step(weights, state, now[0])
        return jnp.concatenate([jnp.where(now[1], following, state), now[1] * residuals])

    def visit(state: Vector, now: tuple) -> tuple[Vector, tuple[Vector, Vector]]:
        both = padded(weights, state, now)
        return both[:n], (state, both[n:])

    def propagate(reach: Array, jacobians: tuple[Array, Array]) -> tuple[Array, Array]:
        both = jnp.pad(jacobians[0], ((0, 0), (0, n))) + jacobians[1] @ reach
        return both[:n], both[n:]

    def add_chunk(carry: tuple, chunk: tuple) -> tuple[tuple, None]:
        state, reach, total = carry
        state, (states, residuals) = jax.lax.scan(visit, state, chunk)
        # Only the product with `reach` has to go step by step.
        jacobians = jax.vmap(jax.jacrev(padded, (0, 1)), (None, 0, 0))(weights, states, chunk)
        reach, rows = jax.lax.scan(propagate, reach, jacobians)
        r, rows = residuals.ravel(), rows.reshape(-1, p + n)
        total = jax.tree.map(jnp.add, total, Normal(r @ r, r @ rows, rows.T @ rows))
        return (state, reach, total), None

    zero = Normal(*(jnp.zeros((p + n,) * rank, state.dtype) for rank in range(3)))
    start = state, jnp.eye(n, p + n, p, state.dtype), zero
    chunks = jax.tree.map(lambda rows: jnp.take(rows, times, 0, mode="clip"), data), times < time
    _, reach, total = jax.lax.scan(add_chunk, start, chunks)[0]
    return total, reach


def on_orbit(run: Normal, reach: Float[Array, "n q"]) -> Normal:
    """The equations in the weights alone, when the first state follows them to stay periodic."""
    n, q = reach.shape
    # Solves with many columns, from several threads at once, can deadlock jaxlib's LAPACK.
    shifts = (
        jnp.linalg.pinv(jnp.eye(n, dtype=reach.dtype) - reach[:, q - n :], 0) @ reach[:, : q - n]
    )

    def eliminate(rows: Array) -> Array:
        return rows[..., : q - n] + rows[..., q - n :] @ shifts

    return Normal(run.squares, eliminate(run.gradient), eliminate(eliminate(run.curvature).T))
