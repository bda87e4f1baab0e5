"""Newton's method for F(s) = s, and Levenberg-Marquardt for the minima of the speed |F(s) - s|.

Sussillo and Barak (2013) minimise the speed alone. In a trained network its valleys are narrow and
curved, and any descent crawls along them. Newton's method ignores the speed and crosses them in a
few steps, so it goes first, with only a cap on its steps. The descent finds the slow points, and
the fixed points that Newton's method jumps past. It departs from the usual one in two ways:

- It factorises [J; √damping I] by QR, as JᵀJ would lose the slow directions in float32.
- It follows each step with corrections from the same factors, which return to the valley's floor.

States, residuals and Jacobians are all in the `units` of a `ConstantInputMap`.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ...batching.batches import Batch
from ...batching.compiling.programs import bounded_jit
from ...batching.jobs import FINISHED, SLICE_FLOPS, AbstractJob, Cost, Work, run
from ...batching.linalg import each_matrix
from ...batching.plan import PRODUCT_SPEEDUP
from ...models.base import AbstractNetwork
from ..system import flat_step

Vector = Float[Array, " n"]
States = Float[np.ndarray, "_ n"]

NEAR = 0.025  # states that differ by more in some entry are never merged without a test
# The rounding of a step, in epsilons of the numbers that it adds. Any more would take the slowest
# points of trained networks for fixed ones in float32.
_ROUNDING = 4
# A step with cancellation inside it may miss that by this factor, if Newton's step is tiny too.
_NOISY = 256
_LONGEST_NEWTON_STEP = 0.5  # of each entry's size; on trained GRUs, longer steps lose more starts
_NEWTON_ITERATIONS = 20  # starts that converge at all mostly take ten
_SHRINKING = 0.9  # Newton's steps shrink by 2/3 at a triple root, and at random within rounding
_FIRST_DAMPING, _EASING = 1e-2, 4  # an accepted step divides the damping by the second
_CORRECTIONS = 3  # the solves with one factorisation: the step itself, and two corrections
_LEAST_GAIN = 1e-5  # of the squared speed, for an iteration to count as progress
# Iterations in a row without progress that end a descent. The damping has by then grown by 2²⁸.
_MOST_IDLE = 7
_TYPICAL_ITERATIONS = 16
_STARTS_IN_A_BLOCK = 16  # enough to hide the cost of a call, and few enough to share the cores
_FLOPS_PER_CUBE = 8  # of one iteration, over n³: a Jacobian and its factors


class ConstantInputMap(NamedTuple):
    """One network under the input `u`, with each entry of its flat state in its own unit."""

    network: AbstractNetwork
    u: Float[Array | np.ndarray, " r"]
    units: Float[Array | np.ndarray, " n"]

    def residual(self, state: Vector) -> Vector:
        unscaled = state * self.units
        return (flat_step(self.network, unscaled, jnp.asarray(self.u))[0] - unscaled) / self.units

    def linearise(self, state: Vector) -> tuple[Vector, Float[Array, "n n"], Vector]:
        """The residual, its Jacobian, and how large rounding alone may make each residual."""
        eye = jnp.eye(len(state), dtype=state.dtype)
        residual, push = jax.linearize(self.residual, state)
        jacobian = jax.vmap(push, out_axes=1)(eye)
        sizes = jnp.maximum(abs(jacobian + eye) @ abs(state), _sizes(state))
        return residual, jacobian, _ROUNDING * jnp.finfo(state.dtype).eps * sizes


def linearise(system: ConstantInputMap, state: Float[np.ndarray, " n"]) -> list[np.ndarray]:
    """`system.linearise`, in float64 arrays on the host."""
    return [np.asarray(part, float) for part in _linearise(system, state)]


_linearise = bounded_jit()(ConstantInputMap.linearise)


class SolverIterate(NamedTuple):
    """Where a solver is. A start that is not finite is `done` from the outset."""

    state: Vector
    best: Vector  # Newton: the most exact fixed point so far, or NaN. Descent: unused
    score: Float[Array, ""]  # Newton: the length of its step from `best`. Descent: the damping
    last: Float[Array, ""]  # Newton: the length of its last step
    idle: Int[Array, ""]  # iterations in a row without progress
    left: Int[Array, ""]  # the iterations that it may still take
    done: Bool[Array, ""]

    @property
    def goes_on(self) -> Bool[Array, "..."]:
        return ~self.done & (self.left > 0)


def _sizes(state: Vector) -> Vector:
    return jnp.maximum(abs(state), 1)


def _newton_iteration(system: ConstantInputMap, now: SolverIterate) -> SolverIterate:
    numbers = jnp.finfo(now.state.dtype)
    residual, jacobian, rounding = system.linearise(now.state)
    step = -jnp.linalg.solve(jacobian, residual)
    is_finite = jnp.isfinite(step).all()
    length = jnp.where(is_finite, (abs(step) / _sizes(now.state)).max(), numbers.max)
    allowed = jnp.where(length < numbers.eps ** (2 / 3), _NOISY, 1) * rounding
    # Along a slow direction a small residual says little, so the step's length picks the best.
    is_best = (abs(residual) <= allowed).all() & (length < now.score)
    score = jnp.where(is_best, length, now.score)
    idle = now.idle + (jnp.isfinite(score) & (length > _SHRINKING * now.last))
    return now._replace(
        state=now.state + step / jnp.maximum(length / _LONGEST_NEWTON_STEP, 1),
        best=jnp.where(is_best, now.state, now.best),
        score=score,
        last=length,
        idle=idle,
        done=~is_finite | (idle >= 2) | (score < numbers.eps),
    )


def _descent_iteration(system: ConstantInputMap, now: SolverIterate) -> SolverIterate:
    eps = jnp.finfo(now.state.dtype).eps
    residual, jacobian, rounding = system.linearise(now.state)
    damping = jnp.where(jnp.isinf(now.score), _FIRST_DAMPING, now.score)
    ridge = jnp.sqrt(damping) * jnp.eye(len(residual), dtype=residual.dtype)
    factor = jnp.linalg.qr(jnp.concatenate([jacobian, ridge]), mode="r")

    def correct(_: Array, trial: tuple[Vector, Vector]) -> tuple[Vector, Vector]:
        state = trial[0] - jax.scipy.linalg.cho_solve((factor, False), trial[1] @ jacobian)
        return state, system.residual(state)

    state, reached = jax.lax.fori_loop(0, _CORRECTIONS, correct, (now.state, residual))
    ratio = (reached @ reached) / (residual @ residual)
    is_fixed = (abs(residual) <= rounding).all()
    accepted = (ratio < 1) & ~is_fixed
    idle = jnp.where(ratio < 1 - _LEAST_GAIN, 0, now.idle + 1)
    damping *= jnp.where(accepted, 1 / _EASING, jnp.exp2(idle.astype(damping.dtype)))
    return now._replace(
        state=jnp.where(accepted, state, now.state),
        score=jnp.maximum(damping, (16 * eps) ** 2),
        idle=idle,
        done=is_fixed | (idle >= _MOST_IDLE),
    )


@dataclasses.dataclass(frozen=True)
class _IterationJob(AbstractJob):
    """A member is a block of starts, each of which stops as soon as it is done."""

    name = "fixed_points"
    iteration: Callable[[ConstantInputMap, SolverIterate], SolverIterate]
    size: int

    @property
    def per_slice(self) -> int:
        """The iterations that fit in a slice."""
        fitting = PRODUCT_SPEEDUP * SLICE_FLOPS / (_FLOPS_PER_CUBE * self.size**3)
        return math.ceil(min(fitting, 2**16))

    @property
    def block(self) -> int:
        return min(math.ceil(self.per_slice / _TYPICAL_ITERATIONS), _STARTS_IN_A_BLOCK)

    def cost(self, batch: Batch) -> Cost:
        return Cost(64 * self.block * self.size, SLICE_FLOPS, vectorises=False)

    def begin(self, batch: Batch) -> Work:
        return self._resume(batch, Work(None))

    @property
    def stages(self) -> tuple[Callable[[Batch, Work], Work], ...]:
        return (self._resume,)

    def _resume(self, batch: Batch, work: Work) -> Work:
        ends = batch.extend("paused", work.answer).map(self._block)
        return Work(ends, jnp.where(ends.goes_on.any(-1), 1, FINISHED))

    def _block(
        self, system: ConstantInputMap, starts: Array, most: Array, paused: SolverIterate | None
    ) -> SolverIterate:
        def solve(*fields: Array) -> SolverIterate:
            first = SolverIterate(*fields)
            return jax.lax.while_loop(
                lambda now: now.goes_on & (first.left - now.left < self.per_slice),
                lambda now: self.iteration(system, now)._replace(left=now.left - 1),
                first,
            )

        if paused is None:
            far, zero = jnp.full_like(starts[:, 0], jnp.inf), jnp.zeros(len(starts), most.dtype)
            done = ~jnp.isfinite(starts).all(1)
            paused = SolverIterate(starts, jnp.nan * starts, far, far, zero, zero + most, done)
        ends = each_matrix(solve, *(field.T for field in paused))
        return SolverIterate(*(field.T for field in ends))

    def __call__(self, system: ConstantInputMap, starts: States, most: int) -> SolverIterate:
        """Where each start ends, in NumPy arrays. Blocks of one shape compile once."""
        blocks = max(math.ceil(len(starts) / self.block), 1)
        padded = np.full((blocks * self.block, self.size), np.nan, system.units.dtype)
        padded[: len(starts)] = starts
        padded = padded.reshape(blocks, self.block, self.size)
        limit = np.array(most, np.int32)
        ends = run(self, Batch.of(system=(system, None), starts=(padded, 2), most=(limit, 0)))
        return jax.tree.map(lambda x: np.array(x).reshape(-1, *x.shape[2:])[: len(starts)], ends)


def newton(system: ConstantInputMap, starts: States) -> States:
    """The fixed point that Newton's method reaches from each start, or NaN."""
    job = _IterationJob(_newton_iteration, starts.shape[1])
    return np.asarray(job(system, starts, _NEWTON_ITERATIONS).best)


def descend(
    system: ConstantInputMap, starts: States, iterations: int
) -> tuple[States, Bool[np.ndarray, " K"]]:
    """Where the descent of the speed ends from each start, and whether it had come to rest."""
    ends = _IterationJob(_descent_iteration, starts.shape[1])(system, starts, iterations)
    return np.asarray(ends.state), np.asarray(ends.done)
