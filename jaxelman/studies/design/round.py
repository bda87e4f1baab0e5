"""One round of the search for an input: all restarts descend side by side.

The limits enter as an augmented Lagrangian (Hestenes, 1969; Powell, 1969),

    loss(x) / stiffness + distance(x + shift, the allowed set)² / 2

whose shifts, the multipliers over the stiffness, stay fixed within the round. A restart that is
stuck begins with a random hop, as in basin hopping (Wales and Doye, 1997).
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ..optimise.descent import FIRST_DAMPING, Descent, Evaluation, advance, begin
from ..optimise.sensitivity import Vector
from .limits import Inputs, Pair
from .problem import DesignProblem, WarmStart

_LEAST_GAIN = 1e-9  # relative to the loss
# After a hop, a pull towards a quiet input keeps the first steps out of saturation. It starts at
# this multiple of the loss before the hop, fades by this factor, and ends after this many steps.
_PULL, _FADE, _PULLED_STEPS = 30, 0.6, 10
# A descent goes below its goal by this factor, since enforcing the limits raises the loss a little.
_GOAL_MARGIN = 4
_FIRST_STIFFNESS = 4  # over the first gradient, so that a limit gives way by a quarter of its scale
# The sizes of hops, in typical distances from the mean input. The recovery part of
# benchmarks/design.py shows what a change to these, or to the shares below, does.
_FLAT_HOPS, _SHAKES = (1.0, 4.0), (0.3, 1.3)
_FLAT_SHARE = 0.3  # of the hops follow the flat direction
_KEPT, _CLIPPED = 0.7, 2  # a shake keeps this share of the input, with its spikes cut to this size
_SPREAD_FACTOR = 1.5  # makes the squared mean root of normal noise about its standard deviation


class RoundStart(NamedTuple):
    """Where one restart begins a round."""

    inputs: Inputs
    states: Float[Array, "period n"]
    loss: Float[Array, ""]
    shifts: Pair  # the Lagrange multipliers, over the stiffness
    stiffness: Float[Array, ""]  # of the penalty; NaN lets the first gradient set it
    radius: Float[Array, ""]  # how far an unknown may move
    hop: Bool[Array, ""]  # whether to jump away from `inputs` first
    curvature: Float[Array, "p p"] | None  # of the loss there, which guides a hop


class RoundEnd(NamedTuple):
    """Where it ends."""

    inputs: Inputs  # not yet exactly within the limits
    state: Vector
    stiffness: Float[Array, ""]
    curvature: Float[Array, "p p"] | None
    converged: Bool[Array, ""]


class _DescentNotes(NamedTuple):
    warm: WarmStart
    stiffness: Float[Array, ""]
    age: Int[Array, ""]


def begin_round(problem: DesignProblem, starts: RoundStart, key: PRNGKeyArray) -> Descent:
    """A descent for each restart, along a first axis."""
    restarts, unknowns = len(starts.inputs), starts.inputs[0].size
    # One draw serves all purposes, since each takes long to compile.
    normal = jax.random.normal(key, (restarts, 4 + unknowns), starts.loss.dtype)
    chances, noise = jax.scipy.special.erf(abs(normal[:, :4]) / 2**0.5), normal[:, 4:]
    return jax.vmap(_begin, (None, 0, 0, 0))(problem, starts, noise, chances)


def step_round(problem: DesignProblem, starts: RoundStart, descents: Descent) -> Descent:
    """One step of each restart."""

    def step(start: RoundStart, descent: Descent) -> Descent:
        # A long step can lower the loss and land in saturation, where no gradient leads back.
        longest = 1 + abs(descent.point.x).max() if problem.second_order else None
        objective = functools.partial(_penalised, problem, start)
        return advance(objective, descent, rtol=_LEAST_GAIN, longest=longest)

    return jax.vmap(step)(starts, descents)


def is_round_over(
    descents: Descent, active: Bool[Array, " restarts"], goal: Float[Array, ""] | float
) -> Bool[Array, ""]:
    """Whether all active restarts have converged, or one of them is well below `goal`."""
    arrived = descents.point.loss * descents.point.notes.stiffness <= goal / _GOAL_MARGIN
    return (descents.done | ~active).all() | (active & arrived).any()


def end_round(problem: DesignProblem, descents: Descent) -> RoundEnd:
    x, _, _, curvature, (warm, stiffness, _) = descents.point
    return RoundEnd(jax.vmap(problem.inputs)(x), warm.state, stiffness, curvature, descents.done)


def _begin(
    problem: DesignProblem, start: RoundStart, noise: Vector, chances: Float[Array, " 4"]
) -> Descent:
    x, states, damping = problem.unknowns(start.inputs), start.states, FIRST_DAMPING
    if problem.second_order:
        x = jnp.where(start.hop, _hop(problem, start, noise, chances), x)
        damping = jnp.fmin(start.loss / problem.target_power, damping)
    warm = WarmStart(states[0], jnp.eye(states.shape[1], dtype=x.dtype), abs(states).max(0))
    return begin(
        x, _DescentNotes(warm, start.stiffness, jnp.int32(0)), problem.second_order, damping
    )


def _hop(
    problem: DesignProblem, start: RoundStart, noise: Vector, chances: Float[Array, " 4"]
) -> Vector:
    """A random jump out of a local minimum.

    A near miss is mostly a fold of the map from inputs to outputs, at some time in the period. So
    jump along the flat direction, or shake the input around a time where that direction is large.
    """
    assert start.curvature is not None
    (kind, size, when, width), period = chances, len(start.inputs)
    x, (centre, spread) = problem.unknowns(start.inputs), _centre_and_spread(problem, start.inputs)
    ridge = 2 * start.loss / start.stiffness / len(x) * jnp.eye(len(x), dtype=x.dtype)
    flat = problem.unknowns(problem.inputs(jnp.linalg.solve(start.curvature + ridge, noise)))
    flat = jnp.nan_to_num(flat / abs(flat).max())
    along = x + _between(_FLAT_HOPS, size) * spread * flat
    kept = _KEPT * jnp.clip((x - centre) / spread, -_CLIPPED, _CLIPPED)
    shaken = centre + spread * (kept + _between(_SHAKES, size) * noise)
    # Draw a time by the flat direction's power, and a window's width evenly on a log scale.
    shares = jnp.square(flat).reshape(period, -1).sum(1).cumsum()
    apart = abs(jnp.arange(period) - jnp.sum(shares < when * shares[-1]))
    window = jnp.minimum(apart, period - apart) <= 2 * (period / 2) ** width
    shaken = jnp.where(jnp.repeat(window, len(x) // period), shaken, x)
    return jnp.where(kind < _FLAT_SHARE, along, shaken)


def _between(ends: tuple[float, float], share: Float[Array, ""]) -> Float[Array, ""]:
    return ends[0] + (ends[1] - ends[0]) * share


def _centre_and_spread(problem: DesignProblem, u: Inputs) -> tuple[Vector, Float[Array, ""]]:
    """The unknowns of the mean input, and a typical distance from them that ignores spikes."""
    centre = problem.unknowns(jnp.broadcast_to(u.mean(0), u.shape))
    spread = jnp.square(jnp.sqrt(abs(problem.unknowns(u) - centre)).mean()) * _SPREAD_FACTOR
    return centre, jnp.where(spread > 0, spread, 1)


def _penalised(
    problem: DesignProblem, start: RoundStart, x: Vector, notes: _DescentNotes
) -> Evaluation:
    """The augmented Lagrangian over its stiffness, which rids it of the loss's own scale."""
    _, loss, gradient, curvature, warm = problem.evaluate(x, notes.warm)
    slope = abs(gradient).max() + abs(loss) / len(x)
    stiffness = jnp.where(jnp.isnan(notes.stiffness), _FIRST_STIFFNESS * slope, notes.stiffness)
    centre, spread = _centre_and_spread(problem, start.inputs)
    pull = _PULL * start.loss / stiffness * _FADE ** notes.age.astype(x.dtype)
    pull = jnp.where(start.hop & (notes.age < _PULLED_STEPS), pull, 0)

    def penalty(x: Vector) -> Array:
        excess = jnp.stack(problem.limits.excess(problem.inputs(x), start.shifts))
        return jnp.square(excess).sum() / 2 + pull * jnp.square((x - centre) / spread).mean()

    value, push = jax.value_and_grad(penalty)(x)
    if curvature is not None:
        curvature = curvature / stiffness + jax.hessian(penalty)(x)
    within = abs(x - problem.unknowns(start.inputs)).max() <= start.radius
    loss = jnp.where(within, loss / stiffness + value, jnp.inf)
    notes = _DescentNotes(warm, stiffness, notes.age + 1)
    return Evaluation(x, loss, gradient / stiffness + push, curvature, notes)
