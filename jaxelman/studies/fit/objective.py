"""What `fit` minimises, as a function of one vector of standardised unknowns.

    log(error + strength * penalty) / 2 + |x|² / (2 samples) + barrier

The error is the mean square. The penalty is mostly the error that a little noise in the state would
add. Without it, a network with little data to fit steers by near instability, and then fails on
any other input. The second term is a unit prior under an unknown noise level, so its pull is in
proportion to the misfit and vanishes where the network can be exact.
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

from ...dynamics.arguments import state_size
from ...dynamics.orbits.periodic import periodic_orbit
from ...dynamics.system import flat_step
from ...models.base import AbstractNetwork, flatten_state
from ..optimise.descent import Point
from ..optimise.sensitivity import Vector, as_rows, flat_run
from . import contracting
from .normal_equations import Normal, on_orbit, run_equations
from .units import Units, in_units, is_transparent, scale_contexts, state_units

Outputs = Float[Array, "sequences time m"]
States = Float[Array, "sequences n"]
# A run that needs more steps than this to settle is too near instability to be a good model.
_SETTLING_STEPS, _SETTLING_PERIODS = 4096, 8
_BARRIER = 1e-3  # about the share of the error that is given up for each active constraint
# Chosen by cross-validation within the cascaded tanks' estimation record, and on simulated tanks.
_STATE_NOISE, _WEIGHT_COST = 0.007, 3e-5
_PROBED_STEPS, _SHORTEST_PROBE, _MAX_PROBES = 8192, 256, 8


class Training(eqx.Module):
    """A network and its data.

    The unknowns are the weights, then the weightings of a contracting network's barrier, and then
    each sequence's first state.
    """

    given: AbstractNetwork
    weights: PyTree  # its arrays that are trained, with None for the rest
    inputs: Float[Array, "sequences time r"]
    outputs: Float[Array, "sequences time m"]
    units: tuple[Units, Units]
    known_states: States | None
    rate: Float[Array | np.ndarray, ""] | None
    strength: Float[Array | np.ndarray, ""]
    counted: Float[Array | np.ndarray, " time"]  # 1 where the error counts, and 0 if held out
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
        """The weights for which `model` gives this transparent network."""
        return ravel_pytree(self._trained(self._standard(network)))[0]

    def model(self, x: Vector) -> AbstractNetwork:
        """The network in the data's units."""
        given, unravel = ravel_pytree(self.weights)
        x = x[: len(given)]
        if is_transparent(self.given):
            standard = eqx.combine(unravel(x), self._standard(self.given))
            weights = self._trained(in_units(scale_contexts(standard, -1), *self.units))
        else:
            # Nothing is known of an opaque network but the values that the user gave it.
            weights = unravel(given + ravel_pytree(jax.tree.map(_size, self.weights))[0] * x)
        return eqx.combine(weights, self.given).clip_factors()

    def simulate(self, model: AbstractNetwork, x: Vector) -> tuple[Outputs, States]:
        """A model's outputs and first states. They are NaN where it settles on no orbit."""
        if not self.periodic:
            starts = self._starts(x)
            return jax.vmap(lambda u, s: flat_run(model, u, s)[0])(self.inputs, starts), starts
        limit = max(_SETTLING_STEPS // self.inputs.shape[1], _SETTLING_PERIODS)
        orbit = periodic_orbit(model, self.inputs, restarts=0, max_periods=limit)
        spoiled = jnp.where(orbit.settled, 0, jnp.nan)[:, None, None].astype(x.dtype)
        outputs, states = (jax.vmap(as_rows)(z) + spoiled for z in (orbit.outputs, orbit.states))
        return outputs, states[:, 0]

    def residuals(self, predicted: Outputs) -> Outputs:
        return (predicted - self.outputs) / self.units[1].scale

    def evaluate(self, x: Vector, window: int) -> Point:
        """The loss at `x`, with the mean squared error as the point's notes.

        The curvature comes from the first `window` steps of each sequence. With 0 there is none.
        """
        if window == len(self.counted):
            starts = self.simulate(self.model(x), x)[1] if self.periodic else self._starts(x)
            error, slope, bend = self._gauss_newton(x, starts, window)
        else:
            (error, starts), slope = jax.value_and_grad(self._error, has_aux=True)(x)
            slope, bend = slope / 2, self._gauss_newton(x, starts, window)[2] if window else None
        sized = jnp.ones_like(x).at[self.weight_count : len(x) - self.state_count].set(0)
        jitter, push = jax.value_and_grad(self._jitter)(x, starts)
        barrier, repulsion = jax.value_and_grad(self._barrier)(x)
        penalty = self.strength * (jitter + _WEIGHT_COST * sized @ x**2)
        total = error + penalty + (4 * jnp.finfo(x.dtype).eps) ** 2
        prior = sized / self.outputs.size
        loss = (jnp.log(total) + prior @ x**2) / 2 + barrier
        ridge = prior + sized * self.strength * _WEIGHT_COST / total
        gradient = (slope + self.strength * push / 2) / total + ridge * x + repulsion
        if bend is not None:
            # Of the jitter's curvature only the part along its gradient comes for free.
            along = push / jnp.sqrt(2 * jitter + jnp.finfo(x.dtype).tiny)
            bend = (bend + self.strength * jnp.outer(along, along)) / total
            bend += jnp.diag(ridge) + self._barrier_curvature(x)
        return Point(x, loss, gradient, bend, error)

    def _standard(self, network: AbstractNetwork) -> AbstractNetwork:
        return scale_contexts(in_units(network, *(units.inverse for units in self.units)), 1)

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
        errors = jnp.square(self.residuals(predicted)).mean((0, 2))
        return jnp.average(errors, weights=self.counted), starts

    def _gauss_newton(self, x: Vector, starts: States, window: int) -> Normal:
        p, scale = self.weight_count, state_units(self.given, *self.units).scale
        inputs, outputs = self.inputs[:, :window], self.outputs[:, :window]
        shares = self.counted[:window] / (self.counted[:window].mean() * outputs.size)
        part = window / len(self.counted)

        def step(weights: Vector, state: Vector, data: tuple) -> tuple[Vector, Vector]:
            u, y, root = data
            state, predicted = flat_step(self.model(weights), state * scale, u)
            return state / scale, root * (flatten_state(predicted) - y) / self.units[1].scale

        def add(total: Array, sequence: tuple) -> tuple[Array, tuple]:
            start, u, y = sequence
            normal, reach = run_equations(step, x[:p], start, (u, y, jnp.sqrt(shares)))
            closes = self.periodic and part == 1
            squares, gradient, curvature = on_orbit(normal, reach) if closes else normal
            return total + curvature[:p, :p], (squares, gradient, curvature[p:])

        sequences = starts / scale, inputs, outputs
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
        return Normal(squares.sum(), gradient, curvature)

    def _jitter(self, x: Vector, starts: States) -> Float[Array, ""]:
        """The mean squared response to small white noise in the state, from a few fixed draws."""
        model, scale = self.model(x), state_units(self.given, *self.units).scale
        inputs = self.inputs[:, : max(_PROBED_STEPS // len(starts), _SHORTEST_PROBE)]
        sequences, time, _ = inputs.shape
        count = min(math.ceil(_PROBED_STEPS / (sequences * time)), _MAX_PROBES)
        shape = sequences, time, count, len(scale)
        kicks = _STATE_NOISE * scale * jax.random.rademacher(jax.random.key(0), shape, x.dtype)

        def step(carry: tuple[Vector, Array], data: tuple[Vector, Array]) -> tuple[tuple, Array]:
            (state, shifts), (u, kicks) = carry, data
            (state, _), push = jax.linearize(lambda state: flat_step(model, state, u), state)
            shifts, changes = jax.vmap(push)(shifts + kicks)
            return (state, shifts), as_rows(changes)

        def responses(start: Vector, u: Array, kicks: Array) -> Array:
            return jax.lax.scan(step, (start, jnp.zeros_like(kicks[0])), (u, kicks))[1]

        changes = jax.vmap(responses)(starts, inputs, kicks)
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


# Compiled once for the choice of a penalty and for the result.
decode: Callable[..., Any] = eqx.filter_jit(Training.model)
simulate: Callable[..., tuple[Outputs, States]] = eqx.filter_jit(Training.simulate)


def _size(leaf: Array) -> Array:
    """The unit in which each entry of an opaque array moves."""
    size = jnp.sqrt(jnp.mean(jnp.square(leaf)))
    return jnp.full_like(leaf, jnp.where(size > 0, size, 1))
