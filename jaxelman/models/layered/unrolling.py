"""A whole run of a graph of layers. Only its loops are scanned; the rest is done at once.

The strongly connected components of the graph run one after another, each over all time. A layer on
no loop is then one matrix product. A loop's derivative is the scan of its linearisation,

    dx(k) = f'(z(k)) (sum of weight @ dread(k) + dweight @ read(k) + dbias)

whose transpose is backpropagation through time, with each weight's gradient as one product.
"""

import dataclasses
import functools
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ...core.contexts import standard_modes
from ..layer import apply_to_rows, remember
from .firing import ByName, Circuit, one_by_one
from .graph import INPUT, Edge, Graph, Names

# Written out, a small product fuses with its activation and saves a library call in each step.
_SMALL = 16
# From so few sources, a product costs less inside a loop than storing its result for all time does.
_THIN = 8

# Links from earlier parts: their weights, with None for the identity, and what they read.
Feeds = dict[Edge, tuple[Float[Array, "_ _"] | None, Float[Array, "time _"]]]


class _Loop(NamedTuple):
    """The arrays of a recurrent core, or of one layer with a context."""

    weights: dict[Edge, Array]
    alphas: ByName
    memories: ByName
    drives: ByName  # at every time, the bias and all that comes from outside except `feeds`
    feeds: Feeds


@dataclasses.dataclass
class _Recording:
    """What some layers did at every time. A layer with no alpha has no entry in `contexts`."""

    graph: Graph
    memories: ByName
    values: ByName
    contexts: ByName

    def history(self, name: str) -> Float[Array, "rows n"]:
        """A layer's contexts, oldest first, from those in the starting state onwards."""
        past = self.memories[name].reshape(self.graph.depths[name], -1)[::-1]
        return jnp.concatenate([past, self.contexts.get(name, self.values[name])])

    def read(self, source: str, delay: int) -> Float[Array, "time n"]:
        if not delay:
            return self.values[source]
        return self.history(source)[self.graph.depths[source] - delay : -delay]

    def feeds(self, edges: Iterable[Edge], weights: dict) -> Feeds:
        return {edge: (weights[edge], self.read(edge.source, edge.delay)) for edge in edges}


def unroll(
    circuit: Circuit, inputs: Float[Array, "time r"], state: Float[Array, " n"]
) -> tuple[Float[Array, "time m"], Float[Array, " n"]]:
    """Run each part of the graph over all time before the next."""
    graph, time = circuit.graph, len(inputs)
    memories = {name: state[span] for name, span in graph.spans.items()}
    record, ends = _Recording(graph, memories, {INPUT: inputs}, {}), {}
    for names, recurrent in graph.parts:
        biases = {
            name: jnp.full((time, graph.sizes[name]), circuit.biases[name], inputs.dtype)
            for name in names
        }
        if recurrent or (names[0] in memories and names[0] in circuit.alphas):
            ends |= _run_loop(circuit, names, biases, record)
        else:
            feeds = record.feeds(graph.incoming[names[0]], circuit.weights)
            record.values |= _activate(graph, _absorb(biases, feeds))
    final = [
        ends[name] if name in ends else record.history(name)[time:][::-1].ravel()
        for name in memories
    ]
    return record.values[graph.output], jnp.concatenate(final)


def _run_loop(circuit: Circuit, names: Names, biases: ByName, record: _Recording) -> ByName:
    """Add a loop to the record, and return its memories at the end."""
    graph, weights = circuit.graph, circuit.weights
    edges = [edge for name in names for edge in graph.incoming[name]]
    outer = [edge for edge in edges if edge.source not in names]
    thin = [e for e in outer if weights[e] is not None and graph.sizes[e.source] <= _THIN]
    remembered = [name for name in names if name in record.memories]
    loop = _Loop(
        weights={edge: weights[edge] for edge in edges if edge.source in names},
        alphas={name: circuit.alphas[name] for name in remembered if name in circuit.alphas},
        memories={name: record.memories[name] for name in remembered},
        drives=_absorb(biases, record.feeds((e for e in outer if e not in thin), weights)),
        feeds=record.feeds(thin, weights),
    )
    trace = _trace_with_rule if _has_rule(graph, names) else _trace
    ends, values, contexts = trace(graph, names, loop)
    record.values |= values
    record.contexts |= contexts
    return ends


def _has_rule(graph: Graph, names: Names) -> bool:
    """A user's activation may close over traced values, which a custom derivative cannot see."""
    return all(graph.activations[name].is_built_in for name in names)


def _absorb(drives: ByName, feeds: Feeds) -> ByName:
    """Add what some links deliver to the drives of their targets, for all time at once."""
    drives = dict(drives)
    for edge, (weight, rows) in feeds.items():
        drives[edge.target] = drives[edge.target] + apply_to_rows(weight, rows)
    return drives


def _activate(graph: Graph, sums: ByName) -> ByName:
    return {name: jax.vmap(graph.activations[name])(total) for name, total in sums.items()}


def _vector_times(
    matrix: Float[Array, "n m"], vector: Float[Array, " n"], differentiated: bool
) -> Float[Array, " m"]:
    if max(matrix.shape) > _SMALL:
        return jnp.matmul(vector, matrix, precision="highest")
    if differentiated:  # separate terms are quicker to add, but much slower to transpose
        return (matrix * vector[:, None]).sum(0)
    return functools.reduce(jnp.add, map(jnp.multiply, jnp.unstack(matrix), jnp.unstack(vector)))


def _scan(
    graph: Graph,
    names: Names,
    loop: _Loop,
    slopes: ByName | None = None,
    leaks: ByName | None = None,
) -> tuple[ByName, ByName, ByName, ByName]:
    """A loop's final memories, and its values, contexts and net inputs at every time.

    With `slopes` in place of the activations, and `leaks` added to the contexts, this is the loop's
    linearisation.
    """
    transposed = {edge: weight.T for edge, weight in loop.weights.items()}
    differentiated = slopes is not None or not _has_rule(graph, names)
    product = functools.partial(_vector_times, differentiated=differentiated)
    circuit = Circuit(graph, transposed, {}, loop.alphas, product)
    columns = {edge: weight.T for edge, (weight, _) in loop.feeds.items() if weight is not None}

    def advance(memories: ByName, now: tuple) -> tuple[ByName, tuple]:
        drives, sources, slopes, leaks = now
        for edge, source in sources.items():
            drives[edge.target] = sum(map(jnp.multiply, columns[edge], source), drives[edge.target])
        linear = {name: functools.partial(jnp.multiply, slope) for name, slope in slopes.items()}
        values, sums = circuit.fire(one_by_one(names), drives, {}, memories, linear)
        leaked = {name: values[name] + leak for name, leak in leaks.items()}
        memories = circuit.remember(memories, values | leaked)
        contexts = {name: memories[name][: graph.sizes[name]] for name in loop.alphas}
        return memories, (values, contexts, sums)

    sources = {edge: rows for edge, (_, rows) in loop.feeds.items()}
    sequences = loop.drives, sources, slopes or {}, leaks or {}
    ends, recorded = jax.lax.scan(advance, loop.memories, sequences)
    return ends, *recorded


def _trace(graph: Graph, names: Names, loop: _Loop) -> tuple[ByName, ByName, ByName]:
    return _scan(graph, names, loop)[:3]


_trace_with_rule = jax.custom_jvp(_trace, nondiff_argnums=(0, 1))


@_trace_with_rule.defjvp
@standard_modes
def _trace_jvp(graph: Graph, names: Names, primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    """Treat a change of weights as one more drive.

    A weight's gradient is then one product over all time, not an outer product in every step.
    """
    (loop,), (change,) = primals, tangents
    drives, d_drives = jax.jvp(_absorb, (loop.drives, loop.feeds), (change.drives, change.feeds))
    loop = loop._replace(drives=drives, feeds={})
    ends, _, contexts, sums = _scan(graph, names, loop)
    ones = jax.tree.map(jnp.ones_like, sums)
    values, slopes = jax.jvp(functools.partial(_activate, graph), (sums,), (ones,))
    record = _Recording(graph, loop.memories, values, contexts)

    def faded(alphas: ByName) -> ByName:
        return {name: remember(alpha, record.read(name, 1), 0.0) for name, alpha in alphas.items()}

    _, leaks = jax.jvp(faded, (loop.alphas,), (change.alphas,))
    d_drives = _absorb(d_drives, record.feeds(loop.weights, change.weights))
    linearised = loop._replace(memories=change.memories, drives=d_drives)
    return (ends, values, contexts), _scan(graph, names, linearised, slopes, leaks)[:3]
