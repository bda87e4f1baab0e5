"""A delayed network and its history, in the form that compiled programs take."""

import functools
from collections.abc import Callable, Sequence
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from ...batching.compiling.closures import Closure
from ...core.checks import float_dtype
from ...core.fields import replace
from ...models.activations import Activation, Activations, as_activations
from ...models.delayed import AbstractDelayedNetwork, require_delayed
from ...models.layer import per_neuron


class InitialValueProblem(eqx.Module):
    """One delayed network and its history, with the user's functions traced, as `jit` needs."""

    linear_part: AbstractDelayedNetwork  # with built-in activations only
    activation: Closure | None
    history: Float[Array, " n"] | Closure

    @classmethod
    def of(cls, network: AbstractDelayedNetwork, history: ArrayLike | Sequence | Callable) -> Self:
        require_delayed(network)
        size, dtype, activation = network.size, float_dtype(network, history), None
        if not network.activation.is_built_in:
            activation = Closure.trace(network.activation, jax.ShapeDtypeStruct((size,), dtype))
            network = replace(network, activation=as_activations("activation", "identity", size))

        def state(value: ArrayLike | Sequence) -> Array:
            state = per_neuron("history", value, size, dtype)
            if state.ndim > 1:
                axes = state.shape[:-1]
                raise ValueError(f"history is a batch of shape {axes}, but one member was expected")
            return state

        if not callable(history):
            return cls(network, activation, state(history))
        time = jax.ShapeDtypeStruct((), dtype)
        return cls(network, activation, Closure.trace(lambda t: state(history(t)), time))

    @property
    def network(self) -> AbstractDelayedNetwork:
        if self.activation is None:
            return self.linear_part
        layer = Activation("traced", functools.partial(Closure.__call__, self.activation))
        choice = self.linear_part.activation.choice
        return replace(self.linear_part, activation=Activations((layer,), choice))

    @property
    def start(self) -> Float[Array, " n"]:
        """The state at time 0."""
        if isinstance(self.history, Closure):
            return self.history(np.zeros((), self.history.result_shapes.dtype))
        return self.history

    def history_or(self, constant: Float[Array, " n"]) -> Array | Callable[[Array], Array]:
        """A constant history, or the problem's own if that is NaN."""
        own = self.history
        if isinstance(own, Closure):
            return lambda t: jnp.where(jnp.isnan(constant), own(t), constant)
        return jnp.where(jnp.isnan(constant), own, constant)
