"""The layers and links by which a user describes a `LayeredNetwork`, and their checks."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from ...core.checks import Numbers, as_array, as_count, as_key
from ..activations import ActivationsLike
from ..layer import leave_room, random_weight
from .graph import Edge, Graph

MAX_DELAY = 1_000_000  # the state holds an entry for each step of a delay


@dataclasses.dataclass(frozen=True, eq=False)
class Layer:
    """A layer of a `LayeredNetwork`: `x = activation(bias + the sum over its links)`.

    Attributes:
        size: The number of neurons.
        activation: A name, an elementwise function, or a list with one for each neuron.
        alpha: A context factor in [0, 1). Delayed links out of the layer then read its context
            `c(k) = alpha c(k - 1) + x(k)` in place of x. None is a zero that is never trained.
        bias: A number or a vector. Zero by default.

    Example:
        ```python
        layers = {"h": je.Layer(3, "relu", alpha=0.5)}
        links = [je.Link("input", "h"), je.Link("h", "h", delay=1)]
        assert je.LayeredNetwork(1, layers, links, "h", key=jax.random.key(0)).alphas["h"] == 0.5
        ```
    """

    size: int
    activation: ActivationsLike = "tanh"
    alpha: Numbers | None = None
    bias: Numbers | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Link:
    """A link of a `LayeredNetwork`, which adds `weight @ source(k - delay)` to its target.

    Attributes:
        source: A layer's name, or "input".
        target: A layer's name.
        delay: A whole number of steps. With 0 the link reads the source's value x(k). With more
            it reads the context c(k - delay), which is x(k - delay) if the source has no alpha.
        weight: A matrix (target size, source size). Random by default.

    Example:
        ```python
        late = je.Link("input", "y", delay=2, weight=[[1.0]])
        net = je.LayeredNetwork(1, {"y": je.Layer(1, "identity")}, [late], "y")
        assert net([1.0, 0.0, 0.0])[0].ravel().tolist() == [0, 0, 1]
        ```
    """

    source: str
    target: str
    delay: int = 0
    weight: Numbers | None = None


def check_types(layers: Any, links: list[Any]) -> None:
    """Raise unless these are `Layer`s by name, and `Link`s."""
    if not (isinstance(layers, Mapping) and all(isinstance(x, Layer) for x in layers.values())):
        raise TypeError(f"layers is {layers!r}, but a dict of Layers by name was expected")
    for link in links:
        if not isinstance(link, Link):
            raise TypeError(f"links holds {link!r}, but Link(source, target) was expected")


def edge_of(link: Link) -> Edge:
    """A link without its weight, and with its delay checked."""
    name = f"the delay of link {link.source} -> {link.target}"
    delay = as_count(name, link.delay, minimum=0)
    if delay > MAX_DELAY:
        raise ValueError(f"{name} is {delay}, but it must be at most {MAX_DELAY}")
    return Edge(link.source, link.target, delay)


def link_weights(
    graph: Graph,
    given: dict[Edge, Any],
    alphas: dict[str, Array],
    dtype: np.dtype,
    key: PRNGKeyArray | None,
) -> dict[tuple[str, str, int], Array]:
    """Check the weights that are given, and draw the others."""
    weights = {}
    for index, edge in enumerate(graph.edges):
        weight, shape = given[edge], (graph.sizes[edge.target], graph.sizes[edge.source])
        if weight is None:
            if key is None:
                raise ValueError(f"link {edge} has no weight, so a key is needed to draw one")
            weight = random_weight(jax.random.fold_in(as_key(key), index), *shape)
            if edge.delay and edge.source in alphas:
                weight = leave_room(weight, alphas[edge.source])
        weights[tuple(edge)] = as_array(f"the weight of link {edge}", weight, shape, dtype)
    return weights
