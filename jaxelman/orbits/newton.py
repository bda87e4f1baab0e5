"""Newton's method on a whole cycle, which finds unstable orbits as well as stable ones."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from ..core.linalg import peak
from ..core.results import Reason
from .cyclic import solve_cyclic
from .system import Cycle, State, System, Tolerance

_MAX_STEPS = 30
_HALVINGS = 4


class Closed(NamedTuple):
    states: Cycle
    outputs: PyTree
    residual: Float[Array, " lanes"]
    code: Int[Array, " lanes"]


def draft_cycle(system: System, anchor: State, pull: Float[Array, " lanes"] | float) -> Cycle:
    """A first cycle: the run from `anchor`, drawn back to it by the share `pull` at each step."""

    def visit(state: State, u: PyTree) -> tuple[State, State]:
        following = system.step(state, u)[0]
        return tame((1 - pull) * following + pull * anchor), state

    return jax.lax.scan(visit, anchor, system.inputs)[1]


def tame(state: State) -> State:
    """Zero the entries that have run away, as those of an unstable linear layer do."""
    return jnp.where(abs(state) < 1 / jnp.finfo(state.dtype).eps, state, 0)


def close_cycle(system: System, cycle: Cycle, tolerance: Tolerance) -> Closed:
    """Correct a cycle by damped Newton steps, until it is an orbit."""

    def defect_of(cycle: Cycle) -> Cycle:
        return system.step_all(cycle)[0] - jnp.roll(cycle, -1, 0)

    def newton(carry: tuple) -> tuple:
        count, cycle, defect, code = carry
        active = code == Reason.not_converged
        scale = 1 + jnp.maximum(abs(cycle), abs(defect)).max(0)
        correction, regular = solve_cyclic(system, cycle, defect, scale)
        moved, new_defect = _damp(defect_of, cycle, defect, correction, active & regular)
        allowed = tolerance.at(peak(moved))
        # A small residual alone would pass a run that drifts for ever, far from the origin.
        still = peak(correction) <= math.sqrt(tolerance.rtol) * peak(moved) + tolerance.atol**0.5
        outcome = jnp.select(
            [~jnp.isfinite(peak(defect)), ~regular, still & (peak(new_defect) <= allowed)],
            [Reason.diverged, Reason.singular, Reason.success],
            Reason.not_converged,
        )
        return count + 1, moved, new_defect, jnp.where(active, outcome.astype(code.dtype), code)

    def unfinished(carry: tuple) -> Array:
        return (carry[0] < _MAX_STEPS) & jnp.any(carry[3] == Reason.not_converged)

    code = jnp.full(cycle.shape[-1], Reason.not_converged, jnp.int8)
    start = 0, cycle, defect_of(cycle), code
    _, cycle, defect, code = jax.lax.while_loop(unfinished, newton, start)
    return Closed(cycle, system.step_all(cycle)[1], peak(defect), code)


def _damp(
    defect_of: Callable[[Cycle], Cycle],
    cycle: Cycle,
    defect: Cycle,
    correction: Cycle,
    active: Bool[Array, " lanes"],
) -> tuple[Cycle, Cycle]:
    """Halve a step until the defect falls. Take the shortest anyway, to leave a local minimum."""
    unit = peak(defect) + jnp.finfo(defect.dtype).tiny

    def size(defect: Cycle) -> Array:
        return jnp.square(defect / unit).sum((0, 1))

    def attempt(carry: tuple) -> tuple:
        count, moved, new_defect, pending = carry
        trial = cycle + correction * jnp.exp2(-count).astype(cycle.dtype)
        trial_defect = defect_of(trial)
        moved = jnp.where(pending, trial, moved)
        new_defect = jnp.where(pending, trial_defect, new_defect)
        return count + 1, moved, new_defect, pending & ~(size(trial_defect) <= size(defect))

    def unfinished(carry: tuple) -> Array:
        return (carry[0] <= _HALVINGS) & carry[3].any()

    return jax.lax.while_loop(unfinished, attempt, (0, cycle, defect, active))[1:3]
