"""Run a tile and record its accepted steps.

This is `diffeqsolve`'s loop, with the same solver and controller. `diffeqsolve` itself can save a
step's nodes only with room for all steps, and the outputs that it would compute are not needed.
"""

import functools
from typing import NamedTuple

import diffrax
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from ..tile import RunState, RunTile


class StepRecord(NamedTuple):
    """An accepted step, without the perturbed copies. A tape is a stack of them."""

    t0: Float[Array, "*steps"]
    t1: Float[Array, "*steps"]
    iterations: Int[Array, "*steps"]
    x: Float[Array, "*steps nodes n lanes"]


class Recording(NamedTuple):
    """A run, a tape whose first `filled` records are its latest steps, and whether it is over."""

    run: RunState
    tape: StepRecord
    filled: Int[Array, ""]
    is_over: Bool[Array, ""]


def record(tile: RunTile, start: Recording, steps: Array, budget: Array) -> tuple[Recording, Array]:
    """Go on until the run ends or has `steps`, or until the tape or the budget is used up.

    Also returns the work done. It is counted in plain steps, like the budget.
    """
    term, equations = diffrax.ODETerm(lambda t, y, args: y), tile.equations
    controller = tile.controller(start.run.controller, jnp.full_like(budget, jnp.inf))

    def attempt(last: Recording) -> Recording:
        run = last.run
        t0, t1 = run.time, controller.next_time(equations, run.time, run.controller)
        y, report, dense, solver, _ = tile.solver.step(
            term, t0, t1, run.y, equations, run.solver, made_jump=False
        )
        keep, time, _, _, control, result = controller.adapt_step_size(
            t0, t1, run.y, y, equations, report, None, run.controller
        )
        y, solver = jax.tree.map(
            functools.partial(jnp.where, keep), (y, solver), (run.y, run.solver)
        )
        run = RunState(time, y, run.ys, run.steps + keep, solver, control)
        x = jnp.asarray(dense["x"])[..., : tile.member_count]
        tape = put(last.tape, last.filled, StepRecord(t0, t1, report.iterations, x))
        is_over = (result == diffrax.RESULTS.event_occurred) | (run.steps == steps)
        return Recording(run, tape, last.filled + keep, is_over)

    def goes_on(last: Recording) -> Array:
        has_room = last.filled < len(last.tape.t0)
        return ~last.is_over & has_room & (last.run.controller.work < budget)

    end = jax.lax.while_loop(goes_on, attempt, start)
    control = end.run.controller
    run = end.run._replace(controller=control._replace(work=jnp.zeros_like(budget)))
    return end._replace(run=run), control.work


def blank_stack(like: PyTree, length: int) -> PyTree:
    """Zeros for `length` such trees, along a first axis."""
    return jax.tree.map(lambda array: jnp.zeros((length, *array.shape), array.dtype), like)


def get(stack: PyTree, index: Array) -> PyTree:
    def row(array: Array) -> Array:
        return jax.lax.dynamic_index_in_dim(array, index, 0, False, allow_negative_indices=False)

    return jax.tree.map(row, stack)


def put(stack: PyTree, index: Array, item: PyTree) -> PyTree:
    def updated(array: Array, row: Array) -> Array:
        return jax.lax.dynamic_update_index_in_dim(
            array, row, index, 0, allow_negative_indices=False
        )

    return jax.tree.map(updated, stack, item)
