"""Train on standardised data, and move the scaling into the weights afterwards."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from ...core.fields import member_field
from ...models.base import AbstractNetwork, flatten_state
from ...models.layered.units import context_gain
from ...models.offers import has_graph, offers
from ...models.units import Units


class Rescaled(eqx.Module):
    """The step, in the data's units, of a network whose weights cannot take them up."""

    network: AbstractNetwork
    inputs: Units = member_field(None, "never")
    outputs: Units = member_field(None, "never")

    def __call__(self, state: PyTree, u: Float[Array, " r"]) -> tuple[PyTree, Float[Array, " m"]]:
        state, y = self.network.step(state, self.inputs.standardise(u))
        return state, self.outputs.offset + self.outputs.scale * flatten_state(y)


def has_editable_graph(network: AbstractNetwork) -> bool:
    """Whether changes to the weights of its graph can be carried back into it."""
    return has_graph(network) and offers(network, "with_graph_arrays")


def scale_contexts(network: Any, power: int) -> Any:
    """Multiply the weights that read a context by a power of its gain, 1 / (1 - alpha)."""
    if not has_editable_graph(network):
        return network
    layered = network.as_layered()
    weights = dict(layered.weights)
    for edge in layered.graph.edges:
        if edge.delay:
            weights[edge] = weights[edge] * context_gain(layered.alphas, edge.source) ** power
    return network.with_graph_arrays(weights, layered.biases)


def state_units(network: Any, inputs: Units, outputs: Units) -> Units:
    """The units of the flat state of `network.in_units(...)`. The offset is a neutral state."""
    if offers(network, "state_units"):
        return network.state_units(inputs, outputs)
    rest = flatten_state(network.rest_state).astype(inputs.scale.dtype)
    return Units(rest, jnp.maximum(abs(rest), 1))
