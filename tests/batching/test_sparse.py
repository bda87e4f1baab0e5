import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax.experimental.sparse import BCOO, BCSR

import jaxelman as je
from jaxelman.batching.linalg import matvec

RNG = np.random.default_rng(0)
DENSE = RNG.normal(size=(40, 30)) * (RNG.random((40, 30)) < 0.1)
DENSE[3], DENSE[7] = RNG.normal(size=30), 0  # a hub, and an empty row
VECTOR = RNG.normal(size=30)


@pytest.mark.parametrize(
    "convert",
    [
        scipy.sparse.csr_array,
        scipy.sparse.csc_matrix,
        scipy.sparse.dok_array,
        BCSR.fromdense,
        lambda dense: BCOO.fromdense(dense, nse=200),  # with padding
        lambda dense: BCOO.fromdense(dense / 2) + BCOO.fromdense(dense / 2),  # with duplicates
    ],
)
def test_every_format_gives_the_dense_product(convert):
    W = je.SparseMatrix(convert(DENSE))
    np.testing.assert_array_equal(np.asarray(W), DENSE)
    np.testing.assert_allclose(np.float64(2) * abs(W) @ VECTOR, 2 * abs(DENSE) @ VECTOR)
    assert W.is_link.sum() == np.count_nonzero(DENSE) and W.values.size < 2.5 * W.is_link.sum()


def test_traced_indices_and_gradients():
    product = jax.jit(lambda W: je.SparseMatrix(W) @ VECTOR)(BCOO.fromdense(DENSE, nse=200))
    np.testing.assert_allclose(product, DENSE @ VECTOR)
    W = je.SparseMatrix(scipy.sparse.csr_array(DENSE))
    gradient = eqx.filter_grad(lambda W: (W @ VECTOR).sum())(W).values
    np.testing.assert_allclose(W.with_values(gradient).todense(), (DENSE != 0) * VECTOR)
    assert not gradient[~W.is_link].any()


def test_a_list_is_a_batch_and_lanes_may_have_links_of_their_own():
    matrices = np.array([DENSE, DENSE[::-1] * (DENSE[::-1] > 0)])
    W = je.SparseMatrix([*map(scipy.sparse.csr_array, matrices)])
    np.testing.assert_array_equal(W.todense(), matrices)
    tile = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -1), W)
    np.testing.assert_allclose(matvec(tile, jnp.asarray(VECTOR)[:, None]).T, matrices @ VECTOR)


def test_what_is_no_real_sparse_matrix_is_refused():
    with pytest.raises(TypeError, match="a sparse matrix of SciPy or JAX"):
        je.SparseMatrix(DENSE)
    with pytest.raises(TypeError, match="real numbers"):
        je.SparseMatrix(scipy.sparse.eye_array(2) * 1j)
    with pytest.raises(ValueError, match="must be finite"):
        je.SparseMatrix(scipy.sparse.eye_array(2) * np.inf)
    with pytest.raises(ValueError, match="a list of such matrices"):
        je.SparseMatrix(BCOO.fromdense(np.ones((2, 2, 2)), n_batch=1))
