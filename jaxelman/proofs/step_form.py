"""One step of a network that declares a graph of layers, as the matrices that proofs work on.

This is the Lur'e form of control theory: a linear system in feedback with a diagonal nonlinearity.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from ..batching.host import rounding_of
from ..core.checks import float_dtype
from ..intervals.arithmetic import Interval, above
from ..models.activations import Activations, as_activations
from ..models.base import AbstractNetwork
from ..models.elman import AbstractElman
from ..models.layer import clip_factor
from ..models.layered.custom import AbstractGraphNetwork
from ..models.layered.graph import INPUT, Graph
from ..models.layered.network import LayeredNetwork
from ..models.offers import require_built_in, runs_user_code
from ..models.reservoir import Reservoir

# A proof on this many states and neurons takes minutes, and gigabytes.
MAX_SIZE = 4096

# For type checkers. What decides is `require_provable`.
Provable = AbstractElman | Reservoir | LayeredNetwork | AbstractGraphNetwork
# NumPy arrays, JAX arrays or intervals, whose operators agree but share no type.
Matrix = Any


class Feedback(NamedTuple):
    """How a change s of the state moves the next state, through neurons with inputs z and values x.

        z = H s + E x;   s' = F s + G x

    A neuron reads only earlier layers, so `E ** depth` is zero. The matrices may be NumPy arrays,
    JAX arrays or intervals.
    """

    F: Matrix
    G: Matrix
    H: Matrix
    E: Matrix
    depth: int

    def absorb(self, slopes: Matrix) -> "Feedback":
        """Write `x = slopes * z + w`, and return the same feedback with w in place of x.

        Its F is then the Jacobian of a step at these slopes.
        """
        slopes = slopes[..., None, :]
        G, E = self.G, self.E
        for _ in range(self.depth - 1):
            G, E = self.G + (G * slopes) @ self.E, self.E + (E * slopes) @ self.E
        H = self.H + (E * slopes) @ self.H if self.depth > 1 else self.H
        return Feedback(self.F + (G * slopes) @ self.H, G, H, E, self.depth)

    def comparison(self, lipschitz: Matrix) -> Matrix:
        """The matrix M for which two runs with one input obey `|s'| <= M |s|`, entry by entry."""
        return self.each(abs).absorb(lipschitz).F

    def proved_comparison(self, lipschitz: np.ndarray) -> Float[np.ndarray, "n n"]:
        """`comparison` rounded up, with exact zeros wherever no path leads."""
        paths = self.each(lambda matrix: 1.0 * (matrix != 0)).comparison(1.0 * (lipschitz != 0))
        roundings = self.depth * (len(lipschitz) + 2)
        return np.where(paths != 0, above(self.comparison(lipschitz), roundings), 0)

    def each(self, change: Callable[[Matrix], Matrix]) -> "Feedback":
        """Apply a function to each of the four matrices."""
        return Feedback(change(self.F), change(self.G), change(self.H), change(self.E), self.depth)

    def ranges(self, rounding: float) -> "Feedback":
        """Intervals that hold all weights and context factors within `rounding` of these."""
        F, leaks = Interval.of(self.F).copy(), np.diag_indices(len(self.F))
        # Off its diagonal F only copies, like G. A context factor is never 1 or more.
        factors = Interval.relative(self.F[leaks], rounding)
        F[leaks] = Interval(factors.low, np.minimum(factors.high, np.nextafter(1, 0)))
        H, E = (Interval.relative(weights, rounding) for weights in (self.H, self.E))
        return Feedback(F, Interval.of(self.G), H, E, self.depth)

    def through(self, neurons: np.ndarray, rounding: float) -> "Feedback":
        """The `ranges` with only these neurons. All the others must have the slope 1."""
        ranges, slopes = self.ranges(rounding), np.ones(len(self.E))
        if len(neurons) == len(slopes):
            return ranges
        slopes[neurons], among = 0, np.ix_(neurons, neurons)
        F, G, H, E, _ = ranges.absorb(Interval.of(slopes))
        links = self.each(lambda matrix: 1.0 * (matrix != 0)).absorb(slopes).E[among]
        depth, is_reached = 1, links.any(1)
        while is_reached.any():
            depth, is_reached = depth + 1, links @ is_reached > 0
        return Feedback(F, G[:, neurons], H[neurons], E[among], depth)

    def magnitudes(self, rounding: float) -> "Feedback":
        """The greatest absolute values in those intervals."""
        return self.ranges(rounding).each(lambda matrix: matrix.magnitude)


class Core(NamedTuple):
    """Layers that all reach one another, with the indices of their states and their neurons."""

    name: str
    states: np.ndarray
    neurons: np.ndarray
    activations: Activations
    feedback: Feedback
    rounding: float

    @property
    def ranges(self) -> Feedback:
        return self.feedback.ranges(self.rounding)

    @property
    def magnitudes(self) -> Feedback:
        return self.feedback.magnitudes(self.rounding)


@dataclasses.dataclass(frozen=True)
class StepForm:
    """The layers that the state depends on, as one vector of neurons.

        z = H s + E x + B u + bias;   x = f(z);   s' = F s + G x + U u

    Every entry is 0, 1 or one of the network's own numbers, so building it rounds nothing. Each of
    those numbers stands for all within a relative `rounding` of it.
    """

    NOT_FINITE: ClassVar[str] = "a weight is not finite"

    feedback: Feedback
    B: Matrix
    U: Matrix
    bias: Matrix
    activations: Activations
    layers: dict[str, np.ndarray]
    graph: Graph
    rounding: float = 0.0

    def obstacle(self, *facts: str) -> str:
        """Why no proof that needs these facts about the activations can start, or ""."""
        if not all(np.isfinite(x).all() for x in (*self.feedback, self.B, self.U, self.bias)):
            return self.NOT_FINITE
        return self.activations.missing_facts(*facts)

    @functools.cached_property
    def ranges(self) -> Feedback:
        return self.feedback.ranges(self.rounding)

    @property
    def cores(self) -> list[Core]:
        F, G, H, E, _ = self.feedback
        cores, spans = [], self.graph.spans
        for names in self.graph.split.cores:
            s = np.r_[tuple(spans[name] for name in names if name in spans)]
            x = np.concatenate([self.layers[name] for name in names])
            own = F[np.ix_(s, s)], G[np.ix_(s, x)], H[np.ix_(x, s)], E[np.ix_(x, x)]
            feedback = Feedback(*own, depth=_depth(self.graph, names))
            activations = self.activations.select(x)
            cores.append(Core(" and ".join(names), s, x, activations, feedback, self.rounding))
        return cores

    @property
    def outside_cores(self) -> np.ndarray:
        """The entries of the state that lie on no loop but that of their own context factor."""
        inside = {name for names in self.graph.split.cores for name in names}
        return np.r_[(slice(0), *(s for name, s in self.graph.spans.items() if name not in inside))]

    def net_inputs(self, states: np.ndarray, inputs: np.ndarray) -> Interval:
        """Enclose the neurons' inputs z, for rows of states and inputs."""
        _, _, H, E, depth = self.ranges
        B, bias, u = (Interval.relative(x, self.rounding) for x in (self.B, self.bias, inputs))
        given = Interval.concatenate([Interval.of(states), u], -1)
        z = drive = given @ Interval.concatenate([H, B], -1).mT + bias
        for _ in range(depth - 1):  # each pass makes one more stage of layers right
            z = drive + self.activations.values(z) @ E.mT
        return z

    def step(self, states: np.ndarray, inputs: np.ndarray) -> Interval:
        """Enclose the next states, likewise."""
        F, G, *_ = self.ranges
        u = Interval.relative(inputs, self.rounding)
        given = Interval.concatenate([Interval.of(states), u], -1)
        kept = given @ Interval.concatenate([F, Interval.of(self.U)], -1).mT
        return kept + self.activations.values(self.net_inputs(states, inputs)) @ G.mT


def require_provable(caller: str, network: object, others: str = "") -> None:
    """Raise unless the network declares a graph of layers, and runs exactly that graph."""
    if hasattr(type(network), "as_layered"):
        require_built_in(caller, network)  # or its step need not follow that graph
        return
    expected = f"an Elman, OHFElman, Reservoir, LayeredNetwork or AbstractGraphNetwork{others}"
    if isinstance(network, AbstractNetwork) or callable(network):
        raise TypeError(
            f"{caller} cannot look inside a {type(network).__name__}: to cover every input, a "
            f"proof needs the weights as a graph of layers. Give it {expected}. For one input, "
            "certify_orbit and find_orbits(prove=True) take any network"
        )
    raise TypeError(f"network is a {type(network).__name__}, but {expected} was expected")


def graph_of(network: Provable) -> LayeredNetwork:
    """The graph that one network declares, as a run would build it."""
    layered = network.as_layered()
    require_built_in("a proof", layered)
    return layered


def step_form(
    network: Provable, xp: ModuleType, dtype: np.dtype, rounding: float = 0.0
) -> StepForm:
    """Read one network, with no batch axes, into arrays of the namespace `xp`."""
    layered = graph_of(network)
    graph, sizes = layered.graph, layered.graph.sizes
    names = layers_behind_state(graph)
    # Columns and rows are keyed by (source, delay): delay 0 is a value, and more lies in the state.
    state = [(name, d + 1) for name, depth in graph.depths.items() for d in range(depth)]
    neurons, inputs = [(name, 0) for name in names], [(INPUT, 0)]
    size = graph.state_size + sum(sizes[name] for name in names)
    if size > MAX_SIZE:
        raise ValueError(
            f"the network is too large for a proof: its state and the neurons that feed it number "
            f"{size}, over the limit of {MAX_SIZE}"
        )

    blocks = {
        ((edge.target, 0), (edge.source, edge.delay)): layered.weights[edge] for edge in graph.edges
    }
    blocks |= {((name, d), (name, d - 1)): np.eye(sizes[name]) for name, d in state}
    for name, alpha in layered.alphas.items():
        blocks[(name, 1), (name, 1)] = xp.asarray(clip_factor(alpha), dtype) * np.eye(sizes[name])

    def matrix(rows: list[tuple[str, int]], columns: list[tuple[str, int]]) -> Matrix:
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

    each = (graph.activations[name].for_proofs(float_dtype(layered), rounding) for name in names)
    kinds = [kind for activations in each for kind in activations.per_neuron]
    square = (matrix(rows, columns) for rows in (state, neurons) for columns in (state, neurons))
    return StepForm(
        Feedback(*square, depth=_depth(graph, names)),
        B=matrix(neurons, inputs),
        U=matrix(state, inputs),
        bias=xp.concatenate([xp.zeros(0, dtype), *(layered.biases[name] for name in names)]),
        activations=as_activations("activation", kinds, len(kinds)),
        layers={name: np.r_[span] for (name, _), span in _spans(neurons, sizes).items()},
        graph=graph,
        rounding=rounding,
    )


def host_form(network: Provable) -> StepForm:
    """`step_form` in float64 NumPy arrays, with the rounding of the network's own precision."""
    with jax.ensure_compile_time_eval():
        if runs_user_code(network):  # which expects JAX's arrays
            network = jax.tree.map(lambda x: jnp.asarray(x) if eqx.is_array(x) else x, network)
        layered = graph_of(network)
    rounding = rounding_of(network, layered)
    with jax.enable_x64(True), jax.ensure_compile_time_eval():
        return step_form(layered, np, np.dtype(np.float64), rounding)


def _spans(keys: list[tuple[str, int]], sizes: dict[str, int]) -> dict[tuple[str, int], slice]:
    ends = np.cumsum([sizes[name] for name, _ in keys], dtype=int).tolist()
    return {key: slice(end - sizes[key[0]], end) for key, end in zip(keys, ends, strict=True)}


def layers_behind_state(graph: Graph) -> list[str]:
    """The layers on which the next state depends, in firing order."""
    needed = set(graph.depths)
    for name in reversed(graph.firing_order):
        if name in needed:
            needed.update(edge.source for edge in graph.incoming[name])
    return [name for name in graph.firing_order if name in needed]


def _depth(graph: Graph, names: Sequence[str]) -> int:
    """The most of these layers on one path without delay. They come in firing order."""
    depths = {}
    for name in names:
        before = (depths.get(edge.source, 0) for edge in graph.incoming[name] if not edge.delay)
        depths[name] = 1 + max(before, default=0)
    return max(depths.values(), default=1)
