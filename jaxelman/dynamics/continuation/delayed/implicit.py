"""Solve the defining system of one bifurcation inside `jit`, with implicit derivatives.

A change of the equations moves the solution by `du = -K⁻¹ dR`, where K is the Jacobian of Newton's
last step. The modes and the normal form follow from the solution by smooth formulas.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Complex, Float

from ....batching.compiling.programs import bounded_jit
from ....core.contexts import standard_modes
from ...orbits.implicit import shielded
from ..families import Values
from ..paths.limits import CONTRACTION, MOST_PATIENT_ITERATIONS, NOISE
from .corrector import TRUST, Gauge
from .critical import (
    CriticalBasis,
    cubic_coefficient,
    defining_system,
    equations,
    null_vectors,
    root_at,
)
from .expansion import Expansion
from .family import DelayedFamily

Unknowns = Float[Array, " unknowns"]  # the state, a Hopf point's frequency, and the parameter


class CriticalPoint(NamedTuple):
    """A bifurcation of one network's equilibrium."""

    state: Float[Array, " n"]
    frequency: Float[Array, ""]
    value: Float[Array, ""]
    eigenvector: Complex[Array, " n"]


class Outcome(NamedTuple):
    """If the point was not found, its numbers mean nothing."""

    point: CriticalPoint
    cubic: Float[Array, ""] | None
    residual: Float[Array, ""]
    success: Bool[Array, ""]


class _Iterate(NamedTuple):
    u: Unknowns
    size: Float[Array, ""]  # of the last correction
    solved: Bool[Array, ""]
    basis: CriticalBasis
    inverse: Float[Array, "unknowns unknowns"]  # of the Jacobian


@bounded_jit(static=2)
@standard_modes
def locate(
    kind: str,
    classify: bool,
    family: DelayedFamily,
    fixed: Values,
    near: CriticalPoint,
    memory: Float[Array, " _"],
    width: Float[Array, ""],
) -> Outcome:
    """Newton's method from `near`. With `classify`, also compute the normal form."""
    near, memory, width, frozen = jax.lax.stop_gradient((near, memory, width, (family, fixed)))
    gauge = Gauge.of(memory)
    n, eps = len(near.state), float(jnp.finfo(near.state.dtype).eps)
    end = _newton(kind, *frozen, near, gauge, width)
    basis, success = end.basis, end.solved
    mode = near.eigenvector if kind == "hopf" else near.eigenvector.real
    family, fixed = shielded((family, fixed), success)

    def at(u: Unknowns) -> tuple[Expansion, Array]:
        return family.expand(u[:n], u[-1:], fixed), jnp.asarray(root_at(kind, u[n]), mode.dtype)

    def residuals(u: Unknowns) -> Unknowns:
        here, root = at(u)
        w, v = null_vectors(matrix := here.matrix(root), basis, basis.right[:, -1])
        rows = equations(kind, basis, here.velocity(), here.x - end.u[:n], w @ matrix @ v)
        return jnp.asarray(rows)

    def solve(matrix: object, right: Unknowns) -> Unknowns:
        solvers = (lambda _, b: end.inverse @ b), (lambda _, b: b @ end.inverse)
        return jax.lax.custom_linear_solve(matrix, right, *solvers)  # pyright: ignore

    u = jax.lax.custom_root(residuals, end.u, lambda _, solution: solution, solve)
    here, root = at(u)
    w, v = null_vectors(here.matrix(root), basis, mode)
    v /= jnp.linalg.norm(v)
    cubic = cubic_coefficient(kind, here, root, w, v, eps) if classify else None
    # With a negative frequency it is the same point, and with none a fold.
    frequency, v = abs(root.imag), jnp.where(root.imag < 0, v.conj(), v)
    success &= (kind != "hopf") | (frequency * gauge.time > eps**0.5)
    success &= (kind != "branch_point") | (here.relative_velocity() <= eps ** (2 / 3))
    success &= jnp.all(here.at.delays * abs(here.at.weights) >= 0) & jnp.all(here.at.decay >= 0)
    point = CriticalPoint(u[:n], frequency, u[-1], v.astype(near.eigenvector.dtype))
    return Outcome(point, cubic, jax.lax.stop_gradient(abs(here.velocity()).max()), success)  # pyright: ignore


def _newton(
    kind: str,
    family: DelayedFamily,
    fixed: Values,
    near: CriticalPoint,
    gauge: Gauge,
    width: Float[Array, ""],
) -> _Iterate:
    n, own, eps = len(near.state), int(kind == "hopf"), float(jnp.finfo(near.state.dtype).eps)

    def iterate(u: Unknowns, last_size: Array) -> _Iterate:
        here, root = family.expand(u[:n], u[-1:], fixed), root_at(kind, u[n])
        basis = CriticalBasis.of(here, root, eps)
        residual, matrix = defining_system(kind, here, root, basis)
        of_state, of_values = here.units(gauge.typical)
        others = jnp.stack([jnp.maximum(abs(u[n]), 1 / gauge.time)] * own + [width + abs(u[-1])])
        units = jnp.concatenate([of_state, others])
        rows = abs(matrix * units).max(1)
        inverse = units[:, None] * jnp.linalg.inv(matrix * units / rows[:, None]) / rows
        change = -inverse @ residual
        size = jnp.maximum(
            abs(change / units).max(), abs(change[:n] * here.at.f[1] / of_values).max()
        )
        solved = size <= jnp.where(size < CONTRACTION * last_size, NOISE * eps, eps ** (2 / 3))
        return _Iterate(u + jnp.minimum(TRUST / size, 1) * change, size, solved, basis, inverse)

    def goes_on(carry: tuple[Array, _Iterate]) -> Array:
        return (carry[0] < MOST_PATIENT_ITERATIONS) & ~carry[1].solved & ~jnp.isnan(carry[1].size)

    guess = jnp.concatenate([near.state, jnp.stack([near.frequency] * own + [near.value])])
    blank = jax.tree.map(
        lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(iterate, guess, width)
    )
    first = jnp.int32(0), blank._replace(u=guess, size=jnp.full_like(blank.size, jnp.inf))
    return jax.lax.while_loop(goes_on, lambda c: (c[0] + 1, iterate(c[1].u, c[1].size)), first)[1]
