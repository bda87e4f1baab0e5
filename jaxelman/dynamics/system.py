"""A tile of networks under their periodic inputs, as the solvers see it."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

from ..batching.batches import Batch
from ..batching.linalg import identity, peak
from ..batching.tiles import in_each_lane, lane_count, own_bytes
from ..models.base import AbstractNetwork, flatten_state
from ..models.offers import linear_loop, steps_in_lanes

Lanes = Float[Array, " lanes"]
Mask = Bool[Array, " lanes"]
State = Float[Array, "n lanes"]
Cycle = Float[Array, "period n lanes"]
Matrix = Float[Array, "n p lanes"]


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


class System(NamedTuple):
    """A map `step(state, u) -> (state, y)`, and the inputs of one period along a first axis."""

    step: Callable[[State, PyTree], tuple[State, PyTree]]
    inputs: PyTree

    @classmethod
    def of(
        cls,
        network: AbstractNetwork,
        inputs: Float[Array, "period r lanes"],
        transposed: bool = False,
    ) -> "System":
        """Written-out products are the fastest, unless the step's derivative is `transposed`."""

        def step(state: State, u: Array) -> tuple[State, PyTree]:
            lanes = state.shape[-1]
            if steps_in_lanes(network) and lanes > 1 and not transposed:
                following, y = network.step(state, u)
                return following, jnp.broadcast_to(y, (len(y), lanes))
            return in_each_lane(flat_step, lanes, network, state, u)

        return cls(jax.jit(step, inline=True), inputs)

    @property
    def period(self) -> int:
        return len(jax.tree.leaves(self.inputs)[0])

    def advance(self, state: State) -> State:
        """The state one period later."""
        return jax.lax.scan(lambda state, u: (self.step(state, u)[0], None), state, self.inputs)[0]

    def record(self, state: State) -> tuple[State, Cycle, PyTree]:
        """The state one period later, and the states and outputs on the way."""

        def visit(state: State, u: PyTree) -> tuple[State, tuple]:
            following, y = self.step(state, u)
            return following, (state, y)

        end, (states, outputs) = jax.lax.scan(visit, state, self.inputs)
        return end, states, outputs

    def step_all(self, cycle: Cycle) -> tuple[Cycle, PyTree]:
        """Step each state of a cycle by its own input."""
        return jax.vmap(self.step)(cycle, self.inputs)

    def push(self, state: State, tangents: Matrix, u: PyTree) -> tuple[State, Matrix]:
        """The next state, and the step's Jacobian times `tangents`."""

        def column(tangent: State) -> tuple[State, State]:
            return jax.jvp(lambda state: self.step(state, u)[0], (state,), (tangent,))

        following, columns = jax.vmap(column, out_axes=(None, 0))(tangents.swapaxes(0, 1))
        return following, columns.swapaxes(0, 1)

    def stretch(self, state: State, vector: State) -> tuple[State, State, Lanes]:
        """The state and a tangent's direction one period later, and the logarithm of its growth."""

        def visit(carry: tuple, u: PyTree) -> tuple[tuple, None]:
            state, vector, growth = carry
            state, vector = jax.jvp(lambda state: self.step(state, u)[0], (state,), (vector,))
            size = peak(vector)
            return (state, vector / jnp.where(size > 0, size, 1), growth + jnp.log(size)), None

        return jax.lax.scan(visit, (state, vector, jnp.zeros_like(state[0])), self.inputs)[0]

    def jacobian(self, state: State, u: PyTree) -> Matrix:
        return self.push(state, identity(len(state), state), u)[1]

    def monodromy(self, state: State) -> tuple[State, Matrix]:
        """The state one period later, and its derivative."""

        def column(tangent: State) -> tuple[State, State]:
            return jax.jvp(self.advance, (state,), (tangent,))

        end, columns = jax.vmap(column, out_axes=(None, 0))(identity(len(state), state))
        return end, columns.swapaxes(0, 1)

    def linearised(self, cycle: Cycle, forcing: Cycle, adjoint: bool) -> "System":
        """The system `v' = J v + forcing` along a cycle, or that of Jᵀ backwards in time."""

        def step(vector: State, at: tuple) -> tuple[State, None]:
            state, u, force = at
            state = jnp.broadcast_to(state, vector.shape)
            _, derivative = jax.linearize(lambda state: self.step(state, u)[0], state)
            if adjoint:
                return jax.linear_transpose(derivative, state)(vector)[0] + force, None
            return derivative(vector) + force, None

        inputs = cycle, self.inputs, forcing
        if adjoint:
            inputs = jax.tree.map(lambda sequence: sequence[::-1], inputs)
        return System(jax.jit(step, inline=True), inputs)


class Tolerance(NamedTuple):
    rtol: float
    atol: float

    def at(self, size: Float[Array, " lanes"]) -> Float[Array, " lanes"]:
        """The residual allowed in an orbit whose largest entry is `size`."""
        return self.atol + self.rtol * size


def tile_lanes(batch: Batch, size: int, period: int, matrices: int = 0) -> int:
    """The lanes of a tile of networks that holds `matrices` Jacobians for each step."""
    arguments = batch.unpack()
    itemsize = arguments["inputs"].dtype.itemsize
    weights = own_bytes(Batch.of(network=(arguments["network"], None)))
    hot = max(weights, 8 * matrices * size * size * itemsize) + 4 * size * itemsize
    total = own_bytes(batch) + size * (4 * (period + size) + matrices * period * size) * itemsize
    return lane_count(batch.size, hot, total)
