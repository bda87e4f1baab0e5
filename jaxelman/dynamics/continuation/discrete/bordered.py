"""The linear system of a cycle with free parameters, `v[k+1] = J[k] v[k] + G[k] y`, with borders.

Condensation expresses every v[k] by the two ends and y, which leaves one small relation
`F v[N] = E v[0] + H y`. The multipliers are the eigenvalues of the pencil (E, F), and the system
is closed with any twist `v[N] = μ v[0]`. No matrix that is singular at a fold is ever inverted.

Where the products of the Jacobians stay small, they are the condensation, and F = I. Otherwise we
eliminate orthogonally, as Wright (1992) does. That keeps the multipliers near the unit circle
accurate however large the others are. `orbits/cyclic.py` eliminates likewise, for one forcing and
no twist.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, DTypeLike, Float, Inexact

from ....batching.linalg import diagonal, flip_last_row, identity, matmul, solve, triangularize
from ...system import Lanes, Matrix

Steps = Float[Array, "period n _ #lanes"]  # a matrix for each step
# For one matrix of up to this size, a library call costs more than the product.
_MOST_SUMMED = 10


def most_growth(dtype: DTypeLike) -> float:
    """The largest product of Jacobians that leaves three fifths of the digits."""
    return float(np.finfo(dtype).eps) ** -0.4


class Condensed(NamedTuple):
    """The whole cycle by its two ends and y, and the relation between those.

    v[k] = response[k] @ (v[0], y) + from_last[k] @ v[N]
    last @ v[N] = relation @ (v[0], y)
    """

    response: Steps
    from_last: Steps | None
    relation: Matrix
    last: Matrix

    @property
    def growth(self) -> Lanes:
        """The norm of all the products together. It says nothing after orthogonal elimination."""
        n = len(self.last)
        squares = jnp.square(self.response).sum(0) + jnp.square(self.relation)
        return jnp.sqrt(squares[:, :n].sum((0, 1)) / n)

    def closed(
        self, twist: Inexact[Array, " #lanes"] | float
    ) -> tuple[Inexact[Array, "n _ #lanes"], Inexact[Array, "period n _ #lanes"]]:
        """With `v[N] = twist * v[0]`: a matrix that sends (v[0], y) to zero, and the response."""
        others = (0, self.relation.shape[1] - len(self.last))
        matrix = self.relation - twist * jnp.pad(self.last, ((0, 0), others, (0, 0)))
        if self.from_last is None:
            return matrix, self.response
        from_last = jnp.pad(self.from_last, ((0, 0), (0, 0), others, (0, 0)))
        return matrix, self.response + twist * from_last


def condense(jacobians: Steps, forcing: Steps, orthogonal: bool | None) -> Condensed:
    """By products, or orthogonally. With None both are compiled, and the growth decides."""
    if orthogonal is None:
        plain = condense(jacobians, forcing, False)
        return jax.lax.cond(
            jnp.all(plain.growth <= most_growth(jacobians.dtype)),
            lambda: plain._replace(from_last=jnp.zeros_like(jacobians)),
            lambda: condense(jacobians, forcing, True),
        )
    n, others = forcing.shape[1:3]
    eye = identity(n, jacobians)
    opening = jnp.pad(eye, ((0, 0), (0, others), (0, 0)))
    forcing = jnp.pad(forcing, ((0, 0), (0, 0), (n, 0), (0, 0)))
    if not orthogonal:

        def multiply(product: Matrix, at: tuple[Matrix, Matrix]) -> tuple[Matrix, Matrix]:
            if n <= _MOST_SUMMED and product.shape[-1] == 1:
                return (at[0][:, :, None] * product).sum(1) + at[1], product
            return matmul(at[0], product) + at[1], product

        relation, response = jax.lax.scan(multiply, opening, (jacobians, forcing))
        return Condensed(response, None, relation, eye)

    def eliminate(front: Matrix, at: tuple[Matrix, Matrix]) -> tuple[Matrix, Matrix]:
        """The columns stand for v[k], v[k + 1], v[0] and y."""
        known = jnp.concatenate([front[:, :n], jnp.zeros_like(eye), front[:, n:]], 1)
        rows = triangularize(jnp.concatenate([known, jnp.concatenate([-at[0], eye, -at[1]], 1)]), n)
        # This keeps det F positive, so that det(F - E) has the sign of det(I - monodromy).
        front = flip_last_row(rows[n:, n:], jnp.sign(diagonal(rows[:n, :n])).prod(0) < 0)
        return front, -solve(rows[:n, :n], rows[:n, n:])

    def substitute(following: Matrix, rows: Matrix) -> tuple[Matrix, Matrix]:
        """The columns stand for v[N], v[0] and y."""
        vector = matmul(rows[:, :n], following) + jnp.pad(rows[:, n:], ((0, 0), (n, 0), (0, 0)))
        return vector, vector

    front, rows = jax.lax.scan(eliminate, jnp.concatenate([eye, -opening], 1), (jacobians, forcing))
    closing = jnp.concatenate([eye, jnp.zeros_like(opening)], 1)
    vectors = jax.lax.scan(substitute, closing, rows, reverse=True)[1]
    return Condensed(vectors[:, :, n:], vectors[:, :, :n], -front[:, n:], front[:, :n])


def solve_bordered(
    condensed: Condensed,
    borders: Float[Array, "q size #lanes"],
    right: Float[Array, "q p #lanes"],
) -> Float[Array, "size p #lanes"]:
    """Solve for a periodic v and q parameters, as flat vectors, with `borders @ them = right`.

    The forcing's first q columns are those of the parameters. Its last one is a given forcing,
    which only the first solution has.
    """
    q, count, lanes = right.shape
    # A twist of just over 1 keeps the matrix regular exactly at a branch point.
    matrix, response = condensed.closed(1 + 2 * float(jnp.finfo(right.dtype).eps))
    n = len(matrix)
    own = jnp.eye(q, n + q + 1, n, dtype=right.dtype)[..., None]
    whole = response.reshape(-1, n + q + 1, lanes)
    if lanes == 1:
        rows = matmul(borders[:, :-q], whole)
    else:
        rows = (borders[:, :-q, None] * whole).sum(1)
    rows = jnp.concatenate([matrix, rows + matmul(borders[:, -q:], own)])
    forced = jnp.eye(1, count, dtype=right.dtype)[..., None]
    right = jnp.pad(right, ((n, 0), (0, 0), (0, 0))) - rows[:, -1:] * forced
    if lanes > 1:  # across lanes `solve` does not pivot
        rotated = triangularize(jnp.concatenate([rows[:, :-1], right], 1), n + q)
        unknowns = solve(rotated[:, : n + q], rotated[:, n + q :])
    else:
        unknowns = solve(rows[:, :-1], right)
    columns = jnp.concatenate([unknowns, jnp.broadcast_to(forced, (1, count, lanes))])
    return jnp.concatenate([matmul(whole, columns), unknowns[n:]])
