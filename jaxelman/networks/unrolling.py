"""A whole run of a graph of layers. Only its loops are scanned; the rest is done at once."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .firing import ByName, Circuit, one_by_one
from .graph import INPUT, Edge, Graph, Names
from .layer import apply_to_rows, remember

_SMALL = 16


def unroll(
    circuit: Circuit, inputs: Float[Array, "time r"], state: Float[Array, " n"]
) -> tuple[Float[Array, "time m"], Float[Array, " n"]]:
    """Run each part of the graph over all time before the next."""
    graph = circuit.graph
    memories = {name: state[span] for name, span in graph.spans.items()}
    record = _Record(graph, memories, {INPUT: inputs}, {})
    for names, recurrent in graph.parts:
        drives = {}
        for name in names:
            bias = circuit.biases[name].astype(inputs.dtype)
            bias = jnp.broadcast_to(bias, (len(inputs), len(bias)))
            drives[name] = record.drive(name, bias, circuit.weights)
        own = {name: memories[name] for name in names if name in memories}
        if recurrent or own.keys() & circuit.alphas.keys():
            # A user's activation may close over traced values, which a custom rule cannot see.
            built_in = all(graph.activations[name].is_built_in for name in names)
            loop = _loop_with_rule if built_in else _loop
            values, contexts = loop(graph, names, *_arrays_within(circuit, names), drives, own)
            record.values.update(values)
            record.contexts.update(contexts)
        else:
            record.values.update(_activate(graph, drives))
    final = [record.history(name)[len(inputs) :][::-1].ravel() for name in memories]
    return record.values[graph.output], jnp.concatenate(final)


class _Record:
    """What some layers did at every time. A layer with no alpha has no entry in `contexts`."""

    def __init__(self, graph: Graph, memories: ByName, values: ByName, contexts: ByName):
        self.graph, self.memories, self.values, self.contexts = graph, memories, values, contexts

    def history(self, name: str) -> Float[Array, "depth+time n"]:
        """A layer's contexts, oldest first, from those in the starting state onwards."""
        past = self.memories[name].reshape(self.graph.depths[name], -1)[::-1]
        return jnp.concatenate([past, self.contexts.get(name, self.values[name])])

    def read(self, source: str, delay: int) -> Float[Array, "time n"]:
        if not delay:
            return self.values[source]
        return self.history(source)[self.graph.depths[source] - delay : -delay]

    def drive(self, name: str, total: Float[Array, "time n"], weights: dict) -> Array:
        """Add to `total` what the recorded layers send to the layer `name`."""
        for edge in self.graph.incoming[name]:
            if edge.source in self.values:
                total = total + apply_to_rows(weights[edge], self.read(edge.source, edge.delay))
        return total


def _arrays_within(circuit: Circuit, names: Names) -> tuple[dict[Edge, Array], ByName]:
    """The weights of the links among some layers, and their alphas."""
    graph = circuit.graph
    edges = [edge for name in names for edge in graph.incoming[name] if edge.source in names]
    remembered = [name for name in names if name in circuit.alphas and name in graph.depths]
    return (
        {edge: circuit.weights[edge] for edge in edges},
        {name: circuit.alphas[name] for name in remembered},
    )


def _activate(graph: Graph, sums: ByName) -> ByName:
    return {name: jax.vmap(graph.activations[name])(total) for name, total in sums.items()}


def _loop_circuit(graph: Graph, weights: dict[Edge, Array], alphas: ByName) -> Circuit:
    transposed = {edge: weight.T for edge, weight in weights.items()}
    return Circuit(graph, transposed, {}, alphas, _vector_times)


def _vector_times(matrix: Float[Array, "n m"], vector: Float[Array, " n"]) -> Float[Array, " m"]:
    # Written out, a small product fuses with its activation, and saves a library call a step.
    if max(matrix.shape) <= _SMALL:
        return (matrix * vector[:, None]).sum(0)
    return jnp.matmul(vector, matrix, precision="highest")


def _scan(
    circuit: Circuit,
    names: Names,
    drives: ByName,
    memories: ByName,
    slopes: ByName | None = None,
    leaks: ByName | None = None,
) -> tuple[ByName, ByName, ByName]:
    """The values, contexts and net inputs of a loop's layers at every time.

    With `slopes` in place of the activations, and `leaks` added to the contexts, this is the loop's
    linearisation.
    """

    def advance(memories: ByName, row: tuple[ByName, ByName, ByName]) -> tuple[ByName, tuple]:
        drives, slopes, leaks = row
        linear = {name: functools.partial(jnp.multiply, slope) for name, slope in slopes.items()}
        values, sums = circuit.fire(one_by_one(names), drives, {}, memories, linear)
        leaked = {name: values[name] + leak for name, leak in leaks.items()}
        memories = circuit.remember(memories, values | leaked)
        contexts = {name: memories[name][: len(values[name])] for name in circuit.alphas}
        return memories, (values, contexts, sums)

    return jax.lax.scan(advance, memories, (drives, slopes or {}, leaks or {}))[1]


def _loop(
    graph: Graph, names: Names, weights: dict, alphas: ByName, drives: ByName, memories: ByName
) -> tuple[ByName, ByName]:
    return _scan(_loop_circuit(graph, weights, alphas), names, drives, memories)[:2]


_loop_with_rule = jax.custom_jvp(_loop, nondiff_argnums=(0, 1))


@_loop_with_rule.defjvp
def _loop_jvp(graph: Graph, names: Names, primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    """Treat a change of weights as one more drive.

    A weight's gradient is then one product over all time, not an outer product in every step.
    """
    weights, alphas, drives, memories = primals
    d_weights, d_alphas, d_drives, d_memories = tangents
    circuit = _loop_circuit(graph, weights, alphas)
    _, contexts, sums = _scan(circuit, names, drives, memories)
    ones = jax.tree.map(jnp.ones_like, sums)
    values, slopes = jax.jvp(functools.partial(_activate, graph), (sums,), (ones,))
    record = _Record(graph, memories, values, contexts)

    def faded(alphas: ByName) -> ByName:
        return {name: remember(alpha, record.read(name, 1), 0.0) for name, alpha in alphas.items()}

    _, leaks = jax.jvp(faded, (alphas,), (d_alphas,))
    d_drives = {name: record.drive(name, d_drives[name], d_weights) for name in names}
    return (values, contexts), _scan(circuit, names, d_drives, d_memories, slopes, leaks)[:2]
