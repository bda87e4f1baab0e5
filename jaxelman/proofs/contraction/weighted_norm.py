"""A contraction test that sees the signs of the weights: the diagonally weighted 2-norm.

Each slope is its range's centre plus a part of at most the range's radius. Take w, the second
parts, as free inputs. If one weighting D of the state and the neurons gives

    |D s'|² / q² + |D z|² <= |D s|² + |D w / radius|²    for all s and w,

then, since |w| <= radius |z| for each neuron, every step shrinks |D s| by q.

This is the scaled small-gain test, with the D-scaling of structured singular values (Doyle, 1982).
The best D solves a linear matrix inequality. We only approach it, by a fixed number of balancing
steps with momentum, which JAX can differentiate. A linear loop may take any quadratic norm.
"""

import functools
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import NamedTuple

import jax
import numpy as np
import scipy.linalg

from ...batching.host import report_progress
from ...intervals.arithmetic import Interval, above
from ...intervals.matrix_bounds import is_positive_definite, solve_stein
from ..step_form import Feedback, Matrix

# The search minimises a smooth 2-norm, a mean of singular values weighted by their 2p-th power.
# Each stage is (squarings, steps), with p = 2 ** squarings + 1, or 1 for None. A low p converges
# quickly, and a high one is near the true norm.
_STAGES = ((None, 12), (1, 8), (3, 12), (5, 16))
SEARCH_PRODUCTS = sum(steps * (squarings + 2) for squarings, steps in _STAGES if squarings)
_MOMENTUM = 0.6
_LARGE = 512  # beyond this size only the cheap stages run
# Limits on the logarithms of the factor and of the weights, within which float32 does not overflow.
_LOG_FACTOR_LIMIT, _LOG_WEIGHT_LIMIT = 12, 16
# A row or column with no share of the norm would send its weight to infinity without this floor.
_SHARE_FLOOR = 1e-4
# The squared norm to which the neurons' own rows are shrunk, and the most that is then accepted.
_INNER_TARGET, _INNER_LIMIT = 0.999, 0.9995
# A factor is tried with these margins in turn, until one covers the rounding: relative to the
# factor that was found, or for a linear loop to the distance between its spectral radius and 1.
_DIAGONAL_MARGINS = (1e-9, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2)
_LINEAR_MARGINS = (1e-7, 1e-5, 1e-4, 1e-3, 1e-2, 0.1, 0.5)

Candidates = Iterator[tuple[float, np.ndarray]]  # factors, each with a quadratic form
Descent = tuple[Matrix, Matrix, Matrix]  # the weights' logarithms, their velocity, and log q


class Metric(NamedTuple):
    """Every step shrinks a norm of the state, between `least` and `greatest` times the 2-norm."""

    factor: float
    least: float
    greatest: float


def loop_matrix(
    feedback: Feedback, slopes: Interval, convert: Callable[[Matrix], Matrix], join: Callable
) -> Matrix:
    """`loop_around_slopes`, as the kind of array that `convert` makes and `join` concatenates."""
    centre, radius = convert(slopes.centre), convert(slopes.radius)
    varying = np.flatnonzero(slopes.radius > 0)
    return loop_around_slopes(feedback.each(convert), centre, radius, varying, join)


def loop_around_slopes(
    feedback: Feedback, centre: Matrix, radius: Matrix, varying: np.ndarray, join: Callable
) -> Matrix:
    """The map from `(s, w / radius)` to `(s', z)`, with only the neurons whose slope is varying."""
    F, G, H, E, _ = feedback.absorb(centre)
    to_state = [F, G[:, varying] * radius[varying]]
    to_neurons = [H[varying], E[varying][:, varying] * radius[varying]]
    return join([join(to_state, 1), join(to_neurons, 1)], 0)


def search_weights(loop: Matrix, states: int, xp: ModuleType) -> tuple[Matrix, Matrix]:
    """The least factor q that the search finds, and its weights D. `xp` is NumPy or JAX's.

    The steps are fixed and smooth, so that both namespaces agree and JAX can differentiate them.
    """
    is_state = np.arange(len(loop)) < states
    tiny = float(xp.finfo(loop.dtype).tiny) ** 0.25

    def weighted(logs: Matrix) -> Matrix:
        return loop * xp.exp(logs)[:, None] * xp.exp(-logs)

    def improve(carry: Descent, squarings: int | None) -> Descent:
        logs, velocity, log_factor = carry
        matrix = weighted(logs) * xp.where(is_state, xp.exp(-log_factor), 1)[:, None]
        shares, power = _singular_shares(matrix, squarings, tiny, xp)
        floor = _SHARE_FLOOR * shares.sum() / len(loop) + tiny
        imbalance = xp.log((shares.sum(1) + floor) / (shares.sum(0) + floor))
        momentum = _MOMENTUM if power > 1 else 0.0
        velocity = momentum * velocity - imbalance / (4 * power)
        log_factor = log_factor + xp.log(shares.sum() + tiny) / 2
        return (
            xp.clip(logs + velocity, -_LOG_WEIGHT_LIMIT, _LOG_WEIGHT_LIMIT),
            velocity,
            xp.clip(log_factor, -_LOG_FACTOR_LIMIT, _LOG_FACTOR_LIMIT),
        )

    zeros = xp.zeros(len(loop), loop.dtype)
    carry = zeros, zeros, zeros[0]
    for squarings, steps in _STAGES if len(loop) <= _LARGE else _STAGES[:2]:
        carry = _repeat(functools.partial(improve, squarings=squarings), steps, carry, xp)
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


def _diagonal_candidates(loop: np.ndarray, states: int) -> Candidates:
    factor, weights = search_weights(loop, states, np)
    for margin in _DIAGONAL_MARGINS:
        yield float(factor * (1 + margin)), np.diag(weights**2)


def _linear_candidates(loop: np.ndarray, states: int) -> Candidates:
    """A linear loop contracts at its spectral radius, in the norm of a Lyapunov equation."""
    radius = float(abs(np.linalg.eigvals(loop)).max())
    if not radius < np.inf:
        return
    room = 1 - radius if radius < 1 else radius
    triangle, basis, *_ = scipy.linalg.schur(loop, "complex")
    for margin in room * np.array(_LINEAR_MARGINS):
        # The series' terms fall by e in about 1 / margin steps, so this sums it with much to spare.
        doublings = 8 - int(np.log2(min(margin, 1)))
        form = solve_stein(triangle / (radius + margin / 2), np.eye(states), doublings)
        form = (basis @ form @ basis.conj().T).real
        yield float(radius + margin), (form + form.T) / 2


def _check(loop: Interval, states: int, factor: float, form: np.ndarray) -> Metric | None:
    """Prove the module's inequality, with the quadratic `form` in place of D²."""
    report_progress("checking a weighted norm")
    divisor = np.where(np.arange(len(loop)) < states, factor, 1.0)[:, None]
    scaled, own = loop / divisor, form[:states, :states]
    if not (np.all(np.diag(form) > 0) and is_positive_definite(form - scaled.mT @ (form @ scaled))):
        return None
    # The form's extreme eigenvalues. The least is lowered enough to be proved.
    least = 0.9 * np.linalg.eigvalsh(own)[0]
    if not (least > 0 and is_positive_definite(Interval.of(own) - least * np.eye(states))):
        return None
    greatest = above(np.sqrt(abs(own).sum(1).max()), states + 1)
    return Metric(float(factor), float(np.sqrt(least) * (1 - 1e-15)), float(greatest))


def _singular_shares(
    matrix: Matrix, squarings: int | None, tiny: float, xp: ModuleType
) -> tuple[Matrix, int]:
    """Each entry's share of the smooth squared norm, and the power p."""
    if squarings is None:
        return 2 * matrix * matrix / len(matrix), 1
    focus = matrix.T @ matrix
    for _ in range(squarings):
        focus = focus / (xp.trace(focus) + tiny)
        focus = focus @ focus
    return matrix @ (focus / (xp.trace(focus) + tiny)) * matrix, 2**squarings + 1


def _squared_norm(rows: Matrix, tiny: float, xp: ModuleType) -> Matrix:
    return xp.linalg.eigvalsh(rows @ rows.T)[-1] + tiny


def _neuron_shift(matrix: Matrix, states: int, tiny: float, xp: ModuleType) -> Matrix:
    """The logarithm of a factor on all neurons' weights, at which q is at most |F| + |G| |H|."""
    blocks = matrix[:states, :states], matrix[:states, states:], matrix[states:, :states]
    F, G, H = (xp.sqrt(_squared_norm(block, tiny, xp)) for block in blocks)
    return xp.log(G / H / (F + G * H)) / 2


def _least_factor(
    matrix: Matrix, states: int, tiny: float, xp: ModuleType
) -> tuple[Matrix, Matrix]:
    """The least q for these weights, and how far the neurons' weights had to shrink to have one."""
    squared_norm = functools.partial(_squared_norm, tiny=tiny, xp=xp)
    is_state = np.arange(len(matrix)) < states
    shrink = 1 / xp.sqrt(xp.maximum(squared_norm(matrix[states:]) / _INNER_TARGET, 1))
    scale = xp.where(is_state, 1, shrink)
    matrix = matrix * scale[:, None] / scale
    feasible = squared_norm(matrix[states:]) < _INNER_LIMIT
    inner = xp.where(feasible, matrix[states:], 0)
    room = xp.linalg.cholesky(xp.eye(len(matrix), dtype=matrix.dtype) - inner.T @ inner)
    factor = xp.sqrt(squared_norm(xp.linalg.solve(room, matrix[:states].T).T))
    return xp.where(feasible, factor, xp.inf), shrink


def _repeat(
    step: Callable[[Descent], Descent], times: int, carry: Descent, xp: ModuleType
) -> Descent:
    if xp is not np:
        body = jax.checkpoint(lambda carry, _: (step(carry), None))  # pyright: ignore
        return jax.lax.scan(body, carry, length=times)[0]
    for _ in range(times):
        report_progress("seeking a weighted norm")
        carry = step(carry)
    return carry
