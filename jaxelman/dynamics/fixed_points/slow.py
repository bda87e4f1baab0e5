"""Confirm and sharpen a local minimum of the speed, by Newton's method on its gradient.

    (JᵀJ + Σ_i r_i ∇²r_i) step = -Jᵀr

In float32 a descent also comes to rest where a valley only falls too gently for rounding, but these
derivatives still tell a slope from a minimum. The sum takes r on the valley's floor, as sequential
quadratic programming would, since the rest of r is rounding and would swamp the valley's curvature.
"""

import jax
import numpy as np
from jaxtyping import Array, Float

from ...batching.compiling.programs import bounded_jit
from .solvers import ConstantInputMap, linearise

_WALL = 1e-2  # directions in which r changes faster than this are the valley's walls
_ITERATIONS, _LONGEST_STEP = 10, 0.5
_SETTLED = 8  # times √eps, for two steps in a row, since one may be short by chance
_CLEARLY = 64  # times the size of rounding


def nearby_minimum(
    system: ConstantInputMap, state: Float[np.ndarray, " n"], at_rest: bool
) -> Float[np.ndarray, " n"]:
    """The minimum beside the end of a descent, or NaN if there is none or its speed is zero."""
    eps, eye, lengths = np.finfo(state.dtype).eps, np.eye(len(state)), []
    for count in range(_ITERATIONS):
        residual, jacobian, rounding = linearise(system, state)
        gradient, normal = residual @ jacobian, jacobian.T @ jacobian
        if not np.isfinite(gradient).all():
            break
        floor = residual - jacobian @ np.linalg.solve(normal + _WALL**2 * eye, gradient)
        speed = np.linalg.norm(residual)
        # A descent that rests on a steep wall is at a kink, such as a relu's.
        if at_rest and not count and speed - np.linalg.norm(floor) > _CLEARLY * rounding.max():
            return state
        hessian = normal + np.asarray(_curvature(system, state, floor.astype(state.dtype)))
        hessian += _CLEARLY * eps * speed * eye  # for a valley that is level to rounding
        if (abs(floor) <= rounding).all() or not _is_positive_definite(hessian):
            break
        step = -np.linalg.solve(hessian, gradient)
        lengths.append(abs(step).max())
        state = (state + step).astype(state.dtype)
        if count and max(lengths[-2:]) < _SETTLED * np.sqrt(eps):
            return state
        if lengths[-1] > _LONGEST_STEP:
            break
    return np.nan * state


def _is_positive_definite(matrix: np.ndarray) -> bool:
    return bool(np.isfinite(matrix).all() and np.linalg.eigvalsh(matrix)[0] > 0)


@bounded_jit()
def _curvature(system: ConstantInputMap, state: Array, weights: Array) -> Float[Array, "n n"]:
    return jax.hessian(lambda state: weights @ system.residual(state))(state)
