"""The equations of one layer, for one network or for a tile of them."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from ..batching.linalg import matvec
from ..batching.sparse import SparseMatrix
from ..core.checks import Numbers, as_array, is_concrete, require
from .activations import Activations

Product = Callable[[Any, Array], Array]
Factor = Array | np.ndarray | np.floating | float  # one for each lane, if there are lanes
Links = Iterable[
    tuple[Float[Array, "n _ *#lanes"] | SparseMatrix | None, Float[Array, "_ *#lanes"]]
]


def fire(
    activation: Activations, bias: Float[Array, "n *#lanes"], links: Links
) -> Float[Array, "n *#lanes"]:
    """A layer's value."""
    return activation(net_input(bias, links))


def net_input(
    bias: Float[Array, "n *#lanes"], links: Links, product: Product = matvec
) -> Float[Array, "n *#lanes"]:
    """The sum that a layer receives from `(weight, source)` pairs. None is the identity."""
    for weight, source in links:
        bias = bias + (source if weight is None else product(weight, source))
    return bias


def remember(
    factor: Factor,
    context: Float[Array, "n *#lanes"],
    value: Float[Array, "n *#lanes"] | float,
) -> Float[Array, "n *#lanes"]:
    """The next context of a layer that has just fired `value`."""
    return clip_factor(factor) * context + value


def clip_factor(factor: Factor) -> Array:
    """Clip a context factor into [0, 1), where training may have pushed it out."""
    below_one = 1 - jnp.finfo(jnp.result_type(factor, float)).epsneg
    # jnp.clip would halve the gradient at 0, the classical network.
    return jnp.where(factor < 0, 0, jnp.where(factor > below_one, below_one, factor))


def apply_to_rows(weight: Float[Array, "m n"] | None, rows: Float[Array, "time n"]) -> Array:
    """`weight @ row` at every time, as one product."""
    return rows if weight is None else jnp.matmul(rows, weight.T, precision="highest")


def join(pieces: list[Float[Array, "_ *#lanes"]]) -> Float[Array, "n *#lanes"]:
    """Put the pieces of a state end to end. Some may be shared by all lanes."""
    lanes = jnp.broadcast_shapes(*(piece.shape[1:] for piece in pieces))
    return jnp.concatenate([jnp.broadcast_to(piece, (len(piece), *lanes)) for piece in pieces])


def as_factor(name: str, value: Any, dtype: np.dtype) -> Float[Array, "*batch"]:
    """Convert an argument to a context factor."""
    factor = as_array(name, value, (), dtype)
    require(name, factor, lambda factor: (factor >= 0) & (factor < 1), "in [0, 1)")
    return factor


def random_weight(key: PRNGKeyArray, rows: int, columns: int) -> Float[Array, "rows columns"]:
    """Uniform in ±1/√columns, which gives a square matrix a spectral radius near 0.58."""
    limit = 1 / math.sqrt(columns)
    return jax.random.uniform(key, (rows, columns), minval=-limit, maxval=limit)


def leave_room(weight: Float[Array, "m n"], factor: Float[Array, "*batch"]) -> Float[Array, "m n"]:
    """A context sums to 1 / (1 - factor) times its layer, so shrink the weights that read it."""
    return weight * (1 - factor.max())


def as_bias(name: str, value: Any, size: int, dtype: np.dtype) -> Float[Array, "*batch size"]:
    """Convert an argument to a bias: None for zero, one number for all neurons, or a vector."""
    if value is None:
        value = np.zeros(size)
    elif jnp.isscalar(value):
        value = [value] * size
    return as_array(name, value, (size,), dtype)


def per_neuron(name: str, value: Numbers, size: int, dtype: np.dtype) -> Float[Array, "*batch n"]:
    """Convert a number, or an array whose last axis has size 1 or n, to a value for each neuron."""
    array = as_array(name, value, (), dtype)
    if array.shape[-1:] in ((), (1,)):
        broadcast = np.broadcast_to if is_concrete(array) else jnp.broadcast_to
        array = broadcast(array, (*array.shape[:-1], size))
    return as_array(name, array, (size,), dtype)
