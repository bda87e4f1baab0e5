"""Derivatives of orbits, by the implicit function theorem.

A change of the weights or inputs changes each step's state by some b[k] and its output by c[k]. The
orbit then moves by the periodic solution of `v[k + 1] = J[k] v[k] + b[k]`, and its outputs by
`H[k] v[k] + c[k]`. A gradient solves the transposed system: the adjoint method. `response.py`
solves both, so nothing of the iterations that found the orbit is kept.
"""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Bool, Float, PyTree

from ...batching.batches import Batch
from ...batching.compiling.programs import bounded_jit
from ...batching.compiling.rows import for_rows
from ...batching.jobs import run
from ...batching.plan import block_rows, is_minibatch
from ...batching.tiles import each_member
from ...core.contexts import standard_modes
from ...core.fields import Ranked
from ...core.internals import any_across_vmap
from ...core.results import fill_failures
from ...models.base import AbstractNetwork
from ...models.offers import is_built_in
from ..tolerance import Tolerance
from .jobs import OrbitJob
from .orbit import FlatOrbit
from .response import ResponseJob, as_rows, inexact_step, solved_rows, stand_ins, without_nan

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
    states, outputs = _orbit_tangents(job, batch, moved, found.states, found.success)
    supply = iter(outputs)

    def tangent_of(leaf: Array) -> Any:
        return (
            next(supply) if eqx.is_inexact_array(leaf) else np.zeros(leaf.shape, jax.dtypes.float0)
        )

    outputs, flags = jax.tree.map(
        tangent_of, (found.outputs, (found.code, found.success, found.settled))
    )
    return found, FlatOrbit(states, outputs, jnp.zeros_like(found.residual), *flags)


def shielded(tree: PyTree, success: Bool[Array, "*lanes"]) -> PyTree:
    """Stop a failed member's gradients before they are added to those of shared arrays.

    The tree is one member's, or a tile's.
    """

    def shield(leaf: PyTree) -> PyTree:
        if not isinstance(leaf, jax.Array) or not jnp.issubdtype(leaf.dtype, jnp.inexact):
            return leaf
        return jnp.where(success, leaf, jax.lax.stop_gradient(leaf))

    return jax.tree.map(shield, tree)


@bounded_jit(static=1)
def _orbit_tangents(
    job: OrbitJob, batch: Batch, moved: dict[int, Array], states: Cycles, success: Array
) -> tuple[Cycles, list[Array]]:
    weights = {index: batch.arrays[index] for index in moved}

    def arguments(weights: dict[int, Array]) -> dict[str, tuple[PyTree, int | None]]:
        given = batch.unpack([weights.get(i, array) for i, array in enumerate(batch.arrays)])
        return {"network": (given["network"], None), "inputs": (given["inputs"], 2)}

    def step(weights: dict[int, Array], states: Cycles) -> tuple[Cycles, list[Array]]:
        members = Batch.of(**arguments(weights), states=(states, 2), success=(success, 0))
        return _step_all(members, job.size)

    def push(change: Cycles) -> tuple[Cycles, list[Array]]:
        pushed = jax.jvp(functools.partial(step, weights), (states,), (change,))[1]
        return fill_failures(pushed, success, 0)

    def respond(adjoint: bool, forcing: Cycles, outputs: list[Array]) -> Cycles:
        ranked = [Ranked(leaf, leaf.ndim - success.ndim) for leaf in outputs]
        given = Batch.of(
            **arguments({}),
            states=(states, 2),
            success=(success, 0),
            forcing=(forcing, 2),
            output_forcing=(ranked, None),
        )
        tolerance = Tolerance(job.tolerance.rtol, 0.0)
        return run(ResponseJob(job.size, job.period, tolerance, job.max_periods, adjoint), given)

    def defect(changes: tuple[Cycles, list[Array]]) -> tuple[Cycles, list[Array]]:
        of_states, of_outputs = changes
        moved = jnp.roll(of_states, -1, -2), of_outputs
        return jax.tree.map(jnp.subtract, moved, push(of_states))

    def solve(_: object, forcings: tuple[Cycles, list[Array]]) -> tuple[Cycles, list[Array]]:
        change = fill_failures(respond(False, forcings[0], []), success, 0)
        return change, jax.tree.map(jnp.add, push(change)[1], forcings[1])

    def solve_adjoint(
        _: object, forcings: tuple[Cycles, list[Array]]
    ) -> tuple[Cycles, list[Array]]:
        return respond(True, *forcings), forcings[1]

    forcings = jax.jvp(lambda weights: step(weights, states), (weights,), (moved,))[1]
    # JAX transposes a solve only if all of its right side depends on the tangents, and an output
    # need not. XLA removes this selection again.
    tangent = sum(jnp.real(change).sum() for change in moved.values())
    forcings = jax.tree.map(lambda b: jnp.where(False, jnp.asarray(tangent, b.dtype), b), forcings)
    return jax.lax.custom_linear_solve(defect, forcings, solve, solve_adjoint)


def _step_all(batch: Batch, size: int) -> tuple[Cycles, list[Array]]:
    """Take every step of every orbit. No derivative passes through a member that failed."""
    given = batch.unpack()
    network, success = given["network"], given["success"]
    # One member may be one of many under a caller's `vmap`, where there is no neighbour to stand in
    # for it. Zeros do that for the built-in equations, but may be a pole of a user's.
    if not (is_minibatch(batch, size) and (batch.size > 1 or is_built_in(network))):

        def member(network: AbstractNetwork, inputs: Array, states: Array, success: Array) -> tuple:
            network, inputs = shielded((network, inputs), success)
            states = jnp.where(success, states, 0)
            steps = jax.vmap(functools.partial(inexact_step, network))(states, inputs)
            return shielded(steps, success)

        return batch.map(member)

    network, each = each_member(batch, shared="network")
    network = shielded(without_nan(network), any_across_vmap(success.any()))
    cycles, period = [each["states"], each["inputs"]], each["states"].shape[1]
    rows, others = [*map(as_rows, cycles)], stand_ins(cycles, each["success"])
    step = jax.vmap(for_rows(functools.partial(inexact_step, network), *rows, in_loop=False))

    def step_block(block: tuple[list[Array], Array]) -> tuple[Array, list[Array]]:
        rows, solved = block
        return jax.vmap(shielded)(step(*solved_rows(rows, solved, others)), solved)

    whole, count = (rows, jnp.repeat(each["success"], period)), batch.size * period
    length = block_rows(batch, size, period)
    if length == count:
        steps = step_block(whole)
    else:
        blocks = jax.tree.map(lambda a: a.reshape(count // length, length, *a.shape[1:]), whole)
        steps = jax.lax.map(jax.checkpoint(step_block), blocks)
        steps = jax.tree.map(lambda a: a.reshape(count, *a.shape[2:]), steps)
    return jax.tree.map(lambda a: a.reshape(*batch.shape, period, *a.shape[1:]), steps)
