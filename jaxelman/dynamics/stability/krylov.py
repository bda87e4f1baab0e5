"""The leading Floquet exponent of a tile of orbits, and Newton steps, with no monodromy matrix.

Arnoldi's method (1951) builds an orthonormal basis V of `v, M v, M² v, ...` from a few tangent runs
around the orbit, with `M V ≈ V H`. The small matrix H has the leading eigenvalues of M. Its
spectral radius comes from repeated squaring, as an eigenvalue routine would take one matrix at a
time. The same basis solves `(I - M) x = r` approximately, which is the full orthogonalisation
method.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ...batching.linalg import identity, log_spectral_radius, matvec, solve, triangularize
from ...batching.tiles import where_lanes
from ..system import Lanes, Mask, PeriodicSystem, State

# The error allowed in an exponent: an eighth of it, so that its sign is sure, within these limits.
_LEAST_ERROR, _MOST_ERROR = 1e-6, 1e-4
# H is raised to a power that spans this many steps, which leaves an error of about `_LEAST_ERROR`.
_POWER_STEPS = 2**22
_WHOLE_SPACE = 5  # up to this many states, a basis of them all costs no more than a restart
# Over a longer period the multipliers lie further apart, so fewer vectors than this suffice.
_VECTORS_FOR_ONE_STEP = 24
_NEWTON_VECTORS = 12  # Newton's method is used where a few slow directions hold up a run


class Monodromy(NamedTuple):
    """The derivative of `multiple` periods from `state`, with each entry in its own unit."""

    system: PeriodicSystem
    state: State
    multiple: Int[Array, " lanes"]
    units: State
    kept: State | None = None  # see `structure.survey`

    def apply(self, vector: State) -> tuple[State, Lanes]:
        """The matrix times `vector`, as a direction and the logarithm of a factor."""

        def period(count: Array, old: tuple) -> tuple:
            state, tangent, total = old
            state, tangent, growth = self.system.stretch(state, tangent, self.kept)
            new = state, tangent, total + growth
            return where_lanes(count < self.multiple, new, old)

        start = self.state, vector * self.units, jnp.zeros_like(self.state[0])
        _, tangent, growth = jax.lax.fori_loop(0, self.multiple.max(), period, start)
        tangent = tangent / self.units
        # Dividing by the largest entry first keeps the squares from overflowing.
        largest = abs(tangent).max(0)
        return tangent / jnp.where(largest > 0, largest, 1), growth + jnp.log(largest)

    def leading_exponent(self, vector: State) -> tuple[Lanes, State, Mask]:
        """One Arnoldi pass from `vector`.

        Returns:
            The exponent per step, a vector for another pass, and where none is needed.
        """
        n, period = len(vector), self.system.period
        size = min(n, max(_WHOLE_SPACE - 1, math.ceil(_VECTORS_FOR_ONE_STEP / math.sqrt(period))))
        size = n if n <= _WHOLE_SPACE else size
        basis, columns, logs = self._arnoldi(vector, size)
        top = logs.max(0)
        hessenberg = columns.swapaxes(0, 1) * jnp.exp(logs - jnp.where(jnp.isfinite(top), top, 0))
        squarings = max(4, math.ceil(math.log2(_POWER_STEPS / period)))
        log_radius, power = log_spectral_radius(hessenberg[:-1], squarings)
        steps = self.multiple * period
        exponent = (top + log_radius) / steps
        if size == n:
            return exponent, vector, jnp.ones(exponent.shape, bool)
        ritz = _normalised(power[:, 0])[0]
        residual = abs(hessenberg[-1, -1] * ritz[-1])
        error = jnp.clip(abs(exponent) / 8, _LEAST_ERROR, _MOST_ERROR)
        allowed = jnp.minimum(error * steps, 0.1) * jnp.exp(log_radius)
        return exponent, matvec(basis.swapaxes(0, 1), ritz), ~(residual > allowed)

    def newton_step(self, defect: State) -> State:
        """The x with `(I - M) x = defect`, in the state's own units."""
        size, scaled = min(len(defect), _NEWTON_VECTORS), defect / self.units
        basis, columns, logs = self._arnoldi(scaled, size)
        hessenberg = (columns.swapaxes(0, 1) * jnp.exp(logs))[:-1]
        eye = identity(size, defect)
        right = eye[:, :1] * _normalised(scaled)[1]
        rows = triangularize(jnp.concatenate([eye - hessenberg, right], 1), size)
        weights = solve(rows[:, :size], rows[:, size:])[:, 0]
        return matvec(basis.swapaxes(0, 1), weights) * self.units

    def _arnoldi(
        self, vector: State, size: int
    ) -> tuple[
        Float[Array, "size n lanes"], Float[Array, "size _ lanes"], Float[Array, "size lanes"]
    ]:
        """The Krylov basis, and the images of its vectors in it, each with a logarithmic scale."""
        noise = jnp.finfo(vector.dtype).eps ** (2 / 3)
        rows = jnp.arange(size + 1)[:, None]

        def extend(carry: tuple[Array, State], j: Array) -> tuple[tuple, tuple]:
            basis, vector = carry
            basis = basis.at[j].set(vector)
            rest, log = self.apply(vector)
            overlaps = jnp.zeros_like(basis[:, 0])
            for _ in range(2):  # near a multiplier of 1, one pass of Gram-Schmidt cancels too much
                more = matvec(basis, rest)
                overlaps, rest = overlaps + more, rest - matvec(basis.swapaxes(0, 1), more)
            vector, length = _normalised(rest)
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
