"""What `fit` minimises, as a function of one vector of standardised unknowns.

    log(error + strength * penalty) / 2 + |x|² / (2 samples) + barrier

The error is the weighted mean square. The penalty is mostly the error that a little noise in the
state would add. Without it, a network with little data to fit steers by near instability, and then
fails on any other input. The second term is a unit prior under an unknown noise level, so its pull
is in proportion to the misfit and vanishes where the network can be exact.
"""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PyTree

from ...batching.batches import Batch
from ...batching.compiling.programs import bounded_jit
from ...core.fields import replace
from ...dynamics.arguments import state_size
from ...dynamics.orbits.periodic import periodic_orbit
from ...dynamics.system import flat_step
from ...models.base import AbstractNetwork, flatten_state
from ...models.offers import takes_units
from ...models.traced import TracedActivations
from ...models.units import Units
from ..optimise.descent import Evaluation
from ..optimise.sensitivity import Vector, as_rows, flat_run
from . import contracting
from .normal_equations import NormalEquations, on_orbit, run_equations
from .units import scale_contexts, state_units

Outputs = Float[Array, "sequences time m"]
States = Float[Array, "sequences n"]
# A run that needs more steps than this to settle is too near instability to be a good model.
_SETTLING_STEPS, _SETTLING_PERIODS = 4096, 8
_BARRIER = 1e-3  # about the share of the error that is given up for each active constraint
# Chosen by cross-validation within the cascaded tanks' estimation record, and on simulated tanks.
_STATE_NOISE, _WEIGHT_COST = 0.007, 3e-5
# The response to noise is averaged over about this many steps, from up to this many draws.
_PROBED_STEPS, _SHORTEST_PROBE, _MAX_PROBES = 8192, 256, 8


class Training(eqx.Module):
    """A network and its data.

    The unknowns are the weights, then the weightings of a contracting network's barrier, and then
    each sequence's first state.
    """

    given: Any  # a network that holds no code of the user's, or holds it in `activations`
    activations: TracedActivations | None  # around no network, if `given` has the user's
    weights: PyTree  # its arrays that are trained, with None for the rest
    inputs: Float[Array | np.ndarray, "sequences time r"]
    outputs: Float[Array | np.ndarray, "sequences time m"]
    units: tuple[Units, Units]
    known_states: States | None
    rate: Float[Array | np.ndarray, ""] | None
    strength: Float[Array | np.ndarray, ""]
    # The weight of each error. It is 0 where an output is missing or held out.
    counted: Float[Array | np.ndarray, "sequences time m"]
    samples: Float[Array | np.ndarray, ""]  # how many outputs were measured
    periodic: bool = eqx.field(static=True)

    @property
    def weight_count(self) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(self.weights))

    @property
    def state_count(self) -> int:
        """How many of the unknowns are states."""
        known = self.periodic or self.known_states is not None
        return 0 if known else len(self.inputs) * state_size(self.given)

    def standard_data(self) -> list[Float[np.ndarray, "sequences time _"]]:
        """The standardised inputs and outputs, on the host."""
        pairs = zip(jax.device_get(self.units), (self.inputs, self.outputs), strict=True)
        return [np.asarray(units.standardise(np.asarray(data, float))) for units, data in pairs]  # pyright: ignore

    def encode(self, network: AbstractNetwork) -> Vector:
        """The weights for which `model` gives this network, which must take units."""
        return ravel_pytree(self._trained(self._standard(network)))[0]

    def model(self, x: Vector) -> AbstractNetwork:
        """The network in the data's units."""
        given, unravel = ravel_pytree(self.weights)
        x = x[: len(given)]
        if takes_units(self.given):
            standard = eqx.combine(unravel(x), self._standard(self.given))
            weights = self._trained(scale_contexts(standard, -1).in_units(*self.units))
        else:
            # Nothing is known of this network but the values that the user gave it.
            weights = unravel(given + ravel_pytree(jax.tree.map(_size, self.weights))[0] * x)
        return eqx.combine(weights, self.given).clip_factors()

    def runnable(self, model: AbstractNetwork) -> AbstractNetwork:
        """A network like `given`, with the activations that it runs."""
        return model if self.activations is None else replace(self.activations, network=model)

    def simulate(self, model: AbstractNetwork, x: Vector) -> tuple[Outputs, States]:
        """A model's outputs and first states. They are NaN where it settles on no orbit."""
        model = self.runnable(model)
        if not self.periodic:
            starts = self._starts(x)
            return jax.vmap(lambda u, s: flat_run(model, u, s)[0])(self.inputs, starts), starts
        limit = max(_SETTLING_STEPS // self.inputs.shape[1], _SETTLING_PERIODS)
        orbit = periodic_orbit(model, self.inputs, restarts=0, max_periods=limit)
        unsettled = jnp.where(orbit.settled, 0, jnp.nan)[:, None, None].astype(x.dtype)
        outputs, states = (jax.vmap(as_rows)(z) + unsettled for z in (orbit.outputs, orbit.states))
        return outputs, states[:, 0]

    def residuals(self, predicted: Outputs) -> Outputs:
        return (predicted - self.outputs) / self.units[1].scale

    def evaluate(self, x: Vector, window: int) -> Evaluation:
        """The loss at `x`, with the mean squared error as the point's notes.

        The curvature comes from the first `window` steps of each sequence. With 0 there is none.
        """
        if window == self.inputs.shape[1]:
            starts = self.simulate(self.model(x), x)[1] if self.periodic else self._starts(x)
            error, slope, curvature = self._gauss_newton(x, starts, window)
        else:
            (error, starts), slope = jax.value_and_grad(self._error, has_aux=True)(x)
            slope = slope / 2  # as Jᵀr is half the gradient of r·r
            curvature = self._gauss_newton(x, starts, window).curvature if window else None
        response, response_gradient = jax.value_and_grad(self._noise_response)(x, starts)
        barrier, barrier_gradient = jax.value_and_grad(self._barrier)(x)
        # The barrier's weightings are the only unknowns whose size costs nothing.
        sized = jnp.ones_like(x).at[self.weight_count : len(x) - self.state_count].set(0)
        penalty = self.strength * (response + _WEIGHT_COST * sized @ x**2)
        total = error + penalty + (4 * jnp.finfo(x.dtype).eps) ** 2
        prior = sized / self.samples
        loss = (jnp.log(total) + prior @ x**2) / 2 + barrier
        ridge = prior + sized * self.strength * _WEIGHT_COST / total
        gradient = (slope + self.strength * response_gradient / 2) / total
        gradient = gradient + ridge * x + barrier_gradient
        if curvature is not None:
            # Of the noise response's curvature only the part along its gradient comes for free.
            along = response_gradient / jnp.sqrt(2 * response + jnp.finfo(x.dtype).tiny)
            curvature = (curvature + self.strength * jnp.outer(along, along)) / total
            curvature += jnp.diag(ridge) + self._barrier_curvature(x)
        return Evaluation(x, loss, gradient, curvature, error)

    def _standard(self, network: Any) -> Any:
        return scale_contexts(network.in_units(*(units.inverse for units in self.units)), 1)

    def _trained(self, network: AbstractNetwork) -> PyTree:
        return jax.tree.map(
            lambda marker, leaf: None if marker is None else leaf,
            self.weights,
            network,
            is_leaf=lambda node: node is None,
        )

    def _starts(self, x: Vector) -> States:
        if self.known_states is not None:
            return self.known_states
        offset, scale = state_units(self.given, *self.units)
        return offset + scale * x[-self.state_count :].reshape(len(self.inputs), -1)

    def _error(self, x: Vector) -> tuple[Float[Array, ""], States]:
        predicted, starts = self.simulate(self.model(x), x)
        return jnp.average(jnp.square(self.residuals(predicted)), weights=self.counted), starts

    def _gauss_newton(self, x: Vector, starts: States, window: int) -> NormalEquations:
        p, scale = self.weight_count, state_units(self.given, *self.units).scale
        inputs, outputs = self.inputs[:, :window], self.outputs[:, :window]
        counted = jnp.asarray(self.counted)[:, :window]
        roots = jnp.sqrt(counted / jnp.maximum(counted.sum(), jnp.finfo(x.dtype).tiny))
        part = counted.sum() / self.counted.sum()

        def step(weights: Vector, state: Vector, data: tuple) -> tuple[Vector, Vector]:
            u, y, root = data
            state, predicted = flat_step(self.runnable(self.model(weights)), state * scale, u)
            return state / scale, root * (flatten_state(predicted) - y) / self.units[1].scale

        def add(total: Array, sequence: tuple) -> tuple[Array, tuple]:
            normal, sensitivity = run_equations(step, x[:p], sequence[0], sequence[1:])
            closes = self.periodic and window == self.inputs.shape[1]
            squares, gradient, curvature = on_orbit(normal, sensitivity) if closes else normal
            return total + curvature[:p, :p], (squares, gradient, curvature[p:])

        sequences = starts / scale, inputs, outputs, roots
        shared, (squares, gradients, rows) = jax.lax.scan(
            add, jnp.zeros((p, p), x.dtype), sequences
        )
        gradient = jnp.zeros_like(x).at[:p].set(gradients[:, :p].sum(0))
        curvature = jnp.zeros((len(x), len(x)), x.dtype).at[:p, :p].set(shared)
        if self.state_count:
            # A sequence's start touches only the weights and itself, and mostly within the window.
            rows = part * rows
            own = jnp.arange(len(x) - self.state_count, len(x)).reshape(starts.shape)
            gradient = gradient.at[own].set(gradients[:, p:])
            curvature = curvature.at[own[:, :, None], own[:, None]].set(rows[..., p:])
            curvature = curvature.at[own, :p].set(rows[..., :p])
            curvature = curvature.at[:p, own].set(jnp.moveaxis(rows[..., :p], -1, 0))
        return NormalEquations(squares.sum(), gradient, curvature)

    def _noise_response(self, x: Vector, starts: States) -> Float[Array, ""]:
        """The mean squared response to small white noise in the state, from a few fixed draws."""
        model, scale = self.runnable(self.model(x)), state_units(self.given, *self.units).scale
        inputs = self.inputs[:, : max(_PROBED_STEPS // len(starts), _SHORTEST_PROBE)]
        sequences, time, _ = inputs.shape
        count = min(math.ceil(_PROBED_STEPS / (sequences * time)), _MAX_PROBES)
        shape = sequences, time, count, len(scale)
        noise = _STATE_NOISE * scale * jax.random.rademacher(jax.random.key(0), shape, x.dtype)

        def step(carry: tuple[Vector, Array], data: tuple[Vector, Array]) -> tuple[tuple, Array]:
            (state, shifts), (u, noise) = carry, data
            (state, _), linearised = jax.linearize(lambda state: flat_step(model, state, u), state)
            shifts, changes = jax.vmap(linearised)(shifts + noise)
            return (state, shifts), as_rows(changes)

        def responses(start: Vector, u: Array, noise: Array) -> Array:
            return jax.lax.scan(step, (start, jnp.zeros_like(noise[0])), (u, noise))[1]

        changes = jax.vmap(responses)(starts, jnp.asarray(inputs), noise)
        return jnp.mean(jnp.square(changes / self.units[1].scale))

    def _inequalities(self, x: Vector) -> list[Array]:
        if self.rate is None:
            return []
        model: Any = self.model(x)
        return contracting.inequalities(model, x[self.weight_count :], self.rate)

    def _barrier(self, x: Vector) -> Float[Array, ""]:
        return jnp.asarray(_BARRIER * contracting.barrier(self._inequalities(x)), x.dtype)

    def _barrier_curvature(self, x: Vector) -> Array | float:
        matrices, changes = self._inequalities(x), jax.jacfwd(self._inequalities)(x)
        return _BARRIER * sum(map(contracting.barrier_curvature, matrices, changes))


def compiled(function: Callable[..., PyTree]) -> Callable[..., Any]:
    """`equinox.filter_jit` with the bounded cache: leaves that are not arrays are static."""

    @bounded_jit()
    def packed(batch: Batch) -> Batch:
        return Batch.of(result=(function(*batch.unpack()["arguments"]), None))

    return lambda *arguments: packed(Batch.of(arguments=(arguments, None))).unpack()["result"]


# Compiled once for the choice of a penalty and for the result.
decode = compiled(Training.model)
simulate = compiled(Training.simulate)


def _size(leaf: Array) -> Array:
    """The unit in which each entry of an array of unknown meaning moves."""
    size = jnp.sqrt(jnp.mean(jnp.square(leaf)))
    return jnp.full_like(leaf, jnp.where(size > 0, size, 1))
