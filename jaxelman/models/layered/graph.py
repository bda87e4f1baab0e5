"""The wiring of a layered network, and what follows from it: firing order, parts and state."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import NamedTuple

import networkx as nx

from ...core.text import printable
from ..activations import Activations

INPUT = "input"

Names = tuple[str, ...]


class Edge(NamedTuple):
    """A link without its weight."""

    source: str
    target: str
    delay: int

    def __str__(self) -> str:
        delay = f" (delay {self.delay})" if self.delay else ""
        return printable(f"{self.source} -> {self.target}{delay}")


class Part(NamedTuple):
    """A recurrent core, or one feedforward layer."""

    layers: Names
    recurrent: bool


class Split(NamedTuple):
    """Where each layer lies: before all loops, in one, between two, or after all."""

    front: Names
    cores: tuple[Names, ...]
    between: Names
    back: Names


@dataclasses.dataclass(frozen=True)
class Graph:
    """Everything about a layered network but its arrays. `wire` builds one."""

    in_size: int
    layers: tuple[tuple[str, Activations], ...]
    edges: tuple[Edge, ...]
    output: str

    @functools.cached_property
    def activations(self) -> dict[str, Activations]:
        return dict(self.layers)

    @functools.cached_property
    def sizes(self) -> dict[str, int]:
        """The size of the input and of each layer."""
        return {INPUT: self.in_size} | {name: len(kind.choice) for name, kind in self.layers}

    @functools.cached_property
    def incoming(self) -> dict[str, list[Edge]]:
        incoming = {name: [] for name in self.activations}
        for edge in self.edges:
            incoming[edge.target].append(edge)
        return incoming

    @functools.cached_property
    def stages(self) -> tuple[Names, ...]:
        """Groups of layers, each of which needs only earlier groups to have fired."""
        undelayed = self._digraph(edge for edge in self.edges if not edge.delay)
        undelayed.remove_node(INPUT)
        return tuple(tuple(sorted(stage)) for stage in nx.topological_generations(undelayed))

    @functools.cached_property
    def firing_order(self) -> Names:
        return tuple(name for stage in self.stages for name in stage)

    @functools.cached_property
    def depths(self) -> dict[str, int]:
        """The longest delay out of each source that has a delayed link, in the state's order."""
        longest = dict.fromkeys((INPUT, *self.firing_order), 0)
        for edge in self.edges:
            longest[edge.source] = max(longest[edge.source], edge.delay)
        # Solvers need a state, so a network with no delay at all remembers its last input.
        return {name: depth for name, depth in longest.items() if depth} or {INPUT: 1}

    @functools.cached_property
    def spans(self) -> dict[str, slice]:
        """Where the state holds each source's memory."""
        spans, start = {}, 0
        for name, depth in self.depths.items():
            spans[name] = slice(start, start + depth * self.sizes[name])
            start = spans[name].stop
        return spans

    @functools.cached_property
    def state_size(self) -> int:
        return max(span.stop for span in self.spans.values())

    @functools.cached_property
    def parts(self) -> tuple[Part, ...]:
        """The cores and the other layers, in an order in which none reads a later one."""
        digraph = self._digraph(self.edges)
        digraph.remove_node(INPUT)
        groups = nx.condensation(digraph)
        rank = {name: index for index, name in enumerate(self.firing_order)}
        members = {
            group: tuple(sorted(names, key=rank.__getitem__))
            for group, names in groups.nodes(data="members")
        }
        order = nx.lexicographical_topological_sort(groups, lambda group: rank[members[group][0]])
        return tuple(
            Part(names, digraph.subgraph(names).number_of_edges() > 0)
            for names in map(members.__getitem__, order)
        )

    @functools.cached_property
    def split(self) -> Split:
        digraph = self._digraph(self.edges)
        cores = tuple(part.layers for part in self.parts if part.recurrent)
        after = {name for core in cores for name in nx.descendants(digraph, core[0])}
        before = {name for core in cores for name in nx.ancestors(digraph, core[0])}
        others = [part.layers[0] for part in self.parts if not part.recurrent]
        return Split(
            front=tuple(name for name in others if name not in after),
            cores=cores,
            between=tuple(name for name in others if name in after and name in before),
            back=tuple(name for name in others if name in after and name not in before),
        )

    def _digraph(self, edges: Iterable[Edge]) -> nx.DiGraph:
        digraph = nx.DiGraph()
        digraph.add_nodes_from(self.sizes)
        digraph.add_edges_from(edge[:2] for edge in edges)
        return digraph


def wire(
    in_size: int, activations: dict[str, Activations], edges: Iterable[Edge], output: str
) -> Graph:
    """Check a wiring, and put it in an order that does not depend on how it was listed."""
    edges = list(edges)
    _check_names(list(activations), edges, output)
    graph = Graph(in_size, tuple(sorted(activations.items())), tuple(sorted(edges)), output)
    undelayed = graph._digraph(edge for edge in graph.edges if not edge.delay)
    if not nx.is_directed_acyclic_graph(undelayed):
        loop = [link[0] for link in nx.find_cycle(undelayed)]
        raise ValueError(
            f"the loop {printable(' -> '.join([*loop, loop[0]]))} has no delay, so none of its "
            "layers can fire first; give one of its links delay=1"
        )
    if not nx.has_path(graph._digraph(edges), INPUT, output):
        raise ValueError(f"no path of links leads from {INPUT!r} to the output {output!r}")
    return graph


def _check_names(names: list[str], edges: list[Edge], output: str) -> None:
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"a layer is named {name!r}, but a string was expected")
    if INPUT in names:
        raise ValueError(f"a layer is named {INPUT!r}, but links use that name for the input")
    known = f"the layers are {', '.join(map(repr, names))}"
    if output not in names:
        raise ValueError(f"output is the unknown layer {output!r}; {known}")
    seen = set()
    for edge in edges:
        if edge.target == INPUT:
            raise ValueError(f"link {edge} ends at the input, but a layer was expected")
        for name in (edge.source, edge.target):
            if name != INPUT and name not in names:
                raise ValueError(f"link {edge} names the unknown layer {name!r}; {known}")
        if edge in seen:
            raise ValueError(f"link {edge} is listed twice; add its weights into one link")
        seen.add(edge)
