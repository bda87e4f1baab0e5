"""Newton's method on a whole cycle, which finds unstable orbits as well as stable ones."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PyTree

from ...batching.linalg import peak
from ...core.results import Reason
from ..system import Cycle, Lanes, Mask, State, System, Tolerance
from .cyclic import solve_cyclic

_MAX_STEPS, _MAX_ROAMING_STEPS = 40, 80
_HALVINGS = 6
# How far the defect after a step may be from its prediction, relative to the defect before.
_WHOLE_MISFIT, _SHARE_MISFIT = 0.5, 0.35


class Closed(NamedTuple):
    states: Cycle
    outputs: PyTree
    residual: Lanes
    code: Int[Array, " lanes"]


def draft_cycle(system: System, anchor: State, pull: Lanes | float) -> Cycle:
    """A first cycle: the run from `anchor`, drawn back to it by the share `pull` at each step."""

    def visit(state: State, u: PyTree) -> tuple[State, State]:
        following = system.step(state, u)[0]
        return tame((1 - pull) * following + pull * anchor), state

    return jax.lax.scan(visit, anchor, system.inputs)[1]


def tame(state: State) -> State:
    """Zero the entries that have run away, as those of an unstable linear layer do."""
    return jnp.where(abs(state) < 1 / jnp.finfo(state.dtype).eps, state, 0)


class _Iterate(NamedTuple):
    cycle: Cycle
    defect: Cycle
    stride: Lanes  # the length of the step that led here


def close_cycle(system: System, cycle: Cycle, tolerance: Tolerance, roam: bool = False) -> Closed:
    """Correct a cycle by Newton steps, until it is an orbit.

    Damped steps stall where the Jacobian is singular. With `roam`, any orbit will do, so the steps
    go on through such folds by turning with the determinant: the global method of Branin and Smale.
    """

    def defect_of(cycle: Cycle) -> Cycle:
        return system.step_all(cycle)[0] - jnp.roll(cycle, -1, 0)

    def newton(carry: tuple) -> tuple:
        count, old, code = carry
        active = code == Reason.not_converged
        scale = 1 + jnp.maximum(abs(old.cycle), abs(old.defect)).max(0)
        correction, sign = solve_cyclic(system, old.cycle, old.defect, scale)
        new = _advance(defect_of, old, correction, sign if roam else 1, active & (sign != 0))
        size = peak(new.cycle)
        # A small residual alone would pass a run that drifts for ever, far from the origin.
        still = peak(correction) <= math.sqrt(tolerance.rtol) * size + tolerance.atol**0.5
        closed = still & (peak(new.defect) <= tolerance.at(size))
        outcome = jnp.select(
            [~jnp.isfinite(peak(old.defect)), sign == 0, closed],
            [Reason.diverged, Reason.singular, Reason.success],
            Reason.not_converged,
        )
        return count + 1, new, jnp.where(active, outcome.astype(code.dtype), code)

    def unfinished(carry: tuple) -> Array:
        limit = _MAX_ROAMING_STEPS if roam else _MAX_STEPS
        return (carry[0] < limit) & jnp.any(carry[2] == Reason.not_converged)

    code = jnp.full(cycle.shape[-1], Reason.not_converged, jnp.int8)
    start = _Iterate(cycle, defect_of(cycle), jnp.full(code.shape, jnp.inf, cycle.dtype))
    _, (cycle, defect, _), code = jax.lax.while_loop(unfinished, newton, (0, start, code))
    return Closed(cycle, system.step_all(cycle)[1], peak(defect), code)


def _advance(
    defect_of: Callable[[Cycle], Cycle],
    old: _Iterate,
    correction: Cycle,
    direction: Lanes | int,
    active: Mask,
) -> _Iterate:
    """Take the whole correction, or else a share so short that the linear model holds."""
    length, defect = _length(correction), _length(old.defect)
    longest = jnp.minimum(4 * old.stride, 1 + _length(old.cycle))
    first_share = direction * jnp.where(longest < length, longest / length, 1)

    def attempt(carry: tuple) -> tuple:
        count, new, pending = carry
        share = jnp.where(count == 0, 1, first_share * jnp.exp2(1 - count).astype(length.dtype))
        cycle = old.cycle + share * correction
        trial = _Iterate(cycle, defect_of(cycle), abs(share) * length)
        misfit = _length(trial.defect - (1 - share) * old.defect)
        accepted = misfit <= jnp.where(count == 0, _WHOLE_MISFIT, _SHARE_MISFIT) * defect
        new = jax.tree.map(lambda trial, new: jnp.where(pending, trial, new), trial, new)
        return count + 1, new, pending & ~accepted

    def unfinished(carry: tuple) -> Array:
        return (carry[0] <= _HALVINGS) & carry[2].any()

    return jax.lax.while_loop(unfinished, attempt, (0, old, active))[1]


def _length(cycle: Cycle) -> Lanes:
    """The Euclidean norm, safe from overflow and underflow."""
    unit = peak(cycle) + jnp.finfo(cycle.dtype).tiny
    return unit * jnp.sqrt(jnp.square(cycle / unit).sum((0, 1)))
