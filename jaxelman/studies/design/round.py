"""One round of the search for an input: all restarts descend side by side.

The limits enter as an augmented Lagrangian, whose multipliers stay fixed within the round.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ..optimise.descent import FIRST_DAMPING, Point, Search, advance, begin
from ..optimise.sensitivity import Vector
from .limits import Inputs, Pair
from .problem import Problem, WarmStart

_LEAST_GAIN = 1e-9  # relative to the loss
# After a hop, a pull towards a quiet input keeps the first steps out of saturation. It starts at
# this multiple of the loss before the hop, fades by this factor, and ends after this many steps.
_PULL, _FADE, _PULLED_STEPS = 30, 0.6, 10


class Start(NamedTuple):
    """Where one restart begins a round."""

    inputs: Inputs
    states: Float[Array, "period n"]
    loss: Float[Array, ""]
    shifts: Pair  # the Lagrange multipliers, over the stiffness
    stiffness: Float[Array, ""]  # of the penalty; NaN lets the first gradient set it
    radius: Float[Array, ""]  # how far an unknown may move
    hop: Bool[Array, ""]  # whether to jump away from `inputs` first
    curvature: Float[Array, "p p"] | None  # of the loss there, which guides a hop


class End(NamedTuple):
    """Where it ends."""

    inputs: Inputs  # not yet exactly within the limits
    state: Vector
    stiffness: Float[Array, ""]
    curvature: Float[Array, "p p"] | None
    converged: Bool[Array, ""]


class _Notes(NamedTuple):
    warm: WarmStart
    stiffness: Float[Array, ""]
    age: Int[Array, ""]


def descend(
    problem: Problem,
    starts: Start,
    active: Bool[Array, " restarts"],
    goal: Float[Array, ""] | float,
    max_steps: Int[Array, ""],
    key: PRNGKeyArray,
) -> tuple[End, Int[Array, ""]]:
    """Step until the active restarts converge, or one of them is well below `goal`."""

    def step(start: Start, search: Search) -> Search:
        # A long step can lower the loss and land in saturation, where no gradient leads back.
        longest = 1 + abs(search.point.x).max() if problem.second_order else None
        objective = functools.partial(_penalised, problem, start)
        return advance(objective, search, rtol=_LEAST_GAIN, longest=longest)

    def unfinished(carry: tuple[Search, Array]) -> Array:
        searches, steps = carry
        arrived = searches.point.loss * searches.point.notes.stiffness <= goal / 4
        return (steps < max_steps) & (active & ~searches.done).any() & ~(active & arrived).any()

    # One draw serves all purposes, since each takes long to compile.
    normal = jax.random.normal(key, (len(active), 4 + starts.inputs[0].size), starts.loss.dtype)
    chances, noise = jax.scipy.special.erf(abs(normal[:, :4]) / 2**0.5), normal[:, 4:]
    searches = jax.vmap(_begin, (None, 0, 0, 0))(problem, starts, noise, chances)
    searches, steps = jax.lax.while_loop(
        unfinished,
        lambda carry: (jax.vmap(step)(starts, carry[0]), carry[1] + 1),
        (searches, jnp.int32(0)),
    )
    x, _, _, curvature, (warm, stiffness, _) = searches.point
    return End(jax.vmap(problem.inputs)(x), warm.state, stiffness, curvature, searches.done), steps


def _begin(problem: Problem, start: Start, noise: Vector, chances: Float[Array, " 4"]) -> Search:
    x, states, damping = problem.unknowns(start.inputs), start.states, FIRST_DAMPING
    if problem.second_order:
        x = jnp.where(start.hop, _hop(problem, start, noise, chances), x)
        damping = jnp.fmin(start.loss / problem.target_power, damping)
    warm = WarmStart(states[0], jnp.eye(states.shape[1], dtype=x.dtype), abs(states).max())
    return begin(x, _Notes(warm, start.stiffness, jnp.int32(0)), problem.second_order, damping)


def _hop(problem: Problem, start: Start, noise: Vector, chances: Float[Array, " 4"]) -> Vector:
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
    along = x + (1 + 3 * size) * spread * flat
    shaken = centre + spread * (0.7 * jnp.clip((x - centre) / spread, -2, 2) + (0.3 + size) * noise)
    shares = jnp.square(flat).reshape(period, -1).sum(1).cumsum()
    apart = abs(jnp.arange(period) - jnp.sum(shares < when * shares[-1]))
    window = jnp.minimum(apart, period - apart) <= 2 * (period / 2) ** width
    shaken = jnp.where(jnp.repeat(window, len(x) // period), shaken, x)
    return jnp.where(kind < 0.3, along, shaken)


def _centre_and_spread(problem: Problem, u: Inputs) -> tuple[Vector, Float[Array, ""]]:
    """The unknowns of the mean input, and a typical distance from them that ignores spikes."""
    centre = problem.unknowns(jnp.broadcast_to(u.mean(0), u.shape))
    spread = jnp.square(jnp.sqrt(abs(problem.unknowns(u) - centre)).mean()) * 1.5
    return centre, jnp.where(spread > 0, spread, 1)


def _penalised(problem: Problem, start: Start, x: Vector, notes: _Notes) -> Point:
    """The augmented Lagrangian over its stiffness, which rids it of the loss's own scale."""
    _, loss, gradient, curvature, warm = problem.evaluate(x, notes.warm)
    slope = abs(gradient).max() + abs(loss) / len(x)
    stiffness = jnp.where(jnp.isnan(notes.stiffness), 4 * slope, notes.stiffness)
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
    notes = _Notes(warm, stiffness, notes.age + 1)
    return Point(x, loss, gradient / stiffness + push, curvature, notes)
