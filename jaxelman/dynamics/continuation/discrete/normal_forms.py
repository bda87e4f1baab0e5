"""The critical mode of an orbit at a bifurcation, and the leading terms of its normal form.

On the centre manifold, one period sends the mode's amplitude x to `μ x (1 + a x + c |x|²)`. The
coefficients follow by the projection method (Kuznetsov, Elements of Applied Bifurcation Theory).
We apply it to each step and not to the period map, whose derivatives are lost to rounding on a
very unstable orbit. With B and C the second and third derivatives of a step,

    v' = J v,    h11' = J h11 + B(v, v̄),    h20' = J h20 + B(v, v)

are solved with the twists μ, 1 and μ². Then c is the resonant part of the forcing
`C(v, v, v̄) + 2 B(v, h11) + B(v̄, h20)`, and a that of `B(v, v̄)`, up to positive factors. One
formula serves for real and complex μ. The bifurcation is supercritical if Re c < 0.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Complex, Float, Int

from ....batching.linalg import each_matrix
from ...system import Cycle, Lanes, State
from .bordered import Condensed, Steps, condense
from .corrector import Parameters, Step, jacobians

Mode = Complex[Array, "period n #lanes"]
Vector = Complex[Array, "n #lanes"]


class NormalForm(NamedTuple):
    """The mode v in the states' sizes, and 1 if supercritical, -1 if subcritical, or else 0."""

    mode: Mode
    verdict: Lanes


def critical_mode(
    by_state: Steps, angle: Lanes, rank: Int[Array, " #lanes"], orthogonal: bool
) -> tuple[Mode, Vector]:
    """The mode whose multiplier is `exp(i angle)`, and the left null vector of its relation.

    Where several modes share the multiplier, `rank` chooses among them.
    """

    def null_vectors(matrix: Array, rank: Array) -> tuple[Array, Array]:
        left, _, right = jnp.linalg.svd(matrix)
        vector = right[-1 - rank].conj()
        largest = vector[abs(vector).argmax()]  # a real mode must come out real
        return vector * abs(largest) / largest, left[:, -1 - rank].conj()

    matrix, response = condense(by_state, by_state[:, :, :0], orthogonal).closed(_twist(angle))
    first, left = each_matrix(null_vectors, matrix, rank)
    mode = (response * first).sum(2)
    return mode / abs(mode).max((0, 1)), left


def normal_form(
    step: Step,
    cycle: Cycle,
    p: Parameters,
    sizes: State,
    angle: Lanes,
    rank: Int[Array, " #lanes"],
    orthogonal: bool,
) -> NormalForm:
    """At an orbit with the multiplier `exp(i angle)`. An angle of 0 stands for a branch point."""
    by_state, twist = jacobians(step, cycle, p, sizes), _twist(angle)
    mode, left = critical_mode(by_state, angle, rank, orthogonal)

    def form(*directions: Mode) -> Mode:
        """A higher derivative of each step, along these directions."""

        def at(state: State, k: Array, *directions: Vector) -> Vector:
            function = lambda state: step(state, p, k) / sizes  # noqa: E731
            for direction in directions:
                function = _derivative(function, direction * sizes)
            return function(state)

        return jax.vmap(at)(cycle, jnp.arange(len(cycle)), *directions)

    def forced(forcing: Mode) -> Condensed:
        return condense(by_state, jnp.stack([forcing.real, forcing.imag], 2), orthogonal)

    def resonant_part(condensed: Condensed) -> Complex[Array, " #lanes"]:
        drive = condensed.relation[:, -2] + 1j * condensed.relation[:, -1]
        return (left * drive).sum(0) / (twist * (left * (condensed.last * mode[0]).sum(1)).sum(0))

    def second_order(other: Mode, own_twist: Array) -> tuple[Mode, Array]:
        condensed = forced(form(mode, other))
        matrix, response = condensed.closed(own_twist)
        # At a branch point the matrix is singular, and the part along the mode does not matter.
        regular = matrix[:, :-2] + jnp.where(angle == 0, left.conj()[:, None] * mode[0].conj(), 0)
        first = each_matrix(jnp.linalg.solve, regular, -matrix[:, -2] - 1j * matrix[:, -1])
        terms = (response[:, :, :-2] * first).sum(2) + response[:, :, -2] + 1j * response[:, :, -1]
        return terms, resonant_part(condensed)

    both = jnp.stack([mode.conj(), mode]), jnp.stack([jnp.ones_like(twist), twist * twist])
    terms, (a, _) = jax.lax.map(lambda at: second_order(*at), both)
    mixed = jax.vmap(form)(jnp.stack([2 * mode, mode.conj()]), terms).sum(0)
    c = resonant_part(forced(form(mode, mode, mode.conj()) + mixed)).real
    # A branch point with a quadratic term is transcritical, and no side is preferred.
    is_odd = (angle != 0) | (abs(a) ** 2 < jnp.sqrt(jnp.finfo(c.dtype).eps) * abs(c))
    return NormalForm(mode, jnp.where(is_odd & jnp.isfinite(c), -jnp.sign(c), 0))


def _twist(angle: Lanes) -> Complex[Array, " #lanes"]:
    return jax.lax.complex(jnp.cos(angle), jnp.where(angle < jnp.pi, jnp.sin(angle), 0))


def _derivative(
    function: Callable[[State], Array], direction: Vector
) -> Callable[[Float[Array, "n #lanes"]], Vector]:
    """The derivative of a function of real states, in a complex direction."""

    def derivative(state: State) -> Vector:
        parts = jnp.stack([direction.real, direction.imag])
        real, imaginary = jax.vmap(lambda part: jax.jvp(function, (state,), (part,))[1])(parts)
        return real + 1j * imaginary

    return derivative
