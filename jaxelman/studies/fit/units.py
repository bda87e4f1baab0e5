"""Move the scaling of data into a network's weights, so that it stays a plain network."""

from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from ...core.fields import member_field
from ...models.base import AbstractNetwork, Network, assemble, flatten_state
from ...models.elman import AbstractElman, OHFElman
from ...models.imported.cells import CellNetwork
from ...models.imported.gated import GatedNetwork
from ...models.layer import clip_factor
from ...models.layered.graph import INPUT
from ...models.layered.network import LayeredNetwork
from ...models.offers import has_graph, is_built_in, runs_user_code


class Units(NamedTuple):
    """A value in the data's units is `offset + scale * standard`."""

    offset: Float[Array, " channels"]
    scale: Float[Array, " channels"]

    @classmethod
    def of(cls, samples: Float[Array, "... channels"]) -> "Units":
        """Each channel's mean and standard deviation. A constant channel is its own scale."""
        rows = samples.reshape(-1, samples.shape[-1])
        size = abs(rows).max(0)
        size = jnp.where(size > 0, size, 1)
        rows = rows / size  # so that no square overflows
        constant = jnp.ptp(rows, axis=0) <= 4 * jnp.finfo(rows.dtype).eps
        return cls(size * rows.mean(0), size * jnp.sqrt(jnp.where(constant, 1, rows.var(0))))

    def standardise(self, values: Float[Array, "... channels"]) -> Float[Array, "... channels"]:
        return (values - self.offset) / self.scale

    @property
    def inverse(self) -> "Units":
        return Units(-self.offset / self.scale, 1 / self.scale)

    def read_by(self, weight: Array) -> tuple[Array, Array]:
        """The weight and the change of bias with which a layer reads values in these units."""
        weight = weight / self.scale
        return weight, -(weight * self.offset).sum(-1)

    def written_by(self, weight: Array, bias: Array) -> tuple[Array, Array]:
        """The weight and bias with which a linear layer gives values in these units."""
        return self.scale[:, None] * weight, self.scale * bias + self.offset


class Rescaled(eqx.Module):
    """The step of an opaque network that works on standardised data, in the data's units."""

    network: AbstractNetwork
    inputs: Units = member_field(None, "never")
    outputs: Units = member_field(None, "never")

    def __call__(self, state: PyTree, u: Float[Array, " r"]) -> tuple[PyTree, Float[Array, " m"]]:
        state, y = self.network.step(state, self.inputs.standardise(u))
        return state, self.outputs.offset + self.outputs.scale * flatten_state(y)


def is_transparent(network: AbstractNetwork) -> bool:
    """Whether its arrays are known to be weights and biases, which can take up the units."""
    if isinstance(network, CellNetwork):
        layers = [layer for layer in (network.cell, network.readout) if layer is not None]
        return not runs_user_code(network) and all(layer.use_bias for layer in layers)  # pyright: ignore
    return is_built_in(network)


def in_units(network: AbstractNetwork, inputs: Units, outputs: Units) -> AbstractNetwork:
    """The network that does in these units what `network` does to standardised data.

    Outputs are converted only by a linear last layer. The network must be transparent.
    """
    if isinstance(network, AbstractElman | LayeredNetwork):
        graph = _graph_in_units(network.as_layered(), _sources(network, inputs, outputs))
        return with_arrays_of(network, graph)
    if isinstance(network, GatedNetwork):
        return _gated_in_units(network, inputs, outputs)
    return _cell_in_units(network, inputs, outputs)


def scale_contexts(network: Network, power: int) -> Network:
    """Multiply the weights that read a context by a power of its gain, 1 / (1 - alpha)."""
    if not has_graph(network):
        return network
    layered = network.as_layered()
    weights = {
        (source, target, delay): weight * _gain(layered, source) ** power if delay else weight
        for (source, target, delay), weight in layered.weights.items()
    }
    return with_arrays_of(network, replace(layered, weights=weights))


def state_units(network: AbstractNetwork, inputs: Units, outputs: Units) -> Units:
    """The units of the flat state of `in_units(network, ...)`. The offset is a neutral state."""
    offset = flatten_state(network.rest_state).astype(inputs.scale.dtype)
    if not has_graph(network):
        return Units(offset, jnp.maximum(abs(offset), 1))
    layered, sources = network.as_layered(), _sources(network, inputs, outputs)
    scale = jnp.ones_like(offset)
    for (name, _), span in layered.state_layout.items():
        own, gain = sources.get(name, Units(offset[span], scale[span])), _gain(layered, name)
        offset = offset.at[span].set(gain * own.offset)
        scale = scale.at[span].set(gain * own.scale)
    return Units(offset, scale)


def with_arrays_of(network: Network, layered: LayeredNetwork) -> Network:
    """Undo `network.as_layered()`, keeping the weights and biases that `layered` now has."""
    weights, biases = layered.weights, layered.biases
    if not isinstance(network, AbstractElman):
        return replace(network, weights=weights, biases=biases)
    fields = {
        "A": weights["hidden", "hidden", 1],
        "B": weights[INPUT, "hidden", 0],
        "C": None if network.C is None else weights["hidden", "output", 0],
        "hidden_bias": biases["hidden"],
        "output_bias": biases["output"],
    }
    if isinstance(network, OHFElman):
        fields["D"] = weights["output", "output", 1]
    return replace(network, **fields)


def replace(network: Network, **fields: object) -> Network:
    """`dataclasses.replace` for a network whose constructor draws weights."""
    return assemble(type(network), **vars(network) | fields)


def _gain(layered: LayeredNetwork, name: str) -> Array | float:
    """How much larger a steady context is than its layer."""
    return 1 / (1 - clip_factor(layered.alphas[name])) if name in layered.alphas else 1.0


def _sources(
    network: AbstractElman | LayeredNetwork, inputs: Units, outputs: Units
) -> dict[str, Units]:
    """The sources whose values are in the data's units."""
    graph = network.as_layered().graph
    has_readout = not (isinstance(network, AbstractElman) and network.C is None)
    if has_readout and graph.activations[graph.output].is_identity:
        return {INPUT: inputs, graph.output: outputs}
    return {INPUT: inputs}


def _graph_in_units(layered: LayeredNetwork, sources: dict[str, Units]) -> LayeredNetwork:
    weights, biases, last = dict(layered.weights), dict(layered.biases), layered.output
    for edge in weights:
        source, target, delay = edge
        if source in sources:
            weights[edge], shift = sources[source].read_by(weights[edge])
            biases[target] = biases[target] + shift * (_gain(layered, source) if delay else 1)
    if last in sources:
        for edge in layered.graph.incoming[last]:
            weights[edge] = sources[last].scale[:, None] * weights[edge]
        biases[last] = sources[last].scale * biases[last] + sources[last].offset
    return replace(layered, weights=weights, biases=biases)


def _gated_in_units(network: GatedNetwork, inputs: Units, outputs: Units) -> AbstractNetwork:
    first, *others = network.layers
    weight, shift = inputs.read_by(first.weight_ih)
    first = eqx.tree_at(lambda x: (x.weight_ih, x.bias_ih), first, (weight, first.bias_ih + shift))
    weight, bias = network.readout_weight, network.readout_bias
    if weight is not None and bias is not None:
        weight, bias = outputs.written_by(weight, bias)
    return replace(network, layers=(first, *others), readout_weight=weight, readout_bias=bias)


def _cell_in_units(network: Any, inputs: Units, outputs: Units) -> AbstractNetwork:
    cell, readout = network.cell, network.readout
    weight, shift = inputs.read_by(cell.weight_ih)
    cell = eqx.tree_at(lambda x: (x.weight_ih, x.bias), cell, (weight, cell.bias + shift))
    if readout is not None:
        arrays = outputs.written_by(readout.weight, readout.bias)
        readout = eqx.tree_at(lambda x: (x.weight, x.bias), readout, arrays)
    return replace(network, cell=cell, readout=readout)
