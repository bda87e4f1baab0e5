"""How a graph of layers computes one step."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ...batching.linalg import matvec
from ..layer import Links, Product, join, net_input, remember
from .graph import INPUT, Graph, Names

# Arrays by the name of a layer. A memory is c(k - 1), ..., c(k - depth), end to end.
ByName = dict[str, Array]


class Circuit(NamedTuple):
    """A graph with the arrays of one network, or of a tile. A weight of None is the identity."""

    graph: Graph
    weights: dict[Any, Any]
    biases: ByName
    alphas: ByName
    product: Product = matvec

    def step(
        self,
        stages: Iterable[Names],
        state: Float[Array, "n *#lanes"],
        u: Float[Array, "r *#lanes"],
    ) -> tuple[Float[Array, "n *#lanes"], Float[Array, "m *#lanes"]]:
        memories = {name: state[span] for name, span in self.graph.spans.items()}
        values, _ = self.fire(stages, self.biases, {INPUT: u}, memories)
        following = self.remember(memories, values)
        return join(list(following.values())), values[self.graph.output]

    def linear_loop(self) -> Float[Array, "m m"] | None:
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
        lengths = {
            name: graph.depths[name] * graph.sizes[name]
            for core in cores
            for name in core
            if name in graph.depths
        }

        def column(unit: Array) -> Array:
            pieces = jax.lax.split(unit, list(lengths.values()))
            memories, values = dict(zip(lengths, pieces, strict=True)), {}
            for core in cores:
                zeros = {name: jnp.zeros(graph.sizes[name], bias.dtype) for name in core}
                own = {name: memories[name] for name in core if name in memories}
                values |= self.fire(one_by_one(core), zeros, {}, own)[0]
            return join(list(self.remember(memories, values).values()))

        return jax.vmap(column, out_axes=1)(jnp.eye(sum(lengths.values()), dtype=bias.dtype))

    def fire(
        self,
        stages: Iterable[Names],
        biases: ByName,
        values: ByName,
        memories: ByName,
        activations: Mapping[str, Callable[[Array], Array]] | None = None,
    ) -> tuple[ByName, ByName]:
        """Fire the stages in turn, and return the layers' values and net inputs.

        Links from sources that are in neither `values` nor `memories` are left out.
        """

        def links(name: str) -> Links:
            for edge in self.graph.incoming[name]:
                source, size = edge.source, self.graph.sizes[edge.source]
                if edge.delay and source in memories:
                    start = (edge.delay - 1) * size
                    yield self.weights[edge], memories[source][start : start + size]
                elif not edge.delay and source in values:
                    yield self.weights[edge], values[source]

        activations, sums = activations or self.graph.activations, {}
        for stage in stages:
            sums |= {name: net_input(biases[name], links(name), self.product) for name in stage}
            values = values | {name: activations[name](sums[name]) for name in stage}
        return values, sums

    def remember(self, memories: ByName, values: ByName) -> ByName:
        """Put each layer's new context at the front of its memory, and drop the oldest."""
        following = {}
        for name, memory in memories.items():
            context, size = values[name], self.graph.sizes[name]
            if name in self.alphas:
                context = remember(self.alphas[name], memory[:size], context)
            following[name] = join([context, memory[:-size]])
        return following


def one_by_one(names: Names) -> list[Names]:
    """Stages of one layer each."""
    return [(name,) for name in names]
