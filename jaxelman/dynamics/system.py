"""A tile of networks under their periodic inputs, as the solvers see it.

Arrays have the members of the tile along a last axis of lanes. Every Jacobian is a `jax.jvp` of the
step, so a network needs to state nothing but that step.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

from ..batching.fused import loops
from ..batching.linalg import identity, peak
from ..batching.tiles import in_each_lane
from ..models.base import AbstractNetwork, flatten_state
from ..models.offers import linear_loop, steps_in_lanes

# An array that all members share has a single lane.
Lanes = Float[Array, " #lanes"]
Mask = Bool[Array, " #lanes"]
State = Float[Array, "n #lanes"]
Cycle = Float[Array, "period n #lanes"]
Matrix = Float[Array, "_ _ #lanes"]


def flat_step(
    network: AbstractNetwork, state: Float[Array, " n"], u: Float[Array, " r"]
) -> tuple[Float[Array, " n"], PyTree]:
    """One step of one network, whose state is flattened to a vector."""
    following, y = network.step(network.unflatten_state(state), u)
    return flatten_state(following).astype(state.dtype), jax.tree.map(jnp.asarray, y)


def linear_loops(network: AbstractNetwork) -> Float[Array, "m m #lanes"] | None:
    """The `linear_loop` of each network of a tile."""
    arrays = [leaf for leaf in jax.tree.leaves(network) if isinstance(leaf, jax.Array)]
    return in_each_lane(linear_loop, max((array.shape[-1] for array in arrays), default=1), network)


def push_forward(
    function: Callable[[State], State], state: State, tangents: Matrix
) -> tuple[State, Matrix]:
    """`function(state)`, and its Jacobian times each column of `tangents`."""

    def column(tangent: State) -> tuple[State, State]:
        return jax.jvp(function, (state,), (tangent,))

    value, columns = jax.vmap(column, out_axes=(None, 0))(tangents.swapaxes(0, 1))
    return value, columns.swapaxes(0, 1)


class PeriodicSystem(NamedTuple):
    """A map `step(state, u) -> (state, y)`, and the inputs of one period along a first axis."""

    step: Callable[[State, PyTree], tuple[State, PyTree]]
    inputs: PyTree

    @classmethod
    def of(cls, network: AbstractNetwork, inputs: Float[Array, "period r #lanes"]) -> Self:
        def step(state: State, u: Array) -> tuple[State, PyTree]:
            lanes = state.shape[-1]
            if steps_in_lanes(network) and lanes > 1:
                following, y = network.step(state, u)
                return following, jnp.broadcast_to(y, (len(y), lanes))
            return in_each_lane(flat_step, lanes, network, state, u)

        return cls(jax.jit(step, inline=True), inputs)

    @property
    def period(self) -> int:
        return len(jax.tree.leaves(self.inputs)[0])

    def input_at(self, k: Array | int) -> PyTree:
        return jax.tree.map(lambda sequence: sequence[k], self.inputs)

    def advance(self, state: State) -> State:
        """The period map: the state one period later."""
        return loops.scan(lambda state, u: (self.step(state, u)[0], None), state, self.inputs)[0]

    def record(self, state: State) -> tuple[State, Cycle, PyTree]:
        """The state one period later, and the states and outputs on the way."""

        def visit(state: State, u: PyTree) -> tuple[State, tuple]:
            following, y = self.step(state, u)
            return following, (state, y)

        end, (states, outputs) = loops.scan(visit, state, self.inputs)
        return end, states, outputs

    def step_all(self, cycle: Cycle) -> tuple[Cycle, PyTree]:
        """Step each state of a cycle by its own input."""
        return jax.vmap(self.step)(cycle, self.inputs)

    def push_vector(self, state: State, tangent: State, u: PyTree) -> tuple[State, State]:
        """The next state, and the step's Jacobian times `tangent`."""
        return jax.jvp(lambda state: self.step(state, u)[0], (state,), (tangent,))

    def push(self, state: State, tangents: Matrix, u: PyTree) -> tuple[State, Matrix]:
        """The next state, and the step's Jacobian times `tangents`."""
        return push_forward(lambda state: self.step(state, u)[0], state, tangents)

    def stretch(
        self, state: State, tangent: State, kept: State | None = None
    ) -> tuple[State, State, Lanes]:
        """The state and a tangent's direction one period later, and the logarithm of its growth.

        After each step the tangent is multiplied by `kept`, which is 0 for entries to leave out.
        """

        def visit(carry: tuple, u: PyTree) -> tuple[tuple, None]:
            state, tangent, growth = carry
            state, tangent = self.push_vector(state, tangent, u)
            tangent = tangent if kept is None else kept * tangent
            size = peak(tangent)
            return (state, tangent / jnp.where(size > 0, size, 1), growth + jnp.log(size)), None

        return loops.scan(visit, (state, tangent, jnp.zeros_like(state[0])), self.inputs)[0]

    def jacobian(self, state: State, u: PyTree) -> Matrix:
        return self.push(state, identity(len(state), state), u)[1]

    def monodromy(self, state: State) -> tuple[State, Matrix]:
        """The state one period later, and its derivative."""
        return push_forward(self.advance, state, identity(len(state), state))
