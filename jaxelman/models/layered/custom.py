"""A class of the user's whose equations are a graph of layers, so that proofs cover it."""

import abc

import numpy as np
from jaxtyping import Array, Float

from ..base import AbstractNetwork
from ..offers import built_in
from .network import LayeredNetwork


@built_in()
class AbstractGraphNetwork(AbstractNetwork):
    """A network that states its equations as a `LayeredNetwork` built from its own fields.

    A subclass supplies `as_layered` alone. Its step is derived from that graph, so `certify` and
    `certify_orbit` speak of the network that runs. They refuse it if it overrides `step` too.

    Example:
        ```python
        class Symmetric(je.AbstractGraphNetwork):
            W: jax.Array = je.member_field(2)

            def as_layered(self):
                links = [("input", "h", 0, np.ones((2, 1))), ("h", "h", 1, self.W + self.W.T)]
                return je.LayeredNetwork(1, {"h": je.Layer(2)}, [je.Link(*x) for x in links], "h")


        assert Symmetric(jnp.eye(2)).in_size == 1
        ```
    """

    @abc.abstractmethod
    def as_layered(self) -> LayeredNetwork:
        """The graph of one network, with no batch axes."""

    @property
    def in_size(self) -> int:
        return self._first_graph().in_size

    @property
    def rest_state(self) -> Float[np.ndarray, " n"]:
        return self._first_graph().rest_state

    @property
    def linear_loop(self) -> Float[Array, "m m"] | None:
        return self.as_layered().linear_loop

    def step(
        self, state: Float[Array, " n"], u: Float[Array, " r"]
    ) -> tuple[Float[Array, " n"], Float[Array, " m"]]:
        return self.as_layered().step(state, u)

    @property
    def _holds_user_code(self) -> bool:
        return True

    def _first_graph(self) -> LayeredNetwork:
        """All members of a batch have the same sizes."""
        axes = len(self.batch_shape)
        return (self[(0,) * axes] if axes else self).as_layered()
