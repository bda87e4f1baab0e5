"""Solve the defining system of one bifurcation inside `jit`, with implicit derivatives.

A change of the equations moves the solution by `dz = -K⁻¹ dR`, where K is the bordered Jacobian
that Newton's method uses. A gradient solves with its transpose, which is a bordered cycle too: the
steps are transposed and run backwards, and borders and parameters swap places.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from ....batching.compiling.programs import bounded_jit
from ....core.contexts import standard_modes
from ...orbits.implicit import shielded
from ..families import Values
from .bordered import Steps, condense, solve_bordered
from .corrector import Flat, Scales, Step, correct, defects, linearise, split
from .critical import CycleProblem
from .family import DiscreteFamily
from .normal_forms import normal_form


class Located(NamedTuple):
    """A bifurcation of one network. If it was not found, its numbers mean nothing."""

    value: Float[Array, ""]
    angle: Float[Array, ""]
    states: PyTree
    outputs: PyTree
    residual: Float[Array, ""]
    supercritical: Bool[Array, ""] | None
    success: Bool[Array, ""]


class Guess(NamedTuple):
    """A bifurcation of a nearby network."""

    cycle: Float[Array, "period n"]
    value: Float[Array, ""]
    angle: Float[Array, ""]
    rank: Int[Array, ""]
    extremes: Float[Array, "2 n"]
    width: Float[Array, ""]


@bounded_jit(static=2)
@standard_modes
def locate(
    equations: CycleProblem, classify: bool, family: DiscreteFamily, fixed: Values, near: Guess
) -> Located:
    """Newton's method from `near`. With `classify`, also compute the normal form."""
    cycle, value, angle, rank, extremes, width = jax.tree.map(
        lambda array: jax.lax.stop_gradient(array)[..., None], near
    )
    period, q, n = equations.period, equations.parameters, cycle.shape[1]
    widths = equations.widths(width[None])

    def plain_step(family: DiscreteFamily, fixed: Values) -> Step:
        return family.step(jax.tree.map(lambda array: array[None], fixed))

    plain = plain_step(*jax.lax.stop_gradient((family, fixed)))
    step = equations.step(plain, widths)
    of_orbit = Scales.of(plain, cycle, value[None], extremes[1] - extremes[0], width[None])
    guess = equations.extend(plain, cycle, value[None], of_orbit.sizes, angle, rank, True)
    spread = jnp.concatenate([of_orbit.units, *[of_orbit.sizes] * (equations.copies - 1)])
    scales = Scales.of(step, *split(guess, q, period), spread, widths)
    borders = equations.borders(None, guess, scales)
    end = correct(step, period, guess, borders, scales, jnp.zeros(1, guess.dtype), True, None)
    success = (end.solved & equations.is_genuine(end.z))[0]
    if equations.kind == "neimark_sacker":  # a real multiplier solves its system too
        success &= abs(jnp.sin(end.z[-q, 0])) > jnp.finfo(guess.dtype).eps ** 0.5

    family, fixed = shielded((family, fixed), success)
    sizes = jnp.where(success, scales.flat(period)[0], 1)
    solution = jnp.where(success, end.z, jnp.nan_to_num(guess)) / sizes
    borders = jnp.where(success, borders * sizes, 0)

    def residuals(scaled: Flat) -> Flat:
        z = shielded(scaled, success) * sizes
        moving = equations.step(plain_step(family, fixed), widths)
        of_cycle = defects(moving, *split(z, q, period)).reshape(-1, 1) / sizes[:-q]
        whole = jnp.concatenate([of_cycle, (borders * (scaled - solution)).sum(1)])
        return jnp.where(success, whole, scaled - solution)

    by_state, by_parameters, _ = linearise(step, *split(solution * sizes, q, period), scales)

    def solve(_: object, right: Flat) -> Flat:
        return jnp.where(success, _solve(by_state, by_parameters, borders, right), right)

    def solve_transposed(_: object, right: Flat) -> Flat:
        return jnp.where(success, _solve_transposed(by_state, by_parameters, borders, right), right)

    z = sizes * jax.lax.custom_root(
        residuals,
        solution,
        lambda _, solution: solution,
        lambda matrix, right: jax.lax.custom_linear_solve(matrix, right, solve, solve_transposed),
    )
    cycle, p = split(z, q, period)
    if equations.kind == "neimark_sacker":
        angle = abs((p[0] + jnp.pi) % (2 * jnp.pi) - jnp.pi)
    supercritical = None
    if classify:
        orbit, value, turn = jax.lax.stop_gradient((cycle[:, :n], p[-1:], angle))
        form = normal_form(plain, orbit, value, of_orbit.sizes, turn, rank, True)
        supercritical = form.verdict[0] > 0
    states, outputs, residual = family.record(cycle[:, :n, 0], p[-1:, 0], fixed)
    return Located(p[-1, 0], angle[0], states, outputs, residual, supercritical, success)


def _solve(
    by_state: Steps, by_parameters: Steps, borders: Float[Array, "q size 1"], right: Flat
) -> Flat:
    of_cycle, of_borders = split(right, len(borders), len(by_state))
    forcing = jnp.concatenate([by_parameters, -of_cycle[:, :, None]], 2)
    return solve_bordered(condense(by_state, forcing, None), borders, of_borders[:, None])[:, 0]


def _solve_transposed(
    by_state: Steps, by_parameters: Steps, borders: Float[Array, "q size 1"], right: Flat
) -> Flat:
    period, n, q, _ = by_parameters.shape

    def backwards(flat: Array) -> Array:
        steps = flat[:-q].reshape(period, n, *flat.shape[1:])[::-1]
        return jnp.concatenate([steps.reshape(-1, *flat.shape[1:]), flat[-q:]])

    columns = backwards(borders.swapaxes(0, 1))[:-q].reshape(by_parameters.shape)
    rows = backwards(jnp.concatenate([by_parameters.reshape(-1, q, 1), borders[:, -q:]]))
    steps = by_state[::-1].swapaxes(1, 2)
    return backwards(_solve(steps, columns, rows.swapaxes(0, 1), backwards(right)))
