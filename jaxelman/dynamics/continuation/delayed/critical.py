"""The defining systems of the bifurcations of equilibria, and their normal forms.

They are minimally extended systems (Govaerts, Numerical Methods for Bifurcations of Dynamical
Equilibria): beside `F = 0` stands one equation `w Δ(iω) v = 0`, which is complex at a Hopf point
and has ω = 0 otherwise. We take w and v from Δ's least singular value, and not from a bordered
matrix, which would be singular at the double roots of a symmetric network.

At a branch point, F's critical components vanish by a symmetry or along a trivial branch. In their
place, the state may not move along the critical modes.
"""

# pyright: reportAttributeAccessIssue=false
# NumPy's stubs deny `.real` and `.imag` to an array whose dtype they cannot infer.

from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Array, Bool, Float, Inexact

from .expansion import Expansion, Matrix, Root, Vector

KINDS = "fold", "branch_point", "hopf"
# Rounds of scaling the rows and columns, so that the neurons' units do not decide what is small.
_BALANCING_ROUNDS = 3
# Singular values within this factor of the least are copies of it.
_SAME_VALUE = 1.001


class CriticalBasis(NamedTuple):
    """Bases in which `left @ Δ @ right` is diagonal, with its least entry last.

    Attributes:
        left: Its rows are the left singular vectors.
        right: Its columns are the right ones.
        inverse: Of `right`.
        is_critical: Which entries are as small as the last.
    """

    left: Matrix
    right: Matrix
    inverse: Matrix
    is_critical: Bool[Array | np.ndarray, " n"]

    @classmethod
    def of(cls, here: Expansion, z: Root, rounding: float) -> Self:
        xp, at = here.xp, here.at
        sizes = abs(at.weights).sum(0) * abs(at.f[1]) + xp.diag(abs(at.decay) + abs(z))
        rows = columns = xp.ones_like(here.x)
        for _ in range(_BALANCING_ROUNDS):
            rows = 1 / xp.where((sums := sizes @ columns) > 0, sums, 1)
            columns = 1 / xp.where((sums := rows @ sizes) > 0, sums, 1)
        left, values, right = xp.linalg.svd(rows[:, None] * here.matrix(z) * columns)
        is_critical = values <= _SAME_VALUE * values[-1] + rounding ** (2 / 3)
        return cls(left.conj().T * rows, (right.conj() * columns).T, right / columns, is_critical)


def root_at(kind: str | None, frequency: float | Array) -> Root:
    """The critical root. It is real where it can be, and then so are the modes."""
    return 1j * frequency if kind == "hopf" else 0.0


def defining_system(
    kind: str, here: Expansion, z: Root, basis: CriticalBasis
) -> tuple[Float[Array | np.ndarray, " rows"], Float[Array | np.ndarray, "rows unknowns"]]:
    """The residual, and its Jacobian by x, by a Hopf point's frequency, and by the parameters."""
    xp, n, w, v = here.xp, len(here.x), basis.left[-1], basis.right[:, -1]
    velocity, slopes = here.velocity(), here.velocity_slopes()
    by_state, by_root, by_parameters = (w @ part for part in here.matrix_slopes(z, v))
    residual = equations(kind, basis, velocity, 0 * here.x, w @ here.matrix(z) @ v)
    if kind == "hopf":
        row = xp.concatenate([by_state, 1j * by_root[None], by_parameters])
        slopes = xp.concatenate([slopes[:, :n], 0 * slopes[:, :1], slopes[:, n:]], 1)
    else:
        row = xp.concatenate([by_state, by_parameters])
    return residual, equations(kind, basis, slopes, xp.eye(*slopes.shape, dtype=slopes.dtype), row)


def equations(
    kind: str,
    basis: CriticalBasis,
    velocity: Float[Array | np.ndarray, "n *columns"],
    displacement: Float[Array | np.ndarray, "n *columns"],
    least: Inexact[Array | np.ndarray, "*columns"] | complex,
) -> Float[Array | np.ndarray, "rows *columns"]:
    """The system's rows, from F, the state's displacement and `w Δ v`, or from their slopes."""
    xp = velocity.__array_namespace__()
    if kind == "branch_point":
        held, solved = basis.inverse @ displacement, basis.left @ velocity
        velocity = xp.where(basis.is_critical, held.T, solved.T).T
    parts = [least.real, least.imag] if kind == "hopf" else [least]
    return xp.concatenate([velocity, xp.stack(parts)])


def null_vectors(matrix: Matrix, basis: CriticalBasis, mode: Vector) -> tuple[Vector, Vector]:
    """The left and right null vectors that have `mode`'s critical components in this basis.

    They are smooth in the matrix, unlike singular vectors. `w @ matrix @ v` is zero just where
    they are null vectors, as it is the Schur complement of the other components.
    """
    xp, is_critical = matrix.__array_namespace__(), basis.is_critical
    inner, kept = basis.left @ matrix @ basis.right, xp.where(is_critical, basis.inverse @ mode, 0)
    identity = xp.eye(len(mode), dtype=inner.dtype)
    w = xp.linalg.solve(xp.where(is_critical[:, None], identity, inner.T), kept.conj())
    v = xp.linalg.solve(xp.where(is_critical[:, None], identity, inner), kept)
    return w @ basis.left, basis.right @ v


def cubic_coefficient(
    kind: str, here: Expansion, z: Root, w: Vector, v: Vector, rounding: float
) -> float | Array:
    """Re c in the normal form `a' = z a + c a |a|²`. It is 0 at a transcritical point.

    This is the projection method for delay equations (Diekmann, van Gils, Verduyn Lunel and
    Walther, Delay Equations, chapter X). With `w Δ'(z) v = 1` and entrywise products,

        h20 = Δ(2z)⁻¹ A(2z) f'' v²,    h11 = Δ(0)⁻¹ A(0) f'' |v|²,
        c = w A(z) (f''' v |v|² + f'' (v̄ h20 + 2 v h11)) / 2

    A pitchfork's coefficient is the same up to a positive factor.
    """
    xp, (_, first, second, third) = here.xp, here.at.f
    w = w / (w @ here.matrix_slopes(z, v)[1])
    received = w @ here.links(z)
    rate = abs(w) @ abs(here.at.weights).sum(0) @ abs(first * v)

    def response(root: Root, product: Vector) -> Vector:
        matrix = here.matrix(root)
        if kind == "branch_point":  # it is singular, and the part along the mode does not matter
            matrix += rate * xp.outer(w, v) / (w @ w)
        return xp.linalg.solve(matrix, here.links(root) @ (second * product))

    h20, h11 = response(2 * z, v * v), response(0.0, abs(v) ** 2)
    c = (received @ (third * v * abs(v) ** 2 + second * (v.conj() * h20 + 2 * v * h11))).real / 2
    if kind == "hopf":
        return c
    return xp.where((received @ (second * v * v)) ** 2 < rounding**0.5 * rate * abs(c), c, 0)
