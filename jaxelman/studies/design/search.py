"""The search behind `design_input`: rounds of descent from several restarts.

After each round, every input is brought exactly within the limits, and judged by `periodic_orbit`
from rest. Only an input that was judged so can be returned. Then the multipliers and the stiffness
are updated as in the method of multipliers, a trust radius shrinks where the descent followed
another orbit than the one from rest, and restarts that are stuck hop.
"""

import functools
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ...batching.batches import Batch
from ...batching.compiling.programs import bounded_jit
from ...batching.jobs import run
from ...core.contexts import is_transformed
from ...core.fields import member_field
from ...core.progress import progress
from ...dynamics.arguments import state_size
from ...dynamics.orbits.orbit import Orbit
from ...dynamics.orbits.periodic import periodic_orbit
from ...dynamics.stability.floquet import leading_exponent
from ..optimise.descent import choose, pick
from ..optimise.jobs import AbstractDescentJob, PausedDescents, network_step_flops
from ..optimise.sensitivity import as_rows
from .limits import Inputs, Pair
from .problem import DesignProblem
from .round import RoundEnd, RoundStart, begin_round, end_round, is_round_over, step_round

_SECOND_ORDER_ROUND, _FIRST_ORDER_ROUND = 25, 400  # the most steps in a round
_PASSES_PER_STEP = 20  # over the period, for the orbit and its adjoint, in a typical step
_FIRST_NOISE = 0.2  # the size of the smallest random start, relative to the limits' scale
_LEAST_RADIUS, _SHRINK = 1e-3, 4  # a restart that strays moves this much less, down to that radius
_DETOUR = 5  # a hop is kept if its loss is at most this multiple of the best
# The search gives up after this many hops without halving the loss. A hop counts several times
# if it only finds the best loss again, and again if that loss is no near miss.
_HOPS, _SEVERAL, _NEAR_MISS = 240, 4, 1e-3
_SAME_LOSS = 0.01  # relative
# The penalty gets stiffer by this factor, unless a round cuts the violation by that one.
_STIFFENING, _VIOLATION_CUT = 8, 4
_LIMIT_ACCURACY = 0.6  # the violation that counts as none, as a power of the machine epsilon
# Two orbits are one if each entry agrees to this share of its size, and this multiple of the
# violation, which is how far enforcing the limits moved the input.
_SAME_ORBIT, _VIOLATION_GAIN = 0.01, 10


class Response(NamedTuple):
    """What a round's inputs, brought within the limits, do to the network from rest."""

    inputs: Inputs
    orbit: Orbit
    exponent: Float[Array, ""]


class JudgedInput(NamedTuple):
    """An allowed input, with the response that it gets from rest."""

    inputs: Inputs
    orbit: Orbit
    exponent: Float[Array, ""]
    loss: Float[Array, ""]  # infinite if there is no orbit
    usable: Bool[Array, ""]  # stable, and reached from rest

    def beats(self, other: "JudgedInput", factor: float = 1) -> Bool[Array, "..."]:
        return jnp.where(self.usable == other.usable, self.loss < factor * other.loss, self.usable)


class _Restart(NamedTuple):
    """What one restart keeps between rounds. See `RoundStart` too."""

    candidate: JudgedInput
    shifts: Pair
    stiffness: Float[Array, ""]
    violation: Float[Array, ""]  # of the limits, in the last round
    radius: Float[Array, ""]
    curvature: Float[Array, "p p"] | None
    stuck: Bool[Array, ""]


class SearchState(NamedTuple):
    """The whole search between rounds."""

    restarts: _Restart
    leader: _Restart
    hops: Int[Array, ""]  # that are left
    steps: Int[Array, ""]
    length: Int[Array, ""]  # the most steps of the next round
    over: Bool[Array, ""]


class Budget(eqx.Module):
    """The search ends at a relative error of `rtol`, or after `steps`."""

    steps: np.integer | Int[Array, ""]
    key: PRNGKeyArray
    rtol: Float[Array, "*batch"] = member_field(0)

    def goal(self, problem: DesignProblem) -> Float[Array, ""] | float:
        """The loss that is low enough."""
        return -jnp.inf if problem.target is None else self.rtol**2 * problem.target_power


def search(batch: Batch, restarts: int, show: bool | None = None) -> SearchState:
    """Run rounds until the search is over for each member of `problem`, `initial` and `budget`."""
    problem = batch.unpack()["problem"]
    networks = _beside_restarts(Batch.of(network=(problem.network, None)))
    job = RoundJob.of(problem, restarts)

    def one_round(state: SearchState) -> SearchState:
        members = batch.extend("state", state)
        inputs, ends, steps = run(job, members, progress=False)
        # Called from here, the orbit solver is compiled once for all losses and limits.
        orbits = periodic_orbit(networks.unpack()["network"], inputs)
        responses = Response(inputs, orbits, _leading_exponent(networks, inputs, orbits))
        return _conclude_all(members.extend("outcome", (ends, responses, steps)))

    state = open_search(restarts, batch)
    if is_transformed():
        return jax.lax.while_loop(lambda state: ~state.over.all(), one_round, state)
    with progress("Designing", None, show) as report:
        while not np.all(np.asarray(state.over)):
            state = one_round(state)
            steps, loss = jax.device_get((state.steps, state.leader.candidate.loss))
            report(note=f"step {steps.max()}, loss {loss.max():.3g}")
    return state


def _beside_restarts(networks: Batch) -> Batch:
    """Give a batch of networks one more, last, batch axis, to broadcast with the restarts."""
    pairs = zip(networks.arrays, networks.shapes, strict=True)
    return networks.replace([jnp.expand_dims(x, len(own)) if own else x for x, own in pairs])


@bounded_jit()
def _leading_exponent(networks: Batch, inputs: Array, orbits: Orbit) -> Array:
    return leading_exponent(networks.unpack()["network"], inputs, orbits)


def _first_inputs(
    problem: DesignProblem, initial: Inputs | None, key: PRNGKeyArray, count: int
) -> Array:
    """The given or the quietest input, and then ever larger noise with both signs."""
    limits = problem.limits
    noise = jax.random.normal(key, (count // 2, *limits.low.shape), limits.low.dtype)
    noise *= (
        jnp.geomspace(_FIRST_NOISE, 1, count // 2, dtype=noise.dtype)[:, None, None] * limits.scale
    )
    noise = jnp.stack([noise, -noise], 1).reshape(-1, *limits.low.shape)[: count - 1]
    first = limits.quietest if initial is None else initial
    starts = jnp.concatenate([first[None], limits.inside + noise])
    return jax.vmap(lambda u: limits.enforce(limits.filter(u)))(starts)


@bounded_jit(static=1)
def open_search(restarts: int, batch: Batch) -> SearchState:
    """Each member's state before the first round."""
    return batch.map(functools.partial(_open, restarts))


def _open(
    count: int, problem: DesignProblem, initial: Inputs | None, budget: Budget
) -> SearchState:
    def restart(u: Inputs) -> _Restart:
        zeros, far, no = jnp.zeros_like(u), jnp.full((), jnp.inf, u.dtype), jnp.bool(False)
        unjudged = JudgedInput(u, problem.one_period(u, problem.rest)[0], far, far, no)
        curvature = jnp.outer(zeros, zeros) if problem.second_order else None
        return _Restart(unjudged, (zeros, zeros), jnp.nan * far, far, far, curvature, no)

    restarts = jax.vmap(restart)(_first_inputs(problem, initial, budget.key, count))
    hops = jnp.int32(_HOPS * problem.second_order)
    # A first round with no steps has a given input judged, so that nothing worse is returned.
    length = jnp.int32(_round_length(problem) * (initial is None))
    return SearchState(restarts, pick(restarts, 0), hops, jnp.int32(0), length, jnp.bool(False))


def _round_length(problem: DesignProblem) -> int:
    return _SECOND_ORDER_ROUND if problem.second_order else _FIRST_ORDER_ROUND


class RoundJob(AbstractDescentJob):
    """One round. Its answer is the allowed inputs that it reached, its ends and the step count."""

    name: ClassVar[str] = "descending"

    @classmethod
    def of(cls, problem: DesignProblem, restarts: int) -> "RoundJob":
        period, unknowns = len(problem.limits.low), problem.limits.low.size
        one_pass = period * network_step_flops(problem.network)
        flops = _PASSES_PER_STEP * one_pass
        if problem.second_order:
            flops += (unknowns + state_size(problem.network)) * one_pass + unknowns**3
        return cls.sized(restarts * flops, _round_length(problem))

    def member_slice(
        self,
        paused: PausedDescents | None,
        problem: DesignProblem,
        initial: Inputs | None,
        budget: Budget,
        state: SearchState,
    ) -> tuple[tuple[Array, RoundEnd, Array], PausedDescents, Bool[Array, ""]]:
        starts = _round_starts(state)
        active = (starts.hop | ~state.restarts.stuck) & ~state.over
        length = jnp.minimum(state.length, budget.steps - state.steps)
        if paused is None:
            key = jax.random.fold_in(budget.key, state.steps)
            paused = PausedDescents(begin_round(problem, starts, key), jnp.int32(0))
        limit = paused.steps + self.slice_steps

        def goes_on(now: PausedDescents) -> Array:
            return (now.steps < length) & ~is_round_over(now.descents, active, budget.goal(problem))

        def step(now: PausedDescents) -> PausedDescents:
            return PausedDescents(step_round(problem, starts, now.descents), now.steps + 1)

        now = jax.lax.while_loop(lambda now: goes_on(now) & (now.steps < limit), step, paused)
        ends = end_round(problem, now.descents)
        answer = jax.vmap(problem.limits.enforce)(ends.inputs), ends, state.steps + now.steps
        return answer, now, goes_on(now)


def _round_starts(state: SearchState) -> RoundStart:
    candidates, shifts, stiffness, _, radius, curvature, stuck = state.restarts
    hop = stuck & (state.hops > 0)
    states, radius = jax.vmap(as_rows)(candidates.orbit.states), jnp.where(hop, jnp.inf, radius)
    return RoundStart(
        candidates.inputs, states, candidates.loss, shifts, stiffness, radius, hop, curvature
    )


@bounded_jit()
def _conclude_all(batch: Batch) -> SearchState:
    def member(
        problem: DesignProblem,
        initial: Inputs | None,
        budget: Budget,
        state: SearchState,
        outcome: tuple[RoundEnd, Response, Array],
    ) -> SearchState:
        return choose(state.over, state, _conclude(problem, budget, state, *outcome))

    return batch.map(member)


def _conclude(
    problem: DesignProblem,
    budget: Budget,
    state: SearchState,
    ends: RoundEnd,
    responses: Response,
    steps: Int[Array, ""],
) -> SearchState:
    """One member's state after a round."""
    before, record = state.restarts, state.leader.candidate
    candidates = jax.vmap(_judge, (None, 0))(problem, responses)
    hopped = before.stuck & (state.hops > 0)
    restarts = jax.vmap(_update, (None, None, 0, 0, 0, 0))(
        problem, record, before, ends, candidates, hopped
    )
    rival = _best_restart(restarts)
    leader = choose(record.beats(rival.candidate), state.leader, rival)
    best, hops = leader.candidate, state.hops
    if problem.second_order:
        repeats = abs(candidates.loss - best.loss) <= _SAME_LOSS * best.loss
        spent = jnp.where(repeats, _SEVERAL, 1).sum(where=hopped, dtype=hops.dtype)
        spent *= jnp.where(best.loss < _NEAR_MISS * problem.target_power, 1, _SEVERAL)
        hops = jnp.where(best.beats(record, 0.5), _HOPS, hops - spent)
        # A restart that trails, and gains little, is better spent on a hop from the leader.
        slow = ~restarts.candidate.beats(before.candidate, 0.5) & best.beats(restarts.candidate)
        slow &= jnp.isinf(restarts.radius)  # one that takes short moves cannot gain fast
        stuck, far = restarts.stuck | slow, ~restarts.candidate.beats(best, _DETOUR)
        restarts = jax.vmap(choose, (0, None, 0))(stuck & far, leader, restarts)
        restarts = restarts._replace(stuck=stuck)
    exact = best.usable & (best.loss <= budget.goal(problem))
    over = exact | (restarts.stuck.all() & (hops <= 0)) | (steps >= budget.steps)
    return SearchState(restarts, leader, hops, steps, jnp.int32(_round_length(problem)), over)


def _update(
    problem: DesignProblem,
    record: JudgedInput,
    restart: _Restart,
    end: RoundEnd,
    new: JudgedInput,
    hopped: Array,
) -> _Restart:
    """One restart after its round."""
    old = restart.candidate
    better = jnp.where(hopped, new.beats(record, _DETOUR), new.beats(old))
    better |= jnp.isinf(old.loss)

    shifts = problem.limits.excess(end.inputs, restart.shifts)
    violation = abs(jnp.stack(shifts) - jnp.stack(restart.shifts)).max()
    met = violation <= jnp.finfo(violation).eps ** _LIMIT_ACCURACY
    lagging = ~met & ~hopped & (violation > jnp.minimum(restart.violation / _VIOLATION_CUT, 1))
    stiffer = jnp.where(lagging & (end.converged | (violation > 1)), _STIFFENING, 1)
    # A loss that falls faster than the penalty rises has carried the round away.
    shifts = jax.tree.map(lambda s: s / stiffer, choose(violation > 1, restart.shifts, shifts))

    # If the orbit that was followed is not the one from rest, try again with shorter moves.
    followed = _is_same_orbit(as_rows(new.orbit.states), end.state, violation)
    strayed = ~better & ~(followed & (new.usable | ~old.usable))
    moved = abs(problem.unknowns(end.inputs - old.inputs)).max()
    radius = jnp.where(hopped, jnp.inf, jnp.where(strayed, moved / _SHRINK, 2 * restart.radius))
    at_rest = met & (end.converged | ~better) & followed & (moved < radius / _SHRINK)
    at_rest &= (moved > 0) | ~better  # it could not begin, but now has an orbit to begin from
    stuck = at_rest | ~(radius > _LEAST_RADIUS) | (jnp.isinf(new.loss) & better)
    candidate = choose(better, new, old)
    moved_on = _Restart(
        candidate, shifts, stiffer * end.stiffness, violation, radius, end.curvature, stuck
    )
    return choose(restart.stuck & ~(hopped & better), restart, moved_on)


def _is_same_orbit(
    states: Float[Array, "period n"], first: Float[Array, " n"], violation: Float[Array, ""]
) -> Bool[Array, ""]:
    sizes = abs(states).max(0)
    rounding = jnp.finfo(sizes.dtype).eps * sizes.max()  # an entry may be nothing but that
    allowed = (_SAME_ORBIT + _VIOLATION_GAIN * violation) * sizes + rounding
    return jnp.all(abs(states[0] - first) <= allowed)


def _judge(problem: DesignProblem, response: Response) -> JudgedInput:
    inputs, orbit, exponent = response
    loss = problem.loss(orbit, inputs)
    valid = orbit.success & jnp.isfinite(loss)
    usable = valid & orbit.settled & (exponent < 0)
    return JudgedInput(inputs, orbit, exponent, jnp.where(valid, loss, jnp.inf), usable)


def _best_restart(restarts: _Restart) -> _Restart:
    usable, losses = restarts.candidate.usable, restarts.candidate.loss
    return pick(restarts, jnp.where(usable | ~usable.any(), losses, jnp.inf).argmin())
