"""Newton's method on a whole cycle, which finds unstable orbits as well as stable ones.

This is multiple shooting with one step in each segment. The unknowns are all N states, the
equations are `step(s[k], u[k]) - s[k + 1] = 0`, and `cyclic.py` solves their linearisation.

Damped steps stall where the Jacobian is singular. Where any orbit will do, the steps instead turn
round with the sign of its determinant, and so go on through such folds. That is the global Newton
method of Branin (1972) and Smale (1976).
"""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PyTree

from ...batching.linalg import peak
from ...batching.tiles import where_lanes
from ...core.results import Reason
from ..system import Cycle, Lanes, Mask, PeriodicSystem, State
from ..tolerance import Tolerance, as_units, entry_scales
from .cyclic import solve_cyclic

# Beyond these, a new start finds an orbit sooner than more steps do.
MAX_DAMPED_STEPS, MAX_GLOBAL_STEPS = 40, 80
_HALVINGS = 6
# How far the defect after a step may be from its prediction, relative to the defect before.
_WHOLE_MISFIT, _SHARE_MISFIT = 0.5, 0.35
# A damped step is at most this many times as long as the one before.
_MOST_STRIDE_GROWTH = 4


class NewtonIterate(NamedTuple):
    """A tile's cycles on their way to orbits."""

    cycle: Cycle
    stride: Lanes  # the length of the step that led here
    residual: Lanes
    closed: Mask  # the residual is within the tolerance, whatever the code
    code: Int[Array, " #lanes"]  # `not_converged` while the iteration goes on

    @classmethod
    def at(cls, cycle: Cycle) -> Self:
        endless = jnp.full(cycle.shape[-1], jnp.inf, cycle.dtype)
        code = jnp.full(endless.shape, Reason.not_converged, jnp.int8)
        return cls(cycle, endless, endless, jnp.zeros(endless.shape, bool), code)


def draft_cycle(system: PeriodicSystem, anchor: State, pull: Lanes | float) -> Cycle:
    """A first cycle: the run from `anchor`, drawn back to it by the share `pull` at each step."""

    def visit(state: State, u: PyTree) -> tuple[State, State]:
        following = system.step(state, u)[0]
        return zero_overflows((1 - pull) * following + pull * anchor), state

    return jax.lax.scan(visit, anchor, system.inputs)[1]


def zero_overflows(state: State) -> State:
    """Zero the entries that have run away, as those of an unstable linear layer do."""
    return jnp.where(abs(state) < 1 / jnp.finfo(state.dtype).eps, state, 0)


def cycle_scales(system: PeriodicSystem, cycle: Cycle, sizes: State) -> State:
    """The `entry_scales` over all steps of a cycle."""

    def push(vector: State) -> State:
        at_each_step = jax.vmap(system.push_vector, (0, None, 0))
        return abs(at_each_step(cycle, vector, system.inputs)[1]).max(0)

    return entry_scales(push, sizes)


class _Trial(NamedTuple):
    cycle: Cycle
    defect: Cycle  # step(s[k], u[k]) - s[k + 1]
    stride: Lanes


def close_cycle(
    system: PeriodicSystem,
    start: NewtonIterate,
    tolerance: Tolerance,
    steps: int = MAX_DAMPED_STEPS,
    globalised: bool = False,
) -> NewtonIterate:
    """Correct each cycle by up to `steps` Newton steps, until it is an orbit.

    If `globalised`, the steps are those of the global Newton method, and otherwise damped ones.
    """

    def defect_of(cycle: Cycle) -> Cycle:
        return system.step_all(cycle)[0] - jnp.roll(cycle, -1, 0)

    def newton(carry: tuple) -> tuple:
        count, old, was_closed, code = carry
        active = code == Reason.not_converged
        sizes = jnp.maximum(abs(old.cycle), abs(old.defect)).max(0)
        scales = cycle_scales(system, old.cycle, sizes)
        correction, sign = solve_cyclic(system, old.cycle, old.defect, as_units(scales))
        new = _damped_step(
            defect_of, old, correction, sign if globalised else 1, active & (sign != 0)
        )
        size = peak(new.cycle)
        emphasis = tolerance.emphasis(scales, size)
        closed = peak(new.defect * emphasis) <= tolerance.at(size)
        # A small residual alone would pass a run that drifts for ever, far from the origin.
        short = math.sqrt(tolerance.rtol) * size + math.sqrt(tolerance.atol)
        outcome = jnp.select(
            [
                ~jnp.isfinite(peak(old.defect)),
                sign == 0,
                closed & (peak(correction * emphasis) <= short),
            ],
            [Reason.diverged, Reason.singular, Reason.success],
            Reason.not_converged,
        )
        code = jnp.where(active, outcome.astype(code.dtype), code)
        return count + 1, new, jnp.where(active, closed, was_closed), code

    def unfinished(carry: tuple) -> Array:
        count, *_, code = carry
        return (count < steps) & jnp.any(code == Reason.not_converged)

    first = _Trial(start.cycle, defect_of(start.cycle), start.stride)
    _, end, closed, code = jax.lax.while_loop(
        unfinished, newton, (0, first, start.closed, start.code)
    )
    return NewtonIterate(end.cycle, end.stride, peak(end.defect), closed, code)


def _damped_step(
    defect_of: Callable[[Cycle], Cycle],
    old: _Trial,
    correction: Cycle,
    direction: Array | int,
    active: Mask,
) -> _Trial:
    """Take the whole correction, or else a share so short that the linear model holds."""
    length, defect = _length(correction), _length(old.defect)
    longest = jnp.minimum(_MOST_STRIDE_GROWTH * old.stride, 1 + _length(old.cycle))
    first_share = direction * jnp.where(longest < length, longest / length, 1)

    def attempt(carry: tuple) -> tuple:
        count, new, pending = carry
        share = jnp.where(count == 0, 1, first_share * jnp.exp2(1 - count).astype(length.dtype))
        cycle = old.cycle + share * correction
        trial = _Trial(cycle, defect_of(cycle), abs(share) * length)
        misfit = _length(trial.defect - (1 - share) * old.defect)
        accepted = misfit <= jnp.where(count == 0, _WHOLE_MISFIT, _SHARE_MISFIT) * defect
        new = where_lanes(pending, trial, new)
        return count + 1, new, pending & ~accepted

    def unfinished(carry: tuple) -> Array:
        count, _, pending = carry
        return (count <= _HALVINGS) & pending.any()

    return jax.lax.while_loop(unfinished, attempt, (0, old, active))[1]


def _length(cycle: Cycle) -> Lanes:
    """The Euclidean norm, safe from overflow and underflow."""
    unit = peak(cycle) + jnp.finfo(cycle.dtype).tiny
    return unit * jnp.sqrt(jnp.square(cycle / unit).sum((0, 1)))
