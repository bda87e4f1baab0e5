"""Proved facts about matrices: the M-matrix test, spectral radii, definiteness and norms.

Floating point only proposes a witness. The inequality that it must meet is rounded outward. For a
nonnegative G, positive weights w with `G w <= q w` show that ρ(G) <= q (Collatz and Wielandt).
Definiteness is shown by a Cholesky factorisation with a shifted diagonal (Rump, "Verification of
positive definiteness", 2006).
"""

import numpy as np
import scipy.linalg
from jaxtyping import Bool, Float, Inexact
from scipy.sparse.csgraph import connected_components

from .arithmetic import (
    EPSILON,
    TINY,
    Flags,
    Floats,
    Interval,
    above,
    down,
    length_above,
    product_above,
)

Matrices = Inexact[np.ndarray, "*batch n n"]

# Witnesses with entries beyond this leave the M-matrix test a margin near rounding.
_BADLY_SCALED = 1e9
# Noda's iteration converges quadratically, after a slow start on badly scaled matrices.
_NODA_STEPS = 60
# Squares of norms beyond this may overflow.
_LARGEST_NORM = 1e100
# LAPACK's general inverse is quicker than halving on smaller blocks.
_LEAST_BLOCK = 16


def strong_components(links: Bool[np.ndarray, "n n"]) -> list[np.ndarray]:
    """The indices in each set of nodes that all reach one another."""
    count, labels = connected_components(links, connection="strong")
    return [np.flatnonzero(labels == label) for label in range(count)]


def approximate_solve(matrices: Matrices, right: np.ndarray) -> np.ndarray:
    """`numpy.linalg.solve`, with NaN for each singular matrix in place of an error."""
    try:
        return np.linalg.solve(matrices, right)
    except np.linalg.LinAlgError:
        singular = np.linalg.slogdet(matrices).sign == 0
        identity = np.eye(matrices.shape[-1])
        solution = np.linalg.solve(np.where(singular[..., None, None], identity, matrices), right)
        solution[singular] = np.nan
        return solution


def approximate_inverse(matrices: Matrices) -> Matrices:
    """`numpy.linalg.inv`, with NaN for each singular matrix."""
    return approximate_solve(matrices, np.eye(matrices.shape[-1]))


def block_diagonal(blocks: Interval | np.ndarray) -> Interval:
    """The matrix with this stack of matrices along its diagonal."""
    return Interval.of(blocks).rearranged(lambda end: np.asarray(scipy.linalg.block_diag(*end)))


def growth_bound(gains: Matrices, weights: Float[np.ndarray, "*batch n"]) -> Floats:
    """A number q with `gains @ weights <= q * weights`, for nonnegative `gains`.

    It bounds their spectral radius. It is infinite for unfit weights.
    """
    ratios = above(product_above(gains, weights[..., None])[..., 0] / weights, 1)
    return np.where((weights > 0) & (ratios >= 0), ratios, np.inf).max(-1, initial=0)


def m_matrix_test(gains: Matrices) -> tuple[Flags, Float[np.ndarray, "*batch n"]]:
    """Whether `I - gains` is proved a nonsingular M-matrix, for nonnegative `gains`.

    Returns:
        The verdict, and positive weights that `gains` shrinks where it is true.
    """
    identity, ones = np.eye(gains.shape[-1]), np.ones(gains.shape[-1])
    weights = approximate_solve(identity - gains, ones)
    proved = growth_bound(gains, weights) < 1
    if np.any(~proved & (abs(weights).max(-1, initial=0) > _BADLY_SCALED)):
        # Weights of very different sizes leave a margin below rounding. Solve again in their scale.
        scaled = gains * abs(weights[..., None, :] / weights[..., None])
        second = abs(weights) * approximate_solve(identity - scaled, ones)
        weights = np.where(proved[..., None], weights, second)
        proved = growth_bound(gains, weights) < 1
    return proved, weights


def spectral_radius_bound(gains: Matrices) -> Floats:
    """A tight upper bound on the spectral radius of nonnegative matrices."""
    links = (gains != 0).any(tuple(range(gains.ndim - 2)))
    bound = np.diagonal(gains, axis1=-2, axis2=-1).max(-1, initial=0)
    for part in strong_components(links):
        if len(part) > 1:
            block = gains[..., part[:, None], part]
            bound = np.maximum(bound, growth_bound(block, perron_vector(block)))
    return np.where(np.isnan(bound), np.inf, bound)


def perron_vector(gains: Matrices) -> Float[np.ndarray, "*batch n"]:
    """Approximate the positive eigenvector by Noda's inverse iteration."""
    weights, identity = np.ones(gains.shape[:-1]), np.eye(gains.shape[-1])
    previous = np.inf
    for _ in range(_NODA_STEPS):
        scaled = gains * weights[..., None, :] / weights[..., None]
        radius = scaled.sum(-1).max(-1)[..., None, None] + TINY
        if not np.any(radius < previous * (1 - 1e-14)):
            break
        previous = radius
        # The shift lies just above the radius, so the inverse is positive.
        shifted = (1 + 1e-12) * identity - scaled / radius
        weights = weights * approximate_solve(shifted, np.ones(len(identity)))
        weights = np.maximum(weights / weights.max(-1, keepdims=True), 1e-100)
    return weights


def solve_stein(matrix: Matrices, constant: Matrices, doublings: int) -> Matrices:
    """Approximate the P with `P = constant + Mᴴ P M` by Smith's method, which squares M.

    Each of the `doublings` doubles the number of terms in `Σ (Mᴴ)^k constant M^k`.
    """
    form, power = constant, matrix
    for _ in range(doublings):
        if not abs(power).max() > 1e-12:  # later terms are below rounding
            break
        form, power = form + power.conj().mT @ form @ power, power @ power
    return form


def cholesky_slack(terms: int, neighbours: int) -> float:
    """The share of its diagonal that a matrix must spare for Cholesky to prove it definite.

    A factorisation that runs to its end is exact for a matrix that differs in entry (i, j) by at
    most `(terms + 1) u √(a_ii a_jj)`, to first order (Demmel; u is `EPSILON / 2`). Here `terms` is
    the longest inner product and `neighbours` the most entries in a row.
    """
    return (terms + 8) * neighbours * EPSILON


def is_positive_definite(matrices: Interval) -> bool:
    """Whether every symmetric matrix within these intervals is proved positive definite."""
    size = matrices.shape[-1]
    centre = np.tril(matrices.centre) + np.tril(matrices.centre, -1).mT
    diagonal = np.diagonal(centre, axis1=-2, axis2=-1)
    if not np.all(diagonal > TINY):
        return False
    # Gershgorin's bound on the uncertain part, in the scale of the diagonal.
    radius, scale = matrices.distance_from(centre), np.sqrt(diagonal)
    spread = product_above(np.maximum(radius, radius.mT), 1 / scale[..., None])[..., 0] * scale
    shift = above(spread + cholesky_slack(size, size) * diagonal, 4)
    shifted = centre - shift[..., None] * np.eye(size)
    try:
        return bool(np.isfinite(np.linalg.cholesky(shifted)).all())
    except np.linalg.LinAlgError:
        return False


def norm_bound(matrices: Interval) -> Floats:
    """A tight upper bound on the 2-norm of every matrix within these intervals."""
    crude = length_above(matrices.magnitude, (-2, -1))
    if not np.all(crude < _LARGEST_NORM):
        return np.where(crude >= 0, crude, np.inf)
    centre = Interval.of(matrices.centre)
    gram, size = centre.mT @ centre, max(matrices.shape[-2:])
    # Just enough above the largest eigenvalue for the test of definiteness to pass.
    largest = np.linalg.eigvalsh(gram.centre)[..., -1]
    square = largest * (1 + 8 * cholesky_slack(size, size)) + 1 / _LARGEST_NORM
    if not is_positive_definite(square[..., None, None] * np.eye(gram.shape[-1]) - gram):
        return crude
    return above(np.sqrt(square) + length_above(matrices.radius, (-2, -1)), 2)


def product_norm_bound(*factors: np.ndarray) -> Floats:
    """An upper bound on the 2-norm of a product M of nonnegative matrices, without forming it.

    It is the bound of Collatz and Wielandt for `Mᵀ M`, after a step of the power method.
    """

    def apply(weights: np.ndarray) -> np.ndarray:
        for factor in [*factors[::-1], *(factor.mT for factor in factors)]:
            weights = product_above(factor, weights)
        return weights

    weights = apply(np.ones((factors[-1].shape[-1], 1)))
    weights = np.maximum(weights / weights.max(-2, keepdims=True), 1 / _LARGEST_NORM)
    return above(np.sqrt((apply(weights) / weights).max((-2, -1))), 2)


def gram_bound(matrices: np.ndarray) -> np.ndarray:
    """An upper bound on `|Mᵀ M|`, entry by entry."""
    lengths = length_above(matrices, -2)
    rounding = ((matrices.shape[-2] + 2) * EPSILON * lengths)[..., None] * lengths[..., None, :]
    return above(abs(matrices.mT @ matrices) + rounding, 3)


def lengths_within(gram: np.ndarray, radii: np.ndarray) -> Floats:
    """Bound `|M x|` for all x with `|x| <= r` in each entry, for each column r of `radii`.

    `gram` is the `gram_bound` of M.
    """
    largest = radii.max(-2, keepdims=True) + TINY  # so that small squares do not underflow
    shares = above(radii / largest, 1)
    squares = above((shares * (gram @ shares)).sum(-2), 2 * gram.shape[-1] + 1)
    return above(np.sqrt(squares) * largest[..., 0, :], 2)


def triangular_inverse(upper: Matrices) -> Matrices:
    """Approximate the inverses of upper triangular matrices, by halves."""
    half = upper.shape[-1] // 2
    if half < _LEAST_BLOCK:
        return approximate_inverse(upper)
    inverse = np.zeros_like(upper)
    first = inverse[..., :half, :half] = triangular_inverse(upper[..., :half, :half])
    last = inverse[..., half:, half:] = triangular_inverse(upper[..., half:, half:])
    inverse[..., :half, half:] = -(first @ upper[..., :half, half:]) @ last
    return inverse


def solution_bound(
    gains: Float[np.ndarray, "n n"], forcing: Float[np.ndarray, " n"]
) -> Float[np.ndarray, " n"]:
    """Bound any nonnegative x with `x <= gains @ x + forcing`."""
    holds, weights = m_matrix_test(gains)
    if not holds:
        return np.full(len(forcing), np.inf)
    return above((forcing / weights).max() / down(1 - growth_bound(gains, weights)) * weights, 3)
