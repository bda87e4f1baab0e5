"""What `design_input` minimises: the loss of an orbit that follows the input.

The orbit's first state solves `s = P(x, s)` for the period map P. Broyden's method (1965) finds it,
from the last input's state and with the inverse Jacobian that it learned there. Derivatives are
implicit: a whole Jacobian for Levenberg-Marquardt, or for L-BFGS the gradient by the adjoint

    λ = ∂loss/∂s + (∂P/∂s)ᵀ λ;   d loss/dx = ∂loss/∂x + (∂P/∂x)ᵀ λ
"""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ...batching.compiling.closures import Closure
from ...core.fields import member_field
from ...core.results import Result
from ...dynamics.orbits.orbit import Orbit
from ...dynamics.system import flat_step
from ...models.base import AbstractNetwork, flatten_state
from ..optimise.descent import Evaluation
from ..optimise.sensitivity import Vector, as_rows, flat_run, orbit_jacobian
from .limits import Inputs, Limits

# Broyden's tolerances, as powers of the machine epsilon. A descent can do with a rough gradient.
_STATE_ACCURACY, _ADJOINT_ACCURACY = 0.8, 0.4
_ROUNDING_ALLOWANCE = 100  # rounding over a long period can exceed the tolerance by this factor
_SPARE_ITERATIONS = 24  # beyond the 2 n that Broyden's method needs for a linear map
# An entry whose defect has not halved in this many iterations is the rounding noise of larger ones.
_STALLED_ITERATIONS = 6


class WarmStart(NamedTuple):
    """What one input's orbit tells of the next one's."""

    state: Float[Array, " n"]
    inverse: Float[Array, "n n"]  # estimates that of I minus the period map's derivative
    size: Float[Array, " n"]  # of each entry over the orbit, which sets its tolerance


class DesignProblem(eqx.Module):
    """A checked task. The unknowns `x` are the inputs in one row, in units of `limits.scale`."""

    network: AbstractNetwork
    own_loss: Closure | None  # (orbit, inputs) -> loss
    limits: Limits
    second_order: bool = eqx.field(static=True)
    target: Float[Array, "*#batch period m"] | None = member_field(2)
    weights: Float[Array | np.ndarray, "*#batch period m"] | None = member_field(2)

    @property
    def target_power(self) -> Float[Array, ""]:
        """The loss of an output that is zero."""
        assert self.target is not None
        return jnp.square(self.residuals(jnp.zeros_like(self.target))).sum()

    @property
    def rest(self) -> Vector:
        return flatten_state(self.network.rest_state).astype(self.limits.low.dtype)

    def inputs(self, x: Vector) -> Inputs:
        return self.limits.filter(self.limits.scale * x.reshape(self.limits.low.shape))

    def unknowns(self, u: Inputs) -> Vector:
        return (u / self.limits.scale).ravel()

    def residuals(self, outputs: Float[Array, "period m"]) -> Vector:
        assert self.target is not None and self.weights is not None
        errors = jnp.where(self.weights == 0, 0, outputs - self.target)
        return (jnp.sqrt(self.weights / self.weights.sum()) * errors).ravel()

    def loss(self, orbit: Orbit, u: Inputs) -> Float[Array, ""]:
        if self.own_loss is None:
            return jnp.square(self.residuals(as_rows(orbit.outputs))).sum()
        return self.own_loss(orbit, u)

    def evaluate(self, x: Vector, warm: WarmStart) -> Evaluation:
        """The loss and its implicit derivatives. It is infinite if the orbit was lost."""

        def period_map(x: Vector, state: Vector) -> Vector:
            return flat_run(self.network, self.inputs(x), state)[1]

        def residuals_from(x: Vector, state: Vector) -> tuple[Vector, Vector]:
            orbit, end = self.one_period(self.inputs(x), state)
            return self.residuals(as_rows(orbit.outputs)), end

        def loss_from(x: Vector, state: Vector) -> Array:
            return self.loss(self.one_period(self.inputs(x), state)[0], self.inputs(x))

        eps = float(jnp.finfo(x.dtype).eps)
        warm, found = _fixed_point(lambda state: period_map(x, state), warm, eps**_STATE_ACCURACY)
        if self.second_order:
            residuals, rows = orbit_jacobian(residuals_from, x, warm.state)
            loss, gradient = residuals @ residuals, 2 * residuals @ rows
            return Evaluation(x, jnp.where(found, loss, jnp.inf), gradient, 2 * rows.T @ rows, warm)
        loss, (direct, by_state) = jax.value_and_grad(loss_from, (0, 1))(x, warm.state)
        _, pull = jax.vjp(period_map, x, warm.state)
        # An entry of the adjoint matters in proportion to the size of its state.
        sizes = jnp.where(warm.size > 0, warm.size, 1)
        sizes = abs(by_state * sizes).max() / sizes
        adjoint, _ = _fixed_point(
            lambda costate: by_state + pull(costate)[1],
            WarmStart(warm.inverse.T @ by_state, warm.inverse.T, sizes),
            eps**_ADJOINT_ACCURACY,
        )
        gradient, warm = direct + pull(adjoint.state)[0], warm._replace(inverse=adjoint.inverse.T)
        return Evaluation(x, jnp.where(found, loss, jnp.inf), gradient, None, warm)

    def one_period(self, u: Inputs, state: Vector) -> tuple[Orbit, Vector]:
        """A period from `state`, taken for an orbit, and the state after it."""

        def visit(state: Vector, u: Vector) -> tuple[Vector, tuple]:
            following, y = flat_step(self.network, state, u)
            return following, (state, y)

        end, (states, outputs) = jax.lax.scan(visit, state, u)
        states, gap, yes = self.network.unflatten_state(states), abs(end - state).max(), jnp.bool(1)
        return Orbit(states, outputs, gap, yes, Result(jnp.int8(0)), yes, len(u)), end


class _BroydenState(NamedTuple):
    warm: WarmStart
    defect: Vector
    step: Vector
    error: Float[Array, ""]  # the largest defect, relative to its own entry's size
    overall_error: Float[Array, ""]  # relative to the largest entry's size
    record: Float[Array, ""]  # the error when it last halved
    stalled: Int[Array, ""]  # the iterations since then
    count: Int[Array, ""]


def _fixed_point(
    function: Callable[[Vector], Vector], warm: WarmStart, rtol: float
) -> tuple[WarmStart, Bool[Array, ""]]:
    """Find a fixed point by Broyden's method, and say whether that worked.

    The inverse that it learns is handed on. So after a small change it needs a few calls, however
    slowly `function` contracts.
    """

    def unfinished(now: _BroydenState) -> Array:
        is_noise = (now.overall_error <= rtol) & (now.stalled >= _STALLED_ITERATIONS)
        has_time = now.count < _SPARE_ITERATIONS + 2 * len(warm.state)
        return (now.error > rtol) & ~is_noise & has_time

    def iterate(now: _BroydenState) -> _BroydenState:
        state, inverse, _ = now.warm
        image = function(state)
        defect = image - state
        size = jnp.maximum(warm.size, abs(image)) + jnp.finfo(state.dtype).tiny
        # The least change that meets the secant condition, with each entry on its own scale.
        relative_step = now.step / size
        direction = relative_step / abs(relative_step).max() / size
        foreseen = inverse @ (now.defect - defect)
        change = jnp.outer((now.step - foreseen) / (direction @ foreseen), direction @ inverse)
        inverse += jnp.where(jnp.isfinite(change.sum()), change, 0)
        step, error = inverse @ defect, abs(defect / size).max()
        halved = error <= now.record / 2
        return _BroydenState(
            WarmStart(state + step, inverse, warm.size),
            defect,
            step,
            error,
            overall_error=abs(defect).max() / size.max(),
            record=jnp.where(halved, error, now.record),
            stalled=jnp.where(halved, 0, now.stalled + 1),
            count=now.count + 1,
        )

    zeros, far = jnp.zeros_like(warm.state), jnp.full((), jnp.inf, warm.state.dtype)
    start = _BroydenState(warm, zeros, zeros, far, far, far, jnp.int32(0), jnp.int32(0))
    end = jax.lax.while_loop(unfinished, iterate, start)
    return end.warm, end.overall_error <= _ROUNDING_ALLOWANCE * rtol
