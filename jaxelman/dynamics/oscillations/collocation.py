"""One member's equations at the nodes of a curve, and their derivative, on the host in float64.

Only the network's own function runs in JAX, in its own precision and on blocks of one size. So no
resolution and no frequency compiles anything.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Complex, Float, PyTree

from ...batching.compiling.programs import program, signature
from ...batching.hardware.threads import stop_if_cancelled
from .curve import Curve, to_coefficients, to_nodes, usable_harmonics
from .equations import AbstractWaveEquation, Coupling, Response, Symbols

Nodes = Float[np.ndarray, "*batch nodes n"]
Entries = Float[np.ndarray, " n"]

# A block takes about as long as the call itself, if it has this many numbers in its result.
_BLOCK_ENTRIES, _FEWEST_ROWS, _MOST_ROWS = 2**15, 16, 512
# The rounding of a residual, in epsilons of the sizes of its terms. XLA's tanh is off by several.
_ROUNDINGS = 4


def _respond(equation: AbstractWaveEquation, states: Array, times: Array) -> Response:
    return jax.vmap(equation.respond)(states, times)


def _linearise(equation: AbstractWaveEquation, states: Array, times: Array) -> tuple:
    return _respond(equation, states, times), jax.vmap(equation.slopes)(states, times)


def _coupling(equation: AbstractWaveEquation) -> Coupling | None:
    return equation.coupling


class Collocation:
    """The equations of one member, for curves of any resolution.

    Attributes:
        equation: Without batch axes, and with concrete arrays.
        rtol: The error allowed in each entry, as a share of its unit.
        coupling: That of a delayed network, or None.
        input_period: 0 for a constant input.
    """

    def __init__(self, equation: AbstractWaveEquation, rtol: float):
        self.equation, self.rtol, self._signature = equation, rtol, signature(equation)
        self.size, self.dtype, self.is_forced = equation.size, equation.dtype, equation.is_forced
        self.input_period = float(equation.input_period or 0)
        self.epsilon = float(np.finfo(self.dtype).eps)
        self.coupling: Any = _in_float64(self.call(_coupling))

    def call(self, function: Callable, *arguments: PyTree) -> PyTree:
        """`function(equation, *arguments)`, compiled."""
        shapes = self._signature, signature(arguments)
        return program(function, (), shapes)(self.equation, *arguments)

    def respond(self, states: Nodes, times: Float[np.ndarray, " nodes"]) -> Response:
        return self.in_blocks(_respond, self.size, states, times)

    def linearise(self, states: Nodes, times: Float[np.ndarray, " nodes"]) -> tuple[Response, Any]:
        """The response, and its `slopes`."""
        entries = self.size**2 if self.coupling is None else self.size
        return self.in_blocks(_linearise, entries, states, times)

    def in_blocks(
        self, function: Callable, entries: int, states: Nodes, times: Any, *others: PyTree
    ) -> PyTree:
        """`call` for all nodes, of a function that gives so many `entries` for each."""
        stop_if_cancelled()
        rows, count = min(max(_BLOCK_ENTRIES // entries, _FEWEST_ROWS), _MOST_ROWS), len(times)
        padded = np.minimum(np.arange(count + -count % rows), count - 1).reshape(-1, rows)
        states, times = states.astype(self.dtype), times.astype(self.dtype)
        blocks = [self.call(function, states[block], times[block], *others) for block in padded]
        return jax.tree.map(
            lambda *parts: np.concatenate([*map(np.asarray, parts)], dtype=float)[:count], *blocks
        )

    def smoothing(self, curve: Curve) -> Complex[np.ndarray, "#harmonics #n"]:
        """The factor that turns each harmonic of a residual into an error of the state."""
        if self.coupling is None:
            return np.ones((1, 1), complex)
        # The added frequency gives a rate to the mean of a neuron that has no decay.
        return 1 / ((1 + 1j * curve.orders[:, None]) * curve.frequency + self.coupling.decay)


def _in_float64(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda array: np.asarray(array, float), tree)


class Linearisation:
    """The equations near a curve. Their rows are smoothed, so they have the units of the state.

    Attributes:
        residual: At the nodes.
        rounding: How much of it can be rounding, for each entry.
        units: The swing of each entry, or more where rounding would hide `rtol` times that.
    """

    def __init__(self, collocation: Collocation, curve: Curve, least_units: Entries | None = None):
        self.collocation, self.curve, self.states = collocation, curve, curve.nodes
        self.response, self.slopes = collocation.linearise(self.states, curve.node_times)
        self.symbols = Symbols.of(collocation.coupling, curve)
        self.smoothing = collocation.smoothing(curve)
        self.residual = to_nodes(self.smoothing * self.symbols.residual(curve, self.response))
        self.rounding = _ROUNDINGS * collocation.epsilon * self._sizes_of_terms()
        units = curve.swing + self.rounding / collocation.rtol
        if least_units is not None:
            units = np.maximum(units, least_units)
        self.units = np.where(units > 0, units, units.max() or 1)

    def _sizes_of_terms(self) -> Entries:
        coupling, size = self.collocation.coupling, abs(self.states).max(0)
        values = abs(self.response.values).max(0)
        if coupling is None:
            if self.collocation.is_forced:  # the input sees its time rounded
                steepest = abs(np.diff(self.response.values, axis=0)).max(0, initial=0)
                values += len(self.states) * steepest / _ROUNDINGS
            return values + abs(self.slopes).max(0) @ size
        values += abs(self.slopes * self.states).max(0)
        received = abs(coupling.weights).sum(0) @ values + abs(self.response.drive).max(0)
        return received * abs(self.smoothing[0])

    @functools.cached_property
    def by_frequency(self) -> Nodes:
        """The derivative of the residual, with the inputs held at their phases."""
        change = Symbols.by_frequency(self.collocation.coupling, self.curve)
        total = change.own * self.curve.coefficients
        if change.links is not None:
            total -= change.linked(to_coefficients(self.response.values))
        return to_nodes(self.smoothing * total)

    def apply(self, changes: Nodes) -> Nodes:
        """What these changes of the states at the nodes do to the residual."""
        values = np.fft.rfft(_times(self.slopes, changes), axis=-2)
        total = self.symbols.own * np.fft.rfft(changes, axis=-2) - self.symbols.linked(values)
        return np.fft.irfft(self.smoothing * total, len(self.states), axis=-2)

    def apply_transposed(self, rows: Nodes) -> Nodes:
        count, links = len(self.states), self.symbols.links
        weighted = self.smoothing * np.fft.rfft(rows, axis=-2).conj()
        linked = weighted if links is None else (weighted[..., None, :] @ links)[..., 0, :]
        own, values = np.fft.irfft(np.conj([self.symbols.own * weighted, linked]), count, axis=-2)
        slopes = self.slopes if self.slopes.ndim == 2 else self.slopes.swapaxes(1, 2)
        return own - _times(slopes, values)

    def between_nodes(self) -> tuple[float, Complex[np.ndarray, "harmonics m"]]:
        """The error, in units, at twice as many nodes, and the harmonics of the outputs."""
        collocation, highest = self.collocation, self.curve.highest
        fine = self.curve.resolved_to(usable_harmonics(2 * highest))
        response = collocation.respond(fine.nodes, fine.node_times)
        residual = Symbols.of(collocation.coupling, fine).residual(fine, response)
        error = abs(to_nodes(collocation.smoothing(fine) * residual) / self.units).max()
        # A nonlinear readout can be sharper than the states.
        outputs = to_coefficients(response.outputs)
        swing = np.linalg.norm(outputs[1:], axis=0)
        size = abs(response.outputs).max(0)
        units = swing + _ROUNDINGS * collocation.epsilon * size / collocation.rtol
        left_out = np.linalg.norm(outputs[highest + 1 :], axis=0) / np.where(units > 0, units, 1)
        return np.max([error, *left_out]), outputs[: highest + 1]


def _times(slopes: Float[np.ndarray, "nodes n *n"], changes: Nodes) -> Nodes:
    if slopes.ndim == 2:
        return slopes * changes
    columns = changes.reshape(-1, *changes.shape[-2:]).transpose(1, 2, 0)
    return (slopes @ columns).transpose(2, 0, 1).reshape(changes.shape)
