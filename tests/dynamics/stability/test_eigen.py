import jax
import numpy as np
from numpy.testing import assert_allclose

from jaxelman.dynamics.stability.eigen import eigensystem


def test_an_accelerators_batch_has_lapacks_eigenvalues_and_true_vectors(accelerator, precision):
    n, random = 7, np.random.default_rng(0)
    plain, units = random.normal(size=(200, n, n)), np.logspace(-6, 6, n)
    special = [
        np.roll(np.eye(n), 1, 0),  # Wilkinson's shift stalls on it
        plain[0] * units / units[:, None],
        1e-30 * plain[1],
        plain[2] + plain[2].T,
        np.tril(plain[3]),
        np.zeros((n, n)),
        0.5 * np.eye(n) + np.eye(n, k=-1),
    ]
    matrices = np.concatenate([special, plain]).astype(precision)
    solve = jax.jit(jax.vmap(lambda matrix: eigensystem(matrix)))
    assert "custom_call" not in solve.lower(matrices).as_text()
    values, left, right = map(np.asarray, solve(matrices))

    expected, tolerance = np.linalg.eigvals(matrices.astype(float)), 1e3 * np.finfo(precision).eps
    apart, sizes = abs(values[:, :, None] - expected[:, None]), abs(expected).max(1)
    assert (np.maximum(apart.min(1), apart.min(2)).max(1) <= tolerance * sizes).all()
    assert_allclose((values.imag == 0).sum(1), (expected.imag == 0).sum(1))
    for matrix, vectors in (matrices, right), (matrices.mT, left.conj()):
        defect = abs(matrix @ vectors - vectors * values[:, None]).max(1)
        bound = abs(matrix).max((1, 2))[:, None] * abs(vectors).max(1)
        assert (defect <= tolerance * bound).all() and abs(vectors).max(1).all()
