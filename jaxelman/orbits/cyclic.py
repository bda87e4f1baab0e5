"""The linear system of a whole cycle, `v[k+1] = J[k] v[k] + b[k]` with `v[N] = v[0]`.

Orthogonal elimination solves it in O(N n³). It never multiplies Jacobians, so it stays accurate
however unstable the cycle is.
"""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..core.linalg import diagonal, flip_last_row, identity, matvec, peak, solve, triangularize
from .system import Cycle, Matrix, State, System

_MAX_KEPT_BYTES = 2**28  # beyond this, eliminate twice instead of keeping every step's rows


def solve_cyclic(
    system: System, cycle: Cycle, forcing: Cycle, scale: State
) -> tuple[Cycle, Float[Array, " lanes"]]:
    """Solve the system that is linearised along `cycle`.

    `scale` holds the typical size of each entry of the state. Also return the sign of
    det(I - monodromy), which is 0 where the system is singular to working precision.
    """
    period, n, lanes = cycle.shape
    eye = identity(n, cycle)

    def eliminate(relation: Matrix, k: Array) -> tuple[Matrix, Matrix]:
        """`relation` is [F E g] in `F v[k] + E v[0] = g`. Move it on to k + 1."""
        state, u, force = jax.tree.map(lambda rows: rows[k], (cycle, system.inputs, forcing))
        # Steps past the period only pad the last segment.
        jacobian = jnp.where(k < period, system.jacobian(state, u) * scale / scale[:, None], eye)
        force = jnp.where(k < period, force / scale, 0)
        known = jnp.concatenate([relation[:, :n], 0 * eye, relation[:, n:]], 1)
        step = jnp.concatenate([-jacobian, eye, 0 * eye, force[:, None]], 1)
        rows = triangularize(jnp.concatenate([known, step]), n)
        # The sign of each pivot block is passed on, to end up in the last determinant.
        return flip_last_row(rows[n:, n:], _sign_of(rows[:n]) < 0), rows[:n]

    def eliminate_segment(relation: Matrix, steps: Array) -> tuple[Matrix, Matrix]:
        return jax.lax.scan(eliminate, relation, steps)[0], relation

    opening = jnp.concatenate([eye, -eye, 0 * eye[:, :1]], 1)
    if 3 * n * cycle.size * cycle.dtype.itemsize <= _MAX_KEPT_BYTES:
        relation, rows = jax.lax.scan(eliminate, opening, jnp.arange(period))
        first, sign = _close_relation(relation, period)
        return _substitute(rows, first, first) * scale, sign

    length = math.isqrt(period)
    segments = jnp.arange(period + -period % length).reshape(-1, length)
    relation, openings = jax.lax.scan(eliminate_segment, opening, segments)
    first, sign = _close_relation(relation, period)

    def solve_segment(following: State, segment: tuple) -> tuple[State, Cycle]:
        vectors = _substitute(jax.lax.scan(eliminate, *segment)[1], following, first)
        return vectors[0], vectors

    _, vectors = jax.lax.scan(solve_segment, first, (openings, segments), reverse=True)
    return vectors.reshape(-1, n, lanes)[:period] * scale, sign


def _close_relation(relation: Matrix, period: int) -> tuple[State, Float[Array, " lanes"]]:
    """Set `v[N] = v[0]` in the last relation, and solve for it."""
    n = len(relation)
    last, first, right = jnp.split(relation, [n, 2 * n], axis=1)
    rows = triangularize(jnp.concatenate([last + first, right], 1), n)
    # Rounding in each step's Jacobian moves a multiplier by about this much.
    noise = min(8 * (period + n) * float(jnp.finfo(relation.dtype).eps), 0.01)
    sizes = jax.vmap(peak, 1)(abs(last) + abs(first))
    regular = jnp.all(abs(diagonal(rows)) > noise * sizes, axis=0)
    return solve(rows[:, :n], rows[:, n:])[:, 0], jnp.where(regular, _sign_of(rows), 0)


def _sign_of(triangular: Matrix) -> Float[Array, " lanes"]:
    return jnp.sign(diagonal(triangular)).prod(0)


def _substitute(rows: Array, following: State, first: State) -> Cycle:
    """Go back through eliminated rows, from the vector that follows them."""
    n = len(first)

    def back(following: State, rows: Matrix) -> tuple[State, State]:
        known = matvec(rows[:, n:-1], jnp.concatenate([following, first]))
        vector = solve(rows[:, :n], rows[:, -1:] - known[:, None])[:, 0]
        return vector, vector

    return jax.lax.scan(back, following, rows, reverse=True)[1]
