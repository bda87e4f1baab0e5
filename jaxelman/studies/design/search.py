"""The search behind `design_input`, for one network and one target.

It runs in rounds. After each, every input is brought exactly within the limits, and judged
by `periodic_orbit` from rest. Only an input that was judged so can be returned.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ...batching.batches import Batch
from ...core.contexts import is_transformed
from ...core.progress import progress
from ...dynamics.orbits.orbit import Orbit
from ...dynamics.orbits.periodic import periodic_orbit
from ...dynamics.stability.floquet import leading_exponent
from ..optimise.descent import choose, pick
from ..optimise.sensitivity import as_rows
from .limits import Inputs, Pair
from .problem import Problem
from .round import End, Start, descend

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
    curvature: Float[Array, "p p"] | None
    stuck: Bool[Array, ""]


class Standing(NamedTuple):
    """The whole search between rounds."""

    restarts: _Restart
    leader: _Restart
    hops: Int[Array, ""]  # that are left
    steps: Int[Array, ""]
    length: Int[Array, ""]  # the most steps of the next round
    over: Bool[Array, ""]


class Budget(NamedTuple):
    """The search ends at a relative error of `rtol`, or after `steps`."""

    rtol: Float[Array, ""]
    steps: Int[Array, ""]

    def goal(self, problem: Problem) -> Float[Array, ""] | float:
        """The loss that is low enough."""
        return -jnp.inf if problem.target is None else self.rtol**2 * problem.target_power


def search(
    problem: Problem,
    initial: Inputs | None,
    budget: Budget,
    key: PRNGKeyArray,
    restarts: int,
    show: bool | None,
) -> Standing:
    """Play rounds until the search is over."""

    packed, network = Batch.of(problem=(problem, None)), Batch.of(network=(problem.network, None))

    def play(standing: Standing) -> Standing:
        inputs, ends, steps = descend_all(packed, standing, budget, key)
        orbits = periodic_orbit(problem.network, inputs)
        responses = inputs, orbits, _leading_exponent(network, inputs, orbits)
        return _conclude(packed, standing, ends, responses, steps, budget)

    standing = open_search(packed, initial, key, count=restarts)
    if is_transformed():
        return jax.lax.while_loop(lambda standing: ~standing.over, play, standing)
    # Called from here, the orbit solver is compiled once for all losses and limits.
    with progress("Designing", None, show) as report:
        while not standing.over:
            standing = play(standing)
            loss = float(standing.leader.verdict.loss)
            report(note=f"step {int(standing.steps)}, loss {loss:.3g}")
    return standing


def _compiled(function: Callable) -> Callable:
    """`jax.jit` for a first argument that comes in a `Batch`, since it may hold functions."""

    def program(packed: Batch, *arguments: Any, **static: int) -> Any:
        with jax.default_matmul_precision("highest"):
            return function(*packed.unpack().values(), *arguments, **static)

    return jax.jit(program, static_argnames="count")


_leading_exponent = _compiled(leading_exponent)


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
def open_search(
    problem: Problem, initial: Inputs | None, key: PRNGKeyArray, count: int
) -> Standing:
    """The standing before the first round."""

    def restart(u: Inputs) -> _Restart:
        zeros, far, no = jnp.zeros_like(u), jnp.full((), jnp.inf, u.dtype), jnp.bool(False)
        unjudged = Verdict(u, problem.one_period(u, problem.rest)[0], far, far, no)
        curvature = jnp.outer(zeros, zeros) if problem.second_order else None
        return _Restart(unjudged, (zeros, zeros), jnp.nan * far, far, far, curvature, no)

    restarts = jax.vmap(restart)(_first_inputs(problem, initial, key, count))
    hops = jnp.int32(_HOPS * problem.second_order)
    # A first round with no steps has a given input judged, so that nothing worse is returned.
    length = jnp.int32(_round_length(problem) * (initial is None))
    return Standing(restarts, pick(restarts, 0), hops, jnp.int32(0), length, jnp.bool(False))


def _round_length(problem: Problem) -> int:
    return _SECOND_ORDER_ROUND if problem.second_order else _FIRST_ORDER_ROUND


@_compiled
def descend_all(
    problem: Problem, standing: Standing, budget: Budget, key: PRNGKeyArray
) -> tuple[Array, End, Array]:
    """One round: the allowed inputs that it ends with, its ends, and all steps so far."""
    verdicts, shifts, stiffness, _, radius, curvature, stuck = standing.restarts
    hop = stuck & (standing.hops > 0)
    states, radius = jax.vmap(as_rows)(verdicts.orbit.states), jnp.where(hop, jnp.inf, radius)
    starts = Start(
        verdicts.inputs, states, verdicts.loss, shifts, stiffness, radius, hop, curvature
    )
    length = jnp.minimum(standing.length, budget.steps - standing.steps)
    key = jax.random.fold_in(key, standing.steps)
    ends, steps = descend(problem, starts, hop | ~stuck, budget.goal(problem), length, key)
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
        slow &= jnp.isinf(restarts.radius)  # one that takes short moves cannot gain fast
        stuck, far = restarts.stuck | slow, ~restarts.verdict.beats(best, _DETOUR)
        restarts = jax.vmap(choose, (0, None, 0))(stuck & far, leader, restarts)
        restarts = restarts._replace(stuck=stuck)
    exact = best.usable & (best.loss <= budget.goal(problem))
    over = exact | (restarts.stuck.all() & (hops <= 0)) | (steps >= budget.steps)
    return Standing(restarts, leader, hops, steps, jnp.int32(_round_length(problem)), over)


def _update(
    problem: Problem, record: Verdict, restart: _Restart, end: End, new: Verdict, hopped: Array
) -> _Restart:
    """One restart after its round."""
    old = restart.verdict
    better = jnp.where(hopped, new.beats(record, _DETOUR), new.beats(old))
    better |= jnp.isinf(old.loss)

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
    at_rest &= (moved > 0) | ~better  # it could not begin, but now has an orbit to begin from
    stuck = at_rest | ~(radius > _LEAST_RADIUS) | (jnp.isinf(new.loss) & better)
    verdict = choose(better, new, old)
    moved_on = _Restart(
        verdict, shifts, stiffer * end.stiffness, violation, radius, end.curvature, stuck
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
