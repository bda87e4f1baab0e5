"""Eigenvalues and eigenvectors of a batch of small real matrices, on any device.

A GPU's library takes one matrix at a time, or sends it to the host. So there a batch gets the QR
algorithm in plain array operations, which `vmap` runs for all matrices at once: balance, reduce to
Hessenberg form, and chase bulges with Wilkinson's shift until the matrix is triangular. See Golub
and Van Loan, Matrix Computations, chapter 7. We use single shifts in complex arithmetic, which need
no special cases, and sweep over all unreduced blocks in one pass.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Complex, Float

from ...batching.linalg import each_matrix, prefers_library
from ...core.contexts import standard_modes
from .structure import balance, reachable

Square = Complex[Array, "n n"]

_MOST_SWEEPS = 30  # for each eigenvalue, which takes two or three
# A symmetry can stall the shifts. After this many sweeps with no new eigenvalue, one is disturbed.
_PATIENCE, _DISTURBANCE = 10, 0.75 + 0.5j


class Eigensystem(NamedTuple):
    """The vectors are columns of any length. In a tile each array has a last axis of lanes."""

    values: Complex[Array, "n *lanes"]
    left: Complex[Array, "n n *lanes"]
    right: Complex[Array, "n n *lanes"]


def eigensystem(matrix: Float[Array, "n n"], with_left: bool = True) -> Eigensystem:
    """That of one matrix, or under `vmap` of each. If not `with_left`, `left` has no meaning."""

    def by_library(matrix: Array) -> Eigensystem:
        values, *vectors = jax.lax.linalg.eig(matrix, compute_left_eigenvectors=with_left)
        return Eigensystem(values, vectors[0], vectors[-1])

    if prefers_library(len(matrix)):
        return by_library(matrix)
    alone = jax.custom_batching.custom_vmap(by_library)

    @alone.def_vmap
    def _(size: int, in_batched: list, matrices: Array) -> tuple[Eigensystem, Eigensystem]:
        return jax.vmap(_by_qr)(matrices), Eigensystem._make([True] * 3)

    return alone(matrix)


def eigenvalues(matrix: Float[Array, "n n"]) -> Complex[Array, " n"]:
    """The values of `eigensystem`."""
    if prefers_library(len(matrix)):
        return jnp.linalg.eigvals(matrix)
    return eigensystem(matrix, with_left=False).values


def eigensystems(tile: Float[Array, "n n lanes"]) -> Eigensystem:
    """The values and the right vectors in each lane."""
    if prefers_library(len(tile)) or tile.shape[-1] == 1:
        return each_matrix(lambda matrix: eigensystem(matrix, with_left=False), tile)
    return jax.vmap(_by_qr, -1, -1)(tile)


@standard_modes
def _by_qr(matrix: Float[Array, "n n"]) -> Eigensystem:
    order, same_loop = _block_triangular_order(matrix != 0)
    units = balance(jnp.where(same_loop, abs(matrix), 0)[..., None])[:, 0]
    balanced = (matrix * units / units[:, None])[order][:, order]
    size = jnp.maximum(abs(balanced).max(), jnp.finfo(matrix.dtype).tiny)
    triangle, basis = _schur(balanced / size)
    basis = basis[jnp.argsort(order)]
    right = basis @ _triangular_vectors(triangle)
    left = basis @ _triangular_vectors(triangle.conj().T[::-1, ::-1])[::-1, ::-1]
    values = _as_of_a_real_matrix(jnp.diagonal(triangle)) * size
    return Eigensystem(values, left / units[:, None], right * units[:, None])


def _block_triangular_order(links: Bool[Array, "n n"]) -> tuple[Array, Bool[Array, "n n"]]:
    """An order with no link below the diagonal blocks, and which entries share a block.

    Every later step keeps those zeros, so no block's rounding reaches another's eigenvalues.
    """
    reaches = reachable(links[..., None])[..., 0] | jnp.eye(len(links), dtype=bool)
    same_loop = reaches & reaches.T
    return jnp.lexsort((same_loop.argmax(1), -reaches.sum(1))), same_loop


def _schur(matrix: Float[Array, "n n"]) -> tuple[Square, Square]:
    """A triangular T and a unitary Q with `matrix = Q T Qᴴ`."""
    n = len(matrix)
    # Q lies below the matrix, so that one operation on columns serves both.
    both = _hessenberg(jnp.concatenate([matrix, jnp.eye(n, dtype=matrix.dtype)])) + 0j

    def sweep(carry: tuple) -> tuple:
        both, coupled, sweeps, stalls = carry
        both = _qr_sweep(both, coupled, stalls % _PATIENCE == _PATIENCE - 1)
        still = coupled & _coupled(both[:n])
        return both, still, sweeps + 1, jnp.where((still == coupled).all(), stalls + 1, 0)

    def unfinished(carry: tuple) -> Array:
        _, coupled, sweeps, _ = carry
        return coupled.any() & (sweeps < _MOST_SWEEPS * n)

    if n > 1:
        both, coupled, *_ = jax.lax.while_loop(unfinished, sweep, (both, _coupled(both[:n]), 0, 0))
        both = jnp.where(coupled.any(), jnp.nan, both)
    return jnp.triu(both[:n]), both[n:]


def _hessenberg(both: Float[Array, "rows n"]) -> Float[Array, "rows n"]:
    """Householder reflections, which clear each column below its subdiagonal."""
    n = both.shape[1]
    rows = jnp.arange(n)

    def reflect(k: Array, both: Array) -> Array:
        column = jnp.where(rows > k, both[:n, k], 0)
        unit = _unit(column)
        normal = _unit(jnp.where(rows == k + 1, unit + jnp.copysign(1, unit), unit))
        normal = jnp.where((column != 0).any(), normal, 0)
        top = both[:n] - 2 * normal[:, None] * (normal[:, None] * both[:n]).sum(0)
        top = jnp.where((rows[:, None] > k + 1) & (rows == k), 0, top)
        both = jnp.concatenate([top, both[n:]])
        return both - 2 * (both * normal).sum(1, keepdims=True) * normal

    return jax.lax.fori_loop(0, n - 2, reflect, both)


def _unit(vector: Array) -> Array:
    """The direction of a vector, safe from underflow. A zero vector stays zero."""
    largest = abs(vector).max()
    vector = vector / jnp.where(largest > 0, largest, 1)
    return vector / jnp.maximum(jnp.linalg.norm(vector), 1)


def _coupled(hessenberg: Square) -> Bool[Array, " places"]:
    """Which entries of the subdiagonal are not yet negligible."""
    sizes, limits = abs(jnp.diagonal(hessenberg)), jnp.finfo(hessenberg.dtype)
    negligible = limits.eps * (sizes[:-1] + sizes[1:]) + limits.tiny / limits.eps
    return abs(jnp.diagonal(hessenberg, -1)) > negligible


def _qr_sweep(both: Array, coupled: Bool[Array, " places"], disturbed: Array) -> Array:
    """One implicit QR step on each unreduced block, as a Givens rotation for each pair of rows."""
    n = both.shape[1]
    columns, places = jnp.arange(n), jnp.arange(n - 1)
    is_last = ~jnp.append(coupled[1:], False)
    block_end = jax.lax.cummin(jnp.where(is_last, places, n), reverse=True)
    shifts = _wilkinson_shifts(both[:n], disturbed)[block_end]
    is_first = ~jnp.append(False, coupled[:-1])

    def rotate(both: Array, at: tuple[Array, ...]) -> tuple[Array, None]:
        k, is_coupled, is_first, shift = at
        rows = jax.lax.dynamic_slice_in_dim(both, k, 2)
        # The first rotation of a block makes a bulge, and each later one moves it down a row.
        aim = jnp.where(is_first, rows[:, k].at[0].add(-shift), rows[:, k - 1])
        c, s = _unit(aim)
        is_idle = ~is_coupled | (aim == 0).all()
        c, s = jnp.where(is_idle, 1, c), jnp.where(is_idle, 0, s)
        upper, lower = c.conj() * rows[0] + s.conj() * rows[1], c * rows[1] - s * rows[0]
        lower = jnp.where(columns < k + ~is_coupled, 0, lower)
        both = jax.lax.dynamic_update_slice_in_dim(both, jnp.stack([upper, lower]), k, 0)
        left, right = jax.lax.dynamic_slice_in_dim(both, k, 2, 1).T
        turned = jnp.stack([c * left + s * right, c.conj() * right - s.conj() * left], 1)
        return jax.lax.dynamic_update_slice_in_dim(both, turned, k, 1), None

    # A negligible entry must be zero before a rotation can spread it.
    is_dropped = (jnp.arange(2 * n)[:, None] == columns + 1) & ~jnp.append(coupled, True)
    both = jnp.where(is_dropped, 0, both)
    return jax.lax.scan(rotate, both, (places, coupled, is_first, shifts))[0]


def _wilkinson_shifts(hessenberg: Square, disturbed: Array) -> Complex[Array, " places"]:
    """For each 2 x 2 block on the diagonal, the eigenvalue that is nearer to its last entry."""
    main, above, below = (jnp.diagonal(hessenberg, k) for k in (0, 1, -1))
    half_gap, mean = (main[:-1] - main[1:]) / 2, jnp.sqrt(above) * jnp.sqrt(below)
    size = abs(half_gap) + abs(mean) + jnp.finfo(main.dtype).tiny
    half_gap, product = half_gap / size, jnp.square(mean / size)
    root = jnp.sqrt(jnp.square(half_gap) + product)
    larger = jnp.where((half_gap.conj() * root).real < 0, half_gap - root, half_gap + root)
    shift = main[1:] - size * product / jnp.where(larger == 0, 1, larger)
    return jnp.where(disturbed, main[1:] + _DISTURBANCE * abs(below), shift)


def _triangular_vectors(triangle: Square) -> Square:
    """The right eigenvectors of an upper triangular matrix, by back substitution."""
    n, values, limits = len(triangle), jnp.diagonal(triangle), jnp.finfo(triangle.dtype)
    least_gap = limits.eps * abs(values) + limits.tiny / limits.eps

    def substitute(vectors: Square, i: Array) -> tuple[Square, None]:
        gaps, is_later = values - values[i], jnp.arange(n) > i
        sums = (jnp.where(is_later, triangle[i], 0)[:, None] * vectors).sum(0)
        row = sums / jnp.where(abs(gaps) < least_gap, least_gap, gaps)
        return vectors.at[i].add(row) / jnp.maximum(abs(row), 1), None

    start = jnp.eye(n, dtype=triangle.dtype)
    return jax.lax.scan(substitute, start, jnp.arange(n), reverse=True)[0]


def _as_of_a_real_matrix(values: Complex[Array, " n"]) -> Complex[Array, " n"]:
    """Make each value exactly real, or exactly the conjugate of its partner."""
    partners = abs(values.conj()[:, None] - values).argmin(1)
    is_mutual = partners[partners] == jnp.arange(len(values))
    return jnp.where(is_mutual, (values + values[partners].conj()) / 2, values)
