"""Make arguments of the traced values that a user's function closes over."""

from typing import Any

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from ..batching.batches import Batch
from ..core.checks import is_concrete
from ..core.contexts import is_transformed
from ..models.base import AbstractNetwork, flatten_state
from ..models.offers import linear_loop, runs_user_code
from .system import flat_step


class _Hoisted(AbstractNetwork):
    """A network whose step was traced once, and now takes its closure from `constants`."""

    network: AbstractNetwork
    constants: list[Array]
    jaxpr: Any = eqx.field(static=True)
    returned: Any = eqx.field(static=True)

    @property
    def rest_state(self) -> Float[Array, " n"]:
        return flatten_state(self.network.rest_state)

    @property
    def linear_loop(self) -> Array | None:
        return linear_loop(self.network)

    def step(self, state: Float[Array, " n"], u: Float[Array, " r"]) -> tuple[Array, PyTree]:
        arrays = Batch.of(network=(self.network, None)).arrays
        leaves = jax.core.eval_jaxpr(self.jaxpr, self.constants, *arrays, state, u)
        return self.returned.unflatten(leaves)


def hoist_closure(network: AbstractNetwork, inputs: Float[Array, "... r"]) -> AbstractNetwork:
    """The same network, with no tracer hidden from the solvers' own `grad` and `vmap` rules."""
    if not (runs_user_code(network) and is_transformed()):
        return network
    batch = Batch.of(network=(network, None))
    one_member = [
        jax.ShapeDtypeStruct(array.shape[len(shape) :], array.dtype)
        for array, shape in zip(batch.arrays, batch.shapes, strict=True)
    ]
    size = sum(map(jnp.size, jax.tree.leaves(network.rest_state)))
    state, u = (jax.ShapeDtypeStruct((n,), inputs.dtype) for n in (size, inputs.shape[-1]))
    traced, returned = jax.make_jaxpr(
        lambda arrays, state, u: flat_step(batch.unpack(arrays)["network"], state, u),
        return_shape=True,
    )(one_member, state, u)
    if is_concrete(traced.consts):
        return network
    constants = [jnp.asarray(constant) for constant in traced.consts]
    return _Hoisted(network, constants, traced.jaxpr, jax.tree.structure(returned))
