import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxelman.batching.linalg import matvec
from jaxelman.dynamics.orbits.cyclic import solve_cyclic
from jaxelman.dynamics.system import PeriodicSystem

PERIOD, SIZE = 45, 3


def solved(jacobians, forcing):
    """Solve for a batch of cycles, whose axis comes first."""
    jacobians, forcing = np.moveaxis(jacobians, 0, -1), np.moveaxis(forcing, 0, -1)

    def solve(jacobians, forcing):
        system = PeriodicSystem(lambda state, jacobian: (matvec(jacobian, state), None), jacobians)
        return solve_cyclic(system, 0 * forcing, forcing, 1 + abs(forcing[0]))

    vectors, signs = jax.jit(solve)(jacobians, forcing)
    return np.moveaxis(vectors, -1, 0), signs


def cycles(*rates):
    """Jacobians that turn at random, and have the multipliers `rates ** PERIOD`."""
    random = np.random.default_rng(0)
    frames = np.linalg.qr(random.normal(size=(len(rates), PERIOD, SIZE, SIZE)))[0]
    jacobians = np.roll(frames, -1, 1) * np.array(rates)[:, None, None] @ frames.mT
    return jacobians, random.normal(size=(len(rates), PERIOD, SIZE))


def dense(jacobians, forcing):
    matrix = np.zeros((PERIOD, SIZE, PERIOD, SIZE))
    for k, jacobian in enumerate(jacobians):
        matrix[k, :, (k + 1) % PERIOD], matrix[k, :, k] = np.eye(SIZE), -jacobian
    return np.linalg.solve(matrix.reshape(PERIOD * SIZE, -1), forcing.ravel()).reshape(-1, SIZE)


@pytest.mark.parametrize("in_segments", [False, True])
def test_saddles_of_any_strength_equal_a_dense_solve(in_segments, monkeypatch):
    if in_segments:
        monkeypatch.setattr("jaxelman.dynamics.orbits.cyclic._MAX_KEPT_BYTES", 0)
    rates = [0.9, -0.5, 0], [1.3, 0.5, 0.1], [-3, 2, 0.5], [4, 2, -0.1], [1.1, 1.2, 1.3]
    jacobians, forcing = cycles(*rates)
    vectors, signs = solved(jacobians, forcing)
    assert_allclose(vectors, [*map(dense, jacobians, forcing)], atol=1e-11)
    assert_allclose(signs, np.sign(1 - np.array(rates) ** PERIOD).prod(1))


def test_a_multiplier_of_one_is_seen_beside_large_ones():
    rates = [1, 0.5, 0], [1.1, 1, 0.5], [2, 1.5, 1], [2, 1 + 1e-9, 0.5]
    assert list(solved(*cycles(*rates))[1]) == [0, 0, 0, 1]
