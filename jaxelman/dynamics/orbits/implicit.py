"""Derivatives of orbits, by the implicit function theorem.

A change of the weights or inputs moves the orbit by the periodic solution of
`v[k + 1] = J[k] v[k] + b[k]`, where `b` is the change of each step. That is the periodic response
of the linearised network, so the methods that found the orbit find it too. A gradient solves the
transposed system backwards in time: the adjoint method. Nothing of the iterations is kept.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Bool, Float, PyTree

from ...batching.batches import Batch
from ...batching.jobs import FINISHED, AbstractJob, Cost, Work, run
from ...batching.plan import cost_of_steps, plan_tiles
from ...batching.programs import bounded_jit
from ...batching.tiles import update_in_tiles
from ...core.contexts import standard_modes
from ...core.results import Reason, fill_failures
from ...models.base import AbstractNetwork
from ..system import Cycle, Mask, PeriodicSystem, flat_step
from ..tolerance import Tolerance
from .jobs import FlatOrbit, OrbitJob
from .newton import NewtonIterate, close_cycle
from .settle import Schedule, Settling, shooting_cost, take_turn

Cycles = Float[Array, "*batch period n"]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def differentiable_orbits(job: OrbitJob, batch: Batch) -> FlatOrbit:
    return run(job, batch)


@functools.partial(differentiable_orbits.defjvp, symbolic_zeros=True)
@standard_modes
def _orbit_jvp(
    job: OrbitJob, primals: tuple[Batch], tangents: tuple[Batch]
) -> tuple[FlatOrbit, FlatOrbit]:
    (batch,) = primals
    found = differentiable_orbits(job, batch)
    moved = {i: t for i, t in enumerate(tangents[0].arrays) if not isinstance(t, SymbolicZero)}
    states, outputs = _orbit_tangents(job.tolerance, batch, moved, found.states, found.success)
    unmoved: Any = np.zeros(found.code.shape, jax.dtypes.float0)
    return found, FlatOrbit(
        states, outputs, jnp.zeros_like(found.residual), unmoved, unmoved, unmoved
    )


def shielded(tree: PyTree, success: Bool[Array, ""]) -> PyTree:
    """Stop a failed member's gradients before they are added to those of shared arrays."""

    def shield(leaf: PyTree) -> PyTree:
        if not isinstance(leaf, jax.Array) or not jnp.issubdtype(leaf.dtype, jnp.inexact):
            return leaf
        return jnp.where(success, leaf, jax.lax.stop_gradient(leaf))

    return jax.tree.map(shield, tree)


@bounded_jit(static=1)
def _orbit_tangents(
    tolerance: Tolerance, batch: Batch, moved: dict[int, Array], states: Cycles, success: Array
) -> tuple[Cycles, PyTree]:
    states = fill_failures(states, success, 0)
    weights = {index: batch.arrays[index] for index in moved}

    def along(weights: dict[int, Array], **cycles: Cycles) -> Batch:
        given = batch.unpack([weights.get(i, array) for i, array in enumerate(batch.arrays)])
        return Batch.of(
            network=(given["network"], None),
            inputs=(given["inputs"], 2),
            success=(success, 0),
            **{name: (cycle, 2) for name, cycle in cycles.items()},
        )

    def step_member(network: AbstractNetwork, inputs: Array, success: Array, states: Array):
        network, inputs = shielded((network, inputs), success)
        return shielded(jax.vmap(functools.partial(flat_step, network))(states, inputs), success)

    def step(weights: dict[int, Array], states: Cycles) -> tuple[Cycles, PyTree]:
        return along(weights, states=states).map(step_member)

    def defect(change: Cycles) -> Cycles:
        pushed = jax.jvp(lambda states: step(weights, states)[0], (states,), (change,))[1]
        return jnp.roll(change, -1, -2) - fill_failures(pushed, success, 0)

    def respond(adjoint: bool, _: object, forcing: Cycles) -> Cycles:
        period, size = states.shape[-2:]
        job = _ResponseJob(size, period, Tolerance(tolerance.rtol, 0.0), adjoint)
        return run(job, along({}, states=states, forcing=forcing))

    forcing = jax.jvp(lambda weights: step(weights, states)[0], (weights,), (moved,))[1]
    change = jax.lax.custom_linear_solve(
        defect, forcing, functools.partial(respond, False), functools.partial(respond, True)
    )
    return change, jax.jvp(step, (weights, states), (moved, change))[1][1]


@dataclasses.dataclass(frozen=True)
class _ResponseJob(AbstractJob):
    """The periodic response to `forcing` of `network`, linearised along `states`."""

    size: int
    period: int
    tolerance: Tolerance
    adjoint: bool

    def cost(self, batch: Batch) -> Cost:
        return cost_of_steps(batch, self.size, self.period, 4 * self.period + 64)

    @property
    def stages(self) -> tuple[Callable[[Batch, Work], Work], ...]:
        return (self._whole_cycles,)

    def begin(self, batch: Batch) -> Work:
        def unstarted(forcing: Array, success: Array, **_: PyTree) -> tuple[Settling, Array]:
            zeros = jnp.zeros_like(forcing)
            return Settling.at(zeros[0], found=~success | jnp.all(forcing == 0)), zeros

        plan = plan_tiles(batch, self.size, self.period)
        # Shooting solves a stable linear system at once, so there is no point in a long run.
        total = 3 * shooting_cost(self.size, self.period)
        settle = functools.partial(self._settle, Schedule.of(plan, self.size, self.period, total))
        record = batch.map(unstarted)
        runs, responses = update_in_tiles(settle, batch, record, plan.lanes, record[0].going)
        return Work(responses, jnp.where(runs.found, FINISHED, 1).astype(jnp.int8))

    def _whole_cycles(self, batch: Batch, work: Work) -> Work:
        lanes = plan_tiles(batch, self.size, self.period, matrices=3).lanes
        responses = update_in_tiles(self._close, batch, work.answer, lanes, work.waits_for(1))
        return Work(responses, jnp.full(batch.shape, FINISHED, jnp.int8))

    def _system(
        self, network: AbstractNetwork, inputs: Array, states: Cycle, forcing: Cycle, success: Mask
    ) -> PeriodicSystem:
        system = PeriodicSystem.of(network, inputs, self.adjoint)
        return system.linearised(states, forcing, self.adjoint)

    def _in_order(self, response: Cycle) -> Cycle:
        return response[::-1] if self.adjoint else response

    def _settle(
        self, schedule: Schedule, record: tuple[Settling, Cycle], **tile: PyTree
    ) -> tuple[tuple[Settling, Cycle], Mask]:
        runs, response, _ = take_turn(self._system(**tile), record[0], self.tolerance, schedule)
        return (runs, self._in_order(response)), runs.going

    def _close(self, response: Cycle, **tile: PyTree) -> tuple[Cycle, bool]:
        start = NewtonIterate.at(jnp.zeros_like(response))
        end = close_cycle(self._system(**tile), start, self.tolerance)
        return self._in_order(jnp.where(end.code == Reason.success, end.cycle, jnp.nan)), False
