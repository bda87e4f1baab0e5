"""Find the state from which a record starts: a maximum a posteriori estimate.

With the residuals r(x) of N samples, and x the state in standard deviations of the states that the
network visits under such inputs, Levenberg-Marquardt minimises from several starts

    log |r|² / 2 + n / (2 N) log(1 + |x|² / n)

The first term is the Gaussian likelihood with its noise level maximised out. The second is a
Student-t prior, whose pull therefore vanishes with the misfit.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from ...batching.batches import Batch
from ...batching.compiling.programs import bounded_jit
from ...batching.jobs import run
from ...core.checks import float_dtype
from ...core.contexts import is_transformed, standard_modes
from ...dynamics.arguments import as_network, state_size
from ...dynamics.system import flat_step
from ...models.base import AbstractNetwork, flatten_state
from ...models.traced import trace_network
from ...models.units import Units
from ..optimise.descent import Descent, Evaluation, advance, begin
from ..optimise.jobs import AbstractDescentJob, PausedDescents, network_step_flops
from ..optimise.sensitivity import Vector, as_records, as_rows, value_and_jacobian

_STARTS, _MAX_STEPS = 12, 150
_LEAST_GAIN = 1e-9  # in the logarithm of the error
# Every third start ignores the prior. One of those wins only with a misfit this many times smaller.
_WITHOUT_PRIOR_EVERY, _HANDICAP = 3, 100
# The prior comes from a run of this many steps, which holds each input for 1 to 64 of them.
_PRIOR_STEPS, _HOLD_OCTAVES = 512, 7
_PRIOR_FLOOR = 0.01  # the variance of a direction that the run never took, to keep it in reach
_RUNAWAY = 1e4  # how far the run may grow beyond its first step, before it starts again from rest


@standard_modes
def estimate_state(
    network: AbstractNetwork, inputs: Any, outputs: Any, *, progress: bool | None = None
) -> PyTree:
    """Estimate the state before `inputs[0]` from which the network's run reproduces `outputs`.

    What the samples leave open is filled in from the states that the network visits under inputs
    like these. That preference weakens with the misfit, so exact data gives the exact state.
    Derivatives are implicit.

    Args:
        network: Any discrete network. Batch axes broadcast with those of the data.
        inputs: A few samples (..., time, r). A vector is one channel.
        outputs: What was measured (..., time, m). Row k goes with `inputs[k]`.
        progress: Whether to show a progress bar. By default a long call does, on a terminal.

    Returns:
        A state for each member, like the network's own. A member whose runs all overflow holds NaN.

    Example:
        ```python
        net, inputs = je.Elman.from_weights([[0.5]], [[1.0]]), [0.3, -0.2, 0.1]
        outputs, _ = net(inputs, state=[0.7])
        assert np.allclose(je.estimate_state(net, inputs, outputs), 0.7, atol=1e-4)
        ```
    """
    network = as_network(network)
    inputs, outputs = as_records(network, inputs, outputs, float_dtype(network, inputs, outputs))
    traced = trace_network(network, inputs)
    batch = Batch.of(network=(traced, None), inputs=(inputs, 2), outputs=(outputs, 2))
    passes = _STARTS * (state_size(network) + 1)
    job = _EstimateJob.sized(passes * inputs.shape[-2] * network_step_flops(traced), _MAX_STEPS)
    if not is_transformed():
        return network.unflatten_state(run(job, batch, progress).state)
    found = run(job, jax.lax.stop_gradient(batch))
    return network.unflatten_state(_with_derivative(batch.extend("found", found)))


class _Estimate(NamedTuple):
    state: Float[Array, "*batch n"]
    x: Float[Array, "*batch n"]
    prior_weight: Float[Array, "*batch"]  # 1, or 0 if its start ignored the prior


class _Posterior(NamedTuple):
    """One member's problem. The unknowns x stand for the state `centre + axes @ x`."""

    network: AbstractNetwork
    inputs: Float[Array, "time r"]
    outputs: Float[Array, "time m"]
    centre: Vector
    axes: Float[Array, "n n"]
    starts: Float[Array, "starts n"]

    @classmethod
    def of(cls, network: AbstractNetwork, inputs: Array, outputs: Array) -> "_Posterior":
        visited = _typical_states(network, inputs)
        units = Units.of(visited)
        standard, eye = units.standardise(visited), jnp.eye(visited.shape[1], dtype=visited.dtype)
        root = jnp.linalg.cholesky(standard.T @ standard / len(standard) + _PRIOR_FLOOR * eye)
        chosen = standard[np.linspace(0, len(standard) - 1, _STARTS).astype(int)]
        starts = jnp.linalg.solve(root, chosen.T).T
        return cls(network, inputs, outputs, units.offset, units.scale[:, None] * root, starts)

    def state(self, x: Vector) -> Vector:
        return self.centre + self.axes @ x

    def residuals(self, x: Vector) -> Vector:
        step = functools.partial(flat_step, self.network)
        predicted = as_rows(jax.lax.scan(step, self.state(x), self.inputs)[1])
        return ((predicted - self.outputs) / Units.of(self.outputs).scale).ravel()

    def evaluate(self, x: Vector, prior_weight: Float[Array, ""]) -> Evaluation:
        """The loss above, with |r|² as the point's notes."""
        residuals, rows = value_and_jacobian(self.residuals, x)
        error = residuals @ residuals + len(residuals) * (4 * jnp.finfo(x.dtype).eps) ** 2
        spread = 1 + x @ x / len(x)
        loss = (jnp.log(error) + prior_weight * len(x) / len(residuals) * jnp.log(spread)) / 2
        ridge = prior_weight / (len(residuals) * spread)
        curvature = rows.T @ rows / error + ridge * jnp.eye(len(x), dtype=x.dtype)
        return Evaluation(x, loss, residuals @ rows / error + ridge * x, curvature, error)


class _EstimateJob(AbstractDescentJob):
    name: ClassVar[str] = "estimating"

    def member_slice(
        self, paused: PausedDescents | None, network: AbstractNetwork, inputs: Array, outputs: Array
    ) -> tuple[_Estimate, PausedDescents, Bool[Array, ""]]:
        posterior = _Posterior.of(network, inputs, outputs)
        prior_weights = jnp.asarray(np.arange(_STARTS) % _WITHOUT_PRIOR_EVERY > 0, inputs.dtype)
        fresh = jax.vmap(begin, (0, 0, None))(posterior.starts, prior_weights, True)
        descents, steps = paused or (fresh, jnp.int32(0))
        limit = jnp.minimum(steps + self.slice_steps, _MAX_STEPS)

        def descend(descent: Descent, prior_weight: Array) -> Descent:
            def objective(x: Vector, _: Array) -> Evaluation:
                return posterior.evaluate(x, prior_weight)

            return jax.lax.while_loop(
                lambda carry: (carry[0] < limit) & ~carry[1].done,
                lambda carry: (carry[0] + 1, advance(objective, carry[1], atol=_LEAST_GAIN)),
                (steps, descent),
            )[1]

        descents = jax.vmap(descend)(descents, prior_weights)
        goes_on = ~descents.done.all() & (limit < _MAX_STEPS)
        found = _best(posterior, descents.point, prior_weights)
        return found, PausedDescents(descents, limit), goes_on


def _best(posterior: _Posterior, points: Evaluation, prior_weights: Vector) -> _Estimate:
    # With no more samples than unknowns, any data can be matched exactly.
    handicap = math.log(_HANDICAP) if posterior.outputs.size > len(posterior.centre) else jnp.inf
    best = jnp.where(prior_weights > 0, points.loss, points.loss + handicap).argmin()
    state = jnp.where(jnp.isfinite(points.loss[best]), posterior.state(points.x[best]), jnp.nan)
    return _Estimate(state, points.x[best], prior_weights[best])


@bounded_jit()
def _with_derivative(batch: Batch) -> Float[Array, "*batch n"]:
    """The states that were found, with the derivative that keeps the loss stationary."""

    def member(network: AbstractNetwork, inputs: Array, outputs: Array, found: _Estimate) -> Vector:
        posterior = _Posterior.of(network, inputs, outputs)

        def stationarity(x: Vector) -> Vector:
            point = posterior.evaluate(x, found.prior_weight)
            return point.gradient * point.notes  # stays finite as the error vanishes

        def solve_tangent(linear: Callable[[Vector], Vector], right: Vector) -> Vector:
            return jnp.linalg.pinv(jax.jacfwd(linear)(found.x), hermitian=True) @ right

        root = jax.lax.custom_root(stationarity, found.x, lambda _, x: x, solve_tangent)
        return jnp.where(jnp.isnan(found.state), jnp.nan, posterior.state(root))

    return batch.map(member)


def _typical_states(network: AbstractNetwork, inputs: Array) -> Float[Array, "steps n"]:
    """Rest, and the states that follow under the given inputs, each held for a while."""
    draws = np.random.default_rng(0)
    holds = 2 ** draws.integers(0, _HOLD_OCTAVES, _PRIOR_STEPS)
    rows = np.repeat(draws.integers(0, len(inputs), _PRIOR_STEPS), holds)[:_PRIOR_STEPS]
    rest = flatten_state(network.rest_state).astype(inputs.dtype)

    def visit(carry: tuple[Vector, Array], u: Vector) -> tuple[tuple, Vector]:
        state, limit = carry
        following = flat_step(network, state, u)[0]
        limit = jnp.where(limit > 0, limit, _RUNAWAY * abs(following).max())
        return (jnp.where(abs(following).max() <= limit, following, rest), limit), state

    return jax.lax.scan(visit, (rest, jnp.zeros((), rest.dtype)), inputs[rows])[1]
