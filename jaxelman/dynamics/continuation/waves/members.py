"""The equations of an oscillation at one value of the varied parameter, and their derivative."""

import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ....batching.compiling.closures import Closure
from ....batching.compiling.programs import bounded_jit
from ...oscillations.collocation import Collocation, Linearisation, Nodes
from ...oscillations.curve import to_coefficients, to_nodes
from ...oscillations.equations import AbstractWaveEquation, Coupling, Response, Symbols
from ..families import Values


class Recipe(NamedTuple):
    """What gives one member's equation for any value of the varied parameter.

    Attributes:
        build: From the varied parameter and the `fixed` ones to an `AbstractWaveEquation`.
        fixed: The other parameters.
        multiple: How many periods of the input a forced oscillation spans.
    """

    build: Closure
    fixed: Values
    multiple: int = 1

    def as_argument(self, value: float) -> Float[np.ndarray, " 1"]:
        return np.array([value], self.build.argument_shapes[0].dtype)


@bounded_jit()
def _built(build: Closure, p: Float[Array, " 1"], fixed: Values) -> tuple:
    """The equation, and the derivatives of its coupling and of its input's period."""

    def parts(p: Array) -> tuple:
        equation = build(p, fixed)
        return (equation.coupling, equation.input_period), equation

    _, changes, equation = jax.jvp(parts, (p,), (jnp.ones_like(p),), has_aux=True)
    return equation, changes


def _response_change(
    equation: AbstractWaveEquation,
    states: Float[Array, "nodes n"],
    times: Float[Array, " nodes"],
    build: Closure,
    p: Float[Array, " 1"],
    fixed: Values,
) -> Response:
    """The derivative by the parameter, with the inputs held at their phases."""

    def respond(p: Array) -> Response:
        moved = build(p, fixed)
        stretch = moved.input_period / equation.input_period if equation.is_forced else 1
        return jax.vmap(moved.respond)(states, stretch * times)

    return jax.jvp(respond, (p,), (jnp.ones_like(p),))[1]


class WaveMember(Collocation):
    """One member's equations at one value of the varied parameter.

    Attributes:
        frequency: That of a forced oscillation.
        frequency_slope: Its derivative by the parameter.
    """

    frequency, frequency_slope = math.nan, 0.0

    def __init__(self, recipe: Recipe, value: float, rtol: float):
        self.recipe, self.value = recipe, value
        self.arguments = recipe.build, recipe.as_argument(value), recipe.fixed
        equation, (self.coupling_change, period_change) = _built(*self.arguments)
        super().__init__(equation, rtol)
        if self.is_forced:
            period = self.input_period or math.nan
            self.frequency = 2 * math.pi / period / recipe.multiple
            self.frequency_slope = -self.frequency / period * float(period_change)

    @staticmethod
    def least_frequency(ends: tuple[float, float]) -> float:
        """Below it, steps in the input's frequency stop shrinking with that frequency."""
        return 0.0

    def at(self, value: float) -> Self:
        return self if value == self.value else type(self)(self.recipe, value, self.rtol)

    def by_parameter(self, linear: Linearisation) -> Nodes:
        """The derivative of the residual. A forced curve's frequency follows the input's."""
        curve = linear.curve
        nodes = linear.states, curve.node_times
        change = self.in_blocks(_response_change, self.size, *nodes, *self.arguments)
        total = linear.symbols._replace(own=0).residual(curve, change)
        if self.coupling is not None:
            weights, delays, decay = (np.asarray(x, float) for x in self.coupling_change)
            values, rates = to_coefficients(linear.response.values), 1j * curve.orders[:, None]
            total += decay * curve.coefficients
            # A longer delay turns each harmonic back.
            by_delays = -curve.frequency * self.coupling.weights * delays
            for links, factor in (weights, 1), (by_delays, rates):
                if links.any():
                    symbols = Symbols.of(Coupling(links, *self.coupling[1:]), curve)
                    total -= factor * symbols.linked(values)
        column = to_nodes(linear.smoothing * total)
        if self.frequency_slope:
            column += self.frequency_slope * linear.by_frequency
        return column
