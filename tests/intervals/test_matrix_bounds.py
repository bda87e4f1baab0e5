import mpmath
import numpy as np
import pytest

from jaxelman.intervals.arithmetic import Interval, quietly
from jaxelman.intervals.matrix_bounds import (
    is_positive_definite,
    m_matrix_test,
    norm_bound,
    spectral_radius_bound,
)


@pytest.fixture(autouse=True)
def quiet():
    with quietly(), mpmath.workdps(60):
        yield


@pytest.mark.parametrize("seed", range(12))
def test_spectral_radius_is_bounded_tightly_from_above(seed):
    rng = np.random.default_rng(seed)
    scale = 10.0 ** rng.uniform(-seed, seed, 5)
    gains = rng.random((5, 5)) * (rng.random((5, 5)) < 0.6) * scale / scale[:, None]
    radius = max(map(abs, mpmath.eig(mpmath.matrix(gains), right=False)))
    assert radius - 1e-40 <= spectral_radius_bound(gains) <= radius * (1 + 1e-11) + 1e-100
    assert m_matrix_test(gains / float(radius * 1.001))[0]
    assert not m_matrix_test(gains / float(radius * (1 - 1e-15)))[0]


def test_singular_and_undefined_members_fail_alone():
    gains = np.array([np.full((2, 2), value) for value in (0.5, 0.25, np.nan, np.inf, 3)])
    assert m_matrix_test(gains)[0].tolist() == [False, True, False, False, False]
    assert np.allclose(spectral_radius_bound(gains), [1, 0.5, np.inf, np.inf, 6])


def test_triangular_matrices_get_their_diagonal():
    assert spectral_radius_bound(np.triu(np.full((40, 40), 9.0), 1) + 0.5 * np.eye(40)) == 0.5


@pytest.mark.parametrize("seed", range(20))
def test_a_matrix_on_the_edge_is_never_called_definite_wrongly(seed):
    factor = np.random.default_rng(seed).normal(size=(6, 5))
    matrix = np.tril(factor @ factor.T)
    matrix += np.tril(matrix, -1).T
    for shift in (0, 1e-16, 1e-15, 1e-14):
        shifted = matrix + shift * np.eye(6)
        least = mpmath.eigsy(mpmath.matrix(shifted), eigvals_only=True)[0]
        assert least > 0 or not is_positive_definite(Interval.of(shifted))
    assert is_positive_definite(Interval.of(matrix + 1e-11 * np.eye(6)))
    assert not is_positive_definite(Interval.around(matrix + 1e-6 * np.eye(6), 2e-6))


@pytest.mark.parametrize("seed", range(10))
def test_norm_is_bounded_tightly_from_above(seed):
    matrix = np.random.default_rng(seed).normal(size=(4, 6)) * 10.0 ** (3 * seed - 15)
    norm = max(mpmath.svd_r(mpmath.matrix(matrix), compute_uv=False))
    assert norm <= norm_bound(Interval.of(matrix)) <= norm * (1 + 1e-11)
    assert norm_bound(Interval(0 * abs(matrix), abs(matrix))) >= np.linalg.norm(abs(matrix), 2)
