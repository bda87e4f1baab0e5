"""The Lyapunov exponents of a discrete network along a closed curve.

A curve whose period is no whole number has no multipliers. Its exponents are the mean growth of
tangent vectors along the run that starts on it at t = 0 (Benettin and others 1980). The mean is a
weighted Birkhoff average, which on such a run converges faster than any power of its length (Das,
Saiki, Sander and Yorke 2017). The run's states are read off the curve, so it may be unstable.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ...batching.hardware.threads import stop_if_cancelled
from .collocation import Collocation, Entries
from .curve import Curve
from .equations import AbstractWaveEquation

_STRETCH, _MOST_STRETCHES = 256, 64
_RELATIVE_ERROR = 1e-4  # of an exponent far from zero, whose rivals may lie very close to it


def birkhoff_weights(count: int) -> Float[np.ndarray, " count"]:
    """Weights that sum to 1 and vanish at both ends with all their derivatives."""
    share = (np.arange(count) + 0.5) / count
    weights = np.exp(-1 / (share * (1 - share)))
    return weights / weights.sum()


def _stretch(
    equation: AbstractWaveEquation,
    basis: Float[Array, "n count"],
    units: Float[Array, " n"],
    path: tuple[Array, Array, Float[Array, "steps n slides"]],
) -> tuple[Array, Float[Array, "steps count"]]:
    """Carry vectors along states and times, at right angles to the next tangent if one is given."""

    def visit(basis: Array, at: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        state, t, tangent = at
        _, push = jax.linearize(lambda state: equation.respond(state, t).values, state)
        images = jax.vmap(push, 1, 1)(basis * units[:, None]) / units[:, None]
        orthogonal, triangle = jnp.linalg.qr(jnp.concatenate([tangent, images], 1))
        slides = tangent.shape[1]
        return orthogonal[:, slides:], jnp.diagonal(triangle)[slides:]

    return jax.lax.scan(visit, basis, path)


def growth_along(
    collocation: Collocation, basis: np.ndarray, units: Entries, *path: np.ndarray
) -> tuple[np.ndarray, Float[np.ndarray, "steps count"]]:
    """The vectors at the end of a path, and the logarithm of their growth in each step."""
    factors, dtype = [], collocation.dtype
    for first in range(0, len(path[0]), _STRETCH):
        stop_if_cancelled()
        part = tuple(array[first : first + _STRETCH].astype(dtype) for array in path)
        basis, more = collocation.call(
            _stretch, np.asarray(basis, dtype), units.astype(dtype), part
        )
        factors.append(np.asarray(more, float))
    growth = np.log(np.maximum(abs(np.concatenate(factors)), np.finfo(dtype).tiny))
    return np.asarray(basis), growth


def first_vectors(size: int, count: int) -> Float[np.ndarray, "size count"]:
    return np.linalg.qr(np.random.default_rng(0).normal(size=(size, count)))[0]


def curve_exponents(
    collocation: Collocation,
    curve: Curve,
    units: Entries,
    count: int,
    relative_error: float = _RELATIVE_ERROR,
    pace: float = 1.0,
) -> Float[np.ndarray, " _"]:
    """The leading exponents per step, without the zero of a self-sustained curve.

    A run that takes a forced curve and its input at a quicker `pace` gets round a very long one.
    """
    slides = int(not collocation.is_forced)
    basis = first_vectors(collocation.size, min(count, collocation.size - slides))
    ahead, steps = curve.velocity().shifted(1), pace * np.arange(_STRETCH)
    # Each stretch meets the phases of the first one, on a shifted curve.
    modes = np.exp(1j * curve.frequency * np.outer(steps, curve.orders))
    logs, estimate = [], np.inf
    for done in range(1, _MOST_STRETCHES + 1):
        first = (done - 1) * _STRETCH * pace
        states, tangents = ((modes @ c.shifted(first).coefficients).real for c in (curve, ahead))
        path = states, (first + steps) % curve.period, (tangents / units)[..., None][..., :slides]
        basis, more = growth_along(collocation, basis, units, *path)
        logs.append(more)
        if done & (done - 1) == 0:  # a power of 2
            last, estimate = estimate, birkhoff_weights(done * _STRETCH) @ np.concatenate(logs)
            allowed = collocation.rtol + relative_error * np.square(estimate)
            if (abs(estimate - last) <= allowed).all():
                break
    return np.sort(estimate)[::-1]
