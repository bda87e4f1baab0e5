"""How a graph of layers takes the scaling of data into its weights."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..layer import clip_factor
from ..units import Units
from .firing import ByName, Circuit
from .graph import INPUT


def context_gain(alphas: ByName, name: str) -> Float[Array, ""] | float:
    """How much larger a steady context is than its layer: 1 / (1 - alpha)."""
    return 1 / (1 - clip_factor(alphas[name])) if name in alphas else 1.0


def arrays_in_units(circuit: Circuit, inputs: Units, outputs: Units) -> tuple[dict, ByName]:
    """The weights and biases that do in these units what the circuit does to standardised data."""
    sources, last = _sources(circuit, inputs, outputs), circuit.graph.output
    weights, biases = dict(circuit.weights), dict(circuit.biases)
    for edge in circuit.graph.edges:
        if edge.source in sources:
            weights[edge], shift = sources[edge.source].read_by(weights[edge])
            gain = context_gain(circuit.alphas, edge.source) if edge.delay else 1
            biases[edge.target] = biases[edge.target] + gain * shift
    if last in sources:
        for edge in circuit.graph.incoming[last]:
            weights[edge] = outputs.scale[:, None] * weights[edge]
        biases[last] = outputs.scale * biases[last] + outputs.offset
    return weights, biases


def state_in_units(circuit: Circuit, inputs: Units, outputs: Units) -> Units:
    """The units of the state that goes with those arrays. Its offset is a neutral state."""
    sources, offsets, scales = _sources(circuit, inputs, outputs), [], []
    for name, depth in circuit.graph.depths.items():
        ones = np.ones(circuit.graph.sizes[name], inputs.scale.dtype)
        offset, scale = sources.get(name, (0 * ones, ones))
        gain = context_gain(circuit.alphas, name)
        offsets.append(jnp.tile(gain * offset, depth))
        scales.append(jnp.tile(gain * scale, depth))
    return Units(jnp.concatenate(offsets), jnp.concatenate(scales))


def _sources(circuit: Circuit, inputs: Units, outputs: Units) -> dict[str, Units]:
    """The sources whose values are in the data's units. Only a linear readout can be."""
    graph = circuit.graph
    has_weights = all(circuit.weights[edge] is not None for edge in graph.incoming[graph.output])
    if has_weights and graph.activations[graph.output].is_identity:
        return {INPUT: inputs, graph.output: outputs}
    return {INPUT: inputs}
