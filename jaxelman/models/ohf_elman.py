"""The output-hidden feedback (OHF) Elman network, as in Covachev and Covacheva (2020).

Its output layer has a context of its own, and reads it as the hidden layer reads its context.
"""

from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from ..batching.sparse import dense
from ..core.checks import Numbers, float_dtype
from ..core.fields import member_field, replace
from .activations import ActivationsLike
from .base import Parameter, Shapes, Structure, assemble, initialise
from .elman import AbstractElman, blank_matrices, checked_fields, random_matrices
from .layer import as_factor, clip_factor, fire, leave_room, remember
from .layered.firing import ByName
from .offers import built_in
from .weights import (
    Weights,
    WeightsLike,
    as_weights,
)


@built_in(lanes=True)
class OHFElman(AbstractElman):
    """An output-hidden feedback (OHF) Elman network, whose output layer has a context r too.

        y = g(C x + D r + output_bias);   r' = gamma r + y

    The state is the hidden context s followed by r. The hidden layer and the other arguments are
    those of `Elman`.

    Args:
        gamma: The output context's factor, in [0, 1).

    Example:
        ```python
        net = je.OHFElman(2, 8, 1, alpha=0.3, gamma=0.2, key=jax.random.key(0))
        assert net.D.shape == (1, 1) and net.rest_state.shape == (8 + 1,)
        ```
    """

    paper_layers: ClassVar[tuple[str, ...]] = ("hidden", "output")

    D: Float[Array, "*#batch m m"] = member_field(2)
    gamma: Float[Array, "*#batch"] = member_field(0, "alpha")

    def __init__(
        self,
        in_size: int,
        hidden_size: int,
        out_size: int,
        alpha: ArrayLike = 0.0,
        gamma: ArrayLike = 0.0,
        activation: ActivationsLike = "tanh",
        output_activation: ActivationsLike = "identity",
        *,
        key: PRNGKeyArray,
    ):
        A, B, C, D = random_matrices(in_size, hidden_size, out_size, key)
        drawn = OHFElman.from_weights(
            A, B, C, D, alpha, gamma, activation=activation, output_activation=output_activation
        )
        initialise(self, drawn, A=leave_room(A, drawn.alpha), D=leave_room(D, drawn.gamma))

    @classmethod
    def from_weights(
        cls,
        A: WeightsLike,
        B: WeightsLike,
        C: WeightsLike | None,
        D: WeightsLike,
        alpha: Numbers = 0.0,
        gamma: Numbers = 0.0,
        hidden_bias: Numbers | None = None,
        output_bias: Numbers | None = None,
        activation: ActivationsLike = "tanh",
        output_activation: ActivationsLike = "identity",
    ) -> Self:
        """Build a network as `Elman.from_weights` does, with the feedback D (m, m).

        Example:
            ```python
            net = je.OHFElman.from_weights([[0.5]], [[1]], C=[[2]], D=[[0.25]], gamma=0.25)
            assert net.linear_loop == 0.5
            ```
        """
        dtype = float_dtype(A, B, C, D, hidden_bias, output_bias)
        fields = checked_fields(
            A, B, C, alpha, hidden_bias, output_bias, activation, output_activation, dtype
        )
        m = fields["output_bias"].shape[-1]
        D = as_weights("D", D, (m, m), dtype)
        # A linear loop is examined as a whole, and `fit` scales it.
        fields.update(D=dense("the feedback D", D), gamma=as_factor("gamma", gamma, dtype))
        return assemble(cls, **fields)

    @classmethod
    def from_file_structure(cls, structure: Structure, shapes: Shapes) -> Self:
        return cls.from_weights(**blank_matrices("ABCD", shapes), **structure)

    @property
    def rest_state(self) -> Float[np.ndarray, " state"]:
        return np.zeros(self.hidden_size + self.out_size, self.A.dtype)

    @property
    def linear_loop(self) -> Float[Array, "m m"] | None:
        """D + gamma I, by which a linear output layer advances its context. For one network."""
        if not self.output_activation.is_identity:
            return None
        return self.D + clip_factor(self.gamma) * jnp.eye(self.out_size, dtype=self.D.dtype)

    def with_graph_arrays(self, weights: dict, biases: ByName) -> Self:
        return replace(super().with_graph_arrays(weights, biases), D=weights["output", "output", 1])

    def scalable_parameters(self) -> dict[str, Parameter]:
        gamma = Parameter(lambda net: [net.gamma], scales=False, low=0, high=1)
        return super().scalable_parameters() | {"gamma": gamma}

    def variables(
        self, state: Float[Array, " state"], u: Float[Array, " r"]
    ) -> dict[str, Float[Array, " _"]]:
        return super().variables(state, u) | {"yC": state[self.hidden_size :]}

    def _feedback(self) -> tuple[dict[tuple[str, str, int], Weights], dict[str, Any]]:
        links, alphas = super()._feedback()
        return links | {("output", "output", 1): self.D}, alphas | {"output": self.gamma}

    def step(
        self, state: Float[Array, " state"], u: Float[Array, " r"]
    ) -> tuple[Float[Array, " state"], Float[Array, " m"]]:
        s, r = state[: self.hidden_size], state[self.hidden_size :]
        x = self.hidden(s, u)
        y = fire(self.output_activation, self.output_bias, [(self.C, x), (self.D, r)])
        return jnp.concatenate([remember(self.alpha, s, x), remember(self.gamma, r, y)]), y
