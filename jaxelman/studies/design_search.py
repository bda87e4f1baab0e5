"""The search behind `design_input`, for one network and one target.

It runs in rounds. After each, every input is brought exactly within the limits, and judged
by `periodic_orbit` from rest. Only an input that was judged so can be returned.
"""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ..core.progress import progress
from ..core.threads import is_transformed
from ..orbits.floquet import leading_exponent
from ..orbits.orbit import Orbit
from ..orbits.periodic import periodic_orbit
from .descent import choose, pick
from .design_problem import Problem
from .design_round import End, Start, descend
from .limits import Inputs, Pair
from .sensitivity import Vector, as_rows

_SECOND_ORDER_ROUND, _FIRST_ORDER_ROUND = 25, 400  # the most steps in a round
_LEAST_RADIUS = 1e-3
_DETOUR = 5  # a hop is kept if its loss is at most this multiple of the best
# The search gives up after this many hops without halving the loss. A hop counts several times
# if it only finds the best loss again, and again if that loss is no near miss.
_HOPS, _SEVERAL, _NEAR_MISS = 240, 4, 1e-3

Response = tuple[Inputs, Orbit, Float[Array, ""]]  # with the leading exponent


class Verdict(NamedTuple):
    """An allowed input, with the response that it gets from rest."""

    inputs: Inputs
    orbit: Orbit
    exponent: Float[Array, ""]
    loss: Float[Array, ""]  # infinite if there is no orbit
    usable: Bool[Array, ""]  # stable, and reached from rest

    def beats(self, other: "Verdict", factor: float = 1) -> Bool[Array, "..."]:
        return jnp.where(self.usable == other.usable, self.loss < factor * other.loss, self.usable)


class _Restart(NamedTuple):
    """What one restart keeps between rounds. See `Start` too."""

    verdict: Verdict
    shifts: Pair
    stiffness: Float[Array, ""]
    violation: Float[Array, ""]  # of the limits, in the last round
    radius: Float[Array, ""]
    slack: Vector
    stuck: Bool[Array, ""]


class Standing(NamedTuple):
    """The whole search between rounds."""

    restarts: _Restart
    leader: _Restart
    hops: Int[Array, ""]  # that are left
    steps: Int[Array, ""]
    over: Bool[Array, ""]


class Budget(NamedTuple):
    """The search ends at a loss of `goal`, or after `steps`."""

    goal: Float[Array, ""]
    steps: Int[Array, ""]


def search(
    problem: Problem, initial: Inputs | None, budget: Budget, key: PRNGKeyArray, restarts: int
) -> Standing:
    """Play rounds until the search is over."""

    def respond(inputs: Float[Array, "restarts period r"]) -> Response:
        orbits = periodic_orbit(problem.network, inputs)
        return inputs, orbits, leading_exponent(problem.network, inputs, orbits)

    def play(standing: Standing) -> Standing:
        inputs, ends, steps = _descend(problem, standing, budget, key)
        return _conclude(problem, standing, ends, respond(inputs), steps, budget)

    standing = _open(problem, respond(_first_inputs(problem, initial, key, restarts)))
    if is_transformed():
        return jax.lax.while_loop(lambda standing: ~standing.over, play, standing)
    # Called from here, the orbit solver is compiled once for all losses and limits.
    with progress("Designing", None) as report:
        while not standing.over:
            standing = play(standing)
            loss = float(standing.leader.verdict.loss)
            report(note=f"step {int(standing.steps)}, loss {loss:.3g}")
    return standing


def _compiled(function: Callable) -> Callable:
    return eqx.filter_jit(jax.default_matmul_precision("highest")(function))


@_compiled
def _first_inputs(problem: Problem, initial: Inputs | None, key: PRNGKeyArray, count: int) -> Array:
    """The given or the quietest input, and then ever larger noise with both signs."""
    limits = problem.limits
    noise = jax.random.normal(key, (count // 2, *limits.low.shape), limits.low.dtype)
    noise *= jnp.geomspace(0.2, 1, count // 2, dtype=noise.dtype)[:, None, None] * limits.scale
    noise = jnp.stack([noise, -noise], 1).reshape(-1, *limits.low.shape)[: count - 1]
    first = limits.quietest if initial is None else initial
    starts = jnp.concatenate([first[None], limits.inside + noise])
    return jax.vmap(lambda u: limits.enforce(limits.filter(u)))(starts)


@_compiled
def _open(problem: Problem, responses: Response) -> Standing:
    def restart(response: Response) -> _Restart:
        verdict = _judge(problem, response)
        zeros, far = jnp.zeros_like(verdict.inputs), jnp.full_like(verdict.loss, jnp.inf)
        return _Restart(
            verdict, (zeros, zeros), jnp.nan * far, far, far, zeros.ravel(), jnp.bool(False)
        )

    restarts = jax.vmap(restart)(responses)
    hops = jnp.int32(_HOPS * problem.second_order)
    return Standing(restarts, _foremost(restarts), hops, jnp.int32(0), jnp.bool(False))


@_compiled
def _descend(
    problem: Problem, standing: Standing, budget: Budget, key: PRNGKeyArray
) -> tuple[Array, End, Array]:
    verdicts, shifts, stiffness, _, radius, slack, stuck = standing.restarts
    hop = stuck & (standing.hops > 0)
    states, radius = jax.vmap(as_rows)(verdicts.orbit.states), jnp.where(hop, jnp.inf, radius)
    starts = Start(verdicts.inputs, states, verdicts.loss, shifts, stiffness, radius, hop, slack)
    length = _SECOND_ORDER_ROUND if problem.second_order else _FIRST_ORDER_ROUND
    length = jnp.minimum(length, budget.steps - standing.steps)
    key = jax.random.fold_in(key, standing.steps)
    ends, steps = descend(problem, starts, hop | ~stuck, budget.goal, length, key)
    return jax.vmap(problem.limits.enforce)(ends.inputs), ends, standing.steps + steps


@_compiled
def _conclude(
    problem: Problem,
    standing: Standing,
    ends: End,
    responses: Response,
    steps: Array,
    budget: Budget,
) -> Standing:
    before, record = standing.restarts, standing.leader.verdict
    verdicts = jax.vmap(_judge, (None, 0))(problem, responses)
    hopped = before.stuck & (standing.hops > 0)
    restarts = jax.vmap(_update, (None, None, 0, 0, 0, 0))(
        problem, record, before, ends, verdicts, hopped
    )
    rival = _foremost(restarts)
    leader = choose(record.beats(rival.verdict), standing.leader, rival)
    best, hops = leader.verdict, standing.hops
    if problem.second_order:
        repeats = abs(verdicts.loss - best.loss) <= 0.01 * best.loss
        spent = jnp.where(repeats, _SEVERAL, 1).sum(where=hopped, dtype=hops.dtype)
        spent *= jnp.where(best.loss < _NEAR_MISS * problem.target_power, 1, _SEVERAL)
        hops = jnp.where(best.beats(record, 0.5), _HOPS, hops - spent)
        # A restart that trails, and gains little, is better spent on a hop from the leader.
        slow = ~restarts.verdict.beats(before.verdict, 0.5) & best.beats(restarts.verdict)
        stuck, far = restarts.stuck | slow, ~restarts.verdict.beats(best, _DETOUR)
        restarts = jax.vmap(choose, (0, None, 0))(stuck & far, leader, restarts)
        restarts = restarts._replace(stuck=stuck)
    exact = best.usable & (best.loss <= budget.goal)
    over = exact | (restarts.stuck.all() & (hops <= 0)) | (steps >= budget.steps)
    return Standing(restarts, leader, hops, steps, over)


def _update(
    problem: Problem, record: Verdict, restart: _Restart, end: End, new: Verdict, hopped: Array
) -> _Restart:
    """One restart after its round."""
    old = restart.verdict
    better = jnp.where(hopped, new.beats(record, _DETOUR), new.beats(old))

    shifts = problem.limits.excess(end.inputs, restart.shifts)
    violation = abs(jnp.stack(shifts) - jnp.stack(restart.shifts)).max()
    met = violation <= jnp.finfo(violation).eps ** 0.6
    lagging = ~met & ~hopped & (violation > jnp.minimum(restart.violation / 4, 1))
    stiffer = jnp.where(lagging & (end.converged | (violation > 1)), 8, 1)
    # A loss that falls faster than the penalty rises has carried the round away.
    shifts = jax.tree.map(lambda s: s / stiffer, choose(violation > 1, restart.shifts, shifts))

    # If the orbit that was followed is not the one from rest, try again with shorter moves.
    states = as_rows(new.orbit.states)
    followed = abs(states[0] - end.state).max() <= (0.01 + 10 * violation) * abs(states).max()
    strayed = ~better & ~(followed & (new.usable | ~old.usable))
    moved = abs(problem.unknowns(end.inputs - old.inputs)).max()
    radius = jnp.where(hopped, jnp.inf, jnp.where(strayed, moved / 4, 2 * restart.radius))
    at_rest = met & (end.converged | ~better) & followed & (moved < radius / 4)
    stuck = at_rest | ~(radius > _LEAST_RADIUS)
    verdict = choose(better, new, old)
    moved_on = _Restart(
        verdict, shifts, stiffer * end.stiffness, violation, radius, end.slack, stuck
    )
    return choose(restart.stuck & ~(hopped & better), restart, moved_on)


def _judge(problem: Problem, response: Response) -> Verdict:
    inputs, orbit, exponent = response
    loss = problem.loss(orbit, inputs)
    valid = orbit.success & jnp.isfinite(loss)
    usable = valid & orbit.settled & (exponent < 0)
    return Verdict(inputs, orbit, exponent, jnp.where(valid, loss, jnp.inf), usable)


def _foremost(restarts: _Restart) -> _Restart:
    usable, losses = restarts.verdict.usable, restarts.verdict.loss
    return pick(restarts, jnp.where(usable | ~usable.any(), losses, jnp.inf).argmin())
