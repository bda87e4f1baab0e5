import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxelman as je
from tests.dynamics.cases import column, delay_line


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


def test_a_singular_jacobian_does_not_trap_the_tangent(precision):
    def step(state, u):
        x, y = state
        return jnp.stack([1 - u[0] * x * x, 0.5 * y + x]), x

    # With a = 2 this is the logistic map at 4, which rounding drops onto an unstable fixed point.
    starts = np.array([[0, 0], [0.3, 0]])
    network = je.from_step(step, np.zeros(2))
    exponents = je.lyapunov(network, [[[1.9]], [[2.0]]], 100_000, count=1, start=starts)
    assert_allclose(exponents[:, 0], [0.549, np.log(2)], atol=0.01)


def test_a_long_sum_does_not_drift(float32):
    network = je.Elman.from_weights([[0.9]], [[1.0]], activation="identity")
    assert_allclose(je.lyapunov(network, column(0), 10**7), np.log(0.9), rtol=1e-5)


@pytest.mark.parametrize("count", [1, 24])
def test_a_delay_line_has_exponents_of_minus_infinity(float32, count):
    exponents = je.lyapunov(delay_line(20), column(1), 200, count=count)
    assert_allclose(exponents, [np.log(0.1), *[-np.inf] * (count - 1)], rtol=1e-5)


@pytest.mark.optimised
def test_gradients_of_complex_pairs_and_beside_a_wiped_direction(precision):
    def leading(A):
        network = je.Elman.from_weights(A, np.ones((2, 1)), activation="identity")
        return je.lyapunov(network, column(1), 300, count=1).sum()

    # A complex pair has the exponent log(det A) / 2, even at a quarter turn a step.
    A = np.array([[[1, -0.8], [1, 0]], [[0, -0.8], [1, 0]], [[0.9, 0], [1, 0]]])
    of_pairs = np.linalg.inv(A[:2]).mT / 2
    of_singular = [[1 / 0.9, 1 / 0.81], [0, 0]]
    assert_allclose(jax.grad(leading)(A), [*of_pairs, of_singular], atol=1e-4)


def test_a_dead_relu_leaves_a_finite_gradient(float32):
    def leading(A):
        network = je.Elman.from_weights(A, np.array([[1], [-1]]), activation="relu")
        return je.lyapunov(network, column(1))[0]

    assert_allclose(
        jax.grad(leading)(jnp.array([[0.5, 0.1], [0.1, 0.5]])), [[2, 0], [0, 0]], atol=1e-4
    )


def test_in_chaos_the_gradient_holds_the_states_fixed(precision):
    def leading(rate):
        network = je.from_step(lambda x, u: (rate * x * (1 - x), x), np.full(1, 0.3))
        return je.lyapunov(network, column(0), 2000)[0]

    # Each step's slope is the rate times a function of the state.
    assert_allclose(jax.grad(leading)(3.9), 1 / 3.9, rtol=1e-4)
    slope = jax.grad(lambda u: je.lyapunov(je.from_step(henon, np.zeros(2)), u)[0])(column(1.4))
    assert 0.2 < slope[0, 0] < 2
