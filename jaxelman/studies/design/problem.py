"""What `design_input` minimises: the loss of an orbit that follows the input."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ...core.fields import member_field
from ...core.results import Result
from ...dynamics.orbits.orbit import Orbit
from ...dynamics.system import flat_step
from ...models.base import AbstractNetwork, flatten_state
from ..optimise.descent import Point
from ..optimise.sensitivity import Vector, as_rows, flat_run, orbit_jacobian
from .limits import Inputs, Limits


class WarmStart(NamedTuple):
    """What one input's orbit tells of the next one's."""

    state: Float[Array, " n"]
    inverse: Float[Array, "n n"]  # estimates that of I minus the period map's derivative
    size: Float[Array, ""]  # of the orbit's states, which sets the tolerance


class Problem(eqx.Module):
    """A checked task. The unknowns `x` are the inputs in one row, in units of `limits.scale`."""

    network: AbstractNetwork
    own_loss: Callable[[Orbit, Inputs], Any] | None
    limits: Limits
    second_order: bool = eqx.field(static=True)
    target: Float[Array, "*#batch period m"] | None = member_field(2)
    weights: Float[Array, "*#batch period m"] | None = member_field(2)

    @property
    def target_power(self) -> Float[Array, ""]:
        """The loss of an output that is zero."""
        return jnp.square(self.residuals(jnp.zeros((), self.limits.low.dtype))).sum()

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
        loss = jnp.asarray(self.own_loss(orbit, u), u.dtype)
        if loss.ndim:
            raise ValueError(f"loss returned shape {loss.shape}, but one number was expected")
        return loss

    def evaluate(self, x: Vector, warm: WarmStart) -> Point:
        """The loss and its implicit derivatives. It is infinite if the orbit was lost."""

        def period_map(x: Vector, state: Vector) -> Vector:
            return flat_run(self.network, self.inputs(x), state)[1]

        def residuals_from(x: Vector, state: Vector) -> tuple[Vector, Vector]:
            orbit, end = self.one_period(self.inputs(x), state)
            return self.residuals(as_rows(orbit.outputs)), end

        def loss_from(x: Vector, state: Vector) -> Array:
            return self.loss(self.one_period(self.inputs(x), state)[0], self.inputs(x))

        eps = float(jnp.finfo(x.dtype).eps)
        warm, found = _follow(lambda state: period_map(x, state), warm, eps**0.8)
        if self.second_order:
            residuals, rows = orbit_jacobian(residuals_from, x, warm.state)
            loss, gradient = residuals @ residuals, 2 * rows @ residuals
            return Point(x, jnp.where(found, loss, jnp.inf), gradient, 2 * rows @ rows.T, warm)
        loss, (direct, by_state) = jax.value_and_grad(loss_from, (0, 1))(x, warm.state)
        _, pull = jax.vjp(period_map, x, warm.state)
        adjoint = WarmStart(warm.inverse.T @ by_state, warm.inverse.T, abs(by_state).max())
        adjoint, _ = _follow(lambda costate: by_state + pull(costate)[1], adjoint, eps**0.4)
        gradient, warm = direct + pull(adjoint.state)[0], warm._replace(inverse=adjoint.inverse.T)
        return Point(x, jnp.where(found, loss, jnp.inf), gradient, None, warm)

    def one_period(self, u: Inputs, state: Vector) -> tuple[Orbit, Vector]:
        """A period from `state`, taken for an orbit, and the state after it."""

        def visit(state: Vector, u: Vector) -> tuple[Vector, tuple]:
            following, y = flat_step(self.network, state, u)
            return following, (state, y)

        end, (states, outputs) = jax.lax.scan(visit, state, u)
        states, gap, yes = self.network.unflatten_state(states), abs(end - state).max(), jnp.bool(1)
        return Orbit(states, outputs, gap, yes, Result(jnp.int8(0)), yes, len(u)), end


def _follow(
    function: Callable[[Vector], Vector], warm: WarmStart, rtol: float
) -> tuple[WarmStart, Bool[Array, ""]]:
    """Find a fixed point by Broyden's method, and say whether that worked.

    The inverse that it learns is handed on. So after a small change it needs a few calls, however
    slowly `function` contracts.
    """

    class Turn(NamedTuple):
        warm: WarmStart
        defect: Vector
        step: Vector
        error: Float[Array, ""]
        count: int | Array

    def unfinished(turn: Turn) -> Array:
        return (turn.error > rtol) & (turn.count < 24 + 2 * len(warm.state))

    def advance(turn: Turn) -> Turn:
        (state, inverse, size), step = turn.warm, turn.step
        image = function(state)
        defect, direction = image - state, step / abs(step).max()
        foreseen = inverse @ (turn.defect - defect)
        change = jnp.outer((step - foreseen) / (direction @ foreseen), direction @ inverse)
        inverse += jnp.where(jnp.isfinite(change.sum()), change, 0)
        error = abs(defect).max() / (jnp.maximum(size, abs(image).max()) + jnp.finfo(size).tiny)
        step = inverse @ defect
        return Turn(WarmStart(state + step, inverse, size), defect, step, error, turn.count + 1)

    zeros = jnp.zeros_like(warm.state)
    turn = jax.lax.while_loop(unfinished, advance, Turn(warm, zeros, zeros, 1 + 0 * warm.size, 0))
    # Rounding over a long period can exceed the tolerance.
    return turn.warm, turn.error <= 100 * rtol
