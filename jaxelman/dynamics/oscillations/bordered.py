"""Solve the linearised equations of a curve, with a few more unknowns and as many more rows.

A small system is factorised. A large one goes to GMRES (Saad and Schultz 1986), preconditioned by
the network whose slopes are the averages over the curve, in which the harmonics do not mix.

On a map's self-sustained curve a change along the curve does not fade, so GMRES would need a step
for each node. The preconditioner solves for that part too, which is one division for each harmonic,
as in the parameterisation method (Haro and others 2016).
"""

import functools
import math
from collections.abc import Callable

import numpy as np
import scipy.linalg
from jaxtyping import Complex, Float

from ...batching.hardware.threads import stop_if_cancelled
from .collocation import Linearisation, Nodes

Vector = Float[np.ndarray, " size"]
Borders = Float[np.ndarray, "borders nodes n"]
Extras = Float[np.ndarray, " borders"]

# Up to here a factorisation takes less time than the steps of GMRES.
_MOST_FACTORISED = 160
_MOST_STEPS, _MOST_BASIS_ENTRIES = 1000, 2**26
# The preconditioner stays this far from singular, so that it leaves GMRES enough digits.
_LEAST_DIVISOR = 1e-4


class BorderedSystem:
    """`[[L, columns], [rows, corner]]`, where L is a `Linearisation`.

    Args:
        linear: L.
        columns: The residual's derivative by each further unknown.
        rows: Each further equation's derivative by the states at the nodes.
        corner: Their derivatives by the further unknowns. The default is zero.
    """

    def __init__(
        self,
        linear: Linearisation,
        columns: Borders,
        rows: Borders,
        corner: Float[np.ndarray, "borders borders"] | None = None,
    ):
        self.linear, self.units, self.shape = linear, linear.units, linear.states.shape
        self.count = count = math.prod(self.shape)
        # In units, and with borders of length 1, all entries are of one size.
        columns = (np.reshape(columns, (-1, *self.shape)) / self.units).reshape(-1, count)
        rows = (np.reshape(rows, (-1, *self.shape)) * self.units).reshape(-1, count)
        corner = np.zeros((len(rows), len(rows))) if corner is None else corner
        column_scales = _reciprocal_lengths(columns)
        row_scales = _reciprocal_lengths(np.hstack([rows, corner * column_scales]))
        self.columns, self.rows = columns * column_scales[:, None], rows * row_scales[:, None]
        self.corner = row_scales[:, None] * corner * column_scales
        all_units = np.tile(self.units, self.shape[0])
        self.unknown_scales = np.concatenate([all_units, column_scales])
        self.equation_scales = np.concatenate([1 / all_units, row_scales])

    def solve(
        self, right: Nodes, extra: Extras, tolerance: float, transposed: bool = False
    ) -> tuple[Nodes, Extras]:
        """The solution, to this relative residual. It is not finite if the system is singular."""
        scales = self.equation_scales, self.unknown_scales
        before, after = scales[::-1] if transposed else scales
        vector = before * np.concatenate([right.ravel(), extra])
        if self.count <= _MOST_FACTORISED:
            vector = scipy.linalg.lapack.dgetrs(*self._factors, vector, trans=transposed)[0]  # pyright: ignore
        else:
            apply = functools.partial(self._apply, transposed)
            vector = gmres(
                apply, functools.partial(self._precondition, transposed), vector, tolerance
            )
        vector = after * vector
        return vector[: self.count].reshape(self.shape), vector[self.count :]

    @functools.cached_property
    def _factors(self) -> tuple[np.ndarray, np.ndarray]:
        images = self._inner(False, np.eye(self.count).reshape(-1, *self.shape))
        blocks = [[images.reshape(self.count, -1).T, self.columns.T], [self.rows, self.corner]]
        return scipy.linalg.lapack.dgetrf(np.block(blocks))[:2]  # pyright: ignore

    def _inner(self, transposed: bool, changes: Nodes) -> Nodes:
        if transposed:
            return self.linear.apply_transposed(changes / self.units) * self.units
        return self.linear.apply(changes * self.units) / self.units

    def _apply(self, transposed: bool, vector: Vector) -> Vector:
        columns, rows = (self.rows, self.columns) if transposed else (self.columns, self.rows)
        corner = self.corner.T if transposed else self.corner
        states, extra = vector[: self.count], vector[self.count :]
        inner = self._inner(transposed, states.reshape(self.shape)).ravel()
        return np.concatenate([inner + extra @ columns, rows @ states + corner @ extra])

    def _precondition(self, transposed: bool, vector: Vector) -> Vector:
        right, collocation = vector[: self.count].reshape(self.shape), self.linear.collocation
        first, second = self._solve_averaged, self._solve_along_curve
        if collocation.is_forced or collocation.coupling is not None:
            changes = first(transposed, right)
        else:
            first, second = (second, first) if transposed else (first, second)
            changes = first(transposed, right)
            changes += second(transposed, right - self._inner(transposed, changes))
        return np.concatenate([changes.ravel(), vector[self.count :]])

    @functools.cached_property
    def _averaged_inverses(self) -> Complex[np.ndarray, "harmonics n n"]:
        linear, eye = self.linear, np.eye(self.shape[1])
        (own, links), slopes = linear.symbols, linear.slopes.mean(0)
        matrices = own[..., None] * eye - (slopes if links is None else links * slopes)
        matrices *= linear.smoothing[..., None] * self.units / self.units[:, None]
        return np.linalg.inv(matrices + _LEAST_DIVISOR * eye)

    def _solve_averaged(self, transposed: bool, right: Nodes) -> Nodes:
        inverses, right = self._averaged_inverses, np.fft.rfft(right, axis=0)
        if transposed:
            solved = (right[:, None].conj() @ inverses)[:, 0].conj()
        else:
            solved = (inverses @ right[..., None])[..., 0]
        return np.fft.irfft(solved, self.shape[0], axis=0)

    @functools.cached_property
    def _along_curve(self) -> tuple[Nodes, Nodes, Complex[np.ndarray, " harmonics"]]:
        """The tangents, what reads off a residual's part along the next ones, and its factors."""
        velocity = self.linear.curve.velocity()
        tangents, following = velocity.nodes / self.units, velocity.shifted(1).nodes / self.units
        divisors = self.linear.symbols.own[:, 0] - 1
        factors = divisors.conj() / (np.square(abs(divisors)) + _LEAST_DIVISOR**2)
        return tangents, following / np.square(following).sum(1, keepdims=True), factors

    def _solve_along_curve(self, transposed: bool, right: Nodes) -> Nodes:
        written, read, factors = self._along_curve
        if transposed:
            written, read, factors = read, written, factors.conj()
        shares = np.fft.irfft(factors * np.fft.rfft((read * right).sum(1)), len(right))
        return shares[:, None] * written


def _reciprocal_lengths(vectors: Float[np.ndarray, "count _"]) -> Float[np.ndarray, " count"]:
    lengths = np.linalg.norm(vectors, axis=1)
    return 1 / np.where(lengths > 0, lengths, 1)


def gmres(
    apply: Callable[[Vector], Vector],
    precondition: Callable[[Vector], Vector],
    right: Vector,
    tolerance: float,
) -> Vector:
    """Solve `apply(x) = right` with no restarts, or return NaN.

    SciPy's own routine orthogonalises against one vector at a time, in Python.
    """
    length = np.linalg.norm(right)
    if not length > 0:
        return right
    most = min(len(right), _MOST_STEPS, _MOST_BASIS_ENTRIES // len(right))
    basis, hessenberg = np.empty((most + 1, len(right))), np.zeros((most, most + 1))
    # The vector that the Hessenberg matrix sends to zero from the left. The residual's norm is one
    # over its length.
    null = np.ones(most + 1)
    basis[0] = right / length
    for step in range(1, most + 1):
        stop_if_cancelled()
        vector, known, column = (
            apply(precondition(basis[step - 1])),
            basis[:step],
            hessenberg[step - 1],
        )
        for _ in range(2):  # one pass of Gram-Schmidt cancels too much
            overlaps = known @ vector
            column[:step] += overlaps
            vector -= overlaps @ known
        column[step] = np.linalg.norm(vector)
        if not np.isfinite(column[step]):
            break
        null[step] = -(null[:step] @ column[:step]) / max(column[step], 1e-100)
        if np.linalg.norm(null[: step + 1]) * tolerance >= 1:
            orthogonal, triangle = np.linalg.qr(hessenberg[:step, : step + 1].T)
            weights = scipy.linalg.solve_triangular(triangle, orthogonal[0], check_finite=False)
            return length * precondition(weights @ known)
        basis[step] = vector / max(column[step], 1e-100)
    return np.full_like(right, np.nan)
