"""One step of any built-in discrete network, as the matrices that proofs work on."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from ..intervals.arithmetic import Interval, above
from ..models.activations import Activations, as_activations
from ..models.elman import AbstractElman
from ..models.layer import clip_factor
from ..models.layered.graph import INPUT, Graph
from ..models.layered.network import LayeredNetwork

MAX_SIZE = 4096

Provable = AbstractElman | LayeredNetwork


class Feedback(NamedTuple):
    """How a change s of the state moves the next state, through neurons with inputs z and values x.

        z = H s + E x;   s' = F s + G x

    A neuron reads only earlier layers, so `E ** depth` is zero. The matrices may be NumPy arrays,
    JAX arrays or intervals.
    """

    F: Any
    G: Any
    H: Any
    E: Any
    depth: int

    def absorb(self, slopes: Any) -> "Feedback":
        """Write `x = slopes * z + w`, and return the same feedback with w in place of x.

        Its F is then the Jacobian of a step at these slopes.
        """
        slopes = slopes[..., None, :]
        G, E = self.G, self.E
        for _ in range(self.depth - 1):
            G, E = self.G + (G * slopes) @ self.E, self.E + (E * slopes) @ self.E
        H = self.H + (E * slopes) @ self.H if self.depth > 1 else self.H
        return Feedback(self.F + (G * slopes) @ self.H, G, H, E, self.depth)

    def comparison(self, lipschitz: Any) -> Any:
        """The matrix M for which two runs with one input obey `|s'| <= M |s|`, entry by entry."""
        return self.each(abs).absorb(lipschitz).F

    def proved_comparison(self, lipschitz: np.ndarray) -> Float[np.ndarray, "n n"]:
        """`comparison` rounded up, with exact zeros wherever no path leads."""
        paths = self.each(lambda matrix: 1.0 * (matrix != 0)).comparison(1.0 * (lipschitz != 0))
        roundings = self.depth * (len(lipschitz) + 2)
        return np.where(paths != 0, above(self.comparison(lipschitz), roundings), 0)

    def each(self, change: Any) -> "Feedback":
        return Feedback(*map(change, self[:4]), self.depth)  # pyright: ignore


class Core(NamedTuple):
    """Layers that all reach one another, with the entries of the state that are theirs."""

    name: str
    states: np.ndarray
    activations: Activations
    feedback: Feedback


@dataclasses.dataclass(frozen=True)
class StepForm:
    """The layers that the state depends on, as one vector of neurons.

        z = H s + E x + B u + bias;   x = f(z);   s' = F s + G x + U u

    Every entry is 0, 1 or one of the network's own numbers, so building it rounds nothing.
    """

    NOT_FINITE: ClassVar[str] = "a weight is not finite"

    feedback: Feedback
    B: Any
    U: Any
    bias: Any
    activations: Activations
    layers: dict[str, np.ndarray]
    graph: Graph

    def obstacle(self, *facts: str) -> str:
        """Why no proof that needs these facts about the activations can start, or ""."""
        if not all(np.isfinite(x).all() for x in (*self.feedback, self.B, self.U, self.bias)):
            return self.NOT_FINITE
        return self.activations.missing_facts(*facts)

    @property
    def cores(self) -> list[Core]:
        F, G, H, E, _ = self.feedback
        cores, spans = [], self.graph.spans
        for names in self.graph.split.cores:
            s = np.r_[tuple(spans[name] for name in names if name in spans)]
            x = np.concatenate([self.layers[name] for name in names])
            own = F[np.ix_(s, s)], G[np.ix_(s, x)], H[np.ix_(x, s)], E[np.ix_(x, x)]
            feedback = Feedback(*own, depth=_depth(self.graph, names))
            cores.append(Core(" and ".join(names), s, self.activations.select(x), feedback))
        return cores

    @property
    def outside_cores(self) -> np.ndarray:
        """The entries of the state that lie on no loop but that of their own context factor."""
        inside = {name for names in self.graph.split.cores for name in names}
        return np.r_[(slice(0), *(s for name, s in self.graph.spans.items() if name not in inside))]

    def step(self, states: np.ndarray, inputs: np.ndarray) -> tuple[Interval, Interval]:
        """Enclose the next states, and the neurons' inputs z, for rows of states and inputs."""
        F, G, H, E, depth = self.feedback
        given = Interval.of(np.concatenate([states, inputs], -1))
        z = drive = given @ np.concatenate([H, self.B], -1).T + self.bias
        for _ in range(depth - 1):  # each pass makes one more stage of layers right
            z = drive + self.activations.values(z) @ E.T
        return given @ np.concatenate([F, self.U], -1).T + self.activations.values(z) @ G.T, z


def require_provable(caller: str, network: Any, others: str = "") -> None:
    """Raise unless the network is one whose weights and activations can be read."""
    if isinstance(network, Provable):
        return
    expected = f"an Elman, OHFElman or LayeredNetwork{others}"
    if hasattr(network, "step") or callable(network):
        raise TypeError(
            f"{caller} cannot look inside a {type(network).__name__}: a proof needs the weights "
            f"and the bounds of each activation, which a wrapped step hides. Give it {expected}. "
            "floquet tells an orbit's stability without proof"
        )
    raise TypeError(f"network is a {type(network).__name__}, but {expected} was expected")


def step_form(network: Provable, xp: Any, dtype: Any) -> StepForm:
    """Read one network, with no batch axes, into arrays of the namespace `xp`."""
    layered = network.as_layered()
    graph, sizes = layered.graph, layered.graph.sizes
    names = _layers_behind_state(graph)
    # Columns and rows are keyed by (source, delay): delay 0 is a value, and more lies in the state.
    state = [(name, d + 1) for name, depth in graph.depths.items() for d in range(depth)]
    neurons, inputs = [(name, 0) for name in names], [(INPUT, 0)]
    size = graph.state_size + sum(sizes[name] for name in names)
    if size > MAX_SIZE:
        raise ValueError(
            f"the state and the neurons that feed it number {size}, but proofs take {MAX_SIZE}"
        )

    blocks = {((t, 0), (s, d)): weight for (s, t, d), weight in layered.weights.items()}
    blocks |= {((name, d), (name, d - 1)): np.eye(sizes[name]) for name, d in state}
    for name, alpha in layered.alphas.items():
        blocks[(name, 1), (name, 1)] = xp.asarray(clip_factor(alpha), dtype) * np.eye(sizes[name])

    def matrix(rows: list[tuple[str, int]], columns: list[tuple[str, int]]) -> Any:
        row_spans, column_spans = _spans(rows, sizes), _spans(columns, sizes)
        whole = xp.zeros([sum(sizes[name] for name, _ in keys) for keys in (rows, columns)], dtype)
        for (row, column), block in blocks.items():
            if row in row_spans and column in column_spans:
                place, block = (row_spans[row], column_spans[column]), xp.asarray(block, dtype)
                if xp is np:
                    whole[place] = block
                else:
                    whole = whole.at[place].set(block)
        return whole

    kinds = [kind for name in names for kind in graph.activations[name].per_neuron]
    square = (matrix(rows, columns) for rows in (state, neurons) for columns in (state, neurons))
    return StepForm(
        Feedback(*square, depth=_depth(graph, names)),
        B=matrix(neurons, inputs),
        U=matrix(state, inputs),
        bias=xp.concatenate([xp.zeros(0, dtype), *(layered.biases[name] for name in names)]),
        activations=as_activations("activation", kinds, len(kinds)),
        layers={name: np.r_[span] for (name, _), span in _spans(neurons, sizes).items()},
        graph=graph,
    )


def host_form(network: Provable) -> StepForm:
    """`step_form` in float64 NumPy arrays, whatever JAX's precision."""
    with jax.enable_x64(True), jax.ensure_compile_time_eval():
        return step_form(network, np, np.float64)


def _spans(keys: list[tuple[str, int]], sizes: dict[str, int]) -> dict[tuple[str, int], slice]:
    ends = np.cumsum([sizes[name] for name, _ in keys], dtype=int).tolist()
    return {key: slice(end - sizes[key[0]], end) for key, end in zip(keys, ends, strict=True)}


def _layers_behind_state(graph: Graph) -> list[str]:
    needed = set(graph.depths)
    for name in reversed(graph.firing_order):
        if name in needed:
            needed.update(edge.source for edge in graph.incoming[name])
    return [name for name in graph.firing_order if name in needed]


def _depth(graph: Graph, names: Any) -> int:
    """The most of these layers on one path without delay. They come in firing order."""
    depths = {}
    for name in names:
        before = (depths.get(edge.source, 0) for edge in graph.incoming[name] if not edge.delay)
        depths[name] = 1 + max(before, default=0)
    return max(depths.values(), default=1)
