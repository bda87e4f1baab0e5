"""Elman networks: the classical one (Elman, 1990), and the modified one with a leaky context.

The equations are those that Covachev and Covacheva (2020) study, with biases added. Here the output
of a step answers that step's input, where theirs answers the one before.
"""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from ..core.checks import Numbers, as_count, as_key, float_dtype
from ..core.fields import member_field, replace
from .activations import Activations, ActivationsLike, as_activations
from .base import AbstractNetwork, Parameter, Shapes, Structure, assemble, initialise
from .layer import as_bias, as_factor, fire, leave_room, random_weight, remember
from .layered.firing import ByName, Circuit
from .layered.graph import INPUT, Edge, wire
from .layered.network import LayeredNetwork
from .layered.units import arrays_in_units, state_in_units
from .layered.unrolling import unroll
from .offers import built_in, require_built_in
from .units import Units
from .weights import (
    Weights,
    WeightsLike,
    any_sparse,
    as_square,
    as_weights,
    blank_weights,
    for_graph,
    stored_like,
)


class AbstractElman(AbstractNetwork):
    """The hidden layer and the readout that both kinds of Elman network have."""

    # The layers whose loops the conditions of Covachev and Covacheva (2020) speak of.
    paper_layers: ClassVar[tuple[str, ...]] = ("hidden",)

    A: Weights = member_field(2)
    B: Weights = member_field(2)
    C: Weights | None = member_field(2)
    alpha: Float[Array, "*#batch"] = member_field(0, "alpha")
    hidden_bias: Float[Array, "*#batch n"] = member_field(1)
    output_bias: Float[Array, "*#batch m"] = member_field(1)
    activation: Activations = eqx.field(static=True, kw_only=True)
    output_activation: Activations = eqx.field(static=True, kw_only=True)

    @property
    def in_size(self) -> int:
        return self.B.shape[-1]

    @property
    def hidden_size(self) -> int:
        return len(self.activation.choice)

    @property
    def out_size(self) -> int:
        return len(self.output_activation.choice)

    @property
    def _holds_user_code(self) -> bool:
        return not (self.activation.is_built_in and self.output_activation.is_built_in)

    def hidden(
        self, context: Float[Array, "n *#lanes"], u: Float[Array, "r *#lanes"]
    ) -> Float[Array, "n *#lanes"]:
        """The hidden layer's value x."""
        return fire(self.activation, self.hidden_bias, [(self.B, u), (self.A, context)])

    def as_layered(self) -> LayeredNetwork:
        """The same network with the same state, as a graph of the layers "hidden" and "output"."""
        require_built_in("as_layered", self)
        graph, weights, biases, alphas, _ = self._circuit()
        weights = {edge: for_graph(w) for edge, w in weights.items() if w is not None}
        if self.C is None:
            identity = np.eye(self.hidden_size, dtype=self.A.dtype)
            with jax.ensure_compile_time_eval():
                weights = {**weights, ("hidden", "output", 0): jnp.asarray(identity)}
        return assemble(LayeredNetwork, graph=graph, weights=weights, biases=biases, alphas=alphas)

    def with_graph_arrays(self, weights: dict, biases: ByName) -> Self:
        """Undo `as_layered`, with these weights and biases in place of the graph's own."""
        return replace(
            self,
            A=stored_like(self.A, weights["hidden", "hidden", 1]),
            B=stored_like(self.B, weights[INPUT, "hidden", 0]),
            C=None if self.C is None else stored_like(self.C, weights["hidden", "output", 0]),
            hidden_bias=biases["hidden"],
            output_bias=biases["output"],
        )

    @property
    def is_sparse(self) -> bool:
        """Whether any of its matrices is a `SparseMatrix`."""
        return any_sparse(self.A, self.B, self.C)

    @property
    def can_take_units(self) -> bool:
        return not any_sparse(self.B, self.C)

    def in_units(self, inputs: Units, outputs: Units) -> Self:
        """The network that does in these units what this one does to standardised data."""
        return self.with_graph_arrays(*arrays_in_units(self._circuit(), inputs, outputs))

    def state_units(self, inputs: Units, outputs: Units) -> Units:
        """The units of that network's state."""
        return state_in_units(self._circuit(), inputs, outputs)

    def file_structure(self) -> Structure:
        return {"activation": self.activation, "output_activation": self.output_activation}

    def summary(self) -> str:
        sizes = f"{self.in_size} in, {self.hidden_size} hidden, {self.out_size} out"
        return f"{type(self).__name__}: {sizes}"

    def scalable_parameters(self) -> dict[str, Parameter]:
        return {
            "gain": Parameter(lambda net: [net.A]),
            "alpha": Parameter(lambda net: [net.alpha], scales=False, low=0, high=1),
        }

    def variables(
        self, state: Float[Array, " state"], u: Float[Array, " r"]
    ) -> dict[str, Float[Array, " _"]]:
        """The values at one step, under the names of Covachev and Covacheva (2020)."""
        context = state[: self.hidden_size]
        return {"x": self.hidden(context, u), "xC": context, "y": self.step(state, u)[1]}

    def unroll_by_parts(
        self, inputs: Float[Array, "time r"], state: Float[Array, " state"]
    ) -> tuple[Float[Array, "time m"], Float[Array, " state"]]:
        if self.is_sparse:
            return self.unroll(inputs, state)
        return unroll(self._circuit(), inputs, state)

    def _map_activations(self, change: Callable[[Activations], Activations]) -> Self:
        hidden, output = change(self.activation), change(self.output_activation)
        return replace(self, activation=hidden, output_activation=output)

    def _feedback(self) -> tuple[dict[tuple[str, str, int], Weights], dict[str, Any]]:
        """The delayed links of the graph, and the context factors of their sources."""
        return {("hidden", "hidden", 1): self.A}, {"hidden": self.alpha}

    def _circuit(self) -> Circuit:
        feedback, alphas = self._feedback()
        weights = {(INPUT, "hidden", 0): self.B, ("hidden", "output", 0): self.C, **feedback}
        activations = {"hidden": self.activation, "output": self.output_activation}
        graph = wire(self.in_size, activations, map(Edge._make, weights), "output")
        biases = {"hidden": self.hidden_bias, "output": self.output_bias}
        return Circuit(graph, weights, biases, alphas)


@built_in(lanes=True)
class Elman(AbstractElman):
    """An Elman network, whose state is its context s.

        x = f(A s + B u + hidden_bias);   y = g(C x + output_bias);   s' = alpha s + x

    The context is the hidden layer's last value x, plus a fading sum of its earlier ones.
    The constructor draws random weights and zero biases. `from_weights` takes given ones.

    Args:
        in_size: The number of inputs r.
        hidden_size: The number of hidden neurons n.
        out_size: The number of outputs m.
        alpha: The context factor, in [0, 1): the share of s that is kept at each step. Zero gives
            the classical network.
        activation: f, as a name, an elementwise function, or a list with one for each neuron.
        output_activation: g, likewise.
        key: A JAX random key.

    Example:
        ```python
        net = je.Elman(in_size=2, hidden_size=8, out_size=1, alpha=0.3, key=jax.random.key(0))
        outputs, state = net(np.ones((100, 2)))
        assert outputs.shape == (100, 1) and state.shape == (8,)
        ```
    """

    def __init__(
        self,
        in_size: int,
        hidden_size: int,
        out_size: int,
        alpha: ArrayLike = 0.0,
        activation: ActivationsLike = "tanh",
        output_activation: ActivationsLike = "identity",
        *,
        key: PRNGKeyArray,
    ):
        A, B, C, _ = random_matrices(in_size, hidden_size, out_size, key)
        drawn = Elman.from_weights(A, B, C, alpha, None, None, activation, output_activation)
        initialise(self, drawn, A=leave_room(A, drawn.alpha))

    @classmethod
    def from_weights(
        cls,
        A: WeightsLike,
        B: WeightsLike,
        C: WeightsLike | None = None,
        alpha: Numbers = 0.0,
        hidden_bias: Numbers | None = None,
        output_bias: Numbers | None = None,
        activation: ActivationsLike = "tanh",
        output_activation: ActivationsLike = "identity",
    ) -> Self:
        """Build a network from A (n, n), B (n, r) and C (m, n). Without C, y = x.

        Rows receive and columns send. Any array, alpha too, may have leading batch axes. The
        matrices may be sparse.

        Args:
            A: From the context to the hidden layer.
            B: From the input to the hidden layer.
            C: From the hidden layer to the output.
            alpha: One number in [0, 1) for each network. So a vector makes a batch of networks.
            hidden_bias: A number, or one for each neuron. Zero by default.
            output_bias: Likewise.
            activation: f, as for the constructor.
            output_activation: g, likewise.

        Returns:
            The network, or a batch of them.

        Example:
            ```python
            unit = je.Elman.from_weights([[1]], [[1]], alpha=0.5, activation="identity")
            assert unit([1, 0, 0])[0].ravel().tolist() == [1, 1, 1.5]
            ```
        """
        dtype = float_dtype(A, B, C, hidden_bias, output_bias)
        fields = checked_fields(
            A, B, C, alpha, hidden_bias, output_bias, activation, output_activation, dtype
        )
        return assemble(cls, **fields)

    @classmethod
    def from_file_structure(cls, structure: Structure, shapes: Shapes) -> Self:
        return cls.from_weights(**blank_matrices("ABC", shapes), **structure)

    @property
    def rest_state(self) -> Float[np.ndarray, " n"]:
        return np.zeros(self.hidden_size, self.A.dtype)

    def step(
        self, state: Float[Array, "n *#lanes"], u: Float[Array, "r *#lanes"]
    ) -> tuple[Float[Array, "n *#lanes"], Float[Array, "m *#lanes"]]:
        x = self.hidden(state, u)
        y = fire(self.output_activation, self.output_bias, [(self.C, x)])
        return remember(self.alpha, state, x), y


def blank_matrices(names: str, shapes: Shapes) -> dict[str, Any]:
    """Zeros for the saved matrices with these one-letter names, for `from_file_structure`."""
    return {"C": None} | {name: blank_weights(name, shapes) for name in names if name in shapes}


def random_matrices(
    in_size: int, hidden_size: int, out_size: int, key: PRNGKeyArray
) -> list[Array]:
    """A, B, C and D."""
    r = as_count("in_size", in_size)
    n = as_count("hidden_size", hidden_size)
    m = as_count("out_size", out_size)
    shapes = (n, n), (n, r), (m, n), (m, m)
    return [
        random_weight(part, *shape)
        for part, shape in zip(jax.random.split(as_key(key), 4), shapes, strict=True)
    ]


def checked_fields(
    A: WeightsLike,
    B: WeightsLike,
    C: WeightsLike | None,
    alpha: Numbers,
    hidden_bias: Numbers | None,
    output_bias: Numbers | None,
    activation: ActivationsLike,
    output_activation: ActivationsLike,
    dtype: np.dtype,
) -> dict[str, Any]:
    """The fields of `AbstractElman`."""
    A = as_square("A", A, dtype)
    n = A.shape[-1]
    C = None if C is None else as_weights("C", C, ("m", n), dtype)
    m = n if C is None else C.shape[-2]
    return {
        "A": A,
        "B": as_weights("B", B, (n, "r"), dtype),
        "C": C,
        "alpha": as_factor("alpha", alpha, dtype),
        "hidden_bias": as_bias("hidden_bias", hidden_bias, n, dtype),
        "output_bias": as_bias("output_bias", output_bias, m, dtype),
        "activation": as_activations("activation", activation, n),
        "output_activation": as_activations("output_activation", output_activation, m),
    }
