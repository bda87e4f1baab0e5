"""Levenberg-Marquardt and L-BFGS, as steps that try one point each.

Levenberg-Marquardt solves `(H + damping * mean(diag H) * I) step = -gradient`, and updates the
damping from the gain ratio by the rule of Nielsen (1999). L-BFGS is optax's, with Powell's damped
update (Nocedal and Wright, Numerical Optimization, 2006, section 18.3) in place of a line search.

A line search would make every member of a batch wait for the slowest. Here a member that rejects
its trial only shortens its next step.
"""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.scipy.linalg
import optax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from ...core.internals import with_last_gradient

_LBFGS = optax.scale_by_lbfgs(memory_size=24)
FIRST_DAMPING = 1e-2  # relative to the mean curvature
_PATIENCE = 10  # steps in a row without progress
_MOST_DAMPING = 1e16  # steps are then lost in rounding
_FASTEST_EASING = 0.2  # of the damping, after a step that gained all that it promised
_POWELL = 0.2  # the least share of the foreseen curvature that an update keeps, as Powell has it
_BACKTRACK = 4  # how much a rejected step of L-BFGS is shortened


class Evaluation(NamedTuple):
    """What an objective knows at one place. A loss that is not finite rules the place out."""

    x: Float[Array, " p"]
    loss: Float[Array, ""]
    gradient: Float[Array, " p"]
    curvature: Float[Array, "p p"] | None  # positive semidefinite; None selects L-BFGS
    notes: PyTree  # handed to the next evaluation, as a warm start is


Objective = Callable[[Float[Array, " p"], PyTree], Evaluation]


class _Marquardt(NamedTuple):
    damping: Float[Array, ""]
    rejections: Int[Array, ""]

    def propose(self, point: Evaluation) -> Array:
        assert point.curvature is not None
        size, numbers = len(point.x), jnp.finfo(point.x.dtype)
        ridge = self.damping * jnp.trace(point.curvature) / size + numbers.tiny**0.5
        damped = point.curvature + ridge * jnp.eye(size, dtype=point.x.dtype)
        return -jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(damped), point.gradient)

    def learn(self, point: Evaluation, trial: Evaluation, accepted: Array) -> "_Marquardt":
        step = trial.x - point.x
        promised = -step @ (point.gradient + point.curvature @ step / 2)  # pyright: ignore
        share = jnp.nan_to_num((point.loss - trial.loss) / promised, nan=1.0).clip(0, 1)
        eased = jnp.maximum(1 - (2 * share - 1) ** 3, _FASTEST_EASING)
        factor = jnp.where(accepted, eased, 2 ** (1 + self.rejections).astype(step.dtype))
        damping = jnp.clip(self.damping * factor, jnp.finfo(step.dtype).eps / 16, _MOST_DAMPING)
        return _Marquardt(damping, jnp.where(accepted, 0, self.rejections + 1))


class _QuasiNewton(NamedTuple):
    direction: Float[Array, " p"]
    length: Float[Array, ""]
    memory: optax.OptState

    def propose(self, point: Evaluation) -> Array:
        return -self.length * self.direction

    def learn(self, point: Evaluation, trial: Evaluation, accepted: Array) -> "_QuasiNewton":
        # Powell's damping keeps the curvature positive, which a line search would otherwise do.
        step, change = trial.x - point.x, trial.gradient - point.gradient
        foreseen = -self.length * point.gradient
        found, expected = step @ change, step @ foreseen
        damped = (1 - _POWELL) * expected / (expected - found)
        share = jnp.where(found < _POWELL * expected, damped, 1)
        change = share * change + (1 - share) * foreseen
        memory = with_last_gradient(self.memory, trial.gradient - change)
        direction, memory = _LBFGS.update(trial.gradient, memory, trial.x)
        taken = _QuasiNewton(jnp.asarray(direction), jnp.ones_like(self.length), memory)
        return choose(accepted, taken, self._replace(length=self.length / _BACKTRACK))


class Descent(NamedTuple):
    """The best point so far, and what the method remembers."""

    point: Evaluation
    method: _Marquardt | _QuasiNewton
    idle: Int[Array, ""]

    @property
    def done(self) -> Bool[Array, "..."]:
        return self.idle >= _PATIENCE


def begin(
    x: Float[Array, " p"], notes: PyTree, second_order: bool, damping: ArrayLike = FIRST_DAMPING
) -> Descent:
    """A descent whose first step evaluates `x`. So the objective is compiled only once."""
    zeros, one = jnp.zeros_like(x), jnp.ones((), x.dtype)
    if second_order:
        curvature, method = jnp.outer(zeros, zeros), _Marquardt(one * damping, jnp.int32(0))
    else:
        # optax starts some of its floats in JAX's default precision, whatever that of x.
        memory = jax.tree.map(
            lambda leaf: leaf.astype(x.dtype) if eqx.is_inexact_array(leaf) else leaf,
            _LBFGS.init(x),
        )
        curvature, method = None, _QuasiNewton(zeros, one, memory)
    return Descent(Evaluation(x, jnp.inf * one, zeros, curvature, notes), method, jnp.int32(0))


def advance(
    objective: Objective,
    descent: Descent,
    rtol: float = 0.0,
    atol: float = 0.0,
    longest: Float[Array, ""] | None = None,
) -> Descent:
    """Try one more point, at most `longest` away in any entry.

    A gain below `atol + rtol * abs(loss)` does not count as progress.
    """
    point, method, idle = descent
    step = method.propose(point)
    if longest is not None:
        step /= jnp.maximum(abs(step).max() / longest, 1)
    usable = jnp.isfinite(step).all()
    trial = objective(point.x + jnp.where(usable, step, 0), point.notes)
    finite = jnp.isfinite(trial.loss) & jnp.isfinite(trial.gradient).all()
    accepted = usable & finite & (trial.loss < point.loss)
    method = method.learn(point, trial, accepted)
    progressed = accepted & (point.loss - trial.loss > atol + rtol * abs(trial.loss))
    stranded = ~accepted & jnp.isinf(point.loss)
    idle = jnp.where(progressed, 0, jnp.where(stranded, _PATIENCE, idle + 1))
    return Descent(choose(accepted, trial, point), method, idle)


def choose(condition: Bool[Array, ""], chosen: PyTree, other: PyTree) -> PyTree:
    """`jnp.where` for whole pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, other)


def pick(members: PyTree, index: Int[Array, ""] | int) -> PyTree:
    """One member of a pytree whose arrays share a first axis."""
    return jax.tree.map(lambda leaf: leaf[index], members)
