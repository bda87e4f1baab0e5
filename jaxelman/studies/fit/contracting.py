"""Keep a network contracting while it trains, by a barrier on the inequality that `certify` checks.

A loop contracts at the rate if some weighting W gives `W M W⁻¹` a 2-norm below 1, where M is its
`loop_matrix` with the state's rows divided by the rate. W is trained along with the network.
By the Schur complement, that holds where `[[I, W M W⁻¹], [(W M W⁻¹)ᵀ, I]]` is positive definite, so
the loss gains the logarithmic barrier `-log det` of that matrix (Boyd and Vandenberghe, Convex
Optimization, 2004, chapter 11). Its weight stays fixed, where an interior-point method lowers it.
"""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jaxtyping import Array, ArrayLike, Float

from ...core.checks import float_dtype
from ...proofs.certify import certify
from ...proofs.contraction.weighted_norm import loop_matrix, search_weights
from ...proofs.step_form import Provable, host_form, require_provable, step_form
from ..optimise.sensitivity import Vector
from .units import has_editable_graph

# The strengths at which a start's loops are tried, until it lies inside the barrier.
_WEAKENINGS = 1.0, 0.997, 0.99, 0.97, *np.geomspace(0.9, 1e-6, 40)
# How far inside the rate a start must lie: with a diagonal weighting, and with a full one.
_DIAGONAL_MARGIN, _LINEAR_MARGIN = 1e-4, 1e-3


def check_rate(network: Provable, rate: float) -> None:
    """Raise unless weaker loops can bring the network to this rate."""
    require_provable("fit(contraction=...)", network)
    if not has_editable_graph(network):
        raise TypeError(
            f"fit(contraction=...) must be able to scale the recurrent weights, which it cannot in "
            f"a {type(network).__name__}; fit network.as_layered() instead"
        )
    activations = host_form(network).activations
    if reason := activations.missing_facts("slope_range"):
        raise ValueError(f"contraction is given, but {reason}")
    if not np.isfinite(activations.slope_bounds.magnitude).all():
        raise ValueError("contraction is given, but an activation has an unbounded slope")
    if not (leak := float(largest_factor(network))) < rate < 1:
        raise ValueError(
            f"contraction is {rate}, but it must lie below 1 and above {leak:g}, the largest "
            "context factor alpha or gamma"
        )


def largest_factor(network: Provable) -> Float[Array, ""]:
    """The largest alpha or gamma. No network contracts faster."""
    return jnp.array([0.0, *network.as_layered().alphas.values()]).max()


def weakened(network: Any, strength: ArrayLike) -> Provable:
    """Scale the gain of each loop by `strength` for each step of its delay.

    The network must pass `has_editable_graph`.
    """
    layered = network.as_layered()
    weights = {
        (source, target, delay): weight * strength**delay
        if any(source in core and target in core for core in layered.split.cores)
        else weight
        for (source, target, delay), weight in layered.weights.items()
    }
    return network.with_graph_arrays(weights, layered.biases)


def inside(network: Provable, rate: float) -> tuple[Provable, np.ndarray]:
    """Weaken the loops until the barrier is finite. Return the network and its weightings."""
    for strength in _WEAKENINGS:
        weaker = weakened(network, float(strength))
        found = [_weighting(loop, states, rate) for loop, states in _loops(weaker, np)]
        if all(entries is not None for entries in found):
            return weaker, np.r_[(), *found]
    raise ValueError(f"contraction is {rate}, but even tiny recurrent weights miss that rate")


def proved(network: Provable, rate: float) -> Provable:
    """Weaken the loops by what little `certify` may need, as it seeks its own weighting."""
    for loss in (0.0, *np.geomspace(1e-5, 1, 31)):
        weaker = weakened(network, 1 - float(loss))
        if certify(weaker).contraction <= rate:
            return weaker
    raise ValueError(f"contraction is {rate}, but even with no feedback that is not proved")


def inequalities(
    network: Provable, weightings: Vector, rate: Array | np.ndarray
) -> list[Float[Array, "_ _"]]:
    """Matrices that are positive definite if the contexts and each loop contract at the rate."""
    matrices = [(1 - largest_factor(network) / rate).astype(rate.dtype).reshape(1, 1)]
    for loop, states in _loops(network, jnp):
        rows, columns = _free_entries(len(loop), states)
        entries, weightings = jnp.split(weightings, [len(rows)])
        entries = jnp.where(rows == columns, jnp.exp(entries), entries)
        weighting = jnp.zeros_like(loop).at[rows, columns].set(entries)
        linear = len(loop) == states
        inverse = jnp.linalg.pinv(weighting, 0) if linear else jnp.diag(1 / entries)
        scaled = weighting @ loop.at[:states].divide(rate) @ inverse
        eye = jnp.eye(len(loop), dtype=loop.dtype)
        matrices.append(jnp.block([[eye, scaled], [scaled.T, eye]]))
    return matrices


def barrier(matrices: list[Float[Array, "_ _"]]) -> Float[Array, ""] | float:
    """`-log det`, which is NaN unless all are positive definite."""
    # Not by Cholesky: its solves, from several threads at once, can deadlock jaxlib's LAPACK.
    return -sum(jnp.log(jnp.linalg.eigvalsh(matrix)).sum() for matrix in matrices)


def barrier_curvature(matrix: Float[Array, "k k"], changes: Float[Array, "k k q"]) -> Array:
    """The barrier's Hessian along q directions, as if the matrix were linear in them."""
    values, vectors = jnp.linalg.eigh(matrix)
    whiten = (vectors / jnp.sqrt(values)).T
    rows = jnp.einsum("ai,ijq,bj->abq", whiten, changes, whiten).reshape(matrix.size, -1)
    return rows.T @ rows


def _loops(network: Provable, xp: Any) -> list[tuple]:
    """Each core's `loop_matrix` in NumPy or in JAX, and how many of its rows are states."""
    form = host_form(network) if xp is np else step_form(network, xp, float_dtype(network))
    convert, join = functools.partial(xp.asarray, dtype=form.bias.dtype), xp.concatenate
    return [
        (loop_matrix(core.feedback, core.activations.slope_bounds, convert, join), len(core.states))
        for core in form.cores
    ]


def _free_entries(size: int, states: int) -> tuple[np.ndarray, ...]:
    """As in `certify`, a linear loop may take any norm, and another only a diagonal one."""
    return np.triu_indices(size) if size == states else np.diag_indices(size)


def _weighting(loop: np.ndarray, states: int, rate: float) -> np.ndarray | None:
    """The free entries of a W that proves the rate, with logarithms on the diagonal, or None."""
    size = len(loop)
    if size > states:
        factor, diagonal = search_weights(loop, states, np)
        return np.log(diagonal) if factor < (1 - _DIAGONAL_MARGIN) * rate else None
    if not abs(np.linalg.eigvals(loop)).max() < (1 - _LINEAR_MARGIN) * rate:
        return None
    weighting = scipy.linalg.cholesky(
        scipy.linalg.solve_discrete_lyapunov(loop.T / rate, np.eye(size))
    )
    np.fill_diagonal(weighting, np.log(weighting.diagonal()))
    return weighting[_free_entries(size, states)]
