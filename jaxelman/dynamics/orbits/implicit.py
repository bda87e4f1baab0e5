"""Derivatives of orbits, by the implicit function theorem.

The derivative of an orbit is the periodic response of the network linearised along it, so the
methods that found the orbit find that too. Nothing of their iterations is kept.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Bool, Float, PyTree

from ...batching.batches import Batch
from ...batching.jobs import AbstractJob, Cost, Work, run
from ...batching.tiles import own_bytes, update_in_tiles
from ...core.results import Reason, fill_failures
from ...models.base import AbstractNetwork
from ..system import Cycle, Mask, System, Tolerance, flat_step, tile_lanes
from .jobs import Found, OrbitJob, Progress, take_turn
from .newton import close_cycle
from .settle import first_budget

Cycles = Float[Array, "*batch period n"]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def differentiable_orbits(job: OrbitJob, batch: Batch) -> Found:
    return run(job, batch)


@functools.partial(differentiable_orbits.defjvp, symbolic_zeros=True)
def _orbit_jvp(job: OrbitJob, primals: tuple[Batch], tangents: tuple[Batch]) -> tuple[Found, Found]:
    (batch,) = primals
    found = differentiable_orbits(job, batch)
    moved = {i: t for i, t in enumerate(tangents[0].arrays) if not isinstance(t, SymbolicZero)}
    states, outputs = _orbit_tangents(job.tolerance, batch, moved, found.states, found.success)
    unmoved: Any = np.zeros(found.code.shape, jax.dtypes.float0)
    return found, Found(states, outputs, jnp.zeros_like(found.residual), unmoved, unmoved, unmoved)


def shielded(tree: PyTree, success: Bool[Array, ""]) -> PyTree:
    """Stop a failed member's gradients before they are added to those of shared arrays."""

    def shield(leaf: PyTree) -> PyTree:
        if not isinstance(leaf, jax.Array) or not jnp.issubdtype(leaf.dtype, jnp.inexact):
            return leaf
        return jnp.where(success, leaf, jax.lax.stop_gradient(leaf))

    return jax.tree.map(shield, tree)


@functools.partial(jax.jit, static_argnums=0)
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
        size = own_bytes(batch) + 8 * self.size * self.period
        return Cost(size, 8 * size)

    def begin(self, batch: Batch) -> Work:
        def unstarted(forcing: Array, success: Array, **_: PyTree) -> Progress:
            zeros, unknown = jnp.zeros_like(forcing), jnp.full((), jnp.nan, forcing.dtype)
            silent = ~success | jnp.all(forcing == 0)
            return Progress(zeros, None, zeros[0], unknown, jnp.int32(0), silent)

        progress, lanes = batch.map(unstarted), tile_lanes(batch, self.size, self.period)
        progress = update_in_tiles(self._settle, batch, progress, lanes, ~progress.found)
        return Work(progress.states, (~progress.found).astype(int))

    @property
    def stages(self) -> tuple:
        return (self.finish,)

    def finish(self, batch: Batch, work: Work) -> Work:
        lanes = tile_lanes(batch, self.size, self.period, matrices=3)
        answer = update_in_tiles(self._close, batch, work.answer, lanes, work.waits_for(1))
        return Work(answer, jnp.zeros(batch.shape, int))

    def _system(
        self, network: AbstractNetwork, inputs: Array, states: Cycle, forcing: Cycle, success: Mask
    ) -> System:
        return System.of(network, inputs, self.adjoint).linearised(states, forcing, self.adjoint)

    def _in_order(self, response: Cycle) -> Cycle:
        return response[::-1] if self.adjoint else response

    def _settle(self, progress: Progress, **tile: PyTree) -> tuple[Progress, Mask]:
        # Shooting solves a stable linear system at once, so there is no point in a long run.
        limit = 2 * first_budget(self.size, self.period)
        progress, _, again = take_turn(self._system(**tile), progress, self.tolerance, limit)
        return progress._replace(states=self._in_order(progress.states)), again

    def _close(self, response: Cycle, **tile: PyTree) -> tuple[Cycle, bool]:
        closed = close_cycle(self._system(**tile), jnp.zeros_like(response), self.tolerance)
        response = jnp.where(closed.code == Reason.success, closed.states, jnp.nan)
        return self._in_order(response), False
