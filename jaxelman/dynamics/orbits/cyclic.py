"""The linear system of a whole cycle, `v[k+1] = J[k] v[k] + b[k]` with `v[N] = v[0]`.

Steps are multiplied together only while their product stays small. Orthogonal elimination joins
these spans, so the solution takes O(N n³) and stays accurate however unstable the cycle is.
The elimination is the structured QR method of Wright (1992) for boundary value problems, which
takes every step as a span of its own.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ...batching.linalg import diagonal, flip_last_row, identity, matvec, peak, solve, triangularize
from ..system import Cycle, Lanes, Matrix, PeriodicSystem, State

_MAX_KEPT_BYTES = 2**28  # beyond this, eliminate twice instead of keeping every step's rows
_LOST_DIGITS = 1 / 6  # the share of the precision that a span's product may cost


class _Front(NamedTuple):
    """What is left of the equations up to step k. The present span began at step a."""

    relation: Matrix  # [F E g] in `F v[a] + E v[0] = g`
    span: Matrix  # [P q] in `v[k] = P v[a] + q`
    growth: Lanes  # the largest product that was multiplied further


class _Pivots(NamedTuple):
    """The rows that give the first vector of a span, kept at the step that ends it."""

    rows: Float[Array, "*steps n columns lanes"]
    ends_span: Bool[Array, "*steps"]


def solve_cyclic(
    system: PeriodicSystem, cycle: Cycle, forcing: Cycle, scale: State
) -> tuple[Cycle, Lanes]:
    """Solve the system that is linearised along `cycle`.

    `scale` holds the typical size of each entry of the state. Also return the sign of
    det(I - monodromy), which is 0 where the system is singular to working precision.
    """
    period, n, lanes = cycle.shape
    eye = identity(n, cycle)
    empty_span = jnp.concatenate([eye, 0 * eye[:, :1]], 1)
    most_growth = float(jnp.finfo(cycle.dtype).eps) ** -_LOST_DIGITS

    def advance(columns: Matrix, k: Array) -> Matrix:
        """Take step k. The last column alone is forced."""
        state, u, force = jax.tree.map(lambda rows: rows[k], (cycle, system.inputs, forcing))
        pushed = system.push(state, columns * scale[:, None], u)[1]
        is_last = (jnp.arange(columns.shape[1]) == columns.shape[1] - 1)[:, None]
        return jnp.where(is_last, pushed + force[:, None], pushed) / scale[:, None]

    def end_span(front: _Front) -> tuple[_Front, Matrix]:
        relation, rows = _eliminate(front.relation, front.span)
        return front._replace(relation=relation, span=empty_span), rows

    def go_on(front: _Front) -> tuple[_Front, Matrix]:
        return front, jnp.zeros((n, 3 * n + 1, lanes), cycle.dtype)

    def visit(front: _Front, k: Array) -> tuple[_Front, _Pivots]:
        span = advance(front.span, k)
        size = peak(span[:, :n])
        large = jnp.any((size > most_growth) & jnp.isfinite(size))
        ends = (k == period - 1) | (large & (k < period))  # later steps only pad a segment
        growth = jnp.maximum(front.growth, jnp.where(ends | (k >= period), 0, size))
        front, rows = jax.lax.cond(ends, end_span, go_on, _Front(front.relation, span, growth))
        return front, _Pivots(rows, ends)

    def visit_segment(front: _Front, steps: Array) -> tuple[_Front, tuple[_Front, Array]]:
        following, pivots = jax.lax.scan(visit, front, steps)
        return following, (front, pivots.ends_span)

    relation = jnp.concatenate([eye, -eye, 0 * eye[:, :1]], 1)
    opening = _Front(relation, empty_span, jnp.ones(lanes, cycle.dtype))
    if 3 * n * cycle.size * cycle.dtype.itemsize <= _MAX_KEPT_BYTES:
        front, pivots = jax.lax.scan(visit, opening, jnp.arange(period))
        first, sign = _close_relation(front, period)
        starts, ends = _substitute(pivots, first, first), pivots.ends_span
    else:
        length = math.isqrt(period)
        segments = jnp.arange(period + -period % length).reshape(-1, length)
        front, (openings, ends) = jax.lax.scan(visit_segment, opening, segments)
        first, sign = _close_relation(front, period)

        def solve_segment(following: State, segment: tuple) -> tuple[State, Cycle]:
            starts = _substitute(jax.lax.scan(visit, *segment)[1], following, first)
            return starts[0], starts

        _, starts = jax.lax.scan(solve_segment, first, (openings, segments), reverse=True)
        starts, ends = starts.reshape(-1, n, lanes)[:period], ends.ravel()[:period]

    def fill(vector: State, k: Array) -> tuple[State, State]:
        vector = jnp.where(ends[k - 1], starts[k], vector)
        return advance(vector[:, None], k)[:, 0], vector

    return jax.lax.scan(fill, first, jnp.arange(period))[1] * scale, sign


def _eliminate(relation: Matrix, span: Matrix) -> tuple[Matrix, Matrix]:
    """Move the relation on to the span's end. Also return the rows that give the span's start."""
    n, eye = len(span), identity(len(span), span)
    known = jnp.concatenate([relation[:, :n], 0 * eye, relation[:, n:]], 1)
    step = jnp.concatenate([-span[:, :n], eye, 0 * eye, span[:, n:]], 1)
    rows = triangularize(jnp.concatenate([known, step]), n)
    # The sign of each pivot block is passed on, to end up in the last determinant.
    return flip_last_row(rows[n:, n:], _sign_of(rows[:n]) < 0), rows[:n]


def _close_relation(front: _Front, period: int) -> tuple[State, Lanes]:
    """Set `v[N] = v[0]` in the last relation, and solve for it."""
    n = len(front.relation)
    last, first, right = jnp.split(front.relation, [n, 2 * n], axis=1)
    rows = triangularize(jnp.concatenate([last + first, right], 1), n)
    # Rounding in the Jacobians and their products moves a multiplier by about this much.
    noise = jnp.minimum((8 + front.growth) * (period + n) * jnp.finfo(rows.dtype).eps, 0.01)
    sizes = jax.vmap(peak, 1)(abs(last) + abs(first))
    regular = jnp.all(abs(diagonal(rows)) > noise * sizes, axis=0)
    return solve(rows[:, :n], rows[:, n:])[:, 0], jnp.where(regular, _sign_of(rows), 0)


def _sign_of(triangular: Matrix) -> Lanes:
    return jnp.sign(diagonal(triangular)).prod(0)


def _substitute(pivots: _Pivots, following: State, first: State) -> Cycle:
    """For each step the first vector of its span, going back from the vector that follows."""
    n = len(first)

    def span_start(following: State, rows: Matrix) -> State:
        known = matvec(rows[:, n:-1], jnp.concatenate([following, first]))
        return solve(rows[:, :n], rows[:, -1:] - known[:, None])[:, 0]

    def back(following: State, at: _Pivots) -> tuple[State, State]:
        vector = jax.lax.cond(at.ends_span, span_start, lambda same, _: same, following, at.rows)
        return vector, vector

    return jax.lax.scan(back, following, pivots, reverse=True)[1]
