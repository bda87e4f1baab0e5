"""The periodic response of a network that is linearised along its orbit, or of its adjoint.

Forwards, this is `v[k + 1] = J[k] v[k] + b[k]`. The adjoint runs backwards in time:
`w[k - 1] = J[k]ᵀ w[k] + H[k]ᵀ c[k] + b[k]`, where H is the Jacobian of the outputs. The methods
that found the orbit solve both.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

from ...batching.batches import Batch
from ...batching.compiling.rows import for_rows
from ...batching.jobs import FINISHED, AbstractJob, Cost, Work
from ...batching.linalg import for_adjoint
from ...batching.plan import block_rows, cost_of_steps, is_minibatch, plan_tiles
from ...batching.tiles import each_member, update_in_tiles
from ...core.fields import Ranked
from ...core.results import Reason
from ...models.base import AbstractNetwork
from ..system import Cycle, Mask, PeriodicSystem, State, flat_step
from ..tolerance import Tolerance
from .minibatch import Minibatch
from .newton import NewtonIterate, close_cycle
from .settle import Schedule, Settling, shooting_cost, take_turn

_WHOLE_CYCLES = 1  # the one stage: Newton's method, for a response that does not settle


def inexact_step(network: AbstractNetwork, state: Array, u: Array) -> tuple[Array, list[Array]]:
    """`flat_step`, with a list of the outputs that have derivatives."""
    following, y = flat_step(network, state, u)
    return following, [leaf for leaf in jax.tree.leaves(y) if eqx.is_inexact_array(leaf)]


def as_rows(cycles: Float[Array, "members period n"]) -> Float[Array, "rows n"]:
    return cycles.reshape(math.prod(cycles.shape[:2]), cycles.shape[2])


def stand_ins(cycles: list[Array], success: Bool[Array, " members"]) -> list[Array]:
    """One step of a solved member, to take the place of each step of a failed one.

    There its gradient of zero stays zero. To mask that gradient afterwards instead, each member
    would need its own gradient of the weights, which is n² numbers.
    """
    steps = jax.lax.stop_gradient([cycle[success.argmax(), 0] for cycle in cycles])
    return [jnp.where(success.any(), step, 0) for step in steps]


def solved_rows(
    rows: list[Array], solved: Bool[Array, " rows"], others: list[Array]
) -> list[Array]:
    """The rows, with the `stand_ins` in place of those that are not solved."""
    return [jnp.where(solved[:, None], *pair) for pair in zip(rows, others, strict=True)]


def without_nan(network: AbstractNetwork) -> AbstractNetwork:
    """Under a caller's `vmap`, weights that look shared may be one failed member's own."""

    def clean(leaf: PyTree) -> PyTree:
        return jnp.where(jnp.isnan(leaf), 0, leaf) if eqx.is_inexact_array(leaf) else leaf

    return jax.tree.map(clean, network)


@dataclasses.dataclass(frozen=True)
class ResponseJob(AbstractJob):
    """The response of `network`, linearised along `states`, in the members with `success`.

    The arguments `forcing` and `output_forcing` are b and, for the adjoint, c.
    """

    name: ClassVar[str] = "differentiating"

    size: int
    period: int
    tolerance: Tolerance
    max_periods: int
    adjoint: bool

    def cost(self, batch: Batch) -> Cost:
        return cost_of_steps(batch, self.size, self.period, 4 * self.period + 64)

    @property
    def stages(self) -> tuple[Callable[[Batch, Work], Work], ...]:
        return (self._whole_cycles,)

    def seldom_needs_stages(self, batch: Batch) -> bool:
        return is_minibatch(batch, self.size)

    def begin(self, batch: Batch) -> Work:
        if is_minibatch(batch, self.size):
            return self._together(batch)
        return self._in_tiles(batch)

    def _together(self, batch: Batch) -> Work:
        """Settle the responses of members that share their weights, as a `Minibatch`."""
        network, each = each_member(batch, shared="network")
        inputs, states, success = each["inputs"], each["states"], each["success"]

        step_one = functools.partial(inexact_step, without_nan(network))
        own, with_own = [states, inputs], lambda own: self._linearise(step_one, *own)
        if block_rows(batch, self.size, self.period) == batch.size * self.period:
            # These operations are the very ones of `implicit.py`, so XLA does them only once.
            rows = solved_rows(
                [*map(as_rows, own)], jnp.repeat(success, self.period), stand_ins(own, success)
            )
            linearise = functools.partial(self._linearise, for_rows(step_one, *rows, in_loop=False))
            rows, with_own = _at_all_steps(linearise, *rows)
            own = [array.reshape(states.shape[:2] + array.shape[1:]) for array in rows]
        forcings = each["forcing"], [ranked.value for ranked in each["output_forcing"]]

        def at_step(k: Array | int) -> tuple:
            return jax.tree.map(
                lambda whole: jax.lax.dynamic_index_in_dim(whole, k, 1, False), (own, *forcings)
            )

        def member(vector: Array, own: list[Array], forcing: Array, outputs: list[Array]) -> Array:
            return self._apply(with_own(own), vector, forcing, outputs)

        members = jax.vmap(for_rows(member, states[:, 0], *at_step(0), in_loop=True))

        def step(vectors: Array, k: Array) -> tuple[Array, None]:
            return members(vectors, *at_step(k)), None

        runs = Minibatch(step, self.period, self.tolerance, is_linear=True, backwards=self.adjoint)
        settled = runs.settle(jnp.zeros_like(states[:, 0]), self.max_periods)
        stage = jnp.where(settled.found | ~success, FINISHED, _WHOLE_CYCLES).astype(jnp.int8)
        return Work(
            settled.states.reshape(*batch.shape, self.period, self.size), stage.reshape(batch.shape)
        )

    def _in_tiles(self, batch: Batch) -> Work:
        def unstarted(forcing: Array, success: Array, **_: PyTree) -> tuple[Settling, Array]:
            return Settling.at(jnp.zeros_like(forcing[0]), found=~success), jnp.zeros_like(forcing)

        plan = plan_tiles(batch, self.size, self.period)
        # Shooting solves a stable linear system at once, so there is no point in a long run.
        total = 3 * shooting_cost(self.size, self.period)
        schedule = Schedule.of(plan, self.size, self.period, total)._replace(is_linear=True)
        settle = functools.partial(self._settle, schedule)
        runs, responses = batch.map(unstarted)
        runs, responses = update_in_tiles(settle, batch, (runs, responses), plan.lanes, ~runs.found)
        return Work(responses, jnp.where(runs.found, FINISHED, _WHOLE_CYCLES).astype(jnp.int8))

    def _whole_cycles(self, batch: Batch, work: Work) -> Work:
        plan = plan_tiles(batch, self.size, self.period, matrices=3)
        lanes = plan.narrowed(1).lanes if is_minibatch(batch, self.size) else plan.lanes
        pending = work.waits_for(_WHOLE_CYCLES)
        responses = update_in_tiles(self._close, batch, work.answer, lanes, pending)
        return Work(responses, jnp.full(batch.shape, FINISHED, jnp.int8))

    def _system(
        self,
        network: AbstractNetwork,
        inputs: Array,
        states: Cycle,
        forcing: Cycle,
        output_forcing: list[Ranked],
        success: Mask,
    ) -> PeriodicSystem:
        """The linear system of a tile."""
        system = PeriodicSystem.of(network, inputs)

        def with_outputs(state: State, u: Array) -> tuple[State, list[Array]]:
            following, y = system.step(state, u)
            return following, [*filter(eqx.is_inexact_array, jax.tree.leaves(y))]

        with for_adjoint() if self.adjoint else contextlib.nullcontext():
            linearise = functools.partial(self._linearise, with_outputs)
            own, with_own = _at_all_steps(linearise, states, inputs)

        def step(vector: State, at: tuple) -> tuple[State, None]:
            own, forcing, outputs = at
            return self._apply(with_own(own), vector, forcing, outputs), None

        sequences = own, forcing, [ranked.value for ranked in output_forcing]
        return PeriodicSystem(jax.jit(step, inline=True), jax.tree.map(self._in_order, sequences))

    def _linearise(self, step: Callable, state: Array, u: Array) -> Callable:
        if self.adjoint:
            return jax.vjp(lambda state: step(state, u), state)[1]
        return jax.linearize(lambda state: step(state, u)[0], state)[1]

    def _apply(
        self, derivative: Callable, vector: Array, forcing: Array, outputs: list[Array]
    ) -> Array:
        """One step of the linear system."""
        return forcing + (derivative((vector, outputs))[0] if self.adjoint else derivative(vector))

    def _in_order(self, sequence: Array) -> Array:
        return sequence[::-1] if self.adjoint else sequence

    def _settle(
        self, schedule: Schedule, record: tuple[Settling, Cycle], **tile: PyTree
    ) -> tuple[tuple[Settling, Cycle], Mask]:
        runs, response, _ = take_turn(self._system(**tile), record[0], self.tolerance, schedule)
        # With no forcing the response is zero, whether or not it attracts.
        is_silent = (response == 0).all((0, 1)) & (runs.gap == 0)
        return (runs._replace(found=runs.found | is_silent), self._in_order(response)), runs.going

    def _close(self, response: Cycle, **tile: PyTree) -> tuple[Cycle, bool]:
        start = NewtonIterate.at(jnp.zeros_like(response))
        end = close_cycle(self._system(**tile), start, self.tolerance)
        return self._in_order(jnp.where(end.code == Reason.success, end.cycle, jnp.nan)), False


def _at_all_steps(
    linearise: Callable[[Array, Array], PyTree], states: Array, inputs: Array
) -> tuple[list[Array], Callable[[list[Array]], Callable]]:
    """Linearise the steps along the first axis all at once, and keep what the derivatives need.

    Returns:
        The arrays that differ from step to step, such as slopes. And a function from one step's
        arrays to its derivative, which holds the rest.
    """
    found = {}

    def own_arrays(state: Array, u: Array) -> list[Array]:
        leaves, found["structure"] = jax.tree.flatten(linearise(state, u))
        # `vmap` passes weights through as they are. Returning them would copy them for each step.
        found["shared"] = [None if type(leaf) is type(state) else leaf for leaf in leaves]
        return [leaf for leaf in leaves if type(leaf) is type(state)]

    def with_own(own: list[Array]) -> Callable:
        supply = iter(own)
        leaves = [next(supply) if leaf is None else leaf for leaf in found["shared"]]
        return found["structure"].unflatten(leaves)

    return jax.vmap(own_arrays)(states, inputs), with_own
