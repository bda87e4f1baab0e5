"""Newton's method on a whole cycle with free parameters, in a tile.

The unknowns are all N states and q parameters, as one flat vector z. The equations are
`step(s[k], p, k) - s[k + 1] = 0` and q linear ones, `borders @ (z - guess) = 0`. An orbit, and an
orbit together with a critical mode (`critical.py`), are both such cycles.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ....batching.linalg import identity
from ...arguments import as_tolerance
from ...system import Cycle, Lanes, Mask, Matrix, State, push_forward
from ...tolerance import as_units
from ..paths.limits import CONTRACTION, MOST_ITERATIONS, MOST_PATIENT_ITERATIONS, NOISE
from .bordered import Steps, condense, most_growth, solve_bordered

Flat = Float[Array, "size #lanes"]
Parameters = Float[Array, "q #lanes"]
Step = Callable[[State, Parameters, Int[Array, ""]], State]

# The longest correction of a patient iteration, relative to each entry's size.
_TRUST = 0.3
# A linear solve rounds its result by up to this many epsilons.
_SOLVER_NOISE = 256
# Corrections that have stopped shrinking may be this many times the tolerance.
_NOISY_TOLERANCE = 100
# A parameter that is zero still counts as this share of its range.
_LEAST_PARAMETER = 1e-3


class Scales(NamedTuple):
    """The scales of the entries of a state, and of the parameters."""

    sizes: State  # what rounding is relative to
    units: State  # what lengths are measured in
    widths: Parameters

    @classmethod
    def of(
        cls, step: Step, cycle: Cycle, p: Parameters, spread: State, widths: Parameters
    ) -> "Scales":
        """An entry's unit is its `spread`, unless the rounding of what reaches it hides that."""
        n, dtype = cycle.shape[1], cycle.dtype
        # No structure of a network shares these factors, so their sums do not cancel.
        mix = np.random.default_rng(0).normal(size=(n + len(p), 1)).astype(dtype)
        mix = np.sign(mix) * (0.5 + np.tanh(abs(mix)))
        own = abs(cycle).max(0)
        changes = own * mix[:n], (abs(p) + _LEAST_PARAMETER * widths) * mix[n:]

        def reach(state: State, k: Array) -> State:
            return jax.jvp(lambda state, p: step(state, p, k), (state, p), changes)[1]

        reached = abs(jax.vmap(reach)(cycle, jnp.arange(len(cycle)))).max(0)
        # What is left of a decay to zero is no scale.
        sizes = jnp.maximum(own, reached)
        sizes = as_units(jnp.where(sizes > as_tolerance(None, None, dtype).atol, sizes, 0))
        return cls(sizes, jnp.maximum(spread, float(jnp.finfo(dtype).eps) ** 0.25 * sizes), widths)

    def flat(self, period: int) -> tuple[Flat, Flat]:
        """The sizes and the units of the entries of z."""
        sizes, units = (jnp.tile(scale, (period, 1)) for scale in (self.sizes, self.units))
        return jnp.concatenate([sizes, self.widths]), jnp.concatenate([units, self.widths])


class Corrected(NamedTuple):
    """Where Newton's method has ended.

    Attributes:
        z: The cycle and the parameters.
        tangent: It solves the linearised equations, with 1 for the first border and 0 for others.
        pencil: `[F, E, H]` of `bordered.py`, with states in their sizes and parameters in widths.
        solved: Whether it has converged.
        is_steep: Whether the cycle is too unstable for plain products.
    """

    z: Flat
    tangent: Flat
    pencil: Matrix
    solved: Mask
    is_steep: Mask


def split(z: Flat, q: int, period: int) -> tuple[Cycle, Parameters]:
    return z[:-q].reshape(period, -1, z.shape[-1]), z[-q:]


def defects(step: Step, cycle: Cycle, p: Parameters) -> Cycle:
    following = jax.vmap(step, (0, None, 0))(cycle, p, jnp.arange(len(cycle)))
    return following - jnp.roll(cycle, -1, 0)


def jacobians(step: Step, cycle: Cycle, p: Parameters, sizes: State) -> Steps:
    """Of each step, with the states in their `sizes`."""

    def at(state: State, k: Array) -> Matrix:
        return push_forward(lambda state: step(state, p, k), state, identity(len(state), state))[1]

    return jax.vmap(at)(cycle, jnp.arange(len(cycle))) * (sizes / sizes[:, None])


def linearise(
    step: Step, cycle: Cycle, p: Parameters, scales: Scales
) -> tuple[Steps, Steps, Cycle]:
    """The scaled derivatives of each step by its state and by the parameters, and its defect."""

    def along(change: Parameters) -> tuple[Cycle, Cycle]:
        return jax.jvp(lambda p: defects(step, cycle, p), (p,), (change,))

    defect, slopes = jax.vmap(along, 1, (None, 2))(identity(len(p), p) * scales.widths)
    defect = defect / scales.sizes
    return jacobians(step, cycle, p, scales.sizes), slopes / scales.sizes[:, None], defect


def correct(
    step: Step,
    period: int,
    guess: Flat,
    borders: Float[Array, "q size #lanes"],
    scales: Scales,
    tolerance: Lanes,
    patient: Bool[Array, ""] | bool,
    orthogonal: bool | None,
) -> Corrected:
    """Iterate until a correction is within `tolerance` in units, or the defect is rounding."""
    q, _, lanes = borders.shape
    n, eps = len(scales.sizes), float(jnp.finfo(guess.dtype).eps)
    sizes, units = scales.flat(period)
    borders = borders * sizes
    borders /= abs(borders).max(1, keepdims=True)
    # Every iterate meets the linear equations, as the guess does.
    right = jnp.zeros((q, 2, lanes), guess.dtype).at[0, 1].set(1)
    most = jnp.where(patient, MOST_PATIENT_ITERATIONS, MOST_ITERATIONS)

    def iterate(carry: tuple[Array, Corrected, Mask, Lanes]) -> tuple:
        count, old, going, last_size = carry
        by_state, by_parameters, defect = linearise(step, *split(old.z, q, period), scales)
        forcing = jnp.concatenate([by_parameters, defect[:, :, None]], 2)
        condensed = condense(by_state, forcing, orthogonal)
        solutions = solve_bordered(condensed, borders, right)
        # A dead neuron must stay at zero, or its rounding would pass for its scale.
        is_noise = abs(solutions) < _SOLVER_NOISE * eps * abs(solutions).max(0)
        solutions = jnp.where(is_noise & (old.z == 0)[:, None], 0, solutions)
        change, tangent = jnp.unstack(solutions, axis=1)
        size, residual = _peak(change * sizes / units), _peak(defect)
        is_exact, contracts = residual <= 2 * eps, size < CONTRACTION * last_size
        # Sums within a step can round by more than its sizes show. But corrections also stop
        # shrinking where the plane just misses the branch, and then they are long.
        is_settled = patient | (size < _NOISY_TOLERANCE * tolerance)
        is_exact |= ~contracts & (residual < jnp.where(is_settled, eps ** (2 / 3), NOISE * eps))
        is_steep = going & (orthogonal is False) & (condensed.growth > most_growth(guess.dtype))
        solved = going & ~is_steep & (is_exact | (size <= tolerance))
        share = jnp.where(
            patient, jnp.minimum(_TRUST / _peak(change * jnp.minimum(sizes / units, 1)), 1), 1
        )
        z = jnp.where(going & ~is_exact, old.z + share * change * sizes, old.z)
        going &= ~(solved | is_steep) & (contracts | patient) & jnp.isfinite(size)
        pencil = jnp.concatenate([condensed.last, condensed.relation[:, :-1]], 1)
        new = Corrected(z, tangent * sizes, pencil, old.solved | solved, old.is_steep | is_steep)
        return count + 1, new, going, size

    none = jnp.zeros(lanes, bool)
    first = Corrected(guess, guess, jnp.zeros((n, 2 * n + q, lanes), guess.dtype), none, none)
    start = jnp.int32(0), first, ~none, jnp.full(lanes, jnp.inf, guess.dtype)
    return jax.lax.while_loop(lambda c: (c[0] < most) & c[2].any(), iterate, start)[1]


def _peak(array: Float[Array, "... #lanes"]) -> Lanes:
    """`linalg.peak` as one reduction, which compiles sooner. NaN counts as infinite."""
    return jnp.where(jnp.isnan(array), jnp.inf, abs(array)).reshape(-1, array.shape[-1]).max(0)
