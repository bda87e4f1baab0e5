"""A contraction test that sees the signs of the weights: the diagonally weighted 2-norm.

Each slope is its range's centre plus a part of at most the range's radius. Take w, the second
parts, as free inputs. If one weighting D of the state and the neurons gives

    |D s'|² / q² + |D z|² <= |D s|² + |D w / radius|²    for all s and w,

then, since |w| <= radius |z| for each neuron, every step shrinks |D s| by q.
"""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.linalg
from jaxtyping import Float

from ...intervals.arithmetic import Interval, above
from ...intervals.matrix_bounds import is_positive_definite
from ..step_form import Feedback

# The search minimises a smooth 2-norm, a mean of singular values weighted by their 2p-th power.
# Each stage is (squarings, steps), with p = 2 ** squarings + 1, or 1 for None.
_STAGES = ((None, 12), (1, 8), (3, 12), (5, 16))
_MOMENTUM = 0.6
_LARGE = 512  # beyond this size only the cheap stages run


class Metric(NamedTuple):
    """Every step shrinks a norm of the state, between `least` and `greatest` times the 2-norm."""

    factor: float
    least: float
    greatest: float


def loop_matrix(feedback: Feedback, slopes: Interval, exact: Any, join: Any) -> Any:
    """The map from `(s, w / radius)` to `(s', z)`, without the neurons whose slope is known."""
    free = np.flatnonzero(slopes.radius > 0)
    F, G, H, E, _ = feedback.each(exact).absorb(exact(slopes.centre))
    radius = exact(slopes.radius[free])
    rows = [F, G[:, free] * radius], [H[free], E[free][:, free] * radius]
    return join([join(row, 1) for row in rows], 0)


def search_weights(loop: Any, states: int, xp: Any) -> tuple[Any, Any]:
    """The least factor q that the search finds, and its weights D. `xp` is NumPy or JAX's.

    The steps are fixed and smooth, so that both namespaces agree and JAX can differentiate them.
    """
    is_state = np.arange(len(loop)) < states
    tiny = xp.finfo(loop.dtype).tiny ** 0.25

    def weighted(logs: Any) -> Any:
        return loop * xp.exp(logs)[:, None] * xp.exp(-logs)

    def improve(carry: tuple[Any, Any, Any], squarings: int | None) -> tuple[Any, Any, Any]:
        logs, velocity, log_factor = carry
        matrix = weighted(logs) * xp.where(is_state, xp.exp(-log_factor), 1)[:, None]
        shares, power = _singular_shares(matrix, squarings, tiny, xp)
        floor = 1e-4 * shares.sum() / len(loop) + tiny
        imbalance = xp.log((shares.sum(1) + floor) / (shares.sum(0) + floor))
        velocity = _MOMENTUM * velocity * (power > 1) - imbalance / (4 * power)
        log_factor = xp.clip(log_factor + xp.log(shares.sum() + tiny) / 2, -12, 12)
        return xp.clip(logs + velocity, -16, 16), velocity, log_factor

    zeros = xp.zeros(len(loop), loop.dtype)
    carry = zeros, zeros, zeros[0]
    for squarings, steps in _STAGES if len(loop) <= _LARGE else _STAGES[:2]:
        carry = _repeat(lambda carry, k=squarings: improve(carry, k), steps, carry, xp)
    candidates = [carry[0]]
    if len(loop) > _LARGE:
        # The cheap stages misjudge the neurons' weights as a whole, and may lose to equal weights.
        candidates = [
            logs + _neuron_shift(weighted(logs), states, tiny, xp) * ~is_state
            for logs in (carry[0], zeros)
        ]
    found = [_least_factor(weighted(logs), states, tiny, xp) for logs in candidates]
    factors, shrinks = map(xp.stack, zip(*found, strict=True))
    best = xp.argmin(factors)
    return factors[best], xp.exp(xp.stack(candidates)[best]) * xp.where(is_state, 1, shrinks[best])


def prove_metric(feedback: Feedback, slopes: Interval) -> Metric:
    """The best factor proved in a weighted 2-norm, which is infinite if there is none."""
    loop = loop_matrix(feedback, slopes, Interval.of, Interval.concatenate)
    states = len(feedback.F)
    if np.isfinite(loop.magnitude).all():
        search = _linear_candidates if len(loop) == states else _diagonal_candidates
        try:
            for factor, form in search(loop.centre, states):
                if (metric := _check(loop, states, factor, form)) is not None:
                    return metric
        except np.linalg.LinAlgError:
            pass
    return Metric(np.inf, 1.0, 1.0)


def _diagonal_candidates(loop: np.ndarray, states: int) -> Any:
    factor, weights = search_weights(loop, states, np)
    return ((factor * (1 + slack), np.diag(weights**2)) for slack in (1e-9, 1e-6, 1e-3))


def _linear_candidates(loop: np.ndarray, states: int) -> Any:
    """A linear loop contracts at its spectral radius, in the norm of a Lyapunov equation."""
    radius = abs(np.linalg.eigvals(loop)).max()
    room = 1 - radius if radius < 1 else radius
    triangle, basis, *_ = scipy.linalg.schur(loop, "complex")
    for slack in (1e-7, 1e-5, 1e-3, 1e-2, 0.1, 0.5):
        power, form = triangle / (radius + slack * room / 2), np.eye(states, dtype=complex)
        for _ in range(8 - int(np.log2(slack * room))):  # sums the series by doubling
            form, power = form + power.conj().T @ form @ power, power @ power
        form = (basis @ form @ basis.conj().T).real
        yield radius + slack * room, (form + form.T) / 2


def _check(loop: Interval, states: int, factor: float, form: np.ndarray) -> Metric | None:
    """Prove the module's inequality, with the quadratic `form` in place of D²."""
    divisor = np.where(np.arange(len(loop)) < states, factor, 1.0)[:, None]
    scaled, own = loop / divisor, form[:states, :states]
    if not (np.all(np.diag(form) > 0) and is_positive_definite(form - scaled.mT @ (form @ scaled))):
        return None
    least = 0.9 * np.linalg.eigvalsh(own)[0]
    if not (least > 0 and is_positive_definite(Interval.of(own) - least * np.eye(states))):
        return None
    greatest = above(np.sqrt(abs(own).sum(1).max()), states + 1)
    return Metric(float(factor), float(np.sqrt(least) * (1 - 1e-15)), float(greatest))


def _singular_shares(
    matrix: Float[Any, "n n"], squarings: int | None, tiny: float, xp: Any
) -> tuple[Float[Any, "n n"], int]:
    """Each entry's share of the smooth squared norm, and the power p."""
    if squarings is None:
        return 2 * matrix * matrix / len(matrix), 1
    focus = matrix.T @ matrix
    for _ in range(squarings):
        focus = focus / (xp.trace(focus) + tiny)
        focus = focus @ focus
    return matrix @ (focus / (xp.trace(focus) + tiny)) * matrix, 2**squarings + 1


def _squared_norm(rows: Any, tiny: float, xp: Any) -> Any:
    return xp.linalg.eigvalsh(rows @ rows.T)[-1] + tiny


def _neuron_shift(matrix: Any, states: int, tiny: float, xp: Any) -> Any:
    """The logarithm of a factor on all neurons' weights, at which q is at most |F| + |G| |H|."""
    blocks = matrix[:states, :states], matrix[:states, states:], matrix[states:, :states]
    F, G, H = (xp.sqrt(_squared_norm(block, tiny, xp)) for block in blocks)
    return xp.log(G / H / (F + G * H)) / 2


def _least_factor(matrix: Any, states: int, tiny: float, xp: Any) -> tuple[Any, Any]:
    """The least q for these weights, and how far the neurons' weights had to shrink to have one."""
    squared_norm = functools.partial(_squared_norm, tiny=tiny, xp=xp)
    is_state = np.arange(len(matrix)) < states
    shrink = 1 / xp.sqrt(xp.maximum(squared_norm(matrix[states:]) / 0.999, 1))
    scale = xp.where(is_state, 1, shrink)
    matrix = matrix * scale[:, None] / scale
    feasible = squared_norm(matrix[states:]) < 0.9995
    inner = xp.where(feasible, matrix[states:], 0)
    room = xp.linalg.cholesky(xp.eye(len(matrix), dtype=matrix.dtype) - inner.T @ inner)
    factor = xp.sqrt(squared_norm(xp.linalg.solve(room, matrix[:states].T).T))
    return xp.where(feasible, factor, xp.inf), shrink


def _repeat(step: Any, times: int, carry: Any, xp: Any) -> Any:
    if xp is not np:
        body = jax.checkpoint(lambda carry, _: (step(carry), None))  # pyright: ignore
        return jax.lax.scan(body, carry, length=times)[0]
    for _ in range(times):
        carry = step(carry)
    return carry
