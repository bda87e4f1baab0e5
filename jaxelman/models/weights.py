"""Weight matrices that may be dense or sparse."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, PyTree

from ..batching.sparse import MAX_DENSE, SparseMatrix, as_sparse, dense, is_sparse
from ..core.checks import as_array
from ..core.fields import construct
from .base import Shapes, blank_matrix

Weights = Float[Array, "..."] | SparseMatrix
# Numbers, a `SparseMatrix`, or a sparse matrix of SciPy or JAX, which share no type.
WeightsLike = Any

_THIN = 64  # a matrix with no more rows or columns than this is quicker dense, and hardly larger


def as_square(name: str, value: WeightsLike, dtype: np.dtype) -> Weights:
    """Convert the weights of a loop. Sparse ones stay sparse."""
    if is_sparse(value):
        matrix = as_sparse(name, value, dtype)
    else:
        matrix = as_array(name, value, ("n", "n"), dtype)
    if not matrix.shape[-2] == matrix.shape[-1] > 0:
        raise ValueError(f"{name} has shape {matrix.shape}, but a square matrix was expected")
    return matrix


def as_weights(
    name: str, value: WeightsLike, shape: tuple[int | str, int | str], dtype: np.dtype
) -> Weights:
    """Convert the weights of an input or a readout. Sparse ones stay sparse unless thin."""
    if not is_sparse(value):
        return as_array(name, value, shape, dtype)
    matrix = as_sparse(name, value, dtype)
    pairs = zip(matrix.core_shape, shape, strict=True)
    if not all(size > 0 and (isinstance(wanted, str) or size == wanted) for size, wanted in pairs):
        raise ValueError(
            f"{name} has shape {matrix.shape}, but (..., {shape[0]}, {shape[1]}) was expected"
        )
    with jax.ensure_compile_time_eval():
        return matrix.todense() if min(matrix.core_shape) <= _THIN else matrix


def any_sparse(*weights: Weights | None) -> bool:
    return any(isinstance(matrix, SparseMatrix) for matrix in weights)


def is_large_and_sparse(network: PyTree) -> bool:
    """Whether it has sparse weights too large for any dense Jacobian."""
    nodes = jax.tree.leaves(network, lambda node: isinstance(node, SparseMatrix))
    return any(isinstance(x, SparseMatrix) and min(x.core_shape) > MAX_DENSE for x in nodes)


def for_graph(matrix: Weights) -> Float[Array, "..."]:
    """The dense matrix that a graph of layers holds."""
    return dense("a proof, or any other use of as_layered,", matrix)


def stored_like(old: Weights, new: Weights) -> Weights:
    """The new weights, on only the links of the old ones if those are sparse."""
    if isinstance(old, SparseMatrix) and not isinstance(new, SparseMatrix):
        return old.with_values(old.entries_of(new))
    return new


def blank_weights(name: str, shapes: Shapes) -> Float[np.ndarray, "_ _"] | SparseMatrix:
    """Zeros in the form that a saved matrix has for one member of its batch."""
    if f"{name}.values" not in shapes:
        return blank_matrix(shapes[name])
    values, (m, n) = blank_matrix(shapes[f"{name}.values"]), shapes[name]
    return construct(
        SparseMatrix,
        values=values,
        columns=np.full(values.shape, n, np.int32),
        extra_rows=np.zeros(values.shape[1] - m, np.int32),
        core_shape=(m, n),
    )
