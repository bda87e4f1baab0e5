"""Find the state from which a record starts."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from ...batching.batches import Batch
from ...core.checks import float_dtype
from ...dynamics.arguments import as_network
from ...dynamics.system import flat_step
from ...models.base import AbstractNetwork, flatten_state
from ...models.traced import trace_network
from ..optimise.descent import Point, Search, advance, begin
from ..optimise.sensitivity import Vector, as_records, as_rows
from .units import Units

_STARTS, _MAX_STEPS, _TOUR_STEPS = 12, 150, 512
# Some starts ignore the prior. One of them wins only with a misfit this many times smaller.
_UNBIASED_EVERY, _HANDICAP = 3, 100


def estimate_state(network: AbstractNetwork, inputs: Any, outputs: Any) -> PyTree:
    """The state that `inputs[0]` meets, such that the network's run reproduces `outputs`.

    What the samples leave open is filled in from the states that the network visits under inputs
    like these. That preference weakens with the misfit, so exact data gives the exact state.
    Derivatives are implicit. A member whose runs all overflow holds NaN.

    Args:
        network: Any discrete network. Batch axes broadcast with those of the data.
        inputs: A few samples (..., time, r). A vector is one channel.
        outputs: What was measured (..., time, m). Row k answers row k of `inputs`.
    """
    network = as_network(network)
    inputs, outputs = as_records(network, inputs, outputs, float_dtype(network, inputs, outputs))
    hoisted = trace_network(network, inputs)
    batch = Batch.of(network=(hoisted, None), inputs=(inputs, 2), outputs=(outputs, 2))
    return network.unflatten_state(_estimate(batch))


class _Problem(NamedTuple):
    """The unknown x is the state in standard deviations of the states that the network visits."""

    network: AbstractNetwork
    inputs: Float[Array, "time r"]
    outputs: Float[Array, "time m"]
    centre: Vector
    axes: Float[Array, "n n"]
    starts: Float[Array, "starts n"]

    @classmethod
    def of(cls, network: AbstractNetwork, inputs: Array, outputs: Array) -> "_Problem":
        visited = _tour(network, inputs)
        units = Units.of(visited)
        standard, eye = units.standardise(visited), jnp.eye(visited.shape[1], dtype=visited.dtype)
        # Mostly the directions that the tour took, but any state can be reached at a price.
        root = jnp.linalg.cholesky(standard.T @ standard / len(standard) + 0.01 * eye)
        chosen = standard[np.linspace(0, len(standard) - 1, _STARTS).astype(int)]
        starts = jnp.linalg.solve(root, chosen.T).T
        return cls(network, inputs, outputs, units.offset, units.scale[:, None] * root, starts)

    def state(self, x: Vector) -> Vector:
        return self.centre + self.axes @ x

    def residuals(self, x: Vector) -> Vector:
        step = functools.partial(flat_step, self.network)
        predicted = as_rows(jax.lax.scan(step, self.state(x), self.inputs)[1])
        return ((predicted - self.outputs) / Units.of(self.outputs).scale).ravel()

    def evaluate(self, x: Vector, trust: Array) -> Point:
        """Minus the log posterior per sample, for an unknown noise level and a Student prior."""
        rows, residuals = jax.jacfwd(lambda x: (self.residuals(x),) * 2, has_aux=True)(x)
        error = residuals @ residuals + len(residuals) * (4 * jnp.finfo(x.dtype).eps) ** 2
        spread = 1 + x @ x / len(x)
        loss = (jnp.log(error) + trust * len(x) / len(residuals) * jnp.log(spread)) / 2
        ridge = trust / (len(residuals) * spread)
        curvature = rows.T @ rows / error + ridge * jnp.eye(len(x), dtype=x.dtype)
        return Point(x, loss, residuals @ rows / error + ridge * x, curvature, error)


@jax.jit
def _estimate(batch: Batch) -> Array:
    with jax.default_matmul_precision("highest"):
        return batch.map(_estimate_member)


def _estimate_member(network: AbstractNetwork, inputs: Array, outputs: Array) -> Vector:
    problem = _Problem.of(network, inputs, outputs)
    arrays, others = eqx.partition(problem, eqx.is_array)
    x, trust, loss = _search(eqx.combine(jax.lax.stop_gradient(arrays), others))

    def stationarity(x: Vector) -> Vector:
        point = problem.evaluate(x, trust)
        return point.gradient * point.notes  # stays finite as the error vanishes

    def solve_tangent(linear: Callable[[Vector], Vector], right: Vector) -> Vector:
        return jnp.linalg.pinv(jax.jacfwd(linear)(x), hermitian=True) @ right

    root = jax.lax.custom_root(stationarity, x, lambda _, x: x, solve_tangent)
    return jnp.where(jnp.isfinite(loss), problem.state(root), jnp.nan)


def _search(problem: _Problem) -> tuple[Vector, Array, Array]:
    """The best x from all starts, whether it heeded the prior, and its loss."""

    def solve(x: Vector, trust: Array) -> Point:
        def unfinished(carry: tuple[int, Search]) -> Array:
            return (carry[0] < _MAX_STEPS) & ~carry[1].done

        def step(carry: tuple[int, Search]) -> tuple[int, Search]:
            return carry[0] + 1, advance(
                lambda x, _: problem.evaluate(x, trust), carry[1], atol=1e-9
            )

        return jax.lax.while_loop(unfinished, step, (0, begin(x, trust, True)))[1].point

    trusts = jnp.asarray(np.arange(_STARTS) % _UNBIASED_EVERY > 0, problem.starts.dtype)
    points = jax.vmap(solve)(problem.starts, trusts)
    if problem.outputs.size > len(problem.centre):
        handicap = math.log(_HANDICAP)
    else:
        handicap = jnp.inf  # any data can be matched exactly
    best = jnp.where(trusts > 0, points.loss, points.loss + handicap).argmin()
    return points.x[best], trusts[best], points.loss[best]


def _tour(network: AbstractNetwork, inputs: Array) -> Float[Array, "steps n"]:
    """Rest, and the states that follow under the given inputs, each held for a while."""
    draws = np.random.default_rng(0)
    holds = 2 ** draws.integers(0, 7, _TOUR_STEPS)
    rows = np.repeat(draws.integers(0, len(inputs), _TOUR_STEPS), holds)[:_TOUR_STEPS]
    rest = flatten_state(network.rest_state).astype(inputs.dtype)

    def visit(carry: tuple[Vector, Array], u: Vector) -> tuple[tuple, Vector]:
        state, limit = carry
        following = flat_step(network, state, u)[0]
        # An unstable network starts over, where it would overflow.
        limit = jnp.where(limit > 0, limit, 1e4 * abs(following).max())
        return (jnp.where(abs(following).max() <= limit, following, rest), limit), state

    return jax.lax.scan(visit, (rest, jnp.zeros((), rest.dtype)), inputs[rows])[1]
