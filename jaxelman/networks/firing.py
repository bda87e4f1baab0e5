"""How a graph of layers computes: one step, or a whole run with its feedforward parts at once."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .graph import INPUT, Edge, Graph, Names
from .layer import apply_to_rows, fire, join, remember

# Arrays by the name of a layer. A memory is c(k - 1), ..., c(k - depth), end to end.
ByName = dict[str, Array]


class Circuit(NamedTuple):
    """A graph with the arrays of one network, or of a tile. A weight of None is the identity."""

    graph: Graph
    weights: Mapping[Any, Any]
    biases: ByName
    alphas: ByName

    def step(
        self, stages: Iterable[Names], state: Float[Array, "n *lanes"], u: Float[Array, "r *lanes"]
    ) -> tuple[Float[Array, "n *lanes"], Float[Array, "m *lanes"]]:
        memories = {name: state[span] for name, span in self.graph.spans.items()}
        values = self._fire(stages, self.biases, {INPUT: u}, memories)
        following = self._remember(memories, values)
        return join(list(following.values()) or [state]), values[self.graph.output]

    def unroll(
        self, inputs: Float[Array, "time r"], state: Float[Array, " n"]
    ) -> tuple[Float[Array, "time m"], Float[Array, " n"]]:
        """Run each part over all time before the next, so that only loops need a scan."""
        graph, time = self.graph, len(inputs)
        memories = {name: state[span] for name, span in graph.spans.items()}
        values, histories = {}, {}

        def record(name: str, value: Array, contexts: Array) -> None:
            values[name] = value
            if name in memories:
                past = memories[name].reshape(graph.depths[name], -1)[::-1]
                histories[name] = jnp.concatenate([past, contexts])

        def read(edge: Edge) -> Array:
            if not edge.delay:
                return values[edge.source]
            start = graph.depths[edge.source] - edge.delay
            return histories[edge.source][start : start + time]

        def drive(name: str) -> Array:
            """The bias, and all that comes from earlier parts."""
            total = jnp.broadcast_to(self.biases[name], (time, graph.sizes[name]))
            for edge in graph.incoming[name]:
                if edge.source in values:
                    total = total + apply_to_rows(self.weights[edge], read(edge))
            return total.astype(inputs.dtype)

        record(INPUT, inputs, inputs)
        for names, recurrent in graph.parts:
            drives = {name: drive(name) for name in names}
            own = {name: memories[name] for name in names if name in memories}
            if recurrent or own.keys() & self.alphas.keys():
                fired, contexts = self._scan(names, drives, own)
            else:
                fired = contexts = {
                    name: jax.vmap(graph.activations[name])(drives[name]) for name in names
                }
            for name in names:
                record(name, fired[name], contexts.get(name, fired[name]))
        final = [histories[name][time:][::-1].ravel() for name in memories]
        return values[graph.output], jnp.concatenate(final or [state])

    def linear_loop(self) -> Float[Array, "m m *lanes"] | None:
        """The matrix by which the cores of identity layers advance their own part of the state."""
        graph = self.graph
        cores = [
            core
            for core in graph.split.cores
            if all(graph.activations[name].is_identity for name in core)
        ]
        if not cores:
            return None
        bias = self.biases[graph.output]
        lanes = (1,) * (bias.ndim - 1)
        lengths = {
            name: graph.depths[name] * graph.sizes[name]
            for core in cores
            for name in core
            if name in graph.depths
        }

        def column(unit: Array) -> Array:
            pieces = jax.lax.split(unit.reshape(-1, *lanes), list(lengths.values()))
            memories, values = dict(zip(lengths, pieces, strict=True)), {}
            for core in cores:
                zeros = {name: jnp.zeros((graph.sizes[name], *lanes), bias.dtype) for name in core}
                own = {name: memories[name] for name in core if name in memories}
                values |= self._fire([(name,) for name in core], zeros, {}, own)
            return join(list(self._remember(memories, values).values()))

        return jax.vmap(column, out_axes=1)(jnp.eye(sum(lengths.values()), dtype=bias.dtype))

    def _scan(self, names: Names, drives: ByName, memories: ByName) -> tuple[ByName, ByName]:
        """The values and the contexts of some layers at every time."""

        def advance(memories: ByName, drives: ByName) -> tuple[ByName, tuple[ByName, ByName]]:
            values = self._fire([(name,) for name in names], drives, {}, memories)
            memories = self._remember(memories, values)
            contexts = {
                name: memory[: self.graph.sizes[name]]
                for name, memory in memories.items()
                if name in self.alphas
            }
            return memories, (values, contexts)

        return jax.lax.scan(advance, memories, drives)[1]

    def _fire(
        self, stages: Iterable[Names], biases: ByName, values: ByName, memories: ByName
    ) -> ByName:
        """Fire the stages in turn. Links from sources that are not at hand are left out."""

        def links(name: str) -> Iterable[tuple[Array | None, Array]]:
            for edge in self.graph.incoming[name]:
                source, size = edge.source, self.graph.sizes[edge.source]
                if edge.delay and source in memories:
                    start = (edge.delay - 1) * size
                    yield self.weights[edge], memories[source][start : start + size]
                elif not edge.delay and source in values:
                    yield self.weights[edge], values[source]

        activations = self.graph.activations
        for stage in stages:
            fired = {name: fire(activations[name], biases[name], links(name)) for name in stage}
            values = values | fired
        return values

    def _remember(self, memories: ByName, values: ByName) -> ByName:
        """Put each layer's new context at the front of its memory, and drop the oldest."""
        following = {}
        for name, memory in memories.items():
            context, size = values[name], self.graph.sizes[name]
            if name in self.alphas:
                context = remember(self.alphas[name], memory[:size], context)
            following[name] = join([context, memory[:-size]])
        return following
