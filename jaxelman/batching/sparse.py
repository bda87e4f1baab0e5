"""Sparse matrices in the ELLPACK format, whose product gathers and never searches.

Each row's links are padded to one length. A few long rows would spoil that, so a long row goes on
in extra rows, whose sums are then added to it: the hybrid of Bell and Garland (2009), but with the
overflow in the same arrays.
"""

from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax.experimental.sparse import BCOO, BCSR
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Shaped

from ..core.checks import as_argument, as_array, float_dtype, is_concrete, require
from ..core.fields import construct, field_values, member_field, replace

MAX_DENSE = 4096  # the side of the largest square that is made dense unasked
_SCATTER_COST = 4  # adding an extra row to its own takes as long as this many links

Indices = Int[Array | np.ndarray, " links"]


class SparseMatrix(eqx.Module):
    """A matrix that stores only its links. Training changes their values, and adds none.

    Networks convert SciPy's and JAX's sparse matrices to it by themselves. Build one to scale it by
    a traced number, as in a sweep: it takes `gain * W`, `abs(W)` and `W @ vector`. A gain of shape
    (..., 1, 1) makes a batch.

    Args:
        matrix: A SciPy sparse matrix, or a `BCOO` or `BCSR` of JAX. A list of them is a batch.

    Attributes:
        values: Entry `[k, i]` is the k-th link of row i. Those beyond the matrix's own rows belong
            to `extra_rows`.
        columns: The column of each. Padding has the number of columns.
        extra_rows: The row that each extra one continues.
        core_shape: The shape of one matrix.

    Example:
        ```python
        import scipy.sparse

        W = je.SparseMatrix(scipy.sparse.eye_array(3, k=1))
        assert (2 * W @ jnp.arange(3.0)).tolist() == [2, 4, 0] and W.todense().shape == (3, 3)
        ```
    """

    values: Float[Array, "..."] = member_field(2)
    columns: Int[Array, "..."] = member_field(2, "never")
    extra_rows: Int[Array, "..."] = member_field(1, "never")
    core_shape: tuple[int, int] = eqx.field(static=True, kw_only=True)

    __array_ufunc__ = None  # so that NumPy's numbers leave a product to `__rmul__`

    def __init__(self, matrix: Any):
        if not is_sparse(matrix):
            kind = type(matrix).__name__
            raise TypeError(f"matrix is a {kind}, but a sparse matrix of SciPy or JAX was expected")
        for name, value in field_values(as_sparse("matrix", matrix, float_dtype(matrix))).items():
            setattr(self, name, value)

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the dense array, with any batch axes."""
        return *self.values.shape[:-2], *self.core_shape

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    @property
    def is_link(self) -> Bool[Array, "..."]:
        """Which of the `values` are links, and not padding."""
        return self.columns < self.core_shape[1]

    @property
    def rows(self) -> Int[Array, "..."]:
        """The row of each of the `values`."""
        return jnp.broadcast_to(
            all_rows(self.extra_rows, self.core_shape[0])[..., None, :], self.columns.shape
        )

    def with_values(self, values: Shaped[Array, "..."]) -> Self:
        """The same links with other values, such as their gradients."""
        return replace(self, values=values)

    def todense(self) -> Float[Array, "*batch m n"]:
        """The dense array."""

        def one(values: Array, rows: Array, columns: Array) -> Array:
            zeros = jnp.zeros(self.core_shape, values.dtype)
            return zeros.at[rows, columns].add(values, mode="drop")

        spread = jnp.vectorize(one, signature="(k,r),(k,r),(k,r)->(m,n)")
        return spread(self.values, self.rows, self.columns)

    def entries_of(self, dense: Float[Array, "*batch m n"]) -> Float[Array, "..."]:
        """The entries of a dense array at these links, laid out like `values`."""

        def one(dense: Array, rows: Array, columns: Array) -> Array:
            return dense.at[rows, columns].get(mode="fill", fill_value=0)

        pick = jnp.vectorize(one, signature="(m,n),(k,r),(k,r)->(k,r)")
        return pick(dense, self.rows, self.columns)

    def check(self, name: str) -> None:
        """Raise if an index is out of range, since products do not look."""
        (m, n), columns, rows = self.core_shape, self.columns, self.extra_rows
        if not columns.dtype == rows.dtype == np.int32:
            raise ValueError(f"the indices of {name} are not int32")
        require(f"{name}.columns", columns, lambda j: (0 <= j) & (j <= n), f"from 0 to {n}")
        require(f"{name}.extra_rows", rows, lambda i: (0 <= i) & (i < m), f"from 0 to {m - 1}")

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(dense("NumPy", self), dtype)

    def __mul__(self, gain: ArrayLike) -> Self:
        if any(size != 1 for size in np.shape(gain)[-2:]):
            raise ValueError(f"the gain has shape {np.shape(gain)}, but (..., 1, 1) was expected")
        return self.with_values(self.values * gain)

    __rmul__ = __mul__

    def __abs__(self) -> Self:
        return self.with_values(abs(self.values))

    def __matmul__(self, vector: Float[Array | np.ndarray, " n"]) -> Float[Array, " m"]:
        if self.values.ndim > 2 or np.shape(vector) != self.core_shape[1:]:
            raise ValueError(
                f"the shapes are {self.shape} and {np.shape(vector)}, but one matrix and a vector "
                "with an entry for each column were expected"
            )
        return product(self, jnp.asarray(vector))


def take(array: Array, index: Array | np.ndarray | slice) -> Array:
    """`array[index]`, without the bounds checks that would double its cost."""
    return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def all_rows(extra_rows: Int[Array, "*batch extra"], size: int) -> Int[Array, "*batch rows"]:
    """The matrix's row for each stored one."""
    own = jnp.broadcast_to(jnp.arange(size, dtype=np.int32), (*extra_rows.shape[:-1], size))
    return jnp.concatenate([own, extra_rows], -1)


def folded(sums: Float[Array, "rows *rest"], extra_rows: Int[Array, " extra"]) -> Array:
    """Add the sums of the extra rows to those of the rows that they continue."""
    size = len(sums) - len(extra_rows)
    if not len(extra_rows):
        return sums
    own = sums[:size].at[extra_rows]
    return own.add(sums[size:], mode="promise_in_bounds", wrap_negative_indices=False)


def product(matrix: SparseMatrix, vector: Float[Array, "n *#lanes"]) -> Float[Array, "m *#lanes"]:
    """`matrix @ vector`, where the arrays of both may end in an axis of lanes."""
    values, columns, extra_rows = map(jnp.asarray, jax.tree.leaves(matrix))
    if values.ndim > 2 and columns.shape[-1] > 1:  # each lane has links of its own
        lanes = columns.shape[-1]
        wide = jax.tree.map(lambda x: jnp.broadcast_to(x, (*x.shape[:-1], lanes)), (matrix, vector))
        return jax.vmap(product, -1, -1)(*wide)
    if values.ndim > 2:
        columns, extra_rows = columns[..., 0], extra_rows[..., 0]
    padded = jnp.concatenate([vector, jnp.zeros_like(vector[:1])])

    def add(total: Array, links: tuple[Array, Array]) -> tuple[Array, None]:
        return total + links[0] * take(padded, links[1]), None

    # On a CPU a loop over the k-th links is up to three times quicker than one gather and a sum.
    shape = jnp.broadcast_shapes(values.shape[1:], (1, *vector.shape[1:]))
    zeros = jnp.zeros(shape, jnp.result_type(values, vector))
    return folded(jax.lax.scan(add, zeros, (values, columns))[0], extra_rows)


def dense(caller: str, matrix: SparseMatrix | Any) -> Any:
    """A matrix as an array, for work that needs one. A large sparse one is refused."""
    if not isinstance(matrix, SparseMatrix):
        return matrix
    m, n = matrix.core_shape
    if m * n > MAX_DENSE**2:
        raise ValueError(
            f"{caller} needs the sparse weights as a dense matrix of {m:,} x {n:,} "
            f"({m * n * matrix.dtype.itemsize / 1e9:.2g} GB), over the limit of {MAX_DENSE:,} x "
            f"{MAX_DENSE:,}"
        )
    with jax.ensure_compile_time_eval():
        return matrix.todense()


def is_sparse(value: object) -> bool:
    """Whether `as_sparse` takes it."""
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_is_foreign, value))
    return isinstance(value, SparseMatrix) or _is_foreign(value)


def _is_foreign(value: object) -> bool:
    return isinstance(value, BCOO | BCSR) or scipy.sparse.issparse(value)


def as_sparse(name: str, value: Any, dtype: np.dtype) -> SparseMatrix:
    """Convert an argument that `is_sparse`."""
    if isinstance(value, SparseMatrix):
        return value.with_values(as_array(name, value.values, (), dtype))
    if not isinstance(value, list | tuple):
        return from_links(*_links_of(name, value, dtype), value.shape)
    if len({matrix.shape for matrix in value}) > 1:
        raise ValueError(f"{name} lists matrices of several shapes, but one shape was expected")
    links, shape = [_links_of(name, matrix, dtype) for matrix in value], value[0].shape
    if not is_concrete([each[:2] for each in links]):
        raise TypeError(f"{name} lists matrices whose indices are traced; map over them with vmap")
    counts = np.array([np.bincount(rows, minlength=shape[0]) for rows, _, _ in links])
    width = _width(counts)
    extra = int(_extra_counts(counts, width).sum(1).max())
    members = [_packed(*each, shape, width, extra) for each in links]
    with jax.ensure_compile_time_eval():
        return jax.tree.map(lambda *leaves: jnp.stack(leaves), *members)


def _links_of(
    name: str, matrix: Any, dtype: np.dtype
) -> tuple[Indices, Indices, Float[Array | np.ndarray, " links"]]:
    """The rows, columns and values of one matrix. Where they are known, each pair comes once."""
    if len(matrix.shape) != 2 or getattr(matrix, "n_batch", 0) or getattr(matrix, "n_dense", 0):
        raise ValueError(
            f"{name} has shape {matrix.shape}, but one matrix with two sparse axes was expected; "
            "a list of such matrices is a batch"
        )
    if scipy.sparse.issparse(matrix):
        links = matrix.tocsr(copy=True)
        links.sum_duplicates()
        links = links.tocoo()
        return links.row, links.col, as_argument(name, links.data, (), dtype)
    with jax.ensure_compile_time_eval():
        links = matrix.to_bcoo() if isinstance(matrix, BCSR) else matrix
    values = as_array(name, links.data, (), dtype)
    if not is_concrete(links.indices):
        return links.indices[:, 0], links.indices[:, 1], values
    rows, columns = np.asarray(links.indices, np.int64).T
    kept = np.flatnonzero((rows < matrix.shape[0]) & (columns < matrix.shape[1]))  # not padding
    pairs, places = np.unique((rows * matrix.shape[1] + columns)[kept], return_inverse=True)
    with jax.ensure_compile_time_eval():
        values = jax.ops.segment_sum(values[kept], places, len(pairs))
    return *np.divmod(pairs, matrix.shape[1]), values


def from_links(
    rows: Indices, columns: Indices, values: Float[ArrayLike, " links"], shape: tuple[int, int]
) -> SparseMatrix:
    """The matrix with these links. Their layout depends on the rows alone."""
    if is_concrete((rows, columns)):
        counts = np.bincount(rows, minlength=shape[0])
        width = _width(counts)
        extra = int(_extra_counts(counts, width).sum())
        return _packed(rows, columns, values, shape, width, extra)
    # Nothing is known of traced indices, so each link is an extra row.
    m, n = shape
    columns = jnp.where(rows < m, jnp.minimum(columns, n), n).astype(np.int32)
    return construct(
        SparseMatrix,
        values=jnp.pad(values, (m, 0))[None],
        columns=jnp.pad(columns, (m, 0), constant_values=n)[None],
        extra_rows=jnp.minimum(rows, m - 1).astype(np.int32),
        core_shape=(m, n),
    )


def _extra_counts(counts: np.ndarray, width: int) -> np.ndarray:
    return np.maximum(counts - 1, 0) // width


def _width(counts: np.ndarray) -> int:
    """The length of a stored row that makes a product cheapest, given the links in each row."""

    def cost(width: int) -> int:
        extra = int(_extra_counts(counts, width).sum())
        return width * counts.size + (width + _SCATTER_COST) * extra

    widths = np.quantile(counts, np.linspace(0, 1, 33)).astype(int).clip(1)
    return min(np.unique(widths).tolist(), key=cost)


def _packed(
    rows: Indices, columns: Indices, values: Any, shape: tuple[int, int], width: int, extra: int
) -> SparseMatrix:
    m, n = shape
    counts, order = np.bincount(rows, minlength=m), np.argsort(rows, kind="stable")
    extras, rows = _extra_counts(counts, width), np.asarray(rows)[order]
    # The place of each link in its row gives the part of the row, and the place within that part.
    part, place = np.divmod(np.arange(len(rows)) - (counts.cumsum() - counts)[rows], width)
    stored = np.where(part == 0, rows, m + (extras.cumsum() - extras)[rows] + part - 1)
    link = np.full((width, m + extra), len(rows))
    link[place, stored] = order
    xp = np if is_concrete(values) else jnp
    arrays = {
        "values": xp.pad(xp.asarray(values), (0, 1))[link],
        "columns": np.pad(columns, (0, 1), constant_values=n).astype(np.int32)[link],
        "extra_rows": np.pad(np.repeat(np.arange(m, dtype=np.int32), extras), (0, extra))[:extra],
    }
    with jax.ensure_compile_time_eval():
        return construct(SparseMatrix, **jax.device_put(arrays), core_shape=(int(m), int(n)))
