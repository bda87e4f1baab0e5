"""Linear algebra for one small matrix, or for a tile of them along a last axis of lanes."""

import functools
import operator

import jax.numpy as jnp
from jaxtyping import Array, Float


def matvec(
    matrix: Float[Array, "m n *lanes"], vector: Float[Array, "n *lanes"]
) -> Float[Array, "m *lanes"]:
    """`matrix @ vector`, at full precision on every device."""
    if matrix.ndim == 2:
        return jnp.matmul(matrix, vector, precision="highest")
    return functools.reduce(operator.add, (matrix[:, j] * vector[j] for j in range(len(vector))))
