"""Arguments that the calls on orbits share."""

import math
from typing import Protocol, runtime_checkable

import jax
import numpy as np
from jaxtyping import Array, Float, PyTree

from ..batching.sparse import MAX_DENSE
from ..models.base import AbstractNetwork, flatten_state
from ..models.weights import is_large_and_sparse
from ..models.wrapped import from_step
from .tolerance import Tolerance

# By the bytes of a float. `rtol` leaves room for the rounding of a step. `atol` only ends a decay
# to zero, so it is as small as Newton's method can reach: some hundred times the square of `eps`.
_DEFAULT_TOLERANCES = {8: Tolerance(1e-12, 1e-24), 4: Tolerance(2e-6, 1e-12)}


@runtime_checkable
class HasStep(Protocol):
    """Any object of the user's that steps as an `AbstractNetwork` does."""

    @property
    def rest_state(self) -> PyTree: ...

    def step(self, state: PyTree, u: Array) -> tuple[PyTree, PyTree]: ...


NetworkLike = AbstractNetwork | HasStep


def as_start(
    network: AbstractNetwork, start: PyTree | None, dtype: np.dtype
) -> Float[Array, "*batch n"]:
    """The flat state that a run starts from."""
    if start is None:
        return flatten_state(network.rest_state).astype(dtype)
    return network.as_state("start", start, dtype)


def as_network(network: NetworkLike | object) -> AbstractNetwork:
    """Accept any object that has a `step` and a `rest_state`."""
    if isinstance(network, AbstractNetwork):
        return network
    if not isinstance(network, HasStep):
        raise TypeError(
            f"network is a {type(network).__name__}, but a discrete-time network with a step and a "
            "rest_state was expected; see from_step, from_cell and from_torch"
        )
    return from_step(jax.tree_util.Partial(type(network).step, network), network.rest_state)


def state_size(network: AbstractNetwork) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(network.rest_state))


def require_dense_jacobian(caller: str, network: AbstractNetwork, cure: str) -> None:
    """Refuse a sparse network whose Jacobian would take gigabytes, and hours to factorise."""
    if is_large_and_sparse(network):
        n = state_size(network)
        raise ValueError(
            f"{caller} needs dense Jacobians of {n:,} x {n:,}, over the limit of {MAX_DENSE:,} x "
            f"{MAX_DENSE:,} for sparse weights; {cure}"
        )


def as_tolerance(rtol: float | None, atol: float | None, dtype: np.dtype) -> Tolerance:
    """Check the tolerances, and supply those of the dtype."""
    default = _DEFAULT_TOLERANCES[dtype.itemsize]
    tolerance = Tolerance(
        default.rtol if rtol is None else float(rtol), default.atol if atol is None else float(atol)
    )
    if not (all(0 <= value < math.inf for value in tolerance) and any(tolerance)):
        raise ValueError(
            f"rtol is {tolerance.rtol} and atol is {tolerance.atol}, but both must be finite and "
            "not negative, and one must be positive"
        )
    return tolerance
