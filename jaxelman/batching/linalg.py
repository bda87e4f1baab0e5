"""Linear algebra for tiles of small matrices, which lie along a last axis of lanes.

LAPACK takes one matrix at a time. Plain multiply-adds across the lanes vectorise instead.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree, Shaped

from .hardware.target import on_cpu
from .sparse import SparseMatrix, product

_MAX_UNROLLED = 64  # longer sums compile slowly
_MAX_ELIMINATED = 16  # LAPACK's blocked code wins on larger matrices
_FILLS_AN_ACCELERATOR = 128  # a larger matrix is work enough for a GPU by itself
_MAX_FUSED_REFLECTIONS = 3  # unrolled, so that an accelerator can fuse them with a step
# OpenBLAS starts its threads for a right side with this many entries, or such a matrix.
_THREADED_ENTRIES, _THREADED_LU = 1024, 10_000
_MIN_SHARED = 12  # a shared matrix this wide is worth a library call
_CLEARLY_BELOW_ONE = 0.9  # a norm that rounding cannot have brought down from 1
_IN_ADJOINT = contextvars.ContextVar("in_adjoint", default=False)


def _pairwise(combine: Callable[[Array, Array], Array], terms: Sequence[Array]) -> Array:
    """Reduce as a tree, so that the operations need not wait for each other."""
    if len(terms) == 1:
        return terms[0]
    half = len(terms) // 2
    return combine(_pairwise(combine, terms[:half]), _pairwise(combine, terms[half:]))


def _stored(finite: Array) -> Array:
    """The same values. XLA keeps a quotient, where it would recompute a product for each use."""
    return finite / (1 + 0 * finite)


def prefers_library(columns: int) -> bool:
    """Whether to leave QR or eigenvalues to a library, which takes one matrix at a time."""
    return on_cpu() or columns > _FILLS_AN_ACCELERATOR


def each_matrix(function: Callable[..., PyTree], *tiles: Shaped[Array, "... #lanes"]) -> PyTree:
    """Apply a library routine in each lane.

    On a CPU, jaxlib splits a batched LAPACK call among its threads and waits. Two such calls at
    once can wait for each other for ever, so go one matrix at a time there.
    """
    arrays = [jnp.moveaxis(tile, -1, 0) for tile in tiles]
    results = jax.lax.platform_dependent(
        cpu=lambda: jax.lax.map(lambda matrices: function(*matrices), arrays),
        default=lambda: jax.vmap(function)(*arrays),
    )
    return jax.tree.map(lambda result: jnp.moveaxis(result, 0, -1), results)


def matvec(
    matrix: Float[Array, "m n *#lanes"] | SparseMatrix, vector: Float[Array, "n *#lanes"]
) -> Float[Array, "m *#lanes"]:
    """`matrix @ vector`, with or without lanes, at full precision on every device."""
    if isinstance(matrix, SparseMatrix):
        return product(matrix, vector)
    n = len(vector)
    if matrix.ndim == 2:
        return jnp.matmul(matrix, vector, precision="highest")
    if matrix.shape[-1] == 1 and n >= _MIN_SHARED:
        return matvec(matrix[..., 0], vector)
    if n > _MAX_UNROLLED:
        return (matrix * vector).sum(1)
    return (_transposable if _IN_ADJOINT.get() else _written_out)(matrix, vector)


def _written_out(matrix: Array, vector: Array) -> Array:
    """The product as a sum of columns, with one operation for each."""
    columns, entries = jnp.unstack(matrix, axis=1), jnp.unstack(vector)
    return _pairwise(jnp.add, [*map(jnp.multiply, columns, entries)])


# JAX would transpose the written-out sum into one slow reduction for each entry.
_transposable = jax.custom_vjp(_written_out)
_transposable.defvjp(
    lambda matrix, vector: (_written_out(matrix, vector), matrix),
    lambda matrix, cotangent: (None, matvec(matrix.swapaxes(0, 1), _stored(cotangent))),
)


@contextlib.contextmanager
def for_adjoint() -> Iterator[None]:
    """Trace products whose only derivative will be a `vjp` in the vector, which has all lanes."""
    token = _IN_ADJOINT.set(True)
    try:
        yield
    finally:
        _IN_ADJOINT.reset(token)


def matmul(
    left: Float[Array, "m n #lanes"], right: Float[Array, "n p #lanes"]
) -> Float[Array, "m p #lanes"]:
    """The matrix product in each lane."""
    if left.shape[-1] == 1 or len(right) > _MAX_ELIMINATED:
        return jnp.einsum("ijl,jkl->ikl", left, right, precision="highest")
    return _pairwise(jnp.add, [left[:, j, None] * right[j] for j in range(len(right))])


def identity(size: int, like: Float[Array, "... #lanes"]) -> Float[Array, "size size #lanes"]:
    """Identity matrices with the lanes and dtype of `like`."""
    eye = jnp.eye(size, dtype=like.dtype)
    return jnp.broadcast_to(eye[..., None], (size, size, like.shape[-1]))


def peak(array: Float[Array, "... #lanes"]) -> Float[Array, " #lanes"]:
    """The largest absolute entry in each lane, or NaN if the lane holds one."""
    sizes = abs(array).reshape(-1, array.shape[-1])
    if len(sizes) <= _MAX_UNROLLED:
        largest = _pairwise(jnp.maximum, jnp.unstack(sizes))
        # As in `_stored`. XLA would otherwise find it again for each entry that it meets.
        return largest / jnp.where(largest < 0, 2, 1) if on_cpu() else largest
    # XLA's vectorised maximum passes over NaN, but a sum does not.
    return sizes.max(0) + 0 * sizes.sum(0)


def triangularize(matrix: Float[Array, "m p #lanes"], columns: int) -> Float[Array, "m p #lanes"]:
    """Rotate the rows, until the first `columns` columns are upper triangular.

    These are Householder reflections. If their number is odd, the last row changes its sign, so
    that the determinant is kept.
    """
    m = len(matrix)
    if (matrix.shape[-1] == 1 or columns > _MAX_ELIMINATED) and prefers_library(columns):
        return flip_last_row(*each_matrix(_reflect_rows, *jnp.split(matrix, [columns], axis=1)))

    def reflect(k: Array | int, matrix: Array) -> Array:
        return _reflected(matrix, *_reflection(matrix, k))

    reflections = min(columns, m - 1)
    if on_cpu() or reflections > _MAX_FUSED_REFLECTIONS:
        matrix = jax.lax.fori_loop(0, reflections, reflect, matrix)
    else:
        for k in range(reflections):
            matrix = reflect(k, matrix)
    return flip_last_row(_upper(matrix, columns), reflections % 2 == 1)


def _upper(matrix: Float[Array, "m p #lanes"], columns: int) -> Float[Array, "m p #lanes"]:
    """With zeros below the diagonal of the first `columns` columns."""
    rows, column = jnp.arange(len(matrix))[:, None], jnp.arange(matrix.shape[1])
    return jnp.where(((rows > column) & (column < columns))[..., None], 0, matrix)


def _reflection(
    matrix: Float[Array, "m p #lanes"], k: Array | int
) -> tuple[Float[Array, "m #lanes"], Float[Array, " #lanes"]]:
    """The normal of the reflection that clears column k, and half of its squared length."""
    rows = jnp.arange(len(matrix))[:, None]
    column = _stored(jnp.where(rows >= k, matrix[:, k], 0))
    scale = peak(column)
    scale = jnp.where(scale > 0, scale, 1)
    length = scale * jnp.sqrt(_sum_of_rows(jnp.square(column / scale)))
    unit = column / jnp.where(length > 0, length, 1)
    normal = _stored(jnp.where(rows == k, unit + jnp.copysign(1, unit), unit))
    return normal, jnp.where(length > 0, abs(normal[k]), 0.5)


def _reflected(matrix: Array, normal: Array, half_square: Array) -> Array:
    if len(matrix) > _MAX_UNROLLED:
        overlap = (normal[:, None] * matrix).sum(0)
    else:
        overlap = _pairwise(jnp.add, [normal[i] * matrix[i] for i in range(len(matrix))])
    return matrix - normal[:, None] * _stored(overlap / half_square)


def _sum_of_rows(rows: Array) -> Array:
    return rows.sum(0) if len(rows) > _MAX_UNROLLED else _pairwise(jnp.add, jnp.unstack(rows))


def _reflect_rows(left: Float[Array, "m k"], right: Float[Array, "m p"]) -> tuple[Array, Array]:
    """`[left, right]` with `left` made triangular, and whether that changed the determinant."""
    packed, factors = jnp.linalg.qr(left, mode="raw")
    square = jnp.pad(packed.T, ((0, 0), (0, len(left) - len(packed))))
    rest = matvec(jax.lax.linalg.householder_product(square, factors).T, right)
    return jnp.concatenate([jnp.triu(packed.T), rest], 1), (factors != 0).sum() % 2 == 1


def flip_last_row(
    matrix: Float[Array, "m p #lanes"], flip: Bool[Array, " #lanes"] | bool
) -> Float[Array, "m p #lanes"]:
    """Change the sign of the determinant in some lanes."""
    is_last = (jnp.arange(len(matrix)) == len(matrix) - 1)[:, None, None]
    return jnp.where(is_last & flip, -matrix, matrix)


def orthonormalize(
    matrix: Float[Array, "n p #lanes"],
) -> tuple[Float[Array, "n p #lanes"], Float[Array, "p p #lanes"]]:
    """The thin QR factorisation in each lane."""
    n, p, lanes = matrix.shape
    if p == 1:
        length = jnp.sqrt(_sum_of_rows(jnp.square(matrix)))
        return jnp.where(length == 0, n**-0.5, matrix / length), length[None]
    if lanes == 1 or n > _MAX_ELIMINATED:
        return each_matrix(jnp.linalg.qr, matrix) if prefers_library(p) else _thin_qr(matrix)
    rows = triangularize(jnp.concatenate([matrix, identity(n, matrix)], 1), p)
    return rows[:p, p:].swapaxes(0, 1), rows[:p, :p]


def _thin_qr(matrix: Float[Array, "n p #lanes"]) -> tuple[Array, Array]:
    """Keep the reflections, and apply them in reverse to the first columns of the identity."""
    n, p, _ = matrix.shape

    def reflect(matrix: Array, k: Array) -> tuple[Array, tuple[Array, Array]]:
        reflection = _reflection(matrix, k)
        return _reflected(matrix, *reflection), reflection

    def undo(basis: Array, reflection: tuple[Array, Array]) -> tuple[Array, None]:
        return _reflected(basis, *reflection), None

    rows, reflections = jax.lax.scan(reflect, matrix, jnp.arange(p))
    eye = jnp.broadcast_to(jnp.eye(n, p, dtype=matrix.dtype)[..., None], matrix.shape)
    return jax.lax.scan(undo, eye, reflections, reverse=True)[0], _upper(rows[:p], p)


def diagonal(matrix: Shaped[Array, "n p #lanes"]) -> Shaped[Array, "_ #lanes"]:
    """The main diagonal in each lane."""
    n, p, lanes = matrix.shape
    return jax.lax.slice_in_dim(matrix.reshape(n * p, lanes), 0, min(n, p) * p, p + 1)


def solve(
    matrix: Float[Array, "n n #lanes"], right: Float[Array, "n p #lanes"]
) -> Float[Array, "n p #lanes"]:
    """Gauss-Jordan elimination with no pivoting, for systems that are triangular or near I."""
    n, _, lanes = right.shape
    if matrix.shape[-1] == 1 or n > _MAX_ELIMINATED:
        return each_matrix(_solve_by_library, jnp.broadcast_to(matrix, (n, n, lanes)), right)
    rows = jnp.arange(n)[:, None, None]

    def eliminate(k: Array, augmented: Array) -> Array:
        pivot_row = augmented[k] / augmented[k, k]
        return jnp.where(rows == k, pivot_row, augmented - augmented[:, k, None] * pivot_row)

    augmented = jnp.concatenate([matrix, right], 1)
    return jax.lax.fori_loop(0, n, eliminate, augmented, unroll=n <= 4)[:, n:]


def _solve_by_library(matrix: Float[Array, "n n"], right: Float[Array, "n p"]) -> Array:
    """Within a caller's `jit` nothing limits OpenBLAS's threads, so give it too little to share."""
    n, columns = len(matrix), (_THREADED_ENTRIES - 1) // len(matrix)
    if right.size < _THREADED_ENTRIES or n * n >= _THREADED_LU or not on_cpu():
        return jnp.linalg.solve(matrix, right)
    factors, count = jax.scipy.linalg.lu_factor(matrix), right.shape[1]
    groups = jnp.pad(right, ((0, 0), (0, -count % columns))).T.reshape(-1, columns, n)
    solved = jax.lax.map(lambda group: jax.scipy.linalg.lu_solve(factors, group.T).T, groups)
    return solved.reshape(-1, n)[:count].T


def log_spectral_radius(
    matrix: Float[Array, "n n #lanes"], squarings: int
) -> tuple[Float[Array, " #lanes"], Float[Array, "n n #lanes"]]:
    """By Gelfand's formula, `log ‖Mᵏ‖ / k` for a large k. Also return that power, rescaled."""

    def square(k: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        power, total = carry
        size = peak(power)
        power = power / jnp.where(size > 0, size, 1)
        # Counting the last term twice cancels the error if the leading eigenvalue is real.
        weight = jnp.exp2(-jnp.minimum(k, squarings - 2)).astype(size.dtype)
        return matmul(power, power), total + weight * jnp.log(size)

    power, total = jax.lax.fori_loop(0, squarings, square, (matrix, jnp.zeros_like(matrix[0, 0])))
    return total, power


def contracts(matrix: Float[Array, "n n #lanes"]) -> Bool[Array, " #lanes"]:
    """Whether all eigenvalues lie clearly inside the unit circle: some power has a norm below 1.

    Unlike `log_spectral_radius`, this stops at the first such power, which is mostly the matrix.
    """
    squarings = jnp.finfo(matrix.dtype).nmant // 2  # after more, rounding would decide

    def norm(power: Array) -> Array:
        return peak(matvec(abs(power), jnp.ones_like(power[0])))

    def undecided(carry: tuple) -> Array:
        count, _, bound = carry
        return (count < squarings) & jnp.any((bound >= _CLEARLY_BELOW_ONE) & jnp.isfinite(bound))

    def square(carry: tuple) -> tuple:
        count, power, bound = carry
        power = matmul(power, power)
        return count + 1, power, jnp.where(bound < _CLEARLY_BELOW_ONE, bound, norm(power))

    return jax.lax.while_loop(undecided, square, (0, matrix, norm(matrix)))[2] < _CLEARLY_BELOW_ONE
