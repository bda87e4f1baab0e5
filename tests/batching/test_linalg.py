import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxelman.batching.linalg import contracts, solve, triangularize


@pytest.mark.parametrize("lanes", [1, 5])
@pytest.mark.parametrize("scale", [1.0, 1e-170])
def test_triangularize_rotates_even_past_a_zero_column(lanes, scale):
    matrices = np.random.default_rng(0).normal(size=(lanes, 4, 2))
    matrices[0, 1:, 0] = 0
    matrices[1:2, :, 1] = 0
    given = np.concatenate([scale * matrices, np.broadcast_to(np.eye(4), (lanes, 4, 4))], -1)
    rotated = jax.jit(triangularize, static_argnums=1)(np.moveaxis(given, 0, -1), 2)
    triangle, rotation = np.split(np.moveaxis(np.asarray(rotated), -1, 0), [2], -1)
    assert_allclose(rotation @ rotation.mT, given[..., 2:], atol=1e-14)
    assert_allclose(np.linalg.det(rotation), 1)
    assert_allclose(rotation @ matrices, np.triu(triangle) / scale, atol=1e-14)


def test_contracts_follows_the_spectral_radius_not_the_norm():
    matrices = np.array([[[radius, 50], [0, 0.2]] for radius in (0.5, 0.999, 1, -1.001)])
    assert list(contracts(np.moveaxis(matrices, 0, -1))) == [True, True, False, False]


def test_solve_takes_many_right_sides_in_groups():
    matrices, right = np.random.default_rng(0).normal(size=(2, 3, 40, 40))
    solved = solve(np.moveaxis(matrices, 0, -1), np.moveaxis(right, 0, -1))
    assert_allclose(np.moveaxis(solved, -1, 0), np.linalg.solve(matrices, right), atol=1e-10)
