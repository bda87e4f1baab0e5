"""The Gauss-Newton matrix of a run, in memory that does not grow with the run's length.

The sensitivity S of the state to the weights w and the first state goes forward in time, as in
real-time recurrent learning (Williams and Zipser, 1989):

    S' = [∂step/∂w, 0] + ∂step/∂state S

Each step's rows of the Jacobian follow from S, and are added to JᵀJ and Jᵀr a chunk at a time.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from ..optimise.sensitivity import Vector, along_orbit, orbit_shifts

# (weights, state, one step's data) -> (the next state, the residuals)
ResidualStep = Callable[[Vector, Vector, PyTree], tuple[Vector, Vector]]

_CHUNK = 32  # the steps whose Jacobians are held at once


class NormalEquations(NamedTuple):
    """With residuals r, and their Jacobian J in the weights and then the first state."""

    squares: Float[Array, ""]  # r·r
    gradient: Float[Array, " q"]  # Jᵀr
    curvature: Float[Array, "q q"]  # JᵀJ


def run_equations(
    step: ResidualStep, weights: Vector, state: Vector, data: PyTree[Float[Array, "time ..."]]
) -> tuple[NormalEquations, Float[Array, "n q"]]:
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

    def propagate(sensitivity: Array, jacobians: tuple[Array, Array]) -> tuple[Array, Array]:
        both = jnp.pad(jacobians[0], ((0, 0), (0, n))) + jacobians[1] @ sensitivity
        return both[:n], both[n:]

    def add_chunk(carry: tuple, chunk: tuple) -> tuple[tuple, None]:
        state, sensitivity, total = carry
        state, (states, residuals) = jax.lax.scan(visit, state, chunk)
        # Only the product with `sensitivity` has to go step by step.
        jacobians = jax.vmap(jax.jacrev(padded, (0, 1)), (None, 0, 0))(weights, states, chunk)
        sensitivity, rows = jax.lax.scan(propagate, sensitivity, jacobians)
        r, rows = residuals.ravel(), rows.reshape(-1, p + n)
        total = jax.tree.map(jnp.add, total, NormalEquations(r @ r, r @ rows, rows.T @ rows))
        return (state, sensitivity, total), None

    zero = NormalEquations(*(jnp.zeros((p + n,) * rank, state.dtype) for rank in range(3)))
    start = state, jnp.eye(n, p + n, p, state.dtype), zero
    chunks = jax.tree.map(lambda rows: jnp.take(rows, times, 0, mode="clip"), data), times < time
    _, sensitivity, total = jax.lax.scan(add_chunk, start, chunks)[0]
    return total, sensitivity


def on_orbit(run: NormalEquations, sensitivity: Float[Array, "n q"]) -> NormalEquations:
    """The equations in the weights alone, when the first state follows them to stay periodic."""
    # An LU inverse, from several threads at once, can deadlock jaxlib's LAPACK.
    shifts = orbit_shifts(sensitivity, invert=lambda matrix: jnp.linalg.pinv(matrix, 0))
    curvature = along_orbit(along_orbit(run.curvature, shifts).T, shifts)
    return NormalEquations(run.squares, along_orbit(run.gradient, shifts), curvature)
