"""The equations of a closed curve, for a discrete and for a delayed network.

A step of a map and a delay are both shifts of phase, which multiply each Fourier coefficient by a
number. So with `X` the coefficients of `x`, and `V` and `U` those of a function of `x(t)` and of
the input, both equations read `own[h] X[h] = links[h] V[h] + U[h]`:

    x(t + 1) = step(x(t), u(t))                           own = exp(i h w), links = 1
    x' + decay x = Σ W f(x(t - delays)) + bias + u(t)     own = i h w + decay,
                                                          links = W exp(-i h w delays)

This is the pseudospectral form of harmonic balance (Krack and Gross 2019). For maps it is the
invariance equation of Castellà and Jorba (2000). The frequency `w` is an ordinary real number.
"""

import abc
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float

from ...batching.compiling.closures import Closure
from ...batching.compiling.programs import program, signature
from ...core.fields import member_field
from ...models.base import AbstractNetwork, flatten_state
from ..arguments import state_size
from ..simulate.problem import InitialValueProblem
from ..system import flat_step
from .curve import Coefficients, Curve, namespace, to_coefficients


class Response(NamedTuple):
    """What a network makes of its states and inputs, at each time by itself."""

    values: Float[Any, "*times n"]  # the next state, or the activations
    drive: Float[Any, "*times n"]  # what is added to them: the bias and the input
    outputs: Float[Any, "*times m"]


class Coupling(NamedTuple):
    """The linear part of a delayed network."""

    weights: Float[Any, "K n n"]
    delays: Float[Any, "K n n"]
    decay: Float[Any, " n"]


class Symbols(NamedTuple):
    """What the shifts of phase do to each harmonic. A map has no `links`."""

    own: Complex[Any, "harmonics #n"]
    links: Complex[Any, "harmonics n n"] | None

    @classmethod
    def of(cls, coupling: Coupling | None, curve: Curve) -> "Symbols":
        xp = namespace(*curve)
        rates = 1j * curve.frequency * curve.orders[:, None]
        if coupling is None:
            return cls(xp.exp(rates), None)
        shifts = xp.exp(-rates[..., None, None] * coupling.delays)
        return cls(rates + coupling.decay, (coupling.weights * shifts).sum(1))

    @classmethod
    def by_frequency(cls, coupling: Coupling | None, curve: Curve) -> "Symbols":
        """Their derivatives."""
        factor = 1j * curve.orders[:, None]
        if coupling is None:
            return cls(factor * cls.of(None, curve).own, None)
        links = cls.of(coupling._replace(weights=coupling.weights * coupling.delays), curve).links
        return cls(factor, -factor[..., None] * np.asarray(links))

    def linked(self, values: Coefficients) -> Coefficients:
        return values if self.links is None else (self.links @ values[..., None])[..., 0]

    def residual(self, curve: Curve, response: Response) -> Coefficients:
        """The left side of the equations less the right side."""
        values, drive = to_coefficients(response.values), to_coefficients(response.drive)
        return self.own * curve.coefficients - self.linked(values) - drive


class AbstractWaveEquation(eqx.Module):
    """A traced network under a constant or a periodic input.

    Attributes:
        inputs: The constant, or a function of time.
        input_period: That function's period, or None for a constant.
    """

    inputs: Float[Array, "*#batch r"] | Closure = member_field(1)
    input_period: Float[Array, "*#batch"] | None = member_field(0)

    @property
    def is_forced(self) -> bool:
        return self.input_period is not None

    @property
    def dtype(self) -> np.dtype:
        return (self.inputs.result_shapes if self.is_forced else self.inputs).dtype  # pyright: ignore

    def input_at(self, t: Float[Array, ""]) -> Float[Array, " r"]:
        return self.inputs(t) if isinstance(self.inputs, Closure) else self.inputs

    @property
    def out_size(self) -> int:
        state, t = (jax.ShapeDtypeStruct(shape, self.dtype) for shape in [(self.size,), ()])
        return (
            program(type(self).respond, (), signature(self)).eval_shape(self, state, t).outputs.size
        )

    @property
    @abc.abstractmethod
    def size(self) -> int:
        """The number of entries of the state."""

    @property
    @abc.abstractmethod
    def coupling(self) -> Coupling | None:
        """None for a discrete network."""

    @abc.abstractmethod
    def respond(self, state: Float[Array, " n"], t: Float[Array, ""]) -> Response:
        """At one time."""

    @abc.abstractmethod
    def slopes(self, state: Float[Array, " n"], t: Float[Array, ""]) -> Float[Array, "n *n"]:
        """The Jacobian of `Response.values`, or its diagonal if that is all it has."""

    def respond_at_nodes(self, curve: Curve) -> Response:
        return jax.vmap(self.respond)(curve.nodes, jnp.asarray(curve.node_times))

    def residual(self, curve: Curve) -> Coefficients:
        """In JAX, so that it can be differentiated by anything that the equation holds."""
        return Symbols.of(self.coupling, curve).residual(curve, self.respond_at_nodes(curve))


class MapEquation(AbstractWaveEquation):
    """`x(t + 1) = step(x(t), u(t))` for all real t."""

    network: AbstractNetwork = eqx.field(kw_only=True)

    @property
    def size(self) -> int:
        return state_size(self.network)

    @property
    def coupling(self) -> None:
        return None

    def respond(self, state: Float[Array, " n"], t: Float[Array, ""]) -> Response:
        following, y = flat_step(self.network, state, self.input_at(t))
        outputs: Any = flatten_state(y) if jax.tree.leaves(y) else jnp.zeros(0)
        return Response(following, jnp.zeros_like(state), outputs.astype(state.dtype))

    def slopes(self, state: Float[Array, " n"], t: Float[Array, ""]) -> Float[Array, "n n"]:
        return jax.jacfwd(lambda state: self.respond(state, t).values)(state)


class DelayEquation(AbstractWaveEquation):
    """The equation of a delayed network, whose outputs are its states."""

    traced: InitialValueProblem = eqx.field(kw_only=True)  # its history is not used

    @property
    def size(self) -> int:
        return self.traced.linear_part.size

    @property
    def coupling(self) -> Coupling:
        network = self.traced.linear_part
        return Coupling(*network.synapses, network.decay)

    def respond(self, state: Float[Array, " n"], t: Float[Array, ""]) -> Response:
        network = self.traced.network
        return Response(network.activation(state), network.bias + self.input_at(t), state)

    def slopes(self, state: Float[Array, " n"], t: Float[Array, ""]) -> Float[Array, " n"]:
        return jax.jvp(self.traced.network.activation, (state,), (jnp.ones_like(state),))[1]
