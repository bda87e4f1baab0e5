"""Networks of named layers, joined by links with any whole delay.

These are the layered digital dynamic networks of De Jesús and Hagan (2007), with a context factor
added to each layer:

    x(k) = f(bias + sum of weight @ read);   c(k) = alpha c(k - 1) + x(k)

A link reads its source's value x(k) if it has no delay, and the context c(k - delay) otherwise.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from ...core.checks import Numbers, as_count, float_dtype
from ...core.fields import member_field, replace
from ...core.text import printable
from ..activations import Activations, ActivationsLike, as_activations
from ..base import AbstractNetwork, Parameter, Shapes, Structure, batch_heading, blank_matrix
from ..layer import as_bias, as_factor
from ..offers import built_in, require_built_in
from ..units import Units
from .description import Layer, Link, check_types, edge_of, link_weights
from .firing import ByName, Circuit, one_by_one
from .graph import INPUT, Graph, Names, Split, wire
from .units import arrays_in_units, state_in_units
from .unrolling import unroll


@built_in(lanes=True)
class LayeredNetwork(AbstractNetwork):
    """Named layers joined by forward, bypass, feedback and lateral links.

    The state is one vector. For the input and then each layer in firing order, it holds
    c(k - 1), ..., c(k - d), where d is the longest delay out of that source. `state_layout` says
    where. A network with no delay holds its last input. Any weight, bias or alpha may have leading
    batch axes.

    Args:
        in_size: The number of inputs.
        layers: The layers by name, in any order.
        links: The links, in any order. Every loop needs a delay.
        output: The name of the layer whose value is y.
        key: A JAX random key, needed unless every link has a weight.

    Attributes:
        weights: The matrices, by `(source, target, delay)`.
        biases: The biases, by layer.
        alphas: The context factors of the layers that have one. They are clipped on use.

    Example:
        ```python
        layers = {"h": je.Layer(3), "y": je.Layer(1, "identity")}
        links = [je.Link("input", "h"), je.Link("h", "y"), je.Link("y", "h", delay=2)]
        net = je.LayeredNetwork(1, layers, links, "y", key=jax.random.key(0))
        assert net.firing_order == ("h", "y") and net.rest_state.shape == (2,)
        ```
    """

    weights: dict[tuple[str, str, int], Float[Array, "*#batch _ _"]] = member_field(2)
    biases: dict[str, Float[Array, "*#batch _"]] = member_field(1)
    alphas: dict[str, Float[Array, "*#batch"]] = member_field(0, "alpha")
    graph: Graph = eqx.field(static=True, kw_only=True)

    def __init__(
        self,
        in_size: int,
        layers: Mapping[str, Layer],
        links: Iterable[Link],
        output: str,
        *,
        key: PRNGKeyArray | None = None,
    ):
        links = list(links)
        check_types(layers, links)
        given = {edge_of(link): link.weight for link in links}
        activations = {
            name: as_activations(
                f"the activation of layer {name!r}",
                layer.activation,
                as_count(f"the size of layer {name!r}", layer.size),
            )
            for name, layer in layers.items()
        }
        self.graph = wire(as_count("in_size", in_size), activations, map(edge_of, links), output)
        dtype = float_dtype(list(given.values()), [layer.bias for layer in layers.values()])
        self.biases = {
            name: as_bias(f"the bias of layer {name!r}", layer.bias, layer.size, dtype)
            for name, layer in layers.items()
        }
        self.alphas = {
            name: as_factor(f"the alpha of layer {name!r}", layer.alpha, dtype)
            for name, layer in layers.items()
            if layer.alpha is not None
        }
        self.weights = link_weights(self.graph, given, self.alphas, dtype, key)

    def __check_init__(self) -> None:
        _ = self.batch_shape  # raises unless the batch axes broadcast

    @classmethod
    def stack(
        cls,
        in_size: int,
        sizes: Sequence[int],
        activation: ActivationsLike = "tanh",
        output_activation: ActivationsLike = "identity",
        *,
        feedback: tuple[int, int] | None = None,
        alpha: Numbers | None = None,
        key: PRNGKeyArray,
    ) -> Self:
        """A stack of layers named "layer1", "layer2" and so on, of which the last is the output.

        Args:
            in_size: The number of inputs.
            sizes: The size of each layer.
            activation: That of every layer but the last.
            output_activation: That of the last layer.
            feedback: `(q, p)` adds a link with delay 1 from layer q to layer p, counted from 1.
            alpha: The context factor of layer q.
            key: A JAX random key.

        Example:
            ```python
            net = je.LayeredNetwork.stack(1, [3, 3, 1], feedback=(2, 1), key=jax.random.key(0))
            assert net.split.cores == (("layer1", "layer2"),)
            ```
        """
        names = [f"layer{index + 1}" for index in range(as_count("len(sizes)", len(sizes)))]
        layers = {name: Layer(size, activation) for name, size in zip(names, sizes, strict=True)}
        layers[names[-1]] = Layer(sizes[-1], output_activation)
        links = [Link(*pair) for pair in itertools.pairwise([INPUT, *names])]
        if feedback is not None:
            q, p = _as_feedback(feedback, len(names))
            layers[names[q - 1]] = dataclasses.replace(layers[names[q - 1]], alpha=alpha)
            links.append(Link(names[q - 1], names[p - 1], delay=1))
        elif alpha is not None:
            raise ValueError(
                "alpha is given, but it acts only on the link that feedback=(q, p) adds"
            )
        return cls(in_size, layers, links, names[-1], key=key)

    @classmethod
    def jordan(
        cls,
        in_size: int,
        hidden_size: int,
        out_size: int,
        alpha: Numbers = 0.0,
        activation: ActivationsLike = "tanh",
        output_activation: ActivationsLike = "identity",
        *,
        key: PRNGKeyArray,
    ) -> Self:
        """A Jordan network: the layer "hidden" reads the context of the layer "output".

        The arguments are those of `Elman`, but alpha belongs to the output's context.

        Example:
            ```python
            net = je.LayeredNetwork.jordan(1, 3, 1, alpha=0.5, key=jax.random.key(0))
            assert net.weights["output", "hidden", 1].shape == (3, 1)
            ```
        """
        layers = {
            "hidden": Layer(hidden_size, activation),
            "output": Layer(out_size, output_activation, alpha),
        }
        links = [Link(INPUT, "hidden"), Link("hidden", "output"), Link("output", "hidden", 1)]
        return cls(in_size, layers, links, "output", key=key)

    @property
    def layers(self) -> dict[str, Layer]:
        """The layers in firing order, with their `Activations`, alpha (or None) and bias."""
        sizes, activations = self.graph.sizes, self.graph.activations
        return {
            name: Layer(sizes[name], activations[name], self.alphas.get(name), self.biases[name])
            for name in self.firing_order
        }

    @property
    def links(self) -> tuple[Link, ...]:
        """The links with their weights, in the firing order of their targets."""
        edges = (edge for name in self.firing_order for edge in self.graph.incoming[name])
        return tuple(Link(*edge, self.weights[edge]) for edge in edges)

    @property
    def output(self) -> str:
        return self.graph.output

    @property
    def in_size(self) -> int:
        return self.graph.in_size

    @property
    def out_size(self) -> int:
        return self.graph.sizes[self.output]

    @property
    def firing_order(self) -> Names:
        """An order in which the layers can fire one at a time."""
        return self.graph.firing_order

    @property
    def stages(self) -> tuple[Names, ...]:
        """The groups of layers that can fire together, in order."""
        return self.graph.stages

    @property
    def split(self) -> Split:
        """The layers before all loops (`front`), in each loop (`cores`), `between` and `back`.

        A core is a set of layers that all reach one another. The `back` lies after all cores.
        """
        return self.graph.split

    @property
    def state_layout(self) -> dict[tuple[str, int], slice]:
        """Maps `(source, d)` to the slice of the state that a link with delay d reads."""
        sizes = self.graph.sizes
        return {
            (name, index + 1): slice(start, start + sizes[name])
            for name, span in self.graph.spans.items()
            for index, start in enumerate(range(span.start, span.stop, sizes[name]))
        }

    @property
    def rest_state(self) -> Float[np.ndarray, " n"]:
        return np.zeros(self.graph.state_size, self.biases[self.output].dtype)

    @property
    def _holds_user_code(self) -> bool:
        return not all(kind.is_built_in for kind in self.graph.activations.values())

    @property
    def linear_loop(self) -> Float[Array, "m m"] | None:
        """The matrix by which the loops of identity layers advance. For one network."""
        return self._circuit.linear_loop()

    def as_layered(self) -> Self:
        """The network itself, so that Elman networks and graphs can be read alike."""
        require_built_in("as_layered", self)
        return self

    def step(
        self,
        state: Float[Array, "n *#lanes"],
        u: Float[Array, "r *#lanes"],
        *,
        in_stages: bool = False,
    ) -> tuple[Float[Array, "n *#lanes"], Float[Array, "m *#lanes"]]:
        """Advance by one input, firing one layer at a time, or a stage at a time if `in_stages`."""
        stages = self.stages if in_stages else one_by_one(self.firing_order)
        return self._circuit.step(stages, state, u)

    def with_graph_arrays(self, weights: dict, biases: ByName) -> Self:
        """The same graph with other weights and biases."""
        return replace(self, weights=weights, biases=biases)

    def in_units(self, inputs: Units, outputs: Units) -> Self:
        """The network that does in these units what this one does to standardised data."""
        return self.with_graph_arrays(*arrays_in_units(self._circuit, inputs, outputs))

    def state_units(self, inputs: Units, outputs: Units) -> Units:
        """The units of that network's state."""
        return state_in_units(self._circuit, inputs, outputs)

    def file_structure(self) -> Structure:
        layers = {
            name: {"activation": activations, "context": name in self.alphas}
            for name, activations in self.graph.layers
        }
        links = self.graph.edges
        return {"in_size": self.in_size, "layers": layers, "links": links, "output": self.output}

    @classmethod
    def from_file_structure(cls, structure: Structure, shapes: Shapes) -> Self:
        layers = {
            name: Layer(
                size=shapes[f"biases[{name!r}]"][-1],
                activation=layer["activation"],
                alpha=0.0 if layer["context"] else None,
            )
            for name, layer in structure["layers"].items()
        }
        links = [
            Link(*edge, weight=blank_matrix(shapes[f"weights[{tuple(edge)!r}]"]))
            for edge in structure["links"]
        ]
        return cls(structure["in_size"], layers, links, structure["output"])

    def summary(self) -> str:
        return self.describe()

    def scalable_parameters(self) -> dict[str, Parameter]:
        fed_back = [edge for edge in self.graph.edges if edge.delay and edge.source != INPUT]
        return {"gain": Parameter(lambda net: [net.weights[edge] for edge in fed_back])}

    def unroll_by_parts(
        self, inputs: Float[Array, "time r"], state: Float[Array, " n"]
    ) -> tuple[Float[Array, "time m"], Float[Array, " n"]]:
        return unroll(self._circuit, inputs, state)

    def describe(self) -> str:
        """The layers, the links, the firing order and the split, as text."""

        def groups(groups: Iterable[Names]) -> str:
            return ", ".join(f"[{', '.join(group)}]" for group in groups)

        front, cores, between, back = self.split
        rows = {
            "layers": ", ".join(
                f"{name} ({layer.size}, {layer.activation}"
                + (")" if layer.alpha is None else ", context)")
                for name, layer in self.layers.items()
            ),
            "links": ", ".join(str(edge_of(link)) for link in self.links),
            "firing order": ", ".join(self.firing_order),
            "stages": groups(self.stages),
            "front": ", ".join(front),
            "cores": groups(cores),
            "between": ", ".join(between),
            "back": ", ".join(back),
        }
        title = (
            f"LayeredNetwork: {self.in_size} in, {self.out_size} out from {self.output}, "
            f"{self.graph.state_size} in the state"
        )
        lines = [title, *(f"  {row + ':':14}{text}" for row, text in rows.items() if text)]
        return "\n".join(map(printable, lines))

    def __repr__(self) -> str:
        return batch_heading(self) + self.describe()

    def _map_activations(self, change: Callable[[Activations], Activations]) -> Self:
        layers = tuple((name, change(activations)) for name, activations in self.graph.layers)
        return replace(self, graph=dataclasses.replace(self.graph, layers=layers))

    @property
    def _circuit(self) -> Circuit:
        return Circuit(self.graph, self.weights, self.biases, self.alphas)


def _as_feedback(feedback: Any, count: int) -> tuple[int, int]:
    if np.shape(feedback) == (2,):
        q, p = (as_count("a layer number in feedback", number) for number in feedback)
        if p <= q <= count:
            return q, p
    raise ValueError(
        f"feedback is {feedback}, but (source layer, target layer) with "
        f"1 <= target <= source <= {count} was expected"
    )
