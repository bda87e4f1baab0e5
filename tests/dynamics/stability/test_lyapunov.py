import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxelman as je
from tests.dynamics.cases import column


def henon(state, u):
    x, y = state
    return jnp.stack([1 - u[0] * x * x + y, 0.3 * x]), x


def test_the_henon_map_has_its_published_exponents_and_may_diverge():
    with pytest.warns(je.NumericalWarning, match="1 of 2 failed"):
        exponents = je.lyapunov(je.from_step(henon, jnp.zeros(2)), [[[1.4]], [[3.0]]], 100_000)
    assert_allclose(exponents[0, 0], 0.4192, atol=5e-3)
    assert_allclose(exponents[0].sum(), np.log(0.3), atol=1e-10)
    assert np.isnan(exponents[1]).all()


@pytest.mark.parametrize("count", [1, 2])
def test_gradients_of_a_triangular_network(count):
    def total(A):
        return je.lyapunov(je.Elman.from_weights(A, np.ones((2, 1))), column(0), 200, count=count)

    gradient = jax.grad(lambda A: total(A).sum())(jnp.array([[0.8, 0.3], [0.0, 0.4]]))
    assert_allclose(np.diag(gradient), [1 / 0.8, (count - 1) / 0.4], atol=1e-8)
